//! The sockets by which hooks and gateways reach the gate. Over them the sandbox can ask, and can never answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;

use rustix::event::{PollFd, PollFlags, Timespec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Result};
use crate::gate::Gate;

const MAX_MESSAGE_BYTES: u64 = 64 << 20;
const TOKEN_TIME: std::time::Duration = std::time::Duration::from_secs(10);
const MAX_CLIENTS: usize = 128;

/// One connection, on which each message is a line of JSON.
pub struct Line(BufReader<UnixStream>);

impl Line {
    /// Reading, writing and hanging up are the same calls for both kinds of socket.
    fn over(stream: impl Into<OwnedFd>) -> Self {
        Self(BufReader::new(stream.into().into()))
    }

    /// `name` is that of an abstract socket, or `PORT:TOKEN`.
    pub fn connect(name: &str) -> io::Result<Self> {
        let Some((port, token)) = name.split_once(':') else {
            return UnixStream::connect_addr(&abstract_address(name)?).map(Self::over);
        };
        let stream =
            TcpStream::connect((Ipv4Addr::LOCALHOST, port.parse().map_err(io::Error::other)?))?;
        let line = stream.set_nodelay(true).map(|()| Self::over(stream))?;
        line.send(&token).map(|()| line)
    }

    pub fn stream(&self) -> &UnixStream {
        self.0.get_ref()
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        self.stream()
            .write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = Vec::new();
        (&mut self.0)
            .take(MAX_MESSAGE_BYTES)
            .read_until(b'\n', &mut line)?;
        Ok(serde_json::from_slice(&line)?)
    }

    /// A client that waits for an answer sends nothing, so anything to read is its hang-up.
    pub fn is_waiting(&self) -> bool {
        rustix::event::poll(
            &mut [PollFd::new(self.stream(), PollFlags::IN)],
            Some(&Timespec::default()),
        ) != Ok(1)
    }
}

#[cfg(target_os = "linux")]
fn abstract_address(name: &str) -> io::Result<SocketAddr> {
    <SocketAddr as std::os::linux::net::SocketAddrExt>::from_abstract_name(name)
}

/// The supervisor makes the sandbox's connections, so they come from this very process.
#[cfg(target_os = "linux")]
fn is_supervised(stream: &UnixStream) -> bool {
    rustix::net::sockopt::socket_peercred(stream)
        .is_ok_and(|peer| peer.pid == rustix::process::getpid())
}

#[cfg(not(target_os = "linux"))]
fn abstract_address(_name: &str) -> io::Result<SocketAddr> {
    Err(io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_os = "linux"))]
fn is_supervised(_stream: &UnixStream) -> bool {
    false
}

enum Listener {
    /// Nothing is left on disk, and nothing inside can replace it.
    Abstract(UnixListener),
    /// With the token that a client must send first. With no supervisor, unix sockets are closed to the sandbox.
    Port(TcpListener, String),
}

pub struct Socket {
    listener: Listener,
    pub name: String,
    pub port: Option<u16>,
}

impl Socket {
    pub fn bind(name: String, is_supervised: bool) -> Result<Self> {
        let bind = || {
            if is_supervised {
                return Ok(Self {
                    listener: Listener::Abstract(UnixListener::bind_addr(&abstract_address(
                        &name,
                    )?)?),
                    name,
                    port: None,
                });
            }
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
            let token = hex::encode(crate::sync::random::<16>()?);
            let port = listener.local_addr()?.port();
            io::Result::Ok(Self {
                name: format!("{port}:{token}"),
                port: Some(port),
                listener: Listener::Port(listener, token),
            })
        };
        bind().context("cannot open a socket for the agent")
    }

    /// The next client, and the token that it owes.
    fn accept(&self) -> Option<(Line, Option<String>)> {
        match &self.listener {
            Listener::Abstract(listener) => listener
                .accept()
                .ok()
                .filter(|(stream, _)| is_supervised(stream))
                .map(|(stream, _)| (Line::over(stream), None)),
            Listener::Port(listener, token) => {
                let (stream, _) = listener.accept().ok()?;
                stream
                    .set_nodelay(true)
                    .ok()
                    .map(|()| (Line::over(stream), Some(token.clone())))
            }
        }
    }

    /// Each client gets a thread. One that gets no answer refuses its call.
    pub fn serve(
        self,
        gate: Arc<Gate>,
        answer: impl Fn(Line, &Gate) -> io::Result<()> + Send + Sync + 'static,
    ) -> Result<()> {
        if let Listener::Abstract(listener) = &self.listener {
            gate.network.servers.add_socket(
                rustix::fs::fstat(listener)
                    .context("cannot open a socket")?
                    .st_ino,
            );
        }
        let answer = Arc::new(answer);
        std::thread::spawn(move || {
            loop {
                let Some((mut line, token)) = self
                    .accept()
                    .filter(|_| Arc::strong_count(&answer) <= MAX_CLIENTS)
                else {
                    continue;
                };
                let gate = gate.clone();
                let answer = answer.clone();
                let _ = std::thread::Builder::new().spawn(move || {
                    line.stream().set_read_timeout(Some(TOKEN_TIME))?;
                    let is_known = token.is_none_or(|token| {
                        line.receive::<String>().is_ok_and(|given| {
                            blake3::hash(given.as_bytes()) == blake3::hash(token.as_bytes())
                        })
                    });
                    line.stream().set_read_timeout(None)?;
                    if is_known {
                        answer(line, &gate)
                    } else {
                        Ok(())
                    }
                });
            }
        });
        Ok(())
    }
}
