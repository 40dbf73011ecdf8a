//! A recording as an asciicast, version 2, with a marker at each call.

use std::fmt::Write;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::Review;
use crate::event::text::visible;
use crate::terminal::picture::Picture;
use crate::terminal::recording::{Frame, Recording};
use crate::timeline::SessionInfo;

/// The header, then each event.
pub fn lines<'a>(
    info: &SessionInfo,
    review: &'a Review,
    recording: &'a mut Recording,
) -> impl Iterator<Item = Value> + 'a {
    let mut picture = Picture::blank(recording.picture_at(Timestamp::MIN).size);
    let started = info.started;
    let header = json!({
        "version": 2, "width": picture.size.columns, "height": picture.size.rows, "timestamp": started.as_second(),
        "idle_time_limit": 2, "title": visible(&info.command), "env": {"TERM": "xterm-256color"},
    });
    let mut calls = review.calls.values().peekable();
    let mut latest = 0;
    let events = recording.frames().flat_map(move |frame| {
        let mut event = |time: Timestamp, kind, data: String| {
            // The clock may have been set back.
            latest = time.duration_since(started).as_millis().max(latest);
            json!([latest as f64 / 1000.0, kind, data])
        };
        let mut events = Vec::new();
        while let Some(call) = calls.next_if(|call| call.began <= frame.time) {
            events.push(event(
                call.began,
                "m",
                format!("#{} {}", call.id, visible(&call.title())),
            ));
        }
        let is_resized = frame.size != picture.size;
        if is_resized {
            let size = format!("{}x{}", frame.size.columns, frame.size.rows);
            events.push(event(frame.time, "r", size));
        }
        picture.apply(&frame);
        events.push(event(frame.time, "o", paint(&frame, &picture, is_resized)));
        events
    });
    [header].into_iter().chain(events)
}

fn paint(frame: &Frame, picture: &Picture, is_resized: bool) -> String {
    let mut out = String::new();
    // Each is put at the top and pushed off it, into the viewer's scrollback.
    for row in &frame.scrolled {
        out.push_str("\x1b[H\x1b[K");
        row.write(&mut out);
        let _ = writeln!(out, "\x1b[{}H", picture.size.rows);
    }
    let has_changed = |number| {
        is_resized
            || !frame.scrolled.is_empty()
            || frame.rows.iter().any(|(changed, _)| *changed == number)
    };
    for (number, row) in picture
        .rows
        .iter()
        .enumerate()
        .filter(|(number, _)| has_changed(*number))
    {
        let _ = write!(out, "\x1b[{}H\x1b[K", number + 1);
        row.write(&mut out);
    }
    let cursor = picture.cursor;
    out + &format!(
        "\x1b[{};{}H\x1b[?25{}",
        u32::from(cursor.row) + 1,
        u32::from(cursor.column) + 1,
        if cursor.shown { 'h' } else { 'l' }
    )
}
