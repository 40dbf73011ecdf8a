//! Takes a shell command apart with a real grammar.

use std::path::PathBuf;

use tree_sitter::{Node, Parser};

use super::heredocs;

use super::known::KNOWN;
use super::patterns::base_name;

const MAX_BYTES: usize = 1 << 20;
/// Valid forms that the grammar refuses, and harmless stand-ins for them.
const RESPELLINGS: [(&str, &str); 7] = [
    ("$/", "\\$/"),
    (" == ", " '==' "),
    (" ==;", " '==';"),
    (" ==\n", " '=='\n"),
    ("<>", ">>"),
    ("10#", ""),
    (" \\> ", " = "),
];
const MAX_PIECES: usize = 256;
const MAX_WORD_DEPTH: usize = 16;

#[derive(Debug, Clone, PartialEq)]
pub struct Word {
    /// Unquoted if the word is literal, and as written otherwise.
    pub text: String,
    /// False if the shell would expand a variable or a command in it.
    pub literal: bool,
}

impl Word {
    pub fn literal(text: &str) -> Self {
        Self {
            text: text.into(),
            literal: true,
        }
    }
}

#[derive(Debug, Default)]
pub struct Script {
    /// Every simple command, those in substitutions too.
    pub commands: Vec<Vec<Word>>,
    /// Where each of `commands` runs, from the folder in which the script begins.
    pub folders: Vec<Word>,
    pub changes_folder: bool,
    /// The targets of redirects, from the folder in which the script begins.
    pub outputs: Vec<Word>,
    pub inputs: Vec<Word>,
    pub assigned: Vec<String>,
}

/// None if the text is too long or is not valid shell.
pub fn parse(source: &str) -> Option<Script> {
    let mut script = Script::default();
    let mut sources = vec![source.to_owned()];
    let mut parsed = 0;
    while let Some(source) = sources.pop() {
        parsed = Some(parsed + 1).filter(|parsed| *parsed <= MAX_PIECES)?;
        parse_into(&source, &mut script, &mut sources)?;
    }
    Some(script)
}

/// `inner` takes the scripts in it that the grammar leaves as text.
fn parse_into(source: &str, script: &mut Script, inner: &mut Vec<String>) -> Option<()> {
    if source.len() > MAX_BYTES {
        return None;
    }
    let (plain, heredocs) = heredocs::take_out(source)?;
    for heredoc in heredocs.iter().filter(|heredoc| heredoc.expands) {
        inner.extend(substitutions(&heredoc.body)?);
    }
    let (tree, source) = syntax_tree(plain)?;
    let source = source.as_str();
    let mut folders = Vec::new();
    let mut pending = vec![tree.root_node()];
    while let Some(node) = pending.pop() {
        let field = |name| -> Vec<Word> {
            node.children_by_field_name(name, &mut node.walk())
                .map(|child| word(child, source))
                .collect()
        };
        folders.retain(|(_, end)| node.start_byte() < *end);
        match node.kind() {
            "command" => {
                let words = [field("name"), field("argument")].concat();
                let change = folder_change(node, &words, &folders);
                script.add_command(words, &folders);
                script.changes_folder |= change.is_some();
                folders.extend(change);
            }
            "redirected_statement" => {
                if let Some(words) = command_around_redirects(node, source) {
                    script.add_command(words, &folders);
                }
            }
            "variable_assignment" => script
                .assigned
                .extend(field("name").into_iter().map(|name| name.text)),
            "for_statement" => script
                .assigned
                .extend(field("variable").into_iter().map(|name| name.text)),
            "file_redirect" => {
                if let Some(target) = field("destination").into_iter().next() {
                    let operator = node
                        .children(&mut node.walk())
                        .find(|child| !child.is_named());
                    let operator = operator.map_or("", |operator| operator.kind());
                    let number = target
                        .text
                        .strip_prefix(heredocs::STAND_IN)
                        .and_then(|number| number.parse::<usize>().ok());
                    match number
                        .and_then(|number| heredocs.get(number))
                        .filter(|_| operator == "<")
                    {
                        Some(heredoc) if script.ends_in_a_shell() => {
                            inner.push(heredoc.body.clone());
                        }
                        Some(_) => {}
                        None => script.add_redirect(operator, target, &folders),
                    }
                }
            }
            "word" | "regex" | "extglob_pattern" => {
                inner.extend(substitutions(source.get(node.byte_range())?)?);
            }
            _ => {}
        }
        let first = pending.len();
        pending.extend(node.named_children(&mut node.walk()));
        pending[first..].reverse();
    }
    Some(())
}

/// For text that `parse` refuses: whether it is plainly unfinished or too long, and so not just a form that the
/// grammar lacks.
pub fn is_broken(source: &str) -> bool {
    let plain = Some(source).filter(|source| source.len() <= MAX_BYTES);
    let plain = plain.and_then(heredocs::take_out);
    let Some(tree) = plain.and_then(|(plain, _)| tree_with_errors(&plain)) else {
        return true;
    };
    let mut open_blocks = 0;
    let mut pending = vec![tree.root_node()];
    while let Some(node) = pending.pop() {
        match node.kind() {
            "if" | "do" | "case" => open_blocks += 1,
            "fi" | "done" | "esac" if !node.is_missing() => open_blocks -= 1,
            _ => pending.extend(node.children(&mut node.walk())),
        }
    }
    open_blocks > 0
}

/// For text that `parse` refuses: whatever could be a command in it, going by the signs between commands.
pub fn split_roughly(source: &str) -> Vec<Vec<Word>> {
    let is_lead_in = |word: &&str| {
        word.contains('=')
            || ["if", "then", "else", "elif", "do", "while", "until", "!"].contains(word)
    };
    let command = |piece: &str| {
        let words = piece.split_whitespace().skip_while(is_lead_in);
        words
            .map(|word| Word::literal(word.trim_matches(['\'', '"'])))
            .collect()
    };
    let pieces = source.split([';', '&', '|', '(', ')', '{', '}', '`', '\n']);
    pieces
        .map(command)
        .filter(|words: &Vec<_>| !words.is_empty())
        .collect()
}

fn tree_with_errors(text: &str) -> Option<tree_sitter::Tree> {
    let mut parser = Parser::new();
    parser
        .set_language(&tree_sitter_bash::LANGUAGE.into())
        .ok()?;
    parser.parse(text, None)
}

/// With the text that it was parsed from, which is respelled if the grammar trips on the original.
fn syntax_tree(text: String) -> Option<(tree_sitter::Tree, String)> {
    let parse = |text: &str| tree_with_errors(text).filter(|tree| !tree.root_node().has_error());
    if let Some(tree) = parse(&text) {
        return Some((tree, text));
    }
    let mut respelled = text + " ";
    for (from, to) in RESPELLINGS {
        respelled = respelled.replace(from, to);
    }
    Some((parse(&respelled)?, respelled))
}

/// Where a `cd` led, if that is known, and the end of the subshell in which that holds.
type FolderChange = (Option<PathBuf>, usize);

/// None if the command changes no folder.
fn folder_change(command: Node, words: &[Word], earlier: &[FolderChange]) -> Option<FolderChange> {
    let name = &*words.first()?.text;
    if !["cd", "pushd", "popd"].contains(&name) {
        return None;
    }
    let is_own_shell = |node: &Node| {
        ["subshell", "command_substitution", "process_substitution"].contains(&node.kind())
    };
    let shell = std::iter::successors(Some(command), Node::parent).find(is_own_shell);
    let folder = from_folder(words.get(1).cloned().unwrap_or(Word::literal("~")), earlier);
    let is_known =
        folder.literal && name != "popd" && !words.iter().any(|word| word.text.starts_with('-'));
    Some((
        is_known.then(|| folder.text.into()),
        shell.map_or(usize::MAX, |shell| shell.end_byte()),
    ))
}

impl Script {
    fn add_command(&mut self, words: Vec<Word>, folders: &[FolderChange]) {
        self.commands.push(words);
        self.folders.push(from_folder(Word::literal("."), folders));
    }

    fn ends_in_a_shell(&self) -> bool {
        let name = self.commands.last().and_then(|words| words.first());
        name.is_some_and(|name| KNOWN.shells.contains(base_name(&name.text)))
    }

    fn add_redirect(&mut self, operator: &str, target: Word, folders: &[FolderChange]) {
        match operator {
            // A number is another descriptor.
            ">&" if target.text.parse::<u32>().is_ok() => {}
            ">&" => self.outputs.push(target),
            "<" => self.inputs.push(from_folder(target, folders)),
            other if other.contains('>') => self.outputs.push(from_folder(target, folders)),
            _ => {}
        }
    }
}

/// A path as seen from where the script began.
fn from_folder(word: Word, folders: &[(Option<PathBuf>, usize)]) -> Word {
    let unquoted = word.text.replace('"', "");
    let below_home = unquoted
        .strip_prefix("$HOME")
        .or(unquoted.strip_prefix("${HOME}"));
    match (
        below_home
            .filter(|rest| !word.literal && rest.starts_with('/') && !rest.contains(['$', '`'])),
        folders.last(),
    ) {
        (Some(rest), _) => Word::literal(&format!("~{rest}")),
        (_, Some((folder, _))) if word.literal && !word.text.starts_with(['/', '~']) => {
            match folder {
                Some(folder) => Word::literal(&folder.join(&word.text).to_string_lossy()),
                None => Word {
                    literal: false,
                    ..word
                },
            }
        }
        _ => word,
    }
}

/// What stands in backticks or `$( )` in text that the shell expands. None if one is not closed.
fn substitutions(text: &str) -> Option<Vec<String>> {
    let mut found = Vec::new();
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        let mut inside = String::new();
        match c {
            '\\' => drop(chars.next()),
            '`' => loop {
                match chars.next()? {
                    '`' => break found.push(inside),
                    '\\' => inside.push(chars.next()?),
                    c => inside.push(c),
                }
            },
            // `$((` is arithmetic.
            '$' if chars.next_if_eq(&'(').is_some() && chars.peek() != Some(&'(') => {
                let mut depth = 1;
                while depth > 0 {
                    let c = chars.next()?;
                    depth += i32::from(c == '(') - i32::from(c == ')');
                    if depth > 0 {
                        inside.push(c);
                    }
                }
                found.push(inside);
            }
            _ => {}
        }
    }
    Some(found)
}

/// The grammar files the `-delete` of `find . >log -delete` under the redirect.
fn command_around_redirects(statement: Node, source: &str) -> Option<Vec<Word>> {
    let mut late = Vec::new();
    for redirect in statement.children_by_field_name("redirect", &mut statement.walk()) {
        late.extend(
            redirect
                .children_by_field_name("destination", &mut redirect.walk())
                .skip(1),
        );
        late.extend(redirect.children_by_field_name("argument", &mut redirect.walk()));
    }
    let mut command = statement
        .child_by_field_name("body")
        .filter(|_| !late.is_empty())?;
    while command.kind() != "command" {
        command = command.named_children(&mut command.walk()).last()?;
    }
    let mut words: Vec<_> = command.child_by_field_name("name").into_iter().collect();
    words.extend(command.children_by_field_name("argument", &mut command.walk()));
    Some(
        words
            .into_iter()
            .chain(late)
            .map(|node| word(node, source))
            .collect(),
    )
}

fn word(node: Node, source: &str) -> Word {
    match unquote(node, source, MAX_WORD_DEPTH) {
        Some(text) => Word {
            text,
            literal: true,
        },
        None => Word {
            text: source.get(node.byte_range()).unwrap_or_default().into(),
            literal: false,
        },
    }
}

fn unquote(node: Node, source: &str, depth_left: usize) -> Option<String> {
    let text = source.get(node.byte_range())?;
    let inside_quotes = || text.get(1..text.len().checked_sub(1)?);
    match node.kind() {
        "word" | "number" | "variable_name" => Some(unescape(text, |_| true)),
        "raw_string" => inside_quotes().map(Into::into),
        "string"
            if node
                .named_children(&mut node.walk())
                .all(|child| child.kind() == "string_content") =>
        {
            Some(unescape(inside_quotes()?, |c| "$`\"\\\n".contains(c)))
        }
        "command_name" | "concatenation" => {
            let depth_left = depth_left.checked_sub(1)?;
            node.children(&mut node.walk())
                .map(|child| unquote(child, source, depth_left))
                .collect()
        }
        _ => None,
    }
}

fn unescape(text: &str, is_escapable: impl Fn(char) -> bool) -> String {
    let mut plain = String::new();
    let mut chars = text.chars().peekable();
    while let Some(c) = chars.next() {
        match chars.next_if(|next| c == '\\' && is_escapable(*next)) {
            Some('\n') => {}
            escaped => plain.push(escaped.unwrap_or(c)),
        }
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    fn commands(source: &str) -> Vec<String> {
        let join = |words: &Vec<Word>| {
            words
                .iter()
                .map(|word| word.text.as_str())
                .collect::<Vec<_>>()
                .join("|")
        };
        parse(source).unwrap().commands.iter().map(join).collect()
    }

    #[test]
    fn every_part_is_found() {
        assert_eq!(
            commands("a 1 && b | c $(d 'e f')"),
            ["a|1", "b", "c|$(d 'e f')", "d|e f"]
        );
        assert_eq!(
            commands(r#"eval 'it'"'"'s' "a\"b" c\ d"#),
            [r#"eval|it's|a"b|c d"#]
        );
        assert_eq!(commands("cat <<'EOF'\n`rm x`\nEOF"), ["cat"]);
        assert!(commands("find . 2>/dev/null -delete").contains(&"find|.|-delete".into()));
        assert!(parse("echo 'open").is_none());
    }

    #[test]
    fn only_output_redirects_are_outputs() {
        let script = parse("a <in >out 2>&1 &>>both").unwrap();
        assert_eq!(
            script.outputs,
            [Word::literal("out"), Word::literal("both")]
        );
    }
}
