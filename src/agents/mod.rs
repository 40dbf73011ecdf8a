//! Adapters, which make an agent announce its tool calls, and the hook that carries them.

mod claude;
mod codex;
mod configured;
pub mod demo;
mod gemini;
mod helpers;
pub mod hook;
pub mod mcp;
mod opencode;
mod patch;
mod socket;
mod tools;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

pub use configured::Configured;
pub use socket::Socket;

use crate::calls::{Chore, Needs, Recognizer};
use crate::error::{Context, Result};
use crate::event::Host;
use crate::event::text::{command_line, quote};
use crate::policy::inherited::Inherited;
use crate::policy::inherited::options::Options;
use crate::policy::programs::shell_script;
use crate::policy::{Adapter, Places};

/// Programs that bare `chiton` offers if they are installed.
pub const KNOWN_AGENTS: [&str; 5] = ["claude", "codex", "gemini", "opencode", "aider"];
/// A hook that times out lets its call through, so an ask may wait for a day.
const HOOK_TIMEOUT_SECONDS: u32 = 86_400;

/// How the agent is about to be started. An adapter changes it so that the agent reports to chiton.
pub struct Start<'a> {
    pub argv: &'a mut Vec<OsString>,
    pub env: &'a mut BTreeMap<OsString, OsString>,
    pub places: &'a Places,
    pub inherited: &'a Inherited,
    /// The session's own temp folder.
    pub temp: &'a Path,
    pub hook_socket: &'a str,
    pub mcp_socket: &'a str,
    /// Whether the kernel shows chiton what the agent does.
    pub is_supervised: bool,
    pub configured: Configured,
}

impl Start<'_> {
    fn hook_command(&self) -> Result<String> {
        Ok(format!(
            "{} {} {}",
            quote(&own_program()?),
            hook::COMMAND,
            quote(self.hook_socket)
        ))
    }

    fn front(&self) -> Result<mcp::Front> {
        Ok(mcp::Front {
            program: own_program()?,
            socket: self.mcp_socket.into(),
        })
    }

    /// Each local server that `is_loaded`, with the command that puts the gateway in front of it. Of two by
    /// one name, the later counts.
    fn fronted(
        &self,
        is_loaded: impl Fn(&mcp::Server) -> bool,
    ) -> Result<Vec<(&mcp::Server, Vec<String>)>> {
        let loaded = self
            .configured
            .servers
            .iter()
            .filter(|server| is_loaded(server));
        let front = self.front()?;
        let by_name = loaded
            .map(|server| (&server.name, server))
            .collect::<BTreeMap<_, _>>();
        Ok(by_name
            .into_values()
            .filter_map(|server| Some((server, front.wrap(server)?)))
            .collect())
    }

    /// The agent's arguments, up to a `--`.
    fn options(&self) -> Vec<String> {
        self.argv
            .iter()
            .skip(1)
            .take_while(|word| *word != "--")
            .map(|word| word.to_string_lossy().into())
            .collect()
    }

    /// Takes out each use of these flags, which have one value.
    fn remove(&mut self, flags: &[&str]) {
        let options = self.options();
        for (place, _) in Options(&options).uses(flags).into_iter().rev() {
            self.argv.drain(1 + place.start..1 + place.end);
        }
    }

    /// Takes out these flags, which have no value.
    fn remove_switches(&mut self, flags: &[&str]) {
        let options = self.options();
        for at in (0..options.len())
            .rev()
            .filter(|at| flags.contains(&&*options[*at]))
        {
            self.argv.remove(1 + at);
        }
    }

    fn insert(&mut self, at: usize, words: impl IntoIterator<Item = impl Into<OsString>>) {
        self.argv.splice(at..at, words.into_iter().map(Into::into));
    }
}

fn own_program() -> Result<String> {
    std::env::current_exe()
        .map(|path| path.to_string_lossy().into())
        .context("cannot find chiton's own program")
}

/// How an agent runs its commands.
struct Ways {
    /// The tool command in a script that it gives to a shell.
    tool_command: fn(&str) -> Option<String>,
    /// Whether it runs such a script for itself.
    is_own_script: fn(&str) -> bool,
    amendment: Option<gemini::Amendment>,
}

impl Default for Ways {
    fn default() -> Self {
        Self {
            tool_command: |script| Some(script.into()),
            is_own_script: |_| false,
            amendment: None,
        }
    }
}

struct Agent {
    ways: Ways,
    configured: Configured,
    hook_command: String,
    hook_socket: String,
}

pub fn prepare(adapter: Adapter, mut start: Start) -> Result<Box<dyn Recognizer>> {
    let ways = match adapter {
        Adapter::Claude => claude::prepare(&mut start)?,
        Adapter::Codex => codex::prepare(&mut start)?,
        Adapter::Gemini => gemini::prepare(&mut start)?,
        Adapter::Opencode => opencode::prepare(&mut start)?,
        Adapter::Demo | Adapter::None => Ways::default(),
    };
    if start.is_supervised {
        start.configured.helpers.stand_in(start.env)?;
    }
    start
        .env
        .insert(hook::SOCKET_VARIABLE.into(), start.hook_socket.into());
    let hook_command = start.hook_command()?;
    let hook_socket = format!("@{}", start.hook_socket);
    Ok(Box::new(Agent {
        ways,
        configured: start.configured,
        hook_command,
        hook_socket,
    }))
}

/// The server's own command, if chiton's gateway stands in front of it.
fn behind_gateway(argv: &[String]) -> &[String] {
    mcp::unwrapped(argv)
        .filter(|_| own_program().is_ok_and(|own| own == argv[0]))
        .unwrap_or(argv)
}

impl Recognizer for Agent {
    fn tool_command(&self, argv: &[String]) -> Option<String> {
        (self.ways.tool_command)(shell_script(argv)?)
    }

    fn chore(&self, argv: &[String]) -> Option<Chore> {
        let script = shell_script(argv);
        let line = script.map_or_else(|| command_line(argv), Into::into);
        let is_hook = line.strip_prefix("exec ").unwrap_or(&line) == self.hook_command;
        if is_hook || script.is_some_and(self.ways.is_own_script) {
            return Some(Chore::Own);
        }
        self.configured
            .runs(behind_gateway(argv), script)
            .then_some(Chore::Configured)
    }

    fn needs(&self, argv: &[String]) -> Option<Arc<Needs>> {
        let mut helpers = self.configured.helpers.all.iter();
        let found = helpers.find(|helper| {
            configured::is_run_by(&helper.command, behind_gateway(argv), shell_script(argv))
        });
        found.map(|helper| helper.needs.clone())
    }

    fn is_in_settings(&self, path: &Path) -> bool {
        self.configured
            .helpers
            .agents_files
            .iter()
            .any(|file| file == path)
    }

    fn holds_withheld_value(&self, path: &Path) -> bool {
        let helpers = self.configured.helpers.all.iter();
        let values = helpers
            .flat_map(|helper| &helper.needs.values)
            .map(|(_, value)| value)
            .collect::<Vec<_>>();
        let content = if values.is_empty() {
            Vec::new()
        } else {
            std::fs::read(path).unwrap_or_default()
        };
        values.iter().any(|value| {
            value.len() >= Needs::DISTINCT
                && memchr::memmem::find(&content, value.as_bytes()).is_some()
        })
    }

    fn is_mcp_host(&self, host: &Host) -> bool {
        self.configured.hosts.contains(host)
    }

    fn is_hook_socket(&self, name: &Path) -> bool {
        name.as_os_str() == self.hook_socket.as_str()
    }

    fn amended(&self, path: &Path) -> Option<Vec<u8>> {
        self.ways.amendment.as_ref()?.add(path)
    }

    fn unamended(&self, path: &Path, content: Vec<u8>) -> Vec<u8> {
        self.ways
            .amendment
            .as_ref()
            .and_then(|amendment| amendment.remove(path, &content))
            .unwrap_or(content)
    }
}
