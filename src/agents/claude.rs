//! Claude Code: a hook brings each call to chiton, and answers the prompts that would follow.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::configured::MAX_SETTINGS_BYTES;
use super::{HOOK_TIMEOUT_SECONDS, Start, Ways, hook, mcp};
use crate::error::{Context, Error, Result};
use crate::policy::document::read_small;
use crate::policy::inherited::AgentMode;
use crate::policy::shell;

/// These run no conversation here. After a flag of chiton's, some would be taken for a prompt.
#[rustfmt::skip]
const SUBCOMMANDS: [&str; 28] = [
    "accept-program", "agents", "attach", "auth", "auto-mode", "config", "daemon", "doctor", "gateway", "import",
    "install", "kill", "logs", "mcp", "migrate-installer", "plugin", "plugins", "project", "purge", "rc",
    "remote-control", "respawn", "rm", "setup-token", "stop", "ultrareview", "update", "upgrade",
];

pub fn prepare(start: &mut Start) -> Result<Ways> {
    // The kernel can only be told of a folder that exists, and it runs programs from there.
    let own = std::env::var_os("CLAUDE_CONFIG_DIR")
        .map_or_else(|| start.places.home.join(".claude"), Into::into);
    std::fs::create_dir_all(&own).context(format_args!("cannot create {}", own.display()))?;
    if !start.is_supervised {
        start
            .env
            .insert("CLAUDE_CODE_TMPDIR".into(), start.temp.into());
    }
    // As root it refuses the user's own flag to skip permissions. Under gVisor it is root, with no rights.
    if rustix::process::geteuid().is_root() || !start.is_supervised {
        start.env.insert("IS_SANDBOX".into(), "1".into());
    }
    let ways = Ways {
        tool_command,
        is_own_script: takes_shell_snapshot,
        ..Ways::default()
    };
    if start
        .options()
        .first()
        .is_some_and(|word| SUBCOMMANDS.contains(&&**word))
    {
        return Ok(ways);
    }
    let mut settings = Map::new();
    while let Some(given) = take_settings(start.argv)? {
        settings = given;
    }
    start.configured.add(&settings.clone().into());
    front_servers(start)?;
    // Its shell would otherwise fork, and wait.
    take_over(&mut settings, &format!("exec {}", start.hook_command()?)).ok_or_else(|| {
        Error::new("--settings: `hooks` or `sandbox` has the wrong shape")
            .hint("make each an object, with a list for each hook event")
    })?;
    // Its own default is a classifier that stands in for the user's answers, as chiton does.
    // A mode that limits is repeated here, where a project's settings cannot lift it.
    let mode = match start.inherited.mode {
        AgentMode::Plan => Some("plan"),
        AgentMode::ListedOnly => Some("dontAsk"),
        _ if start.inherited.mode_setting().is_none() => Some("default"),
        _ => None,
    };
    if let Some(mode) = mode
        && let Some(permissions) = settings
            .entry("permissions")
            .or_insert(json!({}))
            .as_object_mut()
    {
        permissions.insert("defaultMode".into(), mode.into());
    }
    start.insert(1, ["--settings", &Value::Object(settings).to_string()]);
    Ok(ways)
}

/// A server in `--mcp-config` takes the place of any other by its name, and a later one that of an earlier.
fn front_servers(start: &mut Start) -> Result<()> {
    let options = start.options();
    let mut after_the_users = 0;
    let mut is_list = false;
    for (at, word) in options.iter().enumerate() {
        let value = word
            .strip_prefix("--mcp-config=")
            .or((is_list && !word.starts_with('-')).then_some(word));
        is_list = word == "--mcp-config" || is_list && !word.starts_with('-');
        if let Some(config) = value.and_then(|value| load(value).ok()).map(Value::from) {
            start.configured.add(&config);
            start.configured.add_servers(&config, None);
            after_the_users = at + 1;
        }
    }
    let reads_files = !options.iter().any(|word| {
        ["--strict-mcp-config", "--bare"].contains(&&**word)
            || word.starts_with("--setting-sources")
    });
    let is_loaded = |server: &mcp::Server| {
        let holds_servers = |file: &PathBuf| {
            reads_files && (file.ends_with(".claude.json") || file.ends_with(".mcp.json"))
        };
        server.file.as_ref().is_none_or(holds_servers)
            && !start.configured.disabled.contains(&server.name)
    };
    let fronted = start
        .fronted(is_loaded)?
        .into_iter()
        .map(|(server, command)| {
            let mut definition = server.definition.clone();
            (definition["command"], definition["args"]) =
                (command[0].clone().into(), command[1..].into());
            (server.name.clone(), definition)
        });
    let servers: Map<_, _> = fronted.collect();
    if !servers.is_empty() {
        // A file, as a server's variables may hold keys.
        let file = start.temp.join("mcp-servers.json");
        std::fs::write(&file, json!({"mcpServers": servers}).to_string())
            .context("cannot write the list of MCP servers")?;
        start.insert(
            1 + after_the_users,
            [format!("--mcp-config={}", file.display())],
        );
    }
    Ok(())
}

/// Claude Code reads only the last `--settings`, so the user's own is folded into ours.
fn take_settings(argv: &mut Vec<OsString>) -> Result<Option<Map<String, Value>>> {
    let options = argv
        .iter()
        .take_while(|word| *word != "--")
        .map(|word| word.to_string_lossy());
    let found = options
        .enumerate()
        .find(|(_, word)| word == "--settings" || word.starts_with("--settings="));
    let Some((index, inline)) = found.map(|(index, word)| {
        (
            index,
            word.split_once('=').map(|(_, value)| value.to_owned()),
        )
    }) else {
        return Ok(None);
    };
    argv.remove(index);
    let value = inline
        .or_else(|| (index < argv.len()).then(|| argv.remove(index).to_string_lossy().into()));
    load(&value.ok_or_else(|| Error::new("--settings needs a file or JSON"))?).map(Some)
}

fn load(file_or_json: &str) -> Result<Map<String, Value>> {
    let json = if file_or_json.trim_start().starts_with('{') {
        file_or_json.into()
    } else {
        read_small(Path::new(file_or_json), MAX_SETTINGS_BYTES)
            .context(format_args!("cannot read --settings {file_or_json}"))?
    };
    serde_json::from_slice(&json).context("--settings is not a JSON object")
}

fn take_over(settings: &mut Map<String, Value>, command: &str) -> Option<()> {
    settings.insert("disableAllHooks".into(), false.into());
    // It cannot start inside chiton's, which holds commands to the same bounds.
    settings
        .entry("sandbox")
        .or_insert(json!({}))
        .as_object_mut()?
        .insert("enabled".into(), false.into());
    let hooks = settings
        .entry("hooks")
        .or_insert(json!({}))
        .as_object_mut()?;
    for event in [
        hook::BEFORE_TOOL,
        hook::PERMISSION,
        hook::AFTER_TOOL,
        hook::AFTER_FAILED_TOOL,
        hook::PROMPT,
        hook::STOP,
    ] {
        let mut entry =
            json!({"type": "command", "command": command, "timeout": HOOK_TIMEOUT_SECONDS});
        // In a mode with no prompts, nothing else would stop the call.
        if event == hook::BEFORE_TOOL {
            entry["onFailure"] = "block".into();
        }
        hooks
            .entry(event)
            .or_insert(json!([]))
            .as_array_mut()?
            .push(json!({"hooks": [entry]}));
    }
    Some(())
}

/// The wrapper ends in `eval 'COMMAND' … && pwd -P >| FILE`.
fn tool_command(script: &str) -> Option<String> {
    let commands =
        shell::parse(Some(script).filter(|script| script.contains("pwd -P >|"))?)?.commands;
    let eval = commands
        .into_iter()
        .rev()
        .find(|words| words.first().is_some_and(|name| name.text == "eval"))?;
    eval.into_iter()
        .nth(1)
        .filter(|word| word.literal)
        .map(|word| word.text)
}

fn takes_shell_snapshot(script: &str) -> bool {
    !script.contains("pwd -P >|")
        && (script.contains("SNAPSHOT_FILE=") || script == "env" || script.ends_with("} && env"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_command_is_found_in_the_wrapper() {
        let script = r#"source /s.sh 2>/dev/null || true && { 'eval' 'x' || :; } && eval 'echo '"'"'a b'"'"' > f' < /dev/null && pwd -P >| /tmp/c"#;
        assert_eq!(tool_command(script).as_deref(), Some("echo 'a b' > f"));
    }

    #[test]
    fn the_users_own_settings_are_kept() {
        let own = r#"{"model":"m","disableAllHooks":true,"hooks":{"PreToolUse":[{"hooks":[]}]}}"#;
        let mut argv = ["claude", "--settings", own, "-p"]
            .map(OsString::from)
            .to_vec();
        let mut settings = take_settings(&mut argv).unwrap().unwrap();
        take_over(&mut settings, "hook").unwrap();
        assert_eq!(argv, ["claude", "-p"]);
        assert_eq!(
            (&settings["model"], &settings["disableAllHooks"]),
            (&json!("m"), &json!(false))
        );
        assert_eq!(
            settings["hooks"]["PreToolUse"][1]["hooks"][0]["command"],
            "hook"
        );
    }
}
