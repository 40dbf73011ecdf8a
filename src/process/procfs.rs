//! Processes as Linux's `/proc` shows them.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::OnceLock;

use super::{Process, Stat, Writer, guest, numbered_entries, read_all};
use crate::os::FileId;

// Places of the fields in `/proc/PID/stat`, counted from the one after the name. See proc_pid_stat(5).
const STATE: usize = 0;
const PARENT: usize = 1;
const GROUP: usize = 2;
const SESSION: usize = 3;
const THREADS: usize = 17;
const START_TIME: usize = 19;
const EXIT_SIGNAL: usize = 35;

pub fn stat(pid: i32) -> Option<Stat> {
    if guest::is_guests(pid) {
        return guest::stat(pid);
    }
    let file = File::open(format!("/proc/{pid}/stat")).ok()?;
    let (stat, _) = parse_stat(pid, &read_all(file.into()).ok()?)?;
    Some(stat)
}

/// Also says whether the task is the main thread of its process. Other threads have no exit signal.
pub fn parse_stat(pid: i32, bytes: &[u8]) -> Option<(Stat, bool)> {
    // The name may hold any bytes, so the fields are counted from its closing bracket.
    let after_name = &bytes[bytes.iter().rposition(|byte| *byte == b')')? + 1..];
    let fields: Vec<&str> = std::str::from_utf8(after_name)
        .ok()?
        .split_ascii_whitespace()
        .take(EXIT_SIGNAL + 1)
        .collect();
    let stat = Stat {
        process: Process {
            pid,
            started: fields.get(START_TIME)?.parse().ok()?,
        },
        parent: fields.get(PARENT)?.parse().ok()?,
        group: fields.get(GROUP)?.parse().ok()?,
        session: fields.get(SESSION)?.parse().ok()?,
        is_zombie: fields.get(STATE)? == &"Z" && fields.get(THREADS)? == &"1",
    };
    Some((stat, fields.get(EXIT_SIGNAL)? != &"-1"))
}

/// Whether no process or thread has been started since this one. That is far quicker to learn than its children.
fn is_newest(pid: i32) -> bool {
    static LAST_PID: OnceLock<Option<File>> = OnceLock::new();
    let open = || File::open("/proc/sys/kernel/ns_last_pid").ok();
    let mut text = [0; 16];
    let file = LAST_PID.get_or_init(open).as_ref();
    let length = file.and_then(|file| file.read_at(&mut text, 0).ok());
    length.is_some_and(|length| text[..length].trim_ascii() == pid.to_string().as_bytes())
}

pub fn children(pid: i32) -> Vec<i32> {
    if guest::is_guests(pid) {
        return guest::children(pid);
    }
    if is_newest(pid) {
        return Vec::new();
    }
    static KERNEL_LISTS_THEM: OnceLock<bool> = OnceLock::new();
    if !KERNEL_LISTS_THEM
        .get_or_init(|| std::fs::exists("/proc/thread-self/children").unwrap_or(false))
    {
        return numbered_entries("/proc")
            .filter(|other| stat(*other).is_some_and(|stat| stat.parent == pid))
            .collect();
    }
    // The folder has a link for each thread, and two of its own.
    let folder = format!("/proc/{pid}/task");
    let is_alone = rustix::fs::stat(&folder).is_ok_and(|threads| threads.st_nlink == 3);
    let threads = if is_alone {
        vec![pid]
    } else {
        numbered_entries(&folder).collect()
    };
    let mut children = Vec::new();
    for thread in threads {
        if let Ok(list) = std::fs::read_to_string(format!("{folder}/{thread}/children")) {
            children.extend(
                list.split_whitespace()
                    .filter_map(|child| child.parse::<i32>().ok()),
            );
        }
    }
    children
}

/// Who has any of `files` open or mapped for writing. Another user's processes cannot be seen.
pub fn writers(files: &HashSet<FileId>) -> Vec<Writer> {
    let inodes: HashSet<u64> = files.iter().map(|file| file.inode).collect();
    let mut found = Vec::new();
    for pid in numbered_entries("/proc") {
        let mut held: HashSet<FileId> = open_for_writing(pid).collect();
        held.extend(mapped_for_writing(pid, &inodes));
        for file in held.intersection(files) {
            if pid.cast_unsigned() == std::process::id()
                && let for_guest @ [_, ..] = &guest::writers_of(*file)[..]
            {
                found.extend_from_slice(for_guest);
                continue;
            }
            let Some(Stat { process, .. }) = stat(pid) else {
                continue;
            };
            let name = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
            found.push(Writer {
                process,
                program: String::from_utf8_lossy(&name).trim_end().into(),
                file: *file,
            });
        }
    }
    found
}

fn open_for_writing(pid: i32) -> impl Iterator<Item = FileId> {
    let links = std::fs::read_dir(format!("/proc/{pid}/fd"))
        .into_iter()
        .flatten()
        .flatten();
    // A descriptor's link has the permission bits of its access mode.
    let writable = links.filter(|link| link.metadata().is_ok_and(|link| link.mode() & 0o200 != 0));
    writable
        .filter_map(|link| link.path().metadata().ok())
        .map(|file| FileId::of(&file))
}

fn mapped_for_writing(pid: i32, inodes: &HashSet<u64>) -> Vec<FileId> {
    let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
    let file_of = |line: &str| {
        let [_, rights, _, device, inode, path] = line.splitn(6, ' ').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let inode = inode.parse().ok().filter(|inode| inodes.contains(inode))?;
        if !rights.contains('w') || !rights.ends_with('s') {
            return None;
        }
        // On btrfs, the device that is listed here is not the one that `stat` gives.
        match std::fs::metadata(path.trim_start()) {
            Ok(file) if file.ino() == inode => Some(FileId::of(&file)),
            _ => {
                let (major, minor) = device.split_once(':')?;
                let [major, minor] =
                    [major, minor].map(|number| u32::from_str_radix(number, 16).ok());
                Some(FileId {
                    device: rustix::fs::makedev(major?, minor?),
                    inode,
                })
            }
        }
    };
    String::from_utf8_lossy(&maps)
        .lines()
        .filter_map(file_of)
        .collect()
}
