//! Tells whether something has come before, in little memory.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash};

/// Beyond this many, all are forgotten, and the same thing may count as new twice.
const MAX_REMEMBERED: usize = 200_000;

/// It keeps hashes under a random key, so nothing can be made to pass for another.
#[derive(Default)]
pub struct Seen(HashSet<u64>);

impl Seen {
    pub fn contains(&self, thing: impl Hash) -> bool {
        self.0.contains(&self.0.hasher().hash_one(thing))
    }

    pub fn is_new(&mut self, thing: impl Hash) -> bool {
        if self.0.len() == MAX_REMEMBERED {
            self.0.clear();
        }
        self.0.insert(self.0.hasher().hash_one(thing))
    }
}
