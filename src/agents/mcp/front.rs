//! The command line that puts the gateway in front of a configured server.

use std::path::PathBuf;

use serde_json::Value;

use crate::event::Host;
use crate::policy::base_name;

/// An MCP server as an agent's settings have it.
#[derive(Debug, Clone)]
pub struct Server {
    pub name: String,
    pub definition: Value,
    /// None for the command line or the environment.
    pub file: Option<PathBuf>,
}

pub fn words(value: &Value) -> Vec<String> {
    match value {
        Value::Array(words) => words
            .iter()
            .filter_map(Value::as_str)
            .map(String::from)
            .collect(),
        word => Vec::from_iter(word.as_str().map(String::from)),
    }
}

impl Server {
    /// Empty for a remote server.
    pub fn command(&self) -> Vec<String> {
        match words(&self.definition["command"]) {
            program if program.is_empty() => program,
            program => [program, words(&self.definition["args"])].concat(),
        }
    }

    pub fn host(&self) -> Option<Host> {
        ["url", "httpUrl"]
            .iter()
            .find_map(|key| Host::of_url(self.definition[key].as_str()?))
    }
}

/// The server's own command, if `argv` starts a gateway.
pub fn unwrapped(argv: &[String]) -> Option<&[String]> {
    let [program, subcommand, rest @ ..] = argv else {
        return None;
    };
    let is_chiton = base_name(program) == "chiton"
        || std::env::current_exe().is_ok_and(|own| own.as_os_str() == program.as_str());
    let start = rest
        .iter()
        .position(|word| word == "--")
        .filter(|_| is_chiton && subcommand == "mcp")?;
    Some(&rest[start + 1..])
}

#[derive(Clone)]
pub struct Front {
    pub program: String,
    /// It is given as an argument, as agents clear the environment of their servers.
    pub socket: String,
}

impl Front {
    /// None for a remote server.
    pub fn wrap(&self, server: &Server) -> Option<Vec<String>> {
        let command = Some(server.command()).filter(|command| !command.is_empty())?;
        let own = [&self.program, "mcp", "--socket", &self.socket].map(String::from);
        Some(match unwrapped(&command) {
            Some(_) => [&own, &command[2..]].concat(),
            None => [
                &own,
                &[format!("--name={}", server.name), "--".into()][..],
                &command,
            ]
            .concat(),
        })
    }

    /// Takes back `wrap`, for settings that the agent saves.
    pub fn unwrap(&self, command: &[String]) -> Option<Vec<String>> {
        let [program, subcommand, _, socket, rest @ ..] = command else {
            return None;
        };
        (*socket == self.socket).then(|| match rest {
            [name, end, own @ ..] if name.starts_with("--name=") && end == "--" => own.into(),
            _ => [&[program.clone(), subcommand.clone()], rest].concat(),
        })
    }
}
