//! The dashboard: every session, with the ask that waits in the chosen one.

mod row;
mod view;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, channel};

pub use row::{ForkRow, SessionRow};

use super::UiConfig;
use super::ask::AskBox;
use super::dialog::{Pager, Query, Response, edit};
use super::keymap::{Command, KeyContext};
use super::panes::List;
use super::screen::InputReader;
use crate::approvals::Answer;
use crate::error::{Error, Result};
use crate::event::{Control, SessionId};
use crate::protocol::{self, Activity};
use crate::sync::Waker;
use crate::terminal::Key;
use crate::terminal::input::Input;

pub const DEMO: &str = "demo  a scripted agent in a scratch folder; needs no account";

/// Has a session carry out a command. It may take long.
pub type Sender = Arc<dyn Fn(&SessionId, protocol::Command) -> Result<()> + Send + Sync>;

/// What needs the terminal.
pub enum Choice {
    /// An agent, or the demo.
    Run(&'static str),
    /// With no name for the fork, one is made up.
    Start {
        agent: String,
        project: PathBuf,
        fork: String,
    },
    Attach(SessionId),
    Replay(SessionId),
    Diff(SessionId),
    ForkDiff(SessionId),
    Merge(SessionId),
    Discard(SessionId),
}

#[derive(Clone, PartialEq)]
enum Entry {
    Session(SessionId),
    Run(&'static str),
}

enum Dialog {
    Help(Pager),
    Reason {
        session: SessionId,
        ask: String,
        text: String,
    },
    ForkName {
        agent: String,
        project: PathBuf,
        text: String,
    },
}

pub struct Dashboard {
    agents: Vec<&'static str>,
    /// The session whose screen the user came from.
    from: Option<SessionId>,
    send: Sender,
    sessions: Vec<SessionRow>,
    list: List<Entry>,
    query: Query,
    ask: Option<AskBox>,
    /// Whether the ask has the whole screen, and the keys that move.
    is_ask_open: bool,
    dialog: Option<Dialog>,
    notice: Option<String>,
    failures: (mpsc::Sender<Error>, Receiver<Error>),
}

enum Step {
    Stay,
    Leave(Option<Choice>),
}

impl Dashboard {
    pub fn new(agents: Vec<&'static str>, from: Option<SessionId>, send: Sender) -> Self {
        Self {
            agents,
            from,
            send,
            sessions: Vec::new(),
            list: List::default(),
            query: Query::default(),
            ask: None,
            is_ask_open: false,
            dialog: None,
            notice: None,
            failures: channel(),
        }
    }

    pub fn select(&mut self, session: SessionId) {
        self.list.selected = Some(Entry::Session(session));
    }

    pub fn notify(&mut self, text: String) {
        self.notice = Some(text);
    }

    /// None if the user leaves. `feed` gives the sessions, and then each new list of them.
    pub fn choose(
        &mut self,
        feed: impl FnOnce(Waker) -> Result<(Vec<SessionRow>, Receiver<Vec<SessionRow>>)>,
    ) -> Result<Option<Choice>> {
        let keys = InputReader::new()?;
        let (first, later) = feed(keys.wakeup.waker())?;
        self.sessions = first;
        self.ask = None;
        let (config, mut screen, _raw) = UiConfig::open_own_screen()?;
        loop {
            if let Some(sessions) = later.try_iter().last() {
                self.sessions = sessions;
            }
            if let Ok(error) = self.failures.1.try_recv() {
                self.notice = Some(error.lines().join(";"));
            }
            self.settle_selection();
            screen.draw(|canvas| self.draw(canvas, &config));
            let Some(inputs) = keys.wait(&mut screen, None) else {
                return Ok(None);
            };
            for input in inputs {
                let Input::Key(key, _) = input else { continue };
                self.notice = None;
                match self.handle_key(key, &config) {
                    Ok(Step::Stay) => self.settle_selection(),
                    Ok(Step::Leave(choice)) => return Ok(choice),
                    Err(error) => self.notice = Some(error.cause),
                }
            }
        }
    }

    /// Running sessions, then what can be started, then the past. None stands for a row that is no session.
    fn rows(&self) -> Vec<(Entry, Option<usize>)> {
        let sessions = |running: bool| {
            let all = self.sessions.iter().enumerate();
            let listed = all.filter(move |(_, row)| {
                row.info.running == running && self.query.matches(|| row.text())
            });
            listed.map(|(index, row)| (Entry::Session(row.info.id.clone()), Some(index)))
        };
        let starts = self
            .agents
            .iter()
            .copied()
            .chain(["demo"])
            .filter(|name| self.query.matches(|| name.to_string()));
        sessions(true)
            .chain(starts.map(|name| (Entry::Run(name), None)))
            .chain(sessions(false))
            .collect()
    }

    fn selected(&self) -> Option<&SessionRow> {
        let is_it = |row: &&SessionRow| matches!(&self.list.selected, Some(Entry::Session(id)) if *id == row.info.id);
        self.sessions.iter().find(is_it)
    }

    /// Never moves by itself while its row is listed, so that a key cannot answer another ask than the one in sight.
    fn settle_selection(&mut self) {
        let rows = self.rows();
        if !rows
            .iter()
            .any(|(entry, _)| Some(entry) == self.list.selected.as_ref())
        {
            let asks = |(_, index): &&(Entry, Option<usize>)| {
                let row = index.map(|index| &self.sessions[index]);
                row.is_some_and(|row| row.is_asking() && Some(&row.info.id) != self.from.as_ref())
            };
            self.list.selected = rows
                .iter()
                .find(asks)
                .or(rows.first())
                .map(|(entry, _)| entry.clone());
        }
        let asks = self
            .selected()
            .and_then(|row| Some(row.overview.as_ref()?.asks.clone()))
            .unwrap_or_default();
        if asks.first().map(|ask| &ask.id) != self.ask.as_ref().map(|shown| &shown.ask.id) {
            self.ask = asks.first().cloned().map(AskBox::new);
            self.is_ask_open = false;
        }
        if let Some(shown) = &mut self.ask {
            shown.behind = asks.len() - 1;
        }
    }

    fn handle_key(&mut self, key: Key, config: &UiConfig) -> Result<Step> {
        if let Some(dialog) = self.dialog.take() {
            return Ok(self.key_in_dialog(dialog, key, config));
        }
        if self.query.is_being_typed && !matches!(key, Key::Enter | Key::Up | Key::Down) {
            self.query.handle_key(key);
            return Ok(Step::Stay);
        }
        self.query.is_being_typed = false;
        let Some(command) = config.keymap.lookup(KeyContext::Dashboard, key) else {
            return Ok(Step::Stay);
        };
        match (command, command.rows(10), &mut self.ask) {
            (_, Some(rows), Some(ask)) if self.is_ask_open => {
                ask.scroll = ask.scroll.saturating_add_signed(rows);
            }
            (_, Some(rows), _) => self.list.move_by(rows, &self.rows()),
            (Command::Back, ..) if self.is_ask_open => self.is_ask_open = false,
            (Command::Quit | Command::Back, ..) => return Ok(Step::Leave(None)),
            (Command::Search, ..) => self.query.begin(),
            (Command::Help, ..) => {
                let commands = KeyContext::Dashboard.commands();
                self.dialog = Some(Dialog::Help(Pager::help(
                    KeyContext::Dashboard,
                    &commands,
                    config,
                )));
            }
            (
                Command::Open
                | Command::Diffs
                | Command::Replay
                | Command::Merge
                | Command::Discard,
                ..,
            ) => {
                return self
                    .choice_for(command)
                    .map(|choice| Step::Leave(Some(choice)));
            }
            (Command::Start, ..) => self.ask_for_fork_name()?,
            (Command::Freeze, ..) => self.toggle_freeze()?,
            _ => self.act_on_ask(command)?,
        }
        Ok(Step::Stay)
    }

    fn key_in_dialog(&mut self, dialog: Dialog, key: Key, config: &UiConfig) -> Step {
        match (dialog, key) {
            (Dialog::Help(pager), key) => {
                if let Response::Stay(pager) = pager.handle_key(key, config) {
                    self.dialog = Some(Dialog::Help(pager));
                }
            }
            (_, Key::Escape) => {}
            (Dialog::Reason { session, ask, text }, Key::Enter) => {
                self.answer(session, ask, Answer::Deny(Some(text)));
            }
            (
                Dialog::ForkName {
                    agent,
                    project,
                    text,
                },
                Key::Enter,
            ) => {
                let fork = text.trim().into();
                return Step::Leave(Some(Choice::Start {
                    agent,
                    project,
                    fork,
                }));
            }
            (mut dialog, key) => {
                if let Dialog::Reason { text, .. } | Dialog::ForkName { text, .. } = &mut dialog {
                    edit(text, key);
                }
                self.dialog = Some(dialog);
            }
        }
        Step::Stay
    }

    fn session(&self) -> Result<&SessionRow> {
        self.selected()
            .ok_or_else(|| Error::new("Choose a session first."))
    }

    fn choice_for(&self, command: Command) -> Result<Choice> {
        if let (Command::Open, Some(Entry::Run(name))) = (command, &self.list.selected) {
            return Ok(Choice::Run(name));
        }
        let row = self.session()?;
        let id = row.info.id.clone();
        Ok(match (command, &row.fork) {
            (Command::Open, _) if row.info.running => Choice::Attach(id),
            (Command::Open | Command::Replay, _) => Choice::Replay(id),
            (Command::Diffs, Some(fork)) if !fork.is_merged && !row.info.running => {
                Choice::ForkDiff(id)
            }
            (Command::Diffs, _) => Choice::Diff(id),
            (_, None) => return Err(Error::new("This session did not work in a fork.")),
            (Command::Merge, _) => Choice::Merge(id),
            _ => Choice::Discard(id),
        })
    }

    fn ask_for_fork_name(&mut self) -> Result<()> {
        let (agent, project) = match (&self.list.selected, self.selected()) {
            (_, Some(row)) => (row.agent.clone(), row.project.clone()),
            (Some(Entry::Run(name)), _) => (name.to_string(), ".".into()),
            _ => return Ok(()),
        };
        if agent == "demo" {
            return Err(Error::new("Choose an agent, or one of its sessions."));
        }
        let text = String::new();
        self.dialog = Some(Dialog::ForkName {
            agent,
            project,
            text,
        });
        Ok(())
    }

    fn toggle_freeze(&self) -> Result<()> {
        let row = self.session()?;
        let action = match &row.overview {
            Some(overview) if overview.activity == Activity::Frozen => Control::Resume,
            Some(_) => Control::Freeze,
            None => return Err(Error::new("It is not running.")),
        };
        self.request(row.info.id.clone(), protocol::Command::Control(action));
        Ok(())
    }

    fn act_on_ask(&mut self, command: Command) -> Result<()> {
        let shown = self
            .ask
            .as_ref()
            .ok_or_else(|| Error::new("No ask is waiting here."))?;
        if command == Command::Ask {
            self.is_ask_open = !self.is_ask_open;
            return Ok(());
        }
        let (session, ask) = (shown.ask.session.clone(), shown.answerable()?);
        match shown.answer_for(command)? {
            Some(answer) => self.answer(session, ask, answer),
            None => {
                self.dialog = Some(Dialog::Reason {
                    session,
                    ask,
                    text: String::new(),
                });
            }
        }
        Ok(())
    }

    fn answer(&mut self, session: SessionId, ask: String, answer: Answer) {
        self.notice = self
            .ask
            .as_ref()
            .and_then(|shown| shown.notice_for(&answer));
        let ssh_agent = std::env::var_os("SSH_AUTH_SOCK").map(PathBuf::from);
        self.request(session, protocol::Command::Answer(ask, answer, ssh_agent));
    }

    /// A failure is shown with the next list of sessions.
    fn request(&self, session: SessionId, command: protocol::Command) {
        let (send, failures) = (self.send.clone(), self.failures.0.clone());
        std::thread::spawn(move || send(&session, command).map_err(|error| failures.send(error)));
    }
}
