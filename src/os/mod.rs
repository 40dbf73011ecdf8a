//! Plumbing that several layers need, with one face for Linux and macOS.

#[cfg(target_os = "linux")]
mod linux;
#[cfg(target_os = "macos")]
mod macos;
mod read_at;
mod watch;

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use rustix::fs::{Dir, Mode, OFlags, RawMode};
use serde::{Deserialize, Serialize};

#[cfg(target_os = "linux")]
use linux as native;
#[cfg(target_os = "macos")]
use macos as native;
#[cfg(target_os = "linux")]
pub use native::own_descriptors;
pub use native::{
    HANDLE, clone_file, file_clock, link_to, make_node, network_file_system, open_beneath,
    punch_hole, read_link, reopen, sync_file_system,
};
pub use read_at::ReadAt;
pub use watch::{FileEvent, WatchEvent, Watched, Watches};

pub fn mode(bits: u32) -> Mode {
    Mode::from_raw_mode(bits as RawMode)
}

/// Opens a file with `open`, so that chiton's own reading of it does not show in its time of last access.
pub fn read_unnoticed(open: impl Fn(OFlags) -> rustix::io::Result<OwnedFd>) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    match open(flags | native::NO_ACCESS_TIME) {
        Err(rustix::io::Errno::PERM) => Ok(open(flags)?.into()),
        opened => Ok(opened?.into()),
    }
}

/// The folder that `path` is in, reached by no symlink.
pub fn open_folder_of(path: &Path) -> rustix::io::Result<OwnedFd> {
    open_beneath(path.parent().unwrap_or(path), HANDLE | OFlags::DIRECTORY)
}

/// `symlink_metadata`, also for a canonical path that is longer than the kernel takes.
pub fn metadata(path: &Path) -> io::Result<Metadata> {
    if path.as_os_str().len() < libc::PATH_MAX as usize {
        return path.symlink_metadata();
    }
    File::from(open_beneath(path, HANDLE | OFlags::NOFOLLOW)?).metadata()
}

/// The paths in a folder, whose own path is canonical and may be of any length.
pub fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut children = Vec::new();
    for entry in Dir::new(open_beneath(folder, OFlags::DIRECTORY)?)? {
        let entry = entry?;
        let name = entry.file_name().to_bytes();
        if !matches!(name, b"." | b"..") {
            children.push(folder.join(OsStr::from_bytes(name)));
        }
    }
    Ok(children)
}

/// An inode. Once it is deleted and closed, another file may get the same id.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

impl FileId {
    pub fn of(file: &Metadata) -> Self {
        Self {
            device: file.dev(),
            inode: file.ino(),
        }
    }

    pub fn of_stat(file: &rustix::fs::Stat) -> Self {
        Self {
            device: file.st_dev as _,
            inode: file.st_ino,
        }
    }
}

/// A file's device, inode and time of birth. Unlike a `FileId`, it is never reused for another file.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct FileIdentity(Box<str>);

impl FileIdentity {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub fn identity_of(metadata: &Metadata) -> FileIdentity {
    let born = metadata
        .created()
        .ok()
        .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
        .unwrap_or_default();
    let text = format!("{}:{}:{}", metadata.dev(), metadata.ino(), born.as_nanos());
    FileIdentity(text.into())
}

pub fn identity(path: &Path) -> Option<FileIdentity> {
    path.symlink_metadata().ok().as_ref().map(identity_of)
}

/// Whether any process has a file open or mapped for writing, by the kernel's own count.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Writers {
    None,
    Some,
    /// The kernel tells only a file's owner, and not on every file system.
    Unknown,
}

/// Asks the kernel about a file that is open read-only. That takes `unsafe`, so `sandbox` supplies it.
#[derive(Clone, Copy)]
pub struct Probe {
    pub writers: fn(BorrowedFd) -> Writers,
    /// Whether it is certain that nothing else has the file open at all.
    pub is_alone: fn(BorrowedFd) -> bool,
}

impl Probe {
    /// Never knows, so callers fall back on a search of the processes.
    pub const SILENT: Self = Self {
        writers: |_| Writers::Unknown,
        is_alone: |_| false,
    };
}

/// Starts this very program again, even if an update has replaced its file.
pub fn own_command() -> io::Result<std::process::Command> {
    let program = if cfg!(target_os = "linux") {
        "/proc/self/exe".into()
    } else {
        std::env::current_exe()?
    };
    Ok(std::process::Command::new(program))
}

/// Sends a GET through the proxy in `HTTP_PROXY`, if that is set, as a program in the sandbox would.
pub fn ask_proxy(url: &str) -> io::Result<Option<std::net::TcpStream>> {
    let Ok(proxy) = std::env::var("HTTP_PROXY") else {
        return Ok(None);
    };
    let proxy = proxy.trim_start_matches("http://");
    let (log_in, address) = proxy.split_once('@').unwrap_or(("", proxy));
    let log_in = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, log_in);
    let request = format!(
        "GET {url} HTTP/1.1\r\nProxy-Authorization: Basic {log_in}\r\nConnection: close\r\n\r\n"
    );
    let mut stream = std::net::TcpStream::connect(address)?;
    io::Write::write_all(&mut stream, request.as_bytes())?;
    Ok(Some(stream))
}
