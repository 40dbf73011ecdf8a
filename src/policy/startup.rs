//! What a shell in the sandbox gets of the user's start-up files: the aliases and functions, with the
//! conditions around them. Variables and commands are left out, since they hold or fetch secrets.

use std::ops::Range;
use std::path::{Path, PathBuf};

use tree_sitter::{Node, Parser};

use super::document::Document;
use super::paths::{PathSet, canonical};
use super::{Policy, Ruling};
use crate::event::{redact, secrets};

const USERS: [&str; 9] = [
    ".profile",
    ".bash_profile",
    ".bash_login",
    ".bashrc",
    ".bash_aliases",
    ".zshenv",
    ".zprofile",
    ".zshrc",
    ".zlogin",
];
/// Debian's sets PATH anew.
const SYSTEMS: [&str; 3] = ["/etc/profile", "/etc/zprofile", "/etc/zsh/zprofile"];
const KEPT_COMMANDS: [&str; 11] = [
    "alias", "unalias", "return", "shopt", "test", "[", "type", "hash", "which", "true", ":",
];
/// Of files that one start-up file loads, directly or not.
const MAX_LOADED: usize = 64;

/// By their canonical paths, as dotfiles are often links.
#[derive(Debug, Default)]
pub struct StartupFiles {
    users: Vec<PathBuf>,
    systems: Vec<PathBuf>,
}

impl StartupFiles {
    pub fn of(home: &Path) -> Self {
        Self {
            users: USERS
                .iter()
                .map(|name| canonical(&home.join(name)))
                .collect(),
            systems: SYSTEMS
                .iter()
                .map(|name| canonical(name.as_ref()))
                .collect(),
        }
    }

    pub fn is_users(&self, path: &Path) -> bool {
        self.users
            .iter()
            .any(|file| file.as_os_str() == path.as_os_str())
    }

    pub fn is_systems(&self, path: &Path) -> bool {
        self.systems
            .iter()
            .any(|file| file.as_os_str() == path.as_os_str())
    }
}

/// A system's start-up file, after which PATH is as it was before.
pub fn keeping_path(file: &Path) -> Option<String> {
    let text = Document::read(file).ok()??.text;
    Some(format!(
        "__chiton_profile() {{ :\n{text}\n}}\n__chiton_path=$PATH\n__chiton_profile\nPATH=$__chiton_path\n\
         unset __chiton_path\nunset -f __chiton_profile\n"
    ))
}

pub fn definitions_in(policy: &Policy, file: &Path) -> String {
    let mut filter = Filter {
        policy,
        loaded: Vec::new(),
        folders: vec![("HOME".into(), "~".into())],
    };
    let definitions = filter.file(file).unwrap_or_default();
    format!(
        "# chiton shows a shell only the aliases and functions of this file.\n{definitions}\n:\n"
    )
}

struct Filter<'a> {
    policy: &'a Policy,
    loaded: Vec<PathBuf>,
    /// The variables that have been set to a path, by which files are loaded. The latest is last.
    folders: Vec<(String, String)>,
}

/// Splits a script where a line starts at the margin and does not go on with the one before.
fn top_level_blocks(text: &str) -> Vec<String> {
    const CONTINUATIONS: [&str; 10] = [
        "fi", "else", "elif", "then", "do", "done", "esac", "{", "}", ")",
    ];
    let mut blocks: Vec<String> = Vec::new();
    for line in text.lines() {
        let first_word = line.split([' ', '\t', ';']).next().unwrap_or_default();
        // zsh needs no `;` before a closing brace.
        let line = match line.strip_suffix(" }").map(str::trim_end) {
            Some(body) if !body.is_empty() && !body.ends_with([';', '&']) => {
                format!("{body}; }}\n")
            }
            _ => format!("{line}\n"),
        };
        match blocks.last_mut() {
            Some(block) if first_word.is_empty() || CONTINUATIONS.contains(&first_word) => {
                *block += &line;
            }
            _ => blocks.push(line),
        }
    }
    blocks
}

/// Whether a definition holds a token, or gives a value to a variable with a secret's name.
pub(super) fn holds_secret(definition: &str) -> bool {
    let words = definition.split(|c: char| c.is_whitespace() || c == ';');
    let mut assignments = words.filter_map(|word| word.rsplit_once('='));
    redact(definition) != definition
        || assignments.any(|(name, value)| {
            let value = value.trim_matches(['"', '\'']);
            secrets::is_secret_name(name) && !value.is_empty() && !value.starts_with(['$', '`'])
        })
}

impl Filter<'_> {
    fn file(&mut self, file: &Path) -> Option<String> {
        if self.loaded.len() == MAX_LOADED || self.loaded.iter().any(|known| known == file) {
            return None;
        }
        self.loaded.push(file.into());
        let text = Document::read(file).ok()??.text;
        if let Some(whole) = self.statements(text.clone()) {
            return Some(whole);
        }
        // zsh has forms that the grammar lacks. Each block at the top that does parse still counts.
        let blocks = top_level_blocks(&text).into_iter();
        Some(blocks.filter_map(|block| self.statements(block)).collect())
    }

    /// None if the text does not parse.
    fn statements(&mut self, mut text: String) -> Option<String> {
        let mut parser = Parser::new();
        parser
            .set_language(&tree_sitter_bash::LANGUAGE.into())
            .ok()?;
        let tree = parser.parse(&text, None)?;
        let root = tree.root_node();
        if root.has_error() {
            return None;
        }
        let mut changes = Vec::<(Range<usize>, String)>::new();
        let mut pending = vec![root];
        while let Some(node) = pending.pop() {
            match node.kind() {
                "program" | "if_statement" | "elif_clause" | "else_clause" | "case_statement"
                | "case_item" | "list" | "compound_statement" | "negated_command" => {
                    let is_value = |child: &Node| {
                        node.children_by_field_name("value", &mut node.walk())
                            .any(|value| value == *child)
                    };
                    let children = node.named_children(&mut node.walk()).collect::<Vec<_>>();
                    pending.extend(children.into_iter().rev().filter(|child| !is_value(child)));
                }
                _ => changes.extend(
                    self.stand_in(node, &text)
                        .map(|new| (node.byte_range(), new)),
                ),
            }
        }
        for (place, new) in changes.into_iter().rev() {
            text.replace_range(place, &new);
        }
        Some(text)
    }

    /// What takes the place of a statement. None keeps it.
    fn stand_in(&mut self, node: Node, text: &str) -> Option<String> {
        let written = &text[node.byte_range()];
        let fields = |node: Node, name| {
            node.children_by_field_name(name, &mut node.walk())
                .map(|word| &text[word.byte_range()])
                .collect::<Vec<_>>()
        };
        let command = node
            .child_by_field_name("body")
            .filter(|_| node.kind() == "redirected_statement")
            .unwrap_or(node);
        let is_plain = command
            .child(0)
            .is_some_and(|first| first.kind() == "command_name")
            && !written.contains("<<");
        let words = if is_plain {
            [fields(command, "name"), fields(command, "argument")].concat()
        } else {
            Vec::new()
        };
        if let Some((name, value)) = written.trim_start_matches("export ").split_once('=')
            && ["variable_assignment", "declaration_command"].contains(&node.kind())
        {
            self.folders.push((name.into(), self.expand(value)));
        }
        let is_kept = match (node.kind(), &words[..]) {
            ("comment", _) => return Some(String::new()),
            (_, ["source" | ".", file, ..]) => return Some(self.inline(&[file])),
            ("for_statement", _) if written.contains("source ") || written.contains(". ") => {
                return Some(self.inline(&fields(node, "value")));
            }
            // The file that a test looks for may be named by a variable that is left out.
            ("test_command", _)
                if ["-f ", "-r ", "-e ", "-s "]
                    .iter()
                    .any(|test| written.contains(test))
                    && written.contains('$')
                    && !written.contains('!') =>
            {
                return Some("true".into());
            }
            ("function_definition" | "test_command", _) | (_, ["command", "-v", ..]) => true,
            (_, [name, ..]) => KEPT_COMMANDS.contains(name),
            _ => false,
        };
        (!is_kept || holds_secret(written)).then(|| "false".into())
    }

    /// A word with its quotes taken off, and the variable that it starts with filled in.
    fn expand(&self, word: &str) -> String {
        let word = word.replace(['"', '\''], "");
        let (start, rest) = word.split_at(word.find('/').unwrap_or(word.len()));
        let name = start
            .strip_prefix('$')
            .map(|name| name.trim_matches(['{', '}']));
        match self
            .folders
            .iter()
            .rfind(|(known, _)| Some(known.as_str()) == name)
        {
            Some((_, folder)) => format!("{folder}{rest}"),
            None => word,
        }
    }

    /// What the sandbox can read anyway is a toolchain's set-up, which PATH has taken in already.
    fn inline(&mut self, words: &[&str]) -> String {
        let plain = words.iter().map(|word| self.expand(word));
        let patterns = PathSet::new(
            plain.filter(|word| word.starts_with(['~', '/'])),
            &self.policy.places,
        );
        let shapes = patterns
            .map(|patterns| patterns.shapes())
            .unwrap_or_default();
        let mut files = shapes
            .iter()
            .flat_map(|shape| shape.existing().unwrap_or_default())
            .collect::<Vec<_>>();
        files.sort();
        let mut inlined = String::from("{ :");
        for file in files.iter().map(|file| canonical(file)) {
            if matches!(self.policy.files.read(&file, true), Ruling::Ask(_))
                && let Some(text) = self.file(&file)
            {
                // In a function, its `return` ends it alone.
                let name = format!("__chiton_load_{}", self.loaded.len());
                inlined +=
                    &format!("\n{name}() {{ :\n{text}\n}}; {name}; unset -f {name} 2>/dev/null");
            }
        }
        inlined + "\n}"
    }
}
