//! Before an agent starts: what earlier sessions changed in the files that it takes as instructions.

use super::output;
use crate::changes::file_diff::FileDiff;
use crate::changes::undo::{Calls, Plan, Step};
use crate::error::Result;
use crate::event::CallId;
use crate::event::text::{count, local_time, quote, short_path};
use crate::policy::Policy;
use crate::protocol::Handle;
use crate::sandbox;
use crate::timeline::{Notice, Store};

const MAX_LINES: usize = 60;

/// With a user at hand, each change is kept or reverted now. With none it is told once, and asked about later.
pub fn review(store: &Store, policy: &Policy, is_headless: bool) -> Result<()> {
    let workspace = &policy.places.workspace;
    let is_due = |notice: &Notice| {
        policy.lineage.instructions.contains(&notice.path) && !(is_headless && notice.is_told)
    };
    for notice in store.notices().list()?.into_iter().filter(is_due) {
        let info = store.find_session(Some(&notice.session.0), workspace)?;
        let step = Step::Undo {
            calls: Calls::After(CallId(0)),
            paths: vec![notice.path.clone()],
            hunks: Vec::new(),
        };
        let plan = Handle::open(store, &info, sandbox::PROBE)?.plan(step)?;
        let Some(diff) = remaining_diff(&plan, &notice, store) else {
            store.notices().remove(&notice)?;
            continue;
        };
        let name = short_path(&notice.path, workspace);
        let day = local_time(info.started, "%a %Y-%m-%d %H:%M");
        output::say(&format!(
            "warning: session {} ({day}) changed {name}, which the agent takes as instructions:",
            info.id
        ));
        for line in diff.lines().take(MAX_LINES) {
            output::say(&format!("  | {line}"));
        }
        if let more @ 1.. = diff.lines().count().saturating_sub(MAX_LINES) {
            output::say(&format!("  and {}", count(more, "more line")));
        }
        if is_headless {
            let path = notice.path.to_string_lossy().into_owned();
            output::say(&format!(
                "  to revert it: chiton undo {} --to 0 --path {}",
                info.id,
                quote(&path)
            ));
            store.notices().save(&Notice {
                is_told: true,
                ..notice
            })?;
            continue;
        }
        if output::confirm("Revert it?")? {
            Handle::open(store, &info, sandbox::PROBE)?.restore(&plan)?;
            output::say(&format!("reverted {name}"));
        }
        store.notices().remove(&notice)?;
    }
    Ok(())
}

/// The part of the change that the file still holds. None if it was undone, or the user has rewritten it.
fn remaining_diff(plan: &Plan, notice: &Notice, store: &Store) -> Option<String> {
    let revert = plan
        .listing
        .first
        .iter()
        .find(|change| change.path == notice.path)?;
    let diff = FileDiff::new(&revert.reversed(), &notice.path, &store.blobs);
    Some(if diff.hunks.is_empty() {
        diff.remark
    } else {
        diff.hunks
    })
}
