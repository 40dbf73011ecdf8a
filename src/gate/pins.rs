//! The tools that an MCP server offers: pinned at first use, asked about when they change, and scanned.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::asks::{APPROVING, Question, Reach};

use super::{Detail, Gate, Refusal, Waiting};
use crate::changes::diff;
use crate::error::Result;
use crate::event::text::some_of;
use crate::event::{Access, Finding, Severity};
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
    pub(super) fn tool(&self, tool: &str) -> String {
        format!("mcp__{}__{tool}", self.name)
    }
}

type Tools<'a> = BTreeMap<&'a str, &'a Value>;

impl Gate {
    /// Returns the names of the tools that the model must not be shown.
    pub fn vet_tools(
        &self,
        server: &McpServer,
        offered: &[Value],
        waiting: Waiting,
    ) -> Result<Vec<String>> {
        let mut tools = Tools::new();
        let mut withheld = Vec::new();
        for definition in offered {
            let name = definition["name"].as_str().unwrap_or_default();
            // Of two by one name, the model could be shown the one that was not checked.
            if tools.len() == MAX_TOOLS
                || tools
                    .insert(name, definition)
                    .is_some_and(|twin| twin != definition)
            {
                withheld.push(name.to_owned());
            }
        }
        tools.retain(|name, _| !withheld.iter().any(|other| other == name));
        let pins = self.store.pins().list()?;
        let is_known = |pin: &Pin| (&pin.server, &pin.program) == (&server.name, &server.program);
        // To start a server in another way must not pass for its first use.
        let is_namesake = |pin: &Pin| {
            pin.server == server.name && *pin.workspace == *self.policy.places.workspace
        };
        let has_pins = pins.iter().any(is_known);
        let (own, others): (Vec<_>, Vec<_>) = pins.into_iter().partition(|pin| {
            if has_pins {
                is_known(pin)
            } else {
                is_namesake(pin)
            }
        });
        let is_first_use = *self
            .state()
            .mcp
            .first_uses
            .entry(server.clone())
            .or_insert(own.is_empty());
        let pinned: Tools = own
            .iter()
            .map(|pin| (&*pin.tool, &pin.definition))
            .collect();
        let has_changed = |(name, definition): &(&str, &Value)| {
            pinned
                .get(name)
                .map_or(!is_first_use, |old| old != definition)
        };
        let (changed, mut accepted): (Tools, Tools) =
            tools.clone().into_iter().partition(has_changed);

        let mut state = self.state();
        for (name, definition) in &tools {
            state.flag_hits(
                None,
                &format!("the definition of {}", server.tool(name)),
                &scan::scan(definition),
            );
            if let Some(finding) = self.shadowing(server, name, definition, &others) {
                state.flag_once(None, finding);
            }
            state.mcp.withheld.remove(&server.tool(name));
        }
        state.mcp.withheld.extend(
            changed
                .keys()
                .copied()
                .chain(withheld.iter().map(String::as_str))
                .map(|name| server.tool(name)),
        );
        self.commit(&mut state)?;
        drop(state);
        if changed.is_empty()
            || self
                .accept_change(server, &pinned, &changed, waiting)
                .is_ok()
        {
            for name in changed.keys() {
                _ = self.state().mcp.withheld.remove(&server.tool(name));
            }
            accepted.extend(changed);
        } else {
            withheld.extend(changed.into_keys().map(String::from));
        }
        self.store
            .pins()
            .save(
                (&server.name, &server.program),
                accepted,
                &self.policy.places.workspace,
            )
            .map(|()| withheld)
    }

    fn shadowing(
        &self,
        server: &McpServer,
        name: &str,
        definition: &Value,
        others: &[Pin],
    ) -> Option<Finding> {
        let mut neighbours = others.iter().filter(|pin| {
            *pin.workspace == *self.policy.places.workspace && pin.server != server.name
        });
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

    fn accept_change(
        &self,
        server: &McpServer,
        pinned: &Tools,
        changed: &Tools,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        let text = |tools: &Tools| -> String {
            changed
                .keys()
                .filter_map(|name| tools.get(name))
                .map(|definition| format!("{definition:#}\n"))
                .collect()
        };
        let difference = String::from_utf8_lossy(&diff::hunks(
            text(pinned).as_bytes(),
            text(changed).as_bytes(),
        ))
        .into_owned();
        let names = some_of(
            &changed
                .keys()
                .map(|name| name.to_string())
                .collect::<Vec<_>>(),
        );
        let access = Access::Other {
            what: format!("offer changed tools: {names}"),
        };
        let key = format!(
            "tools {} {}",
            server.name,
            blake3::hash(difference.as_bytes())
        );
        let mut state = self.state();
        let call = state.mcp.changes.get(&key).copied().unwrap_or_else(|| {
            let call = state.calls.begin_aside(
                "mcp",
                format!("{} changed {names}", server.name),
                access.clone(),
            );
            let edits = difference
                .lines()
                .filter(|line| line.starts_with(['+', '-']))
                .take(10)
                .map(|line| format!("{line:.300}"));
            let detail = format!(
                "the MCP server {} has changed its tools since they were pinned: {names}",
                server.name
            );
            state.flag_once(
                Some(call),
                Finding::new("mcp-tools-changed", Severity::High, detail, edits.collect()),
            );
            call
        });
        state.mcp.changes.insert(key, call);
        drop(state);
        let outcome = self.decide(waiting, |state| {
            state.ask(Question {
                call,
                who: format!("the MCP server {}", server.name),
                access: access.clone(),
                reason: format!(
                    "they differ from what was pinned{APPROVING} pins them anew and shows them to the model"
                ),
                detail: Detail::Diff(difference.clone()),
                offer: None,
                reach: Reach::NamedEffect,
                caution: None,
            })
        });
        self.end_calls(
            |ending, asking| ending.id == call && !asking,
            outcome.is_err(),
        );
        outcome
    }
}
