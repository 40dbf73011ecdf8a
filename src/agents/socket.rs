//! The sockets by which hooks and gateways reach the gate. Over them the sandbox can ask, and can never answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Result};
use crate::gate::Gate;

const MAX_MESSAGE_BYTES: u64 = 64 << 20;
const MAX_CLIENTS: usize = 128;

/// One connection, on which each message is a line of JSON.
pub struct Line(BufReader<UnixStream>);

impl Line {
    pub fn connect(name: &str) -> io::Result<Self> {
        UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)
            .map(|stream| Self(BufReader::new(stream)))
    }

    pub fn stream(&self) -> &UnixStream {
        self.0.get_ref()
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.stream().write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        (&mut self.0).take(MAX_MESSAGE_BYTES).read_until(b'\n', &mut line)?;
        Ok(serde_json::from_slice(&line)?)
    }

    /// A client that waits for an answer sends nothing, so anything to read is its hang-up.
    pub fn is_waiting(&self) -> bool {
        rustix::event::poll(&mut [PollFd::new(self.stream(), PollFlags::IN)], Some(&Timespec::default()))
            != Ok(1)
    }
}

pub struct Socket {
    listener: UnixListener,
    pub name: String,
}

impl Socket {
    /// It is abstract, so nothing is left on disk and nothing inside can replace it.
    pub fn bind(name: String) -> Result<Self> {
        let listener =
            SocketAddr::from_abstract_name(&name).and_then(|address| UnixListener::bind_addr(&address));
        Ok(Self { listener: listener.context(format_args!("cannot open the socket {name}"))?, name })
    }

    /// Each client gets a thread. One that gets no answer refuses its call.
    pub fn serve(
        self,
        gate: Arc<Gate>,
        answer: impl Fn(Line, &Gate) -> io::Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        gate.servers.add_socket(rustix::fs::fstat(&self.listener).context("cannot open a socket")?.st_ino);
        std::thread::spawn(move || {
            let answer = Arc::new(answer);
            for stream in self.listener.incoming().flatten() {
                // The supervisor makes the sandbox's connections, so they come from this very process.
                let peer = rustix::net::sockopt::socket_peercred(&stream);
                if peer.is_ok_and(|peer| peer.pid == rustix::process::getpid())
                    && Arc::strong_count(&answer) <= MAX_CLIENTS
                {
                    let (gate, answer) = (gate.clone(), answer.clone());
                    let _ = std::thread::Builder::new()
                        .spawn(move || answer(Line(BufReader::new(stream)), &gate));
                }
            }
        });
        Ok(())
    }
}
