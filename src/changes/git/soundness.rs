//! Whether a repository would still work after an undo, given what the user has done in it since.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::{Layout, ObjectFormat, index, scratch};
use crate::changes::proposal::Proposal;
use crate::changes::version::Version;
use crate::event::{Change, FileState};
use crate::policy::document::read_small;
use crate::policy::git::pointer;

/// `files` are those of one repository.
pub fn would_break(proposal: &Proposal, layout: &Layout, files: &[&Change]) -> bool {
    files.iter().filter(|file| !file.is_noop()).any(|file| {
        let Some((folder, name)) = layout.locate(&file.path) else {
            return false;
        };
        let common = pointer(&folder.join("commondir"), "").unwrap_or(folder.into());
        if name.starts_with("refs/heads")
            && file.after == FileState::Absent
            && file.before.blob().is_some()
        {
            return was_checked_out_since(proposal, &common, name);
        }
        let store = common.join("objects");
        let gains_objects =
            |other: &&Change| other.path.starts_with(&store) && other.before == FileState::Absent;
        let needed = &objects_named(proposal, name, &file.after)
            - &objects_named(proposal, name, &file.before);
        !needed.is_empty() && !files.iter().any(gains_objects) && lacks_any(&common, needed)
    })
}

/// Whether a work tree has been switched to this branch since it was made.
fn was_checked_out_since(proposal: &Proposal, common: &Path, branch: &Path) -> bool {
    let packed = match proposal.files.get(&common.join("packed-refs")) {
        Some(file) => content(proposal, &file.after),
        None => read_small(&common.join("packed-refs"), index::MAX_INDEX_BYTES).unwrap_or_default(),
    };
    if String::from_utf8_lossy(&packed)
        .lines()
        .any(|line| line.ends_with(&format!(" {}", branch.display())))
    {
        return false;
    }
    let linked = common
        .join("worktrees")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let modified = |path: &Path| Version::at(path).map(|version| version.modified);
    let is_on_it = |head: &PathBuf| {
        let text = read_small(head, 4096).unwrap_or_default();
        text.strip_prefix(b"ref: ")
            .is_some_and(|name| name.trim_ascii() == branch.as_os_str().as_encoded_bytes())
    };
    // A HEAD that is older was on a branch with no commit yet, as it will be again.
    let mut heads = linked
        .chain([common.into()])
        .map(|folder| folder.join("HEAD"));
    heads.any(|head| {
        !proposal.files.contains(&head)
            && is_on_it(&head)
            && modified(&head) >= modified(&common.join(branch))
    })
}

fn content(proposal: &Proposal, state: &FileState) -> Vec<u8> {
    match state {
        FileState::File {
            blob,
            size: ..=index::MAX_INDEX_BYTES,
            ..
        } => proposal.blobs.get(blob).unwrap_or_default(),
        _ => Vec::new(),
    }
}

/// The ids in a ref, a list of refs or an index. Those in reftable are not looked at.
fn objects_named(proposal: &Proposal, name: &Path, state: &FileState) -> HashSet<String> {
    if name == Path::new("index") {
        let index = content(proposal, state);
        return index::parse(&index)
            .unwrap_or_default()
            .iter()
            .filter_map(index::IndexEntry::blob_id)
            .collect();
    }
    if !(name.starts_with("refs") || name == Path::new("HEAD") || name == Path::new("packed-refs"))
    {
        return HashSet::new();
    }
    let text = content(proposal, state);
    let text = String::from_utf8_lossy(&text);
    let ids = text.lines().filter_map(|line| line.split(' ').next());
    ids.filter(|id| [40, 64].contains(&id.len()) && id.bytes().all(|byte| byte.is_ascii_hexdigit()))
        .map(Into::into)
        .collect()
}

/// False if git cannot be asked, or fetches objects as it needs them.
fn lacks_any(common: &Path, ids: HashSet<String>) -> bool {
    let store = common.join("objects");
    let packed: BTreeSet<_> = ids
        .into_iter()
        .filter(|id| !store.join(&id[..2]).join(&id[2..]).exists())
        .collect();
    let Some(first) = packed.first() else {
        return false;
    };
    let mut packs = store
        .join("pack")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten();
    if packs.any(|pack| {
        pack.path()
            .extension()
            .is_some_and(|kind| kind == "promisor")
    }) {
        return false;
    }
    let input: String = packed.iter().map(|id| format!("{id}\n")).collect();
    let answers = scratch::read(
        common,
        ObjectFormat::of_id(first),
        &["cat-file", "--batch-check"],
        &input,
    );
    answers.is_ok_and(|answers| answers.lines().any(|line| line.ends_with(" missing")))
}
