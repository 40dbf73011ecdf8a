//! Pieces that every screen is drawn with.

use ratatui::layout::Rect;
use ratatui::style::Style;
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Padding, Paragraph};
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::canvas::Canvas;
use super::theme::{Role, Theme};
use crate::event::text::visible;

pub type Lines = Vec<Line<'static>>;

/// The only way by which text from the agent gets onto a line.
pub fn span(text: &str, style: Style) -> Span<'static> {
    Span::styled(visible(text).into_owned(), style)
}

/// Breaks one line of text into rows of at most `width`, at a space where there is one. No character is dropped.
pub fn wrap(text: &str, width: u16, style: Style) -> Lines {
    wrap_behind(("", ""), text, width, style)
}

/// The same, with one margin before the first row and another before the rest, so that no row can pass for a
/// line of its own.
pub fn wrap_behind((first, others): (&str, &str), text: &str, width: u16, style: Style) -> Lines {
    let line = visible(&text.replace('\t', "    ")).into_owned();
    let mut rows = Vec::new();
    let mut rest = line.as_str();
    let mut margin = first;
    loop {
        let room = usize::from(width).saturating_sub(margin.width()).max(2);
        let mut used = 0;
        let overflow = rest.char_indices().find(|(_, c)| {
            used += c.width().unwrap_or(0);
            used > room
        });
        let Some((end, _)) = overflow else { break };
        let end = rest[..end]
            .rfind(' ')
            .filter(|space| *space > end / 2)
            .map_or(end, |space| space + 1);
        rows.push(Line::styled(format!("{margin}{}", &rest[..end]), style));
        rest = &rest[end..];
        margin = others;
    }
    rows.push(Line::styled(format!("{margin}{rest}"), style));
    rows
}

/// Cuts text to `width`, and shows that it did.
pub fn fit(text: &str, width: usize) -> String {
    let text = visible(&text.chars().take(4 * width + 1).collect::<String>()).into_owned();
    if text.width() <= width {
        return text;
    }
    let mut used = 1;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= width
    };
    text.chars()
        .take_while(fits)
        .chain((width > 0).then_some('…'))
        .collect()
}

/// The same for a path or a host, which says most at its end.
pub fn fit_end(text: &str, width: usize) -> String {
    let text = visible(text);
    if text.width() <= width {
        return text.into();
    }
    let mut used = 1;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used <= width
    };
    let end: Vec<char> = text.chars().rev().take_while(fits).collect();
    (width > 0)
        .then_some('…')
        .into_iter()
        .chain(end.into_iter().rev())
        .collect()
}

/// `head`, as much of `text` as there is room for, a gap, and `tail` at the right edge.
pub fn justified(
    head: Span<'static>,
    text: (&str, Style),
    tail: Span<'static>,
    width: u16,
) -> Line<'static> {
    justified_by(fit, head, text, tail, width)
}

/// The same for a path or a host.
pub fn justified_name(
    head: Span<'static>,
    name: (&str, Style),
    tail: Span<'static>,
    width: u16,
) -> Line<'static> {
    justified_by(fit_end, head, name, tail, width)
}

fn justified_by(
    cut: fn(&str, usize) -> String,
    head: Span<'static>,
    (text, style): (&str, Style),
    mut tail: Span<'static>,
    width: u16,
) -> Line<'static> {
    let shared = usize::from(width).saturating_sub(head.width());
    // The tail gives way before the text has less than this.
    let least = cut(text, shared * 3 / 5).width() + 1;
    tail.content = fit(&tail.content, shared.saturating_sub(least)).into();
    let room = shared - tail.width();
    let text = Span::styled(
        cut(text, room.saturating_sub(usize::from(tail.width() > 0))),
        style,
    );
    let gap = Span::raw(" ".repeat(room.saturating_sub(text.width())));
    Line::from(vec![head, text, gap, tail])
}

/// Pairs of key and meaning, as many as fit.
pub fn hints(pairs: &[(impl AsRef<str>, &str)], width: u16, theme: &Theme) -> Line<'static> {
    let mut line = Line::default();
    for (key, meaning) in pairs {
        let pair = [
            Span::styled(format!(" {}", key.as_ref()), theme.style(Role::Key)),
            Span::raw(format!(" {meaning} ")),
        ];
        if line.width() + pair.iter().map(Span::width).sum::<usize>() <= usize::from(width) {
            line.extend(pair);
        }
    }
    line
}

/// The columns and rows that a box's frame takes up.
pub const FRAME: (u16, u16) = (4, 2);

pub fn frame_box(title: &str, style: Style) -> Block<'static> {
    let title = Line::from(span(&format!(" {title} "), style.not_dim().bold()));
    Block::bordered()
        .border_type(BorderType::Rounded)
        .border_style(style)
        .padding(Padding::horizontal(1))
        .title(title)
}

/// Draws `lines` from row `scroll` on, over whatever was there. Returns the scroll that it used.
pub fn boxed(
    canvas: &mut Canvas,
    area: Rect,
    block: Block<'static>,
    lines: &[Line<'static>],
    scroll: usize,
) -> usize {
    let height = usize::from(block.inner(area).height);
    let scroll = scroll.min(lines.len().saturating_sub(height));
    let shown: Lines = lines.iter().skip(scroll).take(height).cloned().collect();
    canvas.put(Paragraph::new(shown).block(block), area);
    scroll
}

/// A box in the middle of `within`, as tall as its lines need.
pub fn centered(within: Rect, width: u16, lines: usize) -> Rect {
    let height = u16::try_from(lines)
        .unwrap_or(u16::MAX)
        .saturating_add(FRAME.1)
        .min(within.height);
    let width = width.min(within.width);
    Rect::new(
        within.x + (within.width - width) / 2,
        within.y + (within.height - height) / 2,
        width,
        height,
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrapping_keeps_every_character_within_the_width() {
        let text = "echo 日本語 \x1b[2J and-a-word-that-is-longer-than-any-row ".repeat(5);
        for width in 2..30 {
            let rows = wrap(&text, width, Style::new());
            assert!(rows.iter().all(|row| row.width() <= usize::from(width)));
            assert_eq!(
                rows.iter().map(ToString::to_string).collect::<String>(),
                visible(&text)
            );
        }
    }
}
