//! Files that the agent opens to read.

use std::path::Path;

use super::asks::Question;
use super::{Gate, Origin, Refusal, Ruling, State, Waiting};
use crate::event::{Access, Body, CallId};
use crate::policy::{Verdict, is_beneath};

const SEARCHERS: [&str; 12] =
    ["grep", "egrep", "fgrep", "rg", "ugrep", "ag", "ack", "find", "bfs", "fd", "du", "tree"];

impl Gate {
    pub(super) fn read_verdict(&self, path: &Path, in_call: bool) -> Verdict {
        match self.policy.files.read(path, in_call) {
            Verdict::Allow if self.is_secret(path) => {
                Verdict::Ask("it may hold secrets, which the model could then see".into())
            }
            Verdict::Ask(_) if self.temp.may_change(path, &self.store) => Verdict::Allow,
            verdict => verdict,
        }
    }

    /// Whether an earlier answer or grant settles `access`.
    pub(super) fn is_granted(&self, state: &State, call: Option<CallId>, access: &Access) -> bool {
        match access {
            Access::Read { path } if self.is_secret(path) => state.is_allowed_exactly(call, access),
            _ => state.is_covered(call, access),
        }
    }

    /// Decides a read of something that exists.
    pub fn read(
        &self,
        origin: &Origin,
        path: &Path,
        is_folder: bool,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        loop {
            // The common read is only noted. It reaches the store with the next batch.
            let ruling = self.rule_on_read(&mut self.state(), origin, path, is_folder);
            match ruling {
                Ruling::Pass => return Ok(()),
                Ruling::Refuse(refusal) => return Err(refusal),
                Ruling::Ask(question) => self.hold(*question, waiting)?,
            }
        }
    }

    pub(super) fn rule_on_read(
        &self,
        state: &mut State,
        origin: &Origin,
        path: &Path,
        is_folder: bool,
    ) -> Ruling {
        let files = &self.policy.files;
        let access = Access::read(path);
        let owner = state.calls.owner(origin, &access);
        let is_probe = || files.is_quiet(path) && !origin.names(path);
        let reason = match self.read_verdict(path, owner.is_some() || origin.branch.is_some()) {
            Verdict::Allow if is_folder || !is_beneath(path, &self.policy.places.workspace) => {
                return Ruling::Pass;
            }
            Verdict::Allow => return self.pass_read(state, owner, path),
            Verdict::Deny(_) if is_probe() => return Ruling::Refuse(Refusal::Missing),
            Verdict::Deny(reason) => return state.refuse(owner, access, &reason),
            Verdict::Ask(_) if is_folder && self.is_public_folder(path) => return Ruling::Pass,
            Verdict::Ask(_) if self.is_granted(state, owner, &access) => {
                return self.pass_granted_read(state, owner, path);
            }
            Verdict::Ask(_) if is_probe() => return Ruling::Refuse(Refusal::Missing),
            Verdict::Ask(reason) => reason,
        };
        let is_search =
            SEARCHERS.contains(&&*origin.program()) || origin.argv.get(1).is_some_and(|word| word == "grep");
        if is_search && !origin.names(path) {
            return state.refuse(owner, access, &format!("{reason}, and a search came across it"));
        }
        if owner.is_none() && self.has_adapter() {
            return state.refuse(None, access, &format!("{reason}, and no tool call asked for it"));
        }
        let reason = if is_folder { format!("{reason}; approving opens the whole folder") } else { reason };
        let call = self.call_for(state, origin, &access);
        match state.ask(Question::about_effect(call, access, reason)) {
            Ruling::Pass => self.pass_granted_read(state, Some(call), path),
            ruling => ruling,
        }
    }

    /// Listing `/dev` or `/var/tmp` gives nothing of the user's away.
    fn is_public_folder(&self, path: &Path) -> bool {
        (path.components().count() <= 2 || path == Path::new("/dev/pts") || self.is_temp(path))
            && path != self.policy.places.home
    }

    fn pass_granted_read(&self, state: &mut State, owner: Option<CallId>, path: &Path) -> Ruling {
        self.secrets.release(path);
        self.pass_read(state, owner, path)
    }

    fn pass_read(&self, state: &mut State, owner: Option<CallId>, path: &Path) -> Ruling {
        let is_housekeeping = owner.is_none() && self.has_adapter();
        let is_news =
            !is_housekeeping && self.policy.files.watch_reads && !path.iter().any(|part| part == ".git");
        // Keyed apart from a refusal of the same path, which a later grant may follow.
        if is_news && state.is_first(owner, Access::Other { what: path.to_string_lossy().into() }) {
            state.note(owner, Body::Read { path: path.into() });
        }
        Ruling::Pass
    }
}
