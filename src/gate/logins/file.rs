//! Reads and replaces the real file of a log-in, which other sessions and runs outside chiton use too.

use std::fs::{File, TryLockError};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, OFlags};
use serde_json::Value;

use crate::os;
use crate::policy::document::read_opened;
use crate::policy::logins::{LoginFile, MAX_FILE_BYTES, parse};

/// Longer than a refresh can take.
const LOCK_TIME: Duration = Duration::from_secs(45);

/// A symlink that the agent made leads nowhere new.
fn place_of(file: &LoginFile) -> &Path {
    if file.name.is_symlink() {
        &file.target
    } else {
        &file.name
    }
}

/// Empty if it is missing, unreadable or too large: the agent is then logged out.
pub fn bytes_of(file: &LoginFile) -> Vec<u8> {
    let read = || {
        let opened = os::open_beneath(place_of(file), OFlags::RDONLY | OFlags::NONBLOCK)?;
        read_opened(opened.into(), MAX_FILE_BYTES)
    };
    read().unwrap_or_default()
}

/// Null if the agent is logged out.
pub fn content_of(file: &LoginFile) -> Value {
    parse(&bytes_of(file))
}

/// While this lives, no other session changes the file.
pub struct Locked<'a> {
    file: &'a LoginFile,
    _lock: File,
}

impl<'a> Locked<'a> {
    pub fn take(file: &'a LoginFile) -> io::Result<Self> {
        let lock = File::options().append(true).create(true).open(&file.lock)?;
        let began = Instant::now();
        loop {
            match lock.try_lock() {
                Ok(()) => return Ok(Self { file, _lock: lock }),
                Err(TryLockError::WouldBlock) if began.elapsed() < LOCK_TIME => {
                    std::thread::sleep(Duration::from_millis(10));
                }
                Err(error) => {
                    return Err(io::Error::other(format!(
                        "another session holds it: {error}"
                    )));
                }
            }
        }
    }

    /// The file has the old content or the new, whenever this process dies.
    pub fn replace(&self, content: &[u8]) -> io::Result<()> {
        if content.len() as u64 > MAX_FILE_BYTES {
            return Err(io::Error::other("it would be larger than 1 MiB"));
        }
        let path = place_of(self.file);
        let folder = os::open_folder_of(path)?;
        let spare = LoginFile::spare_for(path);
        let [name, spare] = [path, &spare].map(|path| path.file_name().unwrap_or_default());
        let write = |name, flags: OFlags| -> io::Result<()> {
            let flags = flags | OFlags::WRONLY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
            let mut file = File::from(rustix::fs::openat(&folder, name, flags, os::mode(0o600))?);
            file.write_all(content)?;
            file.sync_all()
        };
        let remove_spare = || rustix::fs::unlinkat(&folder, spare, AtFlags::empty());
        // A crash may have left one.
        let _ = remove_spare();
        write(spare, OFlags::CREATE | OFlags::EXCL)?;
        match rustix::fs::renameat(&folder, spare, &folder, name) {
            // A container may have this one file mounted.
            Err(rustix::io::Errno::BUSY) => {
                write(name, OFlags::TRUNC)?;
                Ok(remove_spare()?)
            }
            renamed => Ok(renamed?),
        }
    }
}
