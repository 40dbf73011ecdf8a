//! The calls of a session, and which one an effect belongs to.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::origin::Origin;
use super::recognizer::Chore;
use crate::event::{Access, Body, CallId, Ending, Host, ToolName};
use crate::policy::is_beneath;
use crate::process::Process;
use crate::sync::lock;
use crate::timeline::Recorder;

/// A background command may start just after the agent reports its call as done.
const LATE_START: Duration = Duration::from_secs(5);
/// How many calls are remembered after their end.
const RECENT: u32 = 256;

/// How chiton came to know of a call.
#[derive(Clone, PartialEq, Eq)]
pub enum Source {
    /// A hook announced it, under this id of the agent's.
    Hook(String),
    /// chiton began it: at the MCP gateway, for a scan, or to have something to ask about.
    Chiton,
    /// A child of the root process, with its descendants.
    Branch(Process),
    /// Effects in quick succession by a process that lasts: the agent, a server of its own, or a shell that
    /// is typed into.
    Burst(Option<Process>),
    /// A burst that takes no further effect, and is about to end.
    ClosedBurst,
}

/// What people are shown of a call.
#[derive(Clone, Default)]
pub struct Label {
    pub tool: ToolName,
    pub summary: String,
    /// What it said that it would do.
    pub access: Option<Access>,
    /// What the model says that it is for.
    pub description: Option<String>,
    pub sub_agent: Option<String>,
}

pub struct OpenCall {
    pub id: CallId,
    pub source: Source,
    /// Since its latest effect.
    pub idle: Duration,
}

/// What a branch of the process tree is there for.
#[derive(Clone, Copy)]
pub enum Role {
    Chore(Chore),
    Call(CallId),
}

struct Call {
    source: Source,
    label: Label,
    /// What it announced, once it has been allowed. A command leaves the list when a process claims it.
    targets: Vec<Access>,
    /// Whether the agent would have run it outside its own sandbox.
    is_unwalled: bool,
    /// For one that a hook announced: the process that runs its command, and the status with which that exited.
    command: Option<(Process, Option<u8>)>,
    is_announced: bool,
    active: Instant,
}

impl Call {
    fn event(&self) -> Body {
        Body::Call {
            tool: self.label.tool.clone(),
            summary: self.label.summary.clone(),
            unannounced: !self.is_announced,
            access: self.label.access.clone(),
        }
    }
}

#[derive(Default)]
struct Table {
    calls: BTreeMap<CallId, Call>,
    last: u32,
    open: BTreeSet<CallId>,
    /// By the head of each branch.
    roles: HashMap<Process, Role>,
}

impl Table {
    fn role(&self, origin: &Origin) -> Option<Role> {
        match origin.assumed_call {
            Some(call) => Some(Role::Call(call)),
            None => self.roles.get(&origin.branch?).copied(),
        }
    }

    fn latest_open(&self, is_it: impl Fn(&Call) -> bool) -> Option<CallId> {
        let mut latest_first = self.open.iter().rev().copied();
        latest_first.find(|id| self.calls.get(id).is_some_and(&is_it))
    }

    fn latest_announcing(&self, is_it: impl Fn(&Access) -> bool) -> Option<CallId> {
        self.latest_open(|call| call.targets.iter().any(&is_it))
    }

    fn owner(&self, origin: &Origin, access: &Access) -> Option<CallId> {
        let role = self.role(origin);
        if let Some(Role::Call(call)) = role {
            return Some(call);
        }
        if origin.is_typed_into {
            return None;
        }
        self.latest_announcing(|target| match (target, access) {
            (Access::Command { .. }, _) => false,
            // What an MCP server does while one of its kind is called.
            (Access::Tool { .. }, _) => matches!(role, Some(Role::Chore(Chore::Configured))),
            (Access::Write { path: file }, Access::Write { path }) if is_beneath(file, path) => {
                true
            }
            _ => target.covers(access),
        })
    }

    /// The source of the call that an unannounced effect of `origin` would begin.
    fn source_for(&self, origin: &Origin) -> Source {
        match origin.branch {
            Some(head) if !matches!(self.role(origin), Some(Role::Chore(_))) => {
                Source::Branch(head)
            }
            head => Source::Burst(head.or(origin.process)),
        }
    }

    fn current(&self, origin: &Origin, access: &Access) -> Option<CallId> {
        self.owner(origin, access)
            .or_else(|| match self.source_for(origin) {
                burst @ Source::Burst(_) => self.latest_open(|call| call.source == burst),
                _ => None,
            })
    }

    fn begin(&mut self, source: Source, label: Label, recorder: &Recorder) -> CallId {
        self.last += 1;
        let id = CallId(self.last);
        if let Source::Branch(head) = source {
            self.roles.insert(head, Role::Call(id));
        }
        let call = Call {
            is_announced: matches!(source, Source::Hook(_) | Source::Chiton),
            command: None,
            source,
            label,
            targets: Vec::new(),
            is_unwalled: false,
            active: Instant::now(),
        };
        recorder.begin_call(id, call.event());
        self.calls.insert(id, call);
        self.open.insert(id);
        id
    }
}

pub struct Calls {
    recorder: Arc<Recorder>,
    table: Mutex<Table>,
}

impl Calls {
    pub fn new(recorder: Arc<Recorder>) -> Self {
        Self {
            recorder,
            table: Mutex::default(),
        }
    }

    pub fn begin(&self, source: Source, label: Label) -> CallId {
        lock(&self.table).begin(source, label, &self.recorder)
    }

    /// The call that this effect is part of. If there is none, one begins, and its source is returned too.
    pub fn current_or_begin(
        &self,
        origin: &Origin,
        access: &Access,
        label: impl FnOnce(&Source) -> Label,
    ) -> (CallId, Option<Source>) {
        let mut table = lock(&self.table);
        if let Some(id) = table.current(origin, access) {
            if let Some(call) = table.calls.get_mut(&id) {
                call.active = Instant::now();
            }
            return (id, None);
        }
        let source = table.source_for(origin);
        (
            table.begin(source.clone(), label(&source), &self.recorder),
            Some(source),
        )
    }

    /// False if it had ended already.
    pub fn end(&self, id: CallId, ending: Ending) -> bool {
        let mut table = lock(&self.table);
        let was_open = table.open.remove(&id);
        if was_open && let Some(call) = table.calls.get_mut(&id) {
            call.active = Instant::now();
            self.recorder.note(Some(id), Body::CallEnd(ending));
        }
        was_open
    }

    pub fn is_open(&self, id: CallId) -> bool {
        lock(&self.table).open.contains(&id)
    }

    /// A process is about to exit, and may be the command of an announced call.
    pub fn note_exit(&self, process: Process, status: u8) {
        let Table { calls, roles, .. } = &mut *lock(&self.table);
        if let Some(Role::Call(id)) = roles.get(&process)
            && let Some((head, exit)) = calls.get_mut(id).and_then(|call| call.command.as_mut())
            && *head == process
        {
            *exit = Some(status);
        }
    }

    /// The agent reports a call as over. Returns how it really ended, or None if its command runs on in the background:
    /// it then ends when that does.
    pub fn reported_over(&self, id: CallId, failed: bool) -> Option<Ending> {
        match self.read(id, |call| call.command) {
            Some((_, Some(status @ 1..))) => Some(Ending::exited(status)),
            Some((head, None)) if head.is_alive() => {
                self.change(id, |call| call.source = Source::Branch(head));
                None
            }
            Some((_, None)) => Some(Ending::KILLED),
            Some(_) | None => Some(Ending::reported(failed)),
        }
    }

    /// Whatever the process does next is a new call.
    pub fn close_burst(&self, id: CallId) {
        self.change(id, |call| call.source = Source::ClosedBurst);
    }

    pub fn open_calls(&self) -> Vec<OpenCall> {
        let table = lock(&self.table);
        let describe = |id: &CallId| {
            let call = table.calls.get(id)?;
            Some(OpenCall {
                id: *id,
                source: call.source.clone(),
                idle: call.active.elapsed(),
            })
        };
        table.open.iter().filter_map(describe).collect()
    }

    fn read<T: Default>(&self, id: CallId, read: impl FnOnce(&Call) -> T) -> T {
        lock(&self.table)
            .calls
            .get(&id)
            .map(read)
            .unwrap_or_default()
    }

    fn change(&self, id: CallId, change: impl FnOnce(&mut Call)) {
        if let Some(call) = lock(&self.table).calls.get_mut(&id) {
            change(call);
        }
    }

    /// Empty for a call that has been forgotten.
    pub fn label(&self, id: CallId) -> Label {
        self.read(id, |call| call.label.clone())
    }

    pub fn relabel(&self, id: CallId, label: Label) {
        self.change(id, |call| {
            call.label = label;
            self.recorder.rename_call(id, call.event());
        });
    }

    /// For lineage, which keeps only the start of it.
    pub fn title(&self, id: CallId) -> Arc<str> {
        self.read(id, |call| {
            let Label { tool, summary, .. } = &call.label;
            let tool = if tool.is_exec() { "" } else { tool.as_str() };
            format!("{tool} {summary:.400}").trim().into()
        })
    }

    /// From now on, effects on `targets` belong to this call.
    pub fn set_targets(&self, id: CallId, targets: Vec<Access>, is_unwalled: bool) {
        self.change(id, |call| {
            call.targets = targets;
            call.is_unwalled = is_unwalled;
        });
    }

    pub fn has_targets(&self, id: CallId) -> bool {
        self.read(id, |call| !call.targets.is_empty())
    }

    pub fn is_unwalled(&self, id: CallId) -> bool {
        self.read(id, |call| call.is_unwalled)
    }

    pub fn role(&self, origin: &Origin) -> Option<Role> {
        lock(&self.table).role(origin)
    }

    pub fn set_role(&self, branch: Process, role: Option<Role>) {
        let roles = &mut lock(&self.table).roles;
        match role {
            Some(role) => roles.insert(branch, role),
            None => roles.remove(&branch),
        };
    }

    /// The call whose command `origin` descends from.
    pub fn of_branch(&self, origin: &Origin) -> Option<CallId> {
        match self.role(origin) {
            Some(Role::Call(id)) => Some(id),
            _ => None,
        }
    }

    pub fn chore(&self, origin: &Origin) -> Option<Chore> {
        match self.role(origin) {
            Some(Role::Chore(chore)) => Some(chore),
            _ => None,
        }
    }

    /// The call that `origin` is part of, or else the open one that announced this very access.
    pub fn owner(&self, origin: &Origin, access: &Access) -> Option<CallId> {
        lock(&self.table).owner(origin, access)
    }

    /// The owner, or else the burst that `origin` is in.
    pub fn current(&self, origin: &Origin, access: &Access) -> Option<CallId> {
        lock(&self.table).current(origin, access)
    }

    /// Ties a branch to the announced call whose command it runs.
    pub fn claim(&self, branch: Process, command: &str) -> Option<CallId> {
        let wanted = Access::Command {
            command: command.trim().into(),
        };
        let Table {
            calls, open, roles, ..
        } = &mut *lock(&self.table);
        let mut recent = calls.iter_mut().rev().take(RECENT as usize);
        let (id, call) = recent.find(|(id, call)| {
            call.targets.contains(&wanted)
                && (open.contains(id) || call.active.elapsed() < LATE_START)
        })?;
        call.targets.clear();
        call.command = Some((branch, None));
        roles.insert(branch, Role::Call(*id));
        Some(*id)
    }

    /// The latest open call that a hook announced by this id.
    pub fn announced_as(&self, id: &str) -> Option<CallId> {
        lock(&self.table).latest_open(|call| matches!(&call.source, Source::Hook(own) if own == id))
    }

    /// The latest open call of a tool that a hook announced with this summary.
    pub fn announced_with(&self, tool: &ToolName, summary: &str) -> Option<CallId> {
        lock(&self.table).latest_open(|call| {
            matches!(call.source, Source::Hook(_))
                && call.label.tool == *tool
                && call.label.summary == summary
        })
    }

    /// The open call that said that it would write this, or something in it.
    pub fn announced_write(&self, path: &Path) -> Option<CallId> {
        lock(&self.table).latest_announcing(|target| match target {
            Access::Write { path: file } => {
                is_beneath(file, path) || target.covers(&Access::write(path))
            }
            _ => false,
        })
    }

    /// The open call that said that it would fetch from this host.
    pub fn announced_fetch(&self, host: &Host) -> Option<CallId> {
        lock(&self.table)
            .latest_announcing(|target| matches!(target, Access::Connect(own) if own == host))
    }

    /// The latest open call that could be doing anything.
    pub fn at_work(&self) -> Option<CallId> {
        lock(&self.table).latest_announcing(|target| {
            matches!(target, Access::Command { .. } | Access::Tool { .. })
        })
    }

    /// The head of each branch that has a role.
    pub fn branches(&self) -> HashSet<Process> {
        lock(&self.table).roles.keys().copied().collect()
    }

    /// Drops the calls that ended long ago and left no process, and returns them.
    pub fn forget_old(&self) -> Vec<CallId> {
        let Table {
            calls,
            last,
            open,
            roles,
        } = &mut *lock(&self.table);
        if calls.len() <= roles.len() + open.len() + 2 * RECENT as usize {
            return Vec::new();
        }
        let mut kept = open.clone();
        for role in roles.values() {
            if let Role::Call(id) = role {
                kept.insert(*id);
            }
        }
        let is_old = |id: &&CallId| id.0 + RECENT <= *last && !kept.contains(id);
        let old: Vec<CallId> = calls.keys().filter(is_old).copied().collect();
        for id in &old {
            calls.remove(id);
        }
        old
    }
}
