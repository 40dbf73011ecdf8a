//! Files that the agent opens to read.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::asks::{APPROVING, Reach};
use super::{Gate, Origin, Refusal, Ruling, State, Waiting};
use crate::event::{Access, Body, CallId};
use crate::policy::rules::RuleAction;
use crate::policy::{Judgement, SECRET, Verdict, Zone, is_beneath, temp_entry};

/// Beyond this many events, reads wait for the store to catch up.
const MAX_BACKLOG: usize = 16_384;
const SEARCHERS: [&str; 12] = [
    "grep", "egrep", "fgrep", "rg", "ugrep", "ag", "ack", "find", "bfs", "fd", "du", "tree",
];

/// So that what the agent then prints or passes on is redacted.
fn learn_secrets_in(file: &Path) {
    let content = crate::policy::document::read_small(file, 64 << 10).unwrap_or_default();
    for (name, value) in String::from_utf8_lossy(&content)
        .lines()
        .filter_map(|line| line.split_once(['=', ':']))
    {
        let [name, value] =
            [name, value].map(|text| text.trim_matches([' ', '\t', '"', '\'', ',']));
        crate::event::secrets::learn_variable(name, value);
    }
}

impl Gate {
    /// What a rule says of `access`, if that is to ask or to deny.
    pub(super) fn limiting_rule(&self, access: &Access) -> Option<Verdict> {
        self.policy
            .rules
            .about(access)
            .filter(|rule| rule.action() != RuleAction::Allow)
            .map(|rule| Judgement::from(&*rule).into())
    }

    fn read_verdict(&self, path: &Path, access: &Access, in_call: bool) -> Verdict {
        match (
            self.limiting_rule(access),
            self.policy.files.read(path, in_call),
        ) {
            (Some(denied @ Verdict::Deny(_)), _) | (_, denied @ Verdict::Deny(_)) => denied,
            _ if self.is_secret(path) => Verdict::Ask(SECRET.into()),
            (None, Verdict::Ask(_)) if self.temp.may_change(path, &self.store) => Verdict::Allow,
            (by_rule, by_default) => by_rule.unwrap_or(by_default),
        }
    }

    /// Whether the agent cannot change what is at this path, short of an approval.
    pub fn is_beyond_the_agent(&self, path: &Path) -> bool {
        let is_anothers = |entry: &Path| {
            entry
                .symlink_metadata()
                .is_ok_and(|found| found.uid() != rustix::process::geteuid().as_raw())
        };
        self.policy.files.zone(path) == Zone::Outside && temp_entry(path).is_none_or(is_anothers)
    }

    /// Whether every read of this path passes, and leaves no record, whoever makes it.
    pub fn ignores_reads_of(&self, path: &Path) -> bool {
        let access = Access::read(path);
        self.is_beyond_the_agent(path)
            && self.policy.rules.about(&access).is_none()
            && self.read_verdict(path, &access, true) == Verdict::Allow
            && self.policy.inherited.wall(&access).is_none()
            && self.policy.inherited.amended(path).is_none()
            && !self.policy.startup.is_systems(path)
            && !self.policy.files.is_tokenless(path)
            && self
                .recognizer
                .as_ref()
                .is_none_or(|recognizer| recognizer.amended(path).is_none())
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
            let mut state = self.state();
            if state.backlog.len() > MAX_BACKLOG {
                self.await_record(state, waiting)?;
                continue;
            }
            let ruling = self.rule_on_read(&mut state, origin, path, is_folder);
            let owner = state.calls.owner(origin, &Access::read(path));
            drop(state);
            if self.trouble().is_some() {
                self.await_record(self.state(), waiting)?;
            }
            if self.follow(ruling, waiting)? {
                return if is_folder {
                    Ok(())
                } else {
                    self.trace_use(origin, owner, path, false)
                };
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
        // ssh tries its key files before it turns to the agent.
        let is_key_probe = || {
            self.policy.ssh_agent.is_some()
                && origin.program() == "ssh"
                && is_beneath(path, &self.policy.places.home.join(".ssh"))
        };
        let is_probe = || (files.is_quiet(path) || is_key_probe()) && !origin.names(path);
        if self.shows_helpers_values(origin, path) {
            return Ruling::Refuse(Refusal::Missing);
        }
        let verdict = self.read_verdict(path, &access, !origin.is_agent() || owner.is_some());
        let reason = match self.within_walls(state, origin, &access, verdict) {
            Verdict::Allow
                if is_folder
                    || !is_beneath(path, &self.policy.places.workspace)
                        && !self.policy.rules.allow(&access) =>
            {
                return Ruling::Pass;
            }
            Verdict::Allow if !is_beneath(path, &self.policy.places.workspace) => {
                return self.pass_granted_read(state, origin, owner, path);
            }
            Verdict::Allow => return self.pass_read(state, origin, owner, path),
            Verdict::Deny(_) if is_probe() => return Ruling::Refuse(Refusal::Missing),
            Verdict::Deny(reason) => return state.refuse(owner, access, &reason),
            Verdict::Ask(_) if self.gets_definitions(state, origin, path) => return Ruling::Pass,
            Verdict::Ask(_)
                if self.limiting_rule(&access).is_none()
                    && self.is_named_for(origin, owner.is_some(), path) =>
            {
                if !is_folder {
                    learn_secrets_in(path);
                }
                return self.pass_read(state, origin, owner, path);
            }
            Verdict::Ask(_) if is_folder && self.is_public_folder(path) => return Ruling::Pass,
            Verdict::Ask(_) if self.is_allowed(state, owner, &access, self.is_secret(path)) => {
                return self.pass_granted_read(state, origin, owner, path);
            }
            Verdict::Ask(_) if is_probe() => return Ruling::Refuse(Refusal::Missing),
            Verdict::Ask(reason) => reason,
        };
        let is_search = SEARCHERS.contains(&&*origin.program())
            || origin.argv.get(1).is_some_and(|word| word == "grep");
        if is_search && !origin.names(path) {
            return state.refuse(
                owner,
                access,
                &format!("{reason}, and a search came across it"),
            );
        }
        if self.is_own_business(origin, owner) {
            return state.refuse(None, access, &format!("{reason}, and {}", super::UNASKED));
        }
        let reach = if reason == SECRET {
            Reach::NamedEffect
        } else {
            Reach::Effect
        };
        let reason = if is_folder {
            format!("{reason}{APPROVING} opens the whole folder")
        } else {
            reason
        };
        let call = self.call_for(state, origin, &access);
        let is_allowed = self.is_allowed(state, Some(call), &access, reach == Reach::NamedEffect);
        match if is_allowed {
            Ruling::Pass
        } else {
            self.ask_about_path(state, self.question(call, origin, access, reason, reach))
        } {
            Ruling::Pass => self.pass_granted_read(state, origin, Some(call), path),
            ruling => ruling,
        }
    }

    /// Listing `/dev` or `/var/tmp` gives nothing of the user's away.
    fn is_public_folder(&self, path: &Path) -> bool {
        (path.components().count() <= 2 || path == Path::new("/dev/pts") || self.is_temp(path))
            && path != self.policy.places.home
    }

    fn pass_granted_read(
        &self,
        state: &mut State,
        origin: &Origin,
        owner: Option<CallId>,
        path: &Path,
    ) -> Ruling {
        self.secrets.release(path);
        let is_secret_elsewhere = || {
            self.policy.files.is_secret_elsewhere(path)
                && self.policy.tokenless_copy(path).is_none()
        };
        if self.is_secret(path) || is_secret_elsewhere() {
            learn_secrets_in(path);
            self.mark_secret_read(state, path);
        }
        self.pass_read(state, origin, owner, path)
    }

    fn pass_read(
        &self,
        state: &mut State,
        origin: &Origin,
        owner: Option<CallId>,
        path: &Path,
    ) -> Ruling {
        let is_housekeeping =
            self.is_own_business(origin, owner) && is_beneath(path, &self.policy.places.workspace);
        let is_news = !is_housekeeping
            && self.policy.files.watch_reads
            && memchr::memmem::find(path.as_os_str().as_encoded_bytes(), b"/.git/").is_none()
            && path.file_name().is_none_or(|name| name != ".git");
        // Keyed apart from a refusal of the same path, which a later grant may follow.
        if is_news && state.seen.is_new((owner, path.as_os_str())) {
            state.note(owner, Body::Read { path: path.into() });
        }
        Ruling::Pass
    }
}
