//! Refreshes a log-in in a process of its own. A server that rotates its tokens sends the new one only once,
//! so this process saves it even if the agent or the session has been killed meanwhile.

use std::io::{Read, Write};
use std::process::Stdio;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::fields::TokenRequest;
use crate::error::{Context, Result};
use crate::gate::logins::file::{Locked, content_of};
use crate::gate::logins::logged_out;
use crate::network::outbound::Outbound;
use crate::network::trust::Trust;
use crate::network::{Override, UpstreamProxies};
use crate::policy::logins::{LoginFile, Token};

pub const COMMAND: &str = "__refresh";
const STEP: &str = "cannot refresh the log-in";

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub file: LoginFile,
    pub request: TokenRequest,
    pub overrides: Vec<Override>,
}

/// The server's reply, with its real tokens.
#[derive(Serialize, Deserialize)]
pub struct Answer {
    pub status: u16,
    pub body: String,
}

impl Job {
    /// Blocks until the other process has ended.
    pub fn run_apart(&self) -> Result<Answer> {
        let mut command = crate::os::own_command().context(STEP)?;
        command
            .arg(COMMAND)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let job = serde_json::to_vec(self).context(STEP)?;
        let mut child = command.spawn().context(STEP)?;
        let sent = child.stdin.take().map(|mut input| input.write_all(&job));
        let output = child.wait_with_output().context(STEP)?;
        sent.transpose().context(STEP)?;
        serde_json::from_slice(&output.stdout).context(STEP)?
    }

    fn run(mut self) -> Result<Answer> {
        let file = &self.file;
        let locked = Locked::take(file).context(STEP)?;
        let before = content_of(file);
        let token = file
            .token_in(&before, Token::Refresh)
            .ok_or_else(logged_out)?;
        self.request.set("refresh_token", token);
        let outbound = Outbound {
            overrides: &self.overrides,
            upstream_proxies: &UpstreamProxies::from_environment()?,
            trust: &Trust::default(),
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context(STEP)?;
        let reply = runtime
            .block_on(outbound.fetch(self.request.build().context(STEP)?))
            .context(STEP)?;
        let issued: Value = serde_json::from_slice(reply.body()).unwrap_or_default();

        // A run outside chiton takes no turns, and may have changed the file meanwhile.
        let mut content = content_of(file);
        if reply.status().is_success() && file.token_in(&content, Token::Refresh) == Some(token) {
            for (kind, field) in Token::ISSUED {
                if let Some(value) = issued[field].as_str() {
                    file.set_token(&mut content, kind, value);
                }
            }
            let saved = locked.replace(format!("{content:#}").as_bytes());
            saved.context("cannot save the refreshed log-in")?;
        }
        Ok(Answer {
            status: reply.status().as_u16(),
            body: String::from_utf8_lossy(reply.body()).replace(token, "REFRESH-TOKEN"),
        })
    }
}

/// The other process. It takes a `Job` on its input, and prints the outcome.
pub fn serve() -> Result<()> {
    // So that no signal for the session's group or terminal reaches it.
    let _ = rustix::process::setsid();
    let mut job = Vec::new();
    std::io::stdin().read_to_end(&mut job).context(STEP)?;
    let outcome = serde_json::from_slice(&job)
        .context(STEP)
        .and_then(Job::run);
    serde_json::to_writer(std::io::stdout(), &outcome).context(STEP)
}
