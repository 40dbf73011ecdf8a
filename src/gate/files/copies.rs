//! Files of which a program gets a changed copy: settings with chiton's hooks added, and files with their
//! secrets left out.

use std::path::Path;
use std::sync::Arc;

use crate::calls::Origin;
use crate::error::Result;
use crate::event::{Access, Finding, Severity};
use crate::gate::context::Context;
use crate::gate::logins::Logins;
use crate::policy::document::read_small;
use crate::policy::{Ruling, programs, startup};

const MAX_RECORD_BYTES: u64 = 64 << 20;

pub struct Copies {
    context: Arc<Context>,
    pub logins: Logins,
}

impl Copies {
    pub fn new(context: Arc<Context>) -> Result<Self> {
        Ok(Self {
            logins: Logins::new(&context.policy)?,
            context,
        })
    }

    pub fn report_unsaved_logins(&self) {
        for lent in self.logins.0.iter().filter(|lent| lent.is_unsaved()) {
            let detail = format!(
                "the agent logged in, and did not save that in {}",
                lent.credential.name
            );
            let evidence =
                vec!["It got stand-ins, which end with the session. Log in outside chiton.".into()];
            let finding = Finding::new("log-in-not-saved", Severity::Low, detail, evidence);
            self.context.recorder.note_finding_once(None, finding);
        }
    }

    /// What `origin` finds in a file, where that is not what is on disk.
    pub fn amended(&self, origin: &Origin, path: &Path) -> Option<Vec<u8>> {
        let Context {
            policy, recognizer, ..
        } = &*self.context;
        if let Some(login) = self.logins.in_file(path) {
            return Some(login.copy());
        }
        if let Some(text) = policy
            .tokenless_copy(path)
            .or_else(|| self.of_startup_file(origin, path))
        {
            return Some(text.into());
        }
        if let Some(cache) = policy.toolchains.recorded_in(path) {
            let text = String::from_utf8(read_small(path, MAX_RECORD_BYTES).ok()?).ok()?;
            return Some(cache.shown_inside(&text).into());
        }
        let recognizer = recognizer.as_ref().filter(|_| origin.is_agent())?;
        recognizer
            .amended(path)
            .or_else(|| policy.inherited.amended(path))
    }

    /// New content for a file, without what `amended` added.
    pub fn unamended(&self, path: &Path, content: Vec<u8>) -> Vec<u8> {
        let content = self.context.policy.toolchains.kept_on_disk(path, content);
        match &self.context.recognizer {
            Some(recognizer) => recognizer.unamended(path, content),
            None => content,
        }
    }

    /// Whether some program could get a copy of this file that every program may read.
    pub fn may_amend(&self, path: &Path) -> bool {
        let Context {
            policy, recognizer, ..
        } = &*self.context;
        policy.inherited.amended(path).is_some()
            || self.logins.in_file(path).is_some()
            || policy.startup.is_systems(path)
            || policy.files.is_tokenless(path)
            || recognizer
                .as_ref()
                .is_some_and(|recognizer| recognizer.amended(path).is_some())
    }

    /// Whether `origin` is a shell that gets only the aliases and functions of this file.
    pub fn gives_definitions(&self, origin: &Origin, path: &Path) -> bool {
        let Context { policy, calls, .. } = &*self.context;
        if !policy.startup.is_users(path) || !is_shell(origin) {
            return false;
        }
        let access = Access::read(path);
        matches!(policy.files.read(path, true), Ruling::Ask(_))
            && policy.limiting_rule(&access).is_none()
            && !self
                .context
                .is_allowed(calls.owner(origin, &access), &access, false)
    }

    fn of_startup_file(&self, origin: &Origin, path: &Path) -> Option<String> {
        let policy = &self.context.policy;
        if policy.startup.is_systems(path) && is_shell(origin) {
            return startup::keeping_path(path);
        }
        self.gives_definitions(origin, path)
            .then(|| startup::definitions_in(policy, path))
    }
}

/// A login shell has a `-` before its name.
fn is_shell(origin: &Origin) -> bool {
    programs::is_shell(origin.program().trim_start_matches('-'))
}
