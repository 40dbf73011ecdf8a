//! Runs the `git` program.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Seek;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use crate::error::{Context, Error, Result};

/// Runs git in `folder`, on the repository whose work tree is `repository`. `/` stands for none.
pub fn git(
    folder: &Path,
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    repository: &Path,
) -> Result<String> {
    run_git(folder, arguments, &repository.join(".git"))
}

/// The same, by the git folder itself. Returns what git printed.
pub fn run_git(
    folder: &Path,
    arguments: impl IntoIterator<Item = impl AsRef<OsStr>>,
    git_folder: &Path,
) -> Result<String> {
    let mut command = Command::new("git");
    command
        .arg("--git-dir")
        .arg(git_folder)
        .args(arguments)
        .current_dir(folder)
        .stdin(Stdio::null());
    let done = command.output().context("cannot run git")?;
    if done.status.success() {
        Ok(String::from_utf8_lossy(&done.stdout).into())
    } else {
        Err(Error::new(format!(
            "git failed: {}",
            String::from_utf8_lossy(&done.stderr)
                .lines()
                .collect::<Vec<_>>()
                .join("; ")
        )))
    }
}

/// What a git command has printed when it ends, or when it is killed after `limit`. It fetches nothing.
pub fn output_within(command: &mut Command, limit: Duration) -> std::io::Result<File> {
    let began = Instant::now();
    loop {
        let mut output = tempfile::tempfile()?;
        let mut child = command
            .env("GIT_NO_LAZY_FETCH", "1")
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .stderr(Stdio::null())
            .spawn()?;
        while matches!(child.try_wait(), Ok(None)) {
            if began.elapsed() > limit {
                child.kill()?;
            }
            std::thread::sleep(Duration::from_micros(250) + began.elapsed() / 16);
        }
        // The end of a session kills every child of this process, and with it half an answer.
        let has_exited = matches!(child.try_wait(), Ok(Some(status)) if status.code().is_some());
        if has_exited || began.elapsed() > limit {
            return output.rewind().map(|()| output);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
