//! Runs the user's `[approver]` for each ask, outside the sandbox and beside the screen. The first answer wins.

use std::collections::HashSet;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal};

use crate::approvals::{Answer, Answerer, Approval, Ask};
use crate::error::{Context, Error, Result};
use crate::event::Body;
use crate::gate::Gate;
use crate::policy::answers::Approver;
use crate::policy::grants::Term;
use crate::policy::{Policy, Zone, canonical, shell};
use crate::sync::Waker;

const MAX_OUTPUT_BYTES: u64 = 4096;
const CHECK_EVERY: Duration = Duration::from_millis(20);

/// An agent that could rewrite the approver could answer its own asks.
pub fn check(policy: &Policy) -> Result<()> {
    let Some(approver) = &policy.approver else {
        return Ok(());
    };
    let words = shell::parse(&approver.command)
        .unwrap_or_default()
        .commands
        .concat();
    let mut paths = words
        .iter()
        .map(|word| policy.resolve(&word.text, "/".as_ref()));
    match paths.find(|path| path.is_file() && policy.files.zone(path) != Zone::Outside) {
        Some(path) => Err(Error::new(format!(
            "the agent could change your approver, {}",
            path.display()
        ))
        .hint("keep it outside the workspace, as in ~/.config/chiton")),
        None => Ok(()),
    }
}

/// Watches for asks until the result is dropped.
pub fn start(gate: &Arc<Gate>) -> Option<Waker> {
    let approver = gate.policy.approver.clone()?;
    let (subscribed, changes) = gate.context.approvals.watchers.subscribe();
    let gate = gate.clone();
    std::thread::spawn(move || {
        let mut known = HashSet::new();
        for () in changes {
            let asks = gate.context.approvals.pending();
            for ask in asks.iter().filter(|ask| !known.contains(&ask.id)) {
                let (gate, approver, ask) = (gate.clone(), approver.clone(), ask.clone());
                std::thread::spawn(move || consult(&gate, &approver, &ask));
            }
            known = asks.iter().map(|ask| ask.id.clone()).collect();
        }
    });
    Some(subscribed)
}

fn consult(gate: &Gate, approver: &Approver, ask: &Ask) {
    let context = &gate.context;
    let answer = |output: String| match parse(&output) {
        Some((answer, why)) => gate
            .permissions
            .answer(&ask.id, answer, Answerer::Approver(why))
            .map(drop),
        // That is how an approver passes.
        None if output.trim().is_empty() => Ok(()),
        None => Err(Error::new(format!(
            "it printed `{:.80}`, and not allow or deny",
            output.trim()
        ))),
    };
    if let Err(error) = run(gate, approver, ask).and_then(answer)
        && context.approvals.question(&ask.id).is_some()
    {
        let text = format!("your approver has left {} open: {}", ask.id, error.cause);
        // What cannot be stored now goes with the next commit.
        let _ = context
            .recorder
            .record(Some(ask.call), Body::Notice { text });
    }
    context.approvals.note_approver_done(&ask.id);
}

fn parse(output: &str) -> Option<(Answer, &str)> {
    let output = output.trim();
    let (word, why) = output
        .split_once([' ', '\t', '\r', '\n', ':'])
        .unwrap_or((output, ""));
    match word {
        "allow" => Some((Answer::Allow(Approval::exactly(Term::Once)), why.trim())),
        "deny" => Some((Answer::Deny(None), why.trim())),
        _ => None,
    }
}

/// Returns what it printed.
fn run(gate: &Gate, approver: &Approver, ask: &Ask) -> Result<String> {
    const STEP: &str = "it cannot be run";
    let policy = &gate.policy;
    let scratch = || tempfile::tempfile_in(gate.context.store.run_folder()).context(STEP);
    let (mut input, mut output, mut errors) = (scratch()?, scratch()?, scratch()?);
    serde_json::to_writer(&input, ask).context(STEP)?;
    std::io::Write::write_all(&mut input, b"\n")
        .and_then(|()| input.rewind())
        .context(STEP)?;
    // A program that the agent has put in an activated environment must not be found.
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).filter(|folder| {
        folder.is_absolute() && policy.files.zone(&canonical(folder)) == Zone::Outside
    });
    let mut child = Command::new("/bin/sh")
        .args(["-c", &approver.command])
        .env("PATH", std::env::join_paths(folders).context(STEP)?)
        .env("CHITON_WORKSPACE", &policy.places.workspace)
        .current_dir("/")
        .process_group(0)
        .stdin(input)
        .stdout(output.try_clone().context(STEP)?)
        .stderr(errors.try_clone().context(STEP)?)
        .spawn()
        .context(STEP)?;
    let deadline = Instant::now() + Duration::from_secs(approver.timeout.into());
    let status = loop {
        if let Some(status) = child.try_wait().context(STEP)? {
            break status;
        }
        if Instant::now() >= deadline || gate.context.approvals.question(&ask.id).is_none() {
            end(&mut child);
            return Err(Error::new(format!(
                "it did not answer in {} seconds",
                approver.timeout
            )));
        }
        std::thread::sleep(CHECK_EVERY);
    };
    let read = |file: &mut std::fs::File| {
        let mut bytes = Vec::new();
        file.rewind()
            .and_then(|()| file.take(MAX_OUTPUT_BYTES).read_to_end(&mut bytes))
            .context(STEP)?;
        Ok::<_, Error>(String::from_utf8_lossy(&bytes).into_owned())
    };
    if !status.success() {
        return Err(Error::new(format!(
            "it failed ({status}) {:.200}",
            read(&mut errors)?.trim()
        )));
    }
    read(&mut output)
}

/// It gets a moment to take back its question, as from a phone.
fn end(child: &mut Child) {
    let group = Pid::from_child(child);
    let _ = rustix::process::kill_process_group(group, Signal::TERM);
    std::thread::sleep(Duration::from_millis(500));
    let _ = rustix::process::kill_process_group(group, Signal::KILL);
    let _ = child.wait();
    // Its orphans have become this process's children.
    while rustix::process::waitpgid(group, rustix::process::WaitOptions::empty()).is_ok() {}
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_first_word_of_allow_or_deny_is_an_answer() {
        let read = |output| parse(output).map(|(answer, why)| (answer != Answer::Deny(None), why));
        assert_eq!(read("allow\r\n"), Some((true, "")));
        assert_eq!(
            read("deny: not on Fridays\n"),
            Some((false, "not on Fridays"))
        );
        assert_eq!(read("allow\nit is a test"), Some((true, "it is a test")));
        for other in ["", "allowed", "allow?", "I would allow", "do not allow"] {
            assert_eq!(read(other), None, "{other}");
        }
    }
}
