//! Undo and redo in a running session.

use std::sync::Arc;

use super::changes::Changes;
use super::context::Context;
use crate::changes::undo::{FullPlan, History, Plan, Step, news};
use crate::changes::{Folds, Holder};
use crate::error::Result;
use crate::event::{Body, Change};
use crate::os::Probe;
use crate::progress::Progress;
use crate::sync::Waker;

pub struct LiveUndo {
    pub(super) context: Arc<Context>,
    pub(super) changes: Arc<Changes>,
    pub(super) probe: Probe,
    pub(super) wake: Waker,
}

impl LiveUndo {
    pub fn plan(&self, step: Step) -> Result<Plan> {
        self.changes.settle_losses(false)?;
        self.context.recorder.index()?;
        Ok(self.plan_as_recorded(step)?.plan)
    }

    /// Carries out an undo or a redo with the agent's writes held, if it still is what was previewed.
    pub fn restore(&self, previewed: &Plan) -> Result<()> {
        self.with_writes_held(|| {
            self.context.recorder.index()?;
            let plan = self.plan_as_recorded(previewed.step.clone())?;
            let changes = self.history().apply(plan, previewed)?;
            (self.wake)();
            Ok(changes)
        })
    }

    /// Runs a restore, of this session or an earlier one, with the agent's writes held.
    pub fn with_writes_held(&self, work: impl FnOnce() -> Result<Vec<Change>>) -> Result<()> {
        let _journal = self.changes.settled_journal()?;
        let work = || self.changes.secrets.unwatched(work);
        match &self.changes.scans {
            Some(scans) => scans.around_restore(work),
            None => work().map(drop),
        }
    }

    /// Ends the agent's processes that stand in the way of `plan`, and plans it again.
    pub fn end_writers(&self, plan: &Plan) -> Result<Plan> {
        let holders = plan
            .writers
            .iter()
            .filter_map(|writer| writer.holder.as_ref());
        self.context
            .tree
            .terminate(holders.map(|holder| holder.process).collect());
        self.plan(plan.step.clone())
    }

    /// What the agent has yet to be told of undos in its workspace. From now on it counts as told.
    pub fn take_news(&self) -> Option<String> {
        let Context {
            policy,
            store,
            recorder,
            ..
        } = &*self.context;
        let workspace = &policy.places.workspace;
        let text = news(store, &Folds::new(workspace, &policy.folding))?;
        recorder
            .record(None, Body::Told { text: text.clone() })
            .ok()?;
        // A later undo goes straight to the database, and must not come before this there.
        let _ = recorder.index();
        Some(text)
    }

    fn history(&self) -> History<'_> {
        let Context {
            policy,
            store,
            session,
            ..
        } = &*self.context;
        let workspace = &policy.places.workspace;
        // A file server closes a file only some time after the sandbox has, so the kernel's count says nothing.
        let probe = if policy.capabilities.processes_visible {
            self.probe
        } else {
            Probe::SILENT
        };
        History {
            store,
            session,
            workspace,
            location: workspace,
            probe,
            progress: Progress::NONE,
        }
    }

    fn plan_as_recorded(&self, step: Step) -> Result<FullPlan> {
        let Context { tree, policy, .. } = &*self.context;
        let mut full = self
            .changes
            .secrets
            .unwatched(|| self.history().plan(step))?;
        let plan = &mut full.plan;
        plan.writers.retain(|writer| {
            !writer
                .holder
                .as_ref()
                .is_some_and(|holder| self.is_file_server(holder))
        });
        for holder in plan
            .writers
            .iter_mut()
            .filter_map(|writer| writer.holder.as_mut())
        {
            holder.is_agents = tree.contains(holder.process);
            // Where the agent's processes cannot be seen, those that can are the sandbox itself.
            holder.is_the_agent = tree.is_root(holder.process)
                || holder.is_agents && !policy.capabilities.processes_visible;
        }
        Ok(full)
    }

    fn is_file_server(&self, holder: &Holder) -> bool {
        let Some(name) = self.context.policy.capabilities.file_server else {
            return false;
        };
        let command =
            std::fs::read(format!("/proc/{}/cmdline", holder.process.pid)).unwrap_or_default();
        command.starts_with(format!("{name}\0").as_bytes())
            && self.context.tree.contains(holder.process)
    }
}
