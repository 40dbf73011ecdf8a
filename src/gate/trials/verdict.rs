//! Asks whether to keep a call that has run on trial, and takes it back if not.

use std::collections::{BTreeSet, HashSet};
use std::sync::{Arc, Mutex};

use super::report::Report;
use crate::approvals::Question;
use crate::calls::Source;
use crate::changes::undo::{Calls, Plan, Step};
use crate::error::{Error, Result};
use crate::event::text::abridge;
use crate::event::{Access, Body, CallId, Reason};
use crate::gate::changes::Changes;
use crate::gate::context::{Context, Refusal, Stop};
use crate::gate::undo::LiveUndo;
use crate::policy::effects::AskScope;
use crate::process::{self, FrozenBy, Process};
use crate::sync::{Waiting, lock};

const MAX_UNTOLD: usize = 16;
const MAX_TITLE_CHARS: usize = 200;

pub struct Trials {
    context: Arc<Context>,
    changes: Arc<Changes>,
    undo: Arc<LiveUndo>,
    state: Mutex<State>,
    /// Held while a call is taken back.
    taking_back: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// The user has said no, and the ask lasts until the files are back.
    denied: HashSet<CallId>,
    /// The launched command still has their files open. They go back once it has let go.
    put_off: BTreeSet<CallId>,
    /// Those whose verdict a thread of `sweep` waits for.
    swept: HashSet<CallId>,
    /// What the model has yet to hear.
    untold: Vec<(CallId, String)>,
}

impl Trials {
    pub(in crate::gate) fn new(changes: &Arc<Changes>, undo: &Arc<LiveUndo>) -> Arc<Self> {
        Arc::new(Self {
            context: changes.context.clone(),
            changes: changes.clone(),
            undo: undo.clone(),
            state: Mutex::default(),
            taking_back: Mutex::default(),
        })
    }

    /// If the call is on trial, its run is over. Blocks until it has been kept or taken back.
    pub fn judge(self: &Arc<Self>, call: CallId, waiting: Waiting) {
        let approvals = &self.context.approvals;
        if !approvals.is_on_trial(call) {
            return;
        }
        // To take it back ends the process that waits here.
        let waiting = || waiting() || lock(&self.state).denied.contains(&call);
        let verdict = match self.question(call) {
            Ok(question) => self.context.wait_out(Stop::Ask(question.into()), &waiting),
            Err(error) => Err(error.into()),
        };
        let Err(Refusal::Denied(why)) = verdict else {
            approvals.end_trial(call);
            return;
        };
        let was_taken_back = lock(&self.state).denied.contains(&call);
        let outcome = if was_taken_back {
            Ok(())
        } else {
            self.take_back(call)
        };
        self.conclude(call, &why, outcome);
    }

    fn question(self: &Arc<Self>, call: CallId) -> Result<Question> {
        let context = &self.context;
        self.changes.settle()?;
        self.changes.tracer.losses.close(call);
        self.changes.tracer.losses.report();
        context.recorder.index()?;
        let Report { mut effects, diff } = Report::of(call, context)?;
        if self.has_background_job(call) {
            effects.insert(
                0,
                "it is still running: to take it back ends it, and to keep it lets it go on. This list is of the moment when the call returned".into(),
            );
        }
        let trials = self.clone();
        let on_denial = move || {
            lock(&trials.state).denied.insert(call);
            trials.take_back(call).map_err(|error| {
                lock(&trials.state).denied.remove(&call);
                error.hint("or approve it, and take back parts of it with `chiton undo --path`")
            })
        };
        let access = Access::Other {
            what: format!("keep what call {call} did"),
        };
        let who = context.policy.name.clone();
        Ok(Question {
            detail: diff,
            effects: Some(effects),
            consequence: Some("keeps it, and denying takes it back".into()),
            on_denial: Some(Arc::new(on_denial)),
            ..Question::new(call, who, access, Reason::TrialOver, AskScope::WholeCall)
        })
    }

    fn processes_of(&self, call: CallId) -> Vec<Process> {
        let Context {
            tree,
            origins,
            calls,
            ..
        } = &*self.context;
        let all = tree.pids().into_iter().filter_map(process::stat);
        let living = all.filter(|stat| !stat.is_zombie).map(|stat| stat.process);
        living
            .filter(|process| calls.of_branch(&origins.of(*process)) == Some(call))
            .collect()
    }

    /// A command that no hook announced is held just before its exit, and does not count.
    fn has_background_job(&self, call: CallId) -> bool {
        let mut open = self.context.calls.open_calls().into_iter();
        let source = open.find(|open| open.id == call).map(|open| open.source);
        let is_held = |process: &Process| source == Some(Source::Branch(*process));
        !self.processes_of(call).iter().all(is_held)
    }

    fn take_back(&self, call: CallId) -> Result<()> {
        let tree = &self.context.tree;
        let _one_at_a_time = lock(&self.taking_back);
        let processes = self.processes_of(call);
        if processes.is_empty() {
            return self.restore(call);
        }
        // Whatever waits for these processes must not go on before the files are back.
        self.plan(call)?
            .check_conflicts(&self.context.policy.places.workspace)?;
        tree.freeze(FrozenBy::Trial);
        tree.kill_now(self.processes_of(call));
        let restored = self.restore(call);
        tree.thaw(FrozenBy::Trial);
        restored
    }

    fn plan(&self, call: CallId) -> Result<Plan> {
        self.undo.plan(Step::Undo {
            calls: Calls::One(call),
            paths: Vec::new(),
            hunks: Vec::new(),
        })
    }

    fn restore(&self, call: CallId) -> Result<()> {
        let plan = self.plan(call)?;
        let mut holders = plan
            .writers
            .iter()
            .filter_map(|writer| writer.holder.as_ref());
        if holders.any(|holder| holder.is_the_agent) {
            lock(&self.state).put_off.insert(call);
            return Ok(());
        }
        if plan.is_empty() {
            return Ok(());
        }
        self.undo.restore(&plan)
    }

    fn conclude(&self, call: CallId, why: &str, outcome: Result<()>) {
        if !self.context.approvals.end_trial(call) {
            return;
        }
        let title = self.context.calls.title(call);
        let title = abridge(&title, MAX_TITLE_CHARS);
        let news = match outcome {
            Ok(()) => format!(
                "chiton ran `{title}` on trial, and the user took it back. Whatever its result says, its changes to files are undone. The reason: {why}"
            ),
            Err(error) => {
                self.note_failure(call, &error);
                format!(
                    "The user did not accept what `{title}` did, but its changes are still there. The reason: {why}"
                )
            }
        };
        let untold = &mut lock(&self.state).untold;
        if untold.len() < MAX_UNTOLD {
            untold.push((call, news));
        }
    }

    fn note_failure(&self, call: CallId, error: &Error) {
        let text = format!(
            "call {call} was not kept, but cannot be taken back: {}",
            error.cause
        );
        // If it cannot be stored now, the next commit tries again.
        let _ = self
            .context
            .recorder
            .record(Some(call), Body::Notice { text });
    }

    /// What the model has yet to hear of the calls that are over, and of `own`.
    pub fn take_untold(&self, own: Option<CallId>) -> Option<String> {
        let is_due = |(call, _): &mut (CallId, String)| {
            own == Some(*call) || !self.context.calls.is_open(*call)
        };
        let untold = &mut lock(&self.state).untold;
        let due: Vec<_> = untold
            .extract_if(.., is_due)
            .map(|(_, news)| news)
            .collect();
        (!due.is_empty()).then(|| due.join("\n"))
    }

    fn open_trials(&self, is_it: impl Fn(&Source) -> bool) -> Vec<CallId> {
        let mut trials = self.context.approvals.trials();
        if !trials.is_empty() {
            let open = self.context.calls.open_calls();
            trials.retain(|call| {
                open.iter()
                    .any(|open| open.id == *call && is_it(&open.source))
            });
        }
        trials
    }

    /// The trials that are over once this process exits.
    pub fn ending_with(&self, process: Process) -> Vec<CallId> {
        if self.context.tree.is_root(process) {
            return self.context.approvals.trials();
        }
        self.open_trials(|source| {
            [Source::Branch(process), Source::Burst(Some(process))].contains(source)
        })
    }

    /// The agent goes on to something else, so a burst of its own writes is over.
    pub(in crate::gate) fn judge_bursts(self: &Arc<Self>, waiting: Waiting) {
        for call in
            self.open_trials(|source| matches!(source, Source::Burst(_) | Source::ClosedBurst))
        {
            self.judge(call, waiting);
        }
    }

    /// Takes up the trials that have ended with no hook and no exit to wait in.
    pub(in crate::gate) fn sweep(self: &Arc<Self>) {
        let Context {
            approvals, calls, ..
        } = &*self.context;
        for call in approvals.trials() {
            if !calls.is_open(call)
                && !approvals.is_asking(call)
                && lock(&self.state).swept.insert(call)
            {
                let trials = self.clone();
                // An ask can take long, so it gets a thread.
                let _ = std::thread::Builder::new().spawn(move || trials.judge(call, &|| true));
            }
        }
    }

    /// Tries again to take back the calls whose files the launched command had open.
    pub(in crate::gate) fn catch_up(&self) {
        let put_off = std::mem::take(&mut lock(&self.state).put_off);
        for call in put_off {
            if let Err(error) = self.take_back(call) {
                self.note_failure(call, &error);
            }
        }
    }

    /// No process is left. What nobody has kept goes back.
    pub(in crate::gate) fn finish(&self) {
        let undecided = self.context.approvals.trials();
        lock(&self.state).put_off.extend(undecided);
        self.catch_up();
    }
}
