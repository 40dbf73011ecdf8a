//! What each of Claude Code's tools does, read from its hook message.

use std::path::Path;

use serde_json::Value;

use super::hook::Message;
use crate::changes::diff;
use crate::event::Host;
use crate::event::text::short_path;
use crate::gate::{Detail, ToolCall, ToolKind};
use crate::policy::document::read_small;
use crate::policy::{Policy, canonical};

const MAX_PREVIEW_BYTES: u64 = 8 << 20;
const MAX_SUMMARY_CHARS: usize = 200;
#[rustfmt::skip]
const PASSIVE_TOOLS: [&str; 18] = [
    "TodoWrite", "TodoRead", "Task", "Agent", "TaskCreate", "TaskUpdate", "TaskGet", "TaskList", "TaskOutput", "TaskStop",
    "BashOutput", "KillShell", "WebSearch", "AskUserQuestion", "EnterPlanMode", "ExitPlanMode", "Skill", "ToolSearch",
];

pub fn describe(message: &Message, policy: &Policy) -> ToolCall {
    let (tool, input, places) = (message.tool_name.as_str(), &message.tool_input, &policy.places);
    let cwd = places.workspace.join(&message.cwd);
    let text = |key: &str| input[key].as_str();
    let path = ["file_path", "notebook_path", "path"].into_iter().find_map(text).map(|path| {
        match path.strip_prefix("~/") {
            Some(rest) => canonical(&places.home.join(rest)),
            None => canonical(&cwd.join(path)),
        }
    });
    let name = |path: &Path| short_path(path, &places.workspace);
    let arguments = || Detail::Text(serde_json::to_string_pretty(input).unwrap_or_default());
    let fetched = text("url").and_then(|url| Some((url, Host::of_url(url)?)));

    let (summary, kind, detail) = match (tool, text("command"), path, fetched) {
        ("Bash" | "Monitor", Some(command), ..) => (
            command.into(),
            ToolKind::Shell { command: command.into(), cwd },
            Detail::Command(command.into()),
        ),
        ("Write" | "Edit" | "MultiEdit" | "NotebookEdit", _, Some(path), _) => {
            let preview =
                policy.files.forbidden(&path, true).is_none().then(|| proposed_diff(&path, input)).flatten();
            (name(&path), ToolKind::Edit(path), preview.unwrap_or_else(arguments))
        }
        ("Read", _, Some(path), _) => (name(&path), ToolKind::Read(path), Detail::None),
        ("Grep" | "Glob" | "LS", _, path, _) => {
            let path = path.unwrap_or_else(|| canonical(&cwd));
            (
                format!("{} in {}", text("pattern").unwrap_or("*"), name(&path)),
                ToolKind::Read(path),
                Detail::None,
            )
        }
        ("WebFetch", _, _, Some((url, host))) => {
            (url.into(), ToolKind::Fetch(host), Detail::Text(url.into()))
        }
        _ => {
            let gist = ["description", "query", "subject", "skill"].into_iter().find_map(text);
            let summary =
                gist.map_or_else(|| input.to_string(), Into::into).chars().take(MAX_SUMMARY_CHARS).collect();
            (
                summary,
                if PASSIVE_TOOLS.contains(&tool) { ToolKind::Passive } else { ToolKind::Other },
                arguments(),
            )
        }
    };
    ToolCall { id: message.tool_use_id.clone(), tool: tool.into(), summary, kind, detail }
}

/// None where the result cannot be worked out; the ask then shows the tool's arguments.
fn proposed_diff(path: &Path, input: &Value) -> Option<Detail> {
    let old = match read_small(path, MAX_PREVIEW_BYTES) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        content => String::from_utf8(content.ok()?).ok()?,
    };
    let edits = input["edits"].as_array().map_or(std::slice::from_ref(input), Vec::as_slice);
    let new = match input["content"].as_str() {
        Some(content) => content.into(),
        None => edits.iter().try_fold(old.clone(), apply_edit)?,
    };
    Some(Detail::Diff(String::from_utf8_lossy(&diff::hunks(old.as_bytes(), new.as_bytes())).into()))
}

fn apply_edit(text: String, edit: &Value) -> Option<String> {
    let (from, to) = (edit["old_string"].as_str()?, edit["new_string"].as_str()?);
    let limit = if edit["replace_all"] == true && !from.is_empty() { usize::MAX } else { 1 };
    let found = text.matches(from).take(limit).count();
    (found > 0 && found.saturating_mul(to.len()) as u64 <= MAX_PREVIEW_BYTES)
        .then(|| text.replacen(from, to, limit))
}
