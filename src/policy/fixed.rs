//! A policy as a back end takes it that cannot ask: what may be read and written is settled at launch.

use std::path::{Path, PathBuf};

use super::backend::Claim;
use super::paths::{Shape, is_beneath};
use super::rules::{RuleAction, Subject, Use};
use super::{Adapter, Edit, Level, Policy, Zone, canonical, is_temp_folder};
use crate::error::{Context, Error, Result};
use crate::event::Access;

#[derive(Debug, Default)]
pub struct Confinement {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
    /// No readable folder above it opens it.
    pub home: PathBuf,
    /// Neither read nor changed, whatever holds them.
    pub hidden: Vec<Shape>,
    pub protected: Vec<Shape>,
    /// Folders that may not be made, moved or removed, as that would carry a protected file off.
    pub pinned: Vec<Shape>,
    /// What `hidden` matches just now, and the sockets that are denied.
    pub hidden_now: Vec<PathBuf>,
    pub keeps_login_in_keychain: bool,
}

impl Policy {
    /// Fails on what the back end cannot honour and the user asked for by name. Returns what else it gives up.
    pub fn check_backend(&self) -> Result<Vec<String>> {
        let cannot = |what: &str| {
            let other = if cfg!(target_os = "linux") {
                ", or use the supervised back end"
            } else {
                ""
            };
            Err(Error::new(format!(
                "the {} back end cannot {what}",
                self.backend.name()
            ))
            .hint(format!("take that out of the policy{other}")))
        };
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
        let is_for_calls = |subject: &Subject| {
            matches!(
                subject,
                Subject::Command(_) | Subject::Exactly(Access::Command { .. })
            )
        };
        if !self.capabilities.fixed_at_launch {
            return Ok(Vec::new());
        } else if self.budget.written.is_some() {
            return cannot("count the bytes that are written");
        } else if let Some(setting) = self.inherited.first_wall(false) {
            return cannot(&format!(
                "hold commands to the agent's own sandbox, which {setting} asks for"
            ));
        } else if hides_inside && self.backend.gap(Claim::Secrets).is_some() {
            return cannot("hide files inside the workspace");
        } else if let Some(rule) = limits
            .iter()
            .find(|rule| is_for_calls(&rule.subject) && !self.has_hooks())
        {
            return cannot(&format!(
                "apply the rule for {}, as the profile {} has no hooks here",
                rule.text, self.name
            ));
        }
        let opens_sockets = !self.sockets.literals().is_empty()
            || !self
                .rules
                .matching(|rule| rule.text.socket.is_some() && rule.action() == RuleAction::Allow)
                .is_empty();
        let opens_patterns = self
            .rules
            .matching(|rule| rule.action() == RuleAction::Allow)
            .iter()
            .flat_map(|rule| rule.shapes())
            .chain(self.files.write_shapes())
            .any(|shape| shape.glob.is_some() && !is_inside(&shape.start));
        let notes = [
            (
                !self.has_hooks(),
                format!(
                    "the profile {} has no hooks here, so no command or change is held, in any mode",
                    self.name
                ),
            ),
            (
                self.adapter == Some(Adapter::Codex) && self.inherited.first_amended().is_some(),
                "Codex refuses the commands that its rules prompt for, whatever you answer".into(),
            ),
            (
                opens_sockets,
                "the sockets that the policy allows stay closed".into(),
            ),
            (
                opens_patterns,
                "a pattern outside the workspace opens only what it matches now".into(),
            ),
        ];
        Ok(notes
            .into_iter()
            .filter(|(applies, _)| *applies)
            .map(|(_, note)| note)
            .collect())
    }

    /// `temp` is the session's own. `secrets` are the files of the workspace that would have asked before a read.
    pub fn confinement(&self, temp: &Path, secrets: Vec<PathBuf>) -> Result<Confinement> {
        let (mut read, mut write) = self.files.reach();
        let mut hidden = self.files.hidden_shapes();
        let mut protected = self.files.protected_shapes();
        for rule in self.rules.matching(|rule| rule.text.path.is_some()) {
            let list = match (rule.action(), rule.text.access) {
                (RuleAction::Allow, Some(Use::Read)) => &mut read,
                (RuleAction::Allow, _) => &mut write,
                (_, Some(Use::Write)) => &mut protected,
                _ => &mut hidden,
            };
            list.extend(rule.shapes());
        }
        let is_shared_temp = |shape: &Shape| {
            shape.start.ancestors().take(2).any(is_temp_folder) && shape.glob.is_some()
                || is_temp_folder(&shape.start)
        };
        let existing = |shapes: Vec<Shape>| {
            let found = shapes
                .iter()
                .filter(|shape| !is_shared_temp(shape))
                .map(Shape::existing)
                .collect::<Result<Vec<_>>>()?;
            Ok::<_, Error>(
                found
                    .concat()
                    .into_iter()
                    .filter(|path| self.files.forbidden(path, false).is_none())
                    .collect::<Vec<_>>(),
            )
        };
        let read = existing(read)?;
        let mut write = existing(write)?;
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
        let keeps_login_in_keychain = self.adapter == Some(Adapter::Claude);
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

    /// The kernel can only be told of what exists, and the agent could not make these itself.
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

    /// Why no approval could let this happen, if the kernel is going to refuse it.
    pub fn out_of_reach(&self, access: &Access, is_secret: bool) -> Option<String> {
        let path = access
            .path()
            .filter(|_| self.capabilities.fixed_at_launch)?;
        let holds = |claim| self.backend.gap(claim).is_none();
        let is_allowed = self.rules.allow(access);
        let is_shut = match access {
            Access::Read { .. } if is_secret => {
                holds(Claim::Secrets) && !self.rules.allow_by_name(access)
            }
            Access::Read { .. } => self.judge_read(path, false).level == Level::Ask,
            _ if self.files.zone(path) == Zone::Outside => !is_allowed,
            _ => {
                holds(Claim::Protected)
                    && self.files.guard(&canonical(path), Edit::Content).is_some()
            }
        };
        is_shut.then(|| {
            format!(
                "the {} back end is fixed at launch; that takes a restart with {}",
                self.backend.name(),
                access.flag().unwrap_or_default()
            )
        })
    }
}
