//! Finishes a restore that a crash interrupted. The user may have gone on working in the meantime.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::capture::Version;
use super::git::Layout;
use super::restore::{Restoration, Writer};
use super::{in_use, locked, sqlite};
use crate::error::{Context, Result};
use crate::event::{Body, Change, FileState, SessionId};
use crate::os::Probe;
use crate::timeline::Store;

/// Returns the files that it had to leave, as they have been changed or opened since.
pub fn resume(store: &Store, session: &SessionId, probe: Probe) -> Result<BTreeSet<PathBuf>> {
    let Some(mut restoration) = store.unfinished_restore::<Restoration>(session)? else {
        return Ok(BTreeSet::new());
    };
    let writer = Writer::new(&store.blobs, session);
    let left = out_of_reach(&restoration, &writer, store, probe)?;
    if !left.is_empty() {
        for change in restoration
            .changes
            .iter()
            .filter(|change| left.contains(&change.path.0))
        {
            writer.remove_draft(change);
        }
        leave_out(&mut restoration, &left, store, session)?;
    }
    let written = writer.write_the_rest(&restoration.changes);
    match restoration.conclude(written, store, session) {
        Ok(()) => Ok(left),
        // Once it has been taken back, it is no concern of the command at hand.
        Err(_) if store.unfinished_restore::<Restoration>(session)?.is_none() => {
            Ok(BTreeSet::new())
        }
        Err(error) => Err(error),
    }
}

fn out_of_reach(
    restoration: &Restoration,
    writer: &Writer,
    store: &Store,
    probe: Probe,
) -> Result<BTreeSet<PathBuf>> {
    let mut unfinished = Vec::new();
    let mut left = BTreeSet::new();
    for change in restoration.changes.iter().filter(|change| change.is_kept()) {
        let now = writer
            .look(&change.path)
            .context(format_args!("cannot read {}", change.path.display()))?;
        if now != change.after && !(now.is_folder() && change.after.is_folder()) {
            unfinished.push(change);
            if now != change.before && now != FileState::Absent && !now.is_folder() {
                left.insert(change.path.0.clone());
            }
        }
    }
    let in_use = in_use::find(unfinished.iter().map(|change| &*change.path), probe);
    left.extend(in_use.into_iter().map(|writer| writer.path.0));

    let planned: HashSet<&Path> = restoration
        .changes
        .iter()
        .map(|change| &*change.path)
        .collect();
    let is_new = |path: &Path| {
        let about =
            locked::metadata(path).filter(|about| about.len() > 0 && !planned.contains(path));
        about
            .zip(restoration.began)
            .is_some_and(|(about, began)| Version::of(&about).modified > began)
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

    // A folder that holds one of these cannot go.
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
    Ok(left)
}

/// The writes to those files still stand, so that another undo can take them back.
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
