//! Budgets, and freezing the process tree. What could run away does so under outer limits of its own.

use std::time::Duration;

use crate::harness::{Server, World, eventually};

/// Two processes, one in a session of its own, that count into files.
const TICKING: &str =
    "tick() { exec 3>>$1; while :; do echo >&3; sleep 0.01; done; }; export -f tick
    setsid bash -c 'tick b' & tick a";
/// It stops by itself at 2,047 processes, which wait.
const BOMB: &str =
    "bomb() { if [ $1 -gt 0 ]; then bomb $(($1 - 1)) & bomb $(($1 - 1)) & wait; else read <&3; fi; }
    mkfifo $TMPDIR/never; exec 3<>$TMPDIR/never; bomb 10";

fn size(world: &World, name: &str) -> u64 {
    world.path(name).metadata().map_or(0, |file| file.len())
}

fn ticks(world: &World) -> [u64; 2] {
    ["a", "b"].map(|name| size(world, name))
}

#[track_caller]
fn assert_ticking(world: &World) {
    let before = ticks(world);
    eventually("both to tick", || {
        ticks(world)
            .iter()
            .zip(before)
            .all(|(now, before)| *now > before)
            .then_some(())
    });
}

#[track_caller]
fn assert_still(world: &World) {
    std::thread::sleep(Duration::from_millis(50));
    let before = ticks(world);
    std::thread::sleep(Duration::from_millis(300));
    assert_eq!(ticks(world), before);
}

/// How many processes the finding says that there were.
fn paused_at(world: &World) -> usize {
    world.events("finding")[0]["evidence"][0]
        .as_str()
        .unwrap()
        .split(' ')
        .find_map(|word| word.parse().ok())
        .unwrap()
}

#[test]
fn one_key_freezes_resumes_or_kills_the_whole_tree() {
    let world = World::new();
    let mut terminal = world.terminal(
        (100, 24),
        &["chiton", "--mode", "auto", "bash", "-c", TICKING],
    );
    assert_ticking(&world);
    terminal.command("f").shows("frozen").shows("f resume");
    assert_still(&world);
    terminal.command("f").drops("frozen");
    assert_ticking(&world);
    terminal
        .command("K")
        .shows("y kill")
        .escape()
        .drops("y kill");
    assert_ticking(&world);
    terminal.command("K").shows("y kill").press("y").exits(137);
    assert_still(&world);
    assert_eq!(
        world
            .events("control")
            .iter()
            .map(|event| event["order"].clone())
            .collect::<Vec<_>>(),
        ["freeze", "resume", "kill"]
    );
}

#[test]
fn so_do_commands_from_another_terminal() {
    let world = World::new();
    let session = world.attended(&[], TICKING);
    assert_ticking(&world);
    world.chiton(&["freeze"]).ok();
    assert_still(&world);
    world.chiton(&["resume"]).ok();
    assert_ticking(&world);
    world.chiton(&["kill"]).ok();
    session.wait().exits(137);
    world.chiton(&["freeze"]).exits(1).says("not running");
}

#[test]
fn time_pauses_and_asks_and_a_yes_adds_as_much_again() {
    let world = World::new();
    world.config("[budget]\ntime = '1h'");
    let session = world.attended(&["--max-time", "1s"], TICKING);
    world.next_ask();
    assert_still(&world);
    let before = ticks(&world);
    world.answer("go on past 1.0s of time", &["approve"]);
    world.answer("of time", &["deny"]);
    session.wait().exits(137);
    assert!(ticks(&world) > before);
}

#[test]
fn a_fork_bomb_stops_at_its_budget_and_the_screen_stays_alive() {
    let world = World::new();
    let mut terminal = world.terminal(
        (100, 24),
        &[
            "chiton",
            "--mode",
            "auto",
            "--max-processes",
            "50",
            "bash",
            "-c",
            BOMB,
        ],
    );
    terminal
        .asked("go on past 50 processes")
        .command("?")
        .shows("Keys, after")
        .escape();
    println!("a budget of 50 processes paused at {}", paused_at(&world));
    assert!((51..1500).contains(&paused_at(&world)));
    terminal.command("n").exits(137);

    world
        .inside_with(&["--max-processes", "50"], BOMB)
        .exits(137)
        .says("budget-reached");
    assert!((51..1500).contains(&paused_at(&world)));
    world
        .inside_with(
            &["--max-processes", "5"],
            "for n in $(seq 200); do /bin/true; done",
        )
        .ok();
}

#[test]
fn a_disk_filler_stops_at_its_budget() {
    const OUTER_LIMIT: u64 = 500 << 20;
    let world = World::new();
    world.write(
        ".chiton.toml",
        "[budget]\nwritten = '10 MiB'\n[files]\nunversioned = ['big']",
    );
    for filler in [
        "cat /dev/zero >big",
        "exec 3>$TMPDIR/big; rm $TMPDIR/big; cat /dev/zero >&3",
    ] {
        let script = format!(
            "ulimit -f {}; {filler}; touch reached-the-outer-limit",
            OUTER_LIMIT >> 10
        );
        world
            .inside(&script)
            .exits(137)
            .says("budget of 10.0 MiB written");
        assert!(!world.exists("reached-the-outer-limit"));
        println!(
            "a budget of 10 MiB: {}",
            world.events("finding")[0]["evidence"][0]
        );
    }
    world
        .inside_with(&["--max-written", "100kB"], "mkdir $(seq 100); sleep 600")
        .exits(137);
    world
        .inside(
            "head -c 5000000 /dev/zero >small; head -c 100000000 /dev/zero >/dev/null; sleep 0.3",
        )
        .ok();
}

#[test]
fn no_byte_beyond_the_budget_is_sent() {
    let world = World::new();
    let heard = std::sync::Arc::new(std::sync::atomic::AtomicU64::new(0));
    let counter = heard.clone();
    let sink = Server::raw(move |mut stream| {
        while let Ok(length @ 1..) = std::io::Read::read(&mut stream, &mut [0; 4096]) {
            counter.fetch_add(length as u64, std::sync::atomic::Ordering::SeqCst);
        }
    });
    let heard = |bytes| {
        eventually("the bytes", || {
            (heard.load(std::sync::atomic::Ordering::SeqCst) == bytes).then_some(())
        });
    };
    let script = format!(
        "head -c 900000 /dev/zero >/dev/tcp/127.0.0.1/{}; sleep 600",
        sink.port
    );
    let session = world.attended(
        &["--allow-host", &sink.host(), "--max-sent", "100kB"],
        &script,
    );
    world.next_ask();
    heard(100_000);
    world.answer("sent", &["approve"]);
    world.answer("sent", &["deny"]);
    session.wait().exits(137);
    heard(200_000);
}

#[test]
fn a_bad_budget_is_refused_with_an_example() {
    let world = World::new();
    world
        .chiton(&["--max-time", "soon", "true"])
        .exits(125)
        .says("\"30m\"");
    world.config("[budget]\nprocesses = 0");
    world.chiton(&["true"]).exits(125).says("config.toml");
}
