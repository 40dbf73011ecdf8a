//! Removes what a sandbox leaves behind. The keeper does this, and chiton repeats it in case the keeper was killed.

use std::path::Path;

use rustix::process::{Pid, Signal, WaitOptions};

use super::launch::private_folder;
use crate::process;

pub fn remove_temp(temp: &Path) {
    let _ = std::fs::remove_dir_all(temp);
    let _ = std::fs::remove_dir_all(private_folder(temp));
}

/// Kills every descendant of this process. `root` is the sandboxed command.
pub fn kill_all(root: Pid) {
    // With no subreaper, an orphan can be found only by its group.
    if cfg!(not(target_os = "linux")) {
        let below = process::descendants(std::process::id().cast_signed())
            .into_iter()
            .filter_map(process::stat);
        let groups = below
            .filter(|stat| stat.group == stat.process.pid)
            .filter_map(|stat| Pid::from_raw(stat.group));
        for group in groups.chain([root]) {
            let _ = rustix::process::kill_process_group(group, Signal::KILL);
        }
    }
    kill_children();
}

/// Kills and reaps this subreaper's children, and the orphans that they leave, until there are none.
fn kill_children() {
    let own = std::process::id().cast_signed();
    loop {
        // An unreaped child's pid cannot have been reused.
        for child in process::children(own).into_iter().filter_map(Pid::from_raw) {
            let _ = rustix::process::kill_process(child, Signal::KILL);
        }
        loop {
            match rustix::process::wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                Ok(None) => break,
                // No child is left.
                Err(_) => return,
            }
        }
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
}
