//! When calls end. A call's writes are recorded before its end is.

use std::sync::Arc;
use std::time::Duration;

use super::changes::Changes;
use super::context::Context;
use super::mcp_traffic::McpTraffic;
use crate::calls::{OpenCall, Source};
use crate::event::{CallId, Ending};
use crate::process::{self, Process};

/// A burst of effects is one call until it pauses for this long.
const BURST_PAUSE: Duration = Duration::from_secs(2);

/// What a call writes after its end is judged for losses once it pauses for this long.
const LATE_WRITES_PAUSE: Duration = Duration::from_secs(1);

pub struct CallEnds {
    pub(super) context: Arc<Context>,
    pub(super) changes: Arc<Changes>,
    pub(super) mcp_traffic: Arc<McpTraffic>,
}

impl CallEnds {
    /// `ending` is None for a call that goes on.
    pub(super) fn end_each(&self, ending: impl Fn(&OpenCall) -> Option<Ending>) {
        let open = self.context.calls.open_calls();
        let over: Vec<_> = open
            .iter()
            .filter_map(|call| Some((call.id, ending(call)?)))
            .collect();
        if over.is_empty() {
            return;
        }
        // What cannot be stored now goes with the next commit, as do the ends.
        let _ = self.changes.record_writes();
        // Half of a folder's move would look like a loss.
        let is_all_recorded = !self.changes.journal().has_moves();
        for (call, ending) in over {
            if is_all_recorded {
                self.changes.tracer.losses.close(call);
            }
            self.mcp_traffic.forget(call);
            self.context.calls.end(call, ending);
        }
    }

    fn end_where(&self, is_over: impl Fn(&OpenCall) -> bool, ending: Ending) {
        self.end_each(|call| is_over(call).then_some(ending));
    }

    pub(super) fn end(&self, id: CallId, failed: bool) {
        self.end_where(|call| call.id == id, Ending::reported(failed));
    }

    /// No process is left. `status` is that of the launched command.
    pub(super) fn end_all(&self, status: u8) {
        let calls = &self.context.calls;
        self.end_each(|call| match call.source {
            Source::Branch(_) => Some(Ending::KILLED),
            Source::Hook(_) => calls.reported_over(call.id, status != 0),
            // The launched command has replaced itself with this one.
            _ if calls.label(call.id).tool.is_exec() => Some(Ending::exited(status)),
            _ => Some(Ending::DONE),
        });
    }

    fn is_idle_burst(&self, call: &OpenCall) -> bool {
        matches!(call.source, Source::Burst(_)) && !self.context.approvals.is_asking(call.id)
    }

    /// Whatever the root process does next is a new call, and is asked about anew. This waits for no disk:
    /// `sweep` records the ends.
    pub fn close_bursts(&self) {
        let calls = &self.context.calls;
        for call in calls
            .open_calls()
            .iter()
            .filter(|call| self.is_idle_burst(call))
        {
            calls.close_burst(call.id);
        }
    }

    /// The same, and records the ends now.
    pub(super) fn end_bursts(&self) {
        self.end_where(
            |call| call.source == Source::ClosedBurst || self.is_idle_burst(call),
            Ending::DONE,
        );
    }

    /// A process is about to exit. Its children then lose their parent, and with it the trail to their call.
    pub fn exiting(&self, process: Process, status: i32) {
        for child in process::children(process.pid)
            .into_iter()
            .filter_map(process::stat)
        {
            self.context.origins.meet(child);
        }
        let status = status as u8;
        self.context.calls.note_exit(process, status);
        self.end_where(
            |call| call.source == Source::Branch(process),
            Ending::exited(status),
        );
    }

    /// Ends the calls whose process was killed or has paused, and forgets dead processes and old calls.
    pub(super) fn sweep(&self) {
        let Context {
            calls,
            origins,
            approvals,
            ..
        } = &*self.context;
        self.end_where(
            |call| matches!(call.source, Source::Branch(head) if !head.is_alive()),
            Ending::KILLED,
        );
        let was_just_answered = |call| {
            let answered = approvals.permits(call, |permits| permits.answered);
            answered.is_some_and(|time| time.elapsed() <= BURST_PAUSE)
        };
        let has_paused = |call: &OpenCall| {
            call.idle > BURST_PAUSE && self.is_idle_burst(call) && !was_just_answered(call.id)
        };
        self.end_where(
            |call| call.source == Source::ClosedBurst || has_paused(call),
            Ending::DONE,
        );
        if !self.changes.journal().has_moves() {
            self.changes
                .tracer
                .losses
                .close_quiet(LATE_WRITES_PAUSE, false);
        }
        if origins.is_due_for_pruning() {
            // Listed first, so that a branch that begins meanwhile keeps its call.
            let branches = calls.branches();
            for dead in branches.difference(&origins.prune()) {
                calls.set_role(*dead, None);
            }
        }
        approvals.forget(&calls.forget_old());
    }
}
