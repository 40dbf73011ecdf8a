//! Forks: copies of a workspace in which an agent works, and whose result is merged or discarded.

mod compare;
mod merge;
mod relocate;
mod settle;

use std::collections::BTreeMap;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use super::tree::Progress;
pub use merge::{Merge, Part};
pub use settle::{Choice, Sides};

use super::planned::Planned;
use super::planner::Planner;
use super::restorer::Restorer;
use super::{git, tree};
use crate::error::{Context, Result};
use crate::event::{Body, CallId, Change, Event, FilePath, FileState, SessionId, Stamp};
use crate::policy::{Level, Policy};
use crate::timeline::{Fork, SessionInfo, Store};

/// What a fork started from.
#[derive(Serialize, Deserialize)]
struct Base {
    /// By relative path, outside `.git`.
    paths: BTreeMap<FilePath, StartState>,
    /// The commits that its repositories' refs started at, or that a merge has brought.
    heads: Vec<String>,
    /// The session of each merge, with what it took of each path of the original.
    merges: Vec<(SessionId, BTreeMap<FilePath, FileState>)>,
    /// When the last merge ended.
    #[serde(default)]
    merged: Option<jiff::Timestamp>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
enum StartState {
    /// The stamps of the original and of the copy. The content is not stored, so that forking costs no more than the copy.
    Copied(Stamp, Stamp),
    Known(FileState),
}

/// What a fork of this workspace is a copy of: the workspace, or the repository around it.
pub fn origin_of(policy: &Policy) -> &Path {
    policy
        .files
        .repository_top()
        .unwrap_or(&policy.places.workspace)
}

/// The right to fork a workspace or to merge into it. Others wait until it is dropped.
pub struct Turn {
    _lock: std::fs::File,
}

impl Turn {
    pub fn take(store: &Store, origin: &Path, on_wait: impl FnOnce()) -> Result<Self> {
        let name = blake3::hash(origin.as_os_str().as_encoded_bytes()).to_hex();
        let path = store.run_folder().join(format!("fork-{name:.16}"));
        let take = || {
            let lock = std::fs::File::create(&path)?;
            if lock.try_lock().is_err() {
                on_wait();
                lock.lock()?;
            }
            std::io::Result::Ok(Self { _lock: lock })
        };
        take().context(format_args!("cannot lock {}", path.display()))
    }
}

/// Copies the workspace, or the repository around it.
/// With `from`, the copy is put back to how that call left things.
pub fn create(
    store: &Store,
    policy: &Policy,
    name: &str,
    from: Option<(&SessionInfo, CallId)>,
    progress: &mut dyn FnMut(Progress),
) -> Result<Fork> {
    let places = &policy.places;
    let origin = origin_of(policy);
    let make_folder = || {
        std::fs::DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&places.forks)?;
        tempfile::Builder::new()
            .prefix("")
            .suffix(&format!("-{name}"))
            .tempdir_in(&places.forks)
    };
    let folder = make_folder().context(format_args!(
        "cannot make a folder in {}",
        places.forks.display()
    ))?;
    let root = folder
        .path()
        .join(origin.file_name().unwrap_or("project".as_ref()));
    let fork = Fork {
        root: (&root).into(),
        origin: origin.into(),
        is_merged: false,
    };
    // A rule that hides a path by its full name would not hide its copy.
    let is_hidden = |path: &Path| policy.judge_read(path, false).level == Level::Deny;
    if let Err(error) = fill(store, &fork, from, &is_hidden, progress) {
        let _ = tree::remove(folder.path());
        return Err(error);
    }
    let _ = folder.keep();
    Ok(fork)
}

/// Makes the copy, and records what it started from.
fn fill(
    store: &Store,
    fork: &Fork,
    from: Option<(&SessionInfo, CallId)>,
    is_hidden: &dyn Fn(&Path) -> bool,
    progress: &mut dyn FnMut(Progress),
) -> Result<()> {
    let mut paths = BTreeMap::<FilePath, StartState>::new();
    for mut file in git::copy_tree(&fork.origin, &fork.root, is_hidden, progress)? {
        let copy = fork.root.join(&file.name);
        // One that cannot be changed still leads to the original, which the sandbox guards.
        if relocate::point_at_fork(&copy, &fork.origin, &fork.root).unwrap_or(false) {
            file.copy = Stamp::at(&copy).unwrap_or(file.copy);
        }
        paths.insert(
            file.name.into(),
            StartState::Copied(file.original, file.copy),
        );
    }
    if let Some((session, call)) = from {
        for change in rewind(store, fork, session, call)? {
            if change.git_folder().is_none()
                && let Ok(name) = change.path.strip_prefix(&*fork.root)
            {
                paths.insert(name.into(), StartState::Known(change.after));
            }
        }
    }
    let mut heads = Vec::new();
    for name in paths.keys() {
        let folder = fork.root.join(&name.0);
        if git::has_repository(&folder)
            && let Ok(found) = git::heads(&folder)
        {
            heads.extend(found.into_values());
        }
    }
    // A change within the same tick of the clock would leave a file's stamp as it is.
    std::thread::sleep(Duration::from_millis(20));
    store.forks().save(
        fork,
        &Base {
            paths,
            heads,
            merges: Vec::new(),
            merged: None,
        },
    )
}

fn changes_of(event: &Event) -> &[Change] {
    match &event.body {
        Body::Write(change) => std::slice::from_ref(change),
        Body::Undo(restore) | Body::Redo(restore) => &restore.changes,
        _ => &[],
    }
}

/// Gives each path that an agent has changed the state that it had after `call`.
fn rewind(store: &Store, fork: &Fork, session: &SessionInfo, call: CallId) -> Result<Vec<Change>> {
    let own = store.events(&session.id)?;
    super::undo::check_call(call, &own)?;
    let later = store
        .changes_in(&session.workspace)?
        .into_iter()
        .filter(|event| event.time >= session.started)
        .collect::<Vec<_>>();
    let mut states = BTreeMap::new();
    states.extend(
        later
            .iter()
            .flat_map(changes_of)
            .rev()
            .map(|change| (&change.path, &change.before)),
    );
    let up_to_call = own
        .iter()
        .filter(|event| event.call.is_some_and(|id| id <= call));
    states.extend(
        up_to_call
            .flat_map(changes_of)
            .map(|change| (&change.path, &change.after)),
    );

    let mut planner = Planner::new(&store.blobs, &fork.root);
    let mut planned = Vec::new();
    for (path, state) in states {
        let Some(path) = path
            .strip_prefix(&*fork.origin)
            .ok()
            .map(|name| fork.root.join(name))
        else {
            continue;
        };
        let change = Change {
            path: (&path).into(),
            before: planner.snapshotter().state_or_not_kept(&path),
            after: with_links_moved(state, &fork.origin, &fork.root),
        };
        let is_needed_object = planner.git.is_object(&path) && change.before != FileState::Absent;
        if !is_needed_object {
            planned.push(change);
        }
    }
    planner.proposal.files = Planned::of(planned);
    planner.proposal.check_folders();
    planner.proposal.files.retain(|file| {
        !planner
            .proposal
            .conflicts
            .keys()
            .any(|conflict| file.path.starts_with(conflict))
    });
    let changes = planner.take_changes(&|_| true);
    Restorer::new(&store.blobs, &session.id).write_all(&changes)?;
    Ok(changes)
}

/// A state whose hard links are below `to` instead of `from`.
fn with_links_moved(state: &FileState, from: &Path, to: &Path) -> FileState {
    let mut state = state.clone();
    if let FileState::File { links, .. } = &mut state {
        links.0 = links
            .0
            .iter()
            .filter_map(|name| Some(to.join(name.strip_prefix(from).ok()?).into()))
            .collect();
    }
    state
}

/// Deletes the copy. Its sessions stay on the timeline.
pub fn discard(store: &Store, fork: &Fork) -> Result<()> {
    if let Some(folder) = fork.root.parent()
        && folder.exists()
    {
        tree::remove(folder).context(format_args!("cannot delete {}", fork.root.display()))?;
    }
    store.forks().forget(fork)
}
