//! The connections that the proxy carries: counted while they last, and cut when they are no longer allowed.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Relaxed, SeqCst},
};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::guard::NetworkGuard;
use crate::calls::Origin;
use crate::event::{Access, Body, CallId, Host};
use crate::gate::budgets::BudgetGuard;
use crate::gate::context::{Context, Refusal};
use crate::policy::{Level, Ruling};
use crate::sync::{Waiting, lock};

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
    is_budgeted: bool,
    /// The epoch of the session's taint in which it was last checked.
    checked_in: AtomicU64,
    pub cut: tokio::sync::watch::Sender<bool>,
}

struct OpenFlow {
    flow: Arc<Flow>,
    recorded: Instant,
    /// False for one to a server of the session's own.
    needs_permission: bool,
}

pub struct Flows {
    context: Arc<Context>,
    network: Arc<NetworkGuard>,
    budgets: Arc<BudgetGuard>,
    open: Mutex<Vec<OpenFlow>>,
}

impl Flows {
    pub(in crate::gate) fn new(
        context: Arc<Context>,
        network: Arc<NetworkGuard>,
        budgets: Arc<BudgetGuard>,
    ) -> Self {
        Self {
            context,
            network,
            budgets,
            open: Mutex::default(),
        }
    }

    /// It counts as open until the last copy of the result is dropped.
    pub fn open(
        &self,
        call: Option<CallId>,
        host: &Host,
        origin: &Origin,
        url: Option<String>,
    ) -> Arc<Flow> {
        let origin = self.network.identify(origin, host);
        if let Some(url) = &url {
            self.context
                .lineage
                .name_input(call, &host.to_string(), url);
        }
        let flow = Arc::new(Flow {
            is_budgeted: self.context.policy.budget.sent.is_some()
                && !self.network.is_exempt(&origin, host),
            call,
            host: host.clone(),
            origin,
            url,
            sent: AtomicU64::default(),
            received: AtomicU64::default(),
            checked_in: AtomicU64::default(),
            cut: tokio::sync::watch::Sender::default(),
        });
        let may_be_own_server =
            || host.is_loopback() && self.network.by_destination(host) == Some(Ruling::Allow);
        let needs_permission = self.is_permitted(&flow) || !may_be_own_server();
        lock(&self.open).push(OpenFlow {
            flow: flow.clone(),
            recorded: Instant::now(),
            needs_permission,
        });
        flow
    }

    pub fn room_to_send(&self, flow: &Flow) -> u64 {
        if flow.is_budgeted {
            self.budgets.room_to_send()
        } else {
            u64::MAX
        }
    }

    pub fn count_sent(&self, flow: &Flow, bytes: usize) {
        if flow.is_budgeted {
            self.budgets.count_sent(bytes as u64);
        }
    }

    pub fn must_vet(&self, flow: &Flow) -> bool {
        flow.checked_in.load(SeqCst) < self.network.sends.taint.epoch()
            || self.room_to_send(flow) == 0
    }

    /// Decides whether a connection that is open may send more.
    pub fn vet(&self, flow: &Flow, waiting: Waiting) -> Result<(), Refusal> {
        if flow.is_budgeted {
            self.budgets.await_room_to_send(waiting)?;
        }
        let sends = &self.network.sends;
        let epoch = sends.taint.epoch();
        if !self.network.is_exempt(&flow.origin, &flow.host) {
            let access = Access::Connect(flow.host.clone());
            let mut call = flow.call;
            sends.catch_up()?;
            self.context.decide(waiting, || {
                sends.check(&flow.origin, &access, &mut call, None)
            })?;
        }
        flow.checked_in.fetch_max(epoch, SeqCst);
        Ok(())
    }

    fn is_permitted(&self, flow: &Flow) -> bool {
        self.network.is_open(flow.call, &flow.host)
            || self.context.policy.allows_requests_to(&flow.host)
    }

    pub(in crate::gate) fn cut_where(&self, goes: impl Fn(&Host) -> bool) {
        for OpenFlow { flow, .. } in lock(&self.open).iter() {
            if goes(&flow.host) {
                flow.cut.send_replace(true);
            }
        }
    }

    /// Notes the bytes of the flows that are due, or with `all` of each, and cuts those that lost their permission.
    pub(in crate::gate) fn review(&self, all: bool) {
        lock(&self.open).retain_mut(
            |OpenFlow {
                 flow,
                 recorded,
                 needs_permission,
             }| {
                let is_open = Arc::strong_count(flow) > 1;
                if all || !is_open || recorded.elapsed() >= RECORD_EVERY {
                    self.note_transfer(flow);
                    *recorded = Instant::now();
                    let is_denied = self.context.policy.judge_host(&flow.host).level == Level::Deny;
                    if is_denied || *needs_permission && !self.is_permitted(flow) {
                        flow.cut.send_replace(true);
                    }
                }
                is_open
            },
        );
    }

    fn note_transfer(&self, flow: &Flow) {
        let sent = flow.sent.swap(0, Relaxed);
        let received = flow.received.swap(0, Relaxed);
        if sent + received > 0 {
            let event = Body::Transfer {
                host: flow.host.clone(),
                program: flow.origin.program(),
                sent,
                received,
                url: flow.url.clone(),
            };
            self.context.recorder.note(flow.call, event);
        }
    }
}
