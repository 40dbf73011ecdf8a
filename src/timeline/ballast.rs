//! A file that only takes up room, so that `gc`, `delete` and `undo` have some when the disk is full.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use rustix::fs::FallocateFlags;

use super::disk::Disk;
use crate::error::{Error, Result};

const NAME: &str = "ballast";
const MAX_BYTES: u64 = 2 << 20;
/// With less than this, a session cannot even record its start.
const NEEDED_TO_START: u64 = 128 << 10;

fn size_in(store: &Path) -> u64 {
    store.join(NAME).metadata().map_or(0, |file| file.len())
}

/// As near as the disk allows. The store works without it.
fn resize(store: &Path, size: u64) {
    let attempt = || {
        let mut options = File::options();
        options.create(true).append(true).mode(0o600);
        let mut file = options.open(store.join(NAME))?;
        let Some(lacking) = size.checked_sub(file.metadata()?.len()) else {
            return file.set_len(size);
        };
        if rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size).is_err() {
            io::copy(&mut io::repeat(1).take(lacking), &mut file)?;
        }
        Ok(())
    };
    if size != size_in(store) {
        let _ = attempt();
    }
}

pub fn full_size(max_size: u64) -> u64 {
    MAX_BYTES.min(max_size / 8)
}

/// It grows to no more than an eighth of the free space.
pub fn top_up(store: &Path, max_size: u64) {
    let present = size_in(store);
    let free = Disk::of(store).map_or(0, |disk| disk.free);
    let affordable = present.max(free.saturating_add(present) / 8);
    resize(store, affordable.min(full_size(max_size)));
}

/// A session does not get the ballast: it would use up the room that `gc` needs.
pub fn check_room_to_start(store: &Path) -> Result<()> {
    if Disk::of(store).is_some_and(|disk| disk.free < NEEDED_TO_START) {
        let cause = format!("the disk that holds {} is full", store.display());
        return Err(
            Error::new(cause).hint("run `chiton gc` or `chiton delete`, or free some space")
        );
    }
    Ok(())
}

/// The ballast's room, in use by this process. What is left of it is taken up again at the end, for the next command.
pub struct Loan {
    store: PathBuf,
    size: u64,
}

impl Loan {
    pub fn if_disk_is_full(store: &Path) -> Option<Self> {
        let size = size_in(store);
        if Disk::of(store)?.free >= size {
            return None;
        }
        resize(store, 0);
        Some(Self {
            store: store.into(),
            size,
        })
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        resize(&self.store, self.size.max(size_in(&self.store)));
    }
}
