//! Masks the secrets in what is recorded of the screen.
//!
//! A secret arrives in several reads, wraps, and scrolls half out of sight. So any piece of one that is
//! long enough is masked, and a token that was seen once is known from then on.

use std::collections::HashSet;
use std::sync::Arc;

use super::picture::Row;
use crate::event::redact;
use crate::event::secrets::{self, MIN_SECRET};

const MAX_PIECES: usize = 1 << 18;

#[derive(Default)]
pub struct Masker {
    known: Arc<[String]>,
    pieces: HashSet<[u8; MIN_SECRET]>,
}

fn pieces(secret: &[u8]) -> impl Iterator<Item = [u8; MIN_SECRET]> {
    secret
        .windows(MIN_SECRET)
        .filter_map(|piece| piece.try_into().ok())
}

impl Masker {
    /// `rows` follow each other on a screen of this width.
    pub fn mask(&mut self, mut rows: Vec<&mut Row>, columns: u16) {
        let known = secrets::known();
        let is_full = self.pieces.len() > MAX_PIECES;
        if is_full || !Arc::ptr_eq(&known, &self.known) {
            self.pieces.retain(|_| !is_full);
            self.pieces
                .extend(known.iter().flat_map(|value| pieces(value.as_bytes())));
            self.known = known;
        }
        let mut text = String::new();
        let mut starts = Vec::new();
        for row in &rows {
            starts.push(text.len());
            text.extend(row.0.iter().map(|(run, _)| run.as_str()));
            let may_wrap = row.cells().map(|(_, width, _)| width).sum::<u16>() >= columns;
            text.extend((!may_wrap).then_some('\n'));
        }
        let bytes = text.as_bytes();
        let mut is_secret = vec![false; text.len()];
        for token in secrets::shapes(&text, true) {
            self.pieces.extend(pieces(&bytes[token.clone()]));
            is_secret[token].fill(true);
        }
        if !self.pieces.is_empty() {
            let found = pieces(bytes)
                .enumerate()
                .filter(|(_, piece)| self.pieces.contains(piece));
            for (at, _) in found {
                is_secret[at..at + MIN_SECRET].fill(true);
            }
        }
        for (row, mut at) in rows.iter_mut().zip(starts) {
            for (run, look) in &mut row.0 {
                let marks = &is_secret[at..at + run.len()];
                at += run.len();
                if marks.contains(&true) {
                    *run = run
                        .char_indices()
                        .map(|(at, c)| if marks[at] && c.is_ascii() { '*' } else { c })
                        .collect();
                }
                look.link = look.link.as_deref().map(redact);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::terminal::emulator::tests::emulator;

    #[test]
    fn no_frame_holds_a_long_piece_of_a_secret() {
        let value = "q8Zr2Lw9Xn4Tb7Vc1Mk5";
        let token = "ghp_Jd3Hs6Fy0Pg8Ua2Ne5Ri7Co1Wt4Bz9Qx";
        secrets::learn(value);
        let mut emulator = emulator(20, 3);
        let mut masker = Masker::default();
        let mut last = String::new();
        for byte in format!("the value is {value}, the token \x1b[1m{token}\r\n\r\nend").bytes() {
            emulator.feed(&[byte]);
            let mut rows = [emulator.take_scrolled(), emulator.picture().rows].concat();
            masker.mask(rows.iter_mut().collect(), 20);
            last = rows.iter().map(Row::text).collect();
            let mut secrets = pieces(value.as_bytes()).chain(pieces(&token.as_bytes()[4..]));
            assert!(
                secrets.all(|piece| !last.contains(std::str::from_utf8(&piece).unwrap())),
                "{last}"
            );
        }
        assert!(last.ends_with("end"), "{last}");
    }
}
