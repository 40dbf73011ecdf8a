//! Content in a file of its own, `blobs/XX/REST`, named by its hash.
//!
//! A file that was moved or cloned here ends in `.raw`. The others are compressed, and come from formats 1 and 2.
//! Their times tell `gc` which ones a process may be about to refer to.

use std::fs::{DirBuilder, File, Metadata};
use std::io::{self, BufRead, Read, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use super::record::Key;
use crate::event::ContentId;
use crate::timeline::in_progress::GcGuard;

const RAW: &str = "raw";

pub struct Loose {
    pub folder: PathBuf,
    /// Taken before the first file is added or marked as in use.
    pub gc_guard: GcGuard,
}

pub struct LooseFile {
    /// None for what a crash left behind.
    pub key: Option<Key>,
    pub path: PathBuf,
    pub metadata: Metadata,
}

impl Loose {
    /// The raw form, then the compressed one.
    fn paths(&self, key: &Key) -> [PathBuf; 2] {
        let name = hex::encode(key);
        let path = self.folder.join(&name[..2]).join(&name[2..]);
        [path.with_extension(RAW), path]
    }

    /// Makes ready for a file to be moved in, and says where to.
    pub fn place_for(&self, key: &Key) -> io::Result<PathBuf> {
        self.gc_guard.hold()?;
        let [path, _] = self.paths(key);
        let folder = path.parent().unwrap_or(&self.folder);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder)?;
        Ok(path)
    }

    fn find(&self, key: &Key) -> io::Result<Option<(File, PathBuf)>> {
        for path in self.paths(key) {
            match File::open(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                file => return Ok(Some((file?, path))),
            }
        }
        Ok(None)
    }

    pub fn open(&self, key: &Key) -> io::Result<Option<Box<dyn Read>>> {
        let found = self.find(key)?;
        found.map(|(file, path)| content(file, &path)).transpose()
    }

    /// Whether there is a sound copy, which is now marked as in use. A file that has not changed since `checked`
    /// is taken on trust.
    pub fn rely_on(&self, key: &Key, checked: Option<SystemTime>) -> bool {
        for path in self.paths(key) {
            let Ok(metadata) = path.metadata() else {
                continue;
            };
            if self.gc_guard.hold().is_err() || !touch(&path) {
                continue;
            }
            if checked.is_some_and(|checked| super::changed(&metadata) < checked) {
                return true;
            }
            let Ok(content) = File::open(&path).and_then(|file| content(file, &path)) else {
                continue;
            };
            let found = copy_hashed(content, io::sink());
            if found.is_ok_and(|found| super::key_of(&found.blob).ok() == Some(*key)) {
                return true;
            }
            // It would be read in place of a sound copy.
            let _ = std::fs::remove_file(&path);
        }
        false
    }

    pub fn sync(&self, key: &Key) -> io::Result<()> {
        let Some((file, path)) = self.find(key)? else {
            // `gc` has just packed it, and synced that pack.
            return Ok(());
        };
        file.sync_all()?;
        let folder = path.parent().unwrap_or(&self.folder);
        File::open(folder)?.sync_all()
    }

    pub fn has(&self, key: &Key) -> bool {
        self.paths(key).iter().any(|path| path.exists())
    }

    pub fn remove_empty_folders(&self) {
        for first_byte in 0..=u8::MAX {
            // That fails for the others.
            let _ = std::fs::remove_dir(self.folder.join(hex::encode([first_byte])));
        }
    }

    pub fn list(&self) -> impl Iterator<Item = LooseFile> {
        let entries = |folder: &Path| {
            let entries = folder.read_dir().into_iter().flatten().flatten();
            entries.map(|entry| entry.path())
        };
        let paths = entries(&self.folder)
            .filter(|path| !path.ends_with("packs"))
            .flat_map(move |path| {
                if path.is_dir() {
                    entries(&path).collect()
                } else {
                    vec![path]
                }
            });
        paths.filter_map(|path| {
            let name = path.strip_prefix(&self.folder).ok()?.with_extension("");
            let hash = blake3::Hash::from_hex(name.to_str()?.replace('/', ""));
            Some(LooseFile {
                key: hash.ok().map(Key::from),
                metadata: path.metadata().ok()?,
                path,
            })
        })
    }
}

impl LooseFile {
    pub fn is_raw(&self) -> bool {
        is_raw(&self.path)
    }

    pub fn open(&self) -> io::Result<Box<dyn Read>> {
        content(File::open(&self.path)?, &self.path)
    }

    pub fn is_idle_since(&self, time: SystemTime) -> bool {
        super::changed(&self.metadata) < time
    }

    /// Deletes it, unless it has been used since it was listed.
    pub fn remove_if_untouched(&self) {
        // Once it is set aside nobody can start to use it, so a second look is final.
        let aside = self.path.with_extension("gone");
        if std::fs::rename(&self.path, &aside).is_err() {
            return;
        }
        let modified = aside.metadata().and_then(|now| now.modified());
        let _ = if modified.ok() == self.metadata.modified().ok() {
            std::fs::remove_file(aside)
        } else {
            std::fs::rename(aside, &self.path)
        };
    }
}

fn is_raw(path: &Path) -> bool {
    path.extension().is_some_and(|form| form == RAW)
}

fn content(file: File, path: &Path) -> io::Result<Box<dyn Read>> {
    if is_raw(path) {
        Ok(Box::new(file))
    } else {
        Ok(Box::new(zstd::Decoder::new(file)?))
    }
}

/// Keeps a running `gc` off a file. False if it is not there.
fn touch(path: &Path) -> bool {
    let now = Timespec {
        tv_sec: 0,
        tv_nsec: rustix::fs::UTIME_NOW,
    };
    let times = Timestamps {
        last_access: now,
        last_modification: now,
    };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::empty()).is_ok()
}

pub fn copy_hashed(source: impl Read, mut target: impl Write) -> io::Result<ContentId> {
    let mut source = io::BufReader::with_capacity(64 << 10, source);
    let mut hasher = blake3::Hasher::new();
    loop {
        let part = source.fill_buf()?;
        let length = part.len();
        if length == 0 {
            return Ok(ContentId {
                blob: hasher.finalize().into(),
                size: hasher.count(),
            });
        }
        hasher.update(part);
        target.write_all(part)?;
        source.consume(length);
    }
}
