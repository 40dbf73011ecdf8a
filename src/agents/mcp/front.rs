//! The command line that puts the gateway in front of a configured server.

use std::path::PathBuf;

use serde_json::Value;

use crate::policy::base_name;
use crate::policy::remote_servers::RemoteServer;

/// An MCP server as an agent's settings have it.
#[derive(Debug, Clone)]
pub struct Server {
    pub name: String,
    pub definition: Value,
    /// The settings file that defines it. None if the command line or the environment does.
    pub file: Option<PathBuf>,
}

/// The strings in a list, or a single string.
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

/// Fills in `${NAME}`, `${NAME:-DEFAULT}` and `{env:NAME}`, as agents do in a URL.
fn with_variables(written: &str) -> String {
    let written = written.replace("{env:", "${");
    let mut pieces = written.split("${");
    let mut filled = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (reference, after) = piece.split_once('}').unwrap_or((piece, ""));
        let (name, default) = reference.split_once(":-").unwrap_or((reference, ""));
        filled += &std::env::var(name).unwrap_or_else(|_| default.into());
        filled += after;
    }
    filled
}

impl Server {
    /// Empty for a remote server.
    pub fn command(&self) -> Vec<String> {
        match words(&self.definition["command"]) {
            program if program.is_empty() => program,
            program => [program, words(&self.definition["args"])].concat(),
        }
    }

    /// None for a local server.
    pub fn remote(&self) -> Option<RemoteServer> {
        let written = ["httpUrl", "url"]
            .iter()
            .find_map(|key| self.definition[key].as_str())?;
        Some(RemoteServer {
            name: self.name.clone(),
            url: with_variables(written).try_into().ok()?,
        })
    }
}

/// The server's own command, if `argv` starts a gateway.
pub fn unwrapped(argv: &[String]) -> Option<&[String]> {
    let [program, subcommand, rest @ ..] = argv else {
        return None;
    };
    let is_chiton = base_name(program) == "chiton"
        || std::env::current_exe().is_ok_and(|own| own.as_os_str() == program.as_str());
    if !is_chiton || subcommand != "mcp" {
        return None;
    }
    let start = rest.iter().position(|word| word == "--")?;
    Some(&rest[start + 1..])
}

/// Rewrites servers' commands so that each runs behind a gateway.
#[derive(Clone)]
pub struct Front {
    /// The path of chiton itself.
    pub program: String,
    /// The session's socket. It is passed as an argument, as agents clear the environment of their
    /// servers.
    pub socket: String,
}

impl Front {
    /// None for a remote server.
    pub fn wrap(&self, server: &Server) -> Option<Vec<String>> {
        let command = server.command();
        if command.is_empty() {
            return None;
        }
        let mut wrapped =
            Vec::from([&self.program, "mcp", "--socket", &self.socket].map(String::from));
        if unwrapped(&command).is_some() {
            // The user has put a gateway there already, so its options are kept.
            wrapped.extend_from_slice(&command[2..]);
        } else {
            wrapped.extend([format!("--name={}", server.name), "--".into()]);
            wrapped.extend(command);
        }
        Some(wrapped)
    }

    /// Reverses `wrap`, for settings that the agent saves.
    pub fn unwrap(&self, command: &[String]) -> Option<Vec<String>> {
        let [program, subcommand, _, socket, rest @ ..] = command else {
            return None;
        };
        if *socket != self.socket {
            return None;
        }
        Some(match rest {
            [name, end, own @ ..] if name.starts_with("--name=") && end == "--" => own.into(),
            _ => [&[program.clone(), subcommand.clone()], rest].concat(),
        })
    }
}
