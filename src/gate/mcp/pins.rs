//! The tools that an MCP server offers, compared with their pins and with those of other servers.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::changes::diff;
use crate::event::{Finding, Severity, ToolName};
use crate::lineage::scan;
use crate::timeline::Pin;

const MAX_TOOLS: usize = 2000;

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct McpServer {
    pub name: String,
    /// The name of its package or script, with no version.
    pub program: String,
}

impl McpServer {
    pub(super) fn tool(&self, tool: &str) -> ToolName {
        ToolName::mcp(&self.name, tool)
    }

    /// Splits `pins` into this server's and the others.
    pub(super) fn own_pins(&self, pins: Vec<Pin>, workspace: &Path) -> (Vec<Pin>, Vec<Pin>) {
        let is_known = |pin: &Pin| pin.server == self.name && pin.program == self.program;
        if pins.iter().any(is_known) {
            return pins.into_iter().partition(is_known);
        }
        // To start a server in another way must not pass for its first use.
        pins.into_iter()
            .partition(|pin| pin.server == self.name && *pin.workspace == *workspace)
    }
}

/// Definitions by name.
pub type Tools<'a> = BTreeMap<&'a str, &'a Value>;

/// Also returns the names that cannot be checked: those beyond the limit, and those with two definitions, of
/// which the model could be shown the other.
pub fn by_name(offered: &[Value]) -> (Tools<'_>, Vec<String>) {
    let mut tools = Tools::new();
    let mut unchecked = Vec::new();
    for definition in offered {
        let name = definition["name"].as_str().unwrap_or_default();
        if tools.len() == MAX_TOOLS
            || tools
                .insert(name, definition)
                .is_some_and(|twin| twin != definition)
        {
            unchecked.push(name.to_owned());
        }
    }
    tools.retain(|name, _| !unchecked.iter().any(|other| other == name));
    (tools, unchecked)
}

/// The hunks from what was pinned to the changed definitions.
pub fn difference(pinned: &Tools, changed: &Tools) -> String {
    let text = |tools: &Tools| -> String {
        let definitions = changed.keys().filter_map(|name| tools.get(name));
        definitions
            .map(|definition| format!("{definition:#}\n"))
            .collect()
    };
    String::from_utf8_lossy(&diff::hunks(
        text(pinned).as_bytes(),
        text(changed).as_bytes(),
    ))
    .into_owned()
}

/// A finding if this tool has the name of another server's, or tells the model about one.
pub fn shadowing(
    workspace: &Path,
    server: &McpServer,
    name: &str,
    definition: &Value,
    others: &[Pin],
) -> Option<Finding> {
    let mut neighbours = others
        .iter()
        .filter(|pin| *pin.workspace == *workspace && pin.server != server.name);
    // Two servers from one package have the same tools with good reason.
    let shadows = |pin: &&Pin| {
        if pin.tool == name {
            pin.definition != *definition || pin.program != server.program
        } else {
            pin.program != server.program && scan::names_tool(definition, &pin.tool)
        }
    };
    let other = neighbours.find(shadows)?;
    let how = if other.tool == name {
        "has the name of"
    } else {
        "tells the model about"
    };
    let detail = format!(
        "the tool {}/{name} {how} {}/{}, a tool of another server",
        server.name, other.server, other.tool
    );
    let evidence = vec![format!("{:.300}", definition["description"].to_string())];
    Some(Finding::new(
        "mcp-shadowing",
        Severity::Medium,
        detail,
        evidence,
    ))
}
