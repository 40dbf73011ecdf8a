//! Tells lineage what the session reads, runs, writes and fetches.

use std::path::Path;
use std::sync::Weak;

use super::{Exec, Gate, Origin, Refusal, State, TICK};
use crate::changes::Record;
use crate::error::Result;
use crate::event::text::{command_line, short_path};
use crate::event::{Body, CallId, Change, Host};
use crate::lineage::{Actor, Reader, runs_its_input};
use crate::policy::programs::shell_script;
use crate::policy::{Zone, temp_entry};
use crate::timeline::{Input, InputKind};

impl State {
    pub(super) fn actor(&self, call: Option<CallId>, origin: Option<&Origin>) -> Actor {
        let outside_calls = || {
            origin
                .map(|origin| command_line(&origin.argv).into())
                .unwrap_or("its housekeeping".into())
        };
        Actor {
            call,
            summary: call.map_or_else(outside_calls, |call| self.calls[call].title()),
            is_uncertain: false,
        }
    }
}

impl Gate {
    pub(super) fn note_write(&self, state: &mut State, call: Option<CallId>, change: Change) {
        self.note_found_write(state, call, change, true);
    }

    pub(super) fn note_records(&self, state: &mut State, records: Vec<Record>) {
        let is_shared = |call: Option<CallId>, change: &Change| {
            records.iter().any(|record| matches!(record, Record::Shared(own, path) if Some(*own) == call && *path == change.path))
        };
        let has_shared = records
            .iter()
            .any(|record| matches!(record, Record::Shared(..)));
        for record in &records {
            match record {
                Record::Write(call, change) => {
                    self.note_found_write(
                        state,
                        *call,
                        change.clone(),
                        !has_shared || !is_shared(*call, change),
                    );
                }
                Record::Shared(call, path) => state.note(Some(*call), Body::shared(path.clone())),
            }
        }
    }

    pub(super) fn note_found_write(
        &self,
        state: &mut State,
        call: Option<CallId>,
        change: Change,
        is_certain: bool,
    ) {
        self.lineage.wrote(
            Actor {
                is_uncertain: !is_certain,
                ..state.actor(call, None)
            },
            &change,
        );
        state.note(call, Body::Write(change));
    }

    /// Follows a read that was allowed, or with `is_exec` a program that is about to run.
    pub(super) fn trace_use(
        &self,
        origin: &Origin,
        call: Option<CallId>,
        path: &Path,
        is_exec: bool,
    ) -> Result<(), Refusal> {
        let could_be_written =
            self.policy.files.zone(path) != Zone::Outside || temp_entry(path).is_some();
        let state = self.state();
        let is_own = self.is_own_business(origin, call)
            && state.calls.chore(origin) != Some(super::Chore::Configured);
        let actor = (could_be_written && !is_own).then(|| state.actor(call, Some(origin)));
        // The children of a launched compiler are calls, but the steps of one job.
        let bears_on =
            call.filter(|_| self.recognizer.is_some() || state.processes.is_root_a_shell());
        drop(state);
        // An agent's file tools run in its own process, which may be an interpreter.
        let reader = if self.recognizer.is_some() && origin.is_agent() {
            Reader::Viewer
        } else {
            origin.reader
        };
        let Some(actor) = actor.filter(|_| is_exec || reader != Reader::Git) else {
            return Ok(());
        };
        if self.policy.lineage.dependencies.contains(path) {
            let source = short_path(path, &self.policy.places.workspace);
            self.lineage.take_in(
                Input {
                    kind: InputKind::Dependency,
                    source,
                    call,
                },
                !is_exec && reader.shows(path),
            );
        }
        let is_run = is_exec || reader.runs(path, &origin.argv);
        let may_be_planted = self
            .lineage
            .used(actor, bears_on, path, is_run, &self.policy);
        if may_be_planted.map_err(|error| Refusal::Denied(error.cause))? {
            self.doubt_flows();
        }
        Ok(())
    }

    pub(super) fn trace_exec(
        &self,
        origin: &Origin,
        call: Option<CallId>,
        exec: &Exec,
    ) -> Result<(), Refusal> {
        let wrapped = self
            .recognizer
            .as_ref()
            .and_then(|recognizer| recognizer.tool_command(&exec.argv));
        let script = wrapped.as_deref().or(shell_script(&exec.argv));
        let is_fed = || script.is_some() || !(exec.reads_terminal)();
        if !self.is_own_business(origin, call) && runs_its_input(&exec.argv, script) && is_fed() {
            // With no adapter, the two sides of a pipe are two calls.
            self.lineage
                .runs_its_input(call.filter(|_| self.recognizer.is_some()));
            self.doubt_flows();
        }
        self.trace_use(origin, call, &exec.file, true)
    }

    /// Notes that an allowed connection may bring text in.
    pub(super) fn trace_fetch(&self, origin: &Origin, call: Option<CallId>, host: &Host) {
        let command = self.state().actor(call, Some(origin)).summary;
        let is_git =
            origin.reader == Reader::Git || origin.program() == "ssh" && command.contains("git ");
        let is_own_remote = is_git && !command.contains("clone") && !command.contains("://");
        if !is_own_remote && !self.is_own_business(origin, call) {
            let input = Input {
                kind: InputKind::Fetch,
                source: host.to_string(),
                call,
            };
            self.lineage
                .take_in(input, origin.reader != Reader::Installer);
        }
    }

    /// Brings lineage up to date with what the journal has reported.
    pub(super) fn trace(&self) -> Result<()> {
        let findings = self.lineage.catch_up(&self.policy)?;
        let mut state = self.state();
        let has_findings = !findings.is_empty();
        for (call, finding) in findings {
            state.note(call, Body::Finding(finding));
        }
        if has_findings {
            self.commit(&mut state)
        } else {
            Ok(())
        }
    }

    /// Brings the timeline and lineage up to date with the disk.
    pub fn settle_lineage(&self) -> Result<()> {
        self.settle().and_then(|()| self.trace())
    }
}

/// A thread of its own, as it hashes build outputs while the agent goes on.
pub(super) fn keep_tracing(gate: &Weak<Gate>) {
    while let Some(gate) = gate.upgrade() {
        // What fails stays queued, and is reported when the session ends.
        let began = std::time::Instant::now();
        let _ = gate.trace();
        drop(gate);
        // While there is much to do, little is left to wait for at the end.
        std::thread::sleep(if began.elapsed() > TICK / 100 {
            TICK / 5
        } else {
            2 * TICK
        });
    }
}
