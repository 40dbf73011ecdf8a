//! Programs that are about to run, as the kernel sees them.

use std::path::{Path, PathBuf};

use super::announce::Motion;
use super::asks::Reach;
use super::calls::Role;
use super::{Chore, Detail, Gate, Origin, Refusal, Waiting};
use crate::event::text::command_line;
use crate::event::{Access, Body, CallId, Host};
use crate::lineage::Reader;
use crate::policy::{Judgement, Level, Zone, base_name, programs};

/// Of each word of a housekeeping command, and how many words; Claude Code's run to kilobytes.
const HOUSEKEEPING_KEPT: (usize, usize) = (200, 12);
const LINK_OPENERS: [&str; 4] = [
    "xdg-open",
    "x-www-browser",
    "sensible-browser",
    "www-browser",
];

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

impl Gate {
    pub fn exec(&self, origin: &Origin, exec: &Exec, waiting: Waiting) -> Result<(), Refusal> {
        if let Some(url) = link_to_open(exec) {
            return self.open_link(origin, url, waiting);
        }
        let mut origin = origin.clone();
        let standing = self.place(&mut origin, exec);
        let judgement = self.judge_exec(exec, &standing);
        let (mut call, needs_ruling) = match &standing {
            Standing::Launch => (None, judgement.level == Level::Deny),
            Standing::New(_) => (None, true),
            Standing::Explained(call) => {
                let is_accepted = |call| {
                    judgement
                        .reasons
                        .iter()
                        .all(|reason| self.state().calls[call].accepted.contains(reason))
                };
                (
                    *call,
                    judgement.level == Level::Deny
                        || judgement.level == Level::Ask && !call.is_some_and(is_accepted),
                )
            }
        };
        if origin.branch.is_none() || matches!(standing, Standing::New(_)) {
            self.end_gap();
        }
        if needs_ruling {
            let wrapped = if let Standing::New(command) = standing {
                command
            } else {
                None
            };
            call = Some(self.rule_on_exec(&origin, exec, wrapped, judgement, waiting)?);
        }

        let mut state = self.state();
        let is_root = state.processes.is_root(origin.process);
        state.processes.root_execs += u32::from(is_root);
        let irreversible = self.policy.is_irreversible(&exec.argv);
        // Over HTTP, `git push` does its work by this other command.
        if let Some(call) = call
            .filter(|_| irreversible && exec.name() == "git" && exec.argv.contains(&"push".into()))
        {
            state.calls[call]
                .accepted
                .extend([crate::policy::cannot_reverse("git send-pack")]);
        }
        let argv = if call.is_some() || is_root {
            exec.argv.clone()
        } else {
            abridge(&exec.argv)
        };
        state.note(
            call,
            Body::Exec {
                pid: origin.process.pid,
                parent: origin.runner.replace(origin.process.pid),
                argv,
                verified: exec.verified,
                irreversible,
            },
        );
        origin.argv = exec.argv.as_slice().into();
        origin.judged = origin.branch.is_some();
        origin.reader = Reader::of(&exec.argv, exec.interpreter.as_deref());
        let traced = origin.clone();
        // An approval of a shell is none of what is typed into it later.
        if call.is_some()
            && !is_root
            && programs::takes_typed_commands(exec.name(), exec.arguments())
            && (exec.reads_terminal)()
        {
            state.calls.roles.remove(&origin.process);
            origin.branch = None;
            origin.judged = false;
            origin.typed = true;
        }
        state.processes.insert(origin);
        self.await_record(state, waiting)?;
        if self.policy.budget.processes.is_some() {
            self.budgets.alert();
        }
        self.trace_exec(&traced, call, exec)
    }

    /// Whether the agent cannot have written this file.
    fn is_trusted(&self, file: &Path) -> bool {
        self.policy.files.zone(file) == Zone::Outside && !self.temp.may_change(file, &self.store)
    }

    fn judge_exec(&self, exec: &Exec, standing: &Standing) -> Judgement {
        let own = self
            .policy
            .judge_starting(&exec.cwd, |judge| match standing {
                Standing::New(Some(command)) => judge.script(command),
                _ => judge.exec(
                    &exec.argv,
                    &exec.file,
                    self.is_trusted(&exec.file),
                    matches!(standing, Standing::New(_)),
                ),
            });
        match standing {
            Standing::New(Some(command)) => {
                self.policy.judge_as_shell_call(command, &exec.cwd, own)
            }
            _ => own,
        }
    }

    fn rule_on_exec(
        &self,
        origin: &Origin,
        exec: &Exec,
        wrapped: Option<String>,
        judgement: Judgement,
        waiting: Waiting,
    ) -> Result<CallId, Refusal> {
        if wrapped.is_some() && !origin.typed {
            self.hook_missed(&mut self.state());
        }
        let named = match &wrapped {
            Some(command) => self.named_by_script(command, &exec.cwd),
            None => self.named_by(exec.arguments().iter().map(String::as_str), &exec.cwd),
        };
        let command = wrapped
            .unwrap_or_else(|| command_line(&exec.argv))
            .trim()
            .to_owned();
        let access = Access::Command {
            command: command.clone(),
        };
        let mut state = self.state();
        let id = self.call_for(&mut state, origin, &access);
        let call = &mut state.calls[id];
        call.names_more |= !named.is_empty();
        if !origin.judged {
            call.tool = "exec".into();
            call.summary = command.clone();
            call.access = Some(access.clone());
        }
        drop(state);
        let motion = Motion {
            call: id,
            who: origin.program(),
            access,
            judgement,
            detail: Detail::Command(command),
            named,
        };
        self.decide_only(waiting, |state| self.rule_on(state, &motion))
            .map(|()| id)
    }

    /// Works out what a process is now that it runs this program.
    fn place(&self, origin: &mut Origin, exec: &Exec) -> Standing {
        let state = self.state();
        if state.processes.is_root(origin.process) {
            return if state.processes.root_execs == 0 {
                Standing::Launch
            } else {
                Standing::Explained(None)
            };
        }
        let branch = *origin.branch.get_or_insert(origin.process);
        let role = state.calls.roles.get(&branch).copied();
        drop(state);
        let is_head = branch == origin.process;
        let recognizer = match (role, self.recognizer.as_ref().filter(|_| !origin.typed)) {
            (Some(Role::Call(call)), _) if origin.judged => return Standing::Explained(Some(call)),
            (Some(Role::Call(_)), _) | (_, None) => return Standing::New(None),
            (_, Some(recognizer)) => recognizer,
        };
        if is_head && role.is_none() && self.is_own_program(exec) {
            origin.branch = None;
            return Standing::Explained(None);
        }
        let wrapped = recognizer.tool_command(&exec.argv).filter(|_| is_head);
        if let Some(call) = wrapped
            .as_ref()
            .and_then(|command| self.state().calls.claim(branch, command))
        {
            return Standing::Explained(Some(call));
        }
        let chore = match (role, recognizer.chore(&exec.argv)) {
            (Some(Role::Chore(Chore::Configured)), _) => Chore::Configured,
            (_, Some(chore)) => chore,
            _ if wrapped.is_none() && (role.is_some() || self.is_housekeeping(exec)) => Chore::Own,
            _ => {
                self.state().calls.roles.remove(&branch);
                origin.judged = false;
                return Standing::New(wrapped);
            }
        };
        self.state().calls.roles.insert(branch, Role::Chore(chore));
        if is_head && role.is_none() && chore == Chore::Configured {
            origin.needs = recognizer.needs(&exec.argv);
        }
        Standing::Explained(None)
    }

    /// The agent's launcher may start the agent proper as a child, directly or through an interpreter.
    fn is_own_program(&self, exec: &Exec) -> bool {
        let script = exec
            .arguments()
            .iter()
            .find(|word| !word.starts_with('-'))
            .filter(|_| ["node", "bun"].contains(&exec.name()));
        let file = script.map_or_else(
            || exec.file.clone(),
            |script| self.policy.resolve(script, &exec.cwd),
        );
        self.policy.is_own_program(&file.to_string_lossy())
            && self.is_trusted(&file)
            && self.is_trusted(&exec.file)
    }

    fn is_housekeeping(&self, exec: &Exec) -> bool {
        let is_read_only = || self.judge_exec(exec, &Standing::New(None)).level == Level::ReadOnly;
        self.is_trusted(&exec.file) && (self.policy.is_housekeeping(&exec.argv) || is_read_only())
            || self.policy.files.zone(&exec.file) == Zone::State
                && self.policy.is_housekeeping(&exec.argv)
    }

    /// The sandbox has no display, so chiton offers to open the link outside.
    fn open_link(&self, origin: &Origin, url: &str, waiting: Waiting) -> Result<(), Refusal> {
        let access = Access::Other {
            what: format!("open {url} in your browser"),
        };
        self.decide(waiting, |state| {
            let call = self.call_for(state, origin, &access);
            let reason = "the page opens outside the sandbox, and is sent whatever the link holds";
            state.ask(self.question(
                call,
                origin,
                access.clone(),
                reason.into(),
                Reach::NamedEffect,
            ))
        })?;
        Err((self.open_link)(&self.policy, url).map_or_else(
            |error| Refusal::Denied(error.cause),
            |()| Refusal::DoneOutside,
        ))
    }
}

fn link_to_open<'a>(exec: &'a Exec) -> Option<&'a str> {
    let [url] = exec.arguments() else { return None };
    let is_web =
        (url.starts_with("https://") || url.starts_with("http://")) && Host::of_url(url).is_some();
    (LINK_OPENERS.contains(&exec.name()) && is_web).then_some(url)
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
