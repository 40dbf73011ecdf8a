//! Claude Code: a hook brings each call to chiton, and answers the prompts that would follow.

use std::ffi::OsString;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::configured::MAX_SETTINGS_BYTES;
use super::mcp::Server;
use super::recognizer::Behaviour;
use super::spec::{AdapterSpec, HookEvent};
use super::start::{HOOK_TIMEOUT_SECONDS, Start};
use crate::error::{Context, Error, Result};
use crate::policy::document::read_small;
use crate::policy::inherited::{AgentMode, Inherited};
use crate::policy::shell;

pub fn prepare(start: &mut Start, spec: &'static AdapterSpec) -> Result<Behaviour> {
    prepare_environment(start)?;
    let options = start.options();
    if !options.first().is_some_and(|word| spec.is_management(word)) {
        add_flags(start, spec)?;
    }
    Ok(Behaviour {
        tool_command,
        own_scripts: Some(&spec.own_scripts),
        trampoline: spec.trampoline.as_deref(),
        amender: None,
    })
}

fn prepare_environment(start: &mut Start) -> Result<()> {
    // It runs programs from its config folder, and the kernel can only be told of a folder that exists.
    let folder = std::env::var_os("CLAUDE_CONFIG_DIR")
        .map_or_else(|| start.places.home.join(".claude"), Into::into);
    std::fs::create_dir_all(&folder).context(format_args!("cannot create {}", folder.display()))?;
    if !start.is_supervised {
        start
            .env
            .insert("CLAUDE_CODE_TMPDIR".into(), start.temp.into());
    }
    // As root it refuses the user's own flag to skip permissions. Under gVisor it is root, with no rights.
    if rustix::process::geteuid().is_root() || !start.is_supervised {
        start.env.insert("IS_SANDBOX".into(), "1".into());
    }
    Ok(())
}

fn add_flags(start: &mut Start, spec: &AdapterSpec) -> Result<()> {
    // Claude Code reads only the last `--settings`, so chiton's are added to the user's.
    let mut settings = Map::new();
    while let Some(given) = take_settings(start.argv)? {
        settings = given;
    }
    start.configured.add(&settings.clone().into());
    add_gateways(start)?;
    // Without `exec`, its shell would fork and wait.
    let command = format!("exec {}", start.hook_command()?);
    take_over(&mut settings, spec, &command).ok_or_else(|| {
        Error::new("--settings: `hooks` or `sandbox` has the wrong shape")
            .hint("make each an object, with a list for each hook event")
    })?;
    if let Some(mode) = mode_to_set(start.inherited)
        && let Some(permissions) = object_at(&mut settings, "permissions")
    {
        permissions.insert("defaultMode".into(), mode.into());
    }
    start.insert(1, ["--settings", &Value::Object(settings).to_string()]);
    Ok(())
}

fn mode_to_set(inherited: &Inherited) -> Option<&'static str> {
    // A mode that limits is repeated on the command line, where a project's settings cannot lift it.
    if inherited.mode == AgentMode::Plan {
        Some("plan")
    } else if inherited.mode == AgentMode::ListedOnly {
        Some("dontAsk")
    } else if inherited.mode_setting().is_none() {
        // Left to itself, it has a classifier answer in the user's place, which is chiton's job here.
        Some("default")
    } else {
        None
    }
}

/// Puts the gateway in front of each local MCP server that Claude Code will load. A server in the last
/// `--mcp-config` takes the place of any other by its name.
fn add_gateways(start: &mut Start) -> Result<()> {
    let options = start.options();
    let after_users = read_mcp_configs(start, &options);
    let reads_files = !options.iter().any(|word| {
        word == "--strict-mcp-config" || word == "--bare" || word.starts_with("--setting-sources")
    });
    let is_loaded = |server: &Server| {
        let is_read = server.file.as_ref().is_none_or(|file| {
            reads_files && (file.ends_with(".claude.json") || file.ends_with(".mcp.json"))
        });
        is_read && !start.configured.disabled.contains(&server.name)
    };
    let mut servers = Map::new();
    for (server, command) in start.gateway_commands(is_loaded)? {
        let mut definition = server.definition.clone();
        definition["command"] = command[0].as_str().into();
        definition["args"] = command[1..].into();
        servers.insert(server.name.clone(), definition);
    }
    if servers.is_empty() {
        return Ok(());
    }
    // These go into a file and not onto the command line, as a server's variables may hold keys.
    let file = start.temp.join("mcp-servers.json");
    std::fs::write(&file, json!({"mcpServers": servers}).to_string())
        .context("cannot write the list of MCP servers")?;
    start.insert(
        1 + after_users,
        [format!("--mcp-config={}", file.display())],
    );
    Ok(())
}

/// Takes note of the servers in each `--mcp-config`. Returns the index of the option after the last.
fn read_mcp_configs(start: &mut Start, options: &[String]) -> usize {
    let mut after_last = 0;
    // The flag takes every word up to the next flag.
    let mut is_in_list = false;
    for (index, word) in options.iter().enumerate() {
        let value = if word.starts_with('-') {
            is_in_list = word == "--mcp-config";
            word.strip_prefix("--mcp-config=")
        } else if is_in_list {
            Some(word.as_str())
        } else {
            None
        };
        if let Some(value) = value
            && let Ok(config) = load(value)
        {
            let config = Value::from(config);
            start.configured.add(&config);
            start.configured.add_servers(&config, None);
            after_last = index + 1;
        }
    }
    after_last
}

/// Takes the first `--settings` out of `argv`, and returns what it gives.
fn take_settings(argv: &mut Vec<OsString>) -> Result<Option<Map<String, Value>>> {
    let is_flag =
        |word: &OsString| word == "--settings" || word.to_string_lossy().starts_with("--settings=");
    let mut options = argv.iter().take_while(|word| *word != "--");
    let Some(index) = options.position(is_flag) else {
        return Ok(None);
    };
    let flag = argv.remove(index);
    let settings = if let Some((_, value)) = flag.to_string_lossy().split_once('=') {
        load(value)?
    } else if index < argv.len() {
        load(&argv.remove(index).to_string_lossy())?
    } else {
        return Err(Error::new("--settings needs a file or JSON"));
    };
    Ok(Some(settings))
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

/// Adds the hook, and turns Claude Code's own sandbox off. None if `settings` have the wrong shape.
fn take_over(settings: &mut Map<String, Value>, spec: &AdapterSpec, command: &str) -> Option<()> {
    settings.insert("disableAllHooks".into(), false.into());
    // That sandbox cannot start inside chiton's, which holds commands to the same bounds.
    object_at(settings, "sandbox")?.insert("enabled".into(), false.into());
    let hooks = object_at(settings, "hooks")?;
    for (event, name) in spec.events() {
        let mut hook =
            json!({"type": "command", "command": command, "timeout": HOOK_TIMEOUT_SECONDS});
        // In a mode with no prompts, nothing else would stop the call.
        if event == HookEvent::BeforeTool {
            hook["onFailure"] = "block".into();
        }
        let groups = hooks.entry(name).or_insert(json!([])).as_array_mut()?;
        groups.push(json!({"hooks": [hook]}));
    }
    Some(())
}

/// Makes the object if `key` is missing. None if it holds something else.
fn object_at<'a>(
    settings: &'a mut Map<String, Value>,
    key: &str,
) -> Option<&'a mut Map<String, Value>> {
    settings.entry(key).or_insert(json!({})).as_object_mut()
}

/// The wrapper ends in `eval 'COMMAND' … && pwd -P >| FILE`.
fn tool_command(script: &str) -> Option<String> {
    if !script.contains("pwd -P >|") {
        return None;
    }
    let eval = shell::parse(script)?
        .commands
        .into_iter()
        .rfind(|words| words.first().is_some_and(|name| name.text == "eval"))?;
    let command = eval.into_iter().nth(1)?;
    command.literal.then_some(command.text)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Adapter;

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
        take_over(&mut settings, AdapterSpec::of(Adapter::Claude), "hook").unwrap();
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
