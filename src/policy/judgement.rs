//! What the policy makes of a call, before the mode has its say.

use super::Ruling;
use super::rules::{Rule, RuleAction};
use crate::event::{Mode, Reason};

/// From harmless to forbidden.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    ReadOnly,
    /// The user allowed it while this session ran.
    Granted,
    /// A rule allows it.
    Allowed,
    Ordinary,
    /// Asks in every mode.
    Ask,
    Deny,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Judgement {
    pub level: Level,
    /// Why, for each part that is at this level.
    pub reasons: Vec<Reason>,
    /// The rule that decided, and where it is from. None for a default.
    pub rule: Option<String>,
    /// Patterns that would let this and its like pass.
    pub offers: Vec<String>,
}

impl Judgement {
    pub fn new(level: Level, reason: Reason) -> Self {
        Self {
            level,
            reasons: vec![reason],
            rule: None,
            offers: Vec::new(),
        }
    }

    pub fn read_only() -> Self {
        Self::new(Level::ReadOnly, Reason::ReadOnly)
    }

    pub fn offering(self, pattern: Option<String>) -> Self {
        Self {
            offers: pattern.into_iter().collect(),
            ..self
        }
    }

    pub fn reason(&self) -> Reason {
        Reason::of_all(&self.reasons)
    }

    /// A whole is as bad as its worst part.
    pub fn and(self, other: Self) -> Self {
        let mut offers = self.offers.clone();
        add(&mut offers, &other.offers);
        let (mut worse, better) = if other.level > self.level {
            (other, self)
        } else {
            (self, other)
        };
        if better.level == Level::Ask && worse.level == Level::Ask {
            add(&mut worse.reasons, &better.reasons);
        }
        Self { offers, ..worse }
    }

    /// What happens in `mode`, and why.
    pub fn in_mode(&self, mode: Mode) -> (RuleAction, Reason) {
        match (self.level, mode) {
            (Level::Deny, _) => (RuleAction::Deny, self.reason()),
            (Level::Ask, _) | (Level::Ordinary, Mode::Review) => (RuleAction::Ask, self.reason()),
            (Level::Granted, _) => (RuleAction::Allow, self.reason()),
            (_, Mode::Strict) => (RuleAction::Ask, Reason::StrictMode),
            (Level::Ordinary, Mode::Auto) => (RuleAction::Allow, Reason::AutoMode),
            (Level::Allowed | Level::ReadOnly, _) => (RuleAction::Allow, self.reason()),
        }
    }
}

fn add<T: Clone + PartialEq>(list: &mut Vec<T>, more: &[T]) {
    const MAX_LISTED: usize = 16;
    for item in more {
        if list.len() < MAX_LISTED && !list.contains(item) {
            list.push(item.clone());
        }
    }
}

impl From<&Rule> for Judgement {
    fn from(rule: &Rule) -> Self {
        let level = match rule.action() {
            RuleAction::Allow if rule.is_grant => Level::Granted,
            RuleAction::Allow => Level::Allowed,
            RuleAction::Ask => Level::Ask,
            RuleAction::Deny => Level::Deny,
        };
        Self {
            rule: Some(format!("{} ({})", rule.text, rule.source)),
            ..Self::new(level, rule.reason())
        }
    }
}

impl Ruling {
    /// The stricter of the two, and of two alike this one.
    pub fn and(self, other: Self) -> Self {
        match (self, other) {
            (denied @ Self::Deny(_), _) | (_, denied @ Self::Deny(_)) => denied,
            (Self::Allow, other) => other,
            (asked, _) => asked,
        }
    }
}
