//! What a long session, or a full store, costs.

use std::time::{Duration, Instant};

use crate::harness::{STORE, World};
use crate::rounds::{compare, fill, median, memory, report, scaled, time, time_and_peak, words};
use crate::screen::Screen;

fn events(world: &World) -> i64 {
    let db = rusqlite::Connection::open(world.home.join(STORE).join("timeline.db")).unwrap();
    db.query_row("SELECT count(*) FROM events", [], |row| row.get(0))
        .unwrap()
}

/// About 1,000,000 events: in each step a search that reads 1,000 files, then an edit and a few commands.
fn long_session(world: &World) -> String {
    fill(world, "src", 1000, 0);
    format!(
        r"for n in $(seq {}); do grep -rq nothing src; sh -c 'date >>log; ls >list'; done; printf '\316\251'",
        scaled(1000)
    )
}

pub fn idle() {
    let world = World::new();
    let mut screen = Screen::open(&world, &["chiton", "sh", "-c", "echo ready; read -r line"]);
    screen.time("", |screen| screen.contains("ready"));
    let busy = || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", screen.pid()))
            .unwrap()
            .flatten();
        let times = threads
            .filter_map(|thread| std::fs::read_to_string(thread.path().join("schedstat")).ok());
        Duration::from_nanos(
            times
                .map(|line| line.split(' ').next().unwrap().parse::<u64>().unwrap())
                .sum(),
        )
    };
    std::thread::sleep(Duration::from_secs(2));
    let before = busy();
    let began = Instant::now();
    std::thread::sleep(Duration::from_secs(10));
    let share = 100.0
        * busy()
            .saturating_sub(before)
            .div_duration_f64(began.elapsed());
    report(
        "idle, with a screen",
        format!(
            "{share:.2}% of a core, {} MB",
            memory(screen.pid(), "VmRSS").unwrap()
        ),
    );
}

pub fn soak() {
    let world = World::new();
    let mut screen = Screen::open(
        &world,
        &[
            "chiton",
            "--mode",
            "auto",
            "sh",
            "-c",
            &(long_session(&world) + "; sleep 600"),
        ],
    );
    let pid = screen.pid();
    let began = Instant::now();
    let mut samples = Vec::new();
    std::thread::scope(|scope| {
        let session = scope.spawn(|| screen.time_mark("", 'Ω'));
        while !session.is_finished() {
            std::thread::sleep(Duration::from_millis(200));
            samples.push(memory(pid, "VmRSS").unwrap());
        }
    });
    let quarters = [1, 2, 3, 4].map(|quarter| samples[samples.len() * quarter / 4 - 1]);
    let result = format!(
        "{quarters:?} MB after each quarter, {} MB at most; {:.1?}",
        memory(pid, "VmHWM").unwrap(),
        began.elapsed()
    );
    report(
        &format!("a soak of {} events, with a screen", events(&world)),
        result,
    );
}

pub fn undo() {
    let world = World::new();
    time(
        &world,
        &words("chiton run --"),
        &["sh", "-c", &(long_session(&world) + "; touch last")],
    );
    let measure = |place: &str| {
        let undo = |_| {
            (
                time(&world, &[], &["chiton", "undo", "--yes"]),
                time(&world, &[], &["chiton", "redo", "--yes"]),
            )
                .0
        };
        report(
            &format!(
                "undo of one call, with {} events in {place}",
                events(&world)
            ),
            format!("{:.1?}", median((0..9).map(undo).collect())),
        );
    };
    measure("its session");
    time(&world, &words("chiton run --"), &["touch", "later"]);
    measure("the store");
}

/// One call makes a great many files, which are then reviewed and taken back.
pub fn review() {
    let world = World::new();
    let files = scaled(200_000);
    fill(&world, "src", files, 0);
    world.bare("tar cf all.tar src && rm -r src").ok();
    time(&world, &words("chiton run --"), &["tar", "xf", "all.tar"]);
    for command in ["log", "diff", "undo --yes", "log", "redo --yes"] {
        let (took, peak) = time_and_peak(&world, command);
        report(
            &format!("chiton {command} of {files} files"),
            format!("{took:.1?}, {peak} MB"),
        );
    }
}

pub fn lineage() {
    let empty = World::new();
    let full = World::new();
    let files = scaled(100_000);
    fill(&full, "~/sources", files, 0);
    full.inside_with(
        &["--read", full.path("~/sources").to_str().unwrap()],
        "cp -r ~/sources made",
    )
    .ok();
    let script = "for n in $(seq 200); do sh ./step.sh; done";
    for world in &[&empty, &full] {
        drop(world.inside("echo : >step.sh").ok());
    }
    compare(
        &format!("200 runs of a script, with {files} tracked files"),
        9,
        &[("none tracked", Vec::new()), ("chiton", words("tracked"))],
        |peer| {
            time(
                if peer.is_empty() { &empty } else { &full },
                &words("chiton run --"),
                &["sh", "-c", script],
            )
        },
    );
    let why = |_| time(&full, &[], &["chiton", "why", "made/d7/f777.rs"]);
    report(
        "chiton why, among them",
        format!("{:.1?}", median((0..9).map(why).collect())),
    );
}
