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
struct Heard {
    paths: BTreeSet<PathBuf>,
    has_missed_some: bool,
    /// Of the first and the latest hint.
    times: Option<(Instant, Instant)>,
    marker: Option<PathBuf>,
}

pub struct Hints {
    heard: Arc<(Mutex<Heard>, Condvar)>,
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
        let heard = Arc::<(Mutex<Heard>, Condvar)>::default();
        let markers = tempfile::tempdir_in(private)?;
        let shared = heard.clone();
        let own = markers.path().to_owned();
        let hear = move |event: notify::Result<notify::Event>| {
            let is_a_read = |kind| matches!(kind, EventKind::Access(access) if access != AccessKind::Close(AccessMode::Write));
            if event.as_ref().is_ok_and(|event| is_a_read(event.kind)) {
                return;
            }
            let mut heard = lock(&shared.0);
            let has_missed_some = event.as_ref().map_or(true, notify::Event::need_rescan)
                || heard.paths.len() > MAX_HINTS;
            let (markers, mut paths): (Vec<_>, Vec<_>) = event
                .into_iter()
                .flat_map(|event| event.paths)
                .partition(|path| path.starts_with(&own));
            paths.retain(|path| is_wanted(path));
            if has_missed_some || !paths.is_empty() {
                heard.times = Some((
                    heard.times.map_or_else(Instant::now, |(first, _)| first),
                    Instant::now(),
                ));
                heard.has_missed_some |= has_missed_some;
                heard
                    .paths
                    .extend(paths.into_iter().filter(|_| !has_missed_some));
            }
            if heard
                .marker
                .take_if(|awaited| markers.contains(awaited))
                .is_some()
            {
                shared.1.notify_all();
            }
        };
        let watcher = notify::RecommendedWatcher::new(
            hear,
            notify::Config::default().with_follow_symlinks(false),
        )
        .and_then(|mut watcher| {
            let mut all = roots
                .iter()
                .map(PathBuf::as_path)
                .filter(|root| root.exists())
                .chain([markers.path()]);
            all.try_for_each(|root| watcher.watch(root, RecursiveMode::Recursive))
                .map(|()| watcher)
        });
        Ok(Self {
            heard,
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
        let heard = lock(&self.heard.0);
        let is_due = |(first, last): (Instant, Instant)| {
            last.elapsed() > quiet || first.elapsed() > BLIND_EVERY
        };
        self.is_blind() && self.taken.elapsed() > BLIND_EVERY
            || heard.times.is_some_and(is_due)
            || heard.paths.iter().any(|path| is_urgent(path))
    }

    /// All that has changed up to now, or None if that is not known.
    pub fn take(&mut self) -> Option<BTreeSet<PathBuf>> {
        self.taken = Instant::now();
        self.watcher.as_ref()?;
        let mut heard = lock(&self.heard.0);
        let marker = tempfile::NamedTempFile::new_in(self.markers.path()).ok()?;
        heard.marker = Some(marker.path().into());
        let waited = self
            .heard
            .1
            .wait_timeout_while(heard, MAX_LAG, |heard| heard.marker.is_some());
        let Heard {
            paths,
            has_missed_some,
            marker,
            ..
        } = std::mem::take(&mut *waited.unwrap_or_else(PoisonError::into_inner).0);
        (!has_missed_some && marker.is_none()).then_some(paths)
    }
}
