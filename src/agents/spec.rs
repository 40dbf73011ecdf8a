//! What is known of each agent, as the files in `profiles/adapters` give it.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::policy::Adapter;
use crate::policy::inherited::AgentMode;

static CLAUDE: LazyLock<AdapterSpec> =
    LazyLock::new(|| parse(include_str!("../../profiles/adapters/claude.toml")));
static CODEX: LazyLock<AdapterSpec> =
    LazyLock::new(|| parse(include_str!("../../profiles/adapters/codex.toml")));
static DEMO: LazyLock<AdapterSpec> =
    LazyLock::new(|| parse(include_str!("../../profiles/adapters/demo.toml")));
static GEMINI: LazyLock<AdapterSpec> =
    LazyLock::new(|| parse(include_str!("../../profiles/adapters/gemini.toml")));
static OPENCODE: LazyLock<AdapterSpec> =
    LazyLock::new(|| parse(include_str!("../../profiles/adapters/opencode.toml")));
static COMMON_TOOLS: LazyLock<ToolTable> =
    LazyLock::new(|| parse(include_str!("../../profiles/adapters/common.toml")));

fn parse<T: DeserializeOwned>(text: &str) -> T {
    toml::from_str(text).expect("a built-in adapter spec is valid")
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AdapterSpec {
    /// Subcommands that run no agent, such as `login`. chiton adds no flags to them.
    #[serde(default)]
    management_subcommands: Vec<String>,
    #[serde(default)]
    resuming_arguments: Vec<String>,
    /// The agent's name for each event that its hooks report.
    events: BTreeMap<HookEvent, String>,
    /// How the prompts start that the agent sends to itself, as when a background task ends. They begin no turn.
    #[serde(default)]
    own_prompts: Vec<String>,
    #[serde(default)]
    pub denial_format: DenialFormat,
    #[serde(default)]
    pub prompts: Prompts,
    #[serde(default)]
    pub modes: Modes,
    #[serde(default)]
    pub own_scripts: OwnScripts,
    /// A script that only runs its second argument in the shell that is its first.
    pub trampoline: Option<String>,
    #[serde(default)]
    tools: ToolTable,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HookEvent {
    /// A conversation begins, or is resumed.
    Start,
    BeforeTool,
    /// The agent is about to prompt the user.
    Permission,
    AfterTool,
    AfterFailedTool,
    /// The user has sent a prompt, which begins a turn.
    Prompt,
    /// The turn is over. No call is running after this, even if one was interrupted without a word.
    Stop,
}

/// Where in its output a hook says that a call is denied.
#[derive(Debug, Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DenialFormat {
    /// Under `hookSpecificOutput`.
    #[default]
    HookSpecific,
    TopLevel,
}

/// The agent's own prompts for permission, which chiton's asks replace.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Prompts {
    /// Whether a yes from the hook before a tool makes the agent skip its prompt.
    pub skipped_by_hook: bool,
    /// Tools whose prompt is a question for the user, which chiton must not answer.
    pub dialog_tools: Vec<String>,
    /// Tools that prompt unless a rule of the agent's allows them.
    pub prompting_tools: Vec<String>,
}

/// How hook messages show which mode the agent is in.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Modes {
    /// What each value of a message's `permission_mode` means.
    reported: BTreeMap<String, AgentMode>,
    /// What any other value means. If this is not set, such a value is ignored.
    other: Option<AgentMode>,
    /// Once one of these has run, the agent is in plan mode.
    pub tools_entering_plan: Vec<String>,
    /// Once one of these has run, it no longer is.
    pub tools_leaving_plan: Vec<String>,
    /// Plan mode has none of these, so a call of one shows that it is over.
    pub tools_absent_in_plan: Vec<String>,
}

/// Marks of the shell scripts that the agent runs for itself, outside any tool call.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct OwnScripts {
    containing: Vec<String>,
    equal_to: Vec<String>,
    ending_with: Vec<String>,
    /// A script with one of these is never the agent's own.
    unless_containing: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolCategory {
    Shell,
    /// Changes one file.
    Edit,
    /// Changes the files that a patch names.
    Patch,
    Read,
    /// Lists or searches a folder.
    Search,
    Fetch,
    /// Runs at the model provider.
    WebSearch,
    /// Has no effect outside the agent, such as a to-do list.
    Passive,
}

/// The names of tools. Case and underscores do not count, so `web_fetch` is `WebFetch` too.
type ToolTable = BTreeMap<ToolCategory, Vec<String>>;

impl AdapterSpec {
    /// Parses the adapter's file the first time.
    pub fn of(adapter: Adapter) -> &'static Self {
        match adapter {
            Adapter::Claude => &CLAUDE,
            Adapter::Codex => &CODEX,
            Adapter::Gemini => &GEMINI,
            Adapter::Opencode => &OPENCODE,
            Adapter::Demo | Adapter::None => &DEMO,
        }
    }

    /// Whether the agent takes up an earlier conversation with these arguments.
    pub fn resumes(&self, arguments: &[std::ffi::OsString]) -> bool {
        arguments.iter().any(|word| {
            let word = word.to_string_lossy();
            let name = word.split('=').next().unwrap_or_default();
            self.resuming_arguments.iter().any(|known| known == name)
        })
    }

    /// Parses each file as it is reached.
    pub fn all() -> impl Iterator<Item = &'static Self> {
        let specs = [&CLAUDE, &CODEX, &DEMO, &GEMINI, &OPENCODE];
        specs.into_iter().map(LazyLock::force)
    }

    pub fn is_management(&self, subcommand: &str) -> bool {
        self.management_subcommands
            .iter()
            .any(|name| name == subcommand)
    }

    pub fn is_own_prompt(&self, prompt: &str) -> bool {
        let prompt = prompt.trim_start();
        self.own_prompts
            .iter()
            .any(|start| prompt.starts_with(start))
    }

    /// Each event that the agent reports, with the agent's name for it.
    pub fn events(&self) -> impl Iterator<Item = (HookEvent, &str)> {
        self.events
            .iter()
            .map(|(event, name)| (*event, name.as_str()))
    }

    pub fn event_named(&self, name: &str) -> Option<HookEvent> {
        let (event, _) = self.events().find(|(_, own)| *own == name)?;
        Some(event)
    }

    pub fn name_of(&self, event: HookEvent) -> Option<&str> {
        self.events.get(&event).map(String::as_str)
    }

    /// None for a tool that chiton does not know.
    pub fn category_of(&self, tool: &str) -> Option<ToolCategory> {
        let tool = normalized(tool);
        let (category, _) = self
            .tool_lists()
            .find(|(_, names)| names.iter().any(|name| normalized(name) == tool))?;
        Some(*category)
    }

    fn tool_lists(&self) -> impl Iterator<Item = (&ToolCategory, &Vec<String>)> {
        self.tools.iter().chain(COMMON_TOOLS.iter())
    }
}

fn normalized(tool: &str) -> String {
    tool.to_lowercase().replace('_', "")
}

impl Modes {
    pub fn named(&self, name: &str) -> Option<AgentMode> {
        self.reported.get(name).copied().or(self.other)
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

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_spec_parses_and_names_no_tool_twice() {
        for spec in AdapterSpec::all() {
            assert!(spec.name_of(HookEvent::BeforeTool).is_some());
            let mut seen = BTreeSet::new();
            for name in spec.tool_lists().flat_map(|(_, names)| names) {
                assert!(seen.insert(normalized(name)), "{name}");
            }
        }
    }

    #[test]
    fn a_tool_is_known_whatever_its_case_and_underscores() {
        assert_eq!(CLAUDE.category_of("WebFetch"), Some(ToolCategory::Fetch));
        assert_eq!(GEMINI.category_of("web_fetch"), Some(ToolCategory::Fetch));
        assert_eq!(CLAUDE.category_of("mcp__notes__read"), None);
    }

    #[test]
    fn a_mode_of_claude_code_means_the_same_in_a_message_as_in_its_settings() {
        let listed = CLAUDE.modes.reported.keys().map(String::as_str);
        for name in listed.chain(["auto"]) {
            assert_eq!(CLAUDE.modes.named(name), Some(AgentMode::of_claude(name)));
        }
    }

    #[test]
    fn a_tools_command_cannot_pass_for_a_shell_snapshot() {
        let own = &CLAUDE.own_scripts;
        assert!(own.matches("SNAPSHOT_FILE=/s.sh; :"));
        assert!(!own.matches("eval 'SNAPSHOT_FILE=x' && pwd -P >| /tmp/c"));
    }
}
