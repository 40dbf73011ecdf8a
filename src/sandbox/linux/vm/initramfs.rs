//! The machine's first file system: chiton itself as `/init`, its libraries, and the modules that reach the share.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use cpio::newc::{self, Builder};

use super::wire::MODULES_FOLDER;
use crate::event::Stamp;
use crate::sandbox::linux::sys;

/// One that has not been made for this long is from another version, or soon made again.
const KEPT_FOR: Duration = Duration::from_secs(3600);

/// It is kept in the store, out of the agent's reach, and made anew when any of its files changes.
pub fn cached(modules: &[PathBuf], store: &Path) -> io::Result<PathBuf> {
    let mut files = vec![(PathBuf::from("/init"), PathBuf::from("/proc/self/exe"))];
    files.extend(
        sys::loaded_libraries()
            .into_iter()
            .map(|library| (library.clone(), library)),
    );
    for (number, module) in modules.iter().enumerate() {
        let name = format!(
            "{number}-{}",
            module.file_name().unwrap_or_default().display()
        );
        files.push((Path::new(MODULES_FOLDER).join(name), module.clone()));
    }
    let mut hasher = blake3::Hasher::new();
    for (name, source) in &files {
        write!(hasher, "{name:?}{:?}", Stamp::of(&source.metadata()?))?;
    }
    let folder = store.join("vm");
    let path = folder.join(format!("initramfs-{:.16}", hasher.finalize().to_hex()));
    if !path.exists() {
        std::fs::create_dir_all(&folder)?;
        remove_old(&folder)?;
        let draft = tempfile::NamedTempFile::new_in(&folder)?;
        write(&files, BufWriter::new(draft.as_file()))?;
        draft.as_file().sync_all()?;
        draft.persist(&path)?;
    }
    Ok(path)
}

fn remove_old(folder: &Path) -> io::Result<()> {
    for entry in folder.read_dir()?.flatten() {
        let age = entry
            .metadata()
            .and_then(|about| about.modified())
            .ok()
            .and_then(|time| time.elapsed().ok());
        if age.is_some_and(|age| age > KEPT_FOR) {
            // Another session may be doing the same.
            let _ = std::fs::remove_file(entry.path());
        }
    }
    Ok(())
}

/// Each file is a path in the archive, and the one that its content comes from.
fn write(files: &[(PathBuf, PathBuf)], mut archive: impl Write) -> io::Result<()> {
    let entry =
        |path: &Path, kind: u32| Builder::new(&path.to_string_lossy()[1..]).mode(kind | 0o755);
    let folders: BTreeSet<&Path> = files
        .iter()
        .flat_map(|(name, _)| name.ancestors().skip(1))
        .collect();
    for folder in folders
        .into_iter()
        .filter(|folder| folder.parent().is_some())
    {
        entry(folder, libc::S_IFDIR)
            .write(&mut archive, 0)
            .finish()?;
    }
    for (name, source) in files {
        let mut content = File::open(source)?;
        let size = content
            .metadata()?
            .len()
            .try_into()
            .map_err(io::Error::other)?;
        let mut file = entry(name, libc::S_IFREG).write(&mut archive, size);
        io::copy(&mut content, &mut file)?;
        file.finish()?;
    }
    newc::trailer(&mut archive)?.flush()
}
