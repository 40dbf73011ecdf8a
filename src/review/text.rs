//! A session as lines of plain text. Callers make them `visible` before they reach a terminal.

use std::collections::BTreeSet;
use std::path::Path;

use super::{Block, Call, Effects, Program, Review};
use crate::changes::file_diff::{name, remark};
use crate::changes::undo::CANNOT_TELL;
use crate::changes::{FileCounts, Folds, Listing};
use crate::event::text::{count, local_time, short_path, some_of};
use crate::event::{Access, Action, Decider, FileState, ReasonCode, SessionId, Withheld};
use crate::policy::flag_for;

pub(super) const MAX_LISTED: usize = Listing::MAX_LISTED;

/// Says so if a live view has dropped writes of these calls.
pub fn writes_left_out<'a>(calls: impl IntoIterator<Item = &'a Call>) -> Option<String> {
    let dropped: usize = calls.into_iter().map(|call| call.forgotten_writes).sum();
    (dropped > 0).then(|| {
        format!(
            "and {}, which `chiton diff` has",
            count(dropped, "earlier write")
        )
    })
}

impl Call {
    pub fn title(&self) -> String {
        format!(
            "{} {}{}",
            self.tool,
            self.summary,
            if self.unannounced {
                " (unannounced)"
            } else {
                ""
            }
        )
    }
}

impl Block {
    pub fn describe(&self, workspace: &Path) -> String {
        format!("{}: {}", self.access.describe(workspace), self.reason)
    }
}

impl Call {
    /// The decisions on it, each with the rule or the answer behind it.
    pub fn decisions(&self, workspace: &Path) -> Vec<String> {
        let whole = self
            .decision
            .iter()
            .filter(|(decision, _)| decision.access.is_none())
            .map(|(decision, _)| {
                let verb = if decision.action == Action::Allow {
                    "allowed"
                } else {
                    "denied"
                };
                match decision.by {
                    Decider::User if decision.code == ReasonCode::Approved => {
                        format!("you {}", decision.reason.replacen(' ', " it ", 1))
                    }
                    Decider::User
                        if [ReasonCode::Tried, ReasonCode::Kept].contains(&decision.code) =>
                    {
                        decision.reason.clone()
                    }
                    Decider::User => format!("you {verb} it: {}", decision.reason),
                    Decider::Approver => decision.reason.replacen("the user's", "your", 1),
                    Decider::Rule | Decider::Timeout => format!("{verb}: {}", decision.reason),
                }
            });
        let approved = self.approved.iter().take(MAX_LISTED);
        let by_approver = self.by_approver.iter().take(MAX_LISTED);
        whole
            .chain(
                by_approver
                    .map(|access| format!("your approver let it {}", access.describe(workspace))),
            )
            .chain(self.signed_by.iter().map(|key| format!("signed by {key}")))
            .chain(approved.map(|access| format!("you let it {}", access.describe(workspace))))
            .collect()
    }

    pub fn files(&self, folds: &Folds) -> Vec<String> {
        let workspace = &folds.workspace;
        let [deleted, wrote] = if self.is_uncertain {
            ["may have deleted", "may have written"]
        } else {
            ["deleted", "wrote"]
        };
        self.listing(folds).lines(
            |change| {
                let name = name(change, workspace);
                if self.shared.contains_key(&change.path) {
                    return format!("may have written {name}: {CANNOT_TELL}");
                }
                match (&change.after, change.before.why_not_kept(), remark(change)) {
                    (FileState::Absent, None, _) => format!("{deleted} {name}"),
                    (FileState::Absent, Some(why), _) => {
                        format!("{deleted} {name} (not kept: {why})")
                    }
                    (.., Some(remark)) => format!("{wrote} {name} ({remark})"),
                    (.., None) => format!("{wrote} {name}"),
                }
            },
            |folded| {
                format!(
                    "{} {}",
                    folded.verb([deleted, wrote, wrote]),
                    folded.name(workspace)
                )
            },
        )
    }

    /// As in `lost notes.txt`.
    pub fn loss(&self, workspace: &Path) -> Option<String> {
        let names: Vec<_> = self
            .lost
            .iter()
            .map(|path| short_path(path, workspace))
            .collect();
        (!names.is_empty()).then(|| format!("lost {}", some_of(&names)))
    }

    fn returned(&self) -> Option<String> {
        self.result
            .as_ref()
            .map(|result| format!("returned {result}"))
    }

    /// All that it did, but for what it lost and what was blocked.
    pub fn story(&self, folds: &Folds) -> Vec<String> {
        let workspace = &folds.workspace;
        let Effects {
            programs, reads, ..
        } = &self.effects;
        let mut lines = self.decisions(workspace);
        for Program { depth, command, .. } in &programs.first {
            lines.push(match depth {
                0 => format!("ran {command}"),
                depth => format!("{:1$}└ {command}", "", 2 + 2 * depth.min(&10)),
            });
        }
        if programs.count > programs.first.len() {
            let more = programs.count - programs.first.len();
            lines.push(format!("and {}", count(more, "more program")));
        }
        for path in reads.first.iter().take(MAX_LISTED) {
            lines.push(format!("read {}", short_path(path, workspace)));
        }
        if reads.count > MAX_LISTED {
            lines.push(format!(
                "and {}",
                count(reads.count - MAX_LISTED, "more read")
            ));
        }
        lines.extend(self.files(folds));
        lines.extend(writes_left_out([self]));
        lines.extend(self.effects.requests());
        lines.extend(self.returned());
        lines
    }
}

impl Effects {
    pub fn requests(&self) -> impl Iterator<Item = String> {
        let allowed = self
            .network
            .rows
            .iter()
            .filter(|row| row.action == Action::Allow);
        let uses = self.secrets_used.iter().map(|(what, times)| match times {
            1 => what.clone(),
            _ => format!("{what} ×{times}"),
        });
        allowed
            .map(|row| {
                format!("{}  {}", row.describe(), row.volume)
                    .trim_end()
                    .into()
            })
            .chain(uses)
    }

    pub fn refusals<'a>(&'a self, workspace: &'a Path) -> impl Iterator<Item = String> {
        self.blocks
            .iter()
            .map(|block| format!("blocked: {}", block.describe(workspace)))
    }
}

impl Review {
    pub fn log(&self) -> Vec<String> {
        let indent = |line: String| format!("{:15}{line}", "");
        let mut lines = Vec::new();
        if let Some(start) = &self.start {
            lines.push(format!(
                "     profile {}, {} mode, {}",
                start.profile, start.mode, start.protection
            ));
            lines.extend(
                Withheld::lines(&start.withheld)
                    .iter()
                    .map(|line| format!("     {line}")),
            );
            if !start.withheld.is_empty() {
                lines.push(format!("     {}", Withheld::REMEDY));
            }
        }
        if !self.continues.is_empty() {
            let sessions: Vec<_> = self.continues.iter().map(ToString::to_string).collect();
            lines.push(format!(
                "     goes on with the conversation of session {}",
                sessions.join(", ")
            ));
        }
        let mut turn = 0;
        for call in self.calls.values() {
            if call.turn != turn {
                turn = call.turn;
                lines.push(format!("turn {turn}: {}", self.turns[turn - 1]));
            }
            let time = local_time(call.began, "%H:%M:%S");
            lines.push(format!(
                "{:>3}  {time}  {}  [{}]",
                call.id.0,
                call.title(),
                call.describe(self.status(call, jiff::Timestamp::MAX))
            ));
            let own = [call.decisions(&self.workspace), call.files(&self.folds)].concat();
            lines.extend(
                own.into_iter()
                    .chain(self.loss_with_remedy(call))
                    .chain(call.effects.requests())
                    .chain(call.returned())
                    .chain(call.effects.refusals(&self.workspace))
                    .map(indent),
            );
        }
        let outside: Vec<_> = self
            .outside
            .requests()
            .chain(self.outside.refusals(&self.workspace))
            .collect();
        if !outside.is_empty() {
            lines.push("     outside any call".into());
        }
        lines.extend(outside.into_iter().map(indent));
        lines.extend(self.grants.iter().map(|(grant, revoked)| {
            format!(
                "     granted {}{}",
                grant.describe(),
                if *revoked { " (revoked)" } else { "" }
            )
        }));
        for (turn, comment) in &self.comments {
            let line = comment
                .line
                .map(|line| format!(":{line}"))
                .unwrap_or_default();
            let place = short_path(&comment.path, &self.workspace);
            lines.push(format!(
                "     your comment in turn {turn}, on {place}{line}: {}",
                comment.text
            ));
        }
        lines.extend(self.tokens_used().iter().map(|text| format!("     {text}")));
        lines.extend(self.notices.iter().map(|text| format!("     note: {text}")));
        for finding in &self.findings {
            lines.push(format!("     warning: {finding}"));
            lines.extend(finding.evidence.iter().cloned().map(indent));
        }
        lines
    }

    pub fn loss_with_remedy(&self, call: &Call) -> Option<String> {
        let loss = call.loss(&self.workspace)?;
        Some(if self.has_standing_loss(call) {
            format!(
                "{loss}, of which git has no copy; `chiton undo --call {}` brings that back",
                call.id
            )
        } else {
            format!("{loss}, which an undo has brought back")
        })
    }

    /// Calls, files and hosts, in numbers.
    pub fn totals(&self, changed_files: FileCounts) -> String {
        let hosts: Vec<_> = self
            .network
            .hosts
            .iter()
            .filter(|total| total.was_reached())
            .map(|total| total.host.to_string())
            .collect();
        let reached = if hosts.is_empty() {
            "no host".into()
        } else {
            some_of(&hosts)
        };
        format!(
            "{}, {}, reached {reached}",
            count(self.calls.len(), "call"),
            changed_files.describe()
        )
    }

    /// What to tell the user when a session ends. What was refused outside any call matters only if it failed.
    pub fn summary(
        &self,
        session: &SessionId,
        changed_files: FileCounts,
        has_failed: bool,
    ) -> Vec<String> {
        const MAX_DENIALS: usize = 5;
        const CHARS: usize = 90;
        let cut = |what: String| {
            if what.chars().count() > CHARS {
                format!("{what:.CHARS$}…")
            } else {
                what
            }
        };
        let effects = self
            .calls
            .values()
            .map(|call| &call.effects)
            .chain(has_failed.then_some(&self.outside));
        // In the workspace, it is the mode that asks, or a guard that no flag should lightly open.
        let is_outside = |access: &&Access| {
            !access
                .path()
                .is_some_and(|path| path.starts_with(&self.workspace))
        };
        let advise = |what: String, grantable: Option<&Access>, reason: &str| match grantable
            .filter(is_outside)
            .and_then(|access| flag_for(access, &self.workspace))
        {
            Some(flag) => format!("{} (allow it with {flag})", cut(what)),
            None => format!("{}: {reason}", cut(what)),
        };
        let blocks = effects.flat_map(|effects| &effects.blocks).map(
            |Block {
                 access,
                 reason,
                 is_grantable,
                 ..
             }| {
                advise(
                    access.describe(&self.workspace),
                    is_grantable.then_some(access),
                    reason,
                )
            },
        );
        let calls = self.calls.values().filter_map(|call| {
            let (decision, _) = call.decision.as_ref()?;
            let grantable = call
                .wanted
                .as_ref()
                .filter(|_| decision.by != Decider::Rule);
            (decision.action == Action::Deny && decision.access.is_none())
                .then(|| advise(call.title(), grantable, &decision.reason))
        });
        let denials: BTreeSet<_> = blocks.chain(calls).collect();
        let mut lines = vec![format!("session {session}: {}", self.totals(changed_files))];
        let losing = self
            .calls
            .values()
            .filter(|call| self.has_standing_loss(call));
        let losses = losing.filter_map(|call| self.loss_with_remedy(call));
        lines.extend(losses.take(MAX_DENIALS).map(|loss| format!("  {loss}")));
        for denial in denials.iter().take(MAX_DENIALS) {
            lines.push(format!("  denied: {denial}"));
        }
        if denials.len() > MAX_DENIALS {
            lines.push(format!("  and {} more", denials.len() - MAX_DENIALS));
        }
        for finding in &self.findings {
            lines.push(format!("  warning: {finding}"));
        }
        lines
    }
}
