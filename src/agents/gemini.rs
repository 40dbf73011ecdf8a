//! Gemini CLI takes hooks only from files. So when it reads the user's settings, it is handed a copy
//! with chiton's hook added, and the hook is taken out again of whatever it saves.

use std::path::{Path, PathBuf};

use jsonc_parser::cst::{CstInputValue, CstRootNode};

use super::configured::MAX_SETTINGS_BYTES;
use super::{HOOK_TIMEOUT_SECONDS, Start, Ways, hook};
use crate::error::{Context, Result};
use crate::policy::canonical;
use crate::policy::document::read_small;

const MANAGEMENT: [&str; 9] =
    ["mcp", "extensions", "extension", "skills", "skill", "hooks", "hook", "gemma", "models"];
const EVENTS: [&str; 4] = ["BeforeTool", "AfterTool", "BeforeAgent", "AfterAgent"];

pub struct Amendment {
    file: PathBuf,
    command: String,
}

pub fn prepare(start: &mut Start) -> Result<Ways> {
    let options = start.options();
    if options.first().is_some_and(|word| MANAGEMENT.contains(&&**word)) {
        return Ok(Ways::default());
    }
    if !options.iter().any(|word| word == "-y" || word == "--yolo" || word.starts_with("--approval-mode")) {
        start.insert(1, ["--yolo"]);
    }
    let home = std::env::var_os("GEMINI_CLI_HOME").map_or_else(|| start.places.home.clone(), Into::into);
    let file = canonical(&home.join(".gemini/settings.json"));
    // It looks for the file before it opens it. Its first log-in would make one anyway.
    if !file.exists() {
        let made = file
            .parent()
            .map(std::fs::create_dir_all)
            .transpose()
            .and_then(|_| std::fs::write(&file, "{}\n"));
        made.context(format_args!("cannot create {}", file.display()))?;
    }
    Ok(Ways {
        tool_command,
        amendment: Some(Amendment { file, command: start.hook_command()? }),
        ..Ways::default()
    })
}

/// It sets shell options first, and may put the command in a subshell to learn of its background jobs.
fn tool_command(script: &str) -> Option<String> {
    let (_, command) = script.split_once("shopt -u promptvars")?.1.split_once("; ")?;
    let wrapped = || {
        command
            .strip_prefix("_bgpids_file=")?
            .split_once("' EXIT\n")?
            .1
            .strip_suffix("\n)\n__code=$?\nexit $__code")
    };
    Some(wrapped().unwrap_or(command).into())
}

fn parse(content: &[u8]) -> Option<CstRootNode> {
    CstRootNode::parse(std::str::from_utf8(content).ok()?, &Default::default()).ok()
}

impl Amendment {
    pub fn add(&self, path: &Path) -> Option<Vec<u8>> {
        let root =
            parse(&read_small(Some(path).filter(|path| *path == self.file)?, MAX_SETTINGS_BYTES).ok()?)?;
        let hooks = root.object_value_or_create()?.object_value_or_create("hooks")?;
        for event in EVENTS {
            let fields = [
                ("type", "command".into()),
                ("name", "chiton".into()),
                ("command", self.command.as_str().into()),
                ("timeout", CstInputValue::Number((HOOK_TIMEOUT_SECONDS * 1000).to_string())),
            ];
            let entry = CstInputValue::Object(fields.map(|(key, value)| (key.into(), value)).into());
            hooks
                .array_value_or_create(event)?
                .append(CstInputValue::Object(vec![("hooks".into(), CstInputValue::Array(vec![entry]))]));
        }
        Some(root.to_string().into())
    }

    pub fn remove(&self, path: &Path, content: &[u8]) -> Option<Vec<u8>> {
        let root = parse(Some(content).filter(|_| path == self.file)?)?;
        let property = root.object_value()?.get("hooks")?;
        let hooks = property.object_value()?;
        for event in EVENTS.iter().filter_map(|event| hooks.get(event)) {
            let entries = event.array_value()?;
            entries
                .elements()
                .into_iter()
                .filter(|entry| entry.to_string().contains(hook::COMMAND))
                .for_each(|entry| entry.remove());
            if entries.elements().is_empty() {
                event.remove();
            }
        }
        if hooks.properties().is_empty() {
            property.remove();
        }
        Some(root.to_string().into())
    }
}
