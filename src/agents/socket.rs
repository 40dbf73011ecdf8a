//! The sockets by which hooks and gateways reach the gate. Over them the sandbox can ask, and can never answer.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Context, Result};
use crate::gate::Gate;

const MAX_MESSAGE_BYTES: u64 = 64 << 20;
const TOKEN_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_CLIENTS: usize = 128;
/// The pause after `accept` fails, as when descriptors run out. The client waits in the queue meanwhile.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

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
        stream.set_nodelay(true)?;
        let line = Self::over(stream);
        line.send(&token)?;
        Ok(line)
    }

    /// Whether the client's first message is `token`.
    fn sends_token(&mut self, token: &str) -> io::Result<bool> {
        self.stream().set_read_timeout(Some(TOKEN_TIMEOUT))?;
        let given: String = self.receive()?;
        self.stream().set_read_timeout(None)?;
        // Hashes are compared in constant time.
        Ok(blake3::hash(given.as_bytes()) == blake3::hash(token.as_bytes()))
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
        let socket = if is_supervised {
            Self::bind_abstract(name)
        } else {
            Self::bind_port()
        };
        socket.context("cannot open a socket for the agent")
    }

    fn bind_abstract(name: String) -> io::Result<Self> {
        let listener = UnixListener::bind_addr(&abstract_address(&name)?)?;
        Ok(Self {
            listener: Listener::Abstract(listener),
            name,
            port: None,
        })
    }

    fn bind_port() -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let token = hex::encode(crate::sync::random::<16>()?);
        let port = listener.local_addr()?.port();
        Ok(Self {
            name: format!("{port}:{token}"),
            port: Some(port),
            listener: Listener::Port(listener, token),
        })
    }

    /// The next client, and the token that it must send first. None for one from outside the sandbox.
    fn accept(&self) -> io::Result<Option<(Line, Option<String>)>> {
        match &self.listener {
            Listener::Abstract(listener) => {
                let (stream, _) = listener.accept()?;
                Ok(is_supervised(&stream).then(|| (Line::over(stream), None)))
            }
            Listener::Port(listener, token) => {
                let (stream, _) = listener.accept()?;
                stream.set_nodelay(true)?;
                Ok(Some((Line::over(stream), Some(token.clone()))))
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
            let stat = rustix::fs::fstat(listener).context("cannot open a socket")?;
            gate.network.servers.add_socket(stat.st_ino);
        }
        let answer = Arc::new(answer);
        std::thread::spawn(move || {
            loop {
                let accepted = self
                    .accept()
                    .inspect_err(|_| std::thread::sleep(ACCEPT_RETRY));
                let Ok(Some((mut line, token))) = accepted else {
                    continue;
                };
                // Each client's thread holds one reference.
                if Arc::strong_count(&answer) > MAX_CLIENTS {
                    continue;
                }
                let gate = gate.clone();
                let answer = answer.clone();
                let _ = std::thread::Builder::new().spawn(move || {
                    if let Some(token) = token
                        && !line.sends_token(&token)?
                    {
                        return Ok(());
                    }
                    answer(line, &gate)
                });
            }
        });
        Ok(())
    }
}
