//! The scripts that an agent gives to a shell: those around a tool's command, and its own.

use schemars::JsonSchema;
use serde::Deserialize;

use super::shell;

/// What the agent puts around a tool's command.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ShellWrapper {
    /// A script that only runs its second argument in the shell that is its first.
    pub trampoline: Option<String>,
    /// The shells in which tools run, if the agent runs its own scripts in another.
    pub programs: Vec<String>,
    /// A script without this text runs no tool's command.
    mark: String,
    /// Each that is there is taken off, the outermost first.
    wrappers: Vec<Wrapper>,
    /// Whether the command is the argument of the script's last `eval`.
    is_evaluated: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Wrapper {
    start: String,
    /// Texts that follow the start, with anything before each.
    through: Vec<String>,
    end: String,
}

/// Marks of the shell scripts that the agent runs for itself, outside any tool call.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct OwnScripts {
    containing: Vec<String>,
    equal_to: Vec<String>,
    ending_with: Vec<String>,
    /// A script with one of these is never the agent's own.
    unless_containing: Vec<String>,
}

impl ShellWrapper {
    pub fn command_in(&self, mut script: &str) -> Option<String> {
        if !script.contains(&self.mark) {
            return None;
        }
        for wrapper in &self.wrappers {
            script = wrapper.inside(script).unwrap_or(script);
        }
        if !self.is_evaluated {
            return Some(script.into());
        }
        let eval = shell::parse(script)?
            .commands
            .into_iter()
            .rfind(|words| words.first().is_some_and(|name| name.text == "eval"))?;
        let command = eval.into_iter().nth(1)?;
        command.literal.then_some(command.text)
    }
}

impl Wrapper {
    fn inside<'a>(&self, script: &'a str) -> Option<&'a str> {
        let mut rest = script.strip_prefix(&self.start)?;
        for text in &self.through {
            (_, rest) = rest.split_once(text)?;
        }
        rest.strip_suffix(&self.end)
    }
}

impl OwnScripts {
    pub fn matches(&self, script: &str) -> bool {
        let contains = |mark: &String| script.contains(mark);
        if self.unless_containing.iter().any(contains) {
            return false;
        }
        self.containing.iter().any(contains)
            || self.equal_to.iter().any(|whole| script == whole)
            || self.ending_with.iter().any(|end| script.ends_with(end))
    }
}
