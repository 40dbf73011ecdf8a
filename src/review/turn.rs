//! A turn as a whole: a prompt, and the calls up to the next.

use super::{Call, Review};
use crate::changes::undo::Calls;
use crate::changes::{self, Listing};
use crate::error::{Error, Result};
use crate::event::text::{count, short_path, some_of};
use crate::event::{Action, CallId, Usage};

/// One line of a turn's summary.
pub struct Fact {
    pub text: String,
    pub is_bad: bool,
}

impl Review {
    pub fn calls_of_turn(&self, turn: usize) -> impl DoubleEndedIterator<Item = &Call> + Clone {
        self.calls.values().filter(move |call| call.turn == turn)
    }

    /// None for a turn with no call.
    pub fn range_of_turn(&self, turn: usize) -> Option<Calls> {
        let mut ids = self.calls_of_turn(turn).map(|call| call.id);
        let first = ids.next()?;
        Some(Calls::Between(first, ids.next_back().unwrap_or(first)))
    }

    /// For a number that the user gave.
    pub fn ids_of_turn(&self, turn: usize) -> Result<Vec<CallId>> {
        if !(1..=self.turns.len()).contains(&turn) {
            let has = count(self.turns.len(), "turn");
            return Err(
                Error::new(format!("there is no turn {turn}: the session has {has}"))
                    .hint("`chiton log` lists them; only an agent with hooks has turns"),
            );
        }
        Ok(self.calls_of_turn(turn).map(|call| call.id).collect())
    }

    /// What it lost, changed, sent and was denied. Empty if it did none of that.
    pub fn sum_up_turn(&self, turn: usize) -> Vec<Fact> {
        let calls = self.calls_of_turn(turn);
        let losing = calls.clone().filter(|call| self.has_standing_loss(call));
        let lost = losing
            .flat_map(|call| &call.lost)
            .map(|path| short_path(path, &self.workspace));
        let totals = calls.clone().flat_map(|call| &call.effects.network.hosts);
        let sent = totals
            .filter(|total| total.was_reached())
            .map(|total| total.host.to_string());
        let all = [
            (list("lost", lost), true),
            (self.changes_of(calls.clone()), false),
            (list("sent to", sent), false),
            (
                list("denied", calls.flat_map(|call| self.denials_of(call))),
                true,
            ),
        ];
        let fact = |(text, is_bad): (Option<String>, bool)| {
            Some(Fact {
                text: text?,
                is_bad,
            })
        };
        let mut facts: Vec<_> = all.into_iter().filter_map(fact).collect();
        if let Some(usage) = self.usage.get(&turn).filter(|_| !facts.is_empty()) {
            facts.push(Fact {
                text: format!("used {}", usage.describe()),
                is_bad: false,
            });
        }
        facts
    }

    /// A line for each turn that used tokens, and one for all.
    pub(super) fn tokens_used(&self) -> Vec<String> {
        let mut all = Usage::default();
        let mut lines = Vec::new();
        for (turn, usage) in &self.usage {
            all.add(usage);
            if *turn > 0 {
                lines.push(format!("turn {turn} used {}", usage.describe()));
            }
        }
        if !self.usage.is_empty() {
            lines.push(format!("the session used {}", all.describe()));
        }
        lines
    }

    fn changes_of<'a>(&self, calls: impl Iterator<Item = &'a Call>) -> Option<String> {
        let mut writes: Vec<_> = calls
            .flat_map(|call| &call.writes)
            .filter(|write| self.stands(write))
            .collect();
        writes.sort_by_key(|write| write.seq);
        let net = changes::net(writes.iter().map(|write| &*write.change));
        let listing = Listing::of(|| net.iter(), &self.folds);
        let counts = listing.file_counts();
        let files = listing
            .first
            .iter()
            .filter(|change| !change.after.is_folder() && !change.before.is_folder());
        let names: Vec<_> = files
            .take(4)
            .map(|change| short_path(&change.path, &self.workspace))
            .collect();
        match counts.source {
            0 => (counts.folded > 0).then(|| counts.describe()),
            all if all > names.len() => {
                Some(format!("{}: {}, …", counts.describe(), names.join(", ")))
            }
            _ => Some(format!("{}: {}", counts.describe(), names.join(", "))),
        }
    }

    fn denials_of(&self, call: &Call) -> Vec<String> {
        let whole = call
            .decision
            .iter()
            .filter(|(decision, _)| decision.action == Action::Deny && decision.access.is_none());
        let blocks = call
            .effects
            .blocks
            .iter()
            .map(|block| block.access.describe(&self.workspace));
        whole.map(|_| call.summary.clone()).chain(blocks).collect()
    }
}

fn list(verb: &str, items: impl Iterator<Item = String>) -> Option<String> {
    let mut seen = std::collections::HashSet::new();
    let items: Vec<String> = items.filter(|item| seen.insert(item.clone())).collect();
    (!items.is_empty()).then(|| format!("{verb} {}", some_of(&items)))
}
