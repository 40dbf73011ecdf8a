//! The network and credentials. Every name here is given its address by `--resolve`, or is never looked up.

pub mod aws;
mod clients;
mod credentials;
mod egress;
pub mod google;
mod inspection;
mod limits;
mod logins;
mod redaction;
mod registries;
mod ssh;
mod upstream_proxy;

use crate::harness::{Ran, Running, Server, World};

const SITE: &str = "site.test";

/// The flags by which `SITE` leads to `server`.
fn leads_to(server: &Server) -> [&'static str; 2] {
    ["--resolve", format!("{SITE}={}", server.host()).leak()]
}

fn allowed(server: &Server) -> Vec<&'static str> {
    [leads_to(server), ["--allow-host", SITE]].concat()
}

impl World {
    /// A script in the sandbox, for which `SITE` is allowed and is `server`.
    #[track_caller]
    fn visit(&self, server: &Server, script: &str) -> Ran {
        self.inside_with(&allowed(server), script)
    }

    /// Starts a script that runs `first`, prints "ready", and runs `then` once the test calls `go_on`.
    fn in_two_steps(&self, flags: &[&str], first: &str, then: &str) -> Running {
        let session = self.attended(
            flags,
            &format!("{first}\necho ready; until [ -e go ]; do sleep 0.05; done; {then}"),
        );
        session.line("ready");
        session
    }

    fn go_on(&self) {
        self.write("go", "");
    }

    /// The id of the first grant that mentions `about`.
    #[track_caller]
    fn grant_id(&self, about: &str) -> String {
        let grants = self.chiton(&["grants", "--json"]).json();
        grants
            .iter()
            .find(|grant| grant["rule"].as_str().unwrap().contains(about))
            .unwrap()["id"]
            .as_str()
            .unwrap()
            .into()
    }

    /// Fails if any file of chiton's store, but for saved content, holds `text`.
    #[track_caller]
    fn store_lacks(&self, text: &str) {
        self.bare(&format!(
            "grep -rlaF --exclude-dir=blobs -e '{text}' ~/.local/share/chiton"
        ))
        .exits(1);
    }
}

/// A port on which nothing listens just now.
pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port()
}

#[track_caller]
fn await_port(port: u16) {
    crate::harness::eventually("the server", || {
        std::net::TcpStream::connect(("127.0.0.1", port)).ok()
    });
}
