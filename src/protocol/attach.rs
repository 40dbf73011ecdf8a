//! How a terminal is attached to a session. The client hands over the terminal's descriptors, and the session runs
//! a screen on them, so no key passes through the client. What must happen in the client's own process is an `Errand`.
//!
//! Each side skips a message that it does not know, so any two versions of chiton can be attached to each other.

use std::collections::BTreeMap;
use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use rustix::io::FdFlags;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::event::{FilePath, SessionId};

const MAX_MESSAGE_BYTES: u32 = 64 << 20;
/// What a screen needs to know of the client's environment.
const VARIABLES: [&str; 8] = [
    "TERM",
    "COLORTERM",
    "NO_COLOR",
    "TMUX",
    "VTE_VERSION",
    "DISPLAY",
    "WAYLAND_DISPLAY",
    "SSH_AUTH_SOCK",
];

#[derive(Serialize, Deserialize)]
pub enum FromClient {
    /// The terminal is in raw mode. Its input and its output come with this message.
    Hello {
        pid: i32,
        variables: Variables,
    },
    Resized,
    HungUp,
    Detach,
    /// The errand is over, and the terminal is in raw mode again.
    Back(Option<Error>),
}

#[derive(Serialize, Deserialize)]
pub enum ToClient {
    /// To the command that launched the session, once nothing more is asked or said before the start.
    TakeTerminal,
    /// To the same, if it is to have no screen.
    Started(SessionId),
    /// The session leaves the terminal alone until `Back`.
    Errand(SessionId, Errand),
    Detached(SessionId),
    /// The screen is gone. `Ended` follows once the timeline is closed.
    Ending,
    Ended(Farewell),
}

#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// Give the terminal to the user's shell until `fg`.
    Suspend,
    Edit(FilePath, usize),
    Dashboard,
}

/// What is left on the user's terminal when a session has ended.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Farewell {
    /// With the codes for its colours.
    pub scrollback: String,
    pub summary: Vec<String>,
    pub problems: Vec<Error>,
    pub status: u8,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    pub fn own() -> Self {
        let set = |name: &str| Some((name.into(), std::env::var(name).ok()?));
        Self(VARIABLES.into_iter().filter_map(set).collect())
    }

    /// An empty one counts as not set.
    pub fn get(&self, name: &str) -> Option<&str> {
        let value = self.0.get(name)?;
        (!value.is_empty()).then_some(value)
    }
}

/// A terminal that a screen can be drawn on.
pub struct Tty {
    pub input: OwnedFd,
    pub output: OwnedFd,
    pub variables: Variables,
    /// The process that it belongs to.
    pub pid: i32,
}

impl Tty {
    pub fn own() -> Result<Self> {
        let copy = |fd: BorrowedFd| fd.try_clone_to_owned().context("cannot use the terminal");
        Ok(Self {
            input: copy(rustix::stdio::stdin())?,
            output: copy(rustix::stdio::stdout())?,
            variables: Variables::own(),
            pid: std::process::id().cast_signed(),
        })
    }
}

/// The connection between a session and one client. A message is its length in four bytes, and JSON.
pub struct Line(pub UnixStream);

fn frame(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    Ok([&(json.len() as u32).to_be_bytes(), &json[..]].concat())
}

impl Line {
    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }

    pub fn send(&self, message: &impl Serialize) -> io::Result<()> {
        (&self.0).write_all(&frame(message)?)
    }

    /// An error once the other side has gone. None for a message of a later version.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<Option<T>> {
        let mut length = [0; 4];
        (&self.0).read_exact(&mut length)?;
        self.receive_body(length)
    }

    fn receive_body<T: DeserializeOwned>(&self, length: [u8; 4]) -> io::Result<Option<T>> {
        let length = u32::from_be_bytes(length);
        if length > MAX_MESSAGE_BYTES {
            return Err(io::Error::other("a message is too long"));
        }
        let mut json = vec![0; length as usize];
        (&self.0).read_exact(&mut json)?;
        Ok(serde_json::from_slice(&json).ok())
    }

    pub fn send_tty(&self, tty: Tty) -> io::Result<()> {
        let hello = frame(&FromClient::Hello {
            pid: tty.pid,
            variables: tty.variables,
        })?;
        let descriptors = [tty.input.as_fd(), tty.output.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut attached = SendAncillaryBuffer::new(&mut space);
        attached.push(SendAncillaryMessage::ScmRights(&descriptors));
        let bytes = [IoSlice::new(&hello)];
        let sent = rustix::net::sendmsg(&self.0, &bytes, &mut attached, SendFlags::empty())?;
        (&self.0).write_all(&hello[sent..])
    }

    pub fn receive_tty(&self) -> io::Result<Tty> {
        let mut length = [0; 4];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
        let mut attached = RecvAncillaryBuffer::new(&mut space);
        let received = rustix::io::retry_on_intr(|| {
            let bytes = &mut [IoSliceMut::new(&mut length)];
            rustix::net::recvmsg(&self.0, bytes, &mut attached, RecvFlags::empty())
        })?;
        let mut descriptors = Vec::new();
        for part in attached.drain() {
            if let RecvAncillaryMessage::ScmRights(passed) = part {
                descriptors.extend(passed);
            }
        }
        for descriptor in &descriptors {
            rustix::io::fcntl_setfd(descriptor, FdFlags::CLOEXEC)?;
        }
        (&self.0).read_exact(&mut length[received.bytes..])?;
        match (self.receive_body(length)?, descriptors.try_into()) {
            (
                Some(FromClient::Hello { pid, variables }),
                Ok::<[OwnedFd; 2], _>([input, output]),
            ) => Ok(Tty {
                input,
                output,
                variables,
                pid,
            }),
            _ => Err(io::Error::other("the client sent no terminal")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_of_a_later_version_is_skipped_and_an_endless_one_is_refused() {
        let (near, far) = UnixStream::pair().unwrap();
        let (near, far) = (Line(near), Line(far));
        near.send(&serde_json::json!({"Later": [1]})).unwrap();
        near.send(&serde_json::json!({"Ended": {"status": 3, "later": 1}}))
            .unwrap();
        (&near.0).write_all(&[0xff; 4]).unwrap();
        assert!(far.receive::<ToClient>().unwrap().is_none());
        let ended = far.receive().unwrap();
        assert!(matches!(
            ended,
            Some(ToClient::Ended(Farewell { status: 3, .. }))
        ));
        assert!(far.receive::<ToClient>().is_err());
    }
}
