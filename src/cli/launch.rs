//! Gives a session that has a screen a process of its own. The command that was typed stays behind as its first client.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use rustix::process::{Pid, WaitOptions};

use super::client::{Client, Outcome, ShowDashboard};
use super::output;
use crate::error::{Context, Error, Result};
use crate::gate::Gate;
use crate::protocol::{Farewell, Line, ToClient, Tty};
use crate::sandbox;
use crate::session::{self, Ending, Greeter, Host, Parting, Prepared, START_FAILED};
use crate::ui::live::Exit;
use crate::ui::live::opening::{LiveScreen, Screens};

const STEP: &str = "cannot start the session's process";
const MAX_LAST_WORDS: u64 = 64 << 10;

/// The session's process, until it has let go of the command that launched it.
pub struct Launcher {
    line: Line,
    /// Takes the place of standard error, so that a crash can be told of.
    last_words: File,
}

/// Runs `session` in a new process, and returns in both. No thread may have been started.
pub fn split(session: impl FnOnce(Launcher) -> Result<u8>, dashboard: ShowDashboard) -> Result<u8> {
    let failed = |error: Error| error.status(START_FAILED);
    let (near, far) = UnixStream::pair().context(STEP).map_err(failed)?;
    let last_words = tempfile::tempfile_in("/tmp")
        .context(STEP)
        .map_err(failed)?;
    let Some(child) = sandbox::fork().context(STEP).map_err(failed)? else {
        drop(near);
        return session(Launcher {
            line: Line(far),
            last_words,
        });
    };
    drop(far);
    match Client::new(Line(near), Some(child), Some(dashboard))?.attend()? {
        Outcome::Lost => status_of(child, last_words),
        outcome => outcome.report(),
    }
}

fn status_of(child: Pid, mut last_words: File) -> Result<u8> {
    let wait = || rustix::process::waitpid(Some(child), WaitOptions::empty());
    let ended = rustix::io::retry_on_intr(wait).context("cannot wait for the session")?;
    let mut text = String::new();
    let _ = last_words
        .rewind()
        .and_then(|()| last_words.take(MAX_LAST_WORDS).read_to_string(&mut text));
    if ended.is_some_and(|(_, status)| status.terminating_signal() == Some(libc::SIGKILL)) {
        output::say(
            "the session's process was killed; `chiton log` shows what it did, and `chiton undo` still works",
        );
    }
    for line in text.lines() {
        output::say(&format!("  {line}"));
    }
    Ok(ended
        .and_then(|(_, status)| sandbox::exit_status(status))
        .unwrap_or(START_FAILED))
}

fn client_of(screen: LiveScreen, pid: i32, terminal: std::os::fd::OwnedFd) -> session::Client {
    let show = move |seat: &mut session::Seat| {
        Ok(match screen.show(seat)? {
            Exit::Detached => Parting::Detached,
            Exit::TerminalGone | Exit::Told => Parting::HungUp,
        })
    };
    session::Client {
        pid,
        terminal,
        show: Box::new(show),
    }
}

fn open(screens: &Arc<Screens>, tty: Tty) -> Result<(LiveScreen, i32, std::os::fd::OwnedFd)> {
    let terminal = tty.input.try_clone().context("cannot use the terminal")?;
    let pid = tty.pid;
    Ok((screens.open(tty)?, pid, terminal))
}

impl Launcher {
    /// Runs the session to its end. Nothing can be said on the launcher's terminal after this has begun.
    pub fn host(
        self,
        prepared: Prepared,
        first_notice: Option<String>,
        is_detached: bool,
        conclude: impl FnOnce(&Gate, Ending) -> Farewell,
    ) -> Result<u8> {
        let screens = Screens::new(prepared.policy.clone(), first_notice)?;
        rustix::process::setsid().context(STEP)?;
        let start = || {
            let first = if is_detached {
                None
            } else {
                self.line.send(&ToClient::TakeTerminal).context(STEP)?;
                Some(open(&screens, self.line.receive_tty().context(STEP)?)?)
            };
            self.leave_streams().context(STEP)?;
            let terminal = screens.agents_terminal(first.as_ref().map(|(screen, ..)| screen));
            Ok::<_, Error>((session::start(prepared, Some(terminal))?, first))
        };
        let (session, first) = match start() {
            Ok(started) => started,
            Err(error) => return Ok(self.tell_of(error)),
        };
        let gate = session.gate.clone();
        let launcher = match first {
            Some((screen, pid, terminal)) => Some((self.line, client_of(screen, pid, terminal))),
            None => {
                // If the launcher has been killed meanwhile, nobody knows of this session.
                self.line
                    .send(&ToClient::Started(gate.context.session.clone()))
                    .context(STEP)?;
                None
            }
        };
        let greet: Greeter = Arc::new(move |tty| {
            let (screen, pid, terminal) = open(&screens, tty)?;
            Ok(client_of(screen, pid, terminal))
        });
        let host = Host::new(session, greet).ok_or_else(|| Error::new(STEP))?;
        let (ending, audience) = host.run(launcher);
        let farewell = conclude(&gate, ending);
        let status = farewell.status;
        audience.dismiss(farewell);
        Ok(status)
    }

    /// Whoever reads the launcher's output must see it end.
    fn leave_streams(&self) -> std::io::Result<()> {
        let null = File::options().read(true).write(true).open("/dev/null")?;
        rustix::stdio::dup2_stdin(&null)?;
        rustix::stdio::dup2_stdout(&null)?;
        Ok(rustix::stdio::dup2_stderr(&self.last_words)?)
    }

    fn tell_of(&self, error: Error) -> u8 {
        let status = error.status.unwrap_or(START_FAILED);
        let _ = self.line.send(&ToClient::Ended(Farewell {
            problems: vec![error],
            status,
            ..Farewell::default()
        }));
        status
    }
}
