//! The agent's standard streams, which it may open again as `/dev/stdout` and the like.

use std::path::Path;

use rustix::fs::{OFlags, Stat};
use rustix::stdio::{stderr, stdin, stdout};

use super::object::is_same_file;

/// The files behind the streams, each with the access mode that it was opened in.
pub struct InheritedStreams(Vec<(Stat, OFlags)>);

impl InheritedStreams {
    pub fn new(terminal: Option<&Path>) -> Self {
        let mut streams = Vec::new();
        if let Some(device) = terminal {
            if let Ok(stat) = rustix::fs::stat(device) {
                streams.push((stat, OFlags::RDWR));
            }
        } else {
            for fd in [stdin(), stdout(), stderr()] {
                if let (Ok(stat), Ok(flags)) = (rustix::fs::fstat(fd), rustix::fs::fcntl_getfl(fd))
                {
                    streams.push((stat, flags & OFlags::ACCMODE));
                }
            }
        }
        Self(streams)
    }

    /// Whether opening `file` like this gives no access that the agent lacks already.
    pub fn allows(&self, file: &Stat, wanted: OFlags) -> bool {
        let wanted = if wanted.contains(OFlags::TRUNC) && !writes(wanted) {
            OFlags::RDWR
        } else {
            wanted & OFlags::ACCMODE
        };
        self.0
            .iter()
            .any(|(stat, held)| is_same_file(stat, file) && [OFlags::RDWR, wanted].contains(held))
    }
}

/// Whether the access mode includes writing.
pub fn writes(flags: OFlags) -> bool {
    flags.intersects(OFlags::ACCMODE)
}
