//! The vocabulary that every other module shares. Its JSON form is public.

mod access;
mod file;
mod finding;
mod reason;
mod redact;
pub mod secrets;
pub mod signature;
pub mod text;
mod tool;
mod withheld;

use std::fmt;
use std::path::Path;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use access::{Access, Host, HttpRequest, KeyUse, Port};
pub use file::{BlobId, Change, ContentId, FilePath, FileState, Links, Stamp};
pub use finding::{Finding, Severity};
pub use reason::{Reason, ReasonCode};
pub use redact::{redact, redacted};
pub use tool::ToolName;
pub use withheld::{Cause, Withheld};

/// Counts from 1 within a session.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CallId(pub u32);

impl fmt::Display for CallId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SessionId(pub String);

impl fmt::Display for SessionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    /// Ask before each call that runs a command or changes a file
    #[default]
    Review,
    /// Ask only for what leaves the workspace or cannot be undone
    Auto,
    /// Ask for every call
    Strict,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Review => "review",
            Self::Auto => "auto",
            Self::Strict => "strict",
        })
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Allow,
    Deny,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decider {
    Rule,
    User,
    /// The user's own program, in `[approver]`.
    Approver,
    /// Nobody answered in time, or the asker stopped waiting.
    Timeout,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredDecision")]
pub struct Decision {
    pub action: Action,
    pub by: Decider,
    pub reason: String,
    pub code: ReasonCode,
    /// The one effect that was decided. Absent where the decision is on the whole call.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub access: Option<Access>,
}

impl Decision {
    pub fn new(action: Action, by: Decider, reason: &Reason, access: Option<Access>) -> Self {
        Self {
            action,
            by,
            reason: reason.to_string(),
            code: reason.code(),
            access,
        }
    }
}

/// Store formats 1 and 2 have decisions with no code.
#[derive(Deserialize)]
struct StoredDecision {
    action: Action,
    by: Decider,
    reason: String,
    code: Option<ReasonCode>,
    access: Option<Access>,
}

impl From<StoredDecision> for Decision {
    fn from(stored: StoredDecision) -> Self {
        let StoredDecision {
            action,
            by,
            reason,
            code,
            access,
        } = stored;
        let code = code.unwrap_or_else(|| match (ReasonCode::of_text(&reason), by, action) {
            (code @ (ReasonCode::UserDenied | ReasonCode::UserBlocked), ..) => code,
            (_, Decider::User, Action::Deny) => ReasonCode::UserMessage,
            (code, ..) => code,
        });
        Self {
            action,
            by,
            reason,
            code,
            access,
        }
    }
}

/// What the kernel enforced for a session.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Protection {
    pub backend: String,
    pub kernel: String,
    pub landlock_abi: u8,
    /// Whether sockets are taken with `pidfd_getfd`, as opposed to being made by the supervisor.
    pub pidfd_getfd: bool,
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.landlock_abi {
            0 => write!(f, "{} back end on kernel {}", self.backend, self.kernel),
            abi => write!(
                f,
                "{} back end on Linux {} with Landlock ABI {abi}",
                self.backend, self.kernel
            ),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Start {
    pub argv: Vec<String>,
    pub workspace: FilePath,
    /// Stays the same when the workspace is renamed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workspace_inode: Option<crate::os::FileIdentity>,
    pub profile: String,
    pub mode: Mode,
    pub protection: Protection,
    /// Whether the agent is expected to announce its calls.
    pub hooks: bool,
    /// The user's variables that the command did not get as they were.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub withheld: Vec<Withheld>,
    #[serde(default, skip_serializing_if = "Folding::is_empty")]
    pub folding: Folding,
    #[serde(flatten)]
    pub identity: Identity,
}

/// The patterns by which a session's profile adds to the built-in ones that say what a review folds away.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Folding {
    pub generated: Vec<String>,
    /// Protected, instruction and secret files.
    pub never: Vec<String>,
}

impl Folding {
    fn is_empty(&self) -> bool {
        self.generated.is_empty() && self.never.is_empty()
    }
}

/// How a call ended.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub failed: bool,
    /// The exit status of its command, if that was seen and is not 0.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub status: Option<u8>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub killed: bool,
}

impl Ending {
    pub const DONE: Self = Self::reported(false);
    pub const KILLED: Self = Self {
        failed: true,
        status: None,
        killed: true,
    };

    pub const fn reported(failed: bool) -> Self {
        Self {
            failed,
            status: None,
            killed: false,
        }
    }

    pub fn exited(status: u8) -> Self {
        Self {
            failed: status != 0,
            status: Some(status).filter(|status| *status != 0),
            killed: false,
        }
    }
}

/// What the user has to say about a file, or a line of it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Comment {
    pub path: FilePath,
    pub line: Option<usize>,
    /// What that line said.
    pub quote: Option<String>,
    /// Whether it is a line that the agent removed, numbered as it was.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub removed: bool,
    pub text: String,
}

/// Who ran a session, where, and under what.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    pub user: String,
    pub host: String,
    pub agent: String,
    pub policy_hash: String,
}

/// What was done to the whole process tree.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Control {
    Freeze,
    Resume,
    Kill,
}

/// A rule that the user added.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub id: String,
    /// What it allows, in words.
    pub rule: String,
    /// The file that holds it, or the session that it ends with.
    pub source: String,
    pub expires: Option<Timestamp>,
}

impl Grant {
    pub fn describe(&self) -> String {
        let place = if self.source.starts_with('/') {
            format!(
                "saved in {}",
                text::short_path(self.source.as_ref(), "no workspace".as_ref())
            )
        } else {
            format!("in {}", self.source)
        };
        let until = self
            .expires
            .map(|time| format!(" until {}", text::local_time(time, "%Y-%m-%d %H:%M")));
        format!("{}, {place}{}", self.rule, until.unwrap_or_default())
    }
}

/// The files that an undo or a redo changed.
#[derive(Debug, Clone, PartialEq, Hash, Serialize, Deserialize)]
pub struct Restore {
    pub calls: Vec<CallId>,
    /// The `seq` of each write event that this takes back, or puts back. None for a single hunk.
    pub writes: Vec<u64>,
    /// The `seq` of each write event that an undo had to leave: it may hold the user's bytes, or made a folder
    /// that now holds other files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub left: Vec<u64>,
    pub changes: Vec<Change>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hunks: Option<Box<Hunks>>,
}

/// A part of a change.
#[derive(Debug, Clone, PartialEq, Hash, Serialize, Deserialize)]
pub struct Hunks {
    pub of: Change,
    /// They count from 1.
    pub numbers: Vec<usize>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Body {
    Start(Start),
    /// A prompt of the user's. The calls after it are its turn.
    Turn {
        prompt: String,
    },
    /// The agent has answered, and waits for the next prompt.
    TurnEnd,
    /// The agent goes on with a conversation that these sessions had, oldest first.
    Continues {
        sessions: Vec<SessionId>,
    },
    /// It is being handed to the agent.
    Comment(Comment),
    Call {
        tool: ToolName,
        summary: String,
        unannounced: bool,
        /// What it said that it would do.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        access: Option<Access>,
    },
    Ask {
        id: String,
        summary: String,
        reason: String,
        /// The fingerprints of the ssh keys, one of which must sign a yes.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        signers: Vec<String>,
    },
    Signature(signature::Signature),
    Decision(Decision),
    Exec {
        pid: i32,
        /// The `pid` of the exec that it descends from, which may be its own.
        parent: Option<i32>,
        argv: Vec<String>,
        verified: bool,
        /// Whether it is on the list of commands that undo cannot reverse.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        irreversible: bool,
    },
    Read {
        path: FilePath,
    },
    Write(Change),
    Connect {
        host: String,
        port: u16,
        program: String,
        action: Action,
    },
    /// A connection that was allowed could not be made.
    Unreachable {
        #[serde(flatten)]
        host: Host,
        program: String,
        reason: String,
    },
    Request {
        method: String,
        url: String,
        status: Option<u16>,
        program: String,
    },
    /// The bytes that a connection has carried since its last such event.
    Transfer {
        #[serde(flatten)]
        host: Host,
        program: String,
        sent: u64,
        received: u64,
        /// Of the request that they belong to, where the proxy could see it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        url: Option<String>,
    },
    /// The real value of a credential is about to be sent.
    Credential {
        name: String,
        #[serde(flatten)]
        request: HttpRequest,
        /// Whether it was fetched for this use.
        refreshed: bool,
    },
    McpCall {
        server: String,
        tool: String,
        /// Where they are too long to keep, the start of their JSON as a string.
        arguments: serde_json::Value,
    },
    /// What an MCP server tells the model about itself.
    McpInstructions {
        server: String,
        text: String,
    },
    /// What one reply of the model used.
    Usage(Usage),
    McpResult {
        result: serde_json::Value,
        failed: bool,
    },
    CallEnd(Ending),
    /// The call destroyed content that the user had, and git does not have.
    Loss {
        paths: Vec<FilePath>,
    },
    Finding(Finding),
    Grant(Grant),
    Revoke {
        id: String,
    },
    Mode {
        mode: Mode,
    },
    /// Changes that the user may have made.
    Uncertain {
        paths: Vec<FilePath>,
        /// Whether a scan found them while no call was running.
        between_calls: bool,
        /// Whether somebody outside could write these files while the call did. If not, a scan found them.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        shared: bool,
    },
    Control {
        #[serde(rename = "order")]
        action: Control,
    },
    Undo(Restore),
    Redo(Restore),
    /// Why something works otherwise in the sandbox. It is said once in a session.
    Notice {
        text: String,
    },
    /// What the agent was told of undos.
    Told {
        text: String,
    },
    End {
        status: u8,
    },
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub model: String,
    /// With those that were read from a cache or written to one.
    pub input_tokens: u64,
    /// With those of its reasoning.
    pub output_tokens: u64,
}

impl Usage {
    pub fn total(&self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }

    pub fn add(&mut self, other: &Self) {
        self.input_tokens = self.input_tokens.saturating_add(other.input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(other.output_tokens);
    }

    pub fn describe(&self) -> String {
        let (read, written) = (
            text::rounded(self.input_tokens),
            text::rounded(self.output_tokens),
        );
        format!(
            "{} tokens ({read} in, {written} out)",
            text::rounded(self.total())
        )
    }
}

impl Body {
    /// Moves the files that it is about from below one folder to below another.
    pub fn relocate(&mut self, from: &Path, to: &Path) {
        match self {
            Self::Write(change) => change.relocate(from, to),
            Self::Uncertain { paths, .. } | Self::Loss { paths } => {
                for path in paths {
                    path.relocate(from, to);
                }
            }
            Self::Undo(Restore { changes, hunks, .. })
            | Self::Redo(Restore { changes, hunks, .. }) => {
                let part = hunks.as_mut().map(|hunks| &mut hunks.of);
                for change in changes.iter_mut().chain(part) {
                    change.relocate(from, to);
                }
            }
            _ => {}
        }
    }

    /// Says that what a call has written to `path` so far may hold the user's bytes too.
    pub fn shared(path: FilePath) -> Self {
        Self::Uncertain {
            paths: vec![path],
            between_calls: false,
            shared: true,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Event {
    pub seq: u64,
    pub time: Timestamp,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub call: Option<CallId>,
    #[serde(flatten)]
    pub body: Body,
}
