//! The policy for a back end that cannot ask: what may be read and written is settled at launch.

use std::path::{Path, PathBuf};

use super::backend::Claim;
use super::known::KNOWN;
use super::paths::{Shape, is_beneath};
use super::rules::{RuleAction, Subject, Use};
use super::{Adapter, Edit, Level, Policy, Zone, canonical, is_temp_folder};
use crate::error::{Context, Error, Result};
use crate::event::{Access, Reason};

/// The file rules, in the form in which such a back end gives them to the kernel.
#[derive(Debug, Default)]
pub struct Confinement {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// Stays closed even if a folder above it is readable.
    pub home: PathBuf,
    /// Can be neither read nor changed, even inside an open folder.
    pub hidden: Vec<Shape>,
    /// Can be read, but not changed.
    pub protected: Vec<Shape>,
    /// Folders that may not be made, moved or removed, as that would carry a protected file off.
    pub pinned: Vec<Shape>,
    /// The paths that `hidden` matches at launch, and the sockets that are denied.
    pub hidden_now: Vec<PathBuf>,
    pub keeps_login_in_keychain: bool,
}

impl Policy {
    fn has_adapter_in(&self, adapters: &[Adapter]) -> bool {
        self.adapter
            .is_some_and(|adapter| adapters.contains(&adapter))
    }

    /// Fails if the user set a limit that the back end cannot enforce. Returns warnings about lesser gaps.
    pub fn check_backend(&self) -> Result<Vec<String>> {
        if !self.capabilities.fixed_at_launch {
            return Ok(Vec::new());
        }
        let Some(what) = self.unenforceable_limit() else {
            return Ok(self.backend_warnings());
        };
        let hint = if cfg!(target_os = "linux") {
            "take that out of the policy, or use the supervised back end"
        } else {
            "take that out of the policy"
        };
        let name = self.backend.name();
        Err(Error::new(format!("the {name} back end cannot {what}")).hint(hint))
    }

    /// The first such limit, worded to follow "the back end cannot".
    fn unenforceable_limit(&self) -> Option<String> {
        if self.budget.written.is_some() {
            return Some("count the bytes that are written".into());
        }
        if let Some(setting) = self.inherited.first_wall(false) {
            return Some(format!(
                "hold commands to the agent's own sandbox, which {setting} asks for"
            ));
        }
        let limits = self.rules.matching(|rule| {
            rule.action() != RuleAction::Allow && rule.source != super::IRREVERSIBLE
        });
        let is_inside = |path: &Path| is_beneath(path, &self.places.workspace);
        let limits_reads = limits
            .iter()
            .filter(|rule| rule.text.access != Some(Use::Write) && rule.text.path.is_some());
        let hides_inside = self.files.hidden().starts().any(is_inside)
            || limits_reads
                .flat_map(|rule| rule.shapes())
                .any(|shape| is_inside(&shape.start));
        if hides_inside && self.backend.gap(Claim::Secrets).is_some() {
            return Some("hide files inside the workspace".into());
        }
        if self.has_hooks() {
            return None;
        }
        let command_rule = limits.iter().find(|rule| {
            matches!(
                rule.subject,
                Subject::Command(_) | Subject::Exactly(Access::Command { .. })
            )
        })?;
        Some(format!(
            "apply the rule for {}, as the profile {} has no hooks here",
            command_rule.text, self.name
        ))
    }

    fn backend_warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        if !self.has_hooks() {
            warnings.push(format!(
                "the profile {} has no hooks here, so no command or change is held, in any mode",
                self.name
            ));
        }
        if self.has_adapter_in(&KNOWN.adapters.prompts_need_supervisor)
            && self.inherited.first_amended().is_some()
        {
            warnings.push(
                "the agent refuses the commands that its rules prompt for, whatever you answer"
                    .into(),
            );
        }
        let allowing = self
            .rules
            .matching(|rule| rule.action() == RuleAction::Allow);
        if !self.sockets.literals().is_empty()
            || allowing.iter().any(|rule| rule.text.socket.is_some())
        {
            warnings.push("the sockets that the policy allows stay closed".into());
        }
        let has_outside_pattern = allowing
            .iter()
            .flat_map(|rule| rule.shapes())
            .chain(self.files.write_shapes())
            .any(|shape| shape.glob.is_some() && !is_beneath(&shape.start, &self.places.workspace));
        if has_outside_pattern {
            warnings.push("a pattern outside the workspace opens only what it matches now".into());
        }
        warnings
    }

    /// `temp` is the session's temp folder. `secrets` are the workspace's files whose read would need approval.
    pub fn confinement(&self, temp: &Path, secrets: Vec<PathBuf>) -> Result<Confinement> {
        let (mut read, mut write) = self.files.reach();
        let mut hidden = self.files.hidden_shapes();
        // To find the repositories takes a search, which is of no use to a back end that cannot guard them.
        let mut protected = match self.backend.gap(Claim::Protected) {
            None => self.files.protected_shapes()?,
            Some(_) => Vec::new(),
        };
        for rule in self.rules.matching(|rule| rule.text.path.is_some()) {
            let list = match (rule.action(), rule.text.access) {
                (RuleAction::Allow, Some(Use::Read)) => &mut read,
                (RuleAction::Allow, _) => &mut write,
                (_, Some(Use::Write)) => &mut protected,
                _ => &mut hidden,
            };
            list.extend(rule.shapes());
        }
        let read = self.paths_to_open(&read)?;
        let mut write = self.paths_to_open(&write)?;
        write.push(temp.into());
        let is_reachable = |shape: &&Shape| {
            read.iter()
                .chain(&write)
                .any(|root| is_beneath(&shape.start, root) || is_beneath(root, &shape.start))
        };
        hidden.extend(secrets.into_iter().map(Shape::from));
        let sockets = self.deny_sockets.shapes();
        let hidden_now = hidden
            .iter()
            .chain(&sockets)
            .filter(is_reachable)
            .map(Shape::existing)
            .collect::<Result<Vec<_>>>()?
            .concat();
        let pinned = protected.iter().chain(&hidden).flat_map(Shape::folders);
        let pinned = pinned
            .filter(|folder| write.iter().any(|root| is_beneath(&folder.start, root)))
            .collect();
        let keeps_login_in_keychain = self.has_adapter_in(&KNOWN.adapters.login_in_keychain);
        Ok(Confinement {
            read,
            write,
            home: self.places.home.clone(),
            hidden,
            protected,
            pinned,
            hidden_now,
            keeps_login_in_keychain,
        })
    }

    /// The existing paths that these shapes match, less the forbidden ones and the shared temp folders.
    fn paths_to_open(&self, shapes: &[Shape]) -> Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for shape in shapes {
            let is_pattern_in_temp =
                shape.glob.is_some() && shape.start.ancestors().take(2).any(is_temp_folder);
            if !is_pattern_in_temp && !is_temp_folder(&shape.start) {
                paths.extend(shape.existing()?);
            }
        }
        paths.retain(|path| self.files.forbidden(path, false).is_none());
        Ok(paths)
    }

    /// Creates the agent's missing state files and folders. The kernel can allow only paths that exist, and
    /// the agent could not create these itself.
    pub fn make_state(&self) -> Result<()> {
        let is_missing = |path: &&PathBuf| {
            path.symlink_metadata().is_err()
                && is_beneath(path, &self.places.home)
                && self.files.zone(path) == Zone::State
        };
        for path in self.files.state_paths().iter().filter(is_missing) {
            let made = match path.extension() {
                None => std::fs::create_dir_all(path),
                Some(kind) if kind == "json" => std::fs::write(path, "{}\n"),
                Some(_) => Ok(()),
            };
            made.context(format_args!("cannot create {}", path.display()))?;
        }
        Ok(())
    }

    /// If the kernel is going to refuse this access whatever the user answers, says why.
    pub fn out_of_reach(&self, access: &Access, is_secret: bool) -> Option<Reason> {
        if !self.capabilities.fixed_at_launch {
            return None;
        }
        let path = access.path()?;
        let enforces = |claim| self.backend.gap(claim).is_none();
        let is_allowed = self.rules.allow(access);
        let is_read = matches!(access, Access::Read { .. });
        let is_refused = if is_read && is_secret {
            enforces(Claim::Secrets) && !self.rules.allow_by_name(access)
        } else if is_read {
            self.judge_read(path, false).level == Level::Ask
        } else if self.files.zone(path) == Zone::Outside {
            !is_allowed
        } else {
            enforces(Claim::Protected)
                && self.files.guard(&canonical(path), Edit::Content).is_some()
        };
        if !is_refused {
            return None;
        }
        Some(Reason::FixedAtLaunch(
            self.backend.name(),
            access.flag().unwrap_or_default(),
        ))
    }
}
