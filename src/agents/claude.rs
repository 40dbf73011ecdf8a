//! Claude Code: a hook brings each call to chiton, and answers the prompts that would follow.

use std::ffi::OsString;
use std::path::Path;

use serde_json::{Map, Value, json};

use super::configured::MAX_SETTINGS_BYTES;
use super::install;
use super::mcp::Server;
use super::start::Start;
use crate::error::{Context, Error, Result};
use crate::policy::adapter_spec::AdapterSpec;
use crate::policy::document::read_small;
use crate::policy::inherited::{AgentMode, Inherited};

pub fn prepare(start: &mut Start) -> Result<()> {
    let spec = start.spec;
    prepare_environment(start)?;
    let options = start.options();
    if !options.first().is_some_and(|word| spec.is_management(word)) {
        add_flags(start, spec)?;
    }
    Ok(())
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
    take_over(&mut settings, spec, &start.hook_command()?).ok_or_else(|| {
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
    for (name, entry) in install::entries(spec, command) {
        let groups = hooks.entry(name).or_insert(json!([])).as_array_mut()?;
        groups.extend_from_slice(entry.as_array()?);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Adapter;
    use crate::policy::adapter_spec::ToolCategory;
    use crate::policy::layers::built_in_spec;

    #[test]
    fn the_command_is_found_in_the_wrapper() {
        let script = r#"source /s.sh 2>/dev/null || true && { 'eval' 'x' || :; } && eval 'echo '"'"'a b'"'"' > f' < /dev/null && pwd -P >| /tmp/c"#;
        let wrapper = built_in_spec(Adapter::Claude).shell.unwrap();
        assert_eq!(
            wrapper.command_in(script).as_deref(),
            Some("echo 'a b' > f")
        );
    }

    #[test]
    fn a_tool_is_known_whatever_its_case_and_underscores() {
        let spec = built_in_spec(Adapter::Claude);
        assert_eq!(spec.category_of("WebFetch"), Some(ToolCategory::Fetch));
        assert_eq!(spec.category_of("mcp__notes__read"), None);
    }

    #[test]
    fn a_mode_means_the_same_in_a_message_as_in_the_settings() {
        let modes = built_in_spec(Adapter::Claude).modes.unwrap();
        for name in [
            "acceptEdits",
            "auto",
            "bypassPermissions",
            "default",
            "dontAsk",
            "manual",
            "plan",
        ] {
            assert_eq!(modes.named(name), Some(AgentMode::of_claude(name)));
        }
    }

    #[test]
    fn a_tools_command_cannot_pass_for_a_shell_snapshot() {
        let own = built_in_spec(Adapter::Claude).own_scripts.unwrap();
        assert!(own.matches("SNAPSHOT_FILE=/s.sh; :"));
        assert!(!own.matches("eval 'SNAPSHOT_FILE=x' && pwd -P >| /tmp/c"));
    }

    #[test]
    fn the_users_own_settings_are_kept() {
        let own = r#"{"model":"m","disableAllHooks":true,"hooks":{"PreToolUse":[{"hooks":[]}]}}"#;
        let mut argv = ["claude", "--settings", own, "-p"]
            .map(OsString::from)
            .to_vec();
        let mut settings = take_settings(&mut argv).unwrap().unwrap();
        take_over(&mut settings, &built_in_spec(Adapter::Claude), "hook").unwrap();
        assert_eq!(argv, ["claude", "-p"]);
        assert_eq!(
            (&settings["model"], &settings["disableAllHooks"]),
            (&json!("m"), &json!(false))
        );
        assert_eq!(
            settings["hooks"]["PreToolUse"][1]["hooks"][0]["command"],
            "exec hook"
        );
    }
}
