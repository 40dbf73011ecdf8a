//! Installers spell out the project's path in scripts and in the files of editable installs. In a fork these must name the
//! fork, or it would run the original's code, and after a merge the original again.

use std::io::Cursor;
use std::path::Path;

use crate::changes::diff::is_binary;
use crate::error::{Context, Result};
use crate::event::FileState;
use crate::policy::known::KNOWN;
use crate::timeline::Blobs;

const MAX_BYTES: u64 = 1 << 20;

fn spells_out_its_place(file: &Path) -> bool {
    let name_of = |path: &Path| {
        path.file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned()
    };
    let Some(folder) = file.parent() else {
        return false;
    };
    match name_of(folder).as_str() {
        "site-packages" => KNOWN.relocated.in_site_packages.contains(&name_of(file)),
        "bin" => folder.with_file_name("pyvenv.cfg").is_file(),
        other => KNOWN.relocated.script_folders.contains(other),
    }
}

/// None if the text does not name `from`, or anything below it.
fn with_path_replaced(text: &[u8], from: &Path, to: &Path) -> Option<Vec<u8>> {
    let [from, to] = [from, to].map(|path| path.as_os_str().as_encoded_bytes());
    let is_in_name =
        |byte: &u8| byte.is_ascii_alphanumeric() || b"._-".contains(byte) || !byte.is_ascii();
    let mut new = Vec::new();
    let mut done = 0;
    for start in memchr::memmem::find_iter(text, from) {
        let end = start + from.len();
        if !text[..start].last().is_some_and(is_in_name) && !text.get(end).is_some_and(is_in_name) {
            new.extend([&text[done..start], to].concat());
            done = end;
        }
    }
    (done > 0 && !is_binary(text)).then(|| [&new, &text[done..]].concat())
}

/// Points a fresh copy at the fork, if it is such a file or a link into the original. True if that changed it.
pub fn point_at_fork(copy: &Path, origin: &Path, root: &Path) -> std::io::Result<bool> {
    let metadata = copy.symlink_metadata()?;
    if metadata.is_symlink() {
        let target = copy.read_link()?;
        let Ok(inside) = target.strip_prefix(origin) else {
            return Ok(false);
        };
        std::fs::remove_file(copy)?;
        return std::os::unix::fs::symlink(root.join(inside), copy).map(|()| true);
    }
    if !metadata.is_file() || metadata.len() > MAX_BYTES || !spells_out_its_place(copy) {
        return Ok(false);
    }
    match with_path_replaced(&std::fs::read(copy)?, origin, root) {
        Some(text) => std::fs::write(copy, text).map(|()| true),
        None => Ok(false),
    }
}

/// The other way, for the stored state of a file of the fork.
pub fn point_at_original(
    state: &mut FileState,
    copy: &Path,
    (origin, root): (&Path, &Path),
    blobs: &Blobs,
) -> Result<()> {
    match state {
        FileState::Symlink { target } => {
            if let Ok(inside) = target.strip_prefix(root) {
                *target = origin.join(inside).into();
            }
        }
        FileState::File { blob, size, .. } if *size <= MAX_BYTES && spells_out_its_place(copy) => {
            if let Some(text) = with_path_replaced(&blobs.get(blob)?, root, origin) {
                let stored = blobs
                    .put(Cursor::new(text), u64::MAX, u64::MAX)
                    .context("cannot store a file of the fork")?;
                (*blob, *size) = (stored.blob, stored.size);
            }
        }
        _ => {}
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_paths_are_replaced() {
        let replace =
            |text: &str| with_path_replaced(text.as_bytes(), "/a/app".as_ref(), "/f".as_ref());
        assert_eq!(
            replace("#!/a/app/py\nX='/a/app':/a/app").unwrap(),
            b"#!/f/py\nX='/f':/f"
        );
        assert_eq!(replace("/a/app-2 /a/apps /x/a/app"), None);
    }
}
