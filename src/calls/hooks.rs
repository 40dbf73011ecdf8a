//! What the agent's hooks have shown: whether they arrive, and which mode the agent is in.

use std::sync::{Arc, Mutex};

use crate::event::{Body, Finding, Severity};
use crate::policy::inherited::AgentMode;
use crate::sync::{Waker, lock};
use crate::timeline::Recorder;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Awaited,
    Arriving,
    /// One call had no hook, as a command that the user types has none.
    Missed,
    Silent,
}

pub struct Hooks {
    recorder: Arc<Recorder>,
    wake: Waker,
    are_expected: bool,
    health: Mutex<Health>,
    agent_mode: Mutex<AgentMode>,
    is_in_turn: Mutex<bool>,
}

impl Hooks {
    pub fn new(
        recorder: Arc<Recorder>,
        wake: Waker,
        are_expected: bool,
        agent_mode: AgentMode,
    ) -> Self {
        Self {
            recorder,
            wake,
            are_expected,
            health: Mutex::new(Health::Awaited),
            agent_mode: Mutex::new(agent_mode),
            is_in_turn: Mutex::new(false),
        }
    }

    pub fn are_silent(&self) -> bool {
        *lock(&self.health) == Health::Silent
    }

    /// Whether no call has come yet, with a hook or without.
    pub fn are_awaited(&self) -> bool {
        *lock(&self.health) == Health::Awaited
    }

    /// Whether the agent is at work on a prompt. None if no hook says.
    pub fn is_in_turn(&self) -> Option<bool> {
        (self.are_expected && !self.are_silent()).then(|| *lock(&self.is_in_turn))
    }

    pub fn set_in_turn(&self, is_in_turn: bool) {
        *lock(&self.is_in_turn) = is_in_turn;
    }

    pub fn arrived(&self) {
        *lock(&self.health) = Health::Arriving;
    }

    /// A tool call ran that no hook had announced.
    pub fn missed(&self) {
        if !self.are_expected {
            return;
        }
        let mut health = lock(&self.health);
        match *health {
            Health::Arriving => *health = Health::Missed,
            Health::Awaited | Health::Missed => {
                *health = Health::Silent;
                let detail = "the agent's hooks are not arriving, so its calls are gated by what the kernel sees";
                let evidence = vec!["a tool call ran that no hook had announced".into()];
                let finding = Finding::new("hooks-silent", Severity::Medium, detail, evidence);
                self.recorder.note(None, Body::Finding(finding));
            }
            Health::Silent => {}
        }
    }

    pub fn agent_mode(&self) -> AgentMode {
        *lock(&self.agent_mode)
    }

    pub fn set_agent_mode(&self, mode: AgentMode) {
        let before = std::mem::replace(&mut *lock(&self.agent_mode), mode);
        if before != mode {
            (self.wake)();
        }
    }
}
