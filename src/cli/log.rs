//! `chiton log`

use std::collections::HashMap;
use std::convert::identity;

use rustix::event::{PollFd, PollFlags};
use serde_json::Value;

use super::output::Stages;
use super::{SessionArg, output, sessions};
use crate::error::Result;
use crate::event::{Event, SessionId};
use crate::protocol::Handle;
use crate::review::StoredReview;
use crate::sandbox;
use crate::timeline::{SessionInfo, Store, restore_seq};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    which: SessionArg,
    /// Print every event, one JSON object a line
    #[arg(long)]
    json: bool,
    /// Go on printing events until the session ends
    #[arg(long, short, requires = "json")]
    follow: bool,
    /// Every session, and with --follow those yet to start, for ever
    #[arg(long, requires = "json", conflicts_with = "session")]
    all: bool,
}

const FOLLOW_EVERY: rustix::event::Timespec = rustix::event::Timespec {
    tv_sec: 0,
    tv_nsec: 200_000_000,
};

/// Brings the timeline of a running or crashed session up to date with the disk.
pub fn settle(store: &Store, info: &SessionInfo) -> Result<()> {
    if info.status.is_none() {
        Handle::open(store, info, sandbox::PROBE)?;
    }
    Ok(())
}

/// Prints the events that follow `seq`, each as `convert` makes it. Returns the last `seq`.
pub fn print_records(
    store: &Store,
    session: &SessionId,
    seq: u64,
    convert: impl Fn(Value) -> Value,
) -> Result<u64> {
    let records = store.records();
    let length = store.length(session)?;
    let stages = Stages::default();
    stages.begin_output();
    records.each_page(session, seq, |page| {
        let done = page.first().and_then(|first| first["seq"].as_u64());
        stages
            .progress()
            .report("writing the events", done.unwrap_or_default(), length);
        let mut plain = Vec::new();
        for record in page {
            let Some(seq) = restore_seq(&record) else {
                plain.push(convert(record));
                continue;
            };
            output::json_lines(plain.drain(..))?;
            let line = convert(record).to_string() + "\n";
            records.write_whole(session, seq, &line, output::json_text)?;
        }
        output::json_lines(plain)
    })
}

fn print_json(store: &Store, only: Option<&SessionId>, follow: bool) -> Result<()> {
    let mut printed = HashMap::new();
    loop {
        // Whether it runs is asked first, so that its last events are not missed.
        let goes_on = follow && only.is_none_or(|only| store.is_held(only));
        for (session, last) in store
            .lengths()?
            .into_iter()
            .filter(|(session, _)| only.is_none_or(|only| only == session))
        {
            let seq = printed.entry(session.clone()).or_insert(0);
            if *seq < last {
                *seq = print_records(store, &session, *seq, identity)?;
            }
        }
        // Only a reader's hang-up ends this wait early.
        let mut reader = [PollFd::from_borrowed_fd(
            rustix::stdio::stdout(),
            PollFlags::empty(),
        )];
        if !goes_on || rustix::event::poll(&mut reader, Some(&FOLLOW_EVERY)) == Ok(1) {
            return Ok(());
        }
    }
}

/// A session's events, with the writes that are under way or that a crash left open.
pub fn settled_events(store: &Store, info: &SessionInfo) -> Result<Vec<Event>> {
    settle(store, info)?;
    store.events(&info.id)
}

pub fn run(args: &Args) -> Result<u8> {
    if args.all {
        let store = super::open_store()?;
        store.index_all()?;
        return print_json(&store, None, args.follow).map(|()| 0);
    }
    let (store, info) = args.which.open()?;
    settle(&store, &info)?;
    if args.json {
        return print_json(&store, Some(&info.id), args.follow).map(|()| 0);
    }
    let stages = Stages::default();
    let mut stored = StoredReview::load(&store, &info.id, &info.workspace, stages.progress())?;
    stored.sum_up_calls()?;
    stages.erase();
    output::lines(
        [sessions::describe(&info)]
            .into_iter()
            .chain(stored.review.log()),
    )
    .map(|()| 0)
}
