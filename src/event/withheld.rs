//! The user's variables that the command did not get as they were.

use serde::{Deserialize, Serialize};

use super::text::some_of;

/// In the order of how likely each is to matter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    Password,
    Secret,
    NotPlain,
    Loading,
    Unlisted,
    Replaced,
    Desktop,
}

impl Cause {
    /// Whether it could be why a command fails.
    pub fn may_matter(self) -> bool {
        self < Self::Replaced
    }

    fn describe(self) -> &'static str {
        match self {
            Self::Password => "given a stand-in for a password",
            Self::Secret => "withheld as secret",
            Self::NotPlain => "withheld as not plainly harmless",
            Self::Loading => "withheld as changing what programs load",
            Self::Unlisted => "withheld by env.pass_plain = false",
            Self::Replaced => "given another value by the profile",
            Self::Desktop => "withheld as leading to your desktop",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Withheld {
    pub cause: Cause,
    pub name: String,
}

impl Withheld {
    pub const REMEDY: &str = "`--env NAME` passes one as it is";

    /// One line for each cause. `all` is sorted.
    pub fn lines(all: &[Self]) -> Vec<String> {
        let line = |group: &[Self]| {
            let names: Vec<_> = group.iter().map(|variable| &*variable.name).collect();
            format!("{}: {}", group[0].cause.describe(), names.join(", "))
        };
        all.chunk_by(|a, b| a.cause == b.cause).map(line).collect()
    }

    /// All of them in a few words. None if there are none.
    pub fn summary(all: &[Self]) -> Option<String> {
        let names: Vec<_> = all.iter().map(|variable| variable.name.clone()).collect();
        (!names.is_empty()).then(|| format!("withheld: {}; {}", some_of(&names), Self::REMEDY))
    }
}
