//! Finishes a restore that a crash interrupted. The user may have gone on working in the meantime.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use crate::changes::git::Layout;
use crate::changes::restore::Restoration;
use crate::changes::restorer::Restorer;
use crate::changes::version::Version;
use crate::changes::{in_use, locked, sqlite};
use crate::error::{Context, Result};
use crate::event::{Body, Change, FileState, SessionId};
use crate::os::Probe;
use crate::progress::Progress;
use crate::timeline::Store;

/// Returns the files that it had to leave, as they have been changed or opened since.
pub fn resume(store: &Store, session: &SessionId, probe: Probe) -> Result<BTreeSet<PathBuf>> {
    let Some(mut restoration) = Restoration::unfinished(store, session)? else {
        return Ok(BTreeSet::new());
    };
    let restorer = Restorer::new(&store.blobs, session);
    let left = paths_to_leave(&restoration, &restorer, store, probe)?;
    if !left.is_empty() {
        for change in restoration
            .changes
            .iter()
            .filter(|change| left.contains(&change.path.0))
        {
            restorer.remove_draft(change);
        }
        leave_out(&mut restoration, &left, store, session)?;
    }
    let written = restorer.write_the_rest(&restoration.changes);
    match restoration.conclude(written, store, session, Progress::NONE) {
        Ok(_) => Ok(left),
        // Once it has been taken back, it is no concern of the command at hand.
        Err(_) if !store.restores().is_unfinished(session)? => Ok(BTreeSet::new()),
        Err(error) => Err(error),
    }
}

fn paths_to_leave(
    restoration: &Restoration,
    restorer: &Restorer,
    store: &Store,
    probe: Probe,
) -> Result<BTreeSet<PathBuf>> {
    let mut unfinished = Vec::new();
    let mut left = BTreeSet::new();
    for change in restoration.changes.iter().filter(|change| change.is_kept()) {
        let now = restorer
            .current_state(&change.path)
            .context(format_args!("cannot read {}", change.path.display()))?;
        if now != change.after && !(now.is_folder() && change.after.is_folder()) {
            unfinished.push(change);
            if now != change.before && now != FileState::Absent && !now.is_folder() {
                left.insert(change.path.0.clone());
            }
        }
    }
    let in_use = in_use::find(unfinished.iter().map(|change| &*change.path), probe);
    left.extend(in_use.into_iter().map(|found| found.path.0));

    leave_whole_databases(&mut left, restoration, &unfinished, store, probe);
    leave_whole_histories(&mut left, restoration, &unfinished);
    leave_parent_folders(&mut left, &unfinished);
    Ok(left)
}

/// A database that is open, or of which one file has changed since, is left with all its files.
fn leave_whole_databases(
    left: &mut BTreeSet<PathBuf>,
    restoration: &Restoration,
    unfinished: &[&Change],
    store: &Store,
    probe: Probe,
) {
    let planned: HashSet<&Path> = restoration
        .changes
        .iter()
        .map(|change| &*change.path)
        .collect();
    let is_new = |path: &Path| {
        let metadata =
            locked::metadata(path).filter(|metadata| metadata.len() > 0 && !planned.contains(path));
        metadata
            .zip(restoration.began)
            .is_some_and(|(metadata, began)| Version::of(&metadata).modified > began)
    };
    for database in sqlite::databases(unfinished.iter().copied(), &store.blobs) {
        let files = database.files();
        let is_open = !in_use::find(files.iter().map(PathBuf::as_path), probe).is_empty();
        if is_open
            || files
                .iter()
                .any(|path| left.contains(path) || is_new(path) && !database.is_index(path))
        {
            left.extend(files.into_iter().filter(|path| planned.contains(&**path)));
        }
    }
}

/// If one file of a repository is left, so are the others, except for objects.
fn leave_whole_histories(
    left: &mut BTreeSet<PathBuf>,
    restoration: &Restoration,
    unfinished: &[&Change],
) {
    let git = Layout::of(&restoration.changes);
    let moved_on: HashSet<PathBuf> = left
        .iter()
        .filter_map(|path| git.repository(path))
        .map(Into::into)
        .collect();
    let is_history = |change: &&&Change| {
        git.repository(&change.path)
            .is_some_and(|folder| moved_on.contains(folder))
            && !git.is_object(&change.path)
    };
    let history: Vec<_> = unfinished
        .iter()
        .filter(is_history)
        .map(|change| change.path.0.clone())
        .collect();
    left.extend(history);
}

/// A folder cannot go while it holds a file that is left.
fn leave_parent_folders(left: &mut BTreeSet<PathBuf>, unfinished: &[&Change]) {
    let holders: Vec<PathBuf> = left
        .iter()
        .flat_map(|path| path.ancestors().skip(1))
        .map(Into::into)
        .collect();
    let going: HashSet<_> = unfinished
        .iter()
        .filter(|change| change.before.is_folder())
        .map(|change| &change.path.0)
        .collect();
    left.extend(holders.into_iter().filter(|folder| going.contains(folder)));
}

/// Takes the `left` files out of the restore. The writes to them still stand,
/// so that another undo can take them back.
fn leave_out(
    restoration: &mut Restoration,
    left: &BTreeSet<PathBuf>,
    store: &Store,
    session: &SessionId,
) -> Result<()> {
    let is_left = |change: &Change| left.contains(&change.path.0);
    let mut standing = HashSet::new();
    store.each_event(session, 0, |event| {
        if matches!(&event.body, Body::Write(change) if is_left(change)) {
            standing.insert(event.seq);
        }
    })?;
    restoration.changes.retain(|change| !is_left(change));
    if let Some(undo) = &mut restoration.undo
        && let Body::Undo(restore) = &mut undo.body
    {
        restore.writes.retain(|seq| !standing.contains(seq));
    }
    restoration.events.retain_mut(|(_, body)| {
        if let Body::Undo(restore) = body {
            restore.writes.retain(|seq| !standing.contains(seq));
        }
        if let Body::Undo(restore) | Body::Redo(restore) = body {
            restore.changes.retain(|change| !is_left(change));
        }
        !matches!(body, Body::Write(change) if is_left(change))
    });
    Ok(())
}
