//! `chiton verify`

use std::io::BufReader;
use std::path::{Path, PathBuf};

use super::{open_store_as_it_is, output};
use crate::changes::recover_all;
use crate::error::{Context, Error, Result};
use crate::event::text::{bytes, count, local_time};
use crate::sandbox;
use crate::timeline::{Recovered, Report, Standing, Store, verify_export, verify_store};

#[derive(clap::Args)]
#[command(
    after_help = "The status is 1 if anything is damaged. A crash, `gc` and `delete` are no damage.

Examples:
  chiton verify
  chiton verify --file session.jsonl --key \"$(cat their-key.txt)\""
)]
pub struct Args {
    /// A session's id, or the start of one [default: every session]
    session: Option<String>,
    /// Check an export in JSON Lines, which needs no store; - is standard input
    #[arg(long, conflicts_with = "session")]
    file: Option<PathBuf>,
    /// The public key that must have signed the export
    #[arg(long, value_name = "HEX", value_parser = public_key)]
    key: Option<String>,
    /// Print this machine's public key, for those who check its exports
    #[arg(long, exclusive = true)]
    public_key: bool,
    /// Print one JSON object for each session
    #[arg(long)]
    json: bool,
}

fn public_key(text: &str) -> Result<String, &'static str> {
    hex::decode(text.trim())
        .ok()
        .filter(|key| key.len() == 32)
        .map(hex::encode)
        .ok_or("give what `chiton verify --public-key` printed")
}

pub fn run(args: &Args) -> Result<u8> {
    if args.public_key {
        return output::lines([open_store_as_it_is()?.public_key()]).map(|()| 0);
    }
    let file = args.file.as_deref().or(args
        .session
        .as_deref()
        .map(Path::new)
        .filter(|name| name.is_file()));
    let reports = match file {
        Some(file) if file == Path::new("-") => {
            verify_export(std::io::stdin().lock(), args.key.as_deref())?
        }
        Some(file) => {
            let lines = std::fs::File::open(file)
                .context(format_args!("cannot open {}", file.display()))?;
            verify_export(BufReader::new(lines), args.key.as_deref())?
        }
        None => {
            let store = open_store_as_it_is()?;
            seal_logs(&store);
            verify_store(&store, args.session.as_deref().unwrap_or_default())?
        }
    };
    check_reports(&reports, file, args)?;
    if args.json {
        output::json_lines(&reports)?;
    } else {
        output::lines(
            reports
                .iter()
                .flat_map(|report| describe(report, file.is_some())),
        )?;
    }
    Ok(reports
        .iter()
        .any(|report| report.standing == Standing::Damaged)
        .into())
}

/// Signs what running and crashed sessions have only logged. A store that is too damaged for that is checked as it is.
fn seal_logs(store: &Store) {
    let recovered = recover_all(store, sandbox::PROBE)
        .and_then(|warnings| store.index_all().map(|()| warnings));
    let warnings = recovered.unwrap_or_else(|error| vec![format!("warning: {}", error.cause)]);
    for warning in warnings {
        output::say(&warning);
    }
}

/// Fails if there was nothing to verify, or the store's key is not the expected one.
fn check_reports(reports: &[Report], file: Option<&Path>, args: &Args) -> Result<()> {
    match (reports.first(), file, &args.session) {
        (None, Some(_), _) => {
            return Err(
                Error::new("the file holds no event").hint("check that the export is whole")
            );
        }
        (None, _, Some(name)) => {
            return Err(Error::new(format!("there is no session `{name}`"))
                .hint("`chiton verify` lists them all"));
        }
        (None, ..) => output::say("no sessions yet"),
        (Some(first), None, _) if args.key.as_ref().is_some_and(|key| *key != first.key) => {
            return Err(Error::new("the store has another key than that")
                .hint("it may have been signed anew; compare with an export"));
        }
        (Some(first), Some(_), _) if args.key.is_none() && !first.key.is_empty() => {
            output::say(&format!(
                "signed by {}; anyone can make a key, so pass the one that you expect with --key",
                first.key
            ));
        }
        _ => {}
    }
    Ok(())
}

fn describe(report: &Report, is_export: bool) -> Vec<String> {
    let events = count(report.events as usize, "event");
    let since = report.since.map(|time| local_time(time, "%Y-%m-%d %H:%M"));
    let sealed = since
        .as_ref()
        .map(|time| format!("; vouched for only since {time}, when the store was upgraded"))
        .unwrap_or_default();
    let recovered = report.recovered.map(describe_recovery).unwrap_or_default();
    let standing = match report.standing {
        Standing::Ended => format!("intact, {events}{sealed}"),
        Standing::Running => format!("intact so far, {events}; it is running"),
        Standing::Crashed if is_export => {
            format!("intact as far as it goes, {events}; it had crashed or not yet ended")
        }
        Standing::Crashed => format!("intact, {events}; it ended in a crash{recovered}{sealed}"),
        Standing::Deleted => format!(
            "deleted by `gc` or `delete` on {}",
            since.unwrap_or_default()
        ),
        Standing::Damaged => "DAMAGED".into(),
    };
    let name = report
        .session
        .as_ref()
        .map_or("the list of sessions".into(), ToString::to_string);
    [format!("{name}  {standing}")]
        .into_iter()
        .chain(
            report
                .faults
                .iter()
                .map(|fault| format!("  {}", fault.detail)),
        )
        .chain(report.signed_answers.iter().map(|answer| {
            format!(
                "  the answer to {} is signed by {}",
                answer.ask, answer.fingerprint
            )
        }))
        .collect()
}

fn describe_recovery(Recovered { events, torn_bytes }: Recovered) -> String {
    let mut text = format!(
        ", and recovery sealed its tail of {}",
        count(events as usize, "event")
    );
    if torn_bytes > 0 {
        text += &format!(" and dropped a torn record of {}", bytes(torn_bytes));
    }
    text
}
