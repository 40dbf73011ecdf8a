//! Processes as Linux's `/proc` shows them.

use super::process::{Process, Stat, numbered_entries, read_all};

pub fn stat(pid: i32) -> Option<Stat> {
    parse_stat(pid, &read_all(std::fs::File::open(format!("/proc/{pid}/stat")).ok()?.into()).ok()?)
        .map(|(stat, _)| stat)
}

/// With whether it is about the first thread of a process. Any other has no exit signal.
pub fn parse_stat(pid: i32, bytes: &[u8]) -> Option<(Stat, bool)> {
    // The name may hold any bytes, so the fields are counted from its closing bracket.
    let after_name = &bytes[bytes.iter().rposition(|byte| *byte == b')')? + 1..];
    let fields: Vec<&str> = std::str::from_utf8(after_name).ok()?.split_ascii_whitespace().take(36).collect();
    let stat = Stat {
        process: Process { pid, started: fields.get(19)?.parse().ok()? },
        parent: fields.get(1)?.parse().ok()?,
        group: fields.get(2)?.parse().ok()?,
        session: fields.get(3)?.parse().ok()?,
        is_zombie: fields.first()? == &"Z" && fields.get(17)? == &"1",
    };
    Some((stat, fields.get(35)? != &"-1"))
}

pub fn children(pid: i32) -> Vec<i32> {
    static KERNEL_LISTS_THEM: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    if !KERNEL_LISTS_THEM.get_or_init(|| std::fs::exists("/proc/thread-self/children").unwrap_or(false)) {
        return numbered_entries("/proc")
            .filter(|other| stat(*other).is_some_and(|stat| stat.parent == pid))
            .collect();
    }
    // The folder has a link for each thread, and two of its own.
    let folder = format!("/proc/{pid}/task");
    let is_alone = rustix::fs::stat(&folder).is_ok_and(|threads| threads.st_nlink == 3);
    let threads = if is_alone { vec![pid] } else { numbered_entries(&folder).collect() };
    let lists = threads
        .into_iter()
        .filter_map(|thread| std::fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).ok());
    lists
        .flat_map(|list| list.split_whitespace().filter_map(|child| child.parse().ok()).collect::<Vec<_>>())
        .collect()
}
