//! Programs that are about to run, as the kernel sees them.

use std::path::PathBuf;

use super::announce::{Motion, RUNS};
use super::{Detail, Gate, Origin, Refusal, Waiting};
use crate::event::text::command_line;
use crate::event::{Access, Body, CallId};
use crate::policy::Zone;
use crate::policy::commands::Rank;

/// Of each word of a housekeeping command, and how many words; Claude Code's run to kilobytes.
const HOUSEKEEPING_KEPT: (usize, usize) = (200, 12);

pub struct Exec {
    /// For a script, from the script's name on.
    pub argv: Vec<String>,
    /// The program, or the script.
    pub file: PathBuf,
    pub cwd: PathBuf,
    /// False if the process could still have changed these after they were read.
    pub verified: bool,
}

impl Gate {
    pub fn exec(&self, origin: &Origin, exec: &Exec, waiting: Waiting) -> Result<(), Refusal> {
        let files = &self.policy.files;
        let is_root = origin.branch.is_none();
        let is_launch = is_root && self.state().processes.root_execs == 0;
        let is_trusted =
            files.zone(&exec.file) == Zone::Outside && !self.temp.may_change(&exec.file, &self.store);
        let (mut call, is_explained) =
            if is_root { (None, true) } else { self.place(origin, exec, is_trusted) };
        if is_root || call.is_none() && !is_explained {
            self.end_gap();
        }

        let rank = self.policy.commands.rank_exec(&exec.argv, &exec.file, is_trusted);
        let needs_ruling = match &rank {
            _ if is_launch => false,
            Rank::Ask(reason) => !call.is_some_and(|call| self.state().calls[call].accepted.contains(reason)),
            Rank::Deny(_) => true,
            _ => !is_explained,
        };
        if needs_ruling {
            let command = self.tool_command(exec).unwrap_or_else(|| command_line(&exec.argv));
            let access = Access::Command { command: command.clone() };
            let mut state = self.state();
            let id = *call.insert(self.call_for(&mut state, origin, &access));
            if !origin.judged {
                (state.calls[id].tool, state.calls[id].summary) = ("exec".into(), command.clone());
            }
            drop(state);
            let reach = self.reach(exec.argv.iter().skip(1).map(String::as_str), &exec.cwd);
            let motion =
                Motion { call: id, access, rank, what: RUNS, detail: Detail::Command(command), reach };
            self.decide(waiting, |state| self.rule_on(state, &motion))?;
        }

        let mut state = self.state();
        state.processes.root_execs += u32::from(is_root);
        state.processes.insert(Origin {
            argv: exec.argv.as_slice().into(),
            judged: !is_root,
            ..origin.clone()
        });
        let argv = if call.is_some() || is_root { exec.argv.clone() } else { abridge(&exec.argv) };
        state.note(call, Body::Exec { pid: origin.process.pid, argv, verified: exec.verified });
        self.commit(&mut state).map_err(|error| Refusal::Denied(error.cause))
    }

    fn tool_command(&self, exec: &Exec) -> Option<String> {
        self.recognizer.as_ref()?.tool_command(&exec.argv)
    }

    /// Finds the call of a process below the root, and whether its command has been decided already.
    fn place(&self, origin: &Origin, exec: &Exec, is_trusted: bool) -> (Option<CallId>, bool) {
        let state = self.state();
        let call = state.calls.of_branch(origin);
        let (Some(recognizer), Some(branch), None) = (&self.recognizer, origin.branch, call) else {
            return (call, origin.judged);
        };
        let was_housekeeping = state.calls.is_housekeeping(origin);
        drop(state);
        if let Some(command) = recognizer.tool_command(&exec.argv) {
            let call = self.state().calls.claim(branch, &command);
            return (call, call.is_some());
        }
        let is_housekeeping = was_housekeeping
            || recognizer.is_housekeeping(&exec.argv)
            || is_trusted && self.policy.is_housekeeping(&exec.argv);
        if is_housekeeping {
            self.state().calls.mark_housekeeping(branch);
        }
        (None, is_housekeeping)
    }
}

fn abridge(argv: &[String]) -> Vec<String> {
    let (chars, words) = HOUSEKEEPING_KEPT;
    let shorten = |word: &String| match word.char_indices().nth(chars) {
        Some((end, _)) => format!("{}…", &word[..end]),
        None => word.clone(),
    };
    let skipped = argv.len().saturating_sub(words);
    let tail = argv.iter().skip(1 + skipped).map(shorten);
    argv.first().cloned().into_iter().chain((skipped > 0).then(|| "…".into())).chain(tail).collect()
}
