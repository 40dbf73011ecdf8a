//! Codex: settings on its command line add the hook, which answers its prompts. They also turn off its
//! sandbox, which cannot start inside chiton's. chiton enforces what the user chose for both.

use super::install;
use super::mcp::Server;
use super::start::Start;
use crate::error::{Context, Result};
use crate::policy::inherited::options::Options;

pub fn prepare(start: &mut Start) -> Result<()> {
    if Options(&start.options())
        .codex_subcommand()
        .is_some_and(|word| start.spec.is_management(word))
    {
        return Ok(());
    }
    start.remove_flags(&["--sandbox", "-s", "--ask-for-approval", "-a"]);
    start.remove_switches(&["--approve-for-me", "--full-auto"]);
    let options = start.options();

    let mut words = as_flags(general_settings(start));
    words.extend(as_flags(hook_settings(start)?));
    words.extend(missing_switches(&options));
    words.extend(as_flags(server_settings(start)?));
    // Codex takes the settings before a subcommand or those after it, but not both. So these go beside
    // the user's own.
    let users_settings = Options(&options).uses(&["-c", "--config"]);
    let after_users = users_settings.last().map_or(0, |(range, _)| range.end);
    start.insert(1 + after_users, words);
    Ok(())
}

fn as_flags(settings: Vec<String>) -> Vec<String> {
    settings
        .into_iter()
        .flat_map(|setting| ["-c".into(), setting])
        .collect()
}

fn general_settings(start: &Start) -> Vec<String> {
    // With `never` it refuses what it would prompt for, such as `rm -f`. The hook answers those prompts.
    let approval = if start.inherited.never_prompts {
        "never"
    } else {
        "on-request"
    };
    vec![
        format!("approval_policy={approval}"),
        "sandbox_mode=danger-full-access".into(),
        "features.hooks=true".into(),
        "check_for_update_on_startup=false".into(),
    ]
}

fn hook_settings(start: &Start) -> Result<Vec<String>> {
    let mut settings = Vec::new();
    for (name, entry) in install::entries(start.spec, &start.hook_command()?) {
        let entry = toml::Value::try_from(entry).context("cannot write the hook for Codex")?;
        settings.push(format!("hooks.{name}={entry}"));
    }
    Ok(settings)
}

/// The switches that chiton needs, and that the user has not given.
fn missing_switches(options: &[String]) -> Vec<String> {
    let mut switches = vec!["--dangerously-bypass-hook-trust".to_owned()];
    if !Options(options).is_codex_headless() {
        // Its daemon would run tools outside this process tree.
        switches.push("--no-daemon".into());
    }
    switches.retain(|switch| !options.contains(switch));
    switches
}

/// Puts the gateway in front of each local MCP server that Codex will load.
fn server_settings(start: &Start) -> Result<Vec<String>> {
    let is_loaded = |server: &Server| {
        let file = server.file.as_ref();
        let is_projects = file.is_some_and(|file| file.starts_with(&start.places.workspace));
        !is_projects || start.configured.is_project_trusted
    };
    let mut settings = Vec::new();
    for (Server { name, .. }, command) in start.gateway_commands(is_loaded)? {
        // In a setting's key, a dot would split the name.
        if name.contains('.') {
            continue;
        }
        let program = toml::Value::from(command[0].as_str());
        let arguments = toml::Value::from(command[1..].to_vec());
        settings.push(format!("mcp_servers.{name}.command={program}"));
        settings.push(format!("mcp_servers.{name}.args={arguments}"));
    }
    Ok(settings)
}
