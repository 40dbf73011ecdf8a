//! Seeking in the replay of a long session.

use std::path::Path;

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use crate::harness::{STORE, World};
use crate::rounds::{median, report};
use crate::screen::{ROWS, Screen};

const MILLISECONDS: i64 = 8 * 3600 * 1000;
const CALLS: i64 = 10_000;

/// Stretches a real session to 8 hours: 100,000 events, and a new screen five times a second.
fn stretch(store: &Path) {
    let mut db = rusqlite::Connection::open(store.join("timeline.db")).unwrap();
    let tx = db.transaction().unwrap();
    let (id, started): (String, String) = tx
        .query_row("SELECT id, started FROM sessions", [], |row| row.try_into())
        .unwrap();
    let write: String = tx
        .query_row(
            "SELECT body FROM events WHERE kind = 'write' ORDER BY seq DESC",
            [],
            |row| row.get(0),
        )
        .unwrap();
    let at = |milliseconds| {
        started
            .parse::<Timestamp>()
            .unwrap()
            .checked_add(SignedDuration::from_millis(milliseconds))
            .unwrap()
    };
    tx.execute("DELETE FROM events WHERE seq > 1", []).unwrap();
    for call in 1..=CALLS {
        let host = format!("host{}.test", call % 40);
        let bodies = [
            json!({"kind": "call", "tool": "Bash", "summary": format!("make step{call}"), "unannounced": false}),
            json!({"kind": "decision", "action": if call % 100 == 0 { "deny" } else { "allow" }, "by": "rule", "reason": "a rule"}),
            json!({"kind": "exec", "pid": call, "argv": ["make"], "verified": true}),
            json!({"kind": "read", "path": "/project/Makefile"}),
            json!({"kind": "read", "path": "/project/file.rs"}),
            serde_json::from_str::<Value>(&write).unwrap(),
            json!({"kind": "connect", "host": host, "port": 80, "program": "curl", "action": "allow"}),
            json!({"kind": "request", "method": "GET", "url": format!("http://{host}/{call}"), "status": 200, "program": "curl"}),
            json!({"kind": "transfer", "host": host, "port": 80, "program": "curl", "sent": 100, "received": 2000}),
            json!({"kind": "call_end", "failed": false}),
        ];
        for (step, body) in (0..).zip(bodies) {
            let row = (
                &id,
                call * 10 + step,
                at((call - 1) * MILLISECONDS / CALLS + step).to_string(),
                body["kind"].as_str(),
                call,
                body.to_string(),
            );
            tx.prepare_cached(
                "INSERT INTO events (session, seq, time, kind, call, body) VALUES (?, ?, ?, ?, ?, ?)",
            )
            .unwrap()
            .execute(row)
            .unwrap();
        }
    }
    tx.commit().unwrap();

    let mut file = Vec::new();
    let mut reel = String::new();
    let mut first = 0;
    for moment in (0..=MILLISECONDS).step_by(200) {
        let row = |number: i64| json!([number, [[format!("moment {} ", moment + number), {"fg": 2}], ["of a long session ".repeat(5), {}]]]);
        let rows: Vec<_> = (0..if reel.is_empty() { 49 } else { 10 })
            .map(row)
            .collect();
        first = if reel.is_empty() {
            at(moment).as_millisecond()
        } else {
            first
        };
        let cursor = json!({"column": 0, "row": 0, "shown": true});
        reel += &format!(
            "{}\n",
            json!({"time": at(moment).as_millisecond(), "size": {"columns": 120, "rows": 49}, "cursor": cursor, "scrolled": [], "rows": rows})
        );
        if reel.len() >= 1 << 20 || moment == MILLISECONDS {
            let packed = zstd::encode_all(std::mem::take(&mut reel).as_bytes(), 3).unwrap();
            file.extend(
                [
                    &first.to_le_bytes()[..],
                    &(packed.len() as u64).to_le_bytes(),
                    &packed,
                ]
                .concat(),
            );
        }
    }
    std::fs::write(store.join(format!("recordings/{id}.reels")), file).unwrap();
}

pub fn seek() {
    let world = World::new();
    Screen::open(
        &world,
        &["chiton", "--mode", "auto", "sh", "-c", "seq 100 >file.rs"],
    )
    .time("", |screen| screen.contains("next:"));
    stretch(&world.home.join(STORE));
    let mut replay = Screen::open(&world, &["chiton", "replay"]);
    let opening = replay.time(" ", |screen| screen.contains("paused"));
    let seeks = (1..=100).map(|n| {
        let before = replay.text().lines().next().unwrap()[..20].to_owned();
        replay.time(
            &format!("\x1b[<0;{};{}M", 22 + n * 67 % 173, ROWS - 1),
            |screen| !screen.starts_with(&before) && screen.contains("+100"),
        )
    });
    let seeks = seeks.collect::<Vec<_>>();
    let worst = *seeks.iter().max().unwrap();
    report(
        "a seek in a replay of 8 hours and 100,000 events",
        format!(
            "{:.1?}, at worst {worst:.1?}; it opens in {opening:.1?}",
            median(seeks)
        ),
    );
}
