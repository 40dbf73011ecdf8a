//! What each agent's tools do, read from their hook messages.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::message::Message;
use super::patch;
use crate::approvals::{Detail, FILE_HEADING};
use crate::changes::diff;
use crate::event::text::{abridge, short_path, visible};
use crate::event::{Host, ToolName};
use crate::gate::{ToolCall, ToolKind};
use crate::policy::adapter_spec::{AdapterSpec, Argument, ToolCategory};
use crate::policy::document::read_small;
use crate::policy::inherited::opencode_rules;
use crate::policy::{Level, Policy};

const MAX_PREVIEW_BYTES: u64 = 8 << 20;
const MAX_SUMMARY_CHARS: usize = 200;
const MAX_DESCRIPTION_CHARS: usize = 300;
const MAX_PATCHED_FILES: usize = 1024;

/// `servers` are the names of the agent's MCP servers.
pub fn describe(message: &Message, policy: &Policy, servers: &[String]) -> ToolCall {
    let tool = tool_name(message, servers);
    let arguments = Arguments {
        input: &message.tool_input,
        cwd: policy.places.workspace.join(&message.cwd),
        policy,
    };
    let known = policy
        .spec
        .category_of(tool.as_str())
        .and_then(|category| arguments.describe_as(category));
    let Description {
        summary,
        kind,
        detail,
    } = known.unwrap_or_else(|| arguments.as_opaque(ToolKind::Other, None));
    let acts = matches!(kind, ToolKind::Shell { .. } | ToolKind::Edit(_));
    let description = arguments
        .text(Argument::Description)
        .filter(|text| acts && !text.is_empty());
    let reported = message.permission.as_ref();
    ToolCall {
        id: Some(message.call_id()),
        description: description.map(|text| abridge(text, MAX_DESCRIPTION_CHARS).into()),
        sub_agent: message.sub_agent(),
        edits_in_part: matches!(kind, ToolKind::Edit(_))
            && arguments.text(Argument::Content).is_none(),
        tool,
        summary,
        kind,
        detail,
        arguments: message.tool_input.clone(),
        rules: reported.map(|rules| opencode_rules(rules, &policy.places)),
    }
}

/// An MCP tool gets chiton's name for it, however the agent spells it.
fn tool_name(message: &Message, servers: &[String]) -> ToolName {
    let name = ToolName::from(message.tool_name.as_str());
    if name.is_mcp() {
        return name;
    }
    if let Some(server) = message.mcp_context["server_name"].as_str()
        && let Some(tool) = message.mcp_context["tool_name"].as_str()
    {
        return ToolName::mcp(server, tool);
    }
    for server in servers {
        if let Some(tool) = name.as_str().strip_prefix(&format!("{server}_")) {
            return ToolName::mcp(server, tool);
        }
    }
    name
}

fn first_text<'a>(spec: &'a AdapterSpec, argument: Argument, input: &'a Value) -> Option<&'a str> {
    spec.argument(argument, input).find_map(Value::as_str)
}

struct Description {
    summary: String,
    kind: ToolKind,
    detail: Detail,
}

/// The arguments of one call.
struct Arguments<'a> {
    input: &'a Value,
    /// Where its relative paths start.
    cwd: PathBuf,
    policy: &'a Policy,
}

impl Arguments<'_> {
    fn text(&self, argument: Argument) -> Option<&str> {
        first_text(&self.policy.spec, argument, self.input)
    }

    /// None if an argument that such a tool needs is missing.
    fn describe_as(&self, category: ToolCategory) -> Option<Description> {
        let subject = self.text(Argument::Subject);
        match category {
            ToolCategory::Shell => self.as_shell(),
            ToolCategory::Edit => self.as_edit(),
            ToolCategory::Patch => self.as_patch(),
            ToolCategory::Read => self.as_read(),
            ToolCategory::Search => Some(self.as_search()),
            ToolCategory::Fetch => self.as_fetch(),
            ToolCategory::WebSearch => Some(self.as_opaque(ToolKind::WebSearch, subject)),
            ToolCategory::Passive => Some(self.as_opaque(ToolKind::Passive, subject)),
        }
    }

    fn as_shell(&self) -> Option<Description> {
        let command = self.text(Argument::Command)?;
        Some(Description {
            summary: command.into(),
            kind: ToolKind::Shell {
                command: command.into(),
                cwd: self.path().unwrap_or_else(|| self.cwd.clone()),
            },
            detail: Detail::Command(command.into()),
        })
    }

    fn as_edit(&self) -> Option<Description> {
        let path = self.path()?;
        let preview = self
            .old_text(&path)
            .and_then(|old| proposed_diff(&self.policy.spec, &old, self.input));
        Some(Description {
            summary: self.short(&path),
            kind: ToolKind::Edit(vec![path]),
            detail: preview.unwrap_or_else(|| self.as_json()),
        })
    }

    fn as_patch(&self) -> Option<Description> {
        let text = self
            .input
            .as_str()
            .or(self.text(Argument::Command))
            .filter(|text| patch::is_patch(text))?;
        let files: Vec<_> = patch::parse(text)
            .into_iter()
            .take(MAX_PATCHED_FILES)
            .collect();
        let paths: Vec<PathBuf> = files
            .iter()
            .flat_map(|file| [file.name].into_iter().chain(file.moved_to))
            .map(|file| self.policy.resolve(file, &self.cwd))
            .collect();
        let names: Vec<String> = paths.iter().map(|path| self.short(path)).collect();
        Some(Description {
            summary: names.join(", "),
            kind: ToolKind::Edit(paths),
            detail: Detail::Diff(files.iter().map(|file| self.patched_diff(file)).collect()),
        })
    }

    /// A patch has no line numbers, so it is applied to a copy. If it does not fit, it is shown as it is.
    fn patched_diff(&self, file: &patch::FilePatch) -> String {
        let name = |name| self.short(&self.policy.resolve(name, &self.cwd));
        let mut heading = name(file.name);
        if let Some(target) = file.moved_to {
            heading += &format!(" → {}", name(target));
        }
        let old = self.old_text(&self.policy.resolve(file.name, &self.cwd));
        let hunks =
            old.and_then(|old| diff::readable(old.as_bytes(), file.apply(&old)?.as_bytes()));
        let remark = file.operation.remark();
        format!(
            "{FILE_HEADING}{}{remark}\n{}",
            visible(&heading),
            hunks.unwrap_or_else(|| file.as_written())
        )
    }

    /// Empty for a file that is yet to be made. A preview must not show the content of one that is denied.
    fn old_text(&self, path: &Path) -> Option<String> {
        if self.policy.judge_write(path, false).level == Level::Deny {
            return None;
        }
        match read_small(path, MAX_PREVIEW_BYTES) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Some(String::new()),
            content => String::from_utf8(content.ok()?).ok(),
        }
    }

    fn as_read(&self) -> Option<Description> {
        let path = self.path()?;
        Some(Description {
            summary: self.short(&path),
            kind: ToolKind::Read(path),
            detail: Detail::None,
        })
    }

    fn as_search(&self) -> Description {
        let path = self
            .path()
            .unwrap_or_else(|| self.policy.resolve(".", &self.cwd));
        let pattern = self.input["pattern"].as_str().unwrap_or("*");
        Description {
            summary: format!("{pattern} in {}", self.short(&path)),
            kind: ToolKind::Read(path),
            detail: Detail::None,
        }
    }

    fn as_fetch(&self) -> Option<Description> {
        let mut words = self.text(Argument::Url)?.split_whitespace();
        let (url, host) = words.find_map(|word| Some((word, Host::of_url(word)?)))?;
        Some(Description {
            summary: url.into(),
            kind: ToolKind::Fetch(host),
            detail: Detail::Text(url.into()),
        })
    }

    /// For a call that names no file, command or host. With no `subject`, its arguments sum it up.
    fn as_opaque(&self, kind: ToolKind, subject: Option<&str>) -> Description {
        let summary = subject.map_or_else(|| self.input.to_string(), Into::into);
        Description {
            summary: summary.chars().take(MAX_SUMMARY_CHARS).collect(),
            kind,
            detail: self.as_json(),
        }
    }

    fn as_json(&self) -> Detail {
        Detail::Text(format!("{:#}", self.input))
    }

    fn path(&self) -> Option<PathBuf> {
        let path = self.text(Argument::Path)?;
        Some(self.policy.resolve(path, &self.cwd))
    }

    fn short(&self, path: &Path) -> String {
        short_path(path, &self.policy.places.workspace)
    }
}

/// None where the result cannot be worked out; the ask then shows the tool's arguments.
fn proposed_diff(spec: &AdapterSpec, old: &str, input: &Value) -> Option<Detail> {
    let edits = input["edits"]
        .as_array()
        .map_or(std::slice::from_ref(input), Vec::as_slice);
    let new = match first_text(spec, Argument::Content, input) {
        Some(content) => content.into(),
        None => edits
            .iter()
            .try_fold(old.to_owned(), |text, edit| apply_edit(spec, text, edit))?,
    };
    diff::readable(old.as_bytes(), new.as_bytes()).map(Detail::Diff)
}

fn apply_edit(spec: &AdapterSpec, text: String, edit: &Value) -> Option<String> {
    let from = first_text(spec, Argument::OldText, edit)?;
    let to = first_text(spec, Argument::NewText, edit)?;
    let replaces_all = spec
        .argument(Argument::ReplaceAll, edit)
        .any(|value| value == true)
        && !from.is_empty();
    let limit = if replaces_all { usize::MAX } else { 1 };
    let found = text.matches(from).take(limit).count();
    if found == 0 || found.saturating_mul(to.len()) as u64 > MAX_PREVIEW_BYTES {
        return None;
    }
    Some(text.replacen(from, to, limit))
}
