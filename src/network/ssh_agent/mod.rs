//! A filter in front of the user's ssh-agent. Programs can list its keys, the gate decides on each
//! signature, and nothing else passes.

mod wire;

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use super::{HANDSHAKE_TIME, key_agents};
use crate::calls::Origin;
use crate::error::{Context, Result};
use crate::event::{Access, KeyUse};
use crate::gate::Gate;
use wire::{Request, SignRequest, SignedData};

/// Returns the filter's socket, if the user has an agent. Must be called inside the runtime.
pub fn start(gate: &Arc<Gate>, temp: &Path) -> Result<Option<PathBuf>> {
    let Some(agent) = gate.policy.ssh_agent.clone() else {
        return Ok(None);
    };
    let path = temp.join("ssh-agent");
    let filter = move |client, gate, origin| {
        let agent = agent.clone();
        async move { serve(client, &agent, &gate, origin).await }
    };
    key_agents::listen(gate, &path, filter).context("cannot offer the ssh-agent")?;
    Ok(Some(path))
}

async fn serve(
    mut client: UnixStream,
    agent: &Path,
    gate: &Arc<Gate>,
    origin: Origin,
) -> io::Result<()> {
    let mut agent = UnixStream::connect(agent).await?;
    let mut comments = HashMap::new();
    loop {
        let request = wire::receive(&mut client, HANDSHAKE_TIME).await?;
        let refuse = |what: &str, reason| {
            gate.blocked(&origin, Access::Other { what: what.into() }, reason);
            false
        };
        let passes = match Request::parse(&request) {
            Request::ListKeys | Request::BindSession => true,
            Request::OtherExtension => false,
            Request::Sign(request) => {
                let (key, about) = describe(&request, &comments);
                let origin = origin.clone();
                tokio::select! {
                    decided = super::decide(gate, move |gate, waiting| gate.network.use_key(&origin, &key, &about, waiting)) => decided.is_ok(),
                    // A client that waits for its answer sends nothing, so this one has given up.
                    _ = client.read_u8() => return Ok(()),
                }
            }
            Request::SignUnknown => refuse(
                "use an ssh key",
                "what it wants signed is neither a log-in nor an ssh signature",
            ),
            Request::Other => refuse(
                "change your ssh-agent",
                "it is offered only to list keys and to sign",
            ),
        };
        let answer = if passes {
            wire::send(&mut agent, &request).await?;
            wire::receive(&mut agent, HANDSHAKE_TIME).await?
        } else {
            vec![wire::FAILURE]
        };
        if request == [wire::LIST_KEYS] {
            comments = wire::comments(&answer);
        }
        wire::send(&mut client, &answer).await?;
    }
}

/// The access for the rules to match, and a phrase that tells the user what the signature would do.
fn describe(request: &SignRequest, comments: &HashMap<Vec<u8>, String>) -> (Access, String) {
    let (purpose, effect) = match &request.data {
        SignedData::Login { user } => (KeyUse::Login, format!("logs in to a server as `{user}`")),
        SignedData::Signature { namespace } => (
            KeyUse::Sign,
            format!("makes a `{namespace}` signature in your name"),
        ),
    };
    let key = match comments.get(request.identity) {
        Some(comment) => format!("the key `{comment}`"),
        None => "a key".into(),
    };
    let digest = ring::digest::digest(&ring::digest::SHA256, &request.public_key);
    let access = Access::SshKey {
        fingerprint: format!("SHA256:{}", BASE64.encode(digest)),
        purpose,
    };
    (access, format!("{key} {effect}"))
}
