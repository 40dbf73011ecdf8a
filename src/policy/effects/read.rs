//! Whether a file or folder may be read.

use super::AskScope;
use crate::event::Reason;
use crate::policy::Ruling;

/// The fields after `is_allowed` matter only where `by_path` does not allow the read.
#[derive(Debug, Clone, Default)]
pub struct ReadFacts {
    /// What the profile and the agent's own sandbox settings say of the path.
    pub by_path: Ruling,
    pub is_folder: bool,
    pub is_in_workspace: bool,
    /// An answer or a rule allows it.
    pub is_allowed: bool,
    /// A program tries it unprompted, and goes on if it is missing.
    pub is_probe: bool,
    /// A shell reads a start-up file, of which it gets a copy with no secrets.
    pub is_filtered_copy: bool,
    /// The user's settings name it for the helper that reads it.
    pub is_for_helper: bool,
    /// It is a folder such as `/dev`, whose listing gives nothing of the user's away.
    pub is_public_folder: bool,
    /// A recursive search came across it.
    pub is_found_by_search: bool,
    /// The agent does it by itself, outside any call.
    pub is_own_business: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ReadRuling {
    /// With no record, as for a system library.
    AllowQuietly,
    Allow,
    /// What it holds may be secret, so later sends ask.
    AllowGranted,
    /// What it holds is redacted from now on.
    AllowForHelper,
    /// With no record, and as if the file did not exist.
    Hide,
    Deny(Reason),
    Ask(Reason, AskScope),
}

pub fn rule_on_read(facts: &ReadFacts) -> ReadRuling {
    let reason = match &facts.by_path {
        Ruling::Allow if facts.is_folder => return ReadRuling::AllowQuietly,
        Ruling::Allow if facts.is_in_workspace => return ReadRuling::Allow,
        Ruling::Allow if facts.is_allowed => return ReadRuling::AllowGranted,
        Ruling::Allow => return ReadRuling::AllowQuietly,
        Ruling::Deny(_) if facts.is_probe => return ReadRuling::Hide,
        Ruling::Deny(reason) => return ReadRuling::Deny(reason.clone()),
        Ruling::Ask(reason) => reason.clone(),
    };
    if facts.is_filtered_copy {
        ReadRuling::AllowQuietly
    } else if facts.is_for_helper {
        ReadRuling::AllowForHelper
    } else if facts.is_public_folder {
        ReadRuling::AllowQuietly
    } else if facts.is_allowed {
        ReadRuling::AllowGranted
    } else if facts.is_probe {
        ReadRuling::Hide
    } else if facts.is_found_by_search {
        ReadRuling::Deny(Reason::FoundBySearch(reason.into()))
    } else if facts.is_own_business {
        ReadRuling::Deny(Reason::Unasked(reason.into()))
    } else if reason == Reason::Secret {
        ReadRuling::Ask(reason, AskScope::NamedEffect)
    } else {
        ReadRuling::Ask(reason, AskScope::Effect)
    }
}

#[cfg(test)]
mod tests {
    use super::ReadRuling::{Allow, AllowForHelper, AllowGranted, AllowQuietly, Ask, Deny, Hide};
    use super::*;

    #[test]
    fn each_kind_of_read_gets_its_ruling() {
        let with = |by_path| ReadFacts {
            by_path,
            ..ReadFacts::default()
        };
        let open = || with(Ruling::Allow);
        let outside = || with(Ruling::Ask(Reason::Outside));
        let hidden = || with(Ruling::Deny(Reason::Hidden));
        #[rustfmt::skip]
        let rows = [
            (open(), AllowQuietly),
            (ReadFacts { is_in_workspace: true, ..open() }, Allow),
            (ReadFacts { is_in_workspace: true, is_folder: true, ..open() }, AllowQuietly),
            (ReadFacts { is_allowed: true, ..open() }, AllowGranted),
            (outside(), Ask(Reason::Outside, AskScope::Effect)),
            (with(Ruling::Ask(Reason::Secret)), Ask(Reason::Secret, AskScope::NamedEffect)),
            (ReadFacts { is_allowed: true, is_probe: true, ..outside() }, AllowGranted),
            (ReadFacts { is_probe: true, ..outside() }, Hide),
            (ReadFacts { is_filtered_copy: true, is_probe: true, ..outside() }, AllowQuietly),
            (ReadFacts { is_for_helper: true, is_own_business: true, ..outside() }, AllowForHelper),
            (ReadFacts { is_found_by_search: true, ..outside() }, Deny(Reason::FoundBySearch(Reason::Outside.into()))),
            (ReadFacts { is_own_business: true, ..outside() }, Deny(Reason::Unasked(Reason::Outside.into()))),
            (ReadFacts { is_allowed: true, is_for_helper: true, ..hidden() }, Deny(Reason::Hidden)),
            (ReadFacts { is_probe: true, ..hidden() }, Hide),
        ];
        for (facts, ruling) in rows {
            assert_eq!(rule_on_read(&facts), ruling, "{facts:?}");
        }
    }
}
