//! Tells the gate which of the agent's processes run tool calls, and which are its own or the user's helpers.

use std::path::Path;
use std::sync::Arc;

use super::configured::{Configured, is_run_by};
use super::gemini_settings::SettingsAmender;
use super::mcp;
use super::start::own_program;
use crate::calls::{Chore, Needs, Recognizer};
use crate::event::Host;
use crate::event::text::command_line;
use crate::policy::adapter_spec::AdapterSpec;
use crate::policy::base_name;
use crate::policy::programs::shell_script;

pub struct AgentRecognizer {
    /// None for an agent that runs with no hooks.
    pub spec: Option<Arc<AdapterSpec>>,
    /// For an agent that takes hooks only from its settings files.
    pub amender: Option<SettingsAmender>,
    pub configured: Configured,
    pub hook_command: String,
    /// As `@NAME`.
    pub hook_socket: String,
}

impl AgentRecognizer {
    fn is_hook(&self, argv: &[String], script: Option<&str>) -> bool {
        let line = script.map_or_else(|| command_line(argv), Into::into);
        line.strip_prefix("exec ").unwrap_or(&line) == self.hook_command
    }

    fn is_own_script(&self, script: &str) -> bool {
        let own_scripts = self
            .spec
            .as_ref()
            .and_then(|spec| spec.own_scripts.as_ref());
        own_scripts.is_some_and(|own| own.matches(script))
    }
}

/// The server's own command, if chiton's gateway stands in front of it.
fn behind_gateway(argv: &[String]) -> &[String] {
    match mcp::unwrapped(argv) {
        Some(command) if own_program().is_ok_and(|own| own == argv[0]) => command,
        _ => argv,
    }
}

impl Recognizer for AgentRecognizer {
    fn tool_command(&self, argv: &[String]) -> Option<String> {
        let Some(wrapper) = self.spec.as_ref().and_then(|spec| spec.shell.as_ref()) else {
            return shell_script(argv).map(Into::into);
        };
        let shell = base_name(argv.first()?);
        if !wrapper.programs.is_empty() && wrapper.programs.iter().all(|program| program != shell) {
            return None;
        }
        let script = match (shell_script(argv)?, argv) {
            (script, [shell, .., first, same_shell, inner])
                if Some(script) == wrapper.trampoline.as_deref()
                    && first == script
                    && same_shell == shell =>
            {
                inner
            }
            (script, _) => script,
        };
        wrapper.command_in(script)
    }

    fn chore(&self, argv: &[String]) -> Option<Chore> {
        let script = shell_script(argv);
        if self.is_hook(argv, script) || script.is_some_and(|script| self.is_own_script(script)) {
            Some(Chore::Own)
        } else if self.configured.runs(behind_gateway(argv), script) {
            Some(Chore::Configured)
        } else {
            None
        }
    }

    fn needs(&self, argv: &[String]) -> Option<Arc<Needs>> {
        let script = shell_script(argv);
        let command = behind_gateway(argv);
        let mut helpers = self.configured.helpers.all.iter();
        let helper = helpers.find(|helper| is_run_by(&helper.command, command, script))?;
        Some(helper.needs.clone())
    }

    fn is_in_settings(&self, path: &Path) -> bool {
        let files = &self.configured.helpers.agents_files;
        files.iter().any(|file| file == path)
    }

    fn holds_withheld_value(&self, path: &Path) -> bool {
        let helpers = self.configured.helpers.all.iter();
        let values: Vec<&String> = helpers
            .flat_map(|helper| &helper.needs.values)
            .map(|(_, value)| value)
            .filter(|value| value.len() >= Needs::DISTINCT)
            .collect();
        if values.is_empty() {
            return false;
        }
        let content = std::fs::read(path).unwrap_or_default();
        values
            .iter()
            .any(|value| memchr::memmem::find(&content, value.as_bytes()).is_some())
    }

    fn is_mcp_host(&self, host: &Host) -> bool {
        self.configured.hosts.contains(host)
    }

    fn is_hook_socket(&self, name: &Path) -> bool {
        name.as_os_str() == self.hook_socket.as_str()
    }

    fn amended(&self, path: &Path) -> Option<Vec<u8>> {
        self.amender.as_ref()?.amended(path)
    }

    fn unamended(&self, path: &Path, content: Vec<u8>) -> Vec<u8> {
        match &self.amender {
            Some(amender) => amender.unamended(path, &content).unwrap_or(content),
            None => content,
        }
    }
}
