//! What an undo or a redo may do in a git folder. Refs, HEAD and index go back together or not at all, and no object is
//! removed from a repository that stays.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{Layout, soundness};
use crate::changes::proposal::{MAX_NOTES, Proposal};
use crate::event::text::short_path;
use crate::event::{Change, FileState};
use crate::policy::git::pointer;

/// Drops from `proposal` whatever would leave a repository broken.
pub fn keep_whole(proposal: &mut Proposal, layout: &Layout) {
    let paths = proposal.files.paths().chain(proposal.conflicts.keys());
    let repositories: BTreeSet<PathBuf> = paths
        .filter_map(|path| layout.repository(path))
        .map(Into::into)
        .collect();
    for repository in repositories {
        keep_one_whole(proposal, layout, &repository);
    }
}

fn keep_one_whole(proposal: &mut Proposal, layout: &Layout, repository: &Path) {
    let is_history = |path: &Path| is_history_of(repository, layout, path);
    let goes = |path: &Path| {
        proposal
            .files
            .get(path)
            .is_some_and(|file| file.before != FileState::Absent && file.after == FileState::Absent)
    };
    let folders = proposal
        .files
        .paths()
        .filter(|path| is_history(path) && layout.is_git_folder(path));
    let removed: Vec<PathBuf> = folders
        .filter(|folder| goes(&folder.join("HEAD")))
        .cloned()
        .collect();
    let goes_whole = |path: &Path| removed.iter().any(|folder| path.starts_with(folder));

    // A git folder that has gained anything since is no longer the agent's alone.
    let has_grown = |file: &Change| {
        goes_whole(&file.path) && file.before.is_folder() && proposal.holds_more(&file.path)
    };
    let own: Vec<_> = proposal
        .files
        .iter()
        .filter(|file| is_history(&file.path) && !goes_whole(&file.path))
        .collect();
    let has_moved_on = proposal.conflicts.keys().any(|path| is_history(path))
        || proposal.files.iter().any(has_grown)
        || soundness::would_break(proposal, layout, &own);

    let points_here = |path: &Path| {
        path.ends_with(".git")
            && pointer(path, "gitdir:").is_some_and(|folder| folder.starts_with(repository))
    };
    proposal.conflicts.retain(|path, _| !is_history(path));
    proposal.files.retain(|file| {
        let path = &*file.path;
        if is_history(path) && layout.is_object(path) {
            file.before == FileState::Absent || !has_moved_on && goes_whole(path)
        } else {
            !(has_moved_on && (is_history(path) || points_here(path)))
        }
    });
    if has_moved_on {
        let name = short_path(repository, proposal.workspace);
        proposal.notes.push(format!(
            "git history was kept, because {name} has changed since"
        ));
    }

    note_resets(proposal, layout, repository);
}

/// Tells the user which refs and indexes of a repository change.
fn note_resets(proposal: &mut Proposal, layout: &Layout, repository: &Path) {
    let changing = proposal.files.iter().filter(|file| {
        is_history_of(repository, layout, &file.path)
            && !file.is_noop()
            && !file.before.is_folder()
            && !file.after.is_folder()
    });
    let named: Vec<_> = changing
        .filter_map(|file| describe(&file.path, layout, repository))
        .take(MAX_NOTES)
        .collect();
    if !named.is_empty() {
        proposal
            .notes
            .push(format!("in git, this resets {}", named.join(", ")));
    }
}

/// None for a file that people do not know by name.
fn describe(path: &Path, layout: &Layout, repository: &Path) -> Option<String> {
    let (folder, name) = layout.locate(path)?;
    let name = match name.to_str()? {
        name @ ("HEAD" | "index" | "packed-refs") => name,
        "reftable/tables.list" => "the refs",
        name => name
            .strip_prefix("refs/")
            .map(|name| name.strip_prefix("heads/").unwrap_or(name))?,
    };
    if folder == repository {
        return Some(name.into());
    }
    // Its first part is `modules` or `worktrees`.
    let owner: PathBuf = folder
        .strip_prefix(repository)
        .ok()?
        .iter()
        .skip(1)
        .collect();
    Some(format!("{name} of {}", owner.display()))
}

/// All of a git folder counts as history, except its hooks, which are undone like any other file.
fn is_history_of(repository: &Path, layout: &Layout, path: &Path) -> bool {
    let is_hook = layout
        .locate(path)
        .is_some_and(|(_, name)| name.starts_with("hooks"))
        && path.extension() != Some("sample".as_ref());
    layout.repository(path) == Some(repository) && !is_hook
}
