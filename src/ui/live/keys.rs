//! Where each key goes. Until the user moves focus, everything but the prefix goes to the agent.

use std::time::Instant;

use super::allow::AllowDialog;
use super::requests::{Admission, OnReply};
use super::{Dialog, Focus, Live, Wish, panes_view};
use crate::approvals::{Answer, Approval};

use crate::error::{Error, Result};
use crate::event::{Access, Comment, Control, Grant};
use crate::policy::grants::Term;
use crate::protocol;
use crate::terminal::input::Input;
use crate::terminal::{Key, Terminal};
use crate::ui::dialog::{Pager, Response, done_notice, edit};
use crate::ui::keymap::{Command, KeyContext};
use crate::ui::panes::View;

const CTRL_C: Key = Key::Control(0x03);
const CTRL_V: Key = Key::Control(0x16);
const CTRL_Z: Key = Key::Control(0x1a);

impl Live {
    pub(super) fn agent_has_focus(&self) -> bool {
        self.focus == Focus::Agent
            && self.panes.focus.is_none()
            && self.dialog.is_none()
            && self.after_prefix.is_none()
    }

    pub(super) fn handle_inputs(&mut self, inputs: Vec<Input>, terminal: &Terminal) {
        let mut for_agent = Vec::new();
        for input in inputs {
            let parts = if self.agent_has_focus() {
                vec![input]
            } else {
                input.without_alt()
            };
            for input in parts {
                match self.handle_input(input, terminal) {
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
    fn handle_input(&mut self, input: Input, terminal: &Terminal) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        if let Some(input) = self.admit(input)
            && let Some(input) = self.route(input, terminal)?
        {
            for input in self.handle_images(input) {
                bytes.extend(self.encode(input, terminal));
            }
        }
        Ok(bytes)
    }

    /// Returns the input, unless it has to wait for a reply from the session.
    fn admit(&mut self, input: Input) -> Option<Input> {
        match self.requests.admit(input) {
            Admission::Now(input) => return Some(input),
            Admission::Held => {}
            Admission::Dropped => self.notify("The session is busy; some input was dropped."),
            // Esc also closes the list of grants, which stays open while it is fetched again.
            Admission::Cancelled => self.dialog = None,
        }
        None
    }

    /// Looks at input on its way to the agent, and returns what the agent should get for it.
    fn handle_images(&mut self, input: Input) -> Vec<Input> {
        match &input {
            Input::Pasted(bytes) => self.images.note_pasted(bytes),
            Input::PasteEnd => {
                for image in self.images.end_paste() {
                    let grant = protocol::Command::Grant(
                        Access::read(&image),
                        Approval::exactly(Term::Session),
                    );
                    // The paste must end even so, or the agent would take all later keys for part of it.
                    if let Err(error) = self.request(grant, OnReply::EndPaste) {
                        self.notify(error.cause);
                    }
                }
                // The agent reads the images when the paste ends, so that waits for the grants.
                return self.admit(input).into_iter().collect();
            }
            Input::Key(CTRL_V, _) if self.is_on_own_desktop => {
                if let Some(paste) = self.images.paste_from_clipboard() {
                    return paste;
                }
            }
            _ => {}
        }
        vec![input]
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
            Input::Mouse(mouse) => return Ok(self.handle_mouse(mouse, terminal)),
            Input::Key(Key::Passive, _) => self.typing.had_last_key && self.agent_has_focus(),
            Input::Key(key, _) => {
                self.typing.had_last_key = false;
                self.typing.had_last_key = self.handle_key(key, terminal)?;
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
                self.agent_has_focus()
            }
        };
        Ok(is_agents.then_some(input))
    }

    fn text_being_typed(&mut self) -> Option<&mut String> {
        match &mut self.dialog {
            Some(
                Dialog::Reason { text, .. }
                | Dialog::Comment(Comment { text, .. })
                | Dialog::Allow(AllowDialog {
                    pattern: Some(text),
                    ..
                }),
            ) => Some(text),
            _ => self.search.is_being_typed.then_some(&mut self.search.text),
        }
    }

    /// True if the key is the agent's.
    fn handle_key(&mut self, key: Key, terminal: &Terminal) -> Result<bool> {
        if key == self.config.keymap.prefix {
            // The second prefix in a row goes to the agent.
            let is_second = self.after_prefix.take().is_some();
            if !is_second {
                self.after_prefix = Some(Instant::now());
            }
            return Ok(is_second);
        }
        if self.after_prefix.take().is_some() {
            self.key_after_prefix(key, terminal)?;
        } else if let Some(dialog) = self.dialog.take() {
            self.key_in_dialog(dialog, key)?;
        } else if self.panes.focus.is_some() {
            let outcome = self.panes.handle_key(key, panes_view!(self));
            if self.panes.focus.is_none() {
                self.move_focus(Focus::Agent, terminal);
            }
            self.apply_outcome(outcome)?;
        } else if self.search.is_being_typed {
            self.search.handle_key(key);
            if key == Key::Enter {
                self.browse(Command::Next, terminal)?;
            }
        } else {
            match self.focus {
                Focus::Agent => return Ok(true),
                Focus::Ask => {
                    if let Some(command) = self.command_for(KeyContext::Ask, key) {
                        self.perform(command, KeyContext::Ask, terminal)?;
                    }
                }
                Focus::Scrollback => {
                    if let Some(command) = self.command_for(KeyContext::Scrollback, key) {
                        self.browse(command, terminal)?;
                    }
                }
            }
        }
        Ok(false)
    }

    fn command_for(&self, context: KeyContext, key: Key) -> Option<Command> {
        let bound = self.config.keymap.lookup(context, key);
        bound.or((key == CTRL_C).then_some(Command::Back))
    }

    fn key_after_prefix(&mut self, key: Key, terminal: &Terminal) -> Result<()> {
        #[cfg(debug_assertions)]
        assert!(
            key != Key::Char('!') || std::env::var_os("CHITON_TEST_PANIC").is_none(),
            "a panic for the tests"
        );
        self.dialog = None;
        if let Some(command) = self.command_for(KeyContext::AfterPrefix, key) {
            return self.perform(command, KeyContext::AfterPrefix, terminal);
        }
        Err(
            match self.config.keymap.prefixed_hints(&[Command::Help]).pop() {
                Some((keys, _)) => Error::new(format!("No such key. {keys} lists them.")),
                None => Error::new("No such key."),
            },
        )
    }

    fn key_in_pager(&mut self, dialog: Pager, key: Key) -> Result<()> {
        match dialog.handle_key(key, &self.config) {
            Response::Stay(dialog) => self.dialog = Some(Dialog::Pager(dialog)),
            Response::Close => {}
            Response::GoAhead(plan) => {
                let notice = done_notice(&plan, &self.policy.places.workspace);
                self.request(protocol::Command::Restore(*plan), OnReply::Restored(notice))?;
            }
            Response::EndWriters(plan) => {
                self.request(protocol::Command::EndWriters(*plan), OnReply::PreviewPlan)?;
            }
        }
        Ok(())
    }

    fn key_in_grants(&mut self, grants: Vec<Grant>, row: usize, key: Key) -> Result<()> {
        if key == Key::Char('x')
            && let Some(grant) = grants.get(row)
        {
            self.request(
                protocol::Command::Revoke(grant.id.clone()),
                OnReply::Nothing,
            )?;
        }
        let command = self.config.keymap.lookup(KeyContext::List, key);
        let rows = command.and_then(|command| command.rows(10)).unwrap_or(0);
        self.dialog = Some(Dialog::Grants(grants, row));
        self.request(
            protocol::Command::Grants,
            OnReply::ListGrants(row.saturating_add_signed(rows)),
        )
    }

    fn key_in_dialog(&mut self, dialog: Dialog, key: Key) -> Result<()> {
        match (dialog, key) {
            (Dialog::Pager(dialog), key) => self.key_in_pager(dialog, key)?,
            (_, Key::Escape | CTRL_C) => {}
            (Dialog::Reason { ask, text }, Key::Enter) => {
                self.answer(&ask, Answer::Deny(Some(text)))?;
            }
            (Dialog::Reason { ask, mut text }, key) => {
                edit(&mut text, key);
                self.dialog = Some(Dialog::Reason { ask, text });
            }
            (Dialog::Comment(comment), Key::Enter) => {
                let notice = "It goes to the model with your next prompt.".into();
                self.request(protocol::Command::Comment(comment), OnReply::Notify(notice))?;
            }
            (Dialog::Comment(mut comment), key) => {
                edit(&mut comment.text, key);
                self.dialog = Some(Dialog::Comment(comment));
            }
            (Dialog::Allow(allow), Key::Enter) => {
                let answer = protocol::Command::Answer(
                    allow.ask.clone(),
                    Answer::Allow(allow.approval()),
                    self.ssh_agent.clone(),
                );
                self.request(answer, OnReply::ReportAnswer(Some(allow)))?;
            }
            (Dialog::Allow(mut allow), key) => {
                allow.handle_key(key);
                self.dialog = Some(Dialog::Allow(allow));
            }
            (Dialog::Grants(grants, row), key) if key != Key::Char('q') => {
                self.key_in_grants(grants, row, key)?;
            }
            (Dialog::Kill, Key::Char('y')) => {
                self.request(protocol::Command::Control(Control::Kill), OnReply::Nothing)?;
            }
            (Dialog::Quit, Key::Char('y')) => self.wish = Some(Wish::End),
            (_, Key::Char('n' | 'q')) => {}
            (dialog, _) => self.dialog = Some(dialog),
        }
        Ok(())
    }
}
