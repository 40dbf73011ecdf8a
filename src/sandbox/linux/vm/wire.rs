//! What the host and the helper in the guest say to each other.
//!
//! The helper opens a *stream* by making a file in a folder of the share that is not on any disk. Each stream starts
//! with a `Purpose`, as a line of JSON.

use std::io::{self, BufRead, Read, Write};
use std::net::SocketAddr;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::process::guest::Member;
use crate::sandbox::launch::Launch;

pub const RUNNER_COMMAND: &str = "__machine";
pub const GUEST_COMMAND: &str = "__guest";
pub const SHARE_TAG: &str = "root";
pub const STREAMS_FOLDER: &str = "/.chiton-streams";
pub const MODULES_FOLDER: &str = "/modules";
/// In the private folder: where QEMU reaches the file server, and where the session reaches the runner.
pub const FILES_SOCKET: &str = "files";
pub const CONSOLE_SOCKET: &str = "console";
/// The guest has these of its own, and the host's are never served.
pub const GUESTS_OWN: [&str; 3] = ["/proc", "/sys", "/dev"];
/// The arguments of a program can come to 6 MiB.
const MAX_LINE_BYTES: u64 = 16 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    pub launch: Launch,
    pub cwd: std::ffi::OsString,
    /// Of the terminal, in rows and columns.
    pub size: (u16, u16),
    pub user: u32,
    pub group: u32,
    pub groups: Vec<u32>,
    pub umask: u32,
    pub hostname: Vec<u8>,
    pub now: jiff::Timestamp,
    /// The abstract names at which hooks and gateways look for the session.
    pub sockets: Vec<String>,
}

/// A process, and then its ancestors.
pub type Ancestry = Vec<Member>;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Console {
    /// `Control`s come in, and the command's status goes out.
    Control,
    Input,
    Output,
    Errors,
}

#[derive(Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    pub file: String,
    pub interpreter: Option<String>,
    pub cwd: String,
    pub reads_terminal: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Purpose {
    /// The host sends the `Job`.
    Job,
    /// The command has this pid. The host then sends `Order`s, and the helper answers each with an `Ancestry`.
    Orders {
        command: i32,
    },
    Console(Console),
    /// The helper sends `Census`es.
    Census,
    /// Answered by a `Verdict`.
    Exec {
        by: Ancestry,
        program: Program,
    },
    /// Answered by what to print on its standard error.
    Exit {
        by: Ancestry,
        children: Vec<Member>,
        status: i32,
    },
    /// All that have a listener. Answered, as the next two are, by the errno or 0.
    Ports(Vec<u16>),
    /// After a 0, the stream is that connection.
    Connect {
        by: Ancestry,
        to: SocketAddr,
    },
    Socket {
        by: Ancestry,
        name: String,
    },
    /// The stream is the connection that an `Order::Dial` announced.
    Dialed(u64),
    /// Answered by the reply to this DNS query.
    Lookup(Vec<u8>),
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Describe {
        thread: i32,
    },
    /// The answer is empty if the thread has ended, or has been asked to.
    DescribeIfPatient {
        thread: i32,
    },
    Signal {
        pid: i32,
        signal: i32,
    },
    /// A program of the host has connected to the port.
    Dial {
        id: u64,
        port: u16,
    },
    /// So that the host can close what it holds for them.
    ForgetFiles,
}

/// What has changed since the last one.
#[derive(Default, Serialize, Deserialize)]
pub struct Census {
    pub born: Vec<Member>,
    pub gone: Vec<i32>,
}

#[derive(Serialize, Deserialize)]
pub enum Verdict {
    /// With the stand-ins to replace in its variables, and their values.
    Run(Vec<(String, String)>),
    Denied(String),
    DoneOutside,
}

pub fn send(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat())
}

pub fn receive<T: DeserializeOwned>(stream: &mut impl BufRead) -> io::Result<T> {
    let mut line = Vec::new();
    stream.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
    Ok(serde_json::from_slice(&line)?)
}

pub fn is_guests_own(path: &Path) -> bool {
    GUESTS_OWN.iter().any(|own| path.starts_with(own))
}
