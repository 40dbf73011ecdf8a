//! Finds the program that the user named, as a shell would.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use super::paths::canonical;
use crate::error::{Error, Result};

fn candidates(name: &OsStr) -> Vec<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return vec![name.into()];
    }
    let path = std::env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
    std::env::split_paths(&path)
        .map(|folder| folder.join(name))
        .filter(|file| file.is_file())
        .collect()
}

fn can_run(file: &Path) -> bool {
    file.is_file() && rustix::fs::access(file, rustix::fs::Access::EXEC_OK).is_ok()
}

pub fn find_program(name: &OsStr) -> Result<PathBuf> {
    let candidates = candidates(name);
    let shown = Path::new(name).display();
    match candidates
        .iter()
        .find(|file| can_run(file))
        .and_then(|file| std::path::absolute(file).ok())
    {
        Some(file) => Ok(file),
        None if candidates.iter().any(|file| file.exists()) => {
            Err(Error::new(format!("{shown}: not an executable file"))
                .hint("make it one with chmod +x")
                .status(126))
        }
        None => Err(Error::new(format!("{shown}: command not found"))
            .hint("install it, or see `chiton --help`; `chiton demo` needs no agent")
            .status(127)),
    }
}

/// The first program of this name that is not where the agent can write, and does not lead there.
pub fn find_on_host(name: &OsStr, is_writable: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let is_safe = |file: &PathBuf| {
        let link = file.parent().map(canonical).unwrap_or_default();
        file.is_absolute() && !is_writable(&link) && !is_writable(&canonical(file))
    };
    candidates(name)
        .into_iter()
        .filter(is_safe)
        .find(|file| can_run(file))
}
