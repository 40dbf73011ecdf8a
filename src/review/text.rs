//! A session as lines of plain text. Callers make them `visible` before they reach a terminal.

use std::collections::BTreeMap;
use std::path::Path;

use super::files::{name, remark, worth_listing};
use super::{Block, Call, Review, Traffic};
use crate::changes::Conflict;
use crate::changes::undo::{Plan, Step};
use crate::event::text::{count, local_time, short_path};
use crate::event::{Action, Change, Decider, FileState, SessionId};

const MAX_LISTED: usize = 20;

impl Call {
    pub fn title(&self) -> String {
        format!("{} {}{}", self.tool, self.summary, if self.unannounced { " (unannounced)" } else { "" })
    }
}

impl Traffic {
    pub fn describe(&self, times: u32) -> String {
        let what = match (&self.request, self.action) {
            (Some((method, url, Some(status))), _) => format!("{method} {status} {url}"),
            (Some((method, url, None)), _) => format!("{method} failed {url}"),
            (None, Action::Allow) => format!("connect {}", self.host),
            (None, Action::Deny) => format!("denied {}", self.host),
        };
        if times > 1 { format!("{what} ×{times}") } else { what }
    }
}

impl Block {
    pub fn describe(&self, workspace: &Path) -> String {
        format!("{}: {}", self.access.describe(workspace), self.reason)
    }
}

fn listed(changes: Vec<Change>, describe: impl Fn(&Change) -> String) -> Vec<String> {
    let (files, counted) = worth_listing(changes);
    let more =
        (files.len() > MAX_LISTED).then(|| format!("and {}", count(files.len() - MAX_LISTED, "more path")));
    files.iter().take(MAX_LISTED).map(describe).chain(more).chain(counted).collect()
}

impl Review {
    /// What happened in a call, or with none outside every call.
    pub fn details(&self, call: Option<&Call>) -> Vec<String> {
        let (id, workspace) = (call.map(|call| call.id), self.workspace.clone());
        let decision = call.and_then(|call| call.decision.as_ref());
        let decision = decision.filter(|decision| decision.access.is_none()).map(|decision| {
            let verb = if decision.action == Action::Allow { "allowed" } else { "denied" };
            match decision.by {
                Decider::User if decision.reason.starts_with(verb) => {
                    format!("you {}", decision.reason.replacen(' ', " it ", 1))
                }
                Decider::User => format!("you {verb} it: {}", decision.reason),
                Decider::Rule | Decider::Timeout => format!("{verb}: {}", decision.reason),
            }
        });
        let files = listed(call.map(Call::changes).unwrap_or_default(), |change| match remark(change) {
            Some(remark) => format!("wrote {} ({remark})", name(change, &workspace)),
            None => format!("wrote {}", name(change, &workspace)),
        });
        let traffic = self.traffic.iter().filter(|(row, _)| row.call == id && row.action == Action::Allow);
        let blocks = self.blocks.iter().filter(|block| block.call == id);
        let approved = call.iter().flat_map(|call| &call.approved).take(MAX_LISTED);
        decision
            .into_iter()
            .chain(approved.map(|access| format!("you let it {}", access.describe(&workspace))))
            .chain(files)
            .chain(traffic.map(|(row, times)| row.describe(*times)))
            .chain(blocks.map(|block| format!("blocked: {}", block.describe(&workspace))))
            .collect()
    }

    pub fn log(&self) -> Vec<String> {
        let indent = |line: String| format!("{:15}{line}", "");
        let mut lines = Vec::from_iter(self.start.iter().map(|start| {
            format!("     profile {}, {} mode, {}", start.profile, start.mode, start.protection)
        }));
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
                self.status(call).label()
            ));
            lines.extend(self.details(Some(call)).into_iter().map(indent));
        }
        let outside = self.details(None);
        lines.extend((!outside.is_empty()).then(|| "     outside any call".into()));
        lines.extend(outside.into_iter().map(indent));
        lines.extend(self.grants.iter().map(|(grant, revoked)| {
            format!("     granted {}{}", grant.describe(), if *revoked { " (revoked)" } else { "" })
        }));
        lines.extend(self.findings.iter().map(|finding| format!("     warning: {finding}")));
        lines
    }

    /// What to tell the user when a session ends. What was refused outside any call matters only if it failed.
    pub fn summary(&self, session: &SessionId, has_failed: bool) -> Vec<String> {
        const MAX_BLOCKS: usize = 5;
        let workspace = self.workspace.clone();

        let changed = worth_listing(crate::changes::net(self.standing_writes()))
            .0
            .iter()
            .filter(|file| !file.before.is_folder() && !file.after.is_folder())
            .count();
        let mut lines = vec![format!(
            "session {session}: {}, {} changed",
            count(self.calls.len(), "call"),
            count(changed, "file")
        )];
        let blocks: BTreeMap<_, _> = self
            .blocks
            .iter()
            .filter(|block| block.call.is_some() || has_failed)
            .map(|block| (block.describe(&workspace), block))
            .collect();
        lines.extend(blocks.keys().take(MAX_BLOCKS).map(|block| format!("  blocked: {block}")));
        lines
            .extend((blocks.len() > MAX_BLOCKS).then(|| format!("  and {} more", blocks.len() - MAX_BLOCKS)));
        lines.extend(self.findings.iter().map(|finding| format!("  warning: {finding}")));
        lines
    }
}

impl Plan {
    pub fn title(&self) -> String {
        let calls = match &self.restore.calls[..] {
            [call] => format!("call {call}"),
            calls if calls.len() <= 8 => {
                format!("calls {}", calls.iter().map(ToString::to_string).collect::<Vec<_>>().join(", "))
            }
            calls => count(calls.len(), "call"),
        };
        let part = match &self.step {
            Step::Undo { hunks, .. } if !hunks.is_empty() => format!("{} of ", count(hunks.len(), "hunk")),
            Step::Undo { paths, .. } if !paths.is_empty() => "part of ".into(),
            _ => String::new(),
        };
        format!("{} {part}{calls}", if self.step == Step::Redo { "Redo" } else { "Undo" })
    }

    pub fn preview(&self, workspace: &Path) -> Vec<String> {
        preview(
            &self.restore.changes,
            &self.conflicts,
            &self.notes,
            ["delete ", "restore", if self.step == Step::Redo { "change " } else { "revert " }],
            workspace,
        )
    }
}

/// `verbs` are for a path that goes, one that comes, and one that changes.
pub fn preview(
    changes: &[Change],
    conflicts: &[Conflict],
    notes: &[String],
    verbs: [&str; 3],
    workspace: &Path,
) -> Vec<String> {
    let files = listed(changes.to_vec(), |change| {
        let verb = match (&change.before, &change.after) {
            (_, FileState::Absent) => verbs[0],
            (FileState::Absent, _) => verbs[1],
            _ => verbs[2],
        };
        format!("{verb}  {}", name(change, workspace))
    });
    let conflicts = conflicts.iter().take(MAX_LISTED).flat_map(|Conflict { path, why, since }| {
        let head = format!("conflict: {}: {why}", short_path(path, workspace));
        [head].into_iter().chain(since.lines().take(MAX_LISTED).map(|line| format!("  | {line}")))
    });
    conflicts.chain(files).chain(notes.iter().map(|note| format!("note: {note}"))).collect()
}
