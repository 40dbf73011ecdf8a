//! What an adapter works on: the command line and the environment that the agent is about to get.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use super::configured::Configured;
use super::mcp::{Front, Server};
use super::message;
use crate::error::{Context, Result};
use crate::event::text::quote;
use crate::policy::Places;
use crate::policy::adapter_spec::AdapterSpec;
use crate::policy::inherited::Inherited;
use crate::policy::inherited::options::Options;

/// How the agent is about to be started. An adapter changes it so that the agent reports to chiton.
pub struct Start<'a> {
    pub argv: &'a mut Vec<OsString>,
    pub env: &'a mut BTreeMap<OsString, OsString>,
    pub places: &'a Places,
    pub inherited: &'a Inherited,
    pub spec: &'a Arc<AdapterSpec>,
    /// The session's own temp folder.
    pub temp: &'a Path,
    pub hook_socket: &'a str,
    pub mcp_socket: &'a str,
    /// Whether the kernel shows chiton what the agent does.
    pub is_supervised: bool,
    pub configured: Configured,
}

impl Start<'_> {
    pub(super) fn hook_command(&self) -> Result<String> {
        Ok(format!(
            "{} {} {}",
            quote(&own_program()?),
            message::COMMAND,
            quote(self.hook_socket)
        ))
    }

    pub(super) fn front(&self) -> Result<Front> {
        Ok(Front {
            program: own_program()?,
            socket: self.mcp_socket.into(),
        })
    }

    /// Each local server that `is_loaded`, with the command that puts the gateway in front of it. Of two
    /// servers with one name, the later counts.
    pub(super) fn gateway_commands(
        &self,
        is_loaded: impl Fn(&Server) -> bool,
    ) -> Result<Vec<(&Server, Vec<String>)>> {
        let front = self.front()?;
        let mut by_name = BTreeMap::new();
        for server in &self.configured.servers {
            if is_loaded(server) {
                by_name.insert(&server.name, server);
            }
        }
        Ok(by_name
            .into_values()
            .filter_map(|server| Some((server, front.wrap(server)?)))
            .collect())
    }

    /// The agent's arguments, up to a `--`.
    pub(super) fn options(&self) -> Vec<String> {
        self.argv
            .iter()
            .skip(1)
            .take_while(|word| *word != "--")
            .map(|word| word.to_string_lossy().into())
            .collect()
    }

    /// Takes out each use of these flags, which have one value.
    pub(super) fn remove_flags(&mut self, flags: &[&str]) {
        let options = self.options();
        for (range, _) in Options(&options).uses(flags).into_iter().rev() {
            self.argv.drain(1 + range.start..1 + range.end);
        }
    }

    /// Takes out these flags, which have no value.
    pub(super) fn remove_switches(&mut self, flags: &[&str]) {
        for (index, word) in self.options().iter().enumerate().rev() {
            if flags.contains(&word.as_str()) {
                self.argv.remove(1 + index);
            }
        }
    }

    /// `index` counts the program too, so 1 puts `words` before every argument.
    pub(super) fn insert(
        &mut self,
        index: usize,
        words: impl IntoIterator<Item = impl Into<OsString>>,
    ) {
        self.argv
            .splice(index..index, words.into_iter().map(Into::into));
    }
}

pub fn own_program() -> Result<String> {
    let path = std::env::current_exe().context("cannot find chiton's own program")?;
    Ok(path.to_string_lossy().into())
}
