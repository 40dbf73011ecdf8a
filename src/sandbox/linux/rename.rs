//! `rename`. Moving a folder is judged, and recorded, as moving everything in it.
//!
//! What cannot be moved so fails with EXDEV, after which `mv` and its like copy it file by file.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use rustix::fs::{AtFlags, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::caller::{Caller, PathAt, Reply};
use super::entries;
use super::object::{Entry, Object, is_same_file};
use crate::changes::{FolderMove, FolderWatch};
use crate::event::Access;
use crate::gate::{
    Intent, Listing, MAX_MOVED_PATHS, MAX_VETTED_BYTES, TreeLock, edit_of, install_copy,
};
use crate::os::{self, FileId};
use crate::policy::Edit;
use crate::policy::document::read_small;

/// What is in a larger folder is recorded after its rename.
const MAX_SAVED_FIRST: usize = 256;

pub fn rename(caller: &dyn Caller, from: PathAt, to: PathAt, flags: u32) -> Result<Reply> {
    let flags = RenameFlags::from_bits_retain(flags);
    let supported = [
        RenameFlags::empty(),
        RenameFlags::NOREPLACE,
        RenameFlags::EXCHANGE,
    ];
    if !supported.contains(&flags) {
        return Err(Errno::INVAL);
    }
    // Read only once, so that what was vetted or shown in an ask is what gets installed.
    let mut vetted: Option<Vec<u8>> = None;
    let mut listed = None;
    loop {
        let mut tree = caller.gate().lock_tree();
        let source = caller.entry(&from)?;
        let target = caller.entry(&to)?;
        let rename = || {
            rustix::fs::renameat_with(
                &source.folder,
                source.as_written(),
                &target.folder,
                target.as_written(),
                flags,
            )
        };
        let Some(moved) = moved_object(&source, &target, flags)? else {
            return rename().map(|()| Reply::DONE);
        };
        let old_path = source.path()?;
        let new_path = target.path()?;
        caller.check_permission(&source.folder, &old_path)?;
        caller.check_permission(&target.folder, &new_path)?;

        keep_login_in_place(caller, &old_path)?;
        if moved.kind().is_file()
            && flags != RenameFlags::EXCHANGE
            && let Some(login) = caller.gate().copies.logins.in_file(&new_path)
        {
            admit_draft(caller, tree, (&old_path, &new_path))?;
            let saved = login.save(&read_all(&moved)?);
            saved.map_err(|error| caller.block(Access::write(&new_path), &error.cause))?;
            return entries::remove(caller, &from, 0);
        }

        let is_vetted = moved.kind().is_file()
            && flags != RenameFlags::EXCHANGE
            && !source.has_trailing_slash
            && !target.has_trailing_slash
            && needs_its_content(caller, &new_path);
        let mode = moved.stat.st_mode;
        if is_vetted && vetted.is_none() {
            let content = caller.gate().copies.unamended(&new_path, read_all(&moved)?);
            if !vet(caller, tree, (&old_path, &new_path), &content, mode)? {
                return discard(caller, &from);
            }
            vetted = Some(content);
            continue;
        }
        let content = if is_vetted { vetted.as_deref() } else { None };

        let mut large = None;
        if moved.kind().is_dir() && flags != RenameFlags::EXCHANGE {
            let folder = (FileId::of_stat(&moved.stat), &*old_path, &*new_path);
            match list_if_large(caller, tree, folder, &mut listed)? {
                Some(found) => (tree, large) = found,
                None => continue,
            }
        }
        let old_content;
        let intents = if let Some((_, others)) = &large {
            intents_of_names(caller, &old_path, &new_path, others)?
        } else if let Some(new) = content {
            old_content = read_small(&new_path, MAX_VETTED_BYTES).unwrap_or_default();
            let edit = Edit::Replace {
                old: &old_content,
                new,
            };
            let [removal, arrival] = move_intents(&old_path, &new_path, edit);
            let mode = Some(mode);
            vec![removal, Intent { mode, ..arrival }]
        } else if flags == RenameFlags::EXCHANGE {
            intents_of(caller, &[(&old_path, &new_path), (&new_path, &old_path)])?
        } else {
            intents_of(caller, &[(&old_path, &new_path)])?
        };
        let Some(mut tree) = caller.admit(tree, &intents)? else {
            continue;
        };
        match (content, large) {
            (Some(content), _) => {
                install_copy(target.folder.as_fd(), &target.name, content, mode, flags)?;
                if let Err(errno) =
                    rustix::fs::unlinkat(&source.folder, &source.name, AtFlags::empty())
                {
                    tree.done_but_for(&old_path);
                    return Err(errno);
                }
            }
            (None, Some((folder, _))) => tree.move_folder(folder, rename)?,
            (None, None) => rename()?,
        }
        tree.done();
        return Ok(Reply::DONE);
    }
}

/// Some files, such as git's config, may be replaced only once the gate has seen the new content.
fn needs_its_content(caller: &dyn Caller, path: &Path) -> bool {
    let policy = &caller.gate().policy;
    !caller.gate().temp.contains(path)
        && (policy.files.is_vetted(path) || policy.toolchains.recorded_in(path).is_some())
}

/// False if a file that is guarded by what it says may not get this content. It is an error if the move is refused for another cause.
fn vet<'t>(
    caller: &'t dyn Caller,
    tree: TreeLock<'t>,
    (from, to): (&Path, &Path),
    content: &[u8],
    mode: u32,
) -> Result<bool> {
    if !caller.gate().writes.goes_by_content(&caller.origin(), to) {
        return Ok(true);
    }
    admit_draft(caller, tree, (from, to))?;
    Ok(caller
        .gate()
        .guarded
        .vet(&caller.origin(), to, content, mode, &|| caller.is_waiting()))
}

/// Decides a move apart from its content, and unlocks the tree.
fn admit_draft<'t>(
    caller: &'t dyn Caller,
    mut tree: TreeLock<'t>,
    (from, to): (&Path, &Path),
) -> Result<()> {
    let [removal, arrival] = move_intents(from, to, Edit::Content);
    let intents = [
        removal,
        Intent {
            is_draft: true,
            ..arrival
        },
    ];
    while caller.admit(tree, &intents)?.is_none() {
        tree = caller.gate().lock_tree();
    }
    Ok(())
}

/// Under another name, its real tokens could be read.
fn keep_login_in_place(caller: &dyn Caller, path: &Path) -> Result<()> {
    match caller.gate().copies.logins.in_file(path) {
        Some(_) => Err(caller.block(Access::write(path), "the agent's log-in cannot be moved")),
        None => Ok(()),
    }
}

/// What a rename would move. `None` if it can change nothing, so that the kernel's own answer will do.
fn moved_object(source: &Entry, target: &Entry, flags: RenameFlags) -> Result<Option<Object>> {
    if source.is_dots() || target.is_dots() {
        return Ok(None);
    }
    if rustix::fs::fstat(&source.folder)?.st_dev != rustix::fs::fstat(&target.folder)?.st_dev {
        return Err(Errno::XDEV);
    }
    let moved = Object::at(source)?;
    match target.stat()? {
        Some(_) if flags == RenameFlags::NOREPLACE => Err(Errno::EXIST),
        None if flags == RenameFlags::EXCHANGE => Err(Errno::NOENT),
        Some(replaced) if is_same_file(&replaced, &moved.stat) => Ok(None),
        _ => Ok(Some(moved)),
    }
}

/// The intents of these moves, and of moving everything in the folders among them.
fn intents_of(caller: &dyn Caller, moves: &[(&Path, &Path)]) -> Result<Vec<Intent<'static>>> {
    let mut intents = Vec::new();
    let mut pending: Vec<(PathBuf, PathBuf)> = moves
        .iter()
        .map(|(from, to)| (from.into(), to.into()))
        .collect();
    while let Some((from, to)) = pending.pop() {
        let found = os::metadata(&from).map_err(|_| Errno::XDEV)?;
        if intents.len() > 2 * MAX_MOVED_PATHS {
            return Err(Errno::XDEV);
        }
        if found.is_dir()
            && !(caller.gate().temp.contains(&from) && caller.gate().temp.contains(&to))
        {
            for child in os::children(&from).map_err(|_| Errno::XDEV)? {
                let new_path = to.join(child.file_name().unwrap_or_default());
                pending.push((child, new_path));
            }
        }
        intents.extend(intents_of_one(caller, &from, &to, &found)?);
    }
    Ok(intents)
}

/// The intents of moving a folder and these paths in it.
fn intents_of_names(
    caller: &dyn Caller,
    from: &Path,
    to: &Path,
    names: &[PathBuf],
) -> Result<Vec<Intent<'static>>> {
    let mut intents = Vec::from(move_intents(from, to, Edit::Folder));
    for name in names {
        let from = from.join(name);
        let found = os::metadata(&from).map_err(|_| Errno::XDEV)?;
        intents.extend(intents_of_one(caller, &from, &to.join(name), &found)?);
    }
    Ok(intents)
}

fn intents_of_one(
    caller: &dyn Caller,
    from: &Path,
    to: &Path,
    found: &std::fs::Metadata,
) -> Result<[Intent<'static>; 2]> {
    keep_login_in_place(caller, from)?;
    // The file's other names would stay behind, in a place with other rules.
    if !found.is_dir() && found.nlink() > 1 && !caller.gate().writes.may_link(from, to) {
        return Err(Errno::XDEV);
    }
    // A guarded file that comes with its folder would come unseen. As a copy, it is a draft.
    let files = &caller.gate().policy.files;
    if found.is_file()
        && files.is_vetted(to)
        && caller.gate().writes.goes_by_content(&caller.origin(), to)
        && files.role(from) != files.role(to)
    {
        return Err(Errno::XDEV);
    }
    Ok(move_intents(from, to, edit_of(found.file_type())))
}

/// A folder that was listed with the tree unlocked.
struct Listed {
    ends: (FileId, PathBuf, PathBuf),
    watch: FolderWatch,
    listing: Listing,
}

/// What of a large folder is recorded after its rename, and the paths in it that are admitted one by one.
type Large = (FolderMove, Vec<PathBuf>);

/// The first time that it meets a large folder, this unlocks the tree to list it, and returns None: resolve
/// the paths again.
fn list_if_large<'t>(
    caller: &dyn Caller,
    mut tree: TreeLock<'t>,
    (id, from, to): (FileId, &Path, &Path),
    listed: &mut Option<Listed>,
) -> Result<Option<(TreeLock<'t>, Option<Large>)>> {
    let writes = &caller.gate().writes;
    let call = writes.cleared_call(&caller.origin(), to);
    let Some(call) = call.filter(|_| writes.is_plain_move(from, to, Edit::Folder)) else {
        return Ok(Some((tree, None)));
    };
    let list = |limit| Listing::of(writes, from, to, limit).map_err(|_| Errno::XDEV);
    let ends = (id, from.to_owned(), to.to_owned());
    let Listing {
        mut plain,
        mut others,
    } = match listed.take() {
        Some(listed) if listed.ends == ends && !listed.watch.has_changed() => listed.listing,
        // A folder that keeps changing must not keep its rename waiting.
        Some(_) => list(MAX_MOVED_PATHS)?.ok_or(Errno::XDEV)?,
        None if list(MAX_SAVED_FIRST)?.is_some() => return Ok(Some((tree, None))),
        None => {
            let watch = tree.watch_folder(from);
            drop(tree);
            let listing = list(MAX_MOVED_PATHS)?.ok_or(Errno::XDEV)?;
            *listed = Some(Listed {
                ends,
                watch,
                listing,
            });
            return Ok(None);
        }
    };
    for name in [from, to]
        .into_iter()
        .flat_map(|end| tree.unrecorded_in(end))
    {
        if plain.remove(&(&name).into()) {
            others.push(name);
        }
    }
    let folder = FolderMove {
        call,
        from: from.into(),
        to: to.into(),
        folder: id,
        names: plain,
    };
    Ok(Some((tree, Some((folder, others)))))
}

/// One move is a removal and a creation, each of which names the other.
fn move_intents<'a>(from: &Path, to: &Path, edit: Edit<'a>) -> [Intent<'a>; 2] {
    [
        Intent {
            to: Some(to.into()),
            ..Intent::new(from, Edit::Remove)
        },
        Intent {
            from: Some(from.into()),
            ..Intent::new(to, edit)
        },
    ]
}

fn read_all(file: &Object) -> Result<Vec<u8>> {
    let mut content = Vec::new();
    File::from(file.reopen(OFlags::RDONLY)?)
        .take(MAX_VETTED_BYTES + 1)
        .read_to_end(&mut content)
        .map_err(|_| Errno::IO)?;
    if content.len() as u64 > MAX_VETTED_BYTES {
        Err(Errno::XDEV)
    } else {
        Ok(content)
    }
}

/// A program takes its temp file for gone after a rename. A file from before the session stays.
fn discard(caller: &dyn Caller, at: &PathAt) -> Result<Reply> {
    let born = os::metadata(&caller.entry(at)?.path()?).and_then(|found| found.created());
    let born = born
        .ok()
        .and_then(|born| born.duration_since(UNIX_EPOCH).ok());
    if born.is_some_and(|born| born >= caller.files().began.as_duration().unsigned_abs()) {
        entries::remove(caller, at, 0)?;
    }
    Ok(Reply::DONE)
}
