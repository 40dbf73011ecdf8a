//! What is known of commands, for asks. `profiles/commands.toml` has the facts, and says what each means.

use std::collections::HashMap;
use std::sync::LazyLock;

use serde::Deserialize;

use super::known::Names;
use super::patterns::CommandPattern;

pub static FACTS: LazyLock<CommandFacts> = LazyLock::new(|| {
    toml::from_str(include_str!("../../profiles/commands.toml"))
        .expect("the built-in file is tested")
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CommandFacts {
    pub file_commands: Names,
    pub editors: Names,
    pub signallers: Names,
    pub queries: Queries,
    pub local_fetch: LocalFetch,
    pub offers: Offers,
    pub scripts: Vec<ScriptRunner>,
    pub kind: Vec<Kind>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Queries {
    pub flags: Names,
    pub short_flags: Names,
    pub with_short_flags: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LocalFetch {
    pub names: Names,
    pub letters: String,
    pub flags: Names,
    pub value_flags: Names,
    pub output_flags: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Offers {
    pub with_subcommands: Names,
    pub groups: Vec<CommandPattern>,
    pub runners: Vec<CommandPattern>,
    pub exact_only: Names,
    pub inline_flags: Names,
    pub module_flags: Names,
    pub families: Vec<Vec<CommandPattern>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ScriptRunner {
    pub programs: Names,
    /// The first of these that exists.
    pub file: Names,
    /// The subcommands that a script's name follows.
    pub after: Names,
    /// The scripts that need no such subcommand.
    pub directly: Names,
    pub aliases: HashMap<String, String>,
    /// They name the folder that holds the file.
    pub folder_flags: Names,
    /// With one of these, chiton cannot tell which file is meant.
    pub elsewhere_flags: Names,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kind {
    pub does: String,
    #[serde(default)]
    pub destructive: bool,
    pub commands: Vec<CommandPattern>,
    #[serde(default)]
    except: Vec<CommandPattern>,
}

impl Kind {
    pub fn matches(&self, argv: &[&str]) -> bool {
        let matches = |pattern: &CommandPattern| pattern.matches_loosely(argv);
        self.commands.iter().any(matches) && !self.except.iter().any(matches)
    }
}
