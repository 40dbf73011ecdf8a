//! The `[adapter]` table of a profile: how an agent's hook is installed, what it sends, and what it takes back.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::inherited::AgentMode;
use super::shell_wrapper::{OwnScripts, ShellWrapper};

static COMMON: LazyLock<AdapterSpec> = LazyLock::new(|| {
    toml::from_str(include_str!("../../profiles/adapter.toml"))
        .expect("the built-in file is tested")
});

#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AdapterSpec {
    /// `chiton doctor` says when a newer one is installed.
    pub tested_version: Option<String>,
    /// Subcommands that run no agent, such as `login`. chiton adds no flags to them.
    management_subcommands: Vec<String>,
    /// With one of these the agent takes up an earlier conversation.
    resuming_arguments: Vec<String>,
    /// How the prompts start that the agent sends to itself, as when a background task ends. They begin no turn.
    /// An empty text stands for an empty prompt.
    own_prompts: Vec<String>,
    pub install: Option<Install>,
    /// The agent's name for each event that its hooks report.
    events: BTreeMap<HookEvent, String>,
    /// Where a message has a field, if not under that name: a key, or a JSON pointer.
    pub fields: BTreeMap<Field, String>,
    pub replies: BTreeMap<ReplyKind, Value>,
    pub prompts: Option<Prompts>,
    pub modes: Option<Modes>,
    pub shell: Option<ShellWrapper>,
    pub own_scripts: Option<OwnScripts>,
    /// Case and underscores do not count, so `web_fetch` is `WebFetch` too.
    tools: BTreeMap<ToolCategory, Vec<String>>,
    /// The names under which tools take each argument. The first that is there counts.
    arguments: BTreeMap<Argument, Vec<String>>,
}

/// What makes the agent run the hook. In its texts, `{hook}` is the hook's shell command, and `{folder}` holds `files`.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Install {
    /// They go before the user's.
    pub arguments: Vec<String>,
    /// Arguments that turn the agent's own prompts off.
    pub no_prompts: Vec<String>,
    /// If the user gives one of these flags, `no_prompts` is left out.
    pub keeps_prompts: Vec<String>,
    pub env: BTreeMap<String, String>,
    /// Guarded folders that the agent makes at each start. chiton makes them first, so that this does not ask.
    pub folders: Vec<std::path::PathBuf>,
    pub files: BTreeMap<String, InstalledFile>,
    /// What registers the hook for one event. `"{hooks}"` stands for a table with this under each event's name.
    pub entry: Option<Value>,
    /// In place of `entry`, for the event before a tool.
    pub before_tool_entry: Option<Value>,
}

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "a table with `json`, `text` or `plugin`"
)]
pub enum InstalledFile {
    Json {
        json: Value,
        /// Settings that this file takes the place of. The first that exists is laid over it.
        #[serde(default)]
        replaces: Vec<std::path::PathBuf>,
    },
    Text {
        text: String,
    },
    Plugin {
        plugin: Plugin,
    },
}

/// The plugins that come with chiton.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Plugin {
    Opencode,
    Pi,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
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

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, serde::Serialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Field {
    HookEventName,
    SessionId,
    AgentId,
    AgentType,
    ToolName,
    ToolUseId,
    ToolInput,
    ToolResponse,
    Error,
    Cwd,
    Prompt,
    PermissionMode,
}

/// What a hook prints. In each, `{event}` is the event's name, and `{text}` the reason or the news.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReplyKind {
    /// A yes before a tool that makes the agent skip its prompt. Without one, the hook prints nothing.
    Allow,
    Deny,
    /// Something for the model to know, after a tool or with a prompt.
    News,
    AllowPrompt,
    DenyPrompt,
}

/// The agent's own prompts for permission, which chiton's asks replace.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Prompts {
    /// Tools whose prompt is a question for the user, which chiton must not answer.
    pub dialog_tools: Vec<String>,
    /// Tools that prompt unless a rule of the agent's allows them.
    pub prompting_tools: Vec<String>,
}

/// How hook messages show which mode the agent is in.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, JsonSchema)]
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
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

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Argument {
    /// A shell command or a patch.
    Command,
    Path,
    Url,
    /// What sums up a call that names no file, command or host.
    Subject,
    /// What the model says that the call is for.
    Description,
    /// The whole of a file.
    Content,
    OldText,
    NewText,
    ReplaceAll,
}

impl AdapterSpec {
    pub fn common() -> Self {
        COMMON.clone()
    }

    /// Whether it describes an agent by itself, as opposed to adding to another table.
    pub fn is_whole(&self) -> bool {
        self.events.contains_key(&HookEvent::BeforeTool)
    }

    /// Lays `upper` over this one. Names add up, and each other table is replaced.
    pub fn merge(&mut self, upper: Self) {
        self.tested_version = upper.tested_version.or(self.tested_version.take());
        self.management_subcommands
            .extend(upper.management_subcommands);
        self.resuming_arguments.extend(upper.resuming_arguments);
        self.own_prompts.extend(upper.own_prompts);
        self.install = upper.install.or(self.install.take());
        self.events.extend(upper.events);
        self.fields.extend(upper.fields);
        self.replies.extend(upper.replies);
        self.prompts = upper.prompts.or(self.prompts.take());
        self.modes = upper.modes.or(self.modes.take());
        self.shell = upper.shell.or(self.shell.take());
        self.own_scripts = upper.own_scripts.or(self.own_scripts.take());
        for (category, names) in upper.tools {
            for known in self.tools.values_mut() {
                known.retain(|known| !names.iter().any(|name| is_same_tool(name, known)));
            }
            self.tools.entry(category).or_default().extend(names);
        }
        for (argument, names) in upper.arguments {
            self.arguments
                .entry(argument)
                .or_default()
                .splice(..0, names);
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

    pub fn is_management(&self, subcommand: &str) -> bool {
        self.management_subcommands
            .iter()
            .any(|name| name == subcommand)
    }

    pub fn is_own_prompt(&self, prompt: &str) -> bool {
        let prompt = prompt.trim_start();
        self.own_prompts
            .iter()
            .any(|start| prompt.starts_with(start) && start.is_empty() == prompt.is_empty())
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
        let (category, _) = self
            .tools
            .iter()
            .find(|(_, names)| names.iter().any(|name| is_same_tool(name, tool)))?;
        Some(*category)
    }

    /// The values that a tool's `input` has for this argument.
    pub fn argument<'a>(
        &'a self,
        argument: Argument,
        input: &'a Value,
    ) -> impl Iterator<Item = &'a Value> {
        let names = self.arguments.get(&argument).into_iter().flatten();
        names.filter_map(|name| input.get(name))
    }
}

fn is_same_tool(one: &str, other: &str) -> bool {
    let letters = |name: &str| name.to_lowercase().replace('_', "");
    letters(one) == letters(other)
}

impl Modes {
    pub fn named(&self, name: &str) -> Option<AgentMode> {
        self.reported.get(name).copied().or(self.other)
    }
}
