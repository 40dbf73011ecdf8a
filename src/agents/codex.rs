//! Codex: settings on its command line add the hook, which answers its prompts, and turn off its sandbox, which
//! cannot start in here. chiton holds it to what the user chose for those.

use super::{HOOK_TIMEOUT_SECONDS, Start, Ways, hook};
use crate::error::Result;
use crate::policy::inherited::options::Options;

/// Subcommands that run no agent, and refuse the flags of one.
#[rustfmt::skip]
const MANAGEMENT: [&str; 21] = [
    "login", "logout", "mcp", "plugin", "completion", "update", "doctor", "sandbox", "debug", "archive", "delete",
    "unarchive", "features", "help", "migrate-rollouts", "migrate-nfs-db", "agents", "app-server", "remote-control",
    "queue", "exec-server",
];

pub fn prepare(start: &mut Start) -> Result<Ways> {
    if Options(&start.options())
        .codex_subcommand()
        .is_some_and(|word| MANAGEMENT.contains(&word))
    {
        return Ok(Ways::default());
    }
    start.remove(&["--sandbox", "-s", "--ask-for-approval", "-a"]);
    start.remove_switches(&["--approve-for-me", "--full-auto"]);
    let options = start.options();
    let command = toml::Value::from(start.hook_command()?);
    let hooks = [hook::BEFORE_TOOL, hook::PERMISSION, hook::AFTER_TOOL, hook::PROMPT, hook::STOP].map(|event| {
        let on_failure = if event == hook::BEFORE_TOOL { r#",onFailure="block""# } else { "" };
        format!(r#"hooks.{event}=[{{hooks=[{{type="command",command={command},timeout={HOOK_TIMEOUT_SECONDS}{on_failure}}}]}}]"#)
    });
    // With `never` it refuses what it would prompt for, such as `rm -f`. The hook answers those prompts.
    let approval = if start.inherited.never_prompts {
        "approval_policy=never"
    } else {
        "approval_policy=on-request"
    };
    let settings = [
        approval,
        "sandbox_mode=danger-full-access",
        "features.hooks=true",
        "check_for_update_on_startup=false",
    ];
    let is_loaded = |server: &super::mcp::Server| {
        start.configured.is_project_trusted
            || !server
                .file
                .as_ref()
                .is_some_and(|file| file.starts_with(&start.places.workspace))
    };
    let servers = start
        .fronted(is_loaded)?
        .into_iter()
        .filter(|(server, _)| !server.name.contains('.'))
        .flat_map(|(server, command)| {
            let program = toml::Value::from(&*command[0]);
            let arguments = toml::Value::from(command[1..].to_vec());
            [
                format!("mcp_servers.{}.command={program}", server.name),
                format!("mcp_servers.{}.args={arguments}", server.name),
            ]
        });
    let mut words: Vec<String> = settings
        .map(String::from)
        .into_iter()
        .chain(hooks)
        .flat_map(|setting| ["-c".into(), setting])
        .collect();
    // Its daemon would run tools outside this process tree.
    let no_daemon = (!Options(&options).is_codex_headless()).then_some("--no-daemon");
    let flags = ["--dangerously-bypass-hook-trust"]
        .into_iter()
        .chain(no_daemon);
    words.extend(
        flags
            .filter(|flag| !options.iter().any(|given| given == flag))
            .map(Into::into),
    );
    // Of the settings before a subcommand and those after it, only one lot counts.
    let users_last = Options(&options)
        .uses(&["-c", "--config"])
        .last()
        .map_or(0, |(place, _)| place.end);
    let servers: Vec<String> = servers.flat_map(|setting| ["-c".into(), setting]).collect();
    start.insert(1 + users_last, words.into_iter().chain(servers));
    Ok(Ways {
        is_own_script,
        ..Ways::default()
    })
}

/// It takes a snapshot of the user's shell, and loads that before each command.
fn is_own_script(script: &str) -> bool {
    script.contains("/shell_snapshots/") || script.contains("# Snapshot file")
}
