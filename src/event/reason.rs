//! Why something was allowed, asked about or denied. Code branches on the variant, and people read the text.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Each line is a variant with its fields, and its text. The variant's name in snake case is its public code.
macro_rules! reasons {
    ($($(#[$doc:meta])* $name:ident $(($($field:ident: $type:ty),*))? => $text:literal,)*) => {
        #[derive(Debug, Clone, PartialEq, Eq)]
        pub enum Reason {
            $($(#[$doc])* $name $(($($type),*))?,)*
            /// Never empty.
            Several(Vec<Reason>),
            /// An ask with this reason got no answer in time.
            Unanswered(Box<Reason>),
        }

        /// The stable name of a reason, which a `decision` event has as `code`.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum ReasonCode {
            $($name,)*
            #[serde(other)]
            Unknown,
        }

        const TEXTS: &[(ReasonCode, &str)] = &[$((ReasonCode::$name, $text),)*];

        impl Reason {
            pub fn code(&self) -> ReasonCode {
                match self {
                    $(Self::$name { .. } => ReasonCode::$name,)*
                    Self::Several(all) => all.first().map_or(ReasonCode::Unknown, Self::code),
                    Self::Unanswered(asked) => asked.code(),
                }
            }
        }

        impl fmt::Display for Reason {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self {
                    $(Self::$name $(($($field),*))? => write!(f, $text),)*
                    Self::Several(all) => {
                        let texts: Vec<String> = all.iter().map(Self::to_string).collect();
                        f.write_str(&texts.join(AND))
                    }
                    Self::Unanswered(asked) => write!(f, "{asked}{UNANSWERED}"),
                }
            }
        }
    };
}

const AND: &str = ", and ";
const UNANSWERED: &str = ", and nobody approved it";

// Events from before there were codes are recognised by these texts, the first match first.
reasons! {
    // These add to another reason.
    /// The agent tried it outside any call, where nothing asks.
    Unasked(reason: Box<Reason>) => "{reason}, and no tool call asked for it",
    FoundBySearch(reason: Box<Reason>) => "{reason}, and a search came across it",
    /// `cause` is a secret that was read, or a planted file that ran.
    AfterRisk(reason: Box<Reason>, cause: String) => "{reason}, and this comes after {cause}",

    // Modes and answers.
    AutoMode => "auto mode",
    StrictMode => "strict mode asks for every call",
    /// `term` is `once`, `for the session` and so on.
    Approved(term: String) => "allowed {term}",
    TurnTrusted => "you trusted this turn",
    Tried => "you let it run on trial",
    TrialOver => "it has run on trial, and the model has not heard the result",
    Kept => "you kept what it did",
    HeldInTrial => "this call is on trial, and undo could not take this back",
    CoveredByGrant => "a grant covers it",
    UserDenied => "the user said no",
    ApproverAllows(why: String) => "your approver allowed it{why}",
    ApproverDenies(why: String) => "the user's approver said no{why}",
    UserBlocked => "you blocked it for the session",
    Withdrawn => "the agent stopped waiting for an answer",
    TooManyAsks(limit: usize) => "{limit} asks are waiting already",

    // The rules of a profile.
    Granted(rule: String) => "you granted {rule}",
    RuleAllows(rule: String) => "the rule for {rule} allows it",
    RuleAsks(rule: String) => "the rule for {rule} asks",
    RuleDenies(rule: String) => "the rule for {rule} denies it",
    NoRule => "no rule matches this call",

    // The agent's own settings.
    SettingAllows(setting: String) => "your setting {setting} allows it",
    /// `message` is empty, or starts with a colon.
    SettingAsks(setting: String, message: String) => "your setting {setting} asks about it{message}",
    SettingForbids(setting: String, message: String) => "your setting {setting} forbids it{message}",
    AcceptsEdits => "you told the agent to accept edits",
    PlanMode => "the agent is in plan mode",
    LeftToAgent(mode: &'static str) => "left to the agent ({mode})",
    AgentMode(mode: &'static str) => "the agent may not do this now ({mode})",
    AgentPrompts => "the agent's own settings ask about it",

    // Calls and commands.
    ReadOnly => "read-only",
    StaysInside => "it reaches only the session's own processes",
    RunsCommand => "it runs a command",
    Unparsed => "chiton cannot parse it",
    Irreversible(command: String) => "undo cannot reverse `{command}`",
    SetsVariable(name: String) => "it sets {name}, which changes what runs",
    UnknownTool => "chiton cannot see what this tool does",
    OpensLink => "the page opens outside the sandbox, and is sent whatever the link holds",

    // Files.
    ChangesFile => "it changes a file",
    OwnFile => "it is one of the agent's own files",
    Outside => "it is outside the workspace",
    Secret => "it may hold secrets, and the model may see the content",
    Hidden => "the profile hides it",
    ChitonsOwn => "chiton's own store and config are out of the agent's reach",
    Login => "the agent's log-in is hidden from its tool calls",
    SelfUpdate => "an agent cannot update itself inside the sandbox; run its update outside chiton",
    Protected => "it is protected: such files can run on your machine later",
    RunsOnHost => "it can run on your machine later, outside the sandbox",
    RiskySetting(key: String) => "it sets `{key}`, which can run on your machine later",
    Guarded => "it is guarded",
    GuardedByRule => "a rule guards it",
    Device => "it is a device, and its driver is outside the sandbox",
    HardLink => "it is a hard link, and changes outside the workspace too",
    Unsaveable(file: String, cause: String) => "{file} cannot be saved: {cause}",
    FixedAtLaunch(backend: &'static str, flag: String)
        => "the {backend} back end is fixed at launch; that takes a restart with {flag}",

    // The network.
    ListedHost => "the host is on the allow list",
    UnlistedHost => "the host is not on the allow list",
    HostPort => "it is a port of your machine, outside the sandbox",
    UnlistedRequest => "only some requests to this host are allowed",
    SomeRequests => "rules allow some requests to this host, and any other asks",
    HostSocket => "it belongs to a program outside the sandbox",
    CouldAnswerAsks => "a terminal, display or session bus could answer asks in your place",
    UnfilteredSshAgent => "it is your ssh-agent with no filter: every key could be used unasked",
    ContainerEngine => "it is a container engine: using it equals full access to the host machine",
    OutsideDaemon(name: String) => "that {name} daemon was started outside the sandbox, and would do the work there",
    HookSocket => "a tool call may not send hook messages",
    CouldLeak => "it could carry your data out",

    // MCP and budgets.
    ToolsChanged => "they differ from what was pinned",
    ToolWithheld => "its definition has changed since it was pinned, and the user has not accepted that",
    Budget => "that is its budget",

    // These are somebody's own words, and so have no text to be recognised by.
    UserMessage(text: String) => "{text}",
    RuleMessage(text: String) => "{text}",
    /// What a signature by an ssh key is for.
    KeyUse(text: String) => "{text}",
    /// The sandbox or the proxy cannot let it happen, whatever the policy says.
    Unsupported(text: String) => "{text}",
}

impl Reason {
    /// One stands for itself.
    pub fn of_all(all: &[Self]) -> Self {
        match all {
            [one] => one.clone(),
            _ => Self::Several(all.into()),
        }
    }
}

impl Reason {
    /// Whether a yes to it would let something happen that undo cannot reverse, and that is more than a connection.
    pub fn is_irreversible(&self) -> bool {
        match self {
            Self::Several(all) => all.iter().any(Self::is_irreversible),
            Self::AfterRisk(..)
            | Self::Irreversible(_)
            | Self::Unsaveable(..)
            | Self::HeldInTrial
            | Self::KeyUse(_)
            | Self::UnfilteredSshAgent
            | Self::ContainerEngine
            | Self::Device => true,
            _ => false,
        }
    }
}

impl ReasonCode {
    /// For a decision that was stored with no code.
    pub(super) fn of_text(text: &str) -> Self {
        let text = text.strip_suffix(UNANSWERED).unwrap_or(text);
        let find = |text: &str| {
            let mut known = TEXTS.iter().filter(|(_, pattern)| *pattern != "{text}");
            known
                .find(|(_, pattern)| fits(pattern, text))
                .map(|(code, _)| *code)
        };
        let first_of_several = || find(text.split(AND).next()?);
        find(text)
            .or_else(first_of_several)
            .unwrap_or(Self::Unknown)
    }
}

/// Whether `text` is `pattern` with something in place of each `{field}`.
fn fits(pattern: &str, text: &str) -> bool {
    let Some((start, field_and_more)) = pattern.split_once('{') else {
        return pattern == text;
    };
    let Some(rest) = text.strip_prefix(start) else {
        return false;
    };
    let more = field_and_more.split_once('}').map_or("", |(_, more)| more);
    (0..=rest.len()).any(|at| rest.get(at..).is_some_and(|tail| fits(more, tail)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_sentences_get_the_code_that_they_would_have_today() {
        let rows = [
            ("auto mode", "auto_mode"),
            ("allowed for the session", "approved"),
            ("it changes a file, and nobody approved it", "changes_file"),
            (
                "it is outside the workspace, and no tool call asked for it",
                "unasked",
            ),
            ("the profile hides it", "hidden"),
            (
                "undo cannot reverse `git push`, and undo cannot reverse `npm publish`",
                "irreversible",
            ),
            (
                "chiton cannot parse it, and it is outside the workspace",
                "unparsed",
            ),
            ("the rule for `make *` denies it", "rule_denies"),
            ("Not on a Friday.", "unknown"),
        ];
        for (text, code) in rows {
            assert_eq!(serde_json::json!(ReasonCode::of_text(text)), code, "{text}");
        }
    }

    #[test]
    fn a_timeout_keeps_the_code_of_what_was_asked() {
        let reason = Reason::Unanswered(Reason::of_all(&[Reason::Outside, Reason::Secret]).into());
        assert_eq!(reason.code(), ReasonCode::Outside);
        assert_eq!(
            ReasonCode::of_text(&reason.to_string()),
            ReasonCode::Outside
        );
    }
}
