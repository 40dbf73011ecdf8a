//! Whether a file may be changed, and what becomes of its old state.

use super::AskScope;
use crate::event::Reason;
use crate::policy::{Ruling, Zone};

#[derive(Debug, Clone)]
pub struct WriteFacts {
    pub zone: Zone,
    /// It lies in a temp folder, and is the agent's own.
    pub is_temp: bool,
    /// Programs try this path unprompted (`files.quiet`).
    pub is_quiet: bool,
    /// The command line names the file, so the write is meant.
    pub is_named: bool,
    /// What the profile's rules and the agent's own sandbox settings say.
    pub limit: Ruling,
    /// Why the file needs the user's word wherever it lies, as a git hook does.
    pub guard: Option<Reason>,
    /// The agent does it by itself, outside any call.
    pub is_own_business: bool,
    /// The agent keeps this file up by itself, as it does git's index.
    pub is_housekeeping: bool,
    /// It adds to a worktree that the agent is checking out for itself.
    pub is_checkout: bool,
    /// It is the agent's state, and holds no instructions for the model.
    pub is_plain_state: bool,
    /// It makes a folder on the way to the agent's state.
    pub leads_to_state: bool,
    /// An answer or a rule allows it.
    pub is_allowed: bool,
    /// The mode, or an earlier answer, lets this call change the workspace.
    pub may_change_workspace: bool,
    /// The writer is a shell that opens a redirect, and has yet to show its command.
    pub is_redirect: bool,
    /// Its call runs on trial, and undo could not bring the file back.
    pub is_beyond_trial: bool,
}

/// What becomes of the old state of a path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Keeping {
    /// It is not saved, and the name is remembered as the agent's.
    Temp,
    Untracked,
    Saved,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum WriteRuling {
    /// With no record, as nobody meant it.
    DenyQuietly(Reason),
    Deny(Reason),
    /// It passes as part of no call.
    AllowOutsideCalls(Keeping),
    Allow(Keeping),
    Ask(Reason, AskScope, Keeping),
}

pub fn rule_on_write(facts: &WriteFacts) -> WriteRuling {
    let is_outside = facts.zone == Zone::Outside;
    if is_outside && !facts.is_temp && facts.is_quiet && !facts.is_named && !facts.is_allowed {
        return WriteRuling::DenyQuietly(Reason::Outside);
    }
    let asked_by_rule = match &facts.limit {
        Ruling::Deny(reason) => return WriteRuling::Deny(reason.clone()),
        Ruling::Ask(reason) => Some(reason),
        Ruling::Allow if facts.is_temp => return WriteRuling::AllowOutsideCalls(Keeping::Temp),
        Ruling::Allow => None,
    };
    if facts.guard.is_some() && facts.is_quiet && facts.is_own_business {
        return WriteRuling::Deny(Reason::Unasked(Reason::Guarded.into()));
    }
    if facts.guard.is_none() && asked_by_rule.is_none() {
        if facts.is_plain_state || facts.is_checkout || is_outside && facts.leads_to_state {
            return WriteRuling::AllowOutsideCalls(Keeping::Untracked);
        }
        if facts.zone == Zone::Work && facts.is_housekeeping {
            return WriteRuling::AllowOutsideCalls(Keeping::Saved);
        }
    }

    let keeping = if facts.is_temp {
        Keeping::Temp
    } else if facts.is_plain_state {
        Keeping::Untracked
    } else {
        Keeping::Saved
    };
    if facts.is_beyond_trial {
        WriteRuling::Ask(Reason::HeldInTrial, AskScope::Effect, keeping)
    } else if facts.is_allowed {
        WriteRuling::Allow(keeping)
    } else if let Some(reason) = &facts.guard {
        WriteRuling::Ask(reason.clone(), AskScope::NamedEffect, keeping)
    } else if let Some(reason) = asked_by_rule {
        WriteRuling::Ask(reason.clone(), AskScope::Effect, keeping)
    } else if is_outside {
        WriteRuling::Ask(Reason::Outside, AskScope::Effect, keeping)
    } else if facts.may_change_workspace || facts.zone == Zone::State {
        WriteRuling::Allow(keeping)
    } else if facts.is_redirect {
        WriteRuling::Ask(Reason::ChangesFile, AskScope::Effect, keeping)
    } else {
        WriteRuling::Ask(Reason::ChangesFile, AskScope::FirstChange, keeping)
    }
}

#[cfg(test)]
mod tests {
    use super::AskScope::{Effect, FirstChange, NamedEffect};
    use super::Keeping::{Saved, Temp, Untracked};
    use super::WriteRuling::{Allow, AllowOutsideCalls, Ask, Deny, DenyQuietly};
    use super::*;

    /// A call's first edit of a source file, in review mode.
    const EDIT: WriteFacts = WriteFacts {
        zone: Zone::Work,
        is_temp: false,
        is_quiet: false,
        is_named: false,
        limit: Ruling::Allow,
        guard: None,
        is_own_business: false,
        is_housekeeping: false,
        is_checkout: false,
        is_plain_state: false,
        leads_to_state: false,
        is_allowed: false,
        may_change_workspace: false,
        is_redirect: false,
        is_beyond_trial: false,
    };

    #[test]
    fn each_kind_of_write_gets_its_ruling() {
        let auto = || WriteFacts {
            may_change_workspace: true,
            ..EDIT
        };
        let outside = || WriteFacts {
            zone: Zone::Outside,
            ..auto()
        };
        let temp = || WriteFacts {
            is_temp: true,
            ..outside()
        };
        let guarded = || WriteFacts {
            guard: Some(Reason::Protected),
            ..auto()
        };
        let ask_guard = Ask(Reason::Protected, NamedEffect, Saved);
        let rule = Reason::RuleAsks("it".into());
        #[rustfmt::skip]
        let rows = [
            (EDIT, Ask(Reason::ChangesFile, FirstChange, Saved)),
            (auto(), Allow(Saved)),
            (WriteFacts { is_beyond_trial: true, is_allowed: true, ..auto() }, Ask(Reason::HeldInTrial, Effect, Saved)),
            (WriteFacts { is_redirect: true, ..EDIT }, Ask(Reason::ChangesFile, Effect, Saved)),
            (WriteFacts { is_housekeeping: true, ..EDIT }, AllowOutsideCalls(Saved)),
            (WriteFacts { is_checkout: true, ..EDIT }, AllowOutsideCalls(Untracked)),
            (WriteFacts { zone: Zone::State, ..EDIT }, Allow(Saved)),
            (WriteFacts { zone: Zone::State, is_plain_state: true, ..EDIT }, AllowOutsideCalls(Untracked)),
            (outside(), Ask(Reason::Outside, Effect, Saved)),
            (WriteFacts { is_allowed: true, ..outside() }, Allow(Saved)),
            (WriteFacts { is_housekeeping: true, ..outside() }, Ask(Reason::Outside, Effect, Saved)),
            (WriteFacts { leads_to_state: true, ..outside() }, AllowOutsideCalls(Untracked)),
            (WriteFacts { is_quiet: true, ..outside() }, DenyQuietly(Reason::Outside)),
            (WriteFacts { is_quiet: true, is_named: true, ..outside() }, Ask(Reason::Outside, Effect, Saved)),
            (temp(), AllowOutsideCalls(Temp)),
            (WriteFacts { limit: Ruling::Ask(rule.clone()), ..temp() }, Ask(rule, Effect, Temp)),
            (guarded(), ask_guard.clone()),
            (WriteFacts { is_housekeeping: true, is_checkout: true, ..guarded() }, ask_guard),
            (WriteFacts { is_quiet: true, is_own_business: true, ..guarded() }, Deny(Reason::Unasked(Reason::Guarded.into()))),
            (WriteFacts { limit: Ruling::Deny(Reason::Hidden), is_allowed: true, ..temp() }, Deny(Reason::Hidden)),
        ];
        for (facts, ruling) in rows {
            assert_eq!(rule_on_write(&facts), ruling, "{facts:?}");
        }
    }
}
