//! Gemini CLI takes hooks only from files. So when it reads its settings, it is handed a copy with
//! chiton's hook and gateway added, which are taken out again of whatever it saves.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstObjectProp, CstRootNode};

use super::configured::MAX_SETTINGS_BYTES;
use super::mcp::{Front, Server};
use super::message;
use crate::policy::adapter_spec::AdapterSpec;
use crate::policy::document::read_small;

/// A hook that times out lets its call through, so an ask may wait for a day.
const HOOK_TIMEOUT_MILLIS: u32 = 86_400_000;

pub struct SettingsAmender {
    /// The user's settings, which get the hook and the gateway.
    pub user_file: PathBuf,
    /// The project's settings, which get the gateway alone.
    pub project_file: PathBuf,
    pub hook_command: String,
    pub front: Front,
    pub spec: Arc<AdapterSpec>,
}

impl SettingsAmender {
    /// What Gemini CLI should find at `path`. None leaves the file as it is.
    pub fn amended(&self, path: &Path) -> Option<Vec<u8>> {
        if !self.is_settings_file(path) {
            return None;
        }
        let root = parse(&read_small(path, MAX_SETTINGS_BYTES).ok()?)?;
        change_servers(&root, |server| self.front.wrap(server));
        if path == self.user_file {
            self.add_hooks(&root)?;
        }
        Some(root.to_string().into())
    }

    /// `content` without what `amended` added. None leaves it as it is.
    pub fn unamended(&self, path: &Path, content: &[u8]) -> Option<Vec<u8>> {
        if !self.is_settings_file(path) {
            return None;
        }
        let root = parse(content)?;
        let settings = root.object_value()?;
        change_servers(&root, |server| self.front.unwrap(&server.command()));
        if path == self.user_file
            && let Some(hooks) = settings.get("hooks")
        {
            self.remove_hooks(hooks)?;
        }
        Some(root.to_string().into())
    }

    fn is_settings_file(&self, path: &Path) -> bool {
        path == self.user_file || path == self.project_file
    }

    /// None if the settings have the wrong shape.
    fn add_hooks(&self, root: &CstRootNode) -> Option<()> {
        let hooks = root
            .object_value_or_create()?
            .object_value_or_create("hooks")?;
        for (_, name) in self.spec.events() {
            let hook = CstInputValue::Object(vec![
                ("type".into(), "command".into()),
                ("name".into(), "chiton".into()),
                ("command".into(), self.hook_command.as_str().into()),
                (
                    "timeout".into(),
                    CstInputValue::Number(HOOK_TIMEOUT_MILLIS.to_string()),
                ),
            ]);
            let group = vec![("hooks".into(), CstInputValue::Array(vec![hook]))];
            hooks
                .array_value_or_create(name)?
                .append(CstInputValue::Object(group));
        }
        Some(())
    }

    /// Removes the lists that this leaves empty too. None if `property` has the wrong shape.
    fn remove_hooks(&self, property: CstObjectProp) -> Option<()> {
        let hooks = property.object_value()?;
        for event in self.spec.events().filter_map(|(_, name)| hooks.get(name)) {
            let groups = event.array_value()?;
            for group in groups.elements() {
                if group.to_string().contains(message::COMMAND) {
                    group.remove();
                }
            }
            if groups.elements().is_empty() {
                event.remove();
            }
        }
        if hooks.properties().is_empty() {
            property.remove();
        }
        Some(())
    }
}

fn parse(content: &[u8]) -> Option<CstRootNode> {
    let text = std::str::from_utf8(content).ok()?;
    CstRootNode::parse(text, &ParseOptions::default()).ok()
}

/// Gives each local server the command that `change` makes of it.
fn change_servers(root: &CstRootNode, change: impl Fn(&Server) -> Option<Vec<String>>) {
    let settings = root.object_value();
    let Some(servers) = settings.and_then(|settings| settings.object_value("mcpServers")) else {
        return;
    };
    for property in servers.properties() {
        change_server(&property, &change);
    }
}

/// None if the server is left as it was.
fn change_server(
    property: &CstObjectProp,
    change: impl Fn(&Server) -> Option<Vec<String>>,
) -> Option<()> {
    let entry = property.object_value()?;
    let server = Server {
        name: property.name()?.decoded_value().ok()?,
        definition: jsonc_parser::parse_to_serde_value(
            &entry.to_string(),
            &ParseOptions::default(),
        )
        .ok()?,
        file: None,
    };
    let command = change(&server)?;
    let (program, arguments) = command.split_first()?;
    let arguments =
        CstInputValue::Array(arguments.iter().map(|word| word.as_str().into()).collect());
    entry.get("command")?.set_value(program.as_str().into());
    if let Some(old) = entry.get("args") {
        old.set_value(arguments);
    } else {
        entry.append("args", arguments);
    }
    Some(())
}
