//! Claude Code: its own prompts are turned off for this run, and a hook brings each call to chiton.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::hook;
use crate::error::{Context, Error, Result};
use crate::event::text::{command_line, quote};
use crate::gate::Recognizer;
use crate::policy::commands::base_name;
use crate::policy::document::read_small;
use crate::policy::{Places, shell};

const MAX_SETTINGS_BYTES: u64 = 64 << 20;
/// A hook that times out lets its call through, so an ask may wait for a day.
const HOOK_TIMEOUT_SECONDS: u32 = 86_400;

pub struct Commands {
    /// The hooks, status line and MCP servers that were configured when the session began.
    configured: Vec<Vec<String>>,
}

pub fn prepare(
    hooks: &hook::Server,
    places: &Places,
    argv: &mut Vec<OsString>,
    env: &mut BTreeMap<OsString, OsString>,
) -> Result<Commands> {
    let own_path = std::env::current_exe().context("cannot find chiton's own program")?;
    let hook = format!("{} {} {}", quote(&own_path.to_string_lossy()), hook::COMMAND, hooks.name());
    let mut settings = take_settings(argv)?;
    take_over(&mut settings, &hook)
        .ok_or_else(|| Error::new("--settings: `hooks` or `sandbox` has the wrong shape"))?;
    let settings = Value::Object(settings);
    argv.splice(
        1..1,
        ["--dangerously-skip-permissions".into(), "--settings".into(), settings.to_string().into()],
    );
    if rustix::process::geteuid().is_root() {
        env.insert("IS_SANDBOX".into(), "1".into());
    }

    let mut configured = Vec::new();
    collect_commands(&settings, &mut configured);
    let moved = std::env::var_os("CLAUDE_CONFIG_DIR").map(std::path::PathBuf::from);
    let state = moved.clone().unwrap_or_else(|| places.home.join(".claude"));
    let project = [".claude/settings.json", ".claude/settings.local.json", ".mcp.json"]
        .map(|name| places.workspace.join(name));
    let user = [state.join("settings.json"), moved.as_ref().unwrap_or(&places.home).join(".claude.json")];
    for file in user.iter().chain(&project) {
        let parsed =
            read_small(file, MAX_SETTINGS_BYTES).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
        collect_commands(&parsed.unwrap_or_default(), &mut configured);
    }
    Ok(Commands { configured })
}

/// Claude Code reads only one `--settings`, so the user's own is folded into ours.
fn take_settings(argv: &mut Vec<OsString>) -> Result<Map<String, Value>> {
    let options = argv.iter().take_while(|word| *word != "--").map(|word| word.to_string_lossy());
    let found = options.enumerate().find(|(_, word)| word == "--settings" || word.starts_with("--settings="));
    let Some((index, inline)) =
        found.map(|(index, word)| (index, word.split_once('=').map(|(_, value)| value.to_owned())))
    else {
        return Ok(Map::new());
    };
    argv.remove(index);
    let value = inline.or_else(|| (index < argv.len()).then(|| argv.remove(index).to_string_lossy().into()));
    let value = value.ok_or_else(|| Error::new("--settings needs a file or JSON"))?;
    let json = match value.trim_start().starts_with('{') {
        true => value.into_bytes(),
        false => read_small(Path::new(&value), MAX_SETTINGS_BYTES)
            .context(format_args!("cannot read --settings {value}"))?,
    };
    serde_json::from_slice(&json).context("--settings is not a JSON object")
}

fn take_over(settings: &mut Map<String, Value>, command: &str) -> Option<()> {
    settings.insert("skipDangerousModePermissionPrompt".into(), true.into());
    settings.insert("disableAllHooks".into(), false.into());
    settings.entry("sandbox").or_insert(json!({})).as_object_mut()?.insert("enabled".into(), false.into());
    let hooks = settings.entry("hooks").or_insert(json!({})).as_object_mut()?;
    for event in
        [hook::BEFORE_TOOL, hook::AFTER_TOOL, hook::AFTER_FAILED_TOOL].into_iter().chain(hook::BETWEEN_TURNS)
    {
        let mut entry = json!({"type": "command", "command": command, "timeout": HOOK_TIMEOUT_SECONDS});
        if event == hook::BEFORE_TOOL {
            entry["onFailure"] = "block".into();
        }
        hooks.entry(event).or_insert(json!([])).as_array_mut()?.push(json!({"hooks": [entry]}));
    }
    Some(())
}

fn collect_commands(settings: &Value, found: &mut Vec<Vec<String>>) {
    let arguments = settings["args"].as_array().into_iter().flatten().filter_map(Value::as_str);
    found.extend(
        settings["command"]
            .as_str()
            .map(|command| [command].into_iter().chain(arguments).map(Into::into).collect()),
    );
    found.extend(settings["apiKeyHelper"].as_str().map(|command| vec![command.into()]));
    let nested = settings
        .as_object()
        .into_iter()
        .flat_map(Map::values)
        .chain(settings.as_array().into_iter().flatten());
    nested.for_each(|value| collect_commands(value, found));
}

/// The script of `SHELL -c [-l] SCRIPT`.
fn shell_script(argv: &[String]) -> Option<&str> {
    let [shell, flags @ .., script] = argv else { return None };
    let is_shell = ["sh", "bash", "zsh"].contains(&base_name(shell));
    (is_shell && flags.iter().any(|flag| flag == "-c") && flags.iter().all(|flag| flag.starts_with('-')))
        .then_some(script)
}

impl Recognizer for Commands {
    /// The wrapper ends in `eval 'COMMAND' … && pwd -P >| FILE`.
    fn tool_command(&self, argv: &[String]) -> Option<String> {
        let script = shell::parse(shell_script(argv).filter(|script| script.contains("pwd -P >|"))?)?;
        let eval = script
            .commands
            .into_iter()
            .rev()
            .find(|words| words.first().is_some_and(|name| name.text == "eval"))?;
        eval.into_iter().nth(1).filter(|word| word.literal).map(|word| word.text)
    }

    fn is_housekeeping(&self, argv: &[String]) -> bool {
        let script = shell_script(argv);
        let is_configured = |command: &Vec<String>| match (&command[..], argv) {
            ([line], _) if script == Some(line) => true,
            ([name, arguments @ ..], [program, given @ ..]) => {
                base_name(name) == base_name(program) && arguments == given
            }
            _ => script == Some(&command_line(command)),
        };
        let takes_shell_snapshot = |script: &str| {
            script.contains("SNAPSHOT_FILE=") || script == "env" || script.ends_with("} && env")
        };
        self.configured.iter().any(is_configured) || script.is_some_and(takes_shell_snapshot)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_is_found_in_the_wrapper() {
        let script = r#"source /s.sh 2>/dev/null || true && { 'eval' 'x' || :; } && eval 'echo '"'"'a b'"'"' > f' < /dev/null && pwd -P >| /tmp/c"#;
        let argv = ["/bin/bash", "-c", script].map(String::from);
        assert_eq!(
            Commands { configured: Vec::new() }.tool_command(&argv).as_deref(),
            Some("echo 'a b' > f")
        );
    }

    #[test]
    fn the_users_own_settings_are_kept() {
        let own = r#"{"model":"m","disableAllHooks":true,"hooks":{"PreToolUse":[{"hooks":[]}]}}"#;
        let mut argv = ["claude", "--settings", own, "-p"].map(OsString::from).to_vec();
        let mut settings = take_settings(&mut argv).unwrap();
        take_over(&mut settings, "hook").unwrap();
        assert_eq!(argv, ["claude", "-p"]);
        assert_eq!((&settings["model"], &settings["disableAllHooks"]), (&json!("m"), &json!(false)));
        assert_eq!(settings["hooks"]["PreToolUse"][1]["hooks"][0]["command"], "hook");
    }
}
