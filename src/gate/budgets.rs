//! Watches what the session uses. At a budget it freezes the agent and asks; a no ends it.

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use super::asks::{APPROVING, Question, Reach};
use super::freeze::Holder;
use super::growth::{ENTRY_BYTES, Growth};
use super::{Detail, Flow, Gate, Refusal, Waiting};
use crate::event::text::{bytes, count, duration};
use crate::event::{Access, Body, Control, Finding, Severity};
use crate::os::Probe;
use crate::policy::budget::{Budget, USUAL_PROCESSES};
use crate::process;
use crate::sync::lock;

const CALM: Duration = Duration::from_millis(100);
const ALERT: Duration = Duration::from_millis(4);
/// How long the watch stays alert after the number of the machine's tasks has risen.
const ALERT_FOR: Duration = Duration::from_millis(200);
const RECOUNT_EVERY: Duration = Duration::from_secs(2);
/// With this many new tasks, counting could lose the race, so the tree is frozen first.
const BURST: u64 = 32;

#[derive(Clone, Copy)]
enum Resource {
    Time,
    Processes,
    Written,
    Sent,
}

impl Resource {
    const ALL: [Self; 4] = [Self::Time, Self::Processes, Self::Written, Self::Sent];

    fn allowance(self, budget: &Budget) -> u64 {
        match self {
            Self::Time => budget.time.map(|span| span.0.as_millis() as u64),
            Self::Processes => Some(budget.processes.map_or(USUAL_PROCESSES, Into::into).into()),
            Self::Written => budget.written.map(|size| size.0),
            Self::Sent => budget.sent.map(|size| size.0),
        }
        .unwrap_or(u64::MAX)
    }

    fn flag(self) -> &'static str {
        [
            "--max-time",
            "--max-processes",
            "--max-written",
            "--max-sent",
        ][self as usize]
    }

    fn amount(self, amount: u64) -> String {
        match self {
            Self::Time => {
                duration(jiff::SignedDuration::from_millis(amount.cast_signed())) + " of time"
            }
            Self::Processes => count(amount as usize, "process").replace("processs", "processes"),
            Self::Written => bytes(amount) + " written",
            Self::Sent => bytes(amount) + " sent",
        }
    }
}

pub(super) struct Budgets {
    /// By resource.
    limits: [AtomicU64; 4],
    growth: Option<Mutex<Growth>>,
    sent: AtomicU64,
    /// Whether a connection waits for room to send.
    wants_to_send: AtomicBool,
    watcher: OnceLock<std::thread::Thread>,
}

impl Budgets {
    pub fn new(budget: &Budget, probe: Probe) -> Self {
        let growth = budget.written.map(|_| Mutex::new(Growth::new(probe)));
        let (sent, wants_to_send, watcher) = Default::default();
        Self {
            limits: Resource::ALL.map(|resource| resource.allowance(budget).into()),
            growth,
            sent,
            wants_to_send,
            watcher,
        }
    }

    pub fn set_keeper(&self, keeper: i32) {
        if let Some(growth) = &self.growth {
            lock(growth).keeper = Some(keeper);
        }
    }

    fn limit(&self, resource: Resource) -> u64 {
        self.limits[resource as usize].load(SeqCst)
    }

    pub fn alert(&self) {
        self.watcher
            .get()
            .into_iter()
            .for_each(std::thread::Thread::unpark);
    }
}

impl Gate {
    /// The agent is about to get this file to write to.
    pub fn meter(&self, file: BorrowedFd) -> rustix::io::Result<()> {
        self.budgets
            .growth
            .iter()
            .try_for_each(|growth| lock(growth).watch(file).map(|()| self.budgets.alert()))
    }

    pub(super) fn meter_new_name(&self) {
        if let Some(growth) = &self.budgets.growth {
            lock(growth).total += ENTRY_BYTES;
        }
    }

    pub fn room_to_send(&self, flow: &Flow) -> u64 {
        let left = self
            .budgets
            .limit(Resource::Sent)
            .saturating_sub(self.budgets.sent.load(SeqCst));
        if flow.is_budgeted { left } else { u64::MAX }
    }

    pub fn count_sent(&self, flow: &Flow, bytes: usize) {
        if flow.is_budgeted {
            self.budgets.sent.fetch_add(bytes as u64, SeqCst);
        }
    }

    pub(super) fn await_room(&self, flow: &Flow, waiting: Waiting) -> Result<(), Refusal> {
        while self.room_to_send(flow) == 0 {
            if !waiting() {
                return Err(Refusal::Denied(
                    "the session has sent all that its budget allows".into(),
                ));
            }
            if !self.budgets.wants_to_send.swap(true, SeqCst) {
                self.budgets.alert();
            }
            std::thread::sleep(ALERT * 5);
        }
        Ok(())
    }

    /// False if the session is over.
    fn ask_for_more(&self, resource: Resource, used: u64) -> bool {
        self.freeze(Holder::Budget);
        let limit = self.budgets.limit(resource);
        let allowance = resource.allowance(&self.policy.budget);
        let access = Access::Other {
            what: format!("go on past {}", resource.amount(limit)),
        };
        let reached = resource.amount(limit);
        let mut state = self.state();
        let call = state
            .calls
            .begin_aside("budget", reached.clone(), access.clone());
        let evidence = vec![
            format!("it was paused at {}", resource.amount(used)),
            format!("{} or [budget] sets it", resource.flag()),
        ];
        let detail = format!("the session reached its budget of {reached}");
        state.note(
            Some(call),
            Body::Finding(Finding::new(
                "budget-reached",
                Severity::Medium,
                detail,
                evidence,
            )),
        );
        drop(state);
        let rounds = AtomicU64::new(0);
        let is_waiting = || {
            if rounds.fetch_add(1, SeqCst) % 20 == 19 {
                self.keep_frozen();
            }
            true
        };
        let answer = self.decide(&is_waiting, |state| {
            state.ask(Question {
                call,
                who: "the session".into(),
                access: access.clone(),
                reason: format!(
                    "that is its budget{APPROVING} adds {}, and denying ends it",
                    resource.amount(allowance)
                ),
                detail: Detail::Text("Every process is paused until you answer.".into()),
                offer: None,
                reach: Reach::NamedEffect,
                caution: None,
            })
        });
        self.end_calls(|ending, _| ending.id == call, answer.is_err());
        if answer.is_ok() {
            // Sending stops at the very limit. The others have gone past it.
            let spent = if matches!(resource, Resource::Sent) {
                limit
            } else {
                used
            };
            self.budgets.limits[resource as usize].store(spent.saturating_add(allowance), SeqCst);
            self.budgets.wants_to_send.store(false, SeqCst);
            self.thaw(Holder::Budget);
        } else {
            // What cannot be stored is reported when the session ends.
            let _ = self.control(Control::Kill);
        }
        answer.is_ok()
    }
}

/// Counts the session's processes only when the machine's tasks say that they could be too many.
struct Census {
    tasks: process::TaskCounter,
    /// The processes at the last count, and every task that the machine has gained since.
    at_most: u64,
    counted: Instant,
    rose: Instant,
}

impl Census {
    fn count(&mut self, gate: &Gate) -> u64 {
        let limit = gate.budgets.limit(Resource::Processes);
        let gained = self.tasks.gained();
        self.at_most += gained;
        self.rose = if gained > 0 {
            Instant::now()
        } else {
            self.rose
        };
        if self.at_most > limit || self.counted.elapsed() > RECOUNT_EVERY {
            if self.at_most > limit && gained >= BURST {
                gate.freeze(Holder::Budget);
            }
            self.at_most = gate.processes().len() as u64;
            self.counted = Instant::now();
            if self.at_most <= limit {
                gate.thaw(Holder::Budget);
            }
            gate.keep_frozen();
        }
        self.at_most
    }
}

pub(super) fn watch(gate: &Weak<Gate>) {
    let began = Instant::now();
    let mut census = Census {
        tasks: process::TaskCounter::new(),
        at_most: 0,
        counted: began,
        rose: began,
    };
    while let Some(gate) = gate.upgrade() {
        let budgets = &gate.budgets;
        budgets.watcher.get_or_init(std::thread::current);
        let measure = |growth| {
            let mut growth = lock::<Growth>(growth);
            (growth.measure(), growth.total)
        };
        let (is_writing, written) = budgets.growth.as_ref().map(measure).unwrap_or_default();
        let time = began
            .elapsed()
            .saturating_sub(gate.time_frozen())
            .as_millis() as u64;
        let sent = budgets.sent.load(SeqCst) + u64::from(budgets.wants_to_send.swap(false, SeqCst));
        let mut uses = Resource::ALL
            .into_iter()
            .zip([time, census.count(&gate), written, sent]);
        let over = uses.find(|(resource, used)| *used > budgets.limit(*resource));
        if over.is_some_and(|(resource, used)| !gate.ask_for_more(resource, used)) {
            return;
        }
        let is_alert = is_writing
            || gate.policy.budget.processes.is_some() && census.rose.elapsed() < ALERT_FOR;
        drop(gate);
        std::thread::park_timeout(if is_alert { ALERT } else { CALM });
    }
}
