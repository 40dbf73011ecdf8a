//! Every effect of the agent passes a guard here: it is tied to a call, decided or asked about, and recorded.
//!
//! `Gate` only builds the guards and holds them. `docs/architecture.md` has the threads and locks.

mod baseline;
mod budgets;
mod caches;
mod call_ends;
mod call_judge;
mod changes;
mod context;
mod conversation;
mod drafts;
mod exec;
mod files;
pub mod logins;
mod losses;
pub mod mcp;
mod mcp_traffic;
mod network;
mod permissions;
mod scans;
mod taint;
mod tool_call;
mod tool_calls;
mod tracer;
mod trials;
mod undo;
mod upkeep;

use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use baseline::Baseline;
pub use context::Refusal;
pub use drafts::install::install_copy;
pub use drafts::open::Draft;
pub use exec::Exec;
pub use files::classifier::{Classifier, first_guarded_read};
pub use files::folder_moves::{Listing, MAX_MOVED_PATHS, edit_of};
pub use files::guarded::content::MAX_VETTED_BYTES;
pub use files::intent::Intent;
pub use files::tree_lock::{Admission, TreeLock};
pub use mcp::McpServer;
pub use network::flows::Flow;
pub use network::names::Names;
pub use network::peers::{Diverted, Peer, PeerAddress};
pub use network::servers;
pub use tool_call::{ToolCall, ToolKind};

use self::budgets::BudgetGuard;
use self::caches::Caches;
use self::call_ends::CallEnds;
use self::call_judge::CallJudge;
use self::changes::Changes;
use self::context::Context;
use self::conversation::Conversation;
use self::drafts::settle::GuardedFiles;
use self::exec::ExecGuard;
use self::files::copies::Copies;
use self::files::guarded::by_content::ContentGuard;
use self::files::reads::ReadGuard;
use self::files::secrets::Secrets;
use self::files::temp::TempFiles;
use self::files::writes::WriteGuard;
use self::losses::Losses;
use self::mcp::McpGuard;
use self::mcp_traffic::McpTraffic;
use self::network::flows::Flows;
use self::network::guard::NetworkGuard;
use self::network::sends::SendCheck;
use self::permissions::Permissions;
use self::scans::Scans;
use self::taint::Taint;
use self::tool_calls::ToolCallGuard;
use self::tracer::Tracer;
use self::trials::Trials;
use self::undo::LiveUndo;
use self::upkeep::Upkeep;
use crate::approvals::{Approvals, Grants, Leases};
use crate::calls::{Calls, Hooks, Origin, Origins, Recognizer};
use crate::changes::{Journal, RecoverySpec};
use crate::error::Result;
use crate::event::{Access, Mode, Reason};
use crate::lineage::Tracker;
use crate::os::Probe;
use crate::policy::Policy;
use crate::process::{Process, ProcessTree, TreeControl};
use crate::sync::Waker;
use crate::timeline::{Log, Recorder, Store};

pub struct Options {
    pub mode: Mode,
    /// None waits for ever.
    pub ask_timeout: Option<Duration>,
    pub recognizer: Option<Box<dyn Recognizer>>,
    /// For a back end that sees no write.
    pub baseline: Option<Baseline>,
    /// False if the policy watches no reads, and there is nothing whose read the supervisor must stop.
    pub guards_reads: bool,
    /// Called when there is a new event, ask or status.
    pub wake: Waker,
    /// Opens a web page on the user's desktop.
    pub open_link: fn(&Policy, &str) -> Result<()>,
    pub probe: Probe,
    pub tree_control: &'static dyn TreeControl,
}

pub struct Gate {
    pub policy: Arc<Policy>,
    pub context: Arc<Context>,
    pub guards_reads: bool,

    pub reads: Arc<ReadGuard>,
    pub writes: Arc<WriteGuard>,
    pub guarded: Arc<GuardedFiles>,
    pub exec: ExecGuard,
    pub tool_calls: Arc<ToolCallGuard>,
    pub network: Arc<NetworkGuard>,
    pub mcp: McpGuard,
    pub budgets: Arc<BudgetGuard>,

    pub secrets: Arc<Secrets>,
    pub temp: Arc<TempFiles>,
    pub copies: Arc<Copies>,
    pub flows: Arc<Flows>,
    pub changes: Arc<Changes>,
    pub call_ends: Arc<CallEnds>,
    pub permissions: Permissions,
    pub undo: Arc<LiveUndo>,
    pub trials: Arc<Trials>,
    pub conversation: Arc<Conversation>,
    _upkeep: Arc<Upkeep>,
}

fn new_context(
    policy: Arc<Policy>,
    store: Arc<Store>,
    log: Arc<Log>,
    options: &mut Options,
) -> Context {
    let wake = &options.wake;
    let session = log.session.clone();
    let recorder = Arc::new(Recorder::start(store.clone(), log, wake.clone()));
    let tree = Arc::new(ProcessTree::new(options.tree_control));
    let approvals = Approvals::new(
        recorder.clone(),
        wake.clone(),
        session.clone(),
        policy.places.workspace.clone(),
        options.mode,
        options.ask_timeout,
        policy.approver.is_some(),
    );
    Context {
        origins: Origins::new(tree.clone()),
        calls: Calls::new(recorder.clone()),
        hooks: Hooks::new(
            recorder.clone(),
            wake.clone(),
            policy.has_hooks(),
            policy.inherited.mode,
        ),
        approvals: Arc::new(approvals),
        lineage: Tracker::new(store.clone(), session.clone()),
        recognizer: options.recognizer.take(),
        policy,
        store,
        session,
        recorder,
        tree,
    }
}

fn new_changes(
    context: &Arc<Context>,
    taint: &Arc<Taint>,
    options: &mut Options,
) -> Result<Changes> {
    let Context {
        policy,
        store,
        recorder,
        ..
    } = &**context;
    let tracer = Arc::new(Tracer {
        context: context.clone(),
        taint: taint.clone(),
        losses: Losses::new(context.clone()),
    });
    let journal = Journal::new(
        store.clone(),
        recorder.log.clone(),
        &policy.places.workspace,
        policy.limits,
        options.probe,
    )?;
    let begin_scans = |baseline| Scans::begin(context.clone(), tracer.clone(), baseline);
    Ok(Changes {
        context: context.clone(),
        secrets: Arc::new(Secrets::new(context.clone(), taint.clone())?),
        journal: Mutex::new(journal),
        scans: options.baseline.take().map(begin_scans).transpose()?,
        tracer,
    })
}

fn new_reads(changes: &Changes, temp: &Arc<TempFiles>, copies: &Arc<Copies>) -> Arc<ReadGuard> {
    Arc::new(ReadGuard {
        context: changes.context.clone(),
        secrets: changes.secrets.clone(),
        temp: temp.clone(),
        copies: copies.clone(),
        taint: changes.tracer.taint.clone(),
        tracer: changes.tracer.clone(),
        loadable: Arc::default(),
    })
}

fn new_network(changes: &Arc<Changes>, mcp_traffic: &Arc<McpTraffic>) -> Arc<NetworkGuard> {
    let Changes {
        context, tracer, ..
    } = &**changes;
    let sends = SendCheck {
        context: context.clone(),
        taint: tracer.taint.clone(),
        changes: changes.clone(),
    };
    Arc::new(NetworkGuard::new(
        context.clone(),
        tracer.clone(),
        mcp_traffic.clone(),
        sends,
    ))
}

fn new_writes(reads: &Arc<ReadGuard>) -> Arc<WriteGuard> {
    Arc::new(WriteGuard {
        context: reads.context.clone(),
        secrets: reads.secrets.clone(),
        temp: reads.temp.clone(),
        tracer: reads.tracer.clone(),
        content: ContentGuard::new(reads.context.clone()),
        reads: reads.clone(),
    })
}

fn new_permissions(judge: &Arc<CallJudge>, flows: &Arc<Flows>) -> Permissions {
    let Context {
        policy,
        recorder,
        approvals,
        session,
        ..
    } = &*judge.context;
    let secrets = judge.secrets.clone();
    let is_secret = Box::new(move |path: &_| secrets.is_secret(path));
    Permissions {
        context: judge.context.clone(),
        judge: judge.clone(),
        flows: flows.clone(),
        grants: Grants::new(
            policy.clone(),
            recorder.clone(),
            approvals.clone(),
            session.clone(),
            is_secret,
        ),
        leases: Leases::new(recorder.clone(), session.clone()),
    }
}

impl Gate {
    /// Builds each part from those before it.
    pub fn open(
        policy: Arc<Policy>,
        store: Arc<Store>,
        log: Arc<Log>,
        mut options: Options,
    ) -> Result<Arc<Self>> {
        let context = Arc::new(new_context(policy.clone(), store, log, &mut options));
        let taint = Arc::new(Taint::default());
        let changes = Arc::new(new_changes(&context, &taint, &mut options)?);
        let secrets = changes.secrets.clone();
        let tracer = changes.tracer.clone();
        let temp = Arc::new(TempFiles::new(context.clone()));
        let copies = Arc::new(Copies::new(context.clone())?);
        let mcp_traffic = Arc::new(McpTraffic::new(context.clone()));
        let call_ends = Arc::new(CallEnds {
            context: context.clone(),
            changes: changes.clone(),
            mcp_traffic: mcp_traffic.clone(),
        });
        let budgets = BudgetGuard::start(context.clone(), call_ends.clone(), options.probe);
        let reads = new_reads(&changes, &temp, &copies);
        let network = new_network(&changes, &mcp_traffic);
        let flows = Arc::new(Flows::new(
            context.clone(),
            network.clone(),
            budgets.clone(),
        ));
        let judge = Arc::new(CallJudge {
            context: context.clone(),
            secrets: secrets.clone(),
            temp: temp.clone(),
            network: network.clone(),
        });
        let tool_calls = Arc::new(ToolCallGuard {
            context: context.clone(),
            judge: judge.clone(),
            changes: changes.clone(),
            call_ends: call_ends.clone(),
            mcp_traffic,
        });
        if policy.capabilities.intercepts() && options.guards_reads {
            secrets.clone().watch_all();
        }
        let writes = new_writes(&reads);
        let guarded = GuardedFiles::new(&writes, &budgets, &changes, options.probe);
        let undo = Arc::new(LiveUndo {
            context: context.clone(),
            changes: changes.clone(),
            probe: options.probe,
            wake: options.wake,
        });
        let trials = Trials::new(&changes, &undo);
        let conversation = Arc::new(Conversation::new(context.clone(), secrets.clone()));
        let upkeep = Upkeep {
            trials: trials.clone(),
            conversation: conversation.clone(),
            changes: changes.clone(),
            call_ends: call_ends.clone(),
            flows: flows.clone(),
            guarded: guarded.clone(),
        };
        Ok(Arc::new(Self {
            writes,
            guarded,
            permissions: new_permissions(&judge, &flows),
            exec: ExecGuard {
                context: context.clone(),
                judge,
                temp: temp.clone(),
                tracer,
                trials: trials.clone(),
                call_ends: call_ends.clone(),
                budgets: budgets.clone(),
                caches: Caches::new(context.clone()),
                open_link: options.open_link,
            },
            mcp: McpGuard::new(context.clone(), tool_calls.clone()),
            undo,
            trials,
            conversation,
            _upkeep: upkeep.start(),
            guards_reads: options.guards_reads,
            policy,
            context,
            reads,
            tool_calls,
            network,
            budgets,
            secrets,
            temp,
            copies,
            flows,
            changes,
            call_ends,
        }))
    }

    /// The command has been launched as `root`, below this keeper.
    pub fn plant_root(&self, keeper: i32, root: Process) {
        self.context.tree.plant(keeper, root);
        self.context.origins.add_root(root);
        self.changes.journal().set_keeper(keeper);
    }

    /// What the keeper needs should chiton die. It inherits the journal's watches as `watches`.
    pub fn recovery_spec(&self, watches: RawFd) -> RecoverySpec {
        RecoverySpec {
            store: (&self.policy.places.store).into(),
            session: self.context.session.clone(),
            workspace: (&self.policy.places.workspace).into(),
            max_file_size: self.policy.limits.max_file_size.0,
            watches,
        }
    }

    /// A back end takes this before it resolves the paths of a change.
    pub fn lock_tree(&self) -> TreeLock<'_> {
        TreeLock::new(&self.writes, &self.budgets, &self.changes)
    }

    /// Runs work that opens a credential's file. That may be in the workspace, where each open is watched for.
    pub fn reading_a_credential<T>(&self, work: impl FnOnce() -> T) -> T {
        let _keeps_the_watcher_waiting = self.changes.journal();
        self.secrets.as_chitons_own(work)
    }

    /// Records something that the sandbox or the proxy refused by itself, unless it was only a probe.
    pub fn blocked(&self, origin: &Origin, access: Access, reason: &str) {
        if access
            .path()
            .is_some_and(|path| self.policy.files.is_quiet(path) && !origin.names(path))
        {
            return;
        }
        let call = self.context.calls.of_branch(origin);
        self.context
            .recorder
            .note_refusal(call, access, &Reason::Unsupported(reason.into()));
    }

    /// Closes the timeline. No sandboxed process is left by now.
    pub fn finish(&self, status: u8) -> Result<()> {
        let Context {
            approvals,
            recorder,
            store,
            ..
        } = &*self.context;
        self.guarded.finish();
        self.copies.report_unsaved_logins();
        self.secrets
            .unwatched(|| self.changes.journal().close_all());
        self.secrets.report_raced_reads();
        approvals.withdraw_all();
        if let Some(scans) = &self.changes.scans {
            scans.finish()?;
        }
        self.call_ends.end_all(status);
        self.trials.finish();
        self.changes.settle_lineage()?;
        self.conversation.save();
        self.temp.remember()?;
        self.flows.review(true);
        recorder.close(status)?;
        store.trim_log();
        Ok(())
    }
}
