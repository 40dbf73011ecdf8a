//! The MCP gateway. It runs inside the sandbox, between an agent and one stdio server, and asks the
//! gate about each list of tools and each call.

mod frames;
mod front;
mod link;
mod relay;

pub use front::{Front, Server, unwrapped, words};
pub use link::serve;
pub use relay::{Gateway, relay};

use std::path::Path;

use crate::policy::base_name;
use crate::policy::programs::is_among;

pub const SOCKET_VARIABLE: &str = "CHITON_MCP_SOCKET";

/// A name for the server that `command` starts: that of its package or script, with no version. A
/// script with a generic name such as `server.py` is named after its folder. A relative path starts
/// at `workspace`.
pub fn program_name(command: &[String], workspace: &Path) -> String {
    const LAUNCHERS: &str = "env npx bunx uvx uv pipx pnpm npm yarn node bun deno python python3* ruby java sh bash docker \
        podman run exec dlx tool go";
    const GENERIC_NAMES: &str = "index main server cli __main__ dist build src bin lib out";
    let is_the_server = |word: &&String| {
        !word.starts_with('-') && !word.contains('=') && !is_among(LAUNCHERS, base_name(word))
    };
    let word = command
        .iter()
        .find(is_the_server)
        .or(command.first())
        .map_or("", String::as_str);
    let script = Some(workspace.join(word)).filter(|file| file.is_file());
    let word = script
        .as_ref()
        .and_then(|file| file.to_str())
        .unwrap_or(word);
    let stems = || {
        word.rsplit('/').filter_map(|part| {
            part.split(['@', '.', ':', ' '])
                .find(|piece| !piece.is_empty())
        })
    };
    let stem = stems().take(3).find(|stem| !is_among(GENERIC_NAMES, stem));
    stem.or(stems().next())
        .unwrap_or("server")
        .chars()
        .take(60)
        .collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_server_is_named_after_its_package_or_script() {
        for (command, name) in [
            ("npx -y @scope/server-files@1.2 /work", "server-files"),
            ("node /opt/tracker/dist/index.js", "tracker"),
            ("uv run notes.py", "notes"),
            ("python3 server.py", "server"),
            ("/usr/bin/env A=b ./own", "own"),
        ] {
            let words = command.split(' ').map(String::from).collect::<Vec<_>>();
            assert_eq!(
                super::program_name(&words, "/no/such/folder".as_ref()),
                name
            );
        }
    }
}
