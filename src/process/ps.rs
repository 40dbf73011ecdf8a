//! Processes as `ps` shows them, for systems with no `/proc`.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::{Process, Stat};
use crate::sync::lock;

/// One listing serves a whole walk of the tree.
const FRESH_FOR: Duration = Duration::from_millis(20);

fn parse(line: &str) -> Option<Stat> {
    let mut fields = line.split_whitespace();
    let mut number = || fields.next()?.parse().ok();
    let pid = number()?;
    let parent = number()?;
    let group = number()?;
    let is_zombie = fields.next()?.starts_with('Z');
    let started = u64::from_ne_bytes(
        *blake3::hash(fields.collect::<String>().as_bytes())
            .as_bytes()
            .first_chunk()?,
    );
    Some(Stat {
        process: Process { pid, started },
        parent,
        group,
        session: 0,
        is_zombie,
    })
}

fn list() -> Arc<[Stat]> {
    let output = std::process::Command::new("/bin/ps")
        .args([
            "-A", "-o", "pid=", "-o", "ppid=", "-o", "pgid=", "-o", "stat=", "-o", "lstart=",
        ])
        .env_clear()
        .output();
    let stdout = output.map(|output| output.stdout).unwrap_or_default();
    String::from_utf8_lossy(&stdout)
        .lines()
        .filter_map(parse)
        .collect()
}

fn all() -> Arc<[Stat]> {
    static LATEST: Mutex<Option<(Instant, Arc<[Stat]>)>> = Mutex::new(None);
    let mut latest = lock(&LATEST);
    if let Some((time, listed)) = &*latest
        && time.elapsed() <= FRESH_FOR
    {
        return listed.clone();
    }
    let listed = list();
    *latest = Some((Instant::now(), listed.clone()));
    listed
}

pub fn stat(pid: i32) -> Option<Stat> {
    let stat = all().iter().find(|stat| stat.process.pid == pid).copied()?;
    // `ps` on macOS shows no session ids.
    let session = rustix::process::getsid(rustix::process::Pid::from_raw(pid))
        .map_or(0, |session| session.as_raw_pid());
    Some(Stat { session, ..stat })
}

pub fn children(pid: i32) -> Vec<i32> {
    all()
        .iter()
        .filter(|stat| stat.parent == pid)
        .map(|stat| stat.process.pid)
        .collect()
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    #[test]
    fn it_finds_a_child_and_its_parent() {
        let mut child = std::process::Command::new("setsid")
            .args(["sleep", "60"])
            .spawn()
            .unwrap();
        let own = std::process::id().cast_signed();
        let pid = child.id().cast_signed();
        let found = (
            super::children(own).contains(&pid),
            super::stat(pid).map(|stat| stat.parent),
        );
        child.kill().and_then(|()| child.wait()).unwrap();
        assert_eq!(found, (true, Some(own)));
    }
}
