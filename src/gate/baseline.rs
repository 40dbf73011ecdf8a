//! For the back ends that see no write: the state of the files that later scans are compared with.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::files::classifier::Classifier;
use crate::changes::scan::{Hints, Interest, Scanner};
use crate::error::{Context, Result};
use crate::event::text::short_path;
use crate::event::{Access, FilePath, FileState};
use crate::policy::{Policy, Zone};
use crate::sync::lock;
use crate::timeline::Store;

const MAX_LISTED: usize = 1000;

pub struct Baseline {
    pub(super) scanner: Scanner,
    pub(super) hints: Hints,
    /// The unversioned folders that have been met.
    pub(super) skipped: Arc<std::sync::Mutex<Vec<FilePath>>>,
}

impl Baseline {
    /// `progress` hears how many paths of how many have been saved.
    pub fn take(
        policy: &Policy,
        store: &Store,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        let files = policy.files.clone();
        let instructions = policy.lineage.instructions.clone();
        let skipped = Arc::<std::sync::Mutex<Vec<FilePath>>>::default();
        let met = skipped.clone();
        let cache = policy.places.cache.clone();
        let interest = move |path: &Path| {
            if files.forbidden(path, false).is_some() || path.starts_with(&cache) {
                Interest::None
            } else if files.zone(path) == Zone::State {
                if files.is_vetted(path) || instructions.contains(path) {
                    Interest::Kept
                } else {
                    Interest::Passage
                }
            } else if files.is_unversioned(path) {
                let mut met = lock(&met);
                if met.len() < MAX_LISTED && !met.iter().any(|top| path.starts_with(&top.0)) {
                    met.push(path.into());
                }
                Interest::None
            } else {
                Interest::Kept
            }
        };
        let roots = policy
            .confinement(&policy.places.workspace, Vec::new())?
            .write;
        let mut scanner = Scanner::load(
            store,
            &policy.places.workspace,
            roots,
            policy.limits,
            Arc::new(interest),
        )?;
        let interest = scanner.interest.clone();
        let is_wanted = move |path: &Path| {
            matches!(interest(path), Interest::Kept)
                || interest(path) == Interest::Passage && path.is_dir()
        };
        let hints = Hints::watch(&scanner.roots, &store.run_folder(), is_wanted)
            .context("cannot watch the workspace")?;
        scanner.scan(store, None, progress)?;
        scanner.save(store).map(|()| Self {
            scanner,
            hints,
            skipped,
        })
    }

    /// The files that ask before a read, where that can be asked.
    pub fn secrets(&self, policy: &Policy) -> Vec<PathBuf> {
        let mut classifier = Classifier::default();
        let is_secret = |path: &&Path| {
            classifier.is_secret(path, &policy.files)
                && !policy.rules.allow_by_name(&Access::read(path))
        };
        self.scanner
            .files()
            .map(|(path, _)| path)
            .filter(is_secret)
            .map(Into::into)
            .collect()
    }

    /// What the user should know before the agent starts.
    pub fn warnings(&self, workspace: &Path) -> Vec<String> {
        let not_kept = self
            .scanner
            .files()
            .filter_map(|(path, state)| match state {
                FileState::NotKept { why, .. } => Some((short_path(path, workspace), why)),
                _ => None,
            });
        let (names, reasons): (Vec<_>, Vec<_>) = not_kept.unzip();
        let unsaved = reasons.first().map(|why| {
            format!(
                "a change to {} could not be undone: {why}",
                crate::event::text::some_of(&names)
            )
        });
        let blind = self.hints.is_blind().then(|| {
            "there are too many folders to watch, so changes show late; raise fs.inotify.max_user_watches"
                .into()
        });
        unsaved.into_iter().chain(blind).collect()
    }
}
