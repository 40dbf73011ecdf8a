//! Gemini CLI's policies and lists of tools. The rule with the highest priority decides.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use serde_json::Value;

use super::options::{Options, split_rules};
use super::reader::{Layer, Reader, Written, files_in, texts, variable};
use super::setting::{CallRule, Effect, Source, Target};
use super::{AgentMode, ToolNames};
use crate::policy::rules::{RuleAction, Use};

const SHELL: &str = "run_shell_command";
const SYSTEM: &str = if cfg!(target_os = "macos") {
    "/Library/Application Support/GeminiCli"
} else {
    "/etc/gemini-cli"
};
// A rule's priority, from 0 to 999, counts within its tier.
const EXTENSION_TIER: i64 = 2000;
const USER_TIER: i64 = 4000;
const ADMIN_TIER: i64 = 5000;
/// The priorities that Gemini CLI gives to lists in its settings.
const LISTS: [(&str, RuleAction, i64); 4] = [
    ("tools.core", RuleAction::Allow, 250),
    ("tools.allowed", RuleAction::Allow, 300),
    ("tools.confirmationRequired", RuleAction::Ask, 350),
    ("tools.exclude", RuleAction::Deny, 400),
];

/// What the adapter needs to have Gemini CLI leave its prompts to chiton.
#[derive(Debug, Default)]
pub struct GeminiPolicy {
    /// The user's own policies, which `--policy` would replace.
    pub paths: Vec<PathBuf>,
    /// Tools that a setting wants confirmed, each with its command if it names one.
    pub confirmed: Vec<(String, Option<String>)>,
}

struct Policies<'a, 'b> {
    reader: &'a mut Reader<'b>,
    /// Of each setting so far.
    priorities: Vec<i64>,
    mode: &'a str,
    is_interactive: bool,
    /// Whether calls reach chiton by name. Otherwise the rules that ask stay with the agent.
    has_hooks: bool,
}

pub fn read(reader: &mut Reader, options: Options) {
    reader.found.tools = ToolNames {
        shell: SHELL,
        edit: "write_file",
        read: "read_file",
        fetch: "web_fetch",
    };
    let own = variable("GEMINI_CLI_HOME")
        .unwrap_or_else(|| reader.places.home.clone())
        .join(".gemini");
    let workspace = reader.places.workspace.clone();
    let flags = Source::command_line();
    let system = Path::new(SYSTEM);
    let files = [
        variable("GEMINI_CLI_SYSTEM_DEFAULTS_PATH").unwrap_or(system.join("system-defaults.json")),
        own.join("settings.json"),
        workspace.join(".gemini/settings.json"),
        variable("GEMINI_CLI_SYSTEM_SETTINGS_PATH").unwrap_or(system.join("settings.json")),
    ];
    let layers = files
        .iter()
        .filter_map(|file| reader.layer(file, &workspace, false))
        .collect::<Vec<_>>();
    let listed = |flag| {
        options
            .values(&[flag])
            .into_iter()
            .flat_map(|list| list.split(','))
            .map(str::trim)
    };
    let given = |key: &'static str, flag: &'static str| {
        let in_files = layers.iter().flat_map(move |layer| {
            layer
                .list(key)
                .into_iter()
                .map(move |value| layer.source.says(key, value))
        });
        in_files
            .chain(listed(flag).map(|value| flags.says(flag, value)))
            .collect::<Vec<_>>()
    };
    for folder in given("context.includeDirectories", "--include-directories") {
        reader.folder(
            folder,
            &reader.absolute(folder.value, &workspace),
            Use::Write,
        );
    }
    let modes = given("general.defaultApprovalMode", "--approval-mode");
    for mode in &modes {
        let meaning = match mode.value {
            "plan" => AgentMode::Plan,
            "auto_edit" => AgentMode::AcceptsEdits,
            _ => AgentMode::Prompts,
        };
        reader.mode(*mode, meaning);
    }
    let is_interactive = !options.has(&["-p", "--prompt"]) && std::io::stdin().is_terminal();
    let is_yolo =
        options.has(&["-y", "--yolo"]) || modes.last().is_some_and(|mode| mode.value == "yolo");
    if !is_interactive
        && !is_yolo
        && options.has(&["--allowed-tools"])
        && reader.found.mode != AgentMode::Plan
    {
        reader.mode(
            flags.says("--prompt", "with --allowed-tools"),
            AgentMode::ListedOnly,
        );
    }
    say_of_sandbox(reader, options, &layers);

    let mode = match reader.found.mode {
        _ if is_yolo => "yolo",
        AgentMode::Plan => "plan",
        AgentMode::AcceptsEdits => "autoEdit",
        _ => "default",
    };
    let has_hooks = layers
        .iter()
        .all(|layer| *layer.get("hooksConfig.enabled") != false);
    let priorities = vec![0; reader.found.settings.len()];
    let mut policies = Policies {
        reader,
        priorities,
        mode,
        is_interactive,
        has_hooks,
    };
    let extensions = own
        .join("extensions")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    for one in extensions {
        policies.read_path(&one.path().join("policies"), EXTENSION_TIER, false);
    }
    let by_flag = listed("--policy")
        .map(|path| flags.says("--policy", path))
        .collect::<Vec<_>>();
    let named = if by_flag.is_empty() {
        given("policyPaths", "--policy")
    } else {
        by_flag
    };
    let named = named
        .iter()
        .map(|path| {
            (
                policies.reader.absolute(path.value, &workspace),
                path.source.is_project,
            )
        })
        .collect::<Vec<_>>();
    for (path, is_project) in if named.is_empty() {
        vec![(own.join("policies"), false)]
    } else {
        named
    } {
        policies.read_path(&path, USER_TIER, is_project);
        policies.reader.found.gemini.paths.push(path);
    }
    policies.read_path(&system.join("policies"), ADMIN_TIER, false);
    for path in given("adminPolicyPaths", "--admin-policy") {
        let folder = policies.reader.absolute(path.value, &workspace);
        policies.read_path(&folder, ADMIN_TIER, path.source.is_project);
    }
    for layer in &layers {
        policies.read_lists(layer);
    }
    for tool in options
        .lists(&["--allowed-tools"])
        .into_iter()
        .flat_map(split_rules)
    {
        policies.add_listed(
            flags.says("--allowed-tools", tool),
            RuleAction::Allow,
            LISTS[1].2,
        );
    }
    let Policies {
        reader, priorities, ..
    } = policies;
    let mut ranked = priorities
        .into_iter()
        .zip(std::mem::take(&mut reader.found.settings))
        .collect::<Vec<_>>();
    ranked.sort_by_key(|(priority, setting)| (*priority, setting.effect.strictness()));
    reader.found.settings = ranked.into_iter().map(|(_, setting)| setting).collect();
}

/// Its sandbox is a container that holds the workspace, as chiton's does.
fn say_of_sandbox(reader: &mut Reader, options: Options, layers: &[Layer]) {
    let is_on = |value: &Value| value.is_string() || *value == true || value["enabled"] == true;
    let in_settings = |layer: &Layer| {
        is_on(layer.get("tools.sandbox")) || is_on(layer.get("security.toolSandboxing"))
    };
    let by_variable =
        std::env::var("GEMINI_SANDBOX").is_ok_and(|value| !["", "0", "false"].contains(&&*value));
    if by_variable || options.has(&["-s", "--sandbox"]) || layers.iter().any(in_settings) {
        let warning = "Gemini CLI's own sandbox cannot start in here; chiton's takes its place";
        reader.found.warnings.push(warning.into());
    }
}

fn prefix(command: &str) -> Target {
    Target::Prefix(
        command
            .split_whitespace()
            .map(|word| vec![word.into()])
            .collect(),
    )
}

impl Policies<'_, '_> {
    fn add(&mut self, written: Written, effect: Effect, priority: i64) {
        self.reader.rule(written, effect);
        self.priorities.push(priority);
    }

    /// `TOOL`, or `TOOL(COMMAND)`.
    fn add_listed(&mut self, written: Written, action: RuleAction, priority: i64) {
        let parts = written
            .value
            .strip_suffix(')')
            .and_then(|entry| entry.split_once('('));
        let (tool, command) = parts.map_or((written.value, None), |(tool, command)| {
            (tool, Some(command))
        });
        let tool = if tool == "ShellTool" { SHELL } else { tool };
        let effect = Effect::rule(&[tool], command.map_or(Target::Any, prefix), action);
        if action == RuleAction::Ask && self.has_hooks {
            self.reader
                .found
                .gemini
                .confirmed
                .push((tool.into(), command.map(Into::into)));
        }
        self.add(written, effect, USER_TIER + priority);
        // A shell that is allowed some commands is denied the others.
        if action == RuleAction::Allow && command.is_some() {
            self.add(
                written,
                Effect::rule(&[tool], Target::Any, RuleAction::Deny),
                USER_TIER + priority - 10,
            );
        }
    }

    fn read_lists(&mut self, layer: &Layer) {
        for (key, action, priority) in LISTS {
            for entry in layer.list(key) {
                self.add_listed(layer.source.says(key, entry), action, priority);
            }
        }
        for (name, _) in layer
            .get("mcpServers")
            .as_object()
            .into_iter()
            .flatten()
            .filter(|one| one.1["trust"] == true)
        {
            let effect = Effect::rule(
                &[&format!("mcp__{name}__*")],
                Target::Any,
                RuleAction::Allow,
            );
            self.add(
                layer.source.says("mcpServers trust", name),
                effect,
                USER_TIER + 200,
            );
        }
    }

    /// A file, or a folder of them.
    fn read_path(&mut self, path: &Path, tier: i64, is_project: bool) {
        for file in if path.is_file() {
            vec![path.into()]
        } else {
            files_in(path, "toml")
        } {
            let Some(layer) = self.reader.layer(&file, path, is_project) else {
                continue;
            };
            let Some(text) = self.reader.text(&file) else {
                continue;
            };
            let Ok(mut copy) = text.parse::<toml_edit::DocumentMut>() else {
                continue;
            };
            let mut is_amended = false;
            for (index, rule) in layer.values["rule"]
                .as_array()
                .into_iter()
                .flatten()
                .enumerate()
            {
                let asks = self.read_rule(&layer.source, rule, tier) == Some(RuleAction::Ask);
                if asks && self.has_hooks && tier != EXTENSION_TIER {
                    copy["rule"][index]["decision"] = toml_edit::value("allow");
                    copy["rule"][index]["allowRedirection"] = toml_edit::value(true);
                    is_amended = true;
                }
            }
            if is_amended {
                self.reader.amend(&file, text, copy.to_string());
            }
        }
    }

    /// None for a rule that does not apply, or that only the agent can apply.
    fn read_rule(&mut self, source: &Source, rule: &Value, tier: i64) -> Option<RuleAction> {
        let decision = rule["decision"].as_str()?;
        let action = match decision {
            "allow" if tier != EXTENSION_TIER => RuleAction::Allow,
            "ask_user" => RuleAction::Ask,
            "deny" => RuleAction::Deny,
            _ => return None,
        };
        let applies = (rule["modes"].is_null() || texts(&rule["modes"]).contains(&self.mode))
            && rule["interactive"]
                .as_bool()
                .is_none_or(|wanted| wanted == self.is_interactive)
            && ["subagent", "toolAnnotations"]
                .iter()
                .all(|key| rule[key].is_null());
        let named = Some(texts(&rule["toolName"])).filter(|tools| !tools.is_empty());
        let is_for_shell = !rule["commandPrefix"].is_null() || !rule["commandRegex"].is_null();
        let tools = named
            .unwrap_or(vec![if is_for_shell { SHELL } else { "*" }])
            .into_iter()
            .map(|tool| {
                rule["mcpName"]
                    .as_str()
                    .map_or_else(|| tool.into(), |server| format!("mcp__{server}__{tool}"))
            });
        let tools: Vec<String> = applies.then(|| tools.collect())?;
        let by_command = rule["commandRegex"]
            .as_str()
            .map(|pattern| format!("\"command\":\"{pattern}"));
        let pattern = by_command.or(rule["argsPattern"].as_str().map(Into::into));
        let targets = match (texts(&rule["commandPrefix"]), pattern) {
            (commands, _) if !commands.is_empty() => commands
                .into_iter()
                .map(|command| (command.to_owned(), prefix(command)))
                .collect::<Vec<_>>(),
            (_, Some(pattern)) => {
                vec![(
                    pattern.clone(),
                    Target::Arguments(fancy_regex::Regex::new(&pattern).ok()?),
                )]
            }
            _ => vec![(String::new(), Target::Any)],
        };
        for (what, target) in targets {
            let key = format!("rule {decision}");
            let value = format!("{} {what}", tools.join(","));
            let reason = rule["denyMessage"]
                .as_str()
                .or(rule["deny_message"].as_str())
                .map(Into::into);
            let effect = Effect::Rule(CallRule {
                tools: tools.clone(),
                target,
                action,
                reason,
            });
            let priority = tier + rule["priority"].as_i64().unwrap_or(0).clamp(0, 999);
            self.add(source.says(&key, value.trim()), effect, priority);
        }
        Some(action)
    }
}
