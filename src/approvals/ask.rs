//! A question for the user, as a guard puts it and as a client sees it, and the answers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::event::{Access, CallId, Reason, SessionId, ToolName};
use crate::policy::effects::AskScope;
use crate::policy::grants::Term;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", content = "text", rename_all = "snake_case")]
pub enum Detail {
    None,
    Command(String),
    /// The hunks of a unified diff.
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
        }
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
    /// With a message for the model.
    Deny(Option<String>),
}
