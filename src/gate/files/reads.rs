//! The guard on reads.

use std::collections::HashSet;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use super::copies::Copies;
use super::secrets::Secrets;
use super::temp::TempFiles;
use crate::approvals::Question;
use crate::calls::Origin;
use crate::event::{Access, Body, CallId, Reason};
use crate::gate::context::{Context, Refusal, Stop};
use crate::gate::taint::Taint;
use crate::gate::tracer::Tracer;
use crate::policy::effects::{AskScope, ReadFacts, ReadRuling, rule_on_read};
use crate::policy::known::KNOWN;
use crate::policy::{Ruling, Zone, is_beneath, programs, script_run_by, temp_entry};
use crate::sync::{Waiting, lock};

/// Beyond this many queued events, reads wait for the store to catch up.
const MAX_QUEUED: usize = 16_384;

pub struct ReadGuard {
    pub(in crate::gate) context: Arc<Context>,
    pub(in crate::gate) secrets: Arc<Secrets>,
    pub(in crate::gate) temp: Arc<TempFiles>,
    pub(in crate::gate) copies: Arc<Copies>,
    pub(in crate::gate) taint: Arc<Taint>,
    pub(in crate::gate) tracer: Arc<Tracer>,
    /// The secrets that the project's tools may load by themselves, as Vite does `.env` at each run.
    pub(in crate::gate) loadable: Arc<Mutex<HashSet<PathBuf>>>,
}

impl ReadGuard {
    /// Decides a read of something that exists. A pass is only noted, and reaches the store with the next batch.
    pub fn read(
        &self,
        origin: &Origin,
        path: &Path,
        is_folder: bool,
        waiting: Waiting,
    ) -> Result<(), Refusal> {
        let Context {
            recorder, calls, ..
        } = &*self.context;
        loop {
            let checked = self.check(origin, path, is_folder);
            if recorder.queued() > MAX_QUEUED || recorder.trouble().is_some() {
                recorder.commit_patiently(waiting)?;
            }
            match checked {
                Ok(()) if is_folder => return Ok(()),
                Ok(()) => {
                    return self.tracer.used(
                        origin,
                        calls.owner(origin, &Access::read(path)),
                        path,
                        false,
                    );
                }
                Err(stop) => self.context.wait_out(stop, waiting)?,
            }
        }
    }

    pub(super) fn check(&self, origin: &Origin, path: &Path, is_folder: bool) -> Result<(), Stop> {
        let context = &self.context;
        if self.shows_helpers_values(origin, path) {
            return Err(Stop::Refuse(Refusal::Missing));
        }
        let access = Access::read(path);
        let owner = context.calls.owner(origin, &access);
        match rule_on_read(&self.facts(origin, owner, path, is_folder)) {
            ReadRuling::AllowQuietly => {}
            ReadRuling::Allow => self.note(origin, owner, path),
            ReadRuling::AllowGranted => self.note_granted(origin, owner, path),
            ReadRuling::AllowForHelper => {
                learn_secrets_in(path);
                self.note(origin, owner, path);
            }
            ReadRuling::Hide => {
                explain_if_device(context, origin, path);
                return Err(Stop::Refuse(Refusal::Missing));
            }
            ReadRuling::Deny(reason) => return Err(context.refuse(owner, access, reason)),
            ReadRuling::Ask(reason, scope) => {
                let call = context.call_for(origin, &access);
                let reason = reason_for(path, reason);
                if !context.is_allowed(Some(call), &access, scope == AskScope::NamedEffect) {
                    let mut question = context.question(call, origin, access, reason, scope);
                    if is_folder {
                        question.consequence = Some("opens the whole folder".into());
                    } else if question.reason == Reason::Secret
                        && self.is_loaded_by_a_tool(origin, path)
                    {
                        self.offer_to_tools(&mut question, path);
                    }
                    context.ask_about_path(question)?;
                }
                self.note_granted(origin, Some(call), path);
            }
        }
        Ok(())
    }

    fn facts(
        &self,
        origin: &Origin,
        owner: Option<CallId>,
        path: &Path,
        is_folder: bool,
    ) -> ReadFacts {
        let context = &self.context;
        let policy = &context.policy;
        let access = Access::read(path);
        let is_in_call = !origin.is_agent() || owner.is_some();
        let by_path = self
            .by_path(path, &access, is_in_call)
            .and(context.agents_wall(origin, &access));
        let is_in_workspace = is_beneath(path, &policy.places.workspace);
        // Nearly every read ends here, so it gathers no more than it needs.
        if by_path == Ruling::Allow {
            let is_allowed = !is_folder && !is_in_workspace && policy.rules.allow(&access);
            return ReadFacts {
                by_path,
                is_folder,
                is_in_workspace,
                is_allowed,
                ..ReadFacts::default()
            };
        }
        // ssh tries its key files before it turns to the agent.
        let is_key_probe = policy.ssh_agent.is_some()
            && KNOWN.ssh.clients.contains(&origin.program())
            && is_beneath(path, &policy.places.home.join(&KNOWN.ssh.folder));
        ReadFacts {
            by_path,
            is_folder,
            is_in_workspace,
            is_allowed: context.is_allowed(owner, &access, self.secrets.is_secret(path))
                || lock(&self.loadable).contains(path) && self.is_loaded_by_a_tool(origin, path),
            is_probe: (policy.files.is_quiet(path) || is_key_probe) && !origin.names(path),
            is_filtered_copy: self.copies.gives_definitions(origin, path),
            is_for_helper: policy.limiting_rule(&access).is_none()
                && self.is_named_for(origin, owner, path),
            is_public_folder: is_folder && self.is_public_folder(path),
            is_found_by_search: programs::is_search(&origin.argv) && !origin.names(path),
            is_own_business: context.is_own_business(origin, owner),
        }
    }

    /// Whether the reader is a program that the project has installed, and was not told to read this.
    fn is_loaded_by_a_tool(&self, origin: &Origin, path: &Path) -> bool {
        let policy = &self.context.policy;
        let script = script_run_by(&origin.argv).filter(|script| script.contains('/'));
        let is_installed = |script| {
            let file = policy.resolve(script, &policy.places.workspace);
            policy.files.zone(&file) == Zone::Work
                && (policy.files.is_in_package(&file)
                    || file
                        .ancestors()
                        .nth(2)
                        .is_some_and(|top| top.join("pyvenv.cfg").is_file()))
        };
        !origin.is_agent()
            && !origin.names(path)
            && !programs::is_search(&origin.argv)
            && script.is_some_and(is_installed)
    }

    fn offer_to_tools(&self, question: &mut Question, path: &Path) {
        let loadable = self.loadable.clone();
        let path = path.to_owned();
        question.consequence =
            Some("lets the project's installed tools load it for the rest of the session".into());
        question.on_approval = Some(Arc::new(move || {
            lock(&loadable).insert(path.clone());
        }));
    }

    fn by_path(&self, path: &Path, access: &Access, is_in_call: bool) -> Ruling {
        let policy = &self.context.policy;
        match (
            policy.limiting_rule(access),
            policy.files.read(path, is_in_call),
        ) {
            (Some(denied @ Ruling::Deny(_)), _) | (_, denied @ Ruling::Deny(_)) => denied,
            _ if self.secrets.is_secret(path) => Ruling::Ask(Reason::Secret),
            (None, Ruling::Ask(_)) if self.temp.may_change(path) => Ruling::Allow,
            (by_rule, by_default) => by_rule.unwrap_or(by_default),
        }
    }

    /// Whether the agent cannot change what is at this path, short of an approval.
    pub fn is_beyond_the_agent(&self, path: &Path) -> bool {
        let own_uid = || rustix::process::geteuid().as_raw();
        let is_anothers = |entry: &Path| {
            entry
                .symlink_metadata()
                .is_ok_and(|found| found.uid() != own_uid())
        };
        self.context.policy.files.zone(path) == Zone::Outside
            && temp_entry(path).is_none_or(is_anothers)
    }

    /// Whether every read of this path passes, and leaves no record, whoever makes it.
    pub fn ignores(&self, path: &Path) -> bool {
        self.is_beyond_the_agent(path) && self.is_open_to_all(path)
    }

    pub fn is_open_to_all(&self, path: &Path) -> bool {
        let policy = &self.context.policy;
        let access = Access::read(path);
        policy.rules.about(&access).is_none()
            && self.by_path(path, &access, true) == Ruling::Allow
            && policy.inherited.wall(&access).is_none()
            && !self.copies.may_amend(path)
    }

    fn is_public_folder(&self, path: &Path) -> bool {
        (path.components().count() <= 2
            || path == Path::new("/dev/pts")
            || self.temp.contains(path))
            && path != self.context.policy.places.home
    }

    /// Whether the user's settings name this file for a helper, or for the agent itself.
    fn is_named_for(&self, origin: &Origin, owner: Option<CallId>, path: &Path) -> bool {
        let Context {
            policy, recognizer, ..
        } = &*self.context;
        if let Some(needs) = &origin.needs {
            // A folder that is named does not give away the keys in it.
            let is_key = || policy.files.is_secret_elsewhere(path) || self.secrets.is_secret(path);
            return needs
                .files
                .iter()
                .any(|file| file == path || is_beneath(path, file) && !is_key());
        }
        origin.is_agent()
            && owner.is_none()
            && recognizer
                .as_ref()
                .is_some_and(|agent| agent.is_in_settings(path))
    }

    /// Whether this is where `/proc` shows the values that a helper was given.
    fn shows_helpers_values(&self, origin: &Origin, path: &Path) -> bool {
        path.starts_with("/proc")
            && (path.ends_with("environ") || path.ends_with("cmdline"))
            && origin.needs.is_none()
            && self
                .context
                .recognizer
                .as_ref()
                .is_some_and(|agent| agent.holds_withheld_value(path))
    }

    fn note_granted(&self, origin: &Origin, call: Option<CallId>, path: &Path) {
        let policy = &self.context.policy;
        self.secrets.release(path);
        if self.secrets.is_secret(path)
            || policy.files.is_secret_elsewhere(path) && policy.tokenless_copy(path).is_none()
        {
            learn_secrets_in(path);
            self.taint.secret_was_read(path);
        }
        self.note(origin, call, path);
    }

    fn note(&self, origin: &Origin, call: Option<CallId>, path: &Path) {
        let Context {
            policy, recorder, ..
        } = &*self.context;
        let is_housekeeping = self.context.is_own_business(origin, call)
            && is_beneath(path, &policy.places.workspace);
        let is_gits = memchr::memmem::find(path.as_os_str().as_encoded_bytes(), b"/.git/")
            .is_some()
            || path.file_name().is_some_and(|name| name == ".git");
        // Keyed apart from a refusal of the same path, which a later grant may follow.
        if !is_housekeeping
            && !is_gits
            && policy.files.watch_reads
            && recorder.is_first((call, path.as_os_str()))
        {
            recorder.note(call, Body::Read { path: path.into() });
        }
    }
}

/// For a path that is refused with no word, and would otherwise look like missing hardware.
pub(super) fn explain_if_device(context: &Context, origin: &Origin, path: &Path) {
    if !path.starts_with("/dev") {
        return;
    }
    let top: PathBuf = path.iter().take(3).collect();
    let top = top.display();
    let notice = format!(
        "the sandbox keeps the device {top} closed, as its driver is outside; `--write {top}` opens it"
    );
    context.explain(origin, &notice);
}

/// A device is more than a file outside the workspace.
pub(super) fn reason_for(path: &Path, reason: Reason) -> Reason {
    let is_device = |found: std::fs::Metadata| {
        found.file_type().is_char_device() || found.file_type().is_block_device()
    };
    if reason == Reason::Outside && path.metadata().is_ok_and(is_device) {
        Reason::Device
    } else {
        reason
    }
}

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
