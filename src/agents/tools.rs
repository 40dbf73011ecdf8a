//! What each agent's tools do, read from their hook messages.

use std::path::Path;

use serde_json::Value;

use super::hook::Message;
use super::patch;
use crate::approvals::Detail;
use crate::changes::diff;
use crate::event::Host;
use crate::event::text::short_path;
use crate::gate::{ToolCall, ToolKind};
use crate::policy::document::read_small;
use crate::policy::inherited::opencode_rules;
use crate::policy::{Level, Policy};

const MAX_PREVIEW_BYTES: u64 = 8 << 20;
const MAX_SUMMARY_CHARS: usize = 200;
const MAX_PATCHED_FILES: usize = 1024;

// The names of tools, in lower case and without underscores.
const SHELL: &str = "bash monitor runshellcommand shell";
const EDIT: &str = "write edit multiedit notebookedit writefile replace";
const READ: &str = "read readfile viewimage";
const SEARCH: &str =
    "grep glob ls list grepsearch searchfilecontent listdirectory readmanyfiles lsp";
const FETCH: &str = "webfetch";
const PASSIVE: &str = "todowrite todoread writetodos updateplan updatetopic task agent invokeagent spawnagent waitagent \
    sendinput closeagent completetask taskcreate taskupdate taskget tasklist taskoutput taskstop bashoutput killshell \
    readbackgroundoutput listbackgroundprocesses websearch googlewebsearch askuserquestion askuser question \
    requestuserinput enterplanmode exitplanmode skill activateskill toolsearch getinternaldocs";

fn first_text<'a>(input: &'a Value, keys: &[&str]) -> Option<&'a str> {
    keys.iter().find_map(|key| input[key].as_str())
}

/// An MCP tool is called `mcp__SERVER__TOOL`, whatever the agent calls it.
fn tool_name(message: &Message, servers: &[String]) -> String {
    let name = &message.tool_name;
    let context = &message.mcp_context;
    let by_prefix = || {
        servers
            .iter()
            .find_map(|server| Some((&**server, name.strip_prefix(server)?.strip_prefix('_')?)))
    };
    let found = context["server_name"]
        .as_str()
        .zip(context["tool_name"].as_str())
        .or_else(by_prefix);
    found.filter(|_| !name.starts_with("mcp__")).map_or_else(
        || name.clone(),
        |(server, tool)| format!("mcp__{server}__{tool}"),
    )
}

pub fn describe(message: &Message, policy: &Policy, servers: &[String]) -> ToolCall {
    let tool = tool_name(message, servers);
    let input = &message.tool_input;
    let workspace = &policy.places.workspace;
    let plain_name = tool.to_lowercase().replace('_', "");
    let is = |names: &str| names.split(' ').any(|name| name == plain_name);
    let cwd = workspace.join(&message.cwd);
    let path = first_text(
        input,
        &[
            "file_path",
            "filePath",
            "notebook_path",
            "path",
            "dir_path",
            "workdir",
        ],
    )
    .map(|path| policy.resolve(path, &cwd));
    let name = |path: &Path| short_path(path, workspace);
    let arguments = || Detail::Text(serde_json::to_string_pretty(input).unwrap_or_default());
    let mut urls = first_text(input, &["url", "prompt"])
        .unwrap_or_default()
        .split_whitespace();
    let fetched = urls.find_map(|url| Some((url, Host::of_url(url)?)));

    let (summary, kind, detail) =
        match (first_text(input, &["command", "patchText"]), path, fetched) {
            (Some(text), ..) if is("applypatch patch") && patch::is_patch(text) => {
                let paths: Vec<_> = patch::files(text)
                    .take(MAX_PATCHED_FILES)
                    .map(|file| policy.resolve(file, &cwd))
                    .collect();
                let names: Vec<_> = paths.iter().map(|path| name(path)).collect();
                (
                    names.join(", "),
                    ToolKind::Edit(paths),
                    Detail::Diff(patch::body(text)),
                )
            }
            (Some(command), folder, _) if is(SHELL) => (
                command.into(),
                ToolKind::Shell {
                    command: command.into(),
                    cwd: folder.unwrap_or(cwd),
                },
                Detail::Command(command.into()),
            ),
            (_, Some(path), _) if is(EDIT) => {
                let preview = (policy.judge_write(&path, false).level < Level::Deny)
                    .then(|| proposed_diff(&path, input))
                    .flatten();
                (
                    name(&path),
                    ToolKind::Edit(vec![path]),
                    preview.unwrap_or_else(arguments),
                )
            }
            (_, Some(path), _) if is(READ) => (name(&path), ToolKind::Read(path), Detail::None),
            (_, path, _) if is(SEARCH) => {
                let path = path.unwrap_or_else(|| policy.resolve(".", &cwd));
                (
                    format!(
                        "{} in {}",
                        input["pattern"].as_str().unwrap_or("*"),
                        name(&path)
                    ),
                    ToolKind::Read(path),
                    Detail::None,
                )
            }
            (_, _, Some((url, host))) if is(FETCH) => {
                (url.into(), ToolKind::Fetch(host), Detail::Text(url.into()))
            }
            _ => {
                let gist = first_text(input, &["description", "query", "subject", "skill"])
                    .filter(|_| is(PASSIVE));
                let summary = gist
                    .map_or_else(|| input.to_string(), Into::into)
                    .chars()
                    .take(MAX_SUMMARY_CHARS)
                    .collect();
                match is(PASSIVE) {
                    true if plain_name.ends_with("websearch") => {
                        (summary, ToolKind::WebSearch, arguments())
                    }
                    true => (summary, ToolKind::Passive, arguments()),
                    false => (summary, ToolKind::Other, arguments()),
                }
            }
        };
    let rules = message
        .permission
        .as_ref()
        .map(|reported| opencode_rules(reported, &policy.places));
    ToolCall {
        id: Some(message.call_id()),
        tool: tool.as_str().into(),
        summary,
        kind,
        detail,
        arguments: input.clone(),
        rules,
    }
}

/// None where the result cannot be worked out; the ask then shows the tool's arguments.
fn proposed_diff(path: &Path, input: &Value) -> Option<Detail> {
    let old = match read_small(path, MAX_PREVIEW_BYTES) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        content => String::from_utf8(content.ok()?).ok()?,
    };
    let edits = input["edits"]
        .as_array()
        .map_or(std::slice::from_ref(input), Vec::as_slice);
    let new = match input["content"].as_str() {
        Some(content) => content.into(),
        None => edits.iter().try_fold(old.clone(), apply_edit)?,
    };
    Some(Detail::Diff(
        String::from_utf8_lossy(&diff::hunks(old.as_bytes(), new.as_bytes())).into(),
    ))
}

fn apply_edit(text: String, edit: &Value) -> Option<String> {
    let from = first_text(edit, &["old_string", "oldString"])?;
    let to = first_text(edit, &["new_string", "newString"])?;
    let limit = if ["replace_all", "replaceAll", "allow_multiple"]
        .iter()
        .any(|key| edit[key] == true)
        && !from.is_empty()
    {
        usize::MAX
    } else {
        1
    };
    let found = text.matches(from).take(limit).count();
    (found > 0 && found.saturating_mul(to.len()) as u64 <= MAX_PREVIEW_BYTES)
        .then(|| text.replacen(from, to, limit))
}
