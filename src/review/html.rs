//! A session as one web page. It has no script and loads nothing, and all that the agent wrote is text in it.

use jiff::Timestamp;

use super::{Call, Review, Status, StoredReview};
use crate::changes::file_diff::{Diffs, FileDiff, shared_note};
use crate::changes::{ByPath, FileCounts, Folded};
use crate::error::Result;
use crate::event::Change;
use crate::event::text::{clock, duration, local_time, short_path, visible};
use crate::terminal::picture::{Colour, Look, Row};
use crate::terminal::recording::Recording;
use crate::terminal::standard_colour;
use crate::timeline::SessionInfo;

const STYLE: &str = include_str!("report.css");
const MAX_FILES: usize = 100;
const MAX_DIFF_LINES: usize = 2000;
/// Later calls are listed without their diffs and screens.
const MAX_BYTES: usize = 30 << 20;
const MAX_OUTPUT_LINES: usize = 10_000;

/// The only way by which text gets onto the page. It is never put in an attribute.
fn text(text: &str) -> String {
    visible(&text.replace('\t', "    "))
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

pub fn page(
    info: &SessionInfo,
    mut stored: StoredReview,
    mut recording: Option<Recording>,
) -> Result<String> {
    stored.sum_up_calls()?;
    let review = &stored.review;
    let id = text(&info.id.0);
    let command = text(&info.command);
    let facts: String = facts(info, review, stored.changed_files()?)
        .iter()
        .map(|fact| format!("<li>{}</li>", text(fact)))
        .collect();
    let mut page = format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8>\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=viewport content=\"width=device-width\"><title>chiton session {id}</title>\n<style>{STYLE}</style>\n\
         <h1>Session {id}</h1><p><code>{command}</code></p><ul>{facts}</ul>\n<h2>Calls</h2>\n"
    );
    let mut turn = 0;
    for call in review.calls.values() {
        if call.turn != turn {
            turn = call.turn;
            page += &format!("<h3>{}</h3>\n", text(&review.turns[turn - 1]));
        }
        let details = if page.len() < MAX_BYTES {
            call_details(call, &stored, recording.as_mut())?
        } else {
            "<p>The report is too long for more: see <code>chiton replay</code>.".into()
        };
        page += &call_section(call, review, &details);
    }
    page += &format!(
        "<h2>All changes</h2>\n{}",
        diffs(stored.standing_writes()?, &stored)?
    );
    page += &network(review);
    if let Some(recording) = &mut recording {
        page += &format!("<h2>The agent's output</h2>\n{}", output(recording));
    }
    Ok(page)
}

/// The list at the top of the page.
fn facts(info: &SessionInfo, review: &Review, changed_files: FileCounts) -> Vec<String> {
    let started = local_time(info.started, "%Y-%m-%d %H:%M");
    let place = short_path(&info.workspace, "no workspace".as_ref());
    let ending = info
        .status
        .map_or("not ended".into(), |status| format!("exit status {status}"));
    let mut facts = vec![
        format!("{started} in {place}, {ending}"),
        review.totals(changed_files),
    ];
    if let Some(start) = &review.start {
        facts.push(format!(
            "profile {}, {} mode, {}",
            start.profile, start.mode, start.protection
        ));
    }
    for (grant, _) in &review.grants {
        facts.push(format!("granted {}", grant.describe()));
    }
    for finding in &review.findings {
        facts.push(format!("warning: {finding}"));
    }
    facts
}

/// A call's diffs, and the screen at its end.
fn call_details(
    call: &Call,
    stored: &StoredReview,
    recording: Option<&mut Recording>,
) -> Result<String> {
    let mut details = diffs(stored.writes_of(&[call.id], |_| {})?, stored)?;
    if let (Some(recording), Some(end)) = (recording, call.ended()) {
        // The agent shows a call's result just after it.
        let shown = recording.next_change(end).unwrap_or(end);
        details += &screen(&recording.picture_at(shown).rows);
    }
    Ok(details)
}

/// The last lines of the scrollback, and the final screen.
fn output(recording: &mut Recording) -> String {
    let mut lines = std::collections::VecDeque::new();
    let last = recording.picture_at(Timestamp::MAX).rows;
    for row in recording
        .frames()
        .flat_map(|frame| frame.scrolled)
        .chain(last)
    {
        lines.drain(..lines.len().saturating_sub(MAX_OUTPUT_LINES));
        lines.push_back(row);
    }
    screen(lines.make_contiguous())
}

fn call_section(call: &Call, review: &Review, shown: &str) -> String {
    let status = review.status(call, Timestamp::MAX);
    let class = if matches!(status, Status::Denied | Status::Failed | Status::Killed)
        || !call.lost.is_empty()
        || !call.effects.blocks.is_empty()
    {
        "bad"
    } else {
        "quiet"
    };
    let story = call
        .story(&review.folds)
        .into_iter()
        .chain(review.loss_with_remedy(call))
        .chain(call.effects.refusals(&review.workspace));
    let story: Vec<_> = story.map(|line| text(&line)).collect();
    format!(
        "<details><summary><span class=quiet>{} #{}</span> <code>{}</code> <span class={class}>{} {}</span></summary>\n<pre>{}</pre>{shown}</details>\n",
        clock(call.began.duration_since(review.began)),
        call.id,
        text(&call.title()),
        call.describe(status)
            + if call.lost.is_empty() {
                ""
            } else {
                ", lost work"
            },
        call.duration().map(duration).unwrap_or_default(),
        story.join("\n"),
    )
}

fn diffs(writes: ByPath, stored: &StoredReview) -> Result<String> {
    let review = &stored.review;
    let changes = || writes.own_net(stored.blobs(), stored.progress);
    let Diffs {
        files,
        listing,
        mut notes,
    } = FileDiff::all(changes, MAX_FILES, &review.folds, stored.blobs());
    let mut html: String = files.iter().map(file_diff).collect();
    for folded in &listing.folded {
        html += &fold(folded, changes(), review);
    }
    writes.finish()?;
    let shared = review.shared_files(review.calls.values());
    let shared = files
        .iter()
        .map(|file| &file.change.path)
        .filter(|path| shared.contains(path));
    notes.extend(shared.map(|path| shared_note(path, &review.workspace)));
    html.extend(
        notes
            .iter()
            .map(|note| format!("<p class=quiet>{}</p>", text(note))),
    );
    Ok(html)
}

/// One line, which opens to the names of its first files. `changes` come in path order.
fn fold(folded: &Folded, changes: impl Iterator<Item = Change>, review: &Review) -> String {
    let is_inside = |change: &Change| change.path.starts_with(&*folded.folder);
    let is_folded_file = |change: &Change| {
        !change.after.is_folder()
            && !change.before.is_folder()
            && review
                .folds
                .of(change)
                .is_some_and(|fold| *fold.folder == *folded.folder)
    };
    let inside = changes
        .skip_while(|change| !is_inside(change))
        .take_while(is_inside);
    let line = |change: Change| text(&short_path(&change.path, &review.workspace));
    let mut names: Vec<_> = inside
        .filter(is_folded_file)
        .take(MAX_FILES)
        .map(line)
        .collect();
    if let more @ 1.. = folded.files.saturating_sub(names.len()) {
        names.push(format!("and {more} more"));
    }
    format!(
        "<details><summary class=quiet>{}</summary><pre>{}</pre></details>\n",
        text(&folded.line(&review.workspace)),
        names.join("\n")
    )
}

fn file_diff(file: &FileDiff) -> String {
    let line = |line: &str| {
        let tag = match line.chars().next() {
            Some('+') => "ins",
            Some('-') => "del",
            Some('@' | '\\') => "i",
            _ => "span",
        };
        format!("<{tag}>{}</{tag}>", text(line))
    };
    let hunks = crate::event::redact(&file.hunks);
    let mut lines = hunks.split_terminator('\n');
    let mut body: String = lines.by_ref().take(MAX_DIFF_LINES).map(line).collect();
    if lines.next().is_some() {
        body += "<i>and more lines</i>";
    }
    format!(
        "<h4>{} <span class=quiet>{}</span></h4><pre class=diff>{body}</pre>\n",
        text(&file.name),
        text(&file.summary())
    )
}

fn network(review: &Review) -> String {
    let row = |cells: [String; 5]| {
        format!(
            "<tr>{}</tr>\n",
            cells
                .map(|cell| format!("<td>{}</td>", text(&cell)))
                .concat()
        )
    };
    let mut table = String::from("<h2>Network</h2>\n<table>\n");
    for total in &review.network.hosts {
        let mut counts = format!("{} allowed, {} denied", total.allowed, total.denied);
        if total.failed > 0 {
            counts += &format!(", {} failed", total.failed);
        }
        table += &format!(
            "<tr><th colspan=3>{}</th><th>{counts}</th><th>{}</th></tr>\n",
            text(&total.host.to_string()),
            total.volume
        );
        table.extend(
            review
                .network
                .rows
                .iter()
                .filter(|traffic| traffic.host == total.host)
                .map(|traffic| {
                    let call = traffic
                        .call
                        .map_or("agent".into(), |call| format!("#{call}"));
                    row([
                        clock(traffic.latest.duration_since(review.began)),
                        call,
                        traffic.program.clone(),
                        traffic.describe_briefly(),
                        traffic.volume.to_string(),
                    ])
                }),
        );
    }
    table + "</table>\n"
}

fn screen(rows: &[Row]) -> String {
    let css = |colour: Colour| match colour {
        Colour::Rgb(r, g, b) => format!("#{r:02x}{g:02x}{b:02x}"),
        Colour::Indexed(index) => standard_colour(index).to_string(),
    };
    let run = |(content, look): &(String, Look)| {
        let effects = [
            (Look::BOLD, "b"),
            (Look::DIM, "d"),
            (Look::ITALIC, "i"),
            (Look::UNDERLINED, "u"),
            (Look::REVERSED, "r"),
            (Look::HIDDEN, "d"),
            (Look::CROSSED_OUT, "s"),
        ];
        let classes: Vec<_> = effects
            .iter()
            .filter(|(effect, _)| look.effects & effect != 0)
            .map(|(_, class)| *class)
            .collect();
        let colours = [("color", look.fg), ("background", look.bg)]
            .map(|(name, colour)| Some(format!("{name}:{};", css(colour?))));
        if *look == Look::default() {
            text(content)
        } else {
            format!(
                "<span class=\"{}\" style=\"{}\">{}</span>",
                classes.join(" "),
                colours.into_iter().flatten().collect::<String>(),
                text(content)
            )
        }
    };
    let rows: Vec<String> = rows
        .iter()
        .map(|row| row.0.iter().map(run).collect())
        .collect();
    format!("<pre class=screen>{}</pre>\n", rows.join("\n").trim_end())
}
