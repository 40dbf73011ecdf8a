//! Evidence that somebody besides the agent has written an open file.
//!
//! inotify names no process. But chiton makes every writable descriptor that the agent has, so any further
//! one is somebody else's. The tally never says that the writing is over: only the kernel does.
//!
//! A *stranger* is an open that chiton did not make. It may be a reader's or a writer's, until its close shows which.

use serde::{Deserialize, Serialize};

use crate::os::FileEvent;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    /// Writable descriptors that chiton handed out. None for a file that was open already when it arrived.
    handed: Option<u32>,
    /// Closes of writable descriptors, whoever had them.
    closed: u32,
    /// Opens that chiton did not make, and that no reader's close has explained yet.
    strangers: u32,
    /// Whether a writer closed while there was such an open.
    is_suspect: bool,
    may_lack_closes: bool,
    own_open_is_due: bool,
}

impl Tally {
    pub fn starting_at(handed: u32) -> Self {
        Self {
            handed: Some(handed),
            ..Self::default()
        }
    }

    /// chiton is about to open the file for the agent.
    pub fn hand_out(&mut self) {
        self.handed = self.handed.map(|handed| handed.saturating_add(1));
        self.own_open_is_due = true;
    }

    /// That open failed.
    pub fn take_back(&mut self) {
        self.handed = self.handed.map(|handed| handed.saturating_sub(1));
        self.own_open_is_due = false;
    }

    pub fn add_event(&mut self, event: FileEvent) {
        match event {
            FileEvent::Open if self.own_open_is_due => self.own_open_is_due = false,
            FileEvent::Open => self.strangers = self.strangers.saturating_add(1),
            FileEvent::CloseAfterReading => {
                self.strangers = self.strangers.saturating_sub(1);
                self.is_suspect &= self.strangers > 0;
            }
            FileEvent::CloseAfterWriting => {
                self.closed = self.closed.saturating_add(1);
                self.is_suspect = self.strangers > 0;
            }
            FileEvent::Overflow => {
                self.own_open_is_due = false;
                self.may_lack_closes = true;
                self.is_suspect = self.strangers > 0;
            }
            FileEvent::Renamed | FileEvent::WatchEnded => {}
        }
    }

    /// Two closes in a row may have been reported as one.
    pub fn note_that_closes_merge(&mut self) {
        self.may_lack_closes = true;
    }

    /// Forgets the close of a stranger who turned out to have changed nothing.
    pub fn excuse_one(&mut self) {
        self.closed = self.closed.saturating_sub(1);
        self.add_event(FileEvent::CloseAfterReading);
    }

    pub fn is_unused(&self) -> bool {
        self.handed == Some(0)
    }

    pub fn strangers(&self) -> u32 {
        self.strangers
    }

    pub fn has_strangers(&self) -> bool {
        self.strangers > 0
    }

    /// The best guess while the agent still has the file open.
    pub fn is_suspect(&self) -> bool {
        self.is_suspect || self.has_extra_close(false)
    }

    /// Whether the agent's last descriptor may have been closed.
    pub fn may_be_done(&self) -> bool {
        self.may_lack_closes || self.handed.is_none_or(|handed| self.closed >= handed)
    }

    /// Whether there were more closes than the agent's descriptors account for.
    pub fn has_extra_close(&self, agent_holds_it: bool) -> bool {
        self.handed
            .is_some_and(|handed| self.closed.saturating_add(agent_holds_it.into()) > handed)
    }

    /// Whether the verdict depends on whether any reader is left.
    pub fn hinges_on_readers(&self) -> bool {
        self.had_second_writer(false) != self.had_second_writer(true)
    }

    /// The verdict, once the kernel has said that no writer is left.
    pub fn had_second_writer(&self, may_have_readers: bool) -> bool {
        let is_accounted_for = match self.handed {
            Some(handed) => self.closed == handed,
            // The one close is that of the descriptor which it arrived with, and a reader explains the open.
            None => self.closed == 1 && may_have_readers,
        };
        let adds_up = !self.may_lack_closes && is_accounted_for;
        // Two of the agent's closes on two processors can still merge, and leave room for a stranger's.
        let may_hide_one = self.closed > 1 && !may_have_readers;
        self.has_extra_close(false) || self.is_suspect && (!adds_up || may_hide_one)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `h` is a hand-out, `o` an open, `r` and `w` closes after reading and writing, and `!` an overflow.
    fn tally(start: Tally, steps: &str) -> Tally {
        let mut tally = start;
        for step in steps.chars().filter(|step| *step != ' ') {
            match step {
                'h' => tally.hand_out(),
                'o' => tally.add_event(FileEvent::Open),
                'r' => tally.add_event(FileEvent::CloseAfterReading),
                'w' => tally.add_event(FileEvent::CloseAfterWriting),
                _ => tally.add_event(FileEvent::Overflow),
            }
        }
        tally
    }

    #[test]
    fn a_second_writer_is_told_from_readers_and_from_the_agents_own_descriptors() {
        for (steps, is_shared) in [
            ("ho w", false),
            ("ho ho w w", false),
            ("ho or o w", false),
            ("ho ho w", false),
            ("ho ! or", false),
            ("ho ow w", true),
            ("ho w ow", true),
            ("ho ho ow w w", true),
            ("ho ho ho ow w", true),
            ("ho o !", true),
        ] {
            assert_eq!(
                tally(Tally::starting_at(0), steps).had_second_writer(true),
                is_shared,
                "{steps}"
            );
        }
    }

    #[test]
    fn an_open_that_no_reader_explains_was_a_writers() {
        let merged = tally(Tally::starting_at(0), "ho ho ow w");
        assert_eq!(
            [true, false].map(|readers| merged.had_second_writer(readers)),
            [false, true]
        );
    }

    #[test]
    fn a_file_that_arrived_open_goes_by_its_opens() {
        assert!(!tally(Tally::default(), "w or w").had_second_writer(false));
        assert!(tally(Tally::default(), "ow w").had_second_writer(true));
        let beside_an_open = tally(Tally::default(), "o w");
        assert_eq!(
            [true, false].map(|readers| beside_an_open.had_second_writer(readers)),
            [false, true]
        );
    }
}
