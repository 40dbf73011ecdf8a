//! Every effect of the agent passes here: it is tied to a call, decided or asked about, and recorded.
//!
//! Locks are taken in the order journal, scans, state, unwritten, store. None is held while an ask waits.

mod announce;
mod asks;
mod budgets;
mod calls;
mod exec;
mod flows;
mod freeze;
mod grants;
mod growth;
mod helpers;
mod hooks;
mod inherited;
mod leases;
mod lineage;
mod links;
mod mcp;
mod names;
mod network;
mod origin;
mod pins;
mod reads;
mod record;
mod scans;
mod secrets;
mod sends;
pub mod servers;
mod temp;
mod undo;
mod upkeep;
mod writes;

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::Duration;

pub use announce::{ToolCall, ToolKind};
pub use asks::{Ask, Detail, Waiting};
pub use exec::Exec;
pub use flows::Flow;
pub use grants::{Answer, Approval};
pub use helpers::Needs;
pub use hooks::{Chore, Recognizer};
pub use names::Names;
pub use network::{Diverted, Peer, PeerAddress};
pub use origin::Origin;
pub use pins::McpServer;
pub use scans::Scans;
pub use secrets::{Classifier, first_guarded_read};
pub use writes::{Admission, Intent, Tree};

use crate::changes::{Duty, Journal};
use crate::error::Result;
use crate::event::{Access, Action, Body, CallId, Decider, Decision, Mode, SessionId};
use crate::lineage::Tracker;
use crate::os::Probe;
use crate::policy::Policy;
use crate::policy::inherited::AgentMode;
use crate::process::Process;
use crate::seen::Seen;
use crate::sync::{Waker, lock};
use crate::timeline::Store;

/// Ends the reason for refusing something that the agent tried outside any call.
pub const UNASKED: &str = "no tool call asked for it";
const TICK: Duration = Duration::from_millis(100);

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Refusal {
    Denied(String),
    /// To be answered as if the thing did not exist.
    Missing,
    /// chiton has done what the program was run for, so it ends with success.
    DoneOutside,
}

enum Ruling {
    Pass,
    Refuse(Refusal),
    Ask(Box<asks::Question>),
    /// The store takes no record just now, for this reason.
    Wait(String),
}

pub struct Options {
    pub mode: Mode,
    /// None waits for ever.
    pub ask_timeout: Option<Duration>,
    pub recognizer: Option<Box<dyn Recognizer>>,
    /// For a back end that sees no write.
    pub scans: Option<Scans>,
    /// False if the policy watches no reads, and there is nothing whose read the supervisor must stop.
    pub guards_reads: bool,
    pub wake: Waker,
    /// Opens a web page on the user's desktop.
    pub open_link: fn(&Policy, &str) -> Result<()>,
    pub probe: Probe,
}

pub struct Gate {
    pub policy: Policy,
    pub store: Arc<Store>,
    pub session: SessionId,
    pub servers: servers::Servers,
    pub names: names::Names,
    pub lineage: Tracker,
    pub guards_reads: bool,
    /// How often something has happened after which open connections must be looked at again.
    doubts: AtomicU64,
    budgets: budgets::Budgets,
    /// Once it is, whatever changes is the user's doing.
    is_over: std::sync::atomic::AtomicBool,
    freezer: Mutex<freeze::Freezer>,
    /// Held while the tree is being stopped or resumed.
    signalling: Mutex<()>,
    /// The keeper, and the launched command.
    tree: std::sync::OnceLock<(i32, Process)>,
    /// Why effects are waiting for the store. The screen reads it while a slow store holds the state.
    trouble: Mutex<Option<String>>,
    /// As the agent last reported it. The screen reads this too.
    agent_mode: Mutex<Option<AgentMode>>,
    ask_timeout: Option<Duration>,
    recognizer: Option<Box<dyn Recognizer>>,
    wake: Waker,
    open_link: fn(&Policy, &str) -> Result<()>,
    probe: Probe,
    journal: Mutex<Journal>,
    scans: Option<Mutex<Scans>>,
    state: Mutex<State>,
    /// What has left the backlog, and is not yet in the store.
    unwritten: Mutex<record::Batch>,
    answered: Condvar,
    secrets: secrets::Secrets,
    temp: temp::TempFiles,
    peers: Mutex<HashMap<PeerAddress, Peer>>,
}

#[derive(Default)]
struct State {
    marks: sends::Marks,
    mcp: mcp::Mcp,
    mode: Mode,
    calls: calls::Calls,
    processes: origin::Table,
    asks: asks::Queue,
    hooks: hooks::Hooks,
    flows: Vec<flows::Watched>,
    leases: Vec<leases::Lease>,
    /// Reads and refusals that are on the timeline already.
    seen: Seen,
    /// Events on their way to the store.
    backlog: record::Batch,
    ended: bool,
}

impl State {
    fn note(&mut self, call: Option<CallId>, body: Body) {
        if let Body::Decision(Decision {
            action: Action::Deny,
            reason,
            access,
            ..
        }) = &body
        {
            log::debug!(
                "denied {:?} of {:?}: {reason}",
                access,
                call.map(|call| self.calls[call].title())
            );
        }
        self.backlog
            .extend(call.and_then(|id| Some((call, self.calls[id].introduce()?))));
        self.backlog.push((call, body));
    }

    fn note_rule(
        &mut self,
        call: Option<CallId>,
        action: Action,
        reason: &str,
        access: Option<Access>,
    ) {
        self.note(
            call,
            Body::Decision(Decision {
                action,
                by: Decider::Rule,
                reason: reason.into(),
                access,
            }),
        );
    }

    fn is_first(&mut self, call: Option<CallId>, access: Access) -> bool {
        self.seen.is_new((call, access))
    }

    /// Refuses by rule. A program that keeps trying is recorded once.
    fn refuse(&mut self, call: Option<CallId>, access: Access, reason: &str) -> Ruling {
        if self.is_first(call, access.clone()) {
            self.note_rule(call, Action::Deny, reason, Some(access));
        }
        Ruling::Refuse(Refusal::Denied(reason.into()))
    }
}

impl Gate {
    pub fn open(
        policy: Policy,
        store: Arc<Store>,
        session: SessionId,
        options: Options,
    ) -> Result<Arc<Self>> {
        let Options {
            mode,
            ask_timeout,
            recognizer,
            scans,
            guards_reads,
            wake,
            open_link,
            probe,
        } = options;

        let gate = Arc::new(Self {
            journal: Mutex::new(Journal::new(
                store.clone(),
                session.clone(),
                &policy.places.workspace,
                policy.limits,
                probe,
            )?),
            state: Mutex::new(State {
                mode,
                ..State::default()
            }),
            lineage: Tracker::new(store.clone(), session.clone()),
            guards_reads,
            unwritten: Mutex::default(),
            doubts: AtomicU64::default(),
            budgets: budgets::Budgets::new(&policy.budget, probe),
            freezer: Mutex::default(),
            is_over: false.into(),
            signalling: Mutex::default(),
            tree: std::sync::OnceLock::default(),
            agent_mode: Mutex::default(),
            trouble: Mutex::default(),
            scans: scans.map(Mutex::new),
            answered: Condvar::new(),
            secrets: secrets::Secrets::new()?,
            temp: temp::TempFiles::default(),
            servers: servers::Servers::default(),
            names: names::Names::default(),
            peers: Mutex::default(),
            policy,
            store,
            session,
            ask_timeout,
            recognizer,
            wake,
            open_link,
            probe,
        });
        gate.begin_scanning()?;
        if gate.scans.is_none() && guards_reads {
            gate.watch_secrets();
        }
        for chore in [upkeep::tend, lineage::keep_tracing, budgets::watch] {
            let weak = Arc::downgrade(&gate);
            std::thread::spawn(move || chore(&weak));
        }
        Ok(gate)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Runs `rule` until it stops asking. An effect that cannot be recorded waits.
    fn decide(
        &self,
        waiting: Waiting,
        rule: impl FnMut(&mut State) -> Ruling,
    ) -> Result<(), Refusal> {
        self.decide_only(waiting, rule)
            .and_then(|()| self.await_record(self.state(), waiting))
    }

    /// The same, but it is for the caller to `await_record` a pass.
    fn decide_only(
        &self,
        waiting: Waiting,
        mut rule: impl FnMut(&mut State) -> Ruling,
    ) -> Result<(), Refusal> {
        loop {
            let mut state = self.state();
            let ruling = rule(&mut state);
            if matches!(ruling, Ruling::Pass) {
                return Ok(());
            }
            self.await_record(state, waiting)?;
            if self.follow(ruling, waiting)? {
                return Ok(());
            }
        }
    }

    /// True if the effect may go ahead, and false if it must be ruled on again.
    fn follow(&self, ruling: Ruling, waiting: Waiting) -> Result<bool, Refusal> {
        match ruling {
            Ruling::Pass => Ok(true),
            Ruling::Refuse(refusal) => Err(refusal),
            Ruling::Ask(question) => self.hold(*question, waiting).map(|()| false),
            Ruling::Wait(cause) => self.await_store(cause, waiting).map(|()| false),
        }
    }

    /// Records something that the sandbox itself blocked.
    pub fn blocked(&self, origin: &Origin, access: Access, reason: &str) {
        let mut state = self.state();
        let call = state.calls.of_branch(origin);
        state.refuse(call, access, reason);
    }

    pub fn mode(&self) -> Mode {
        self.state().mode
    }

    pub fn set_mode(&self, mode: Mode) -> Result<()> {
        self.state().mode = mode;
        self.record(None, Body::Mode { mode })
    }

    /// Records the finished writes, and with `open_too` those still going on.
    fn flush_journal(&self, journal: &mut Journal, open_too: bool) -> Result<()> {
        self.unwatched(|| {
            journal.flush(open_too, |records| {
                // An earlier event that is stored only now would close the open write that follows it.
                if records.is_empty() && self.trouble().is_none() {
                    return Ok(());
                }
                self.note_records(&mut self.state(), records);
                self.commit_aside()
            })
        })
    }

    /// Brings the timeline up to date with the disk.
    pub fn settle(&self) -> Result<()> {
        self.record_writes().and_then(|()| self.commit_aside())
    }

    fn record_writes(&self) -> Result<()> {
        self.lineage.end_writes();
        self.scan(false)?;
        self.flush_journal(&mut lock(&self.journal), true)
    }

    pub fn journal_watches(&self) -> Arc<crate::os::Watches> {
        lock(&self.journal).watches()
    }

    /// What the keeper needs should chiton die. It inherits `journal_watches` as `watches`.
    pub fn keepers_duty(&self, watches: std::os::fd::RawFd) -> Duty {
        Duty {
            store: (&self.policy.places.store).into(),
            session: self.session.clone(),
            workspace: (&self.policy.places.workspace).into(),
            max_file_size: self.policy.limits.max_file_size.0,
            watches,
        }
    }

    /// Closes the timeline. No sandboxed process is left by now.
    pub fn finish(&self, status: u8) -> Result<()> {
        self.unwatched(|| lock(&self.journal).close_all());
        self.report_raced_reads();
        self.withdraw_asks();
        self.scan(true)?;
        if self.scans.is_some() {
            self.store.baselines().end_scanning(&self.session)?;
        }
        self.is_over
            .store(true, std::sync::atomic::Ordering::SeqCst);
        self.end_calls(|_, _| true, false);
        self.settle_lineage()?;
        self.temp.remember(&self.store)?;
        let mut state = self.state();
        self.tend_flows(&mut state, true);
        state.note(None, Body::End { status });
        self.commit(&mut state)?;
        state.ended = true;
        self.store.recovery_files(&self.session).remove();
        self.store.trim_log();
        Ok(())
    }
}
