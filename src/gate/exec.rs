//! The guard on programs that are about to run, as the kernel sees them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::budgets::BudgetGuard;
use super::caches::Caches;
use super::call_ends::CallEnds;
use super::call_judge::{CallJudge, CallRequest};
use super::context::{Context, Refusal};
use super::files::temp::TempFiles;
use super::tracer::Tracer;
use super::trials::Trials;
use crate::approvals::Detail;
use crate::calls::{Chore, Label, Needs, Origin, Recognizer, Role};
use crate::error::Result;
use crate::event::text::command_line;
use crate::event::{Access, Body, CallId, Host, Reason, ToolName};
use crate::policy::effects::AskScope;
use crate::policy::known::KNOWN;
use crate::policy::readers::{Reader, runs_its_input};
use crate::policy::{Judgement, Level, Policy, Zone, base_name, git, programs};
use crate::process::{Process, ancestry};
use crate::sync::Waiting;

/// Of each word of a housekeeping command, and how many words; Claude Code's run to kilobytes.
const HOUSEKEEPING_KEPT: (usize, usize) = (200, 12);

pub struct Exec<'a> {
    /// For a script, from the script's name on.
    pub argv: Vec<String>,
    /// The program, or the script.
    pub file: PathBuf,
    /// For a script, the name of the program that runs it.
    pub interpreter: Option<String>,
    pub cwd: PathBuf,
    pub reads_terminal: &'a dyn Fn() -> bool,
    /// False if the process could still have changed these after they were read.
    pub verified: bool,
}

impl Exec<'_> {
    fn name(&self) -> &str {
        self.argv.first().map_or("", |program| base_name(program))
    }

    fn arguments(&self) -> &[String] {
        self.argv.get(1..).unwrap_or_default()
    }
}

/// How a program fits in.
enum Standing {
    /// The command that the user launched.
    Launch,
    /// Part of the agent, of its housekeeping, or of a call that has been decided.
    Explained(Option<CallId>),
    /// It starts a call that no hook announced, with this tool command if it wraps one.
    New(Option<String>),
}

pub struct ExecGuard {
    pub(super) context: Arc<Context>,
    pub(super) judge: Arc<CallJudge>,
    pub(super) temp: Arc<TempFiles>,
    pub(super) tracer: Arc<Tracer>,
    pub(super) call_ends: Arc<CallEnds>,
    pub(super) trials: Arc<Trials>,
    pub(super) budgets: Arc<BudgetGuard>,
    pub(super) caches: Caches,
    /// Opens a web page on the user's desktop.
    pub(super) open_link: fn(&Policy, &str) -> Result<()>,
}

impl ExecGuard {
    pub fn exec(&self, process: Process, exec: &Exec, waiting: Waiting) -> Result<(), Refusal> {
        let context = &self.context;
        let mut origin = context.origins.of(process);
        if let Some(url) = link_to_open(exec) {
            return self.open_outside(&origin, url, waiting);
        }
        let standing = self.place(process, &mut origin, exec);
        let mut judgement = self.judge_exec(exec, &standing);
        if context.is_on_trial(context.calls.of_branch(&origin)) {
            judgement = self.held_in_trial(exec, judgement);
        }
        if origin.branch.is_none() || matches!(standing, Standing::New(_)) {
            self.trials.judge_bursts(waiting);
            self.call_ends.end_bursts();
        }
        let call = match standing {
            Standing::Launch if judgement.level != Level::Deny => None,
            Standing::Explained(call) if self.is_accepted(call, &judgement) => call,
            Standing::New(wrapped) => {
                Some(self.decide(&origin, exec, wrapped, judgement, waiting)?)
            }
            _ => Some(self.decide(&origin, exec, None, judgement, waiting)?),
        };
        self.note(process, &mut origin, exec, call);
        self.remember(process, origin.clone(), exec, call);
        context.recorder.commit_patiently(waiting)?;
        if context.policy.budget.processes.is_some() {
            self.budgets.alert();
        }
        if let Some(call) = call {
            self.open_local_remote(process, call, exec);
        }
        self.caches.before_running(&exec.argv);
        self.trace(&origin, call, exec)
    }

    /// For a helper that has just been loaded, and has variables to get.
    pub fn needs_of(&self, process: Process) -> Option<Arc<Needs>> {
        let origin = self.context.origins.of(process);
        origin
            .needs
            .filter(|needs| !needs.values.is_empty() && origin.branch == Some(process))
    }

    /// Works out what a process is now that it runs this program.
    fn place(&self, process: Process, origin: &mut Origin, exec: &Exec) -> Standing {
        let Context {
            tree,
            origins,
            calls,
            recognizer,
            ..
        } = &*self.context;
        if tree.is_root(process) {
            return if origins.root_execs() == 0 {
                Standing::Launch
            } else {
                Standing::Explained(None)
            };
        }
        let branch = *origin.branch.get_or_insert(process);
        let role = calls.role(origin);
        if let Some(Role::Call(call)) = role {
            return if origin.is_judged {
                Standing::Explained(Some(call))
            } else {
                Standing::New(None)
            };
        }
        let Some(recognizer) = recognizer.as_deref().filter(|_| !origin.is_typed_into) else {
            return Standing::New(None);
        };
        let is_head = branch == process;
        let is_fresh = is_head && role.is_none();
        if is_fresh && self.is_own_program(exec) {
            origin.branch = None;
            return Standing::Explained(None);
        }
        let wrapped = recognizer.tool_command(&exec.argv).filter(|_| is_head);
        if let Some(call) = wrapped
            .as_ref()
            .and_then(|command| calls.claim(branch, command))
        {
            return Standing::Explained(Some(call));
        }
        let chore = self.chore(recognizer, role, exec, wrapped.is_some());
        calls.set_role(branch, chore.map(Role::Chore));
        if chore.is_none() {
            origin.is_judged = false;
            return Standing::New(wrapped);
        }
        if is_fresh && chore == Some(Chore::Configured) {
            origin.needs = recognizer.needs(&exec.argv);
        }
        Standing::Explained(None)
    }

    /// None if the program is no part of what the agent runs by itself.
    fn chore(
        &self,
        recognizer: &dyn Recognizer,
        role: Option<Role>,
        exec: &Exec,
        wraps_a_command: bool,
    ) -> Option<Chore> {
        if matches!(role, Some(Role::Chore(Chore::Configured))) {
            return Some(Chore::Configured);
        }
        recognizer.chore(&exec.argv).or_else(|| {
            (!wraps_a_command && (role.is_some() || self.is_housekeeping(exec)))
                .then_some(Chore::Own)
        })
    }

    /// The agent's launcher may start the agent proper as a child, directly or through an interpreter.
    fn is_own_program(&self, exec: &Exec) -> bool {
        let policy = &self.context.policy;
        let script = exec.arguments().iter().find(|word| !word.starts_with('-'));
        let file = match script {
            Some(script) if KNOWN.script_launchers.contains(exec.name()) => {
                policy.resolve(script, &exec.cwd)
            }
            _ => exec.file.clone(),
        };
        policy.is_own_program(&file.to_string_lossy())
            && self.is_trusted(&file)
            && self.is_trusted(&exec.file)
    }

    fn is_housekeeping(&self, exec: &Exec) -> bool {
        let policy = &self.context.policy;
        let is_listed = policy.is_housekeeping(&exec.argv);
        if self.is_trusted(&exec.file) {
            return is_listed
                || self.judge_exec(exec, &Standing::New(None)).level == Level::ReadOnly;
        }
        is_listed && policy.files.zone(&exec.file) == Zone::State
    }

    /// Whether the agent cannot have written this file.
    fn is_trusted(&self, file: &Path) -> bool {
        self.context.policy.files.zone(file) == Zone::Outside && !self.temp.may_change(file)
    }

    fn judge_exec(&self, exec: &Exec, standing: &Standing) -> Judgement {
        let policy = &self.context.policy;
        if let Standing::New(Some(command)) = standing {
            let own = self
                .judge
                .starting(&exec.cwd, |judge| judge.script(command));
            return policy.judge_as_shell_call(command, &exec.cwd, own);
        }
        let is_trusted = self.is_trusted(&exec.file);
        let is_new = matches!(standing, Standing::New(_));
        self.judge.starting(&exec.cwd, |judge| {
            judge.exec(&exec.argv, &exec.file, is_trusted, is_new)
        })
    }

    /// In a trial, a command that undo cannot reverse asks, whichever rule speaks of it.
    fn held_in_trial(&self, exec: &Exec, judgement: Judgement) -> Judgement {
        let asks_already = matches!(judgement.reasons.first(), Some(Reason::Irreversible(_)));
        if asks_already || !self.context.policy.is_irreversible(&exec.argv) {
            return judgement;
        }
        judgement.and(Judgement::new(
            Level::Ask,
            Reason::Irreversible(command_line(&exec.argv)),
        ))
    }

    /// Whether a program within a decided call needs no decision of its own.
    fn is_accepted(&self, call: Option<CallId>, judgement: &Judgement) -> bool {
        match (judgement.level, call) {
            (Level::Deny, _) | (Level::Ask, None) => false,
            (Level::Ask, Some(call)) => self.context.approvals.permits(call, |permits| {
                judgement
                    .reasons
                    .iter()
                    .all(|reason| permits.accepted.contains(reason))
            }),
            _ => true,
        }
    }

    fn decide(
        &self,
        origin: &Origin,
        exec: &Exec,
        wrapped: Option<String>,
        judgement: Judgement,
        waiting: Waiting,
    ) -> Result<CallId, Refusal> {
        let context = &self.context;
        if wrapped.is_some() && !origin.is_typed_into {
            context.hooks.missed();
        }
        let named = match &wrapped {
            Some(command) => self.judge.named_by_script(command, &exec.cwd),
            None => self
                .judge
                .named_by(exec.arguments().iter().map(String::as_str), &exec.cwd),
        };
        let command = wrapped
            .unwrap_or_else(|| command_line(&exec.argv))
            .trim()
            .to_owned();
        let access = Access::Command {
            command: command.clone(),
        };
        let call = context.call_for(origin, &access);
        if !origin.is_judged {
            let label = Label {
                tool: ToolName::exec(),
                summary: command.clone(),
                access: Some(access.clone()),
                ..Label::default()
            };
            context.calls.relabel(call, label);
        }
        let request = CallRequest {
            named,
            cwd: Some(exec.cwd.clone()),
            can_try: !context.policy.is_irreversible(&exec.argv),
            ..CallRequest::new(
                call,
                origin.program(),
                access,
                judgement,
                Detail::Command(command),
            )
        };
        context.decide_uncommitted(waiting, || self.judge.check(&request))?;
        Ok(call)
    }

    /// Notes the event, and makes `origin` that of the new program.
    fn note(&self, process: Process, origin: &mut Origin, exec: &Exec, call: Option<CallId>) {
        let Context {
            policy,
            approvals,
            recorder,
            tree,
            ..
        } = &*self.context;
        let irreversible = policy.is_irreversible(&exec.argv);
        if irreversible && let Some(call) = call {
            for command in programs::delegates_to(exec.name(), exec.arguments()) {
                approvals.change_permits(call, |permits| {
                    permits.accepted.push(Reason::Irreversible(command.into()));
                });
            }
        }
        let is_housekeeping = call.is_none() && !tree.is_root(process);
        let event = Body::Exec {
            pid: process.pid,
            parent: origin.exec_pid.replace(process.pid),
            argv: if is_housekeeping {
                abridge(&exec.argv)
            } else {
                exec.argv.clone()
            },
            verified: exec.verified,
            irreversible,
        };
        recorder.note(call, event);
        origin.argv = exec.argv.as_slice().into();
        origin.is_judged = origin.branch.is_some();
        origin.reader = Reader::of(&exec.argv, exec.interpreter.as_deref());
    }

    /// A push that has passed may go on into a repository on this machine, but not into its hooks or config.
    fn open_local_remote(&self, process: Process, call: CallId, exec: &Exec) {
        let Context {
            policy,
            approvals,
            origins,
            ..
        } = &*self.context;
        let Some(push) = KNOWN
            .delegation
            .iter()
            .find(|known| known.receiver == exec.name())
        else {
            return;
        };
        // Between the two there is a shell.
        let has_passed = ancestry(process.pid).skip(1).take(2).any(|above| {
            let pusher = origins.of(above.process);
            pusher.program() == push.program && policy.is_irreversible(&pusher.argv)
        });
        let named = exec
            .arguments()
            .last()
            .map(|word| policy.resolve(word, &exec.cwd));
        let Some(folder) = named
            .and_then(|named| git::folder_at(&named))
            .filter(|_| has_passed && self.is_trusted(&exec.file))
        else {
            return;
        };
        let writes = push
            .receiver_writes
            .iter()
            .map(|name| Access::write(&folder.join(name)));
        approvals.change_permits(call, |permits| {
            permits
                .allowed
                .extend(writes.chain([Access::read(&folder)]));
        });
    }

    fn remember(&self, process: Process, mut origin: Origin, exec: &Exec, call: Option<CallId>) {
        let Context {
            tree,
            calls,
            origins,
            ..
        } = &*self.context;
        // An approval of a shell is none of what is typed into it later.
        if call.is_some()
            && !tree.is_root(process)
            && programs::takes_typed_commands(exec.name(), exec.arguments())
            && (exec.reads_terminal)()
        {
            calls.set_role(process, None);
            origin = Origin {
                branch: None,
                is_judged: false,
                is_typed_into: true,
                ..origin
            };
        }
        origins.update(process, origin);
    }

    fn trace(&self, origin: &Origin, call: Option<CallId>, exec: &Exec) -> Result<(), Refusal> {
        let recognizer = self.context.recognizer.as_ref();
        let wrapped = recognizer.and_then(|recognizer| recognizer.tool_command(&exec.argv));
        let script = wrapped.as_deref().or(programs::shell_script(&exec.argv));
        if !self.context.is_own_business(origin, call)
            && runs_its_input(&exec.argv, script)
            && (script.is_some() || !(exec.reads_terminal)())
        {
            self.tracer.runs_its_input(call);
        }
        self.tracer.used(origin, call, &exec.file, true)
    }

    /// The sandbox has no display, so chiton offers to open the link outside.
    fn open_outside(&self, origin: &Origin, url: &str, waiting: Waiting) -> Result<(), Refusal> {
        let context = &self.context;
        let access = Access::Other {
            what: format!("open {url} in your browser"),
        };
        context.decide(waiting, || {
            let call = context.call_for(origin, &access);
            context.ask(context.question(
                call,
                origin,
                access.clone(),
                Reason::OpensLink,
                AskScope::NamedEffect,
            ))
        })?;
        (self.open_link)(&context.policy, url)?;
        Err(Refusal::DoneOutside)
    }
}

fn link_to_open<'a>(exec: &'a Exec) -> Option<&'a str> {
    let [url] = exec.arguments() else { return None };
    let is_web =
        (url.starts_with("https://") || url.starts_with("http://")) && Host::of_url(url).is_some();
    (KNOWN.link_openers.contains(exec.name()) && is_web).then_some(url)
}

fn abridge(argv: &[String]) -> Vec<String> {
    let (chars, words) = HOUSEKEEPING_KEPT;
    let shorten = |word: &String| match word.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &word[..end]),
        None => word.clone(),
    };
    let skipped = argv.len().saturating_sub(words);
    let tail = argv.iter().skip(1 + skipped).map(shorten);
    argv.first()
        .cloned()
        .into_iter()
        .chain((skipped > 0).then(|| "…".into()))
        .chain(tail)
        .collect()
}
