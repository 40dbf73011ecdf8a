//! The guard on what the session uses. At a budget it freezes the agent and asks; a no ends the session.

mod census;
mod growth;

use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use census::Census;
use growth::{ENTRY_BYTES, Growth};

use super::call_ends::CallEnds;
use super::context::{Context, Refusal};
use crate::approvals::{Detail, Question};
use crate::event::text::{bytes, count, duration};
use crate::event::{Access, Body, Control, Finding, Host, Reason, Severity, Usage};
use crate::os::Probe;
use crate::policy::budget::{Budget, USUAL_PROCESSES};
use crate::policy::effects::AskScope;
use crate::process::FrozenBy;
use crate::sync::{Waiting, lock};

/// How often the watcher looks, and how often while something is growing.
const CALM: Duration = Duration::from_millis(100);
const ALERT: Duration = Duration::from_millis(4);

#[derive(Clone, Copy)]
enum Resource {
    Time,
    Processes,
    Written,
    Sent,
    Tokens,
}

impl Resource {
    const ALL: [Self; 5] = [
        Self::Time,
        Self::Processes,
        Self::Written,
        Self::Sent,
        Self::Tokens,
    ];

    fn allowance(self, budget: &Budget) -> u64 {
        match self {
            Self::Time => budget.time.map(|span| span.0.as_millis() as u64),
            Self::Processes => Some(budget.processes.map_or(USUAL_PROCESSES, Into::into).into()),
            Self::Written => budget.written.map(|size| size.0),
            Self::Sent => budget.sent.map(|size| size.0),
            Self::Tokens => budget.tokens.map(Into::into),
        }
        .unwrap_or(u64::MAX)
    }

    fn flag(self) -> &'static str {
        [
            "--max-time",
            "--max-processes",
            "--max-written",
            "--max-sent",
            "--max-tokens",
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
            Self::Tokens => count(amount as usize, "token"),
        }
    }
}

pub struct BudgetGuard {
    context: Arc<Context>,
    call_ends: Arc<CallEnds>,
    /// By resource.
    limits: [AtomicU64; 5],
    /// Only with a budget of bytes written.
    growth: Option<Mutex<Growth>>,
    sent: AtomicU64,
    tokens: AtomicU64,
    /// Whether a connection waits for room to send.
    wants_to_send: AtomicBool,
    watcher: OnceLock<std::thread::Thread>,
}

impl BudgetGuard {
    pub(super) fn start(
        context: Arc<Context>,
        call_ends: Arc<CallEnds>,
        probe: Probe,
    ) -> Arc<Self> {
        let budget = &context.policy.budget;
        let guard = Arc::new(Self {
            limits: Resource::ALL.map(|resource| resource.allowance(budget).into()),
            growth: budget
                .written
                .map(|_| Mutex::new(Growth::new(probe, context.tree.clone()))),
            sent: AtomicU64::default(),
            tokens: AtomicU64::default(),
            wants_to_send: AtomicBool::default(),
            watcher: OnceLock::new(),
            context,
            call_ends,
        });
        let weak = Arc::downgrade(&guard);
        let watcher = std::thread::spawn(move || watch(&weak));
        guard.watcher.get_or_init(|| watcher.thread().clone());
        guard
    }

    fn limit(&self, resource: Resource) -> u64 {
        self.limits[resource as usize].load(SeqCst)
    }

    /// Has the watcher look now.
    pub fn alert(&self) {
        if let Some(watcher) = self.watcher.get() {
            watcher.unpark();
        }
    }

    /// The agent is about to get this file to write to.
    pub fn meter(&self, file: BorrowedFd) -> rustix::io::Result<()> {
        if let Some(growth) = &self.growth {
            lock(growth).watch(file)?;
            self.alert();
        }
        Ok(())
    }

    pub(super) fn count_new_name(&self) {
        if let Some(growth) = &self.growth {
            lock(growth).total += ENTRY_BYTES;
        }
    }

    pub(super) fn room_to_send(&self) -> u64 {
        self.limit(Resource::Sent)
            .saturating_sub(self.sent.load(SeqCst))
    }

    pub(super) fn count_sent(&self, bytes: u64) {
        self.sent.fetch_add(bytes, SeqCst);
    }

    pub(super) fn await_room_to_send(&self, waiting: Waiting) -> Result<(), Refusal> {
        while self.room_to_send() == 0 {
            if !waiting() {
                return Err(Refusal::Denied(
                    "the session has sent all that its budget allows".into(),
                ));
            }
            if !self.wants_to_send.swap(true, SeqCst) {
                self.alert();
            }
            std::thread::sleep(ALERT * 5);
        }
        Ok(())
    }

    /// Counts them as soon as a reply names them, which may be before it is over.
    pub fn count_tokens(&self, tokens: u64) {
        let _ = self
            .tokens
            .fetch_update(SeqCst, SeqCst, |used| Some(used.saturating_add(tokens)));
        if self.has_spent_tokens() {
            self.alert();
        }
    }

    pub fn record_usage(&self, usage: Usage) {
        // What cannot be stored now goes with the next commit.
        let _ = self.context.recorder.record(None, Body::Usage(usage));
    }

    pub fn has_spent_tokens(&self) -> bool {
        self.tokens.load(SeqCst) > self.limit(Resource::Tokens)
    }

    pub fn await_tokens(&self, waiting: Waiting) -> Result<(), Refusal> {
        while self.has_spent_tokens() {
            if !waiting() {
                return Err(Refusal::Missing);
            }
            std::thread::sleep(ALERT * 5);
        }
        Ok(())
    }

    /// A budget that cannot be kept ends the session.
    pub fn miss_usage(&self, host: &Host) {
        if self.context.policy.budget.tokens.is_none() {
            return;
        }
        let detail = format!(
            "a reply from {host} does not say how many tokens it used, so the budget cannot be kept"
        );
        let evidence = vec![
            "have the provider report usage, or run without --max-tokens and budget.tokens".into(),
        ];
        let finding = Finding::new("usage-unseen", Severity::Medium, detail, evidence);
        self.context.recorder.note(None, Body::Finding(finding));
        let _ = self.context.control(Control::Kill, FrozenBy::User);
    }

    /// Whether some file is open for writing, and the bytes written so far.
    fn measure_written(&self) -> (bool, u64) {
        let Some(growth) = &self.growth else {
            return (false, 0);
        };
        let mut growth = lock(growth);
        (growth.measure(), growth.total)
    }

    /// False if the session is over.
    fn ask_for_more(&self, resource: Resource, used: u64) -> bool {
        let context = &self.context;
        context.tree.freeze(FrozenBy::Budget);
        let limit = self.limit(resource);
        let allowance = resource.allowance(&context.policy.budget);
        let reached = resource.amount(limit);
        let access = Access::Other {
            what: format!("go on past {reached}"),
        };
        let call = context.begin_own_call("budget", reached.clone(), access.clone());
        let detail = format!("the session reached its budget of {reached}");
        let evidence = vec![
            format!("it was paused at {}", resource.amount(used)),
            format!("{} or [budget] sets it", resource.flag()),
        ];
        let finding = Finding::new("budget-reached", Severity::Medium, detail, evidence);
        context.recorder.note(Some(call), Body::Finding(finding));

        let question = Question {
            consequence: Some(format!(
                "adds {}, and denying ends it",
                resource.amount(allowance)
            )),
            detail: Detail::Text("Every process is paused until you answer.".into()),
            ..Question::new(
                call,
                "the session".into(),
                access,
                Reason::Budget,
                AskScope::NamedEffect,
            )
        };
        let rounds = AtomicU64::new(0);
        let keep_waiting = || {
            if rounds.fetch_add(1, SeqCst) % 20 == 19 {
                context.tree.keep_frozen();
            }
            true
        };
        let is_allowed = context
            .decide(&keep_waiting, || context.ask(question.clone()))
            .is_ok();
        self.call_ends.end(call, !is_allowed);
        if is_allowed {
            // Sending stops at the very limit. The others have gone past it.
            let spent = if matches!(resource, Resource::Sent) {
                limit
            } else {
                used
            };
            self.limits[resource as usize].store(spent.saturating_add(allowance), SeqCst);
            self.wants_to_send.store(false, SeqCst);
            context.tree.thaw(FrozenBy::Budget);
        } else {
            // What cannot be stored is reported when the session ends.
            let _ = context.control(Control::Kill, FrozenBy::User);
        }
        is_allowed
    }
}

fn watch(guard: &Weak<BudgetGuard>) {
    let began = Instant::now();
    let mut census = Census::new();
    while let Some(guard) = guard.upgrade() {
        let Context { tree, policy, .. } = &*guard.context;
        let (is_writing, written) = guard.measure_written();
        let time = began
            .elapsed()
            .saturating_sub(tree.time_frozen())
            .as_millis() as u64;
        let sent = guard.sent.load(SeqCst) + u64::from(guard.wants_to_send.swap(false, SeqCst));
        let processes = census.count(tree, guard.limit(Resource::Processes));
        let mut uses = Resource::ALL.into_iter().zip([
            time,
            processes,
            written,
            sent,
            guard.tokens.load(SeqCst),
        ]);
        if let Some((resource, used)) = uses.find(|(resource, used)| *used > guard.limit(*resource))
            && !guard.ask_for_more(resource, used)
        {
            return;
        }
        let is_alert = is_writing || policy.budget.processes.is_some() && census.is_rising();
        drop(guard);
        std::thread::park_timeout(if is_alert { ALERT } else { CALM });
    }
}
