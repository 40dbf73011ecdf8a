//! The agent's standard streams, which it may open again as `/dev/stdout` and the like.

use std::path::Path;

use rustix::fs::{OFlags, Stat};

use super::object::is_same_file;

/// The files behind the agent's standard streams, which it may open again as `/dev/stdout` and the like.
pub struct Inherited(Vec<(Stat, OFlags)>);

impl Inherited {
    pub fn new(terminal: Option<&Path>) -> Self {
        let stream = |fd| {
            Some((
                rustix::fs::fstat(fd).ok()?,
                rustix::fs::fcntl_getfl(fd).ok()? & OFlags::ACCMODE,
            ))
        };
        Self(match terminal {
            Some(device) => rustix::fs::stat(device)
                .into_iter()
                .map(|stat| (stat, OFlags::RDWR))
                .collect(),
            None => [
                rustix::stdio::stdin(),
                rustix::stdio::stdout(),
                rustix::stdio::stderr(),
            ]
            .into_iter()
            .filter_map(stream)
            .collect(),
        })
    }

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

pub fn writes(flags: OFlags) -> bool {
    flags.intersects(OFlags::ACCMODE)
}
