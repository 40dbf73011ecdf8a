//! One thing that the user told the agent, and what it comes to.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::event::Access;
use crate::policy::hosts::HostPattern;
use crate::policy::paths::PathSet;
use crate::policy::rules::{RuleAction, Use};

/// How the agent deals with a call that no rule of its own is about.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum AgentMode {
    /// It would prompt. chiton asks in its place.
    #[default]
    Prompts,
    AcceptsEdits,
    /// A check of its own decides, which an answer from chiton would skip.
    Checks,
    /// It refuses whatever is not on its list.
    ListedOnly,
    Plan,
    ReadOnly,
}

impl AgentMode {
    /// For the status line, if the mode is a limit.
    pub fn label(self) -> Option<&'static str> {
        match self {
            Self::Plan => Some("plan mode"),
            Self::ReadOnly => Some("read-only mode"),
            Self::ListedOnly => Some("listed tools only"),
            _ => None,
        }
    }

    /// Whether the agent prompts for a call that no rule is about.
    pub fn prompts(self) -> bool {
        matches!(self, Self::Prompts | Self::AcceptsEdits)
    }

    /// Whether the agent refuses where it would otherwise prompt.
    pub fn refuses(self) -> bool {
        matches!(self, Self::Plan | Self::ListedOnly)
    }
}

#[derive(Debug, Clone)]
pub struct Source {
    /// A file, or a phrase such as "the command line".
    pub name: String,
    pub is_project: bool,
}

#[derive(Debug)]
pub struct Setting {
    /// In the agent's own words.
    pub key: String,
    pub value: String,
    pub source: Source,
    /// Set for a permission from a source that is not trusted.
    pub is_ignored: bool,
    /// Whether it is a permission, as opposed to a limit.
    pub(super) widens: bool,
    pub(super) effect: Effect,
}

#[derive(Debug)]
pub(super) enum Effect {
    Rule(CallRule),
    /// One bound of the agent's own sandbox.
    Wall(Side, RuleAction),
    /// A folder that is opened besides the workspace.
    Folder(PathBuf, Use),
    /// Commands that run outside the agent's sandbox.
    Unwalled(Target),
    Mode(AgentMode),
    /// It is only listed: the agent sees to it, or it has had its effect on other settings.
    None,
}

#[derive(Debug)]
pub(super) struct CallRule {
    /// Patterns for the agent's names of tools.
    pub tools: Vec<String>,
    pub target: Target,
    pub action: RuleAction,
    pub reason: Option<String>,
}

#[derive(Debug)]
pub(super) enum Target {
    Any,
    /// The text of a command, in which `*` stands for anything. A last ` *` may stand for nothing.
    Command(String),
    /// The first words of a command, each one of several.
    Prefix(Vec<Vec<String>>),
    Paths(PathSet),
    /// A path from the top of the project, in which `*` stands for anything.
    PathText(String),
    Host(HostPattern),
    /// Searched for in the JSON of the arguments.
    Arguments(fancy_regex::Regex),
}

/// What a wall is about.
#[derive(Debug)]
pub(super) enum Side {
    Reads(PathSet),
    Writes(PathSet),
    /// None is every host.
    Hosts(Option<HostPattern>),
}

impl Side {
    pub fn writes_beneath(path: &Path) -> Self {
        let mut paths = PathSet::default();
        paths.add(path);
        Self::Writes(paths)
    }

    pub fn reads_beneath(path: &Path) -> Self {
        let mut paths = PathSet::default();
        paths.add(path);
        Self::Reads(paths)
    }

    /// `pattern` is `*` for every host. None if it cannot be read.
    pub fn hosts(pattern: &str) -> Option<Self> {
        if pattern == "*" {
            return Some(Self::Hosts(None));
        }
        Some(Self::Hosts(Some(pattern.parse().ok()?)))
    }

    pub fn covers(&self, access: &Access) -> bool {
        match (self, access) {
            (Self::Reads(paths), Access::Read { path }) => paths.contains(path),
            (Self::Writes(paths), Access::Write { path }) => {
                paths.contains(path) && !path.starts_with("/dev")
            }
            (Self::Hosts(pattern), Access::Connect(host)) => pattern
                .as_ref()
                .is_none_or(|pattern| pattern.matches_loosely(host)),
            _ => false,
        }
    }
}

impl Effect {
    pub fn rule(tools: &[&str], target: Target, action: RuleAction) -> Self {
        let tools = tools.iter().map(|tool| (*tool).into()).collect();
        Self::Rule(CallRule {
            tools,
            target,
            action,
            reason: None,
        })
    }

    pub fn allowed_paths(&self) -> Option<&PathSet> {
        match self {
            Self::Rule(CallRule {
                target: Target::Paths(paths),
                action: RuleAction::Allow,
                ..
            }) => Some(paths),
            _ => None,
        }
    }

    /// From allowing to denying, for agents where the strictest rule wins.
    pub fn strictness(&self) -> u8 {
        match self {
            Self::Rule(CallRule { action, .. }) | Self::Wall(_, action) => *action as u8,
            _ => 0,
        }
    }
}

impl Setting {
    pub(super) fn name(&self) -> String {
        format!("{} = {:?} ({})", self.key, self.value, self.source.name)
    }
}
