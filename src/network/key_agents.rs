//! Accepts the clients of the filters in front of the user's ssh-agent and gpg-agent.

use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;

use super::ACCEPT_RETRY;
use crate::calls::Origin;
use crate::gate::{Gate, PeerAddress};

const MAX_CLIENTS: usize = 64;

/// Only a client that the supervisor has announced is served. Must be called inside the runtime.
pub fn listen<F: Future<Output = io::Result<()>> + Send + 'static>(
    gate: &Arc<Gate>,
    path: &Path,
    serve: impl Fn(UnixStream, Arc<Gate>, Origin) -> F + Send + 'static,
) -> io::Result<()> {
    let listener = UnixListener::bind(path)?;
    let gate = gate.clone();
    gate.network.servers.add_file(path);
    let slots = Arc::new(Semaphore::new(MAX_CLIENTS));
    tokio::spawn(async move {
        loop {
            let Ok((client, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            let peer = abstract_name(&client)
                .and_then(|name| gate.network.peers.take(&PeerAddress::Abstract(name)));
            if let Some(peer) = peer
                && let Ok(slot) = slots.clone().try_acquire_owned()
            {
                let serving = serve(client, gate.clone(), peer.origin);
                tokio::spawn(async move { (serving.await, slot) });
            }
        }
    });
    Ok(())
}

/// The address from `accept` has lost it.
#[cfg(target_os = "linux")]
fn abstract_name(client: &UnixStream) -> Option<Vec<u8>> {
    client.peer_addr().ok()?.as_abstract_name().map(Vec::from)
}

#[cfg(not(target_os = "linux"))]
fn abstract_name(_client: &UnixStream) -> Option<Vec<u8>> {
    None
}
