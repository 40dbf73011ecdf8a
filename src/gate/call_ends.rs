//! When calls end. A call's writes are recorded before its end is.

use std::sync::Arc;
use std::time::Duration;

use super::changes::Changes;
use super::context::Context;
use super::mcp_traffic::McpTraffic;
use crate::calls::{OpenCall, Source};
use crate::event::CallId;
use crate::process::{self, Process};

/// A burst of effects is one call until it pauses for this long.
const BURST_PAUSE: Duration = Duration::from_secs(2);

pub struct CallEnds {
    pub(super) context: Arc<Context>,
    pub(super) changes: Arc<Changes>,
    pub(super) mcp_traffic: Arc<McpTraffic>,
}

impl CallEnds {
    pub(super) fn end_where(&self, is_over: impl Fn(&OpenCall) -> bool, failed: bool) {
        let mut ending = self.context.calls.open_calls();
        ending.retain(is_over);
        if ending.is_empty() {
            return;
        }
        // What cannot be stored now goes with the next commit, as do the ends.
        let _ = self.changes.record_writes();
        for call in ending {
            self.mcp_traffic.forget(call.id);
            self.context.calls.end(call.id, failed);
        }
    }

    pub(super) fn end(&self, id: CallId, failed: bool) {
        self.end_where(|call| call.id == id, failed);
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
            false,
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
        self.end_where(|call| call.source == Source::Branch(process), status != 0);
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
            true,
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
            false,
        );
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
