//! A file's metadata, to and from the structures of the protocol.

use std::sync::{LazyLock, Mutex};

use fuse_backend_rs::abi::fuse_abi::{SetattrValid, stat64, statvfs64};
use rustix::fs::{Stat, StatVfs, Timespec, Timestamps, UTIME_NOW, UTIME_OMIT};

use super::streams;
use crate::sandbox::linux::metadata::Change;
use crate::sync::lock;

pub fn blank() -> stat64 {
    // SAFETY: it holds only numbers.
    unsafe { std::mem::zeroed() }
}

/// The guest sees one device, so each of the host's gets a range of its own. The workspace's files keep their
/// numbers, which git has in its index.
pub fn inode_number(device: u64, inode: u64) -> u64 {
    static DEVICES: LazyLock<Mutex<Vec<u64>>> =
        LazyLock::new(|| Vec::from_iter(rustix::fs::stat(".").map(|own| own.st_dev)).into());
    let mut devices = lock(&DEVICES);
    let index = devices
        .iter()
        .position(|known| *known == device)
        .unwrap_or_else(|| {
            devices.push(device);
            devices.len() - 1
        });
    inode ^ (index as u64) << 52
}

pub fn of(stat: &Stat) -> stat64 {
    let mut own = blank();
    own.st_ino = inode_number(stat.st_dev, stat.st_ino);
    own.st_mode = stat.st_mode;
    own.st_nlink = stat.st_nlink as _;
    (own.st_uid, own.st_gid, own.st_rdev) = (stat.st_uid, stat.st_gid, stat.st_rdev);
    (own.st_size, own.st_blksize, own.st_blocks) =
        (stat.st_size, stat.st_blksize as _, stat.st_blocks);
    (own.st_atime, own.st_atime_nsec) = (stat.st_atime, stat.st_atime_nsec as i64);
    (own.st_mtime, own.st_mtime_nsec) = (stat.st_mtime, stat.st_mtime_nsec as i64);
    (own.st_ctime, own.st_ctime_nsec) = (stat.st_ctime, stat.st_ctime_nsec as i64);
    own
}

/// Or of their folder. With no permission bits, only the helper can use them.
pub fn of_stream(node: u64) -> stat64 {
    let mut own = blank();
    own.st_ino = node;
    own.st_nlink = 1;
    own.st_mode = if node == streams::FOLDER {
        libc::S_IFDIR
    } else {
        libc::S_IFREG
    };
    // No user has this id, so none can change the mode.
    own.st_uid = u32::MAX - 1;
    own
}

pub fn of_disk(disk: &StatVfs) -> statvfs64 {
    // SAFETY: it holds only numbers.
    let mut own: statvfs64 = unsafe { std::mem::zeroed() };
    (own.f_bsize, own.f_frsize, own.f_namemax) = (disk.f_bsize, disk.f_frsize, disk.f_namemax);
    (own.f_blocks, own.f_bfree, own.f_bavail) = (disk.f_blocks, disk.f_bfree, disk.f_bavail);
    (own.f_files, own.f_ffree) = (disk.f_files, disk.f_ffree);
    own
}

/// In the order in which to make them.
pub fn changes_of(new: &stat64, which: SetattrValid) -> Vec<Change> {
    let id = |flag, id| if which.contains(flag) { id } else { u32::MAX };
    let time = |is_set, is_now, tv_sec, nanoseconds| {
        let tv_nsec = match (which.contains(is_set), which.contains(is_now)) {
            (_, true) => UTIME_NOW,
            (true, false) => nanoseconds,
            (false, false) => UTIME_OMIT,
        };
        Timespec { tv_sec, tv_nsec }
    };
    let mut changes = Vec::new();
    if which.intersects(SetattrValid::UID | SetattrValid::GID) {
        changes.push(Change::Owner(
            id(SetattrValid::UID, new.st_uid),
            id(SetattrValid::GID, new.st_gid),
        ));
    }
    if which.contains(SetattrValid::MODE) {
        changes.push(Change::Mode(new.st_mode & 0o7777));
    }
    if which.contains(SetattrValid::SIZE) {
        changes.push(Change::Length(new.st_size));
    } else if which.intersects(SetattrValid::ATIME | SetattrValid::MTIME) {
        changes.push(Change::Times(Timestamps {
            last_access: time(
                SetattrValid::ATIME,
                SetattrValid::ATIME_NOW,
                new.st_atime,
                new.st_atime_nsec,
            ),
            last_modification: time(
                SetattrValid::MTIME,
                SetattrValid::MTIME_NOW,
                new.st_mtime,
                new.st_mtime_nsec,
            ),
        }));
    }
    changes
}
