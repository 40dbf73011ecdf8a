//! What one call has been allowed and refused.

use std::collections::HashMap;
use std::path::Path;
use std::time::Instant;

use super::ask::Question;
use crate::event::{Access, Reason};
use crate::policy::is_beneath;
use crate::policy::rules::Rule;

#[derive(Default)]
pub struct Permits {
    /// Whether it may change the workspace with no further ask.
    pub may_change_workspace: bool,
    /// Whether the user said yes to it as a whole.
    pub is_approved: bool,
    /// What was asked about when the user let it run on trial. That is no yes to anything that undo cannot reverse.
    pub tried: Option<Access>,
    /// What the user allowed for it. A folder stands for what is in it too.
    pub allowed: Vec<Access>,
    /// The patterns that the user allowed for it.
    pub patterns: Vec<Rule>,
    /// What an approved command line named, exactly.
    pub named: Vec<Access>,
    /// The reasons to ask about a command that the user has seen and accepted.
    pub accepted: Vec<Reason>,
    pub refused: HashMap<Access, Reason>,
    /// When an ask of its was last answered.
    pub answered: Option<Instant>,
}

impl Permits {
    /// With `by_name`, no folder or pattern counts.
    pub fn allow(&self, access: &Access, by_name: bool) -> bool {
        let is_covered = || {
            self.allowed.iter().any(|held| held.covers(access))
                || self.patterns.iter().any(|rule| rule.covers(access))
        };
        self.allowed.contains(access) || self.named.contains(access) || !by_name && is_covered()
    }

    /// Whether it may write something in this folder.
    pub fn lead_through(&self, folder: &Path) -> bool {
        let mut all = self.allowed.iter().chain(&self.named);
        all.any(|held| matches!(held, Access::Write { path } if is_beneath(path, folder)))
    }

    /// The no that it got for `folder`, or for another file in it.
    pub fn refusal_beside(&self, question: &Question, folder: &Access) -> Option<Reason> {
        if self.refused.contains_key(&question.access) {
            return None;
        }
        let mut refused = self.refused.iter();
        let (_, reason) =
            refused.find(|(access, _)| question.is_beside(access) || *access == folder)?;
        Some(reason.clone())
    }

    /// Whether it got a yes for another file in the same folder.
    pub fn allow_beside(&self, question: &Question) -> bool {
        self.allowed.iter().any(|access| question.is_beside(access))
    }
}
