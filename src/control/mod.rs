//! Reaches a session from another process. Its socket and token live in the store, out of the sandbox's reach.

mod client;
mod server;

use std::io::{BufRead, BufReader, Read, Write};

use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use client::{Handle, Live};
pub use server::Server;

use crate::changes::undo::{Plan, Step};
use crate::event::{Access, SessionId};
use crate::gate::{Answer, Approval};
use crate::timeline::Store;

const MAX_MESSAGE_BYTES: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
enum Order {
    Pending,
    Answer(String, Answer),
    Grant(Access, Approval),
    Grants,
    Revoke(String),
    Control(crate::event::Control),
    Settle,
    Plan(Step),
    Restore(Plan),
    EndWriters(Plan),
}

fn token_path(store: &Store, session: &SessionId) -> PathBuf {
    store.run_folder().join(format!("{session}.token"))
}

/// Runs `use_path` on a name for the socket that is short enough however deep the store lies.
fn with_socket<T>(
    store: &Store,
    session: &SessionId,
    use_path: impl FnOnce(PathBuf) -> std::io::Result<T>,
) -> std::io::Result<T> {
    let folder = std::fs::File::open(store.run_folder())?;
    use_path(format!("{}/{session}.sock", crate::os::link_to(&folder)).into())
}

fn send(mut stream: &UnixStream, message: &impl Serialize) -> std::io::Result<()> {
    stream.write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat())
}

fn receive<T: DeserializeOwned>(stream: &UnixStream) -> std::io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_MESSAGE_BYTES)).read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}
