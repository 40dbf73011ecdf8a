//! What each command of the live screen does.

use super::allow::Choice;
use super::layout::Areas;
use super::requests::Then;
use super::{Dialog, Focus, Live, shown};
use crate::approvals::{Answer, Approval};
use crate::changes::undo::{Calls, Step};
use crate::error::{Error, Result};
use crate::event::{Control, Mode};
use crate::policy::Arrangement;
use crate::policy::grants::Term;
use crate::protocol::Command as Request;
use crate::terminal::{Motion, Terminal};
use crate::ui::board::{Outcome, View};
use crate::ui::dialog::Reading;
use crate::ui::keymap::{Command, Pane, Place};
use crate::ui::screen;

const NO_ASK: &str = "No ask is waiting.";

impl Live {
    pub(super) fn move_focus(&mut self, focus: Focus, terminal: &Terminal) {
        self.board.leave();
        if focus == Focus::Scrollback {
            terminal.emulator().start_browsing();
        } else {
            terminal.emulator().back_to_end();
        }
        if let Some(ask) = &mut self.ask {
            ask.scroll = 0;
        }
        self.focus = focus;
        self.search.is_being_typed = false;
    }

    pub(super) fn perform(
        &mut self,
        command: Command,
        place: Place,
        terminal: &Terminal,
    ) -> Result<()> {
        let arrangement = |wanted| Areas::new(screen::area(), wanted).arrangement;
        match command {
            Command::Allow => self.answer(
                &self.answerable()?,
                Answer::Allow(Approval::exactly(Term::Once)),
            )?,
            Command::AllowForSession => self.answer(
                &self.answerable()?,
                Answer::Allow(Approval::exactly(Term::Session)),
            )?,
            Command::AllowMore => {
                self.answerable()?;
                self.dialog = self
                    .ask
                    .as_ref()
                    .map(|shown| Dialog::Allow(Choice::new(&shown.ask, &self.policy.places)));
            }
            Command::Grants => self.request(Request::Grants, Then::ListGrants(0))?,
            Command::Deny => self.answer(&self.answerable()?, Answer::Deny(None))?,
            Command::DenyWithReason => {
                self.dialog = Some(Dialog::Reason {
                    ask: self.answerable()?,
                    text: String::new(),
                });
            }
            Command::Ask if self.ask.is_none() => return Err(Error::new(NO_ASK)),
            Command::Ask => self.move_focus(Focus::Ask, terminal),
            Command::Scrollback => self.move_focus(Focus::Scrollback, terminal),
            Command::Back => self.move_focus(Focus::Agent, terminal),
            Command::Timeline => self.board.focus = Some(Pane::Timeline),
            Command::Diffs => self.board.focus = Some(Pane::Diffs),
            Command::Network => self.board.focus = Some(Pane::Network),
            Command::Undo => self.conclude(Outcome::undo(Calls::Latest))?,
            Command::Redo => self.conclude(Outcome::Restore(Step::Redo))?,
            Command::Mode => {
                let (mode, meaning) = match self.status.mode {
                    Mode::Review => (
                        Mode::Auto,
                        "asks only for what leaves the workspace or cannot be undone",
                    ),
                    Mode::Auto => (Mode::Strict, "asks for every call"),
                    Mode::Strict => (Mode::Review, "asks before each command and each change"),
                };
                self.request(Request::SetMode(mode), Then::Notify(meaning.into()))?;
                self.status.mode = mode;
            }
            Command::Freeze => {
                let action = if self.status.is_frozen_by_user {
                    Control::Resume
                } else {
                    Control::Freeze
                };
                self.request(Request::Control(action), Then::Nothing)?;
                self.status.is_frozen_by_user = action == Control::Freeze;
            }
            Command::Kill => self.request(Request::Control(Control::Kill), Then::Nothing)?,
            Command::Hide if arrangement(self.arrangement) != Arrangement::Hidden => {
                self.arrangement = Arrangement::Hidden;
            }
            Command::Stack if arrangement(self.arrangement) == Arrangement::Below => {
                self.arrangement = Arrangement::Beside;
            }
            Command::Hide if arrangement(Arrangement::Beside) == Arrangement::Beside => {
                self.arrangement = Arrangement::Beside;
            }
            Command::Hide | Command::Stack => self.arrangement = Arrangement::Below,
            Command::Help => {
                self.dialog = Some(Dialog::Reading(Reading::help(
                    place,
                    &place.commands(),
                    &self.skin,
                )));
            }
            Command::Quit => self.dialog = Some(Dialog::Quit),
            command => {
                let rows = command
                    .rows(screen::area().height.saturating_sub(4))
                    .unwrap_or(0);
                if let Some(ask) = &mut self.ask {
                    ask.scroll = ask.scroll.saturating_add_signed(rows);
                }
            }
        }
        Ok(())
    }

    pub(super) fn browse(&mut self, command: Command, terminal: &Terminal) -> Result<()> {
        let mut emulator = terminal.emulator();
        match command {
            Command::Left => emulator.step(Motion::Left),
            Command::Right => emulator.step(Motion::Right),
            Command::WordLeft => emulator.step(Motion::WordLeft),
            Command::WordRight => emulator.step(Motion::WordRightEnd),
            Command::LineStart => emulator.step(Motion::First),
            Command::LineEnd => emulator.step(Motion::Last),
            Command::Select | Command::SelectLines => {
                emulator.toggle_selection(command == Command::SelectLines);
            }
            Command::Search => self.search.begin(),
            Command::Next | Command::Previous if self.search.text.is_empty() => {}
            Command::Next | Command::Previous => {
                if !emulator.find(&self.search.text, command == Command::Next) {
                    return Err(Error::new(format!("Not found: {}", self.search.text)));
                }
            }
            Command::Copy | Command::Back | Command::Quit | Command::Help => {
                self.to_copy = (command == Command::Copy)
                    .then(|| emulator.take_selected())
                    .flatten();
                drop(emulator);
                return self.perform(
                    if command == Command::Help {
                        command
                    } else {
                        Command::Back
                    },
                    Place::Scrollback,
                    terminal,
                );
            }
            command => {
                let rows = command.rows(self.agent_area.height).unwrap_or(0) as i32;
                // A page moves the view, and the cursor with it.
                if rows.abs() > 1 {
                    emulator.scroll(rows);
                }
                emulator.move_by(rows);
            }
        }
        Ok(())
    }

    /// Does what a pane left to do.
    pub(super) fn conclude(&mut self, outcome: Outcome) -> Result<()> {
        let workspace = &self.policy.places.workspace;
        match outcome {
            Outcome::Done => {}
            Outcome::Help => {
                self.dialog = Some(Dialog::Reading(Reading::help(
                    Place::List,
                    &self.board.commands(shown!(self)),
                    &self.skin,
                )));
            }
            Outcome::Restore(step) => self.request(Request::Plan(step), Then::PreviewPlan)?,
            Outcome::Allow(access) => {
                let notice = format!(
                    "For this session the agent may {}.",
                    access.describe(workspace)
                );
                self.request(
                    Request::Grant(access, Approval::exactly(Term::Session)),
                    Then::Notify(notice),
                )?;
            }
            Outcome::Block(host) => {
                let notice = format!("For this session {host} is blocked.");
                self.request(Request::Block(host), Then::Notify(notice))?;
            }
            Outcome::Why(path) => {
                self.request(Request::Why(path.clone()), Then::TellStory(path))?;
            }
            Outcome::Say(text) => self.notify(text),
        }
        Ok(())
    }

    pub(super) fn answer(&mut self, ask: &str, answer: Answer) -> Result<()> {
        self.request(
            Request::Answer(ask.into(), answer),
            Then::ReportAnswer(None),
        )
    }

    /// The id of the ask on show, once it has been there long enough to be seen.
    fn answerable(&self) -> Result<String> {
        let shown = self.ask.as_ref().ok_or_else(|| Error::new(NO_ASK))?;
        shown
            .takes_answers()
            .then(|| shown.ask.id.clone())
            .ok_or_else(|| Error::new("This ask is new. Read it, then answer."))
    }
}
