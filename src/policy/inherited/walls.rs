//! The agent's own sandbox cannot start inside chiton's, so chiton holds its commands to the same bounds.

use std::path::Path;

use super::model::Inherited;
use super::setting::{Effect, Setting, Side};
use crate::event::{Access, Reason};
use crate::policy::rules::RuleAction;
use crate::policy::{Judgement, Level};

impl Inherited {
    /// What the agent's sandbox would have done about this, unless that is to let it happen.
    pub fn wall(&self, access: &Access) -> Option<Judgement> {
        let (wall, action) = self
            .walls
            .iter()
            .rev()
            .find_map(|wall| match &wall.effect {
                Effect::Wall(side, action) if !wall.is_ignored && side.covers(access) => {
                    Some((wall, *action))
                }
                _ => None,
            })?;
        let (level, reason) = match action {
            RuleAction::Allow => return None,
            RuleAction::Ask => (Level::Ask, Reason::SettingAsks(wall.name(), String::new())),
            RuleAction::Deny => (
                Level::Deny,
                Reason::SettingForbids(wall.name(), String::new()),
            ),
        };
        Some(Judgement {
            rule: Some(wall.name()),
            ..Judgement::new(level, reason)
        })
    }

    /// The first restriction that only a supervisor can hold, among those on reads if `only_reads`.
    pub fn first_wall(&self, only_reads: bool) -> Option<String> {
        let limits = |wall: &&Setting| match &wall.effect {
            Effect::Wall(side, action) => {
                *action != RuleAction::Allow && (!only_reads || matches!(side, Side::Reads(_)))
            }
            _ => false,
        };
        self.walls.iter().find(limits).map(Setting::name)
    }

    /// Without a supervisor the agent reads its rules as they are.
    pub fn first_amended(&self) -> Option<&Path> {
        self.amendments.first().map(|amendment| &*amendment.file)
    }
}
