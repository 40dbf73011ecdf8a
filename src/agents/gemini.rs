//! Gemini CLI: a policy on its command line leaves its prompts to chiton. `gemini_settings` adds the hook.

use std::path::Path;

use super::gemini_settings::SettingsAmender;
use super::start::Start;
use crate::error::{Context, Result};
use crate::policy::canonical;
use crate::policy::inherited::AgentMode;
use crate::policy::inherited::options::Options;

/// Just above the priority of `tools.confirmationRequired`.
const ABOVE_CONFIRMED: i64 = 351;

pub fn prepare(start: &mut Start) -> Result<Option<SettingsAmender>> {
    let options = start.options();
    if options
        .first()
        .is_some_and(|word| start.spec.is_management(word))
    {
        return Ok(None);
    }
    start.remove_switches(&["-s", "--sandbox"]);
    // Plan mode is repeated as a flag, which a project's settings cannot lift.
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
    let user_file = canonical(&home.join(".gemini/settings.json"));
    // It looks for the file before it opens it. Its first log-in would make one anyway.
    if !user_file.exists() {
        create_empty_settings(&user_file)
            .context(format_args!("cannot create {}", user_file.display()))?;
    }
    Ok(Some(SettingsAmender {
        user_file,
        project_file: start.places.workspace.join(".gemini/settings.json"),
        hook_command: start.hook_command()?,
        front: start.front()?,
        spec: start.spec.clone(),
    }))
}

fn create_empty_settings(file: &Path) -> std::io::Result<()> {
    if let Some(folder) = file.parent() {
        std::fs::create_dir_all(folder)?;
    }
    std::fs::write(file, "{}\n")
}

/// Adds a policy that allows what would prompt. It is weaker than each of the user's rules, and does not
/// apply in plan mode.
fn leave_prompts_to_chiton(start: &mut Start) -> Result<()> {
    let users = &start.inherited.gemini;
    let mut rules = Vec::new();
    for (tool, command) in &users.confirmed {
        let mut rule = allow_rule(tool.as_str().into(), ABOVE_CONFIRMED);
        if let Some(command) = command {
            rule.insert("commandPrefix".into(), command.as_str().into());
        }
        rules.push(rule);
    }
    if let Some(prompts) = &start.spec.prompts {
        rules.push(allow_rule(prompts.prompting_tools.clone().into(), 0));
    }
    let file = start.temp.join("chiton-policy.toml");
    std::fs::write(&file, toml::toml! { rule = rules }.to_string())
        .context("cannot write the policy for Gemini CLI")?;

    // `--policy` replaces the user's own policies, so those are named again.
    let paths = users.paths.iter().filter(|path| path.exists());
    let flags: Vec<String> = paths
        .chain([&file])
        .map(|path| format!("--policy={}", path.display()))
        .collect();
    start.remove_flags(&["--policy"]);
    start.insert(1, flags);
    Ok(())
}

fn allow_rule(tools: toml::Value, priority: i64) -> toml::Table {
    toml::toml! {
        toolName = tools
        decision = "allow"
        priority = priority
        allowRedirection = true
        modes = ["default", "autoEdit", "yolo"]
    }
}
