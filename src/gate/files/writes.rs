//! The guard on writes: it gathers the facts for `rule_on_write`, and asks if that says so.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::guarded::by_content::{ContentGuard, is_vettable};
use super::intent::Intent;
use super::reads::{ReadGuard, explain_if_device, reason_for};
use super::secrets::Secrets;
use super::temp::TempFiles;
use crate::approvals::{Detail, Question};
use crate::calls::{Chore, Origin};
use crate::changes::{Keep, diff};
use crate::event::{Access, CallId, Mode, Reason};
use crate::gate::context::{Context, Stop};
use crate::gate::tracer::Tracer;
use crate::policy::command_facts::FACTS;
use crate::policy::effects::{AskScope, Keeping, WriteFacts, WriteRuling, rule_on_write};
use crate::policy::{Edit, Ruling, Zone, base_name};

pub struct WriteGuard {
    pub(in crate::gate) context: Arc<Context>,
    pub(in crate::gate) secrets: Arc<Secrets>,
    pub(in crate::gate) temp: Arc<TempFiles>,
    pub(in crate::gate) reads: Arc<ReadGuard>,
    pub(in crate::gate) tracer: Arc<Tracer>,
    pub(in crate::gate) content: ContentGuard,
}

/// Whether the path is only called like the script that runs, as a tool's own data folder is.
fn is_namesake(origin: &Origin, path: &Path) -> bool {
    let script = crate::policy::script_run_by(&origin.argv);
    script.is_some_and(|script| Path::new(script).file_name() == path.file_name())
}

impl WriteGuard {
    /// Returns what becomes of the old state, and the call that the write is part of. `has_outside_name` is
    /// for a file with a hard link outside the workspace.
    pub(in crate::gate) fn check(
        &self,
        origin: &Origin,
        intent: &Intent,
        has_outside_name: bool,
    ) -> Result<(Keeping, Option<CallId>), Stop> {
        let context = &self.context;
        let access = Access::write(&intent.path);
        let owner = context.calls.owner(origin, &access);
        self.repeat_refusal(origin, intent, &access)?;
        let mut facts = self.facts(origin, owner, intent, has_outside_name);
        let role = facts
            .guard
            .as_ref()
            .and_then(|_| self.role(&intent.path))
            .filter(|_| !has_outside_name);
        let passes = role
            .as_ref()
            .is_some_and(|role| self.content.lets_pass(intent, role));
        let is_watched = passes && !facts.is_allowed;
        if passes {
            facts.guard = None;
            facts.is_allowed |= self.content.has_own_ask(intent)
                || context.is_allowed(context.calls.current(origin, &access), &access, false);
        }
        if intent.is_draft && self.saves_own_settings(origin, &intent.path) {
            facts.guard = None;
        }
        let note_passing = |call| {
            if let Some(role) = role.as_ref().filter(|_| is_watched) {
                self.content.note_passing(origin, call, intent, role);
            }
        };
        let (keeping, ask) = match rule_on_write(&facts) {
            WriteRuling::DenyQuietly(reason) => {
                explain_if_device(context, origin, &intent.path);
                return Err(Stop::Refuse(reason.into()));
            }
            WriteRuling::Deny(reason) => return Err(context.refuse(owner, access, reason)),
            WriteRuling::AllowOutsideCalls(keeping) => {
                self.follow_content(origin, owner, intent, &facts)?;
                note_passing(None);
                return Ok((keeping, None));
            }
            WriteRuling::Allow(keeping) => (keeping, None),
            WriteRuling::Ask(reason, scope, keeping) => (keeping, Some((reason, scope))),
        };
        self.follow_content(origin, owner, intent, &facts)?;
        let call = context.call_for(origin, &access);
        if let Some((reason, scope)) = ask {
            let reason = reason_for(&intent.path, reason);
            let question = Question {
                consequence: (scope == AskScope::FirstChange)
                    .then(|| "lets this call change the workspace".into()),
                detail: detail_of(intent.edit),
                can_try: reason == Reason::ChangesFile,
                is_for_the_mode: reason == Reason::ChangesFile,
                ..context.question(call, origin, access, reason.clone(), scope)
            };
            match (role.as_ref().filter(|_| !passes), intent.edit) {
                (Some(role), Edit::Replace { new, .. }) => {
                    context.ask(self.content.about(question, &intent.path, role, new))?;
                }
                _ => context.ask_about_path(question)?,
            }
        }
        note_passing(Some(call));
        if origin
            .argv
            .first()
            .is_some_and(|program| FACTS.editors.contains(base_name(program)))
        {
            self.tracer.losses.will_edit(call, &intent.path);
        }
        Ok((keeping, Some(call)))
    }

    /// As `FileRules::role`, but a draft would give away a file that may not be read.
    fn role(&self, path: &Path) -> Option<PathBuf> {
        let role = self.context.policy.files.role(path);
        role.filter(|_| !self.is_read_guarded(path) && is_vettable(path))
    }

    /// Whether new content for this file is decided by what it says.
    pub fn goes_by_content(&self, origin: &Origin, path: &Path) -> bool {
        let context = &self.context;
        let is_allowed = || {
            let access = Access::write(path);
            context.is_allowed(context.calls.current(origin, &access), &access, true)
        };
        self.role(path).is_some() && !is_allowed()
    }

    /// Whether the agent itself is writing its settings, which are then decided by the keys that it changes.
    pub fn saves_own_settings(&self, origin: &Origin, path: &Path) -> bool {
        let Context { policy, calls, .. } = &*self.context;
        policy.files.is_settings(path)
            && policy.files.zone(path) == Zone::State
            && origin.is_agent()
            && self
                .context
                .is_own_business(origin, calls.owner(origin, &Access::write(path)))
            && !self.is_read_guarded(path)
            && is_vettable(path)
    }

    /// `touch` sets the times by name once its open has been refused. That is no new question.
    fn repeat_refusal(
        &self,
        origin: &Origin,
        intent: &Intent,
        access: &Access,
    ) -> Result<(), Stop> {
        let context = &self.context;
        if intent.edit == Edit::Metadata
            && let Some(call) = context.calls.current(origin, access)
            && let Some(reason) = context
                .approvals
                .permits(call, |permits| permits.refused.get(access).cloned())
            && !context.is_allowed(Some(call), access, true)
        {
            return Err(Stop::Refuse(reason.into()));
        }
        Ok(())
    }

    fn facts(
        &self,
        origin: &Origin,
        owner: Option<CallId>,
        intent: &Intent,
        has_outside_name: bool,
    ) -> WriteFacts {
        let context = &self.context;
        let policy = &context.policy;
        let files = &policy.files;
        let path = intent.path.as_path();
        let access = Access::write(path);
        let zone = files.zone(path);
        let is_temp = zone == Zone::Outside && self.temp.contains(path);
        let is_folder = intent.edit == Edit::Folder;
        let is_own_business = context.is_own_business(origin, owner);
        let limit = policy
            .limiting_rule(&access)
            .unwrap_or_default()
            .and(context.agents_wall(origin, &access))
            .and(
                files
                    .unwritable(path, owner.is_some() || !origin.is_agent())
                    .map_or(Ruling::Allow, Ruling::Deny),
            );
        let is_scratch = is_temp && limit == Ruling::Allow;
        let guard = if is_scratch {
            None
        } else {
            self.guard(intent, has_outside_name)
        };
        // The agent makes and removes the folders of its worktrees, and its git fills them.
        let tends_worktree = is_own_business
            && zone == Zone::Work
            && (is_folder
                || intent.edit == Edit::Remove
                || context.calls.chore(origin) == Some(Chore::Own))
            && files.is_for_worktrees(path);
        let is_upkeep = || {
            files.is_housekeeping(path)
                || files.is_git_index(path) && !intent.in_place
                || files.is_git_object(path) && intent.is_addition()
        };
        let call = owner.or_else(|| context.calls.current(origin, &access));
        WriteFacts {
            zone,
            is_temp,
            is_quiet: !is_scratch
                && (zone == Zone::Outside || guard.is_some())
                && files.is_quiet(path),
            is_named: zone == Zone::Outside && origin.names(path) && !is_namesake(origin, path),
            is_own_business,
            is_housekeeping: is_own_business && (tends_worktree || is_upkeep()),
            is_checkout: tends_worktree && intent.is_addition(),
            is_plain_state: zone == Zone::State
                && (is_folder || path.is_dir() || !policy.lineage.instructions.contains(path)),
            leads_to_state: is_folder && intent.from.is_none() && files.leads_to_state(path),
            is_allowed: context.is_allowed(call, &access, guard.is_some())
                || guard.is_none() && is_folder && self.leads_to_allowed(call, path),
            may_change_workspace: self.may_change_workspace(call) || files.is_git_index(path),
            is_beyond_trial: context.is_on_trial(call) && self.is_beyond_undo(call, path),
            is_redirect: origin.branch.is_some() && !origin.is_judged,
            limit,
            guard,
        }
    }

    /// Whether this would destroy a file that is not saved and that no tool makes, with no yes to that in this call.
    fn is_beyond_undo(&self, call: Option<CallId>, path: &Path) -> bool {
        let Context {
            policy, approvals, ..
        } = &*self.context;
        let is_allowed =
            |call| approvals.permits(call, |permits| permits.allow(&Access::write(path), false));
        policy.files.is_unversioned(path)
            && !policy.lineage.generated.contains(path)
            && path.is_file()
            && !call.is_some_and(is_allowed)
    }

    fn guard(&self, intent: &Intent, has_outside_name: bool) -> Option<Reason> {
        let files = &self.context.policy.files;
        let by_path = match intent
            .from
            .as_deref()
            .filter(|from| !self.temp.contains(from))
        {
            Some(from) => files.guard_arrival(from, &intent.path, intent.edit),
            None => files.guard(&intent.path, intent.edit),
        };
        by_path.or(has_outside_name.then_some(Reason::HardLink))
    }

    /// Whether something in this folder may be written.
    fn leads_to_allowed(&self, call: Option<CallId>, folder: &Path) -> bool {
        let Context {
            approvals, policy, ..
        } = &*self.context;
        call.is_some_and(|call| approvals.permits(call, |permits| permits.lead_through(folder)))
            || !policy
                .rules
                .matching(|rule| rule.leads_through(folder))
                .is_empty()
    }

    /// Checks the read that a write brings with it, and tells lineage of content that is not saved.
    fn follow_content(
        &self,
        origin: &Origin,
        owner: Option<CallId>,
        intent: &Intent,
        facts: &WriteFacts,
    ) -> Result<(), Stop> {
        // Under a new name, a secret could be read unasked.
        let source = intent
            .from
            .as_deref()
            .or(intent.reads.then_some(&intent.path));
        if let Some(source) = source.filter(|source| self.is_read_guarded(source)) {
            self.reads.check(origin, source, false)?;
        }
        // What a call leaves in a temp folder or a cache can be run later too.
        if (facts.is_temp || facts.zone == Zone::State)
            && intent.edit == Edit::Content
            && !facts.is_own_business
        {
            self.tracer.will_write(origin, owner, &intent.path);
        }
        Ok(())
    }

    fn is_read_guarded(&self, path: &Path) -> bool {
        let policy = &self.context.policy;
        let read = Access::read(path);
        self.secrets.is_secret(path)
            || policy.limiting_rule(&read).is_some()
            || policy.inherited.wall(&read).is_some()
    }

    /// Whether a path is saved, and no rule about writes names it.
    fn is_plain(&self, path: &Path) -> bool {
        let policy = &self.context.policy;
        let files = &policy.files;
        let write = Access::write(path);
        files.is_versioned(path)
            && files.forbidden(path, true).is_none()
            && !files.has_secret_name(path)
            && !files.is_vetted(path)
            && !files.is_git_index(path)
            && !path.ends_with(".gitignore")
            && policy.limiting_rule(&write).is_none()
            && policy.inherited.wall(&write).is_none()
    }

    /// Whether a path is saved, and no rule or guard is about it.
    pub(super) fn is_ordinary(&self, path: &Path) -> bool {
        self.is_plain(path) && !self.is_read_guarded(path)
    }

    /// Whether no rule or guard is about a path at either end of a move, and it is saved at both.
    pub fn is_plain_move(&self, from: &Path, to: &Path, edit: Edit) -> bool {
        let files = &self.context.policy.files;
        self.is_ordinary(from)
            && self.is_plain(to)
            && (edit == Edit::Content || files.guard(to, edit).is_none())
    }

    /// The call of this write, if that may change any ordinary file of the workspace with no further ask.
    pub fn cleared_call(&self, origin: &Origin, path: &Path) -> Option<CallId> {
        let context = &self.context;
        let access = Access::write(path);
        let call = context.calls.current(origin, &access);
        let is_cleared = self.may_change_workspace(call) && !context.is_own_business(origin, call);
        is_cleared.then(|| context.call_for(origin, &access))
    }

    fn may_change_workspace(&self, call: Option<CallId>) -> bool {
        let approvals = &self.context.approvals;
        approvals.mode_for(call).0 == Mode::Auto
            || call
                .is_some_and(|call| approvals.permits(call, |permits| permits.may_change_workspace))
    }

    /// False if a second name could be used to change the file unseen. Programs must then copy.
    pub fn may_link(&self, from: &Path, to: &Path) -> bool {
        let area = self.link_area(from);
        area.is_some() && area == self.link_area(to)
    }

    /// Two names of a file must be saved alike. None for a path that may have no second name.
    fn link_area(&self, path: &Path) -> Option<Keep> {
        let policy = &self.context.policy;
        let files = &policy.files;
        if files.forbidden(path, true).is_some()
            || self.secrets.is_secret(path)
            || policy.limiting_rule(&Access::write(path)).is_some()
        {
            return None;
        }
        match files.zone(path) {
            Zone::Outside => self.temp.contains(path).then_some(Keep::IfPossible),
            _ if files.is_vetted(path) => None,
            Zone::State => Some(Keep::IfPossible),
            Zone::Work if files.is_unversioned(path) => Some(Keep::Never),
            Zone::Work => Some(Keep::Always),
        }
    }
}

fn detail_of(edit: Edit) -> Detail {
    match edit {
        Edit::Replace { old, new } => diff::readable(old, new).map_or_else(
            || Detail::Text("Its content is binary.".into()),
            Detail::Diff,
        ),
        Edit::Remove => Detail::Text("It is deleted or moved away.".into()),
        _ => Detail::None,
    }
}
