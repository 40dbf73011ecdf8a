//! Gemini CLI takes hooks only from files. So when it reads the user's settings, it is handed a copy
//! with chiton's hook and gateway added, which are taken out again of whatever it saves.

use std::path::{Path, PathBuf};

use jsonc_parser::cst::{CstInputValue, CstObjectProp, CstRootNode};

use super::configured::MAX_SETTINGS_BYTES;
use super::mcp::{Front, Server};
use super::{HOOK_TIMEOUT_SECONDS, Start, Ways, hook};
use crate::error::{Context, Result};
use crate::policy::canonical;
use crate::policy::document::read_small;
use crate::policy::inherited::AgentMode;
use crate::policy::inherited::options::Options;

const MANAGEMENT: [&str; 9] = [
    "mcp",
    "extensions",
    "extension",
    "skills",
    "skill",
    "hooks",
    "hook",
    "gemma",
    "models",
];
/// The tools that prompt unless a rule allows them.
const PROMPTING: [&str; 7] = [
    "run_shell_command",
    "write_file",
    "replace",
    "web_fetch",
    "activate_skill",
    "save_memory",
    "mcp_*",
];
/// Just above the priority of `tools.confirmationRequired`.
const ABOVE_CONFIRMED: i64 = 351;
const EVENTS: [&str; 4] = ["BeforeTool", "AfterTool", "BeforeAgent", "AfterAgent"];

pub struct Amendment {
    file: PathBuf,
    /// The project's settings, which get the gateway alone.
    project_file: PathBuf,
    command: String,
    front: Front,
}

pub fn prepare(start: &mut Start) -> Result<Ways> {
    let options = start.options();
    if options
        .first()
        .is_some_and(|word| MANAGEMENT.contains(&&**word))
    {
        return Ok(Ways::default());
    }
    start.remove_switches(&["-s", "--sandbox"]);
    // As a flag, a project's settings cannot lift it.
    if start.inherited.mode == AgentMode::Plan
        && !Options(&options).has(&["--approval-mode", "--approvalMode", "-y", "--yolo"])
    {
        start.insert(1, ["--approval-mode=plan"]);
    }
    if start.inherited.mode != AgentMode::ListedOnly {
        leave_prompts_to_chiton(start)?;
    }
    let home =
        std::env::var_os("GEMINI_CLI_HOME").map_or_else(|| start.places.home.clone(), Into::into);
    let file = canonical(&home.join(".gemini/settings.json"));
    // It looks for the file before it opens it. Its first log-in would make one anyway.
    if !file.exists() {
        let made = file
            .parent()
            .map(std::fs::create_dir_all)
            .transpose()
            .and_then(|_| std::fs::write(&file, "{}\n"));
        made.context(format_args!("cannot create {}", file.display()))?;
    }
    Ok(Ways {
        tool_command,
        amendment: Some(Amendment {
            file,
            project_file: start.places.workspace.join(".gemini/settings.json"),
            command: start.hook_command()?,
            front: start.front()?,
        }),
        ..Ways::default()
    })
}

/// A policy allows what would prompt. It is weaker than each of the user's rules, and no part of plan mode.
fn leave_prompts_to_chiton(start: &mut Start) -> Result<()> {
    let allow = |priority: i64, tools: toml::Value, command: Option<&String>| {
        let mut rule = toml::toml! {
            toolName = tools
            decision = "allow"
            priority = priority
            allowRedirection = true
            modes = ["default", "autoEdit", "yolo"]
        };
        rule.extend(command.map(|command| ("commandPrefix".into(), command.as_str().into())));
        rule
    };
    let own = &start.inherited.gemini;
    let confirmed = own.confirmed.iter();
    let confirmed = confirmed
        .map(|(tool, command)| allow(ABOVE_CONFIRMED, tool.as_str().into(), command.as_ref()));
    let rules = confirmed
        .chain([allow(0, PROMPTING.to_vec().into(), None)])
        .collect::<Vec<_>>();
    let file = start.temp.join("chiton-policy.toml");
    std::fs::write(&file, toml::toml! { rule = rules }.to_string())
        .context("cannot write the policy for Gemini CLI")?;
    let paths = own.paths.iter().filter(|path| path.exists()).chain([&file]);
    let flags = paths
        .map(|path| format!("--policy={}", path.display()))
        .collect::<Vec<_>>();
    start.remove(&["--policy"]);
    start.insert(1, flags);
    Ok(())
}

/// It sets shell options first, and may put the command in a subshell to learn of its background jobs.
fn tool_command(script: &str) -> Option<String> {
    let (_, command) = script
        .split_once("shopt -u promptvars")?
        .1
        .split_once("; ")?;
    let wrapped = || {
        command
            .strip_prefix("_bgpids_file=")?
            .split_once("' EXIT\n")?
            .1
            .strip_suffix("\n)\n__code=$?\nexit $__code")
    };
    Some(wrapped().unwrap_or(command).into())
}

fn parse(content: &[u8]) -> Option<CstRootNode> {
    CstRootNode::parse(
        std::str::from_utf8(content).ok()?,
        &jsonc_parser::ParseOptions::default(),
    )
    .ok()
}

/// Gives each local server the command that `change` makes of it.
fn change_servers(root: &CstRootNode, change: impl Fn(&Server) -> Option<Vec<String>>) {
    let servers = root
        .object_value()
        .and_then(|settings| settings.object_value("mcpServers"));
    let change_one = |property: &CstObjectProp| {
        let name = property.name()?.decoded_value().ok()?;
        let entry = property.object_value()?;
        let definition = jsonc_parser::parse_to_serde_value(
            &entry.to_string(),
            &jsonc_parser::ParseOptions::default(),
        )
        .ok()?;
        let command = change(&Server {
            name,
            definition,
            file: None,
        })?;
        let (program, arguments) = command.split_first()?;
        let arguments =
            CstInputValue::Array(arguments.iter().map(|word| word.as_str().into()).collect());
        entry.get("command")?.set_value(program.as_str().into());
        match entry.get("args") {
            Some(old) => old.set_value(arguments),
            None => drop(entry.append("args", arguments)),
        }
        Some(())
    };
    for property in servers.iter().flat_map(|servers| servers.properties()) {
        _ = change_one(&property);
    }
}

impl Amendment {
    fn concerns(&self, path: &Path) -> Option<()> {
        (path == self.file || path == self.project_file).then_some(())
    }

    pub fn add(&self, path: &Path) -> Option<Vec<u8>> {
        let root = self
            .concerns(path)
            .and_then(|()| parse(&read_small(path, MAX_SETTINGS_BYTES).ok()?))?;
        change_servers(&root, |server| self.front.wrap(server));
        if path != self.file {
            return Some(root.to_string().into());
        }
        let hooks = root
            .object_value_or_create()?
            .object_value_or_create("hooks")?;
        for event in EVENTS {
            let fields = [
                ("type", "command".into()),
                ("name", "chiton".into()),
                ("command", self.command.as_str().into()),
                (
                    "timeout",
                    CstInputValue::Number((HOOK_TIMEOUT_SECONDS * 1000).to_string()),
                ),
            ];
            let entry =
                CstInputValue::Object(fields.map(|(key, value)| (key.into(), value)).into());
            hooks
                .array_value_or_create(event)?
                .append(CstInputValue::Object(vec![(
                    "hooks".into(),
                    CstInputValue::Array(vec![entry]),
                )]));
        }
        Some(root.to_string().into())
    }

    pub fn remove(&self, path: &Path, content: &[u8]) -> Option<Vec<u8>> {
        let root = self.concerns(path).and_then(|()| parse(content))?;
        change_servers(&root, |server| self.front.unwrap(&server.command()));
        let Some(property) = root
            .object_value()?
            .get("hooks")
            .filter(|_| path == self.file)
        else {
            return Some(root.to_string().into());
        };
        let hooks = property.object_value()?;
        for event in EVENTS.iter().filter_map(|event| hooks.get(event)) {
            let entries = event.array_value()?;
            for entry in entries
                .elements()
                .into_iter()
                .filter(|entry| entry.to_string().contains(hook::COMMAND))
            {
                entry.remove();
            }
            if entries.elements().is_empty() {
                event.remove();
            }
        }
        if hooks.properties().is_empty() {
            property.remove();
        }
        Some(root.to_string().into())
    }
}
