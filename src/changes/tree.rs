//! Lists, copies and removes trees. A copy keeps modes, times and hard links, and shares blocks where the
//! file system can.

use std::collections::HashMap;
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::event::Stamp;
use crate::os::FileId;

/// A file's relative path, and the stamps that it and its copy had when the copy was made.
pub struct CopiedFile {
    pub name: PathBuf,
    pub original: Stamp,
    pub copy: Stamp,
}

/// Counted in bytes, with a little more for each file.
#[derive(Clone, Copy)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}

const COST_OF_A_FILE: u64 = 32 << 10;

/// What is below `top`, by relative path, each folder before what it holds. `top` itself comes first.
pub fn list(top: &Path, is_skipped: &dyn Fn(&Path) -> bool) -> Result<Vec<(PathBuf, Metadata)>> {
    let mut found = vec![(
        PathBuf::new(),
        top.metadata()
            .context(format_args!("cannot read {}", top.display()))?,
    )];
    let mut next = 0;
    while let Some((name, metadata)) = found.get(next) {
        next += 1;
        if metadata.is_dir() {
            let (name, folder) = (name.clone(), top.join(name));
            for entry in folder
                .read_dir()
                .context(format_args!("cannot read {}", folder.display()))?
                .flatten()
            {
                if let Ok(metadata) = entry.metadata()
                    && !is_skipped(&entry.path())
                {
                    found.push((name.join(entry.file_name()), metadata));
                }
            }
        }
    }
    Ok(found)
}

/// Copies what `list` found, and returns the stamp that each original had just before. Folders stay writable
/// until `copy_folder_modes`.
pub fn copy_entries<'a>(
    from: &Path,
    to: &Path,
    entries: &'a [(PathBuf, Metadata)],
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<(&'a Path, Stamp)>> {
    let cost = |metadata: &Metadata| metadata.len() + COST_OF_A_FILE;
    let mut state = Progress {
        done: 0,
        total: entries.iter().map(|(_, metadata)| cost(metadata)).sum(),
    };
    let mut first_names = HashMap::<FileId, PathBuf>::new();
    let mut originals = Vec::new();
    for (name, metadata) in entries {
        let source = from.join(name);
        let target = to.join(name);
        let original = Stamp::at(&source);
        let copied = match first_names.get(&FileId::of(metadata)) {
            Some(first) if is_linked(metadata) => std::fs::hard_link(first, &target),
            _ => copy_entry(&source, &target, metadata),
        };
        if is_linked(metadata) {
            first_names.entry(FileId::of(metadata)).or_insert(target);
        }
        match copied {
            // Something that was running has removed it meanwhile.
            Err(error) if error.kind() == io::ErrorKind::NotFound && original.is_none() => {}
            copied => copied.context(format_args!("cannot copy {}", source.display()))?,
        }
        if let Some(stamp) = original {
            originals.push((name.as_path(), stamp));
        }
        state.done += cost(metadata);
        progress(state);
    }
    Ok(originals)
}

fn is_linked(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.nlink() > 1
}

pub fn copy_folder_modes(to: &Path, entries: &[(PathBuf, Metadata)]) -> Result<()> {
    for (name, metadata) in entries.iter().rev() {
        if metadata.is_dir() {
            std::fs::set_permissions(to.join(name), metadata.permissions())
                .context(format_args!("cannot copy {}", name.display()))?;
        }
    }
    Ok(())
}

/// Sockets, FIFOs and devices are left out.
fn copy_entry(source: &Path, target: &Path, metadata: &Metadata) -> io::Result<()> {
    if metadata.is_dir() {
        std::fs::create_dir_all(target)
    } else if metadata.is_symlink() {
        std::os::unix::fs::symlink(source.read_link()?, target)
    } else if metadata.is_file() {
        let mut original = File::open(source)?;
        let copy = crate::os::clone_file(&original, target)
            .and_then(|()| File::open(target))
            .or_else(|_| {
                let mut copy = File::options()
                    .write(true)
                    .create_new(true)
                    .mode(0o600)
                    .open(target)?;
                io::copy(&mut original, &mut copy).map(|_| copy)
            })?;
        // Build tools go by these times.
        copy.set_modified(metadata.modified()?)?;
        copy.set_permissions(metadata.permissions())
    } else {
        Ok(())
    }
}

/// Works even where folders are read-only.
pub fn remove(top: &Path) -> std::io::Result<()> {
    let mut folders = vec![top.to_owned()];
    while let Some(folder) = folders.pop() {
        std::fs::set_permissions(&folder, PermissionsExt::from_mode(0o700))?;
        let entries = folder
            .read_dir()?
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.extend(entries.map(|entry| entry.path()));
    }
    std::fs::remove_dir_all(top)
}
