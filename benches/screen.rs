//! Times the screen from outside: seeking in the replay of a long session, and a key's way through a flood.
//!
//! Run it with `cargo bench --bench screen`.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use alacritty_terminal::event::VoidListener;
use alacritty_terminal::index::{Column, Line, Point};
use alacritty_terminal::term::test::TermSize;
use alacritty_terminal::term::{Config, Term};
use alacritty_terminal::vte::ansi::Processor;
use jiff::{SignedDuration, Timestamp};
use portable_pty::{CommandBuilder, PtySize};
use serde_json::{Value, json};

const COLUMNS: u16 = 200;
const ROWS: u16 = 50;
const MILLISECONDS: i64 = 8 * 3600 * 1000;
const CALLS: i64 = 10_000;

struct Screen {
    keys: Box<dyn Write + Send>,
    output: Receiver<Vec<u8>>,
    term: Term<VoidListener>,
    parser: Processor,
    child: Box<dyn portable_pty::Child + Send + Sync>,
}

impl Screen {
    fn open(home: &Path, arguments: &[&str]) -> Self {
        let pair = portable_pty::native_pty_system()
            .openpty(PtySize { rows: ROWS, cols: COLUMNS, ..PtySize::default() })
            .unwrap();
        let mut command = CommandBuilder::new(env!("CARGO_BIN_EXE_chiton"));
        command.env_clear();
        command.env("HOME", home);
        command.env("PATH", "/usr/bin:/bin");
        command.args(arguments);
        command.cwd(home.join("project"));
        let (mut reader, (sender, output)) = (pair.master.try_clone_reader().unwrap(), channel());
        std::thread::spawn(move || {
            let mut buffer = [0; 1 << 16];
            while reader
                .read(&mut buffer)
                .is_ok_and(|length| length > 0 && sender.send(buffer[..length].to_vec()).is_ok())
            {
            }
        });
        let term = Term::new(Config::default(), &TermSize::new(COLUMNS.into(), ROWS.into()), VoidListener);
        Self {
            keys: pair.master.take_writer().unwrap(),
            output,
            term,
            parser: Processor::new(),
            child: pair.slave.spawn_command(command).unwrap(),
        }
    }

    fn text(&self) -> String {
        self.term.bounds_to_string(
            Point::default(),
            Point::new(Line(i32::from(ROWS) - 1), Column(usize::from(COLUMNS) - 1)),
        )
    }

    /// How long it takes from these keys until the screen is as wanted.
    fn time(&mut self, keys: &str, is_wanted: impl Fn(&str) -> bool) -> Duration {
        let began = Instant::now();
        self.keys.write_all(keys.as_bytes()).unwrap();
        while !is_wanted(&self.text()) {
            let bytes = self
                .output
                .recv_timeout(Duration::from_secs(30))
                .unwrap_or_else(|_| panic!("{}", self.text()));
            self.parser.advance(&mut self.term, &bytes);
        }
        began.elapsed()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn report(what: &str, mut times: Vec<Duration>) {
    times.sort();
    println!(
        "{what}: median {:.1?}, worst {:.1?} of {}",
        times[times.len() / 2],
        times[times.len() - 1],
        times.len()
    );
}

/// Stretches a real session to 8 hours: 100,000 events, and a new screen five times a second.
fn stretch(store: &Path) {
    let mut db = rusqlite::Connection::open(store.join("timeline.db")).unwrap();
    let tx = db.transaction().unwrap();
    let (id, started): (String, String) =
        tx.query_row("SELECT id, started FROM sessions", [], |row| row.try_into()).unwrap();
    let write: String = tx
        .query_row("SELECT body FROM events WHERE kind = 'write' ORDER BY seq DESC", [], |row| row.get(0))
        .unwrap();
    let at = |milliseconds| {
        started.parse::<Timestamp>().unwrap().checked_add(SignedDuration::from_millis(milliseconds)).unwrap()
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

    let (mut file, mut reel, mut first) = (Vec::new(), String::new(), 0);
    for moment in (0..=MILLISECONDS).step_by(200) {
        let row = |number: i64| json!([number, [[format!("moment {} ", moment + number), {"fg": 2}], ["of a long session ".repeat(5), {}]]]);
        let rows: Vec<_> = (0..if reel.is_empty() { 49 } else { 10 }).map(row).collect();
        first = if reel.is_empty() { at(moment).as_millisecond() } else { first };
        let cursor = json!({"column": 0, "row": 0, "shown": true});
        reel += &format!(
            "{}\n",
            json!({"time": at(moment).as_millisecond(), "size": {"columns": 120, "rows": 49}, "cursor": cursor, "scrolled": [], "rows": rows})
        );
        if reel.len() >= 1 << 20 || moment == MILLISECONDS {
            let packed = zstd::encode_all(std::mem::take(&mut reel).as_bytes(), 3).unwrap();
            file.extend([&first.to_le_bytes()[..], &(packed.len() as u64).to_le_bytes(), &packed].concat());
        }
    }
    std::fs::write(store.join(format!("recordings/{id}.reels")), file).unwrap();
}

fn main() {
    let home = tempfile::tempdir_in("/var/tmp").unwrap();
    let home = home.path();
    std::fs::create_dir(home.join("project")).unwrap();
    Screen::open(home, &["--mode", "auto", "sh", "-c", "seq 100 >file.rs"])
        .time("", |screen| screen.contains("next:"));
    stretch(&home.join(".local/share/chiton"));

    let mut replay = Screen::open(home, &["replay"]);
    // This terminal answers no queries by itself.
    println!("opening the replay: {:.1?}", replay.time("\x1b[?6c ", |screen| screen.contains("paused")));
    let seeks = (1..=100).map(|n| {
        let before = replay.text().lines().next().unwrap()[..20].to_owned();
        replay.time(&format!("\x1b[<0;{};{}M", 22 + n * 67 % 173, ROWS - 1), |screen| {
            !screen.starts_with(&before) && screen.contains("+100")
        })
    });
    report("seeking in 8 hours and 100,000 events", seeks.collect());
    drop(replay);

    for (what, flood) in
        [("a key, on a quiet screen", ":"), ("a key, during a flood of output", "yes 'a line of a flood' &")]
    {
        let mut live = Screen::open(home, &["--mode", "auto", "sh", "-c", &format!("{flood}\nsleep 600")]);
        live.time("", |screen| screen.contains("sleep 600"));
        let keys = (0..100).map(|n| {
            std::thread::sleep(Duration::from_millis(23));
            live.time(["\x1d?", "q"][n % 2], |screen| screen.contains("Keys, after") == (n % 2 == 0))
        });
        report(what, keys.collect());
    }
}
