//! Changes of mode, owner, times, extended attributes and length.
//!
//! Landlock cannot be relied on for any of these, so the supervisor performs them all.

use rustix::fs::{AtFlags, CWD, Gid, Mode, Timestamps, Uid, XattrFlags};
use rustix::io::{Errno, Result};

use super::cache_links;
use super::caller::{Caller, PathAt, Reply};
use super::object::Object;
use crate::gate::Intent;
use crate::os::{FileId, link_to};
use crate::policy::Edit;

pub enum Change {
    Length(i64),
    Mode(u32),
    Owner(u32, u32),
    Times(Timestamps),
    Attribute {
        name: Vec<u8>,
        value: Option<(Vec<u8>, XattrFlags)>,
    },
}

/// `resolve` finds the file anew each time. `at` is the path that it does so by, if there is one.
pub fn change(
    caller: &dyn Caller,
    at: Option<&PathAt>,
    resolve: &dyn Fn() -> Result<Object>,
    change: Change,
) -> Result<Reply> {
    loop {
        let tree = caller.gate().lock_tree();
        let object = resolve()?;
        let is_own = caller.owns_metadata(&object, matches!(change, Change::Times(_)));
        if is_own || object.is_anonymous() || object.stat.st_nlink == 0 {
            return apply(&object, &change).map(|()| Reply::DONE);
        }
        if let Some(at) = at {
            // Tools touch what they use in their caches, which is not worth a copy.
            if matches!(change, Change::Times(_))
                && cache_links::link_at(caller, at, &object.path).is_some()
            {
                return Ok(Reply::DONE);
            }
            if cache_links::make_private(caller, at, &object)? {
                continue;
            }
        }
        check_user_may(caller, &object, &change)?;
        let edit = match change {
            Change::Length(_) => Edit::Content,
            _ => Edit::Metadata,
        };
        let was_a_draft = || {
            caller
                .gate()
                .guarded
                .was_a_draft(FileId::of_stat(&object.stat))
        };
        if object.is_unlinked && (edit == Edit::Content || was_a_draft()) {
            return Err(Errno::ACCESS);
        }
        // Git touches the objects that it shares with other clones, and times are harmless there.
        let in_place = match change {
            Change::Mode(mode) => mode & 0o7777 != object.stat.st_mode & 0o7777,
            Change::Times(_) => !caller.gate().policy.files.is_git_object(&object.path),
            _ => true,
        };
        let intent = Intent {
            in_place,
            has_one_name: object.stat.st_nlink == 1,
            is_cosmetic: match change {
                Change::Times(_) => true,
                Change::Mode(_) => !in_place,
                _ => false,
            },
            mode: match change {
                Change::Mode(mode) => Some(mode),
                Change::Attribute {
                    ref name,
                    value: Some((ref acl, _)),
                } if name.starts_with(b"system.") => mode_of_acl(acl),
                Change::Owner(..) | Change::Attribute { .. } => Some(object.stat.st_mode),
                _ => None,
            },
            ..Intent::new(&object.path, edit)
        };
        let Some(tree) = caller.admit(tree, &[intent])? else {
            continue;
        };
        tree.unwatched(|| apply(&object, &change))?;
        tree.done();
        return Ok(Reply::DONE);
    }
}

/// Editors copy a file's mode as an ACL of three entries. None for one that says more.
fn mode_of_acl(acl: &[u8]) -> Option<u32> {
    // After a version, each entry has a tag, permissions and an id.
    let ([owner, group, others], []) = acl.get(4..)?.as_chunks::<8>() else {
        return None;
    };
    Some(
        [owner, group, others]
            .iter()
            .fold(0, |mode, entry| mode << 3 | u32::from(entry[2] & 7)),
    )
}

/// Fails early on what the user could not change either, as there is no point in asking about it.
fn check_user_may(caller: &dyn Caller, object: &Object, change: &Change) -> Result<()> {
    let is_foreign = object.stat.st_uid != rustix::process::geteuid().as_raw();
    let may_write = || caller.check_permission(&object.handle, &object.path);
    match change {
        Change::Length(_) => may_write(),
        Change::Mode(_) if is_foreign => Err(Errno::PERM),
        Change::Owner(..) | Change::Times(_) | Change::Attribute { .. } if is_foreign => {
            may_write().or(Err(Errno::PERM))
        }
        _ => Ok(()),
    }
}

fn apply(object: &Object, change: &Change) -> Result<()> {
    let link = link_to(&object.handle);
    match change {
        Change::Length(_) if object.kind().is_dir() => Err(Errno::ISDIR),
        Change::Length(_) if !object.kind().is_file() => Err(Errno::INVAL),
        Change::Length(length) => super::sys::truncate(&link, *length),
        Change::Mode(_) if object.kind().is_symlink() => Err(Errno::OPNOTSUPP),
        Change::Mode(mode) => rustix::fs::chmod(link, Mode::from_raw_mode(mode & 0o7777)),
        Change::Owner(user, group) => {
            let user = (*user != u32::MAX).then(|| Uid::from_raw(*user));
            let group = (*group != u32::MAX).then(|| Gid::from_raw(*group));
            rustix::fs::chownat(&object.handle, "", user, group, AtFlags::EMPTY_PATH)
        }
        Change::Times(times) => rustix::fs::utimensat(CWD, link, times, AtFlags::empty()),
        Change::Attribute {
            name,
            value: Some((value, flags)),
        } => rustix::fs::setxattr(link, &name[..], value, *flags),
        Change::Attribute { name, value: None } => rustix::fs::removexattr(link, &name[..]),
    }
}
