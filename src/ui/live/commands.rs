//! What each command of the live screen does.

use super::allow::AllowDialog;
use super::layout::Areas;
use super::requests::OnReply;
use super::{Dialog, Focus, Live, Wish, panes_view};
use crate::approvals::{Answer, Approval};
use crate::changes::undo::{Calls, Step};
use crate::error::{Error, Result};
use crate::event::{Control, Mode};
use crate::policy::Arrangement;
use crate::policy::grants::Term;
use crate::protocol::{self, Errand, Reply};
use crate::terminal::{Motion, Terminal};
use crate::ui::dialog::Pager;
use crate::ui::keymap::{Command, KeyContext, Pane};
use crate::ui::panes::{NO_CHANGE, Outcome, View, turn_of};

const NO_ASK: &str = "No ask is waiting.";

impl Live {
    pub(super) fn move_focus(&mut self, focus: Focus, terminal: &Terminal) {
        self.panes.leave();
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
        context: KeyContext,
        terminal: &Terminal,
    ) -> Result<()> {
        match command {
            Command::Allow
            | Command::AllowForSession
            | Command::AllowPattern
            | Command::Try
            | Command::TrustTurn
            | Command::Deny
            | Command::DenyWithReason => {
                let ask = self.answerable()?;
                match self
                    .ask
                    .as_ref()
                    .map(|shown| shown.answer_for(command))
                    .transpose()?
                    .flatten()
                {
                    Some(answer) => self.answer(&ask, answer)?,
                    None => {
                        self.dialog = Some(Dialog::Reason {
                            ask,
                            text: String::new(),
                        });
                    }
                }
            }
            Command::AllowMore => {
                self.answerable()?;
                self.dialog = self
                    .ask
                    .as_ref()
                    .map(|shown| Dialog::Allow(AllowDialog::new(&shown.ask, &self.policy.places)));
            }
            Command::ReviewTurn => self.panes.review_turn(),
            Command::UndoTurn => {
                let outcome = panes_view!(self).undo_in_latest(turn_of);
                self.apply_outcome(outcome.unwrap_or(Outcome::Say(NO_CHANGE)))?;
            }
            Command::Grants => self.request(protocol::Command::Grants, OnReply::ListGrants(0))?,
            Command::Ask if self.ask.is_none() => return Err(Error::new(NO_ASK)),
            Command::Ask => self.move_focus(Focus::Ask, terminal),
            Command::Scrollback => self.move_focus(Focus::Scrollback, terminal),
            Command::Back => self.move_focus(Focus::Agent, terminal),
            Command::Timeline => self.panes.focus = Some(Pane::Timeline),
            Command::Diffs => self.panes.focus = Some(Pane::Diffs),
            Command::Network => self.panes.focus = Some(Pane::Network),
            Command::Undo => {
                let outcome = panes_view!(self).undo_in_latest(|_, _| Calls::LatestToSource);
                self.apply_outcome(outcome.unwrap_or(Outcome::undo(Calls::LatestToSource)))?;
            }
            Command::Redo => self.apply_outcome(Outcome::Restore(Step::Redo))?,
            Command::Mode => self.next_mode()?,
            Command::Freeze => self.toggle_freeze()?,
            Command::Kill => self.dialog = Some(Dialog::Kill),
            Command::Hide => self.toggle_hidden(),
            Command::Stack => self.toggle_stacked(),
            Command::Help => {
                self.dialog = Some(Dialog::Pager(Pager::help(
                    context,
                    &context.commands(),
                    &self.config,
                )));
            }
            Command::Detach => self.wish = Some(Wish::Detach),
            Command::Dashboard => self.wish = Some(Wish::Errand(Errand::Dashboard)),
            Command::Quit => self.dialog = Some(Dialog::Quit),
            command => {
                let rows = command
                    .rows(self.area.height.saturating_sub(4))
                    .unwrap_or(0);
                if let Some(ask) = &mut self.ask {
                    ask.scroll = ask.scroll.saturating_add_signed(rows);
                }
            }
        }
        Ok(())
    }

    fn next_mode(&mut self) -> Result<()> {
        let mode = match self.requests.expected(&self.status).mode {
            Mode::Review => Mode::Auto,
            Mode::Auto => Mode::Strict,
            Mode::Strict => Mode::Review,
        };
        self.request(protocol::Command::SetMode(mode), OnReply::ReportMode(mode))
    }

    fn toggle_freeze(&mut self) -> Result<()> {
        let freezes = !self.requests.expected(&self.status).is_frozen_by_user;
        let action = if freezes {
            Control::Freeze
        } else {
            Control::Resume
        };
        self.request(
            protocol::Command::Control(action),
            OnReply::SetFrozen(freezes),
        )
    }

    fn toggle_hidden(&mut self) {
        self.arrangement = if fitting(self.area, self.arrangement) != Arrangement::Hidden {
            Arrangement::Hidden
        } else if fitting(self.area, Arrangement::Beside) == Arrangement::Beside {
            Arrangement::Beside
        } else {
            Arrangement::Below
        };
    }

    fn toggle_stacked(&mut self) {
        self.arrangement = if fitting(self.area, self.arrangement) == Arrangement::Below {
            Arrangement::Beside
        } else {
            Arrangement::Below
        };
    }

    /// Carries out a command in the scrollback.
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
                if command == Command::Copy {
                    self.to_copy = emulator.take_selected();
                }
                drop(emulator);
                let next = if command == Command::Help {
                    Command::Help
                } else {
                    Command::Back
                };
                return self.perform(next, KeyContext::Scrollback, terminal);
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
    pub(super) fn apply_outcome(&mut self, outcome: Outcome) -> Result<()> {
        let workspace = &self.policy.places.workspace;
        match outcome {
            Outcome::Done => {}
            Outcome::Help => {
                self.dialog = Some(Dialog::Pager(Pager::help(
                    KeyContext::List,
                    &self.panes.commands(panes_view!(self)),
                    &self.config,
                )));
            }
            Outcome::Restore(step) => {
                self.request(protocol::Command::Plan(step), OnReply::PreviewPlan)?;
            }
            Outcome::RestoreEarlier(session, step) => {
                self.request(
                    protocol::Command::PlanEarlier(session, step),
                    OnReply::PreviewPlan,
                )?;
            }
            Outcome::Comment(_) if !self.policy.has_hooks() => {
                return Err(Error::new(
                    "This agent has no hooks, so no comment can reach it.",
                ));
            }
            Outcome::Comment(comment) => self.dialog = Some(Dialog::Comment(comment)),
            Outcome::Edit(file, line) => self.wish = Some(Wish::Errand(Errand::Edit(file, line))),
            Outcome::Allow(access) => {
                let notice = format!(
                    "For this session the agent may {}.",
                    access.describe(workspace)
                );
                self.request(
                    protocol::Command::Grant(access, Approval::exactly(Term::Session)),
                    OnReply::Notify(notice),
                )?;
            }
            Outcome::Block(host) => {
                let notice = format!("For this session {host} is blocked.");
                self.request(protocol::Command::Block(host), OnReply::Notify(notice))?;
            }
            Outcome::Why(path) => {
                self.request(protocol::Command::Why(path.clone()), OnReply::ShowWhy(path))?;
            }
            Outcome::Say(text) => self.notify(text),
        }
        Ok(())
    }

    pub(super) fn request(&mut self, command: protocol::Command, on_reply: OnReply) -> Result<()> {
        let request = self.link.send(command)?;
        self.requests.add(request, on_reply);
        Ok(())
    }

    pub(super) fn take_reply(&mut self, on_reply: OnReply, reply: Result<Reply>) -> Result<()> {
        let workspace = &self.policy.places.workspace;
        match (on_reply, reply) {
            (OnReply::ReportAnswer(Some(allow)), Err(error)) => {
                // The pattern stays on show, to be corrected.
                if self.status.asks.iter().any(|ask| ask.id == allow.ask) {
                    self.dialog = Some(Dialog::Allow(allow));
                }
                return Err(error);
            }
            (_, Err(error)) => return Err(error),
            (OnReply::Notify(text), _) => self.notify(text),
            (OnReply::Restored(text), _) => {
                self.earlier.reload();
                self.notify(text);
            }
            (OnReply::ReportMode(mode), _) => self.notify(meaning(mode)),
            (OnReply::ReportAnswer(_), Ok(Reply::Grants(made))) => {
                if let Some(grant) = made.first() {
                    self.notify(format!("Granted {}.", grant.describe()));
                }
            }
            (OnReply::PreviewPlan, Ok(Reply::Plan(plan))) => {
                if plan.is_empty() {
                    return Err(Error::new(NO_CHANGE));
                }
                let preview = Pager::preview(*plan, workspace, &self.store.blobs);
                self.dialog = Some(Dialog::Pager(preview));
            }
            (OnReply::ListGrants(row), Ok(Reply::Grants(grants))) => {
                let row = row.min(grants.len().saturating_sub(1));
                self.dialog = Some(Dialog::Grants(grants, row));
            }
            (OnReply::ShowWhy(path), Ok(Reply::Lines(lines))) => {
                self.dialog = Some(Dialog::Pager(Pager::why(&path, workspace, lines)));
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn answer(&mut self, ask: &str, answer: Answer) -> Result<()> {
        if let Some(notice) = self
            .ask
            .as_ref()
            .and_then(|shown| shown.notice_for(&answer))
        {
            self.notify(notice);
        }
        self.request(
            protocol::Command::Answer(ask.into(), answer, self.ssh_agent.clone()),
            OnReply::ReportAnswer(None),
        )
    }

    /// The id of the ask on show, once it has been there long enough to be seen.
    fn answerable(&self) -> Result<String> {
        self.ask
            .as_ref()
            .ok_or_else(|| Error::new(NO_ASK))?
            .answerable()
    }
}

/// What becomes of `wanted` on a screen of this size.
fn fitting(area: ratatui::layout::Rect, wanted: Arrangement) -> Arrangement {
    Areas::new(area, wanted).arrangement
}

fn meaning(mode: Mode) -> &'static str {
    match mode {
        Mode::Auto => "asks only for what leaves the workspace or cannot be undone",
        Mode::Strict => "asks for every call",
        Mode::Review => "asks before each command and each change",
    }
}
