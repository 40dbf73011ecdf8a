//! What a shell in the sandbox gets of the user's start-up files: the aliases and functions, with the
//! conditions around them. Variables and commands are left out, since they hold or fetch secrets.

use std::ops::Range;
use std::path::{Path, PathBuf};

use tree_sitter::{Node, Parser};

use super::document::Document;
use super::paths::{PathSet, canonical};
use super::{Policy, Verdict};
use crate::event::redact;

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

impl Policy {
    pub fn definitions_in(&self, file: &Path) -> String {
        let definitions = Filter {
            policy: self,
            loaded: Vec::new(),
        }
        .file(file)
        .unwrap_or_default();
        format!(
            "# chiton shows a shell only the aliases and functions of this file.\n{definitions}\n:\n"
        )
    }
}

struct Filter<'a> {
    policy: &'a Policy,
    loaded: Vec<PathBuf>,
}

impl Filter<'_> {
    fn file(&mut self, file: &Path) -> Option<String> {
        if self.loaded.len() == MAX_LOADED || self.loaded.iter().any(|known| known == file) {
            return None;
        }
        self.loaded.push(file.into());
        let mut text = Document::read(file).ok()??.text;
        let mut parser = Parser::new();
        parser
            .set_language(&tree_sitter_bash::LANGUAGE.into())
            .ok()?;
        let tree = parser.parse(&text, None)?;
        let root = tree.root_node();
        if root.has_error() {
            // zsh has forms that the grammar lacks. What stands alone at the start of a line still counts.
            let whole = |node: &Node| !node.has_error() && node.start_position().column == 0;
            let nodes = root
                .named_children(&mut root.walk())
                .filter(whole)
                .collect::<Vec<_>>();
            let alone = nodes
                .into_iter()
                .filter(|node| ["command", "function_definition"].contains(&node.kind()));
            let kept = alone.map(|node| {
                self.stand_in(node, &text)
                    .unwrap_or_else(|| text[node.byte_range()].into())
            });
            return Some(kept.collect::<Vec<_>>().join("\n"));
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
        let is_kept = match (node.kind(), &words[..]) {
            ("comment", _) => return Some(String::new()),
            (_, ["source" | ".", file, ..]) => return Some(self.inline(&[file])),
            ("for_statement", _) if written.contains("source ") || written.contains(". ") => {
                return Some(self.inline(&fields(node, "value")));
            }
            ("function_definition" | "test_command", _) | (_, ["command", "-v", ..]) => true,
            (_, [name, ..]) => KEPT_COMMANDS.contains(name),
            _ => false,
        };
        (!is_kept || redact(written) != written).then(|| "false".into())
    }

    /// What the sandbox can read anyway is a toolchain's set-up, which PATH has taken in already.
    fn inline(&mut self, words: &[&str]) -> String {
        let plain = words.iter().map(|word| {
            word.replace(['"', '\''], "")
                .replace("${HOME}", "~")
                .replace("$HOME", "~")
        });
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
            if matches!(self.policy.files.read(&file, true), Verdict::Ask(_))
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
