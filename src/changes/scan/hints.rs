//! What a file watcher says may have changed. It is only ever a reason to look.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use notify::event::{AccessKind, AccessMode};
use notify::{EventKind, RecursiveMode, Watcher};

use crate::sync::lock;

/// Beyond this many, everything is looked at.
const MAX_HINTS: usize = 50_000;
const MAX_LAG: Duration = Duration::from_millis(500);
/// With no watcher, everything is looked at this often.
const BLIND_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Pending {
    paths: BTreeSet<PathBuf>,
    has_missed_some: bool,
    /// Of the first and the latest hint.
    times: Option<(Instant, Instant)>,
    marker: Option<PathBuf>,
}

impl Pending {
    /// Returns whether the event is the marker that `Hints::take` waits for.
    fn add(
        &mut self,
        event: notify::Result<notify::Event>,
        marker_folder: &Path,
        is_wanted: impl Fn(&Path) -> bool,
    ) -> bool {
        let has_missed_some =
            event.as_ref().map_or(true, notify::Event::need_rescan) || self.paths.len() > MAX_HINTS;
        let paths = event.map(|event| event.paths).unwrap_or_default();
        let (markers, mut paths): (Vec<_>, Vec<_>) = paths
            .into_iter()
            .partition(|path| path.starts_with(marker_folder));
        paths.retain(|path| is_wanted(path));
        if has_missed_some || !paths.is_empty() {
            let now = Instant::now();
            self.times = Some((self.times.map_or(now, |(first, _)| first), now));
        }
        if has_missed_some {
            self.has_missed_some = true;
        } else {
            self.paths.extend(paths);
        }
        self.marker
            .take_if(|awaited| markers.contains(awaited))
            .is_some()
    }
}

fn is_read(event: &notify::Result<notify::Event>) -> bool {
    match event.as_ref().map(|event| event.kind) {
        Ok(EventKind::Access(access)) => access != AccessKind::Close(AccessMode::Write),
        _ => false,
    }
}

fn start_watcher<'a>(
    on_event: impl notify::EventHandler,
    folders: impl Iterator<Item = &'a Path>,
) -> notify::Result<notify::RecommendedWatcher> {
    let config = notify::Config::default().with_follow_symlinks(false);
    let mut watcher = notify::RecommendedWatcher::new(on_event, config)?;
    for folder in folders {
        watcher.watch(folder, RecursiveMode::Recursive)?;
    }
    Ok(watcher)
}

pub struct Hints {
    pending: Arc<(Mutex<Pending>, Condvar)>,
    /// None if there are too many folders to watch.
    watcher: Option<notify::RecommendedWatcher>,
    /// A file made here is reported after all that came before it.
    markers: tempfile::TempDir,
    taken: Instant,
}

impl Hints {
    pub fn watch(
        roots: &[PathBuf],
        private: &Path,
        is_wanted: impl Fn(&Path) -> bool + Send + 'static,
    ) -> std::io::Result<Self> {
        let pending = Arc::<(Mutex<Pending>, Condvar)>::default();
        let markers = tempfile::tempdir_in(private)?;
        let shared = pending.clone();
        let own = markers.path().to_owned();
        let on_event = move |event| {
            let (pending, marker_seen) = &*shared;
            if is_read(&event) {
                return;
            }
            if lock(pending).add(event, &own, &is_wanted) {
                marker_seen.notify_all();
            }
        };
        let folders = roots
            .iter()
            .map(PathBuf::as_path)
            .filter(|root| root.exists());
        let watcher = start_watcher(on_event, folders.chain([markers.path()]));
        Ok(Self {
            pending,
            watcher: watcher.ok(),
            markers,
            taken: Instant::now(),
        })
    }

    pub fn is_blind(&self) -> bool {
        self.watcher.is_none()
    }

    /// Whether something is waiting that `is_urgent`, or that has been left alone for `quiet`.
    pub fn are_due(&self, quiet: Duration, is_urgent: impl Fn(&Path) -> bool) -> bool {
        let pending = lock(&self.pending.0);
        let is_due = |(first, last): (Instant, Instant)| {
            last.elapsed() > quiet || first.elapsed() > BLIND_EVERY
        };
        self.is_blind() && self.taken.elapsed() > BLIND_EVERY
            || pending.times.is_some_and(is_due)
            || pending.paths.iter().any(|path| is_urgent(path))
    }

    /// All that has changed up to now, or None if that is not known.
    pub fn take(&mut self) -> Option<BTreeSet<PathBuf>> {
        self.taken = Instant::now();
        if self.is_blind() {
            return None;
        }
        let mut pending = lock(&self.pending.0);
        let marker = tempfile::NamedTempFile::new_in(self.markers.path()).ok()?;
        pending.marker = Some(marker.path().into());
        let waited = self
            .pending
            .1
            .wait_timeout_while(pending, MAX_LAG, |pending| pending.marker.is_some());
        let Pending {
            paths,
            has_missed_some,
            marker,
            ..
        } = std::mem::take(&mut *waited.unwrap_or_else(PoisonError::into_inner).0);
        (!has_missed_some && marker.is_none()).then_some(paths)
    }
}
