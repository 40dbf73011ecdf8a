//! Undo and redo in a running session.

use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use super::Gate;
use crate::changes::Holder;
use crate::changes::undo::{History, Plan, Step, news};
use crate::error::Result;
use crate::event::Body;
use crate::os::Probe;
use crate::process::{self, Process};
use crate::sync::lock;

/// How long a process has to close its files before it is killed.
const GRACE: Duration = Duration::from_secs(2);

impl Gate {
    pub fn plan(&self, step: Step) -> Result<Plan> {
        self.settle()?;
        self.plan_now(step)
    }

    fn history(&self) -> History<'_> {
        let workspace = &self.policy.places.workspace;
        let probe = if self.policy.capabilities.processes_visible {
            self.probe
        } else {
            Probe::SILENT
        };
        History {
            store: &self.store,
            session: &self.session,
            workspace,
            location: workspace,
            probe,
        }
    }

    fn plan_now(&self, step: Step) -> Result<Plan> {
        let mut plan = self.unwatched(|| self.history().plan(step))?;
        // gVisor's file server closes a file only some time after the sandbox has, so the kernel's count says nothing.
        let is_file_server = |holder: &Holder| {
            let Some(name) = self.policy.capabilities.file_server else {
                return false;
            };
            let command =
                std::fs::read(format!("/proc/{}/cmdline", holder.process.pid)).unwrap_or_default();
            command.starts_with(format!("{name}\0").as_bytes()) && self.is_inside(holder.process)
        };
        plan.writers
            .retain(|writer| !writer.holder.as_ref().is_some_and(is_file_server));
        for holder in plan
            .writers
            .iter_mut()
            .filter_map(|writer| writer.holder.as_mut())
        {
            holder.is_agents = self.is_inside(holder.process);
            // Under gVisor, the processes that can be seen are the sandbox itself.
            holder.is_the_agent = holder.is_agents && !self.policy.capabilities.processes_visible
                || self
                    .tree
                    .get()
                    .is_some_and(|(_, root)| *root == holder.process);
        }
        Ok(plan)
    }

    fn is_inside(&self, process: Process) -> bool {
        process.is_alive()
            && self
                .tree
                .get()
                .is_some_and(|(keeper, _)| process::descends_from(process.pid, *keeper))
    }

    /// Carries out an undo or a redo with the agent's writes held, if it still is what was previewed.
    pub fn restore(&self, previewed: &Plan) -> Result<()> {
        let mut journal = lock(&self.journal);
        self.flush_journal(&mut journal, true)
            .and_then(|()| self.commit_aside())?;
        let mut scans = self.scans.as_ref().map(lock);
        if let Some(scans) = &mut scans {
            self.scan_with(scans, false)?;
        }
        let plan = self.plan_now(previewed.step.clone())?;
        self.unwatched(|| self.history().apply(&plan, previewed))?;
        (self.wake)();
        match &mut scans {
            Some(scans) => self.rebase(scans, &plan.restore.changes),
            None => Ok(()),
        }
    }

    /// Ends the agent's processes that stand in the way of `plan`, and plans it again.
    pub fn end_writers(&self, plan: &Plan) -> Result<Plan> {
        let holders = plan
            .writers
            .iter()
            .filter_map(|writer| writer.holder.as_ref());
        let mut left: Vec<Process> = holders.map(|holder| holder.process).collect();
        for signals in [&[Signal::TERM, Signal::CONT][..], &[Signal::KILL]] {
            left.retain(|process| self.is_inside(*process));
            for pid in left.iter().filter_map(|process| Pid::from_raw(process.pid)) {
                for signal in signals {
                    // It may have ended by itself.
                    let _ = rustix::process::kill_process(pid, *signal);
                }
            }
            let began = Instant::now();
            while left.iter().any(|process| process.is_alive()) && began.elapsed() < GRACE {
                std::thread::sleep(Duration::from_millis(10));
            }
        }
        self.plan(plan.step.clone())
    }

    /// What the agent has yet to be told of undos in its workspace. From now on it counts as told.
    pub fn take_news(&self) -> Option<String> {
        let workspace = &self.policy.places.workspace;
        let text = news(&self.store.untold(workspace).ok()?, workspace)?;
        self.record(None, Body::Told { text: text.clone() })
            .ok()
            .map(|()| text)
    }
}
