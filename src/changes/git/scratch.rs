//! Runs git on a repository's objects and refs through a temporary git folder, so that it acts on no config
//! that an agent may have written.

use std::io::{self, Seek, Write};
use std::path::Path;
use std::process::Command;

use super::ObjectFormat;

/// Runs git on the objects of the git folder `common`, and on its refs if those are in reftable.
pub fn read(
    common: &Path,
    format: ObjectFormat,
    arguments: &[&str],
    input: &str,
) -> io::Result<String> {
    let scratch = tempfile::tempdir()?;
    let mut config = "[core]\nrepositoryformatversion = 1\nbare = true\n[extensions]\n".to_owned();
    if format == ObjectFormat::Sha256 {
        config += "objectformat = sha256\n";
    }
    if common.join("reftable").is_dir() {
        config += "refstorage = reftable\n";
        std::os::unix::fs::symlink(common.join("reftable"), scratch.path().join("reftable"))?;
    }
    std::os::unix::fs::symlink(common.join("objects"), scratch.path().join("objects"))?;
    std::fs::write(scratch.path().join("config"), config)?;
    std::fs::write(scratch.path().join("HEAD"), "ref: refs/heads/main\n")?;
    std::fs::create_dir(scratch.path().join("refs"))?;
    let mut stdin = tempfile::tempfile()?;
    stdin.write_all(input.as_bytes())?;
    stdin.rewind()?;

    let mut git = Command::new("git");
    let done = git
        .arg("--git-dir")
        .arg(scratch.path())
        .args(arguments)
        .current_dir("/")
        .stdin(stdin)
        .output()?;
    if !done.status.success() {
        return Err(io::Error::other(
            String::from_utf8_lossy(&done.stderr).trim().to_owned(),
        ));
    }
    Ok(String::from_utf8_lossy(&done.stdout).into())
}
