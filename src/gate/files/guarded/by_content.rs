//! Which changes to a guarded file pass with no ask.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use super::content::{KnownContent, MAX_VETTED_BYTES, Version, approved_for, is_executable};
use super::removals::{Removal, Removals, goes_with};
use crate::approvals::Question;
use crate::calls::Origin;
use crate::event::CallId;
use crate::gate::context::Context;
use crate::gate::files::intent::Intent;
use crate::os;
use crate::policy::Edit;

pub struct ContentGuard {
    context: Arc<Context>,
    pub known: Arc<KnownContent>,
    pub removals: Removals,
}

/// False for a symlink, a special file, and a very large one.
pub fn is_vettable(path: &Path) -> bool {
    os::metadata(path)
        .ok()
        .is_none_or(|found| found.is_dir() || found.is_file() && found.len() <= MAX_VETTED_BYTES)
}

impl ContentGuard {
    pub fn new(context: Arc<Context>) -> Self {
        Self {
            known: Arc::new(KnownContent::new(context.clone())),
            removals: Removals::default(),
            context,
        }
    }

    pub fn lets_pass(&self, intent: &Intent, role: &Path) -> bool {
        let path = &intent.path;
        let present = self.known.remember(path, role);
        match intent.edit {
            Edit::Replace { new, .. } => {
                self.known.holds(path, role, new, intent.mode.unwrap_or(0))
            }
            Edit::Content => intent.is_draft || self.has_role(intent.from.as_deref(), role),
            Edit::Remove => path.is_dir() || present.is_some() && self.removals.has_room(),
            Edit::Folder => present.is_none() && !self.removals.contains(path),
            Edit::Metadata => {
                intent.is_cosmetic
                    || intent
                        .mode
                        .is_some_and(|mode| self.may_have_mode(path, role, present, mode))
            }
            Edit::Symlink { .. } => false,
        }
    }

    /// Whether the user has said yes to this change, or is going to be asked if it matters.
    pub fn has_own_ask(&self, intent: &Intent) -> bool {
        match intent.edit {
            Edit::Replace { new, .. } => self.known.is_approved(&intent.path, new),
            _ => intent.is_draft,
        }
    }

    fn has_role(&self, path: Option<&Path>, role: &Path) -> bool {
        path.and_then(|path| self.context.policy.files.role(path))
            .as_deref()
            == Some(role)
    }

    /// A file that its owner cannot read or run is turned off, and one that anybody can write is unguarded.
    fn may_have_mode(&self, path: &Path, role: &Path, present: Option<Version>, mode: u32) -> bool {
        let Ok(old) = os::metadata(path).map(|found| found.mode()) else {
            return false;
        };
        let may_run = |version: Version| {
            is_executable(old)
                || !is_executable(mode)
                || self.known.holds(path, role, &version.bytes, mode)
        };
        old & !mode & 0o500 == 0 && mode & !old & 0o002 == 0 && present.is_none_or(may_run)
    }

    /// For a change that passed by `lets_pass` alone.
    pub fn note_passing(
        &self,
        origin: &Origin,
        call: Option<CallId>,
        intent: &Intent,
        role: &Path,
    ) {
        let path = &intent.path;
        match (intent.edit, Version::at(path)) {
            (Edit::Remove, Some(version)) => {
                let is_moved = self.has_role(intent.to.as_deref(), role);
                self.removals.add(Removal {
                    path: path.clone(),
                    version,
                    origin: origin.clone(),
                    call,
                    since: Instant::now(),
                    goes_with: goes_with(path, role, is_moved, &self.context.policy.files),
                });
            }
            (Edit::Content | Edit::Replace { .. }, None) => {
                let from = intent
                    .from
                    .as_deref()
                    .filter(|from| self.context.policy.files.role(from).is_some());
                self.removals.will_make(path, from);
            }
            _ => {}
        }
    }

    /// Makes the answer to `question` hold for this content, and for no other.
    pub fn about(&self, question: Question, path: &Path, role: &Path, new: &[u8]) -> Question {
        let known = self.known.clone();
        let is_temp = approved_for(path) != path;
        let (path, role, new) = (path.to_owned(), role.to_owned(), new.to_owned());
        Question {
            consequence: is_temp.then(|| "lets this content take any name in that folder".into()),
            is_about_content: true,
            on_approval: Some(Arc::new(move || known.approve(&path, &role, &new))),
            ..question
        }
    }
}
