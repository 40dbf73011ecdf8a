//! What a call did on trial, for the ask about keeping it.

use crate::approvals::{Detail, FILE_HEADING};
use crate::changes::file_diff::{Diffs, FileDiff};
use crate::changes::{ByPath, Folds};
use crate::error::Result;
use crate::event::text::{short_path, some_of, visible};
use crate::event::{Access, Action, Body, CallId, Decision, Host};
use crate::gate::context::Context;
use crate::progress::Progress;

const MAX_FILES: usize = 50;
const MAX_DEEDS: usize = 20;
const MAX_DIFF_LINES: usize = 2000;

pub struct Report {
    /// A line for each loss, each thing that it reached for, and each file.
    pub effects: Vec<String>,
    pub diff: Detail,
}

impl Report {
    /// The call's events must be in the database.
    pub fn of(call: CallId, context: &Context) -> Result<Self> {
        let Context {
            policy,
            store,
            session,
            ..
        } = context;
        let workspace = &policy.places.workspace;
        let writes = ByPath::collect(store, |push| {
            store.streams(session).each_write(call, |event| {
                if let Body::Write(change) = event.body {
                    push(event.seq, change);
                }
            })
        })?;
        let changes = || writes.own_net(&store.blobs, Progress::NONE);
        let diffs = FileDiff::all(
            changes,
            MAX_FILES,
            &Folds::new(workspace, &policy.folding),
            &store.blobs,
        );
        writes.finish()?;

        let mut effects = deeds(call, context)?;
        let files = diffs.list(workspace);
        if files.is_empty() {
            effects.push("no file changed".into());
        }
        effects.extend(files);
        Ok(Self {
            effects,
            diff: diff_of(&diffs, call),
        })
    }
}

fn deeds(call: CallId, context: &Context) -> Result<Vec<String>> {
    let workspace = &context.policy.places.workspace;
    let mut lines = Vec::new();
    for event in context.store.deeds_of(&context.session, call)? {
        let line = match event.body {
            Body::Loss { paths } => {
                let names: Vec<_> = paths
                    .iter()
                    .map(|path| short_path(path, workspace))
                    .collect();
                format!("lost: {}, of which git has no copy", some_of(&names))
            }
            Body::Connect {
                host,
                port,
                action: Action::Allow,
                ..
            } => {
                let host = Host::new(&host, port).map_or(host, |host| host.to_string());
                format!("connected to {host}, which cannot be taken back")
            }
            Body::Decision(Decision {
                action: Action::Deny,
                access: Some(access),
                ..
            }) => {
                format!("was stopped: it tried to {}", access.describe(workspace))
            }
            _ => continue,
        };
        if !lines.contains(&line) && lines.len() < MAX_DEEDS {
            lines.push(line);
        }
    }
    context.approvals.permits(call, |permits| {
        let commands = |access: &&Access| matches!(access, Access::Command { .. });
        for access in permits.refused.keys().filter(commands).take(MAX_DEEDS) {
            lines.push(format!(
                "was stopped: it tried to {}",
                access.describe(workspace)
            ));
        }
        for access in permits.allowed.iter().filter(commands).take(MAX_DEEDS) {
            lines.push(format!("you let it {}", access.describe(workspace)));
        }
    });
    Ok(lines)
}

fn diff_of(diffs: &Diffs, call: CallId) -> Detail {
    let mut lines = Vec::new();
    for file in diffs.files.iter().filter(|file| !file.hunks.is_empty()) {
        lines.push(format!("{FILE_HEADING}{}", visible(&file.heading())));
        lines.extend(
            file.hunks
                .split_terminator('\n')
                .take(MAX_DIFF_LINES)
                .map(Into::into),
        );
        if lines.len() > MAX_DIFF_LINES {
            lines.truncate(MAX_DIFF_LINES);
            lines.push(format!(
                "{FILE_HEADING}`chiton diff --call {call}` has the rest"
            ));
            break;
        }
    }
    if lines.is_empty() {
        Detail::None
    } else {
        Detail::Diff(lines.join("\n") + "\n")
    }
}
