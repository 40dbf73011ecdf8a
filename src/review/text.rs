//! A session as lines of plain text. Callers make them `visible` before they reach a terminal.

use std::collections::BTreeSet;
use std::path::Path;

use super::files::{FileDiff, name, remark, worth_listing};
use super::{Block, Call, Effects, Program, Review};
use crate::changes::undo::{CANNOT_TELL, Plan, Step};
use crate::changes::{Conflict, InUse};
use crate::event::text::{count, local_time, short_path, some_of};
use crate::event::{Access, Action, Change, Decider, FileState, SessionId};

const MAX_LISTED: usize = 20;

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

fn listed(changes: Vec<Change>, describe: impl Fn(&Change) -> String) -> Vec<String> {
    let (files, counted) = worth_listing(changes);
    let more = (files.len() > MAX_LISTED)
        .then(|| format!("and {}", count(files.len() - MAX_LISTED, "more path")));
    files
        .iter()
        .take(MAX_LISTED)
        .map(describe)
        .chain(more)
        .chain(counted)
        .collect()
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
                    Decider::User if decision.reason.starts_with(verb) => {
                        format!("you {}", decision.reason.replacen(' ', " it ", 1))
                    }
                    Decider::User => format!("you {verb} it: {}", decision.reason),
                    Decider::Rule | Decider::Timeout => format!("{verb}: {}", decision.reason),
                }
            });
        let approved = self.approved.iter().take(MAX_LISTED);
        whole
            .chain(approved.map(|access| format!("you let it {}", access.describe(workspace))))
            .collect()
    }

    pub fn files(&self, workspace: &Path) -> Vec<String> {
        let verb = if self.is_uncertain {
            "may have written"
        } else {
            "wrote"
        };
        listed(self.changes(), |change| match remark(change) {
            _ if self.shared.contains_key(&change.path) => {
                format!(
                    "may have written {}: {CANNOT_TELL}",
                    name(change, workspace)
                )
            }
            Some(remark) => format!("{verb} {} ({remark})", name(change, workspace)),
            None => format!("{verb} {}", name(change, workspace)),
        })
    }

    fn returned(&self) -> Option<String> {
        self.result
            .as_ref()
            .map(|result| format!("returned {result}"))
    }

    /// All that it did, but for what was blocked.
    pub fn story(&self, workspace: &Path) -> Vec<String> {
        let Effects {
            programs, reads, ..
        } = &self.effects;
        let more = |all: usize, shown: usize, noun| {
            (all > shown).then(|| format!("and {}", count(all - shown, noun)))
        };
        let tree = programs
            .first
            .iter()
            .map(|Program { depth, command, .. }| match depth {
                0 => format!("ran {command}"),
                depth => format!("{:1$}└ {command}", "", 2 + 2 * depth.min(&10)),
            });
        let read = reads
            .first
            .iter()
            .take(MAX_LISTED)
            .map(|path| format!("read {}", short_path(path, workspace)));
        (self.decisions(workspace).into_iter())
            .chain(tree.chain(more(programs.count, programs.first.len(), "more program")))
            .chain(read.chain(more(reads.count, MAX_LISTED, "more read")))
            .chain(self.files(workspace))
            .chain(writes_left_out([self]))
            .chain(self.effects.requests())
            .chain(self.returned())
            .collect()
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
        let mut lines = self
            .start
            .iter()
            .map(|start| {
                format!(
                    "     profile {}, {} mode, {}",
                    start.profile, start.mode, start.protection
                )
            })
            .collect::<Vec<_>>();
        let mut turn = 0;
        for call in self.calls.values() {
            if std::mem::replace(&mut turn, call.turn) != call.turn {
                lines.push(format!("turn {turn}: {}", self.turns[turn - 1]));
            }
            let time = local_time(call.began, "%H:%M:%S");
            lines.push(format!(
                "{:>3}  {time}  {}  [{}]",
                call.id.0,
                call.title(),
                self.status(call, jiff::Timestamp::MAX).label()
            ));
            let own = [call.decisions(&self.workspace), call.files(&self.workspace)].concat();
            lines.extend(
                own.into_iter()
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
        lines.extend((!outside.is_empty()).then(|| "     outside any call".into()));
        lines.extend(outside.into_iter().map(indent));
        lines.extend(self.grants.iter().map(|(grant, revoked)| {
            format!(
                "     granted {}{}",
                grant.describe(),
                if *revoked { " (revoked)" } else { "" }
            )
        }));
        for finding in &self.findings {
            lines.push(format!("     warning: {finding}"));
            lines.extend(finding.evidence.iter().cloned().map(indent));
        }
        lines
    }

    /// Calls, files and hosts, in numbers.
    pub fn totals(&self) -> String {
        let changes = worth_listing(crate::changes::net(self.standing_writes())).0;
        let files = changes
            .iter()
            .filter(|file| !file.before.is_folder() && !file.after.is_folder());
        let hosts: Vec<_> = self
            .network
            .hosts
            .iter()
            .filter(|total| total.allowed > 0)
            .map(|total| total.host.to_string())
            .collect();
        let reached = if hosts.is_empty() {
            "no host".into()
        } else {
            some_of(&hosts)
        };
        format!(
            "{}, {} changed, reached {reached}",
            count(self.calls.len(), "call"),
            count(files.count(), "file")
        )
    }

    /// What to tell the user when a session ends. What was refused outside any call matters only if it failed.
    pub fn summary(&self, session: &SessionId, has_failed: bool) -> Vec<String> {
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
            .and_then(Access::flag)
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
        let more = (denials.len() > MAX_DENIALS)
            .then(|| format!("  and {} more", denials.len() - MAX_DENIALS));
        [format!("session {session}: {}", self.totals())]
            .into_iter()
            .chain(
                denials
                    .iter()
                    .take(MAX_DENIALS)
                    .map(|denial| format!("  denied: {denial}"))
                    .chain(more),
            )
            .chain(
                self.findings
                    .iter()
                    .map(|finding| format!("  warning: {finding}")),
            )
            .collect()
    }
}

impl Plan {
    pub fn title(&self) -> String {
        let calls = match &self.restore.calls[..] {
            [call] => format!("call {call}"),
            calls if calls.len() <= 8 => {
                format!(
                    "calls {}",
                    calls
                        .iter()
                        .map(ToString::to_string)
                        .collect::<Vec<_>>()
                        .join(", ")
                )
            }
            calls => count(calls.len(), "call"),
        };
        let part = match &self.step {
            Step::Undo { hunks, .. } if !hunks.is_empty() => {
                format!("{} of ", count(hunks.len(), "hunk"))
            }
            Step::Undo { paths, .. } if !paths.is_empty() => "part of ".into(),
            _ => String::new(),
        };
        format!(
            "{} {part}{calls}",
            if self.step == Step::Redo {
                "Redo"
            } else {
                "Undo"
            }
        )
    }

    /// The files that it leaves because they may hold the user's bytes.
    pub fn left(&self, workspace: &Path) -> Option<String> {
        let names: Vec<_> = self
            .shared
            .iter()
            .map(|path| short_path(path, workspace))
            .collect();
        (!names.is_empty()).then(|| some_of(&names))
    }

    pub fn preview(&self, workspace: &Path, blobs: &crate::timeline::Blobs) -> Vec<String> {
        let verbs = [
            "delete ",
            "restore",
            if self.step == Step::Redo {
                "change "
            } else {
                "revert "
            },
        ];
        // A file that is still being written has no state to be in conflict with.
        let is_in_use = |conflict: &Conflict| {
            self.writers
                .iter()
                .any(|writer| writer.path == conflict.path)
        };
        let conflicts: Vec<_> = self
            .conflicts
            .iter()
            .filter(|conflict| !is_in_use(conflict))
            .cloned()
            .collect();
        let mut lines = in_use(&self.writers, workspace);
        lines.extend(preview(
            &self.restore.changes,
            &conflicts,
            &self.notes,
            verbs,
            workspace,
        ));
        for change in self
            .restore
            .changes
            .iter()
            .filter(|_| self.restore.hunks.is_some())
        {
            let hunks = FileDiff::new(change, workspace, blobs).hunks;
            lines.extend(
                hunks
                    .lines()
                    .take(2 * MAX_LISTED)
                    .map(|line| format!("  | {line}")),
            );
        }
        lines
    }
}

pub fn in_use(writers: &[InUse], workspace: &Path) -> Vec<String> {
    writers
        .iter()
        .take(MAX_LISTED)
        .map(|writer| format!("in use: {}", writer.describe(workspace)))
        .collect()
}

/// `verbs` are for a path that goes, one that comes, and one that changes.
pub fn preview(
    changes: &[Change],
    conflicts: &[Conflict],
    notes: &[String],
    verbs: [&str; 3],
    workspace: &Path,
) -> Vec<String> {
    let files = listed(
        changes
            .iter()
            .filter(|change| change.is_kept() && !change.is_noop())
            .cloned()
            .collect(),
        |change| {
            let verb = match (&change.before, &change.after) {
                (_, FileState::Absent) => verbs[0],
                (FileState::Absent, _) => verbs[1],
                _ => verbs[2],
            };
            format!("{verb}  {}", name(change, workspace))
        },
    );
    let conflicts = conflicts
        .iter()
        .take(MAX_LISTED)
        .flat_map(|Conflict { path, why, since }| {
            let head = format!("conflict: {}: {why}", short_path(path, workspace));
            [head].into_iter().chain(
                since
                    .lines()
                    .take(MAX_LISTED)
                    .map(|line| format!("  | {line}")),
            )
        });
    conflicts
        .chain(files)
        .chain(notes.iter().map(|note| format!("note: {note}")))
        .collect()
}
