//! Takes heredocs out of a script before it is parsed, because the grammar misreads many valid ones.

/// Each heredoc becomes a redirect from this, followed by its number.
pub const STAND_IN: &str = "/dev/fd/heredoc-";

pub struct Heredoc {
    pub body: String,
    /// False if its marker was quoted, which makes the body data.
    pub expands: bool,
}

/// What a closing character returns to.
#[derive(PartialEq)]
enum Inside {
    DoubleQuotes,
    Brackets,
    Arithmetic,
}

/// None if a quote is not closed.
pub fn take_out(source: &str) -> Option<(String, Vec<Heredoc>)> {
    let mut out = String::new();
    let mut rest = source;
    let mut stack = Vec::new();
    let mut heredocs = Vec::new();
    let mut waiting = Vec::new();
    while let Some(c) = rest.chars().next() {
        let is_code = stack.last() != Some(&Inside::DoubleQuotes);
        let mut length = c.len_utf8();
        match c {
            '\\' => length += rest[1..].chars().next().map_or(0, char::len_utf8),
            '\'' if is_code => length = quoted_length(rest, out.ends_with('$'))?,
            '"' if is_code => stack.push(Inside::DoubleQuotes),
            '"' => drop(stack.pop()),
            '(' if is_code || out.ends_with('$') => {
                let is_arithmetic =
                    rest.starts_with("((") || stack.last() == Some(&Inside::Arithmetic);
                stack.push(if is_arithmetic {
                    Inside::Arithmetic
                } else {
                    Inside::Brackets
                });
            }
            ')' if is_code => drop(stack.pop()),
            '#' if is_code
                && out
                    .chars()
                    .next_back()
                    .is_none_or(|before| " \t\n;&|(".contains(before)) =>
            {
                length = rest.find('\n').unwrap_or(rest.len());
            }
            '<' if rest.starts_with("<<<") => length = 3,
            '<' if is_code
                && rest.starts_with("<<")
                && stack.last() != Some(&Inside::Arithmetic) =>
            {
                let strips_tabs = rest.starts_with("<<-");
                let (written, after) = split_word(
                    rest[2 + usize::from(strips_tabs)..].trim_start_matches([' ', '\t']),
                )?;
                out += &format!("<{STAND_IN}{}", heredocs.len() + waiting.len());
                waiting.push((written, strips_tabs));
                rest = after;
                continue;
            }
            _ => {}
        }
        out += &rest[..length];
        rest = &rest[length..];
        for (written, strips_tabs) in waiting.extract_if(.., |_| c == '\n' && is_code) {
            let marker = written.replace(['\'', '"', '\\'], "");
            let mut body = String::new();
            while !rest.is_empty() {
                let (line, after) = rest.split_once('\n').unwrap_or((rest, ""));
                rest = after;
                if marker
                    == if strips_tabs {
                        line.trim_start_matches('\t')
                    } else {
                        line
                    }
                {
                    break;
                }
                body.extend([line, "\n"]);
            }
            heredocs.push(Heredoc {
                body,
                expands: marker == written,
            });
        }
    }
    Some((out, heredocs))
}

/// Of the quoted text at the start, with its quotes.
fn quoted_length(text: &str, has_escapes: bool) -> Option<usize> {
    let quote = text.chars().next()?;
    let mut is_escaped = false;
    let closes = |c: char| {
        !std::mem::replace(&mut is_escaped, false) && {
            is_escaped = has_escapes && c == '\\';
            c == quote
        }
    };
    Some(text[1..].find(closes)? + 2)
}

fn split_word(text: &str) -> Option<(&str, &str)> {
    let mut end = 0;
    while let Some(c) = text[end..]
        .chars()
        .next()
        .filter(|c| !" \t\n;&|<>()".contains(*c))
    {
        end += if "'\"".contains(c) {
            quoted_length(&text[end..], false)?
        } else {
            c.len_utf8()
        };
    }
    (end > 0).then(|| text.split_at(end))
}
