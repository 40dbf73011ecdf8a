//! Files that a process is still writing. To replace one would send its later writes to a file with no name.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::OFlags;
use serde::{Deserialize, Serialize};

use super::capture::open_to_read;
use super::cursor::{Cursor, Glance};
use super::locked;
use crate::error::{Error, Result};
use crate::event::FilePath;
use crate::event::text::short_path;
use crate::os::{self, FileId, Probe, Writers};
use crate::process::{self, Process};

/// A process that is just closing a file, or exiting, still counts for the kernel and can no longer be seen.
const LOOK_AGAIN_AFTER: [Duration; 3] = [
    Duration::from_millis(5),
    Duration::from_millis(50),
    Duration::from_millis(300),
];

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct InUse {
    pub path: FilePath,
    /// None for a process that cannot be seen, such as another user's.
    pub holder: Option<Holder>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    pub process: Process,
    pub program: String,
    /// Whether it runs in the session's sandbox, and whether the session would end with it.
    pub is_agents: bool,
    pub is_the_agent: bool,
}

impl Holder {
    fn describe(&self) -> String {
        let role = if self.is_the_agent {
            ", the agent itself"
        } else if self.is_agents {
            ", started by the agent"
        } else {
            ""
        };
        format!("{} (pid {}{role})", self.program, self.process.pid)
    }
}

impl InUse {
    pub fn is_agents(&self) -> bool {
        self.holder.as_ref().is_some_and(|holder| holder.is_agents)
    }

    pub fn describe(&self, workspace: &Path) -> String {
        let who = match &self.holder {
            None => "a process that chiton cannot see, such as another user's,".into(),
            Some(holder) => holder.describe(),
        };
        format!(
            "{who} has {} open for writing",
            short_path(&self.path, workspace)
        )
    }
}

/// What the kernel says of the regular file at `path`. None if there is none, or it has no writer.
fn probe_writers(path: &Path, glance: &Glance, probe: Probe) -> Option<(FileId, Writers)> {
    match glance {
        Glance::Absent => return None,
        Glance::File(file) => {
            let writers = (probe.writers)(file.as_fd());
            if writers == Writers::None {
                return None;
            }
            return Some((FileId::of(&file.metadata().ok()?), writers));
        }
        Glance::Other => {}
    }
    let handle = File::from(locked::open_beneath(path, os::HANDLE | OFlags::NOFOLLOW).ok()?);
    let metadata = handle.metadata().ok().filter(std::fs::Metadata::is_file)?;
    let writers = open_to_read(&handle, metadata.mode())
        .map_or(Writers::Unknown, |file| (probe.writers)(file.as_fd()));
    (writers != Writers::None).then(|| (FileId::of(&metadata), writers))
}

/// `glance` is of `path`.
pub fn has_writer(path: &Path, glance: &Glance, probe: Probe) -> bool {
    matches!(probe_writers(path, glance, probe), Some((_, Writers::Some)))
}

/// Those of `paths` that may have a writer.
fn suspects<'a>(
    paths: impl IntoIterator<Item = &'a Path>,
    probe: Probe,
) -> HashMap<FileId, (&'a Path, Writers)> {
    let cursor = Cursor::default();
    let suspect = |path| {
        let (id, writers) = probe_writers(path, &cursor.glance(path), probe)?;
        Some((id, (path, writers)))
    };
    paths.into_iter().filter_map(suspect).collect()
}

/// One for each process that is writing each of `paths`.
pub fn find<'a>(paths: impl IntoIterator<Item = &'a Path>, probe: Probe) -> Vec<InUse> {
    let mut files = suspects(paths, probe);
    let mut found = Vec::new();
    let mut pauses = LOOK_AGAIN_AFTER.into_iter();
    while !files.is_empty() {
        let mut explained = HashSet::new();
        for writer in process::writers(&files.keys().copied().collect()) {
            let holder = Holder {
                process: writer.process,
                program: writer.program,
                is_agents: false,
                is_the_agent: false,
            };
            found.push(InUse {
                path: files[&writer.file].0.into(),
                holder: Some(holder),
            });
            explained.insert(writer.file);
        }
        let unexplained = files
            .iter()
            .filter(|(id, (_, writers))| *writers == Writers::Some && !explained.contains(id));
        let paths: Vec<_> = unexplained.map(|(_, (path, _))| *path).collect();
        if paths.is_empty() {
            break;
        }
        let Some(pause) = pauses.next() else {
            found.extend(paths.iter().map(|path| InUse {
                path: path.into(),
                holder: None,
            }));
            break;
        };
        std::thread::sleep(pause);
        files = suspects(paths, probe);
    }
    found.sort_by(|a, b| a.path.cmp(&b.path));
    found
}

pub fn check(writers: &[InUse], workspace: &Path) -> Result<()> {
    let Some(first) = writers.first() else {
        return Ok(());
    };
    let end = match &first.holder {
        Some(holder) => format!("end that process (`kill {}`)", holder.process.pid),
        None => "end that process".into(),
    };
    Err(Error::new(format!(
        "nothing was changed, because {}",
        first.describe(workspace)
    ))
    .hint(format!("{end} and try again, or name only other files")))
}
