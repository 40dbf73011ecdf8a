//! What is known of particular programs. `profiles/programs.toml` has the facts, and says what each means.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::LazyLock;

use serde::Deserialize;

use super::adapter::Adapter;
use super::patterns::wildcard_matches;

pub static KNOWN: LazyLock<Known> = LazyLock::new(|| {
    toml::from_str(include_str!("../../profiles/programs.toml"))
        .expect("the built-in file is tested")
});

/// Patterns for names or flags, written as one string.
#[derive(Debug, Default, Deserialize)]
#[serde(from = "String")]
pub struct Names(Vec<String>);

impl From<String> for Names {
    fn from(list: String) -> Self {
        Self(list.split_whitespace().map(Into::into).collect())
    }
}

impl Names {
    pub fn iter(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str)
    }

    pub fn contains(&self, word: &str) -> bool {
        self.0.iter().any(|pattern| wildcard_matches(pattern, word))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Known {
    pub shells: Names,
    pub shell_value_flags: Names,
    pub searchers: Names,
    pub search_subcommands: Names,
    pub repls: Names,
    pub repl_flags: Names,
    pub script_launchers: Names,
    pub link_openers: Names,
    pub run_variables: Names,
    pub dashed_subcommands: Names,
    pub word_adders: Names,
    pub likely_providers: Names,
    pub readers: Readers,
    pub generated: Generated,
    pub editor_arguments: HashMap<String, Vec<String>>,
    pub socket_servers: SocketServers,
    pub relocated: Relocated,
    pub variables: Variables,
    pub git_config: GitConfig,
    pub ssh: Ssh,
    pub gpg: Gpg,
    pub installations: Installations,
    pub adapters: Adapters,
    pub delegation: Vec<Delegation>,
    pub wrapper: Vec<Wrapper>,
    pub global_flags: Vec<GlobalFlags>,
    pub writes: HashMap<String, Writes>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Readers {
    pub makers: Names,
    pub interpreters: Names,
    pub compilers: Names,
    pub installers: Names,
    pub git: Names,
    pub data_extensions: Names,
    pub package_scripts: Names,
    pub build_scripts: Names,
    pub code_extensions: Names,
    pub bytecode: Bytecode,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Bytecode {
    pub folder: String,
    pub source_extension: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Generated {
    pub folders: Names,
    pub ignored_folders: Names,
    pub doubtful_folders: Names,
    pub files: Names,
    pub lock_files: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Relocated {
    pub in_site_packages: Names,
    pub script_folders: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SocketServers {
    pub can_answer_asks: Names,
    pub activators: Names,
    pub container_engines: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ssh {
    pub clients: Names,
    pub folder: String,
    pub public_files: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Installations {
    pub beside_bin: Vec<String>,
    pub layouts: Vec<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Adapters {
    pub hooks_need_supervisor: Vec<Adapter>,
    pub prompts_need_supervisor: Vec<Adapter>,
    pub login_in_keychain: Vec<Adapter>,
    pub reporting_events: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Delegation {
    pub program: String,
    pub argument: String,
    pub runs: String,
    pub receiver: String,
    pub receiver_writes: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Variables {
    pub own: Names,
    pub proxies: Names,
    pub desktop: Names,
    pub loading: Names,
    pub options: Names,
    pub loading_flags: Names,
    pub secret_words: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GitConfig {
    pub files: Vec<PathBuf>,
    pub includes: Names,
    pub paths: Names,
    pub hook_folders: Names,
    pub templates: Names,
    pub commands: Names,
    pub signs: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gpg {
    pub homes: Vec<PathBuf>,
    pub private_keys: String,
    pub public_files: Vec<String>,
    pub settings: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Wrapper {
    pub names: Names,
    pub value_flags: Names,
    pub harmless_flags: Option<Names>,
    /// After one of these it only looks the command up.
    pub query_flags: Names,
    /// After one of these the rest is a script.
    pub script_flags: Names,
    /// Whether `NAME=VALUE` may come before the command.
    pub takes_assignments: bool,
    pub own_words: usize,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GlobalFlags {
    pub names: Names,
    pub value_flags: Names,
    pub harmless_flags: Names,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Writes {
    pub flags: Names,
    pub max_operands: Option<usize>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_file_parses_and_its_lists_are_patterns() {
        let interpreters = &KNOWN.readers.interpreters;
        assert!(interpreters.contains("python3.12") && interpreters.contains("java"));
        assert!(!interpreters.contains("") && !interpreters.contains("javac"));
    }
}
