//! A set of `seq` numbers. They come in long stretches, so each takes about one bit.

use std::collections::BTreeMap;

/// By `seq / 64`, a bit for each `seq`.
#[derive(Default)]
pub struct Seqs(BTreeMap<u64, u64>);

fn bit(seq: u64) -> u64 {
    1 << (seq % 64)
}

impl Seqs {
    pub fn contains(&self, seq: u64) -> bool {
        self.0
            .get(&(seq / 64))
            .is_some_and(|bits| bits & bit(seq) != 0)
    }

    pub fn insert_all(&mut self, seqs: &[u64]) {
        for seq in seqs {
            *self.0.entry(seq / 64).or_default() |= bit(*seq);
        }
    }

    pub fn remove_all(&mut self, seqs: &[u64]) {
        for seq in seqs {
            if let Some(bits) = self.0.get_mut(&(seq / 64)) {
                *bits &= !bit(*seq);
            }
        }
    }
}
