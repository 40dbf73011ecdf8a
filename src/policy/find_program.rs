//! Finds the program that the user named, as a shell would.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

pub fn find_program(name: &OsStr) -> Result<PathBuf> {
    let candidates: Vec<PathBuf> = if name.as_encoded_bytes().contains(&b'/') {
        vec![name.into()]
    } else {
        let path = std::env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
        std::env::split_paths(&path)
            .map(|folder| folder.join(name))
            .filter(|file| file.is_file())
            .collect()
    };
    let can_run = |file: &&PathBuf| {
        file.is_file() && rustix::fs::access(*file, rustix::fs::Access::EXEC_OK).is_ok()
    };
    let shown = Path::new(name).display();
    match candidates
        .iter()
        .find(can_run)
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
