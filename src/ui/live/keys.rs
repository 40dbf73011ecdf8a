//! Where each key goes. Until the user moves focus, everything but the prefix goes to the agent.

use std::time::Instant;

use super::allow::Choice;
use super::requests::Then;
use super::{Dialog, Focus, Live, shown};
use crate::approvals::Answer;
use crate::changes::undo::Plan;
use crate::error::{Error, Result};
use crate::protocol::Command as Request;
use crate::terminal::input::Input;
use crate::terminal::{Key, Terminal};
use crate::ui::board::View;
use crate::ui::dialog::{Response, edit};
use crate::ui::keymap::{Command, Place};

const CTRL_C: Key = Key::Control(0x03);
const CTRL_Z: Key = Key::Control(0x1a);

impl Live {
    pub(super) fn has_agent_the_keys(&self) -> bool {
        self.focus == Focus::Agent
            && self.board.focus.is_none()
            && self.dialog.is_none()
            && self.after_prefix.is_none()
    }

    pub(super) fn handle(&mut self, inputs: Vec<Input>, terminal: &Terminal) {
        let mut for_agent = Vec::new();
        for input in inputs {
            let parts = if self.has_agent_the_keys() {
                vec![input]
            } else {
                input.without_alt()
            };
            for input in parts {
                match self.handle_one(input, terminal) {
                    Ok(bytes) => for_agent.extend(bytes),
                    Err(error) => self.notify(error.cause),
                }
            }
        }
        if !terminal.send(for_agent) {
            self.notify("The agent is not reading its input; some was dropped.");
        }
    }

    /// Returns what the agent gets for it.
    fn handle_one(&mut self, input: Input, terminal: &Terminal) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Some(input) = self.requests.admit(input)
            && let Some(input) = self.route(input, terminal)?
        {
            for input in self.let_images_in(input)? {
                bytes.extend(self.encode(input, terminal));
            }
        }
        Ok(bytes)
    }

    fn encode(&mut self, input: Input, terminal: &Terminal) -> Vec<u8> {
        match input {
            Input::Key(Key::Enter, _) => self.link.note_enter(),
            Input::Key(CTRL_Z, _) => self.typing.suspended_at = Some(Instant::now()),
            _ => {}
        }
        let mut emulator = terminal.emulator();
        if matches!(input, Input::Key(key, _) if key != Key::Passive) || input == Input::PasteStart
        {
            emulator.back_to_end();
        }
        input.encode(emulator.modes())
    }

    /// Returns the input if it is the agent's.
    fn route(&mut self, input: Input, terminal: &Terminal) -> Result<Option<Input>> {
        // Focus stays on the asks for the next one, but only until something is typed.
        let is_typing = matches!(input, Input::Key(key, _) if !matches!(key, Key::Escape | Key::Passive))
            || input == Input::PasteStart;
        if self.focus == Focus::Ask && self.ask.is_none() && is_typing {
            self.focus = Focus::Agent;
        }
        let is_agents = match input {
            Input::Focus(_) => true,
            Input::Mouse(mouse) => return Ok(self.point(mouse, terminal)),
            Input::Key(Key::Passive, _) => self.typing.had_last_key && self.has_agent_the_keys(),
            Input::Key(key, _) => {
                self.typing.had_last_key = false;
                self.typing.had_last_key = self.press(key, terminal)?;
                self.typing.had_last_key
            }
            Input::PasteStart | Input::Pasted(_) | Input::PasteEnd | Input::Answer(_) => {
                self.after_prefix = None;
                if let (Input::Pasted(bytes), Some(text)) = (&input, self.text_being_typed()) {
                    for c in String::from_utf8_lossy(bytes)
                        .replace(['\r', '\n'], " ")
                        .chars()
                    {
                        edit(text, Key::Char(c));
                    }
                }
                self.has_agent_the_keys()
            }
        };
        Ok(is_agents.then_some(input))
    }

    fn text_being_typed(&mut self) -> Option<&mut String> {
        match &mut self.dialog {
            Some(
                Dialog::Reason { text, .. }
                | Dialog::Allow(Choice {
                    pattern: Some(text),
                    ..
                }),
            ) => Some(text),
            _ => self.search.is_being_typed.then_some(&mut self.search.text),
        }
    }

    /// True if the key is the agent's.
    fn press(&mut self, key: Key, terminal: &Terminal) -> Result<bool> {
        let skin = self.skin.clone();
        let lookup = |place| {
            skin.keymap
                .lookup(place, key)
                .or((key == CTRL_C).then_some(Command::Back))
        };
        if key == skin.keymap.prefix {
            self.after_prefix = self.after_prefix.xor(Some(Instant::now()));
            return Ok(self.after_prefix.is_none());
        } else if self.after_prefix.take().is_some() {
            #[cfg(debug_assertions)]
            assert!(
                key != Key::Char('!') || std::env::var_os("CHITON_TEST_PANIC").is_none(),
                "a panic for the tests"
            );
            self.dialog = None;
            let help = || {
                skin.keymap
                    .prefixed_hints(&[Command::Help])
                    .pop()
                    .map(|(keys, _)| format!(" {keys} lists them."))
            };
            let command = lookup(Place::AfterPrefix)
                .ok_or_else(|| Error::new(format!("No such key.{}", help().unwrap_or_default())))?;
            self.perform(command, Place::AfterPrefix, terminal)?;
        } else if let Some(dialog) = self.dialog.take() {
            self.in_dialog(dialog, key)?;
        } else if self.board.focus.is_some() {
            let outcome = self.board.press(key, shown!(self));
            if self.board.focus.is_none() {
                self.move_focus(Focus::Agent, terminal);
            }
            self.conclude(outcome)?;
        } else if self.search.is_being_typed {
            self.search.press(key);
            if key == Key::Enter {
                self.browse(Command::Next, terminal)?;
            }
        } else {
            match self.focus {
                Focus::Agent => return Ok(true),
                Focus::Ask => {
                    lookup(Place::Ask).map(|command| self.perform(command, Place::Ask, terminal))
                }
                Focus::Scrollback => {
                    lookup(Place::Scrollback).map(|command| self.browse(command, terminal))
                }
            }
            .transpose()?;
        }
        Ok(false)
    }

    fn in_dialog(&mut self, dialog: Dialog, key: Key) -> Result<()> {
        match (dialog, key) {
            (Dialog::Reading(reading), key) => match reading.press(key, &self.skin) {
                Response::Stay(reading) => self.dialog = Some(Dialog::Reading(reading)),
                Response::Close => {}
                Response::GoAhead(plan) => {
                    let left = plan
                        .left(&self.policy.places.workspace)
                        .map(|left| format!(", but for {left}"));
                    let notice = format!("{}: done{}.", plan.title(), left.unwrap_or_default());
                    self.request(Request::Restore(Plan::clone(&plan)), Then::Notify(notice))?;
                }
                Response::EndWriters(plan) => {
                    self.request(Request::EndWriters(Plan::clone(&plan)), Then::PreviewPlan)?;
                }
            },
            (_, Key::Escape | CTRL_C) => {}
            (Dialog::Reason { ask, text }, Key::Enter) => {
                self.answer(&ask, Answer::Deny(Some(text)))?;
            }
            (Dialog::Reason { ask, mut text }, key) => {
                edit(&mut text, key);
                self.dialog = Some(Dialog::Reason { ask, text });
            }
            (Dialog::Allow(choice), Key::Enter) => {
                let answer = Request::Answer(choice.ask.clone(), Answer::Allow(choice.approval()));
                self.request(answer, Then::ReportAnswer(Some(choice)))?;
            }
            (Dialog::Allow(mut choice), key) => {
                choice.press(key);
                self.dialog = Some(Dialog::Allow(choice));
            }
            (Dialog::Grants(grants, row), key) if key != Key::Char('q') => {
                if key == Key::Char('x')
                    && let Some(grant) = grants.get(row)
                {
                    self.request(Request::Revoke(grant.id.clone()), Then::Nothing)?;
                }
                let rows = self
                    .skin
                    .keymap
                    .lookup(Place::List, key)
                    .and_then(|command| command.rows(10));
                self.dialog = Some(Dialog::Grants(grants, row));
                self.request(
                    Request::Grants,
                    Then::ListGrants(row.saturating_add_signed(rows.unwrap_or(0))),
                )?;
            }
            (Dialog::Quit, Key::Char('y')) => self.wants_to_end = true,
            (_, Key::Char('n' | 'q')) => {}
            (dialog, _) => self.dialog = Some(dialog),
        }
        Ok(())
    }
}
