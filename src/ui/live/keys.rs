//! What each key does. Until the user moves focus, everything but the prefix goes to the agent.

use super::allow::{Choice, edit};
use super::view::Areas;
use super::{Dialog, Focus, Live};
use crate::changes::undo::{Calls, Step};
use crate::error::{Error, Result};
use crate::event::Mode;
use crate::gate::{Answer, Approval};
use crate::policy::grants::Term;
use crate::terminal::Terminal;
use crate::terminal::input::{Input, Key, Splitter};
use crate::ui::keymap::{self, Command, movement};
use crate::ui::panes::Pane;
use crate::ui::screen;

impl Live {
    pub(super) fn handle(&mut self, inputs: Vec<Input>, terminal: &Terminal) {
        let mut for_agent = Vec::new();
        for input in inputs {
            let routed = self.route(input, terminal);
            match routed.and_then(|input| input.map_or(Ok(Vec::new()), |input| self.let_images_in(input))) {
                Ok(inputs) => {
                    if matches!(inputs[..], [Input::Key(Key::Enter, _)]) {
                        self.gate.end_gap();
                    }
                    for_agent.extend(
                        inputs.into_iter().flat_map(|input| input.encode(terminal.emulator().mode())),
                    );
                }
                Err(error) => self.notify(error.cause),
            }
        }
        if !terminal.send(for_agent) {
            self.notify("The agent is not reading its input; some was dropped.");
        }
    }

    /// Returns the input if it is the agent's.
    fn route(&mut self, input: Input, terminal: &Terminal) -> Result<Option<Input>> {
        let is_prefix = matches!(input, Input::Key(Key::Control(byte), _) if byte == self.prefix);
        // Focus stays on the asks for the next one, but only until something is typed.
        let is_typing =
            matches!(input, Input::Key(key, _) if key != Key::Escape) || input == Input::PasteStart;
        if self.focus == Focus::Ask
            && self.ask.is_none()
            && is_typing
            && !self.after_prefix
            && self.dialog.is_none()
        {
            self.focus = Focus::Agent;
        }
        let is_agents = self.focus == Focus::Agent && self.dialog.is_none();
        match input {
            Input::Focus(_) => return Ok(Some(input)),
            Input::Mouse { column, row, .. } => {
                let is_inside = Areas::new(screen::area()).agent.contains((column, row).into());
                return Ok((is_agents && is_inside).then_some(input));
            }
            Input::Key(..) if is_prefix => {
                self.after_prefix = !self.after_prefix;
                return Ok((!self.after_prefix).then_some(input));
            }
            Input::Key(key, _) if std::mem::take(&mut self.after_prefix) => {
                #[cfg(debug_assertions)]
                assert!(
                    key != Key::Char('!') || std::env::var_os("CHITON_TEST_PANIC").is_none(),
                    "a panic for the tests"
                );
                self.dialog = None;
                match keymap::lookup(keymap::AFTER_PREFIX, key) {
                    Some(command) => self.perform(command, None, terminal)?,
                    None if key == Key::Escape => self.move_focus(Focus::Agent, terminal),
                    None => self
                        .notify(format!("No such key. {} ? lists them.", keymap::prefix_name(self.prefix))),
                }
            }
            _ if is_agents => {
                self.after_prefix = false;
                return Ok(Some(input));
            }
            // Alt means nothing here, so this is Esc, and a key that followed it closely.
            Input::Key(Key::Other, bytes) if bytes.len() == 2 && bytes[0] == 0x1b => {
                self.route(Input::Key(Key::Escape, bytes[..1].into()), terminal)?;
                let second = Splitter::default().feed(&bytes[1..]).pop();
                return second.map_or(Ok(None), |second| self.route(second, terminal));
            }
            Input::Key(key, _) => match self.dialog.take() {
                Some(dialog) => self.in_dialog(dialog, key)?,
                None => self.in_focus(key, terminal)?,
            },
            Input::Pasted(bytes) => {
                if let Some(Dialog::Reason { text, .. } | Dialog::Allow(Choice { pattern: Some(text), .. })) =
                    &mut self.dialog
                {
                    String::from_utf8_lossy(&bytes)
                        .replace(['\r', '\n'], " ")
                        .chars()
                        .for_each(|c| edit(text, Key::Char(c)));
                }
            }
            Input::PasteStart | Input::PasteEnd => {}
        }
        Ok(None)
    }

    fn move_focus(&mut self, focus: Focus, terminal: &Terminal) {
        if !matches!(focus, Focus::Pane(_)) {
            self.panes.follow();
            self.is_zoomed = false;
        }
        terminal.emulator().scroll_to_end();
        self.ask.iter_mut().for_each(|ask| ask.scroll = 0);
        self.focus = focus;
    }

    fn in_focus(&mut self, key: Key, terminal: &Terminal) -> Result<()> {
        let rows = movement(key, screen::area().height.saturating_sub(4));
        match (self.focus, key) {
            (_, Key::Escape | Key::Control(3)) | (Focus::Pane(_) | Focus::Scrollback, Key::Char('q')) => {
                self.move_focus(Focus::Agent, terminal);
            }
            (Focus::Pane(pane), Key::Tab) => self.focus = Focus::Pane(pane.next()),
            (Focus::Pane(Pane::Timeline), Key::Enter) => self.focus = Focus::Pane(Pane::Diffs),
            (Focus::Pane(pane), _) => match keymap::lookup(keymap::in_pane(pane), key) {
                Some(command) => self.perform(command, Some(pane), terminal)?,
                None => self.panes.navigate(pane, key, &self.review),
            },
            (Focus::Ask, _) => match (keymap::lookup(keymap::IN_ASK, key), &mut self.ask) {
                (Some(command), _) => self.perform(command, None, terminal)?,
                (None, Some(ask)) => ask.scroll = ask.scroll.saturating_add_signed(rows.unwrap_or(0)),
                (None, None) => {}
            },
            (Focus::Scrollback, _) => terminal.emulator().scroll(-(rows.unwrap_or(0) as i32)),
            (Focus::Agent, _) => {}
        }
        Ok(())
    }

    fn in_dialog(&mut self, dialog: Dialog, key: Key) -> Result<()> {
        match (dialog, key) {
            (_, Key::Escape | Key::Control(3)) | (Dialog::Help, _) => {}
            (Dialog::Reason { ask, text }, Key::Enter) => self.answer(&ask, Answer::Deny(Some(text)))?,
            (Dialog::Reason { ask, mut text }, key) => {
                edit(&mut text, key);
                self.dialog = Some(Dialog::Reason { ask, text });
            }
            (Dialog::Allow(choice), Key::Enter) => {
                // A pattern that is refused stays on show, to be corrected.
                self.answer(&choice.ask.clone(), Answer::Allow(choice.approval()))
                    .inspect_err(|_| self.dialog = Some(Dialog::Allow(choice)))?;
            }
            (Dialog::Allow(mut choice), key) => {
                choice.press(key);
                self.dialog = Some(Dialog::Allow(choice));
            }
            (Dialog::Grants(grants, row), key) if key != Key::Char('q') => {
                grants
                    .get(row)
                    .filter(|_| key == Key::Char('x'))
                    .map(|grant| self.gate.revoke(&grant.id))
                    .transpose()?;
                let (grants, row) =
                    (self.gate.grants(), row.saturating_add_signed(movement(key, 10).unwrap_or(0)));
                self.dialog = Some(Dialog::Grants(grants.clone(), row.min(grants.len().saturating_sub(1))));
            }
            (Dialog::Restore(plan), Key::Char('y') | Key::Enter) => {
                self.gate.restore(&plan)?;
                self.notify(format!("{}: done.", plan.title()));
            }
            (Dialog::Quit, Key::Char('y')) => self.wants_to_end = true,
            (_, Key::Char('n' | 'q')) => {}
            (dialog, _) => self.dialog = Some(dialog),
        }
        Ok(())
    }

    /// `pane` is the one whose chosen row the command is about.
    fn perform(&mut self, command: Command, pane: Option<Pane>, terminal: &Terminal) -> Result<()> {
        match command {
            Command::Allow => {
                self.answer(&self.answerable()?, Answer::Allow(Approval::exactly(Term::Once)))?
            }
            Command::AllowForSession => {
                self.answer(&self.answerable()?, Answer::Allow(Approval::exactly(Term::Session)))?
            }
            Command::AllowMore => {
                self.answerable()?;
                self.dialog = self
                    .ask
                    .as_ref()
                    .map(|shown| Dialog::Allow(Choice::new(&shown.ask, &self.gate.policy.places)));
            }
            Command::Grants => self.dialog = Some(Dialog::Grants(self.gate.grants(), 0)),
            Command::Deny => self.answer(&self.answerable()?, Answer::Deny(None))?,
            Command::DenyWithReason => {
                self.dialog = Some(Dialog::Reason { ask: self.answerable()?, text: String::new() })
            }
            Command::FocusAsk if self.ask.is_none() => return Err(Error::new(NO_ASK)),
            Command::FocusAsk => self.move_focus(Focus::Ask, terminal),
            Command::Focus(pane) => self.move_focus(Focus::Pane(pane), terminal),
            Command::Undo | Command::UndoAfter => {
                let chosen = pane.map(|pane| {
                    self.panes.selected_call(pane, &self.review).ok_or_else(|| Error::new(NO_CHANGE))
                });
                let calls = chosen
                    .transpose()?
                    .map_or(Calls::Latest, if command == Command::Undo { Calls::One } else { Calls::After });
                self.preview(Step::Undo { calls, paths: Vec::new(), hunks: Vec::new() })?;
            }
            Command::UndoFile | Command::UndoHunk => {
                let (call, place) =
                    self.panes.selected_place(&self.review).ok_or_else(|| Error::new(NO_CHANGE))?;
                let hunks = place.hunk.filter(|_| command == Command::UndoHunk).into_iter().collect();
                self.preview(Step::Undo { calls: Calls::One(call), paths: vec![place.path], hunks })?;
            }
            Command::Redo => self.preview(Step::Redo)?,
            Command::Grant => {
                let access = pane.and_then(|pane| self.panes.selected_refusal(pane, &self.review));
                let access = access.ok_or_else(|| Error::new("Choose a row that was blocked or denied."))?;
                let what = access.describe(&self.gate.policy.places.workspace);
                self.gate.grant(&access, &Approval::exactly(Term::Session))?;
                self.notify(format!("For this session the agent may {what}."));
            }
            Command::Zoom => self.is_zoomed = !self.is_zoomed,
            Command::NextMode => {
                let (mode, meaning) = match self.gate.mode() {
                    Mode::Review => {
                        (Mode::Auto, "asks only for what leaves the workspace or cannot be undone")
                    }
                    Mode::Auto => (Mode::Strict, "asks for every call"),
                    Mode::Strict => (Mode::Review, "asks before each command and each change"),
                };
                self.gate.set_mode(mode)?;
                self.notify(meaning);
            }
            Command::ScrollBack => {
                self.move_focus(Focus::Scrollback, terminal);
                terminal.emulator().scroll((screen::area().height / 2).into());
            }
            Command::Help => self.dialog = Some(Dialog::Help),
            Command::Quit => self.dialog = Some(Dialog::Quit),
        }
        Ok(())
    }

    fn answer(&mut self, ask: &str, answer: Answer) -> Result<()> {
        if let Some(grant) = self.gate.answer(ask, answer)?.first() {
            self.notify(format!("Granted {}.", grant.describe()));
        }
        Ok(())
    }

    /// The id of the ask on show, once it has been there long enough to be seen.
    fn answerable(&self) -> Result<String> {
        let shown = self.ask.as_ref().ok_or_else(|| Error::new(NO_ASK))?;
        shown
            .takes_answers()
            .then(|| shown.ask.id.clone())
            .ok_or_else(|| Error::new("This ask is new. Read it, then answer."))
    }

    fn preview(&mut self, step: Step) -> Result<()> {
        let plan = Some(self.gate.plan(step)?).filter(|plan| !plan.is_empty());
        self.dialog = Some(Dialog::Restore(plan.ok_or_else(|| Error::new(NO_CHANGE))?));
        Ok(())
    }
}

const NO_ASK: &str = "No ask is waiting.";
const NO_CHANGE: &str = "There is nothing to undo.";
