//! A filter before the user's ssh-agent. Keys can be listed, each signature is decided, and nothing else passes.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD as BASE64;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

use super::HANDSHAKE_TIME;
use crate::error::{Context, Result};
use crate::event::{Access, KeyUse};
use crate::gate::{Gate, Origin, PeerAddress};

/// OpenSSH's own limit.
const MAX_MESSAGE: u32 = 256 << 10;
const MAX_CLIENTS: usize = 64;
const FAILURE: u8 = 5;
const LIST_KEYS: u8 = 11;
const SIGN: u8 = 13;
const EXTENSION: u8 = 27;
const USER_AUTH_REQUEST: u8 = 50;

/// Returns the filter's socket, if the user has an agent. Must be called inside the runtime.
pub fn start(gate: &Arc<Gate>, temp: &Path) -> Result<Option<PathBuf>> {
    let Some(agent) = gate.policy.ssh_agent.clone() else {
        return Ok(None);
    };
    let path = temp.join("ssh-agent");
    let gate = gate.clone();
    let listener = UnixListener::bind(&path).context("cannot offer the ssh-agent")?;
    gate.servers.add_file(&path);
    tokio::spawn(async move {
        let slots = Arc::new(tokio::sync::Semaphore::new(MAX_CLIENTS));
        loop {
            let Ok((client, _)) = listener.accept().await else {
                tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                continue;
            };
            // The address from `accept` has lost its abstract name.
            #[cfg(target_os = "linux")]
            let name = client
                .peer_addr()
                .ok()
                .and_then(|from| from.as_abstract_name().map(Vec::from));
            #[cfg(not(target_os = "linux"))]
            let name = None;
            let peer = name.and_then(|name| gate.take_peer(&PeerAddress::Abstract(name)));
            if let Some((peer, slot)) = peer.zip(slots.clone().try_acquire_owned().ok()) {
                let agent = agent.clone();
                let gate = gate.clone();
                tokio::spawn(
                    async move { (serve(client, &agent, &gate, peer.origin).await, slot) },
                );
            }
        }
    });
    Ok(Some(path))
}

async fn receive(stream: &mut UnixStream) -> io::Result<Vec<u8>> {
    let length = Some(stream.read_u32().await?)
        .filter(|length| *length <= MAX_MESSAGE)
        .ok_or(io::ErrorKind::InvalidData)?;
    let mut message = vec![0; length as usize];
    tokio::time::timeout(HANDSHAKE_TIME, stream.read_exact(&mut message))
        .await?
        .map(|_| message)
}

async fn send(stream: &mut UnixStream, message: &[u8]) -> io::Result<()> {
    stream
        .write_all(&[&(message.len() as u32).to_be_bytes(), message].concat())
        .await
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
        let request = receive(&mut client).await?;
        let refuse = |what: &str, reason| {
            gate.blocked(&origin, Access::Other { what: what.into() }, reason);
            false
        };
        let passes = match request
            .split_first()
            .map(|(kind, rest)| (*kind, Fields(rest)))
        {
            Some((LIST_KEYS, _)) => true,
            // It tells the agent which server a log-in is for, so that a key's own limits hold.
            Some((EXTENSION, mut fields)) => fields.next() == Some(b"session-bind@openssh.com"),
            Some((SIGN, fields)) => match signature(fields, &comments) {
                Some((key, about)) => {
                    let origin = origin.clone();
                    tokio::select! {
                        decided = super::decide(gate, move |gate, waiting| gate.use_key(&origin, &key, &about, waiting)) => decided.is_ok(),
                        // A client that waits for its answer sends nothing.
                        _ = client.read_u8() => return Ok(()),
                    }
                }
                None => refuse(
                    "use an ssh key",
                    "what it wants signed is neither a log-in nor an ssh signature",
                ),
            },
            _ => refuse(
                "change your ssh-agent",
                "it is offered only to list keys and to sign",
            ),
        };
        let answer = if passes {
            send(&mut agent, &request)
                .await
                .map(|()| receive(&mut agent))?
                .await?
        } else {
            vec![FAILURE]
        };
        if request == [LIST_KEYS] {
            let mut fields = Fields(answer.get(5..).unwrap_or_default());
            comments =
                std::iter::from_fn(|| Some((fields.next()?.to_vec(), fields.text()?))).collect();
        }
        send(&mut client, &answer).await?;
    }
}

/// Strings as ssh writes them, each after its length.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn next(&mut self) -> Option<&'a [u8]> {
        let (length, rest) = self.0.split_first_chunk()?;
        let field;
        (field, self.0) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        Some(field)
    }

    fn text(&mut self) -> Option<String> {
        self.next()
            .map(|field| format!("{:.80}", String::from_utf8_lossy(field)))
    }
}

/// The key and its use, and a phrase for what the signature would do.
fn signature(mut request: Fields, comments: &HashMap<Vec<u8>, String>) -> Option<(Access, String)> {
    let key = request.next()?;
    let data = request.next()?;
    let (purpose, about) = match data.strip_prefix(b"SSHSIG") {
        Some(rest) => (
            KeyUse::Sign,
            format!("makes a `{}` signature in your name", Fields(rest).text()?),
        ),
        None => {
            let mut fields = Fields(data);
            fields.next()?;
            let mut fields = Fields(fields.0.strip_prefix(&[USER_AUTH_REQUEST])?);
            let user = fields.text()?;
            let _service = fields.next()?;
            fields
                .next()?
                .starts_with(b"publickey")
                .then(|| (KeyUse::Login, format!("logs in to a server as `{user}`")))?
        }
    };
    let comment = comments
        .get(key)
        .map_or("a key".into(), |comment| format!("the key `{comment}`"));
    let fingerprint = format!(
        "SHA256:{}",
        BASE64.encode(ring::digest::digest(
            &ring::digest::SHA256,
            &plain_key(key)?
        ))
    );
    Some((
        Access::SshKey {
            fingerprint,
            purpose,
        },
        format!("{comment} {about}"),
    ))
}

/// The key inside a certificate. A rule for a key holds for its certificates too.
fn plain_key(blob: &[u8]) -> Option<Vec<u8>> {
    let mut fields = Fields(blob);
    let kind = fields.text()?;
    let Some(base) = kind.strip_suffix("-cert-v01@openssh.com") else {
        return Some(blob.into());
    };
    let (kind, parts) = match base.strip_prefix("sk-") {
        Some(rest) => (
            format!("{base}@openssh.com"),
            if rest.starts_with("ecdsa") { 3 } else { 2 },
        ),
        None => (base.into(), if base == "ssh-ed25519" { 1 } else { 2 }),
    };
    let _nonce = fields.next()?;
    let start = fields.0;
    for _ in 0..parts {
        fields.next().map(drop)?;
    }
    Some(
        [
            &(kind.len() as u32).to_be_bytes(),
            kind.as_bytes(),
            &start[..start.len() - fields.0.len()],
        ]
        .concat(),
    )
}
