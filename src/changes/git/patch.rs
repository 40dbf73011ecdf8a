//! Changes as patches in git's format.

use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use super::ObjectFormat;
use crate::changes::diff::{hunks, is_binary};
use crate::error::{Error, Result};
use crate::event::{Change, FileState};
use crate::timeline::Blobs;

const SYMLINK_MODE: u32 = 0o120000;

/// A file or a symlink as git sees it.
pub struct Side {
    pub mode: u32,
    pub content: Vec<u8>,
}

impl Side {
    pub fn load(state: &FileState, blobs: &Blobs) -> Result<Option<Self>> {
        Ok(match state {
            FileState::File { blob, mode, .. } => Some(Self {
                mode: if mode & 0o100 == 0 {
                    0o100644
                } else {
                    0o100755
                },
                content: blobs.get(blob)?,
            }),
            FileState::Symlink { target } => Some(Self {
                mode: SYMLINK_MODE,
                content: target.as_os_str().as_bytes().into(),
            }),
            _ => None,
        })
    }

    pub fn content(side: Option<&Self>) -> &[u8] {
        side.map_or(&[], |side| &side.content)
    }
}

/// A patch that `git apply` accepts. It is empty for a change that git cannot express, such as a new folder.
pub fn patch(change: &Change, name: &Path, format: ObjectFormat, blobs: &Blobs) -> Result<Vec<u8>> {
    let old = Side::load(&change.before, blobs)?;
    let new = Side::load(&change.after, blobs)?;
    let mut out = Vec::new();
    let written = match (&old, &new) {
        (Some(old), Some(new)) if (old.mode == SYMLINK_MODE) != (new.mode == SYMLINK_MODE) => {
            write_patch(&mut out, name, format, Some(old), None)
                .and_then(|()| write_patch(&mut out, name, format, None, Some(new)))
        }
        _ => write_patch(&mut out, name, format, old.as_ref(), new.as_ref()),
    };
    written.map_err(|error| Error::new(error.to_string()))?;
    Ok(out)
}

fn write_patch(
    out: &mut Vec<u8>,
    name: &Path,
    format: ObjectFormat,
    old: Option<&Side>,
    new: Option<&Side>,
) -> std::io::Result<()> {
    let old_content = Side::content(old);
    let new_content = Side::content(new);
    let modes = match (old.map(|side| side.mode), new.map(|side| side.mode)) {
        (None, Some(mode)) => format!("new file mode {mode:o}\n"),
        (Some(mode), None) => format!("deleted file mode {mode:o}\n"),
        (Some(old), Some(new)) if old != new => format!("old mode {old:o}\nnew mode {new:o}\n"),

        _ => String::new(),
    };
    if modes.is_empty() && old_content == new_content {
        return Ok(());
    }
    let a = quoted("a/", name);
    let b = quoted("b/", name);
    write!(out, "diff --git {a} {b}\n{modes}")?;
    if old_content == new_content {
        return Ok(());
    }
    if is_binary(old_content) || is_binary(new_content) {
        let [old_id, new_id] =
            [old, new].map(|side| format.blob_id(side.map(|side| &side.content[..])));
        writeln!(out, "index {old_id}..{new_id}\nGIT binary patch")?;
        write_literal(out, new_content)?;
        return write_literal(out, old_content);
    }
    let label = |side: Option<&Side>, name: &str| match side {
        Some(_) if name.contains(' ') => format!("{name}\t"),
        Some(_) => name.to_owned(),
        None => "/dev/null".to_owned(),
    };
    writeln!(out, "--- {}\n+++ {}", label(old, &a), label(new, &b))?;
    out.write_all(&hunks(old_content, new_content))
}

fn quoted(prefix: &str, name: &Path) -> String {
    let is_plain = |byte: &u8| (b' '..=b'~').contains(byte) && !b"\"\\".contains(byte);
    let bytes = name.as_os_str().as_bytes();
    let escape = |byte: &u8| {
        if is_plain(byte) {
            char::from(*byte).into()
        } else {
            format!("\\{byte:03o}")
        }
    };
    let text: String = bytes.iter().map(escape).collect();
    if bytes.iter().all(is_plain) {
        format!("{prefix}{text}")
    } else {
        format!("\"{prefix}{text}\"")
    }
}

/// Deflated content in git's base 85, 52 bytes to a line, each line led by its length.
fn write_literal(out: &mut Vec<u8>, content: &[u8]) -> std::io::Result<()> {
    const DIGITS: &[u8; 85] =
        b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
    writeln!(out, "literal {}", content.len())?;
    for line in miniz_oxide::deflate::compress_to_vec_zlib(content, 1).chunks(52) {
        out.push(DIGITS[9 + line.len()]);
        for group in line.chunks(4) {
            let value = u32::from_be_bytes(std::array::from_fn(|index| {
                group.get(index).copied().unwrap_or(0)
            }));
            out.extend(
                (0..5)
                    .rev()
                    .map(|place| DIGITS[(value / 85_u32.pow(place) % 85) as usize]),
            );
        }
        out.push(b'\n');
    }
    writeln!(out)
}
