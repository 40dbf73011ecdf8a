//! The screen's commands to the session, and what it does with their replies.
//!
//! No key waits for a reply, unless the reply decides where that key goes: then keys are held back.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::allow::Choice;
use super::{Dialog, Live};
use crate::error::{Error, Result};
use crate::event::FilePath;
use crate::protocol::{Command, Reply, RequestId, Update};
use crate::terminal::input::Input;
use crate::terminal::{Key, Terminal};
use crate::ui::board::NO_CHANGE;
use crate::ui::dialog::Reading;

const MAX_HELD_INPUTS: usize = 4096;
/// A grant is in force long before a slow store has recorded it.
const MAX_WAIT_FOR_GRANT: Duration = Duration::from_millis(500);

/// What to do with a reply. An error is shown in any case.
pub(super) enum Then {
    Nothing,
    Notify(String),
    /// If the answer came from this dialog and is refused, the dialog comes back.
    ReportAnswer(Option<Choice>),
    PreviewPlan,
    /// With this row chosen.
    ListGrants(usize),
    TellStory(FilePath),
    /// A picture has been opened to the agent, which may now get the end of its paste.
    EndPaste,
}

struct Hold {
    request: RequestId,
    /// With none, Esc ends the wait.
    until: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Requests {
    waiting: HashMap<RequestId, Then>,
    hold: Option<Hold>,
    held: Vec<Input>,
}

impl Requests {
    pub fn deadline(&self) -> Option<Instant> {
        self.hold.as_ref()?.until
    }

    /// Returns the input if it can be handled now.
    pub fn admit(&mut self, input: Input) -> Option<Input> {
        let Some(hold) = &self.hold else {
            return Some(input);
        };
        if hold.until.is_none() && matches!(input, Input::Key(Key::Escape | Key::Control(0x03), _))
        {
            self.waiting.remove(&hold.request);
            self.hold = None;
            self.held.clear();
        } else if self.held.len() < MAX_HELD_INPUTS {
            self.held.push(input);
        }
        None
    }
}

impl Live {
    pub(super) fn request(&mut self, command: Command, then: Then) -> Result<()> {
        let request = self.link.send(command)?;
        match then {
            Then::PreviewPlan | Then::ListGrants(_) | Then::TellStory(_) => {
                self.requests.hold = Some(Hold {
                    request,
                    until: None,
                });
            }
            Then::EndPaste => {
                self.requests.hold = Some(Hold {
                    request,
                    until: Some(Instant::now() + MAX_WAIT_FOR_GRANT),
                });
            }
            Then::Nothing | Then::Notify(_) | Then::ReportAnswer(_) => {}
        }
        self.requests.waiting.insert(request, then);
        Ok(())
    }

    pub(super) fn take_updates(&mut self, terminal: &Terminal) -> Result<()> {
        for update in self.link.updates() {
            match update {
                Update::Events(events) => {
                    for event in &events? {
                        self.review.add(event);
                    }
                    self.review.forget_old();
                }
                Update::Status(status) => self.status = status,
                Update::Reply(request, reply) => {
                    self.requests.hold.take_if(|hold| hold.request == request);
                    if let Some(then) = self.requests.waiting.remove(&request)
                        && let Err(error) = self.take_reply(then, reply)
                    {
                        self.notify(error.cause);
                    }
                }
            }
        }
        let now = Instant::now();
        self.requests
            .hold
            .take_if(|hold| hold.until.is_some_and(|until| until <= now));
        if self.requests.hold.is_none() && !self.requests.held.is_empty() {
            let held = std::mem::take(&mut self.requests.held);
            self.handle(held, terminal);
        }
        Ok(())
    }

    fn take_reply(&mut self, then: Then, reply: Result<Reply>) -> Result<()> {
        let workspace = &self.policy.places.workspace;
        match (then, reply) {
            (Then::ReportAnswer(Some(choice)), Err(error)) => {
                // The pattern stays on show, to be corrected.
                if self.status.asks.iter().any(|ask| ask.id == choice.ask) {
                    self.dialog = Some(Dialog::Allow(choice));
                }
                return Err(error);
            }
            (_, Err(error)) => return Err(error),
            (Then::Notify(text), _) => self.notify(text),
            (Then::ReportAnswer(_), Ok(Reply::Grants(made))) => {
                if let Some(grant) = made.first() {
                    self.notify(format!("Granted {}.", grant.describe()));
                }
            }
            (Then::PreviewPlan, Ok(Reply::Plan(plan))) => {
                if plan.is_empty() {
                    return Err(Error::new(NO_CHANGE));
                }
                self.dialog = Some(Dialog::Reading(Reading::preview(
                    *plan,
                    workspace,
                    &self.store.blobs,
                )));
            }
            (Then::ListGrants(row), Ok(Reply::Grants(grants))) => {
                let row = row.min(grants.len().saturating_sub(1));
                self.dialog = Some(Dialog::Grants(grants, row));
            }
            (Then::TellStory(path), Ok(Reply::Lines(lines))) => {
                self.dialog = Some(Dialog::Reading(Reading::why(&path, workspace, lines)));
            }
            _ => {}
        }
        Ok(())
    }
}
