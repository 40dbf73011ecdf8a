//! Counts the session's processes, but only when the machine's tasks say that they could be too many.

use std::time::{Duration, Instant};

use crate::process::{FrozenBy, ProcessTree, TaskCounter};

const RECOUNT_EVERY: Duration = Duration::from_secs(2);
/// How long the number of the machine's tasks counts as rising.
const RISING_FOR: Duration = Duration::from_millis(200);
/// With this many new tasks, counting could lose the race, so the tree is frozen first.
const BURST: u64 = 32;

pub struct Census {
    tasks: TaskCounter,
    /// The processes at the last count, and every task that the machine has gained since.
    at_most: u64,
    counted: Instant,
    rose: Instant,
}

impl Census {
    pub fn new() -> Self {
        Self {
            tasks: TaskCounter::new(),
            at_most: 0,
            counted: Instant::now(),
            rose: Instant::now(),
        }
    }

    pub fn is_rising(&self) -> bool {
        self.rose.elapsed() < RISING_FOR
    }

    /// An upper bound, which is exact if it is over `limit`.
    pub fn count(&mut self, tree: &ProcessTree, limit: u64) -> u64 {
        let gained = self.tasks.gained();
        self.at_most += gained;
        if gained > 0 {
            self.rose = Instant::now();
        }
        if self.at_most > limit || self.counted.elapsed() > RECOUNT_EVERY {
            if self.at_most > limit && gained >= BURST {
                tree.freeze(FrozenBy::Budget);
            }
            self.at_most = tree.pids().len() as u64;
            self.counted = Instant::now();
            if self.at_most <= limit {
                tree.thaw(FrozenBy::Budget);
            }
            tree.keep_frozen();
        }
        self.at_most
    }
}
