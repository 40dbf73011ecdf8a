//! A question for the user, as a guard puts it and as a client sees it, and the answers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::event::{Access, CallId, Reason, SessionId, ToolName};
use crate::policy::answers::Signers;
use crate::policy::effects::AskScope;
use crate::policy::grants::Term;
use crate::policy::outline::{Outline, ProjectScript};

pub const FILE_HEADING: &str = "*** ";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", content = "text", rename_all = "snake_case")]
pub enum Detail {
    None,
    Command(String),
    /// The hunks of a unified diff. If they are of several files, a line of `FILE_HEADING` and a name goes before each.
    Diff(String),
    Text(String),
}

/// A question that waits, as clients see it. Its JSON form is public.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub id: String,
    pub session: SessionId,
    pub call: CallId,
    /// The program that wants it.
    pub who: String,
    pub tool: ToolName,
    pub summary: String,
    pub reason: String,
    pub detail: Detail,
    /// The exact thing.
    pub access: Access,
    /// A pattern for it and its like.
    pub offer: Option<String>,
    /// The project's scripts that it runs.
    #[serde(default)]
    pub scripts: Vec<ProjectScript>,
    /// What the model says that it is for. Nothing checks that.
    pub description: Option<String>,
    pub sub_agent: Option<String>,
    #[serde(default)]
    pub can_try: bool,
    /// For a call that has run on trial: what it did and what it reached for, a line each.
    pub effects: Option<Vec<String>>,
    /// Whether it is about more than a connection, and undo could not reverse it.
    #[serde(default)]
    pub irreversible: bool,
    /// The fingerprints of the ssh keys, one of which must sign a yes.
    #[serde(default)]
    pub signers: Vec<String>,
}

impl Ask {
    /// The program, and the sub-agent that is behind it.
    pub fn asker(&self) -> String {
        match &self.sub_agent {
            Some(name) => format!("{} (sub-agent {name})", self.who),
            None => self.who.clone(),
        }
    }
}

/// What a guard wants to know.
#[derive(Clone)]
pub struct Question {
    pub call: CallId,
    pub who: String,
    pub access: Access,
    pub reason: Reason,
    /// Completes "approving …", where a yes does more than let `access` pass.
    pub consequence: Option<String>,
    pub detail: Detail,
    pub offer: Option<String>,
    pub scope: AskScope,
    /// For a whole call: the tool's arguments, by which a later grant may cover it.
    pub arguments: serde_json::Value,
    /// For a whole call: whether the ask shows paths or hosts besides `access`, which no grant speaks for.
    pub names_more: bool,
    /// Whether the answer holds only for what `detail` shows, and not for the call's further uses of `access`.
    pub is_about_content: bool,
    /// What is granted for the project besides, if the yes is to outlast the session.
    pub lasting: Vec<Access>,
    /// Runs when the user says yes, before the asker goes on.
    pub on_approval: Option<Arc<dyn Fn() + Send + Sync>>,
    /// Runs when the user says no. If it fails, the ask stays open.
    pub on_denial: Option<Arc<dyn Fn() -> Result<()> + Send + Sync>>,
    pub outline: Outline,
    pub can_try: bool,
    /// Whether it is only the mode that asks, so that `auto` would not.
    pub is_for_the_mode: bool,
    pub effects: Option<Vec<String>>,
    pub is_irreversible: bool,
    pub signers: Option<Signers>,
    /// Whether a rule wants a signature for this very thing, so that no other yes can cover it.
    pub is_signed_by_rule: bool,
}

impl Question {
    pub fn new(call: CallId, who: String, access: Access, reason: Reason, scope: AskScope) -> Self {
        Self {
            call,
            who,
            access,
            reason,
            consequence: None,
            detail: Detail::None,
            offer: None,
            scope,
            arguments: serde_json::Value::Null,
            names_more: false,
            is_about_content: false,
            lasting: Vec::new(),
            on_approval: None,
            on_denial: None,
            outline: Outline::default(),
            can_try: false,
            is_for_the_mode: false,
            effects: None,
            is_irreversible: false,
            signers: None,
            is_signed_by_rule: false,
        }
    }

    /// Why it is asked, in words. Where the kind of command is known, that stands for "it runs a command".
    pub(super) fn explanation(&self) -> String {
        let mut parts = Vec::new();
        if !self.outline.does.is_empty() {
            parts.push(format!("it {}", self.outline.does.join("; it ")));
        }
        if parts.is_empty() || ![Reason::RunsCommand, Reason::ChangesFile].contains(&self.reason) {
            parts.push(self.reason.to_string());
        }
        parts.extend(
            self.consequence
                .iter()
                .map(|what| format!("approving {what}")),
        );
        parts.join("; ")
    }

    /// Whether `other` is the same kind of access to a file in the same folder.
    pub(super) fn is_beside(&self, other: &Access) -> bool {
        let (Some(own), Some(path)) = (self.access.path(), other.path()) else {
            return false;
        };
        self.scope == AskScope::Effect
            && own.parent() == path.parent()
            && self.access.at(path) == *other
    }

    /// Whether `later` should wait for the answer to this, instead of becoming an ask of its own.
    pub(super) fn stands_for(&self, later: &Self) -> bool {
        if self.is_about_content || later.is_about_content {
            return false;
        }
        let is_same_call = self.call == later.call;
        let both_are = |scope| self.scope == scope && later.scope == scope;
        let are_effects = both_are(AskScope::Effect) || both_are(AskScope::NamedEffect);
        self.access == later.access && (is_same_call || are_effects)
            || is_same_call && both_are(AskScope::FirstChange)
            || is_same_call && are_effects && later.is_beside(&self.access)
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Approval {
    /// None for the exact thing.
    pub pattern: Option<String>,
    pub term: Term,
}

impl Approval {
    pub fn exactly(term: Term) -> Self {
        Self {
            pattern: None,
            term,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Allow(Approval),
    /// Runs the call with all that undo cannot reverse still held, and then asks whether to keep it.
    Try,
    /// Allows it, and lets the rest of the turn run as in `auto`.
    TrustTurn,
    /// With a message for the model.
    Deny(Option<String>),
}
