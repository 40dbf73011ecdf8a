//! Recovery for the back ends that scan.

use std::collections::{BTreeSet, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::Timestamp;

use crate::changes::scan::{Interest, Scanner, summary};
use crate::changes::version::Version;
use crate::error::Result;
use crate::event::{Body, CallId, Change, Ending, FileState, SessionId};
use crate::policy::StoreLimits;
use crate::timeline::{ScanScope, Store};

/// Records what changed after the last scan of a session that died. The caller holds the session.
/// What changed after its sandbox `ended` is a call of its own, which undo leaves unless it is named.
pub fn rescan(store: &Store, session: &SessionId, ended: Option<Timestamp>) -> Result<()> {
    let Some(ScanScope {
        workspace,
        unversioned,
    }) = store.baselines().scanned_by(session)?
    else {
        return Ok(());
    };
    let interest = move |path: &Path| {
        if unversioned.iter().any(|top| **top == *path) {
            Interest::None
        } else {
            Interest::Kept
        }
    };
    let mut scanner = Scanner::load(
        store,
        &workspace,
        vec![workspace.0.clone()],
        StoreLimits::default(),
        Arc::new(interest),
    )?;
    let changes = scanner.scan(store, None, &mut |_, _| {})?;
    let (late, early) = split_late(changes, ended);
    append_as_call(store, session, early, false, &workspace)?;
    append_as_call(store, session, late, true, &workspace)?;
    scanner.save(store)?;
    store.baselines().end_scanning(session)
}

/// The changes that came after the sandbox `ended`, and then the others.
fn split_late(changes: Vec<Change>, ended: Option<Timestamp>) -> (Vec<Change>, Vec<Change>) {
    // A folder that was moved in brings files with their old times.
    let is_late = |change: &&Change| {
        let version = Version::at(&change.path)
            .filter(|_| !(change.before.is_folder() && change.after.is_folder()));
        version
            .zip(ended)
            .is_some_and(|(version, ended)| version.changed > ended)
    };
    let late: BTreeSet<PathBuf> = changes
        .iter()
        .filter(is_late)
        .map(|change| change.path.0.clone())
        .collect();
    let is_below_late = |change: &Change| change.path.ancestors().any(|path| late.contains(path));
    let arrived: HashSet<_> = changes
        .iter()
        .filter(|change| is_below_late(change))
        .filter_map(|change| change.after.blob().cloned())
        .collect();
    let was_moved = |change: &Change| {
        change.after == FileState::Absent
            && change
                .before
                .blob()
                .is_some_and(|blob| arrived.contains(blob))
    };
    changes
        .into_iter()
        .partition(|change| is_below_late(change) || was_moved(change))
}

fn append_as_call(
    store: &Store,
    session: &SessionId,
    changes: Vec<Change>,
    between_calls: bool,
    workspace: &Path,
) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let last = store
        .events(session)?
        .iter()
        .filter_map(|event| event.call)
        .max();
    let call = CallId(last.map_or(1, |last| last.0 + 1));
    let paths = changes.iter().map(|change| change.path.clone()).collect();
    let head = [
        Body::Call {
            tool: "scan".into(),
            summary: summary(&changes, workspace),
            unannounced: true,
            access: None,
        },
        Body::Uncertain {
            paths,
            between_calls,
            shared: false,
        },
    ];
    let bodies = head
        .into_iter()
        .chain(changes.into_iter().map(Body::Write))
        .chain([Body::CallEnd(Ending::DONE)]);
    store.append(
        session,
        &bodies.map(|body| (Some(call), body)).collect::<Vec<_>>(),
    )
}
