//! Draws a hunk: line numbers, syntax colour and word emphasis, in one column or in two.

use std::ops::Range;

use ratatui::style::Style;
use ratatui::text::{Line, Span};
use similar::{Algorithm, DiffTag};
use unicode_width::UnicodeWidthChar;

use super::draw::Lines;
use super::syntax::Language;
use super::theme::{Role, Theme};
use crate::changes::diff::has_only_crlf;
use crate::event::text::{is_hidden, visible};

/// Longer lines get no word emphasis.
const MAX_COMPARED_BYTES: usize = 500;

#[derive(Clone, Copy)]
pub struct DiffOptions<'a> {
    pub theme: &'a Theme,
    pub width: u16,
    pub is_split: bool,
    pub language: Option<Language>,
    /// A line that takes more rows is cut.
    pub max_rows: usize,
}

struct DiffLine<'a> {
    sign: char,
    text: &'a str,
    /// In the old file and in the new.
    numbers: [usize; 2],
    syntax: Vec<(Range<usize>, Role)>,
    emphasis: Vec<Range<usize>>,
}

/// The line of a file that a row shows.
#[derive(Clone)]
pub struct SourceLine {
    /// In the old file and in the new. A removed line has there the number of the line after it.
    pub numbers: [usize; 2],
    pub is_changed: bool,
    pub is_removed: bool,
    pub text: String,
}

/// Rows, each with the line that it shows.
pub type Rows = Vec<(Line<'static>, Option<SourceLine>)>;

/// Each starts with its `@@` line.
pub fn split(hunks: &str) -> impl Iterator<Item = &str> {
    let mut rest = hunks;
    std::iter::from_fn(move || {
        let hunk;
        (hunk, rest) = rest.split_at(rest.find("\n@@").map_or(rest.len(), |end| end + 1));
        Some(hunk).filter(|hunk| !hunk.is_empty())
    })
}

pub fn draw(hunk: &str, options: DiffOptions) -> Rows {
    let (head, body) = hunk
        .split_once('\n')
        .filter(|_| hunk.starts_with("@@"))
        .unwrap_or(("", hunk));
    let (mut texts, next) = parse(head, body, options.language);
    // A patch that does not fit its file is shown with no numbers.
    let digits = if head.starts_with("@@ -") {
        next[0].max(next[1]).max(100).to_string().len()
    } else {
        0
    };
    let mut lines = Rows::new();
    if !head.is_empty() {
        lines.push((
            Line::styled(visible(head).into_owned(), options.theme.style(Role::Hunk)),
            None,
        ));
    }
    for block in texts.chunk_by_mut(|a, b| a.sign != ' ' && b.sign != ' ') {
        let (old, new) = block.split_at_mut(
            block
                .iter()
                .position(|text| text.sign == '+')
                .unwrap_or(block.len()),
        );
        for (old, new) in old
            .iter_mut()
            .filter(|text| text.sign == '-')
            .zip(new.iter_mut())
        {
            emphasize(old, new);
        }
        if !options.is_split {
            for text in block {
                let rows = text.rows(
                    usize::from(text.sign != '-'),
                    digits,
                    options.width,
                    options,
                );
                lines.extend(rows.into_iter().map(|row| (row, text.source())));
            }
            continue;
        }

        let new = if old.first().is_some_and(|text| text.sign == ' ') {
            &*old
        } else {
            &*new
        };
        lines.extend(side_by_side(old, new, digits, options));
    }
    lines
}

/// The lines of a hunk, and the numbers that the line after it has in the old file and in the new.
fn parse<'a>(
    head: &str,
    body: &'a str,
    language: Option<Language>,
) -> (Vec<DiffLine<'a>>, [usize; 2]) {
    let start = |sign| {
        head.split(' ')
            .find_map(|range| range.strip_prefix(sign)?.split(',').next()?.parse().ok())
    };
    let mut next = ['-', '+'].map(|sign| start(sign).unwrap_or(1_usize));
    let mut painters = [(); 2].map(|()| language.map(Language::painter));
    let mut texts = Vec::new();
    let hides_cr = has_only_crlf(&format!("@@\n{body}"));
    for line in body.split_terminator('\n') {
        let line = line.strip_suffix('\r').filter(|_| hides_cr).unwrap_or(line);
        let mut chars = line.chars();
        let sign = chars.next().unwrap_or(' ');
        let text = chars.as_str();
        let numbers = next;
        let mut syntax = Vec::new();
        for side in (0..2).filter(|side| sign == ' ' || sign == ['-', '+'][*side]) {
            next[side] = next[side].saturating_add(1);
            syntax = painters[side]
                .as_mut()
                .map(|paint| paint(text))
                .unwrap_or_default();
        }
        texts.push(DiffLine {
            sign,
            text,
            numbers,
            syntax,
            emphasis: Vec::new(),
        });
    }
    (texts, next)
}

fn side_by_side(old: &[DiffLine], new: &[DiffLine], digits: usize, options: DiffOptions) -> Rows {
    let half = options.width.saturating_sub(1) / 2;
    let mut lines = Rows::new();
    for index in 0..old.len().max(new.len()) {
        let [left, right] = [(0, old), (1, new)].map(|(side, texts)| {
            texts
                .get(index)
                .map(|text| text.rows(side, digits, half, options))
                .unwrap_or_default()
        });
        for row in 0..left.len().max(right.len()) {
            let mut line = left
                .get(row)
                .cloned()
                .unwrap_or(Line::from(" ".repeat(half.into())));
            line.push_span(Span::styled("│", options.theme.style(Role::Border)));
            line.extend(right.get(row).cloned().unwrap_or_default());
            lines.push((
                line,
                new.get(index).or(old.get(index)).and_then(DiffLine::source),
            ));
        }
    }
    lines
}

/// Marks the words by which two lines differ, if they have enough in common for that to help.
fn emphasize<'a>(old: &mut DiffLine<'a>, new: &mut DiffLine<'a>) {
    if old.text.len().max(new.text.len()) > MAX_COMPARED_BYTES {
        return;
    }
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii();
    let words = [old.text, new.text].map(|text| {
        text.as_bytes()
            .chunk_by(|a, b| is_word(a) && is_word(b))
            .collect::<Vec<_>>()
    });
    let bytes = |side: usize, range: Range<usize>| {
        let length = |end: usize| {
            words[side][..end]
                .iter()
                .map(|word| word.len())
                .sum::<usize>()
        };
        length(range.start)..length(range.end)
    };
    let steps = similar::capture_diff_slices(Algorithm::Myers, &words[0], &words[1]);
    let (same, changed): (Vec<_>, Vec<_>) = steps
        .into_iter()
        .partition(|step| step.tag() == DiffTag::Equal);
    let shared = same
        .iter()
        .flat_map(|step| words[0][step.old_range()].concat())
        .filter(|byte| !byte.is_ascii_whitespace());
    if shared.count() * 3 >= old.text.trim().len().min(new.text.trim().len()) {
        old.emphasis = changed
            .iter()
            .map(|step| bytes(0, step.old_range()))
            .collect();
        new.emphasis = changed
            .iter()
            .map(|step| bytes(1, step.new_range()))
            .collect();
    }
}

impl DiffLine<'_> {
    fn source(&self) -> Option<SourceLine> {
        (self.sign != '\\').then(|| SourceLine {
            numbers: self.numbers,
            is_changed: self.sign != ' ',
            is_removed: self.sign == '-',
            text: self.text.trim_end_matches('\r').into(),
        })
    }

    /// Each is `width` wide.
    fn rows(
        &self,
        side: usize,
        digits: usize,
        width: u16,
        DiffOptions {
            theme, max_rows, ..
        }: DiffOptions,
    ) -> Lines {
        let [mark, base, word] = match self.sign {
            '+' => [Role::Added, Role::AddedLine, Role::AddedWord].map(|role| theme.style(role)),
            '-' => {
                [Role::Removed, Role::RemovedLine, Role::RemovedWord].map(|role| theme.style(role))
            }
            '\\' => [theme.style(Role::Quiet); 3],
            _ => [theme.style(Role::Quiet), Style::new(), Style::new()],
        };
        // Without a background, only its colour sets a removed line apart.
        let syntax = if self.sign == '-' && base.bg.is_none() {
            &[][..]
        } else {
            &self.syntax
        };
        let style_at = |at: usize| {
            let role = syntax
                .iter()
                .find(|(range, _)| range.contains(&at))
                .map(|(_, role)| theme.style(*role));
            let style = base.patch(role.unwrap_or_default());
            if self.emphasis.iter().any(|range| range.contains(&at)) {
                style.patch(word)
            } else {
                style
            }
        };
        let number = if self.sign == '\\' || digits == 0 {
            String::new()
        } else {
            self.numbers[side].to_string()
        };
        let gutter = |text: &str, sign: char| {
            Line::from(Span::styled(
                format!("{text:>digits$} {sign}"),
                base.patch(mark),
            ))
        };
        let room = usize::from(width).saturating_sub(digits + 2).max(2);
        let mut rows = Lines::new();
        let mut row = gutter(&number, if is_hidden(self.sign) { '?' } else { self.sign });
        let mut used = 0;
        let pad = |mut row: Line<'static>, used: usize| {
            row.push_span(Span::styled(" ".repeat(room.saturating_sub(used)), base));
            row
        };
        for (at, c) in self.text.char_indices() {
            let style = style_at(at);
            for c in if c == '\t' {
                "    ".into()
            } else {
                visible(&self.text[at..at + c.len_utf8()])
            }
            .chars()
            {
                if used + c.width().unwrap_or(0) > room {
                    rows.push(pad(
                        std::mem::replace(&mut row, gutter("", '↪')),
                        std::mem::take(&mut used),
                    ));
                }
                used += c.width().unwrap_or(0);
                match row.spans.last_mut().filter(|span| span.style == style) {
                    Some(span) => span.content.to_mut().push(c),
                    None => row.push_span(Span::styled(c.to_string(), style)),
                }
            }
            if rows.len() >= max_rows {
                row = gutter("", '…');
                used = 0;
                break;
            }
        }
        rows.push(pad(row, used));
        rows
    }
}
