//! Masks the secrets in what is recorded of the screen.
//!
//! A secret may arrive in several reads, wrap, or scroll half out of sight. So any piece of one
//! that is long enough is masked, and a token that was seen once is known from then on.

use std::collections::HashSet;
use std::sync::Arc;

use super::picture::Row;
use crate::event::redact;
use crate::event::secrets::{self, MIN_SECRET};

const MAX_PIECES: usize = 1 << 18;

#[derive(Default)]
pub struct Masker {
    /// The session's secrets when `pieces` was last brought up to date.
    known: Arc<[String]>,
    /// Every run of `MIN_SECRET` bytes in a known secret, or in a token that was seen on the
    /// screen.
    pieces: HashSet<[u8; MIN_SECRET]>,
}

fn pieces(secret: &[u8]) -> impl Iterator<Item = [u8; MIN_SECRET]> {
    secret
        .windows(MIN_SECRET)
        .filter_map(|piece| piece.try_into().ok())
}

impl Masker {
    /// `rows` follow each other on a screen of this width.
    pub fn mask(&mut self, rows: Vec<&mut Row>, columns: u16) {
        self.learn_known_secrets();
        let (text, starts) = join(&rows, columns);
        let is_secret = self.find_secrets(&text);
        for (row, start) in rows.into_iter().zip(starts) {
            mask_row(row, &is_secret[start..]);
        }
    }

    fn learn_known_secrets(&mut self) {
        let known = secrets::known();
        if self.pieces.len() > MAX_PIECES {
            self.pieces.clear();
        } else if Arc::ptr_eq(&known, &self.known) {
            return;
        }
        for value in known.iter() {
            self.pieces.extend(pieces(value.as_bytes()));
        }
        self.known = known;
    }

    /// For each byte of `text`, whether it belongs to a secret.
    fn find_secrets(&mut self, text: &str) -> Vec<bool> {
        let bytes = text.as_bytes();
        let mut is_secret = vec![false; text.len()];
        for token in secrets::shapes(text, true) {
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
        is_secret
    }
}

/// The rows as one text, and where each starts in it. A full row may have wrapped, so no line break
/// follows it.
fn join(rows: &[&mut Row], columns: u16) -> (String, Vec<usize>) {
    let mut text = String::new();
    let mut starts = Vec::new();
    for row in rows {
        starts.push(text.len());
        text.extend(row.0.iter().map(|(run, _)| run.as_str()));
        let width: u16 = row.cells().map(|(_, width, _)| width).sum();
        if width < columns {
            text.push('\n');
        }
    }
    (text, starts)
}

/// `is_secret` starts at the row's first byte.
fn mask_row(row: &mut Row, mut is_secret: &[bool]) {
    for (run, look) in &mut row.0 {
        let (marks, rest) = is_secret.split_at(run.len());
        is_secret = rest;
        if marks.contains(&true) {
            *run = run
                .char_indices()
                .map(|(at, c)| if marks[at] && c.is_ascii() { '*' } else { c })
                .collect();
        }
        look.link = look.link.as_deref().map(redact);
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
