//! The connections that the proxy carries: counted while they last, and cut when they are no longer allowed.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::{Gate, Origin, State};
use crate::event::{Body, CallId, Host};
use crate::policy::Verdict;

/// How often the bytes of a connection that stays open are recorded.
const RECORD_EVERY: Duration = Duration::from_secs(5);

pub struct Flow {
    pub call: Option<CallId>,
    pub host: Host,
    pub origin: Origin,
    /// Set where it stands for one request, whose connection then counts nothing itself.
    pub url: Option<String>,
    /// Since they were last recorded.
    pub sent: AtomicU64,
    pub received: AtomicU64,
    /// Whether what it sends counts toward a budget.
    pub(super) is_budgeted: bool,
    /// How many of the gate's doubts it has been cleared of.
    pub(super) vetted: AtomicU64,
    pub cut: tokio::sync::watch::Sender<bool>,
}

pub(super) struct Watched {
    flow: Arc<Flow>,
    recorded: Instant,
    /// A server of the session's own needs none.
    had_leave: bool,
}

impl State {
    pub(super) fn cut_flows(&self, goes: impl Fn(&Flow) -> bool) {
        for watched in self.flows.iter().filter(|watched| goes(&watched.flow)) {
            _ = watched.flow.cut.send_replace(true);
        }
    }
}

impl Gate {
    /// It counts as open until the last copy of the result is dropped.
    pub fn open_flow(
        &self,
        call: Option<CallId>,
        host: &Host,
        origin: &Origin,
        url: Option<String>,
    ) -> Arc<Flow> {
        let origin = &self.identify(origin, host);
        let (sent, received, vetted, cut) = Default::default();
        if let Some(url) = &url {
            self.lineage.name_input(call, &host.to_string(), url);
        }
        let is_budgeted = self.policy.budget.sent.is_some() && !self.is_exempt(origin, host);
        let flow = Arc::new(Flow {
            is_budgeted,
            call,
            host: host.clone(),
            origin: origin.clone(),
            url,
            sent,
            received,
            vetted,
            cut,
        });
        let may_be_own_server =
            || host.is_loopback() && self.connect_verdict(host) == Some(Verdict::Allow);
        let has_leave = self.has_leave(&self.state(), &flow);
        let had_leave = has_leave || !may_be_own_server();
        self.state().flows.push(Watched {
            flow: flow.clone(),
            recorded: Instant::now(),
            had_leave,
        });
        flow
    }

    fn has_leave(&self, state: &State, flow: &Flow) -> bool {
        self.is_open_in(state, flow.call, &flow.host) || self.policy.allows_requests_to(&flow.host)
    }

    /// With `all`, also those that were recorded just now.
    pub(super) fn tend_flows(&self, state: &mut State, all: bool) {
        let mut flows = std::mem::take(&mut state.flows);
        flows.retain_mut(
            |Watched {
                 flow,
                 recorded,
                 had_leave,
             }| {
                let is_open = Arc::strong_count(flow) > 1;
                if all || !is_open || recorded.elapsed() >= RECORD_EVERY {
                    let sent = flow.sent.swap(0, Relaxed);
                    let received = flow.received.swap(0, Relaxed);
                    let transfer = Body::Transfer {
                        host: flow.host.clone(),
                        program: flow.origin.program(),
                        sent,
                        received,
                        url: flow.url.clone(),
                    };
                    if sent + received > 0 {
                        state.note(flow.call, transfer);
                    }
                    *recorded = Instant::now();
                    let is_denied =
                        matches!(self.policy.judge_host(&flow.host).into(), Verdict::Deny(_));
                    if is_denied || *had_leave && !self.has_leave(state, flow) {
                        flow.cut.send_replace(true);
                    }
                }
                is_open
            },
        );
        state.flows = flows;
    }
}
