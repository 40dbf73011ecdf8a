//! The running session's end of the control socket.

use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::{Order, receive, send, token_path, with_socket};
use crate::error::{Context, Error, Result};
use crate::gate::Gate;

const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it takes the socket and the token away.
pub struct Server(Arc<Gate>);

impl Server {
    pub fn start(gate: Arc<Gate>) -> Result<Self> {
        let open = || {
            let token = hex::encode(crate::sync::random::<16>()?);
            let path = token_path(&gate.store, &gate.session);
            std::fs::File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(path)?
                .write_all(token.as_bytes())?;
            with_socket(&gate.store, &gate.session, UnixListener::bind)
                .map(|listener| (listener, token))
        };
        let (listener, token) = open().context("cannot open the control socket")?;
        let served = gate.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                // A client that goes away has nobody to be told.
                let _ = serve(&stream, &served, &token);
            }
        });
        Ok(Self(gate))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = with_socket(&self.0.store, &self.0.session, std::fs::remove_file);
        let _ = std::fs::remove_file(token_path(&self.0.store, &self.0.session));
    }
}

fn serve(stream: &UnixStream, gate: &Gate, token: &str) -> std::io::Result<()> {
    stream.set_read_timeout(Some(CLIENT_TIMEOUT))?;
    stream.set_write_timeout(Some(CLIENT_TIMEOUT))?;
    let (offered, order): (String, Order) = receive(stream)?;
    // Hashes compare in constant time.
    let reply = match order {
        _ if blake3::hash(offered.as_bytes()) != blake3::hash(token.as_bytes()) => {
            Err(Error::new("wrong control token"))
        }
        Order::Pending => Ok(json!(gate.pending())),
        Order::Answer(id, answer) => gate.answer(&id, answer).map(|made| json!(made)),
        Order::Grant(access, approval) => gate.grant(&access, &approval).map(|made| json!(made)),
        Order::Grants => Ok(json!(gate.grants())),
        Order::Revoke(id) => gate.revoke(&id).map(Into::into),
        Order::Control(action) => gate.control(action).map(Into::into),
        Order::Settle => gate.settle_lineage().map(Into::into),
        Order::Plan(step) => gate.plan(step).map(|plan| json!(plan)),
        Order::EndWriters(plan) => gate.end_writers(&plan).map(|plan| json!(plan)),
        Order::Restore(plan) => gate.restore(&plan).map(Into::into),
    };
    send(stream, &reply)
}
