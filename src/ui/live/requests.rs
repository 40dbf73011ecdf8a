//! The screen's commands to the session that have no reply yet.
//!
//! No key waits for a reply, unless the reply decides where that key goes: then keys are held back.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::allow::AllowDialog;
use crate::event::{FilePath, Mode};
use crate::protocol::{RequestId, Status};
use crate::terminal::Key;
use crate::terminal::input::Input;

const MAX_HELD_INPUTS: usize = 4096;
/// A reply that takes longer than this is probably waiting for the store.
const SLOW_REPLY: Duration = Duration::from_millis(500);
/// A command takes effect before it is stored, and nothing wakes the screen in between.
const STATUS_POLL: Duration = Duration::from_millis(50);

/// What to do with a reply. An error is shown in any case.
pub enum OnReply {
    Nothing,
    Notify(String),
    /// Says what the new mode means.
    ReportMode(Mode),
    /// Nothing is shown. Until the reply, the next toggle starts from this value.
    SetFrozen(bool),
    /// If the answer came from this dialog and is refused, the dialog comes back.
    ReportAnswer(Option<AllowDialog>),
    PreviewPlan,
    /// An undo or a redo is done. It may have been in an earlier session.
    Restored(String),
    /// With this row selected.
    ListGrants(usize),
    ShowWhy(FilePath),
    /// An image has been opened to the agent, which may now get the end of its paste.
    EndPaste,
}

/// Keys are held back until the reply to `request`, or until `release` lets them go sooner.
struct Hold {
    request: RequestId,
    since: Instant,
    release: Release,
}

enum Release {
    /// The reply opens a dialog, which gets the keys.
    OnlyByReply,
    /// The ask with this id is gone, so its answer was accepted.
    WhenAnswered(String),
    /// A grant is in force long before a slow store has recorded it.
    WhenSlow,
}

pub enum Admission {
    Now(Input),
    Held,
    /// Too much is held already.
    Dropped,
    /// It was Esc, and has ended the wait.
    Cancelled,
}

#[derive(Default)]
pub struct Requests {
    pending: BTreeMap<RequestId, OnReply>,
    hold: Option<Hold>,
    held: Vec<Input>,
    first_held_at: Option<Instant>,
}

impl Requests {
    pub fn add(&mut self, request: RequestId, on_reply: OnReply) {
        let release = match &on_reply {
            OnReply::PreviewPlan | OnReply::ListGrants(_) | OnReply::ShowWhy(_) => {
                Some(Release::OnlyByReply)
            }
            OnReply::ReportAnswer(Some(allow)) => Some(Release::WhenAnswered(allow.ask.clone())),
            OnReply::EndPaste => Some(Release::WhenSlow),
            _ => None,
        };
        if let Some(release) = release {
            self.hold = Some(Hold {
                request,
                since: Instant::now(),
                release,
            });
        }
        self.pending.insert(request, on_reply);
    }

    /// Call this when the reply has come.
    pub fn finish(&mut self, request: RequestId) -> Option<OnReply> {
        self.hold.take_if(|hold| hold.request == request);
        self.pending.remove(&request)
    }

    /// When to look at the status and the held keys again.
    pub fn deadline(&self) -> Option<Instant> {
        (!self.pending.is_empty()).then(|| Instant::now() + STATUS_POLL)
    }

    /// `status` as it will be once the pending commands have been carried out.
    pub fn expected(&self, status: &Status) -> Status {
        let mut expected = status.clone();
        for on_reply in self.pending.values() {
            match on_reply {
                OnReply::ReportMode(mode) => expected.mode = *mode,
                OnReply::SetFrozen(is_frozen) => expected.is_frozen_by_user = *is_frozen,
                _ => {}
            }
        }
        expected
    }

    /// Whether keys have been held back for so long that the user should be told why.
    pub fn is_stalled(&self) -> bool {
        let hold = self.hold.as_ref();
        hold.is_some_and(|hold| hold.since.elapsed() >= SLOW_REPLY)
    }

    pub fn admit(&mut self, input: Input) -> Admission {
        let Some(hold) = &self.hold else {
            return Admission::Now(input);
        };
        // An Esc among other keys that were typed ahead is meant for the dialog to come.
        let can_cancel = !matches!(hold.release, Release::WhenSlow)
            && (self.held.is_empty() || self.is_stalled());
        if can_cancel && matches!(input, Input::Key(Key::Escape | Key::Control(0x03), _)) {
            self.pending.insert(hold.request, OnReply::Nothing);
            self.hold = None;
            self.held.clear();
            self.first_held_at = None;
            return Admission::Cancelled;
        }
        if self.held.len() >= MAX_HELD_INPUTS {
            return Admission::Dropped;
        }
        self.first_held_at.get_or_insert_with(Instant::now);
        self.held.push(input);
        Admission::Held
    }

    /// The held inputs once their wait is over, and when the first of them came.
    pub fn release(&mut self, status: &Status) -> Option<(Vec<Input>, Instant)> {
        self.hold.take_if(|hold| match &hold.release {
            Release::OnlyByReply => false,
            Release::WhenAnswered(id) => status.asks.iter().all(|ask| ask.id != *id),
            Release::WhenSlow => hold.since.elapsed() >= SLOW_REPLY,
        });
        if self.hold.is_some() {
            return None;
        }
        let typed_at = self.first_held_at.take()?;
        Some((std::mem::take(&mut self.held), typed_at))
    }
}
