//! Whether a connection, a request or the use of an ssh key may go ahead.

use crate::event::Reason;
use crate::policy::Ruling;

#[derive(Debug, Clone, Default)]
pub struct ConnectionFacts {
    /// What the profile and the agent's own sandbox settings say of the destination.
    pub by_destination: Ruling,
    /// An answer or a rule allows it.
    pub is_allowed: bool,
    /// The agent does it by itself, outside any call.
    pub is_own_business: bool,
    /// It is made by, or goes to, a hook or MCP server in the agent's settings, or what may be its provider.
    pub is_configured: bool,
    /// Its call runs on trial, and has had no yes to this.
    pub is_beyond_trial: bool,
}

pub fn rule_on_connection(facts: ConnectionFacts) -> Ruling {
    match facts.by_destination {
        Ruling::Ask(reason) if facts.is_beyond_trial && !facts.is_allowed => Ruling::Ask(reason),
        Ruling::Allow | Ruling::Ask(_) if facts.is_beyond_trial => Ruling::Ask(Reason::HeldInTrial),
        Ruling::Ask(_) if facts.is_allowed => Ruling::Allow,
        Ruling::Ask(reason) if facts.is_own_business && !facts.is_configured => {
            Ruling::Deny(Reason::Unasked(reason.into()))
        }
        ruling => ruling,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_kind_of_connection_gets_its_ruling() {
        let ask = || Ruling::Ask(Reason::UnlistedHost);
        let deny = || Ruling::Deny(Reason::CouldAnswerAsks);
        let to = |by_destination| ConnectionFacts {
            by_destination,
            ..ConnectionFacts::default()
        };
        let own = || ConnectionFacts {
            is_own_business: true,
            ..to(ask())
        };
        #[rustfmt::skip]
        let rows = [
            (to(Ruling::Allow), Ruling::Allow),
            (to(ask()), ask()),
            (ConnectionFacts { is_beyond_trial: true, ..to(Ruling::Allow) }, Ruling::Ask(Reason::HeldInTrial)),
            (ConnectionFacts { is_beyond_trial: true, is_allowed: true, ..to(ask()) }, Ruling::Ask(Reason::HeldInTrial)),
            (ConnectionFacts { is_beyond_trial: true, ..to(deny()) }, deny()),
            (own(), Ruling::Deny(Reason::Unasked(Reason::UnlistedHost.into()))),
            (ConnectionFacts { is_configured: true, ..own() }, ask()),
            (ConnectionFacts { is_allowed: true, ..own() }, Ruling::Allow),
            (ConnectionFacts { is_allowed: true, ..to(deny()) }, deny()),
        ];
        for (facts, ruling) in rows {
            assert_eq!(rule_on_connection(facts.clone()), ruling, "{facts:?}");
        }
    }
}
