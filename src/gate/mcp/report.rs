//! What a gateway tells the guard of the messages that pass it, and what it is told.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::messages::{CALL, LIST_TOOLS, error_reply};
use crate::event::CallId;

#[derive(Serialize, Deserialize)]
pub enum Report {
    Tools(Vec<Value>),
    Call {
        tool: String,
        arguments: Value,
    },
    Result {
        call: CallId,
        result: Value,
        failed: bool,
    },
    /// What passes, either way, before a call has its result.
    Interim {
        call: Option<CallId>,
        content: Value,
    },
    TaskResult {
        call: Option<CallId>,
        result: Value,
        failed: bool,
    },
    Instructions(String),
    Fault(String),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The user is being asked, and another reply follows.
    Asking,
    /// The names of the tools to leave out of a list.
    Withhold(Vec<String>),
    Allowed(CallId),
    Noted,
    Refused(String),
}

impl Report {
    /// None if there is nothing to scan.
    pub fn interim(call: Option<CallId>, content: &Value) -> Option<Self> {
        let content = Some(content.clone()).filter(|content| !content.is_null())?;
        Some(Self::Interim { call, content })
    }

    pub fn failure(call: CallId, reason: &str) -> Self {
        Self::Result {
            call,
            result: reason.into(),
            failed: true,
        }
    }
}

impl Reply {
    /// The error is what the client gets in place of a result.
    pub fn about_call(self, id: &Value) -> Result<CallId, Value> {
        match self {
            Self::Allowed(call) => Ok(call),
            Self::Refused(reason) => Err(error_reply(
                id,
                CALL,
                &format!("chiton denied this call: {reason}"),
            )),
            _ => Err(error_reply(id, CALL, "chiton gave no decision")),
        }
    }

    /// The names to withhold. The error is what the client gets in place of the list.
    pub fn about_tools(self, id: &Value) -> Result<Vec<String>, Value> {
        let reason = match self {
            Self::Withhold(names) => return Ok(names),
            Self::Refused(reason) => format!("chiton cannot check these tools: {reason}"),
            _ => "chiton gave no decision".into(),
        };
        Err(error_reply(id, LIST_TOOLS, &reason))
    }
}
