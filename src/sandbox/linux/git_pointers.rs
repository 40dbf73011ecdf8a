//! The `.git` and `commondir` files of worktrees and submodules, which tell git where its hooks are.
//!
//! Git writes these in place, so their content is unknown at the open. It gets a file in memory
//! instead, and what it wrote there is vetted and installed at its next call, or its child's.

use std::os::fd::AsFd;

use rustix::fs::{MemfdFlags, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::caller::{Caller, PathAt, PointerDraft, Reply, hand_over};
use super::object::kind;
use crate::gate::{Intent, install_copy};
use crate::os::link_to;
use crate::policy::Edit;
use crate::policy::document::read_small;
use crate::sync::lock;

const MAX_POINTER_BYTES: u64 = 8192;
/// Only a git that was killed at the wrong moment leaves one behind.
const MAX_DRAFTS: usize = 64;

/// Gives git a file in memory, if it is opening one of these to replace it. `None` for any other open.
pub fn draft_pointer(
    caller: &dyn Caller,
    at: &PathAt,
    flags: OFlags,
    mode: u32,
) -> Result<Option<Reply>> {
    let replaces = flags & (OFlags::ACCMODE | OFlags::CREATE | OFlags::TRUNC | OFlags::EXCL)
        == OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC;
    let is_pointer = at.path.ends_with(b".git") || at.path.ends_with(b"commondir");
    if !replaces || !is_pointer || caller.origin().program() != "git" {
        return Ok(None);
    }
    let entry = caller.entry(at)?;
    let path = entry.path()?;
    let is_plain = entry.stat()?.is_none_or(|found| kind(&found).is_file());
    let mut drafts = lock(&caller.files().pointers);
    let is_guarded =
        caller.gate().policy.files.git_file(&path).is_some() && !caller.gate().temp.contains(&path);
    if !is_plain || !is_guarded || drafts.len() == MAX_DRAFTS {
        return Ok(None);
    }
    let content = rustix::fs::memfd_create("git-pointer", MemfdFlags::CLOEXEC)?;
    let file = rustix::io::fcntl_dupfd_cloexec(&content, 0)?;
    drafts.insert(
        caller.process(),
        PointerDraft {
            mode: caller.creation_mode(mode, &entry.folder)?,
            entry,
            content,
        },
    );
    Ok(Some(hand_over(file, flags)))
}

/// Vets and installs the draft of this process or its parent, if there is one.
///
/// An error fails the unrelated call at hand, which is the only way to tell git.
pub fn install_pointer(caller: &dyn Caller) -> Result<()> {
    if lock(&caller.files().pointers).is_empty() {
        return Ok(());
    }
    let mut writers = crate::process::ancestry(caller.process().pid).take(2);
    let Some(PointerDraft {
        entry,
        content,
        mode,
    }) = writers.find_map(|writer| lock(&caller.files().pointers).remove(&writer.process))
    else {
        return Ok(());
    };
    let new = read_small(link_to(&content).as_ref(), MAX_POINTER_BYTES).or(Err(Errno::FBIG))?;
    loop {
        let tree = caller.gate().lock_tree();
        let path = entry.path()?;
        let old = read_small(&path, MAX_POINTER_BYTES).unwrap_or_default();
        if let Some(tree) = caller.admit(
            tree,
            &[Intent::new(
                &path,
                Edit::Replace {
                    old: &old,
                    new: &new,
                },
            )],
        )? {
            install_copy(
                entry.folder.as_fd(),
                &entry.name,
                &new,
                mode.as_raw_mode(),
                RenameFlags::empty(),
            )?;
            tree.done();
            return Ok(());
        }
    }
}
