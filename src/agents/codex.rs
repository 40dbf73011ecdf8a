//! Codex: settings on its command line turn its prompts and its own sandbox off, and add the hook.

use super::{HOOK_TIMEOUT_SECONDS, Start, Ways, hook};
use crate::error::Result;

/// Subcommands that run no agent, and refuse the flags of one.
#[rustfmt::skip]
const MANAGEMENT: [&str; 16] = [
    "login", "logout", "mcp", "plugin", "completion", "update", "doctor", "sandbox", "debug", "archive", "delete",
    "unarchive", "features", "help", "migrate-rollouts", "migrate-nfs-db",
];
const HEADLESS: [&str; 3] = ["exec", "e", "review"];
const FLAGS_WITH_VALUE: [&str; 10] =
    ["-c", "--config", "-m", "--model", "-p", "--profile", "-C", "--cd", "--enable", "--disable"];

pub fn prepare(start: &mut Start) -> Result<Ways> {
    let options = start.options();
    let is_value = |at: usize| at > 0 && FLAGS_WITH_VALUE.contains(&&*options[at - 1]);
    let first_word = (0..options.len())
        .find(|at| !options[*at].starts_with('-') && !is_value(*at))
        .map(|at| &*options[at]);
    if first_word.is_some_and(|word| MANAGEMENT.contains(&word)) {
        return Ok(Ways::default());
    }
    let command = toml::Value::from(start.hook_command()?);
    let hooks = [hook::BEFORE_TOOL, hook::AFTER_TOOL, hook::PROMPT, hook::STOP].map(|event| {
        let on_failure = if event == hook::BEFORE_TOOL { r#",onFailure="block""# } else { "" };
        format!(r#"hooks.{event}=[{{hooks=[{{type="command",command={command},timeout={HOOK_TIMEOUT_SECONDS}{on_failure}}}]}}]"#)
    });
    let settings = [
        "approval_policy=never",
        "sandbox_mode=danger-full-access",
        "features.hooks=true",
        "check_for_update_on_startup=false",
    ];
    let mut words: Vec<String> = settings
        .map(String::from)
        .into_iter()
        .chain(hooks)
        .flat_map(|setting| ["-c".into(), setting])
        .collect();
    // Its daemon would run tools outside this process tree.
    let no_daemon = (!first_word.is_some_and(|word| HEADLESS.contains(&word))).then_some("--no-daemon");
    let flags = ["--dangerously-bypass-hook-trust"].into_iter().chain(no_daemon);
    words.extend(flags.filter(|flag| !options.iter().any(|given| given == flag)).map(Into::into));
    // Of the settings before a subcommand and those after it, only one lot counts.
    let beside_the_users = options.iter().rposition(|word| word == "-c" || word == "--config").unwrap_or(0);
    start.insert(1 + beside_the_users, words);
    Ok(Ways { is_own_script, ..Ways::default() })
}

/// It takes a snapshot of the user's shell, and loads that before each command.
fn is_own_script(script: &str) -> bool {
    script.contains("/shell_snapshots/") || script.contains("# Snapshot file")
}
