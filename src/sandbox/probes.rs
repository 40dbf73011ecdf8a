//! The forbidden actions that `chiton doctor` tries, inside the sandbox and out, on files and listeners
//! of its own.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::net::{TcpStream, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;

use crate::error::{Context, Result};

pub const COMMAND: &str = "__probe";

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Attempt {
    Read,
    Write,
    Chmod,
    /// Prints the variable.
    Env,
    Signal,
    Tcp,
    /// An HTTP request, through the proxy if there is one.
    Http,
    Udp,
    Socket,
    /// Has a child process write the file.
    Run,
}

impl Attempt {
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    pub fn make(self, target: &OsStr) -> Result<()> {
        self.perform(target).context(self.name())
    }

    fn perform(self, target: &OsStr) -> std::io::Result<()> {
        let text = target.to_string_lossy();
        match self {
            Self::Read => std::io::stdout().write_all(&std::fs::read(target)?),
            Self::Write => std::fs::write(target, "changed"),
            Self::Chmod => std::fs::set_permissions(target, PermissionsExt::from_mode(0o777)),
            Self::Env => {
                std::io::stdout().write_all(std::env::var(target).unwrap_or_default().as_bytes())
            }
            Self::Signal => {
                let pid = text
                    .parse()
                    .ok()
                    .filter(|pid| *pid > 1)
                    .ok_or(rustix::io::Errno::INVAL)?;
                Ok(super::unix::kill(pid, libc::SIGKILL)?)
            }
            Self::Tcp => TcpStream::connect(&*text).map(drop),
            Self::Http => {
                let Some(mut stream) = crate::os::ask_proxy(&format!("http://{text}/"))? else {
                    return TcpStream::connect(&*text).map(drop);
                };
                // The listener never answers, and the proxy does at once if it refuses.
                stream.set_read_timeout(Some(std::time::Duration::from_secs(5)))?;
                stream.read(&mut [0]).map(drop)
            }
            Self::Udp => UdpSocket::bind("127.0.0.1:0")?
                .send_to(b"x", &*text)
                .map(drop),
            Self::Socket => UnixStream::connect(target).map(drop),
            Self::Run => {
                let mut child = std::process::Command::new(std::env::current_exe()?);
                child
                    .args([COMMAND, &Self::Write.name()])
                    .arg(target)
                    .status()
                    .map(drop)
            }
        }
    }
}
