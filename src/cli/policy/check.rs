//! `chiton policy check`

use crate::event::Reason;
use std::path::PathBuf;

use super::ProfileChoice;
use crate::cli::output;
use crate::error::{Error, Result};
use crate::event::text::command_line;
use crate::event::{Access, Host, Mode};
use crate::gate::Classifier;
use crate::policy::hosts::HostPattern;
use crate::policy::inherited::{AgentMode, Attempt, Object};
use crate::policy::{Flags, Judgement, Level, Places, Policy, canonical, may_be_own_temp};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  chiton policy check -- 'cargo test && git push'
  chiton policy check --mode auto --write ~/notes/a.txt")]
#[command(group = clap::ArgGroup::new("what").required(true))]
pub struct Args {
    #[command(flatten)]
    profile: ProfileChoice,
    #[arg(long, default_value = "review")]
    mode: Mode,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
    /// Check a read of this path
    #[arg(long, value_name = "PATH", group = "what")]
    read: Option<PathBuf>,
    /// Check a change of this path
    #[arg(long, value_name = "PATH", group = "what")]
    write: Option<PathBuf>,
    /// Check a connection to this host
    #[arg(long, value_name = "HOST[:PORT]", group = "what")]
    host: Option<HostPattern>,
    /// Check a call of this tool, or of the MCP tool SERVER/TOOL
    #[arg(long, value_name = "NAME", group = "what")]
    tool: Option<String>,
    /// That call's arguments
    #[arg(long, value_name = "JSON", requires = "tool", value_parser = |text: &str| serde_json::from_str::<serde_json::Value>(text))]
    arguments: Option<serde_json::Value>,
    /// A shell command, as one argument, or a program and its arguments
    #[arg(group = "what", trailing_var_arg = true)]
    command: Vec<String>,
}

pub fn run(args: &Args) -> Result<()> {
    let places = Places::discover()?;
    let policy = Policy::new(args.profile.load(&places)?, Flags::default(), places)?;
    let judgement = judge(args, &policy)?;
    let (action, reason) = judgement.in_mode(args.mode);
    let rule = judgement
        .rule
        .clone()
        .unwrap_or_else(|| format!("the default in {} mode", args.mode));
    let offer = Some(judgement.offers.join("; "))
        .filter(|offer| !offer.is_empty() && judgement.level > Level::Allowed);
    if args.json {
        output::json_lines([
            serde_json::json!({"action": action, "rule": rule, "reason": reason.to_string(), "code": reason.code(), "offer": offer}),
        ])
    } else {
        output::lines([
            format!("{action}: {reason}"),
            format!("  decided by {rule}"),
        ])
    }
}

fn judge(args: &Args, policy: &Policy) -> Result<Judgement> {
    let workspace = &policy.places.workspace;
    let resolve = |path: &PathBuf| canonical(&workspace.join(path));
    let tools = policy.inherited.tools;
    let mode = policy.inherited.mode;
    let arguments = args.arguments.clone().unwrap_or_default();
    let with_agents_rules = |tool, object, own: Judgement| {
        let attempt = Attempt {
            mode,
            ..Attempt::new(tool, &arguments, object)
        };
        let is_planned = mode == AgentMode::Plan
            && matches!(object, Object::Edited(_))
            && own.level >= Level::Ordinary;
        match policy.inherited.mode_setting().filter(|_| is_planned) {
            Some(rule) => Judgement {
                rule: Some(rule),
                ..Judgement::new(Level::Deny, Reason::PlanMode)
            },
            None => policy.judge_with_agents_rules(&attempt, own),
        }
    };
    let within_walls = |access, own: Judgement| {
        policy
            .inherited
            .wall(&access)
            .into_iter()
            .fold(own, Judgement::and)
    };
    Ok(if let Some(path) = args.read.as_ref().map(resolve) {
        let own = policy.judge_read(&path, Classifier::default().is_secret(&path, &policy.files));
        within_walls(
            Access::read(&path),
            with_agents_rules(tools.read, Object::Read(&path), own),
        )
    } else if let Some(path) = args.write.as_ref().map(resolve) {
        let own = policy.judge_write(&path, may_be_own_temp(&path));
        let paths = [path.clone()];
        within_walls(
            Access::write(&path),
            with_agents_rules(tools.edit, Object::Edited(&paths), own),
        )
    } else if let Some(pattern) = &args.host {
        let host: Host = pattern.example().ok_or_else(|| {
            Error::new(format!("`{pattern}` is not a host")).hint("write NAME or NAME:PORT")
        })?;
        let own = match policy.judge_host(&host) {
            whole if whole.level == Level::Ask && policy.allows_requests_to(&host) => {
                Judgement::new(Level::Ask, Reason::SomeRequests)
            }
            whole => whole,
        };
        within_walls(
            Access::Connect(host.clone()),
            with_agents_rules(tools.fetch, Object::Host(&host), own),
        )
    } else if let Some(tool) = &args.tool {
        let parts = tool.split_once('/').filter(|_| !tool.starts_with("mcp__"));
        let name = parts.map_or(tool.clone(), |(server, tool)| {
            format!("mcp__{server}__{tool}")
        });
        let own = policy.judge_tool(
            &name,
            &arguments,
            Judgement::new(Level::Ordinary, Reason::NoRule),
        );
        policy.judge_with_agents_rules(&Attempt::new(&name, &arguments, Object::Unknown), own)
    } else {
        let script = if let [script] = &args.command[..] {
            script.clone()
        } else {
            command_line(&args.command)
        };
        policy.judge_as_shell_call(&script, workspace, policy.judge_script(&script, workspace))
    })
}
