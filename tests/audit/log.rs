//! A session's log, and its way into the database.

use std::time::Duration;

use jiff::Timestamp;
use rustix::process::Signal;
use serde_json::Value;

use super::STORE;
use crate::harness::{Running, Server, World, eventually};

/// Keeps every other process from writing the database, until it is dropped.
fn lock_database(world: &World) -> rusqlite::Connection {
    world.chiton(&["sessions"]).ok();
    let database = world.database();
    database.execute_batch("BEGIN IMMEDIATE").unwrap();
    database
}

fn indexed(world: &World, kind: &str) -> u32 {
    let query = "SELECT count(*) FROM events WHERE kind = ?";
    let database = world.database();
    database.query_row(query, [kind], |row| row.get(0)).unwrap()
}

fn kill(session: Running) {
    session.signal(Signal::KILL);
    session.wait();
}

fn only_report(world: &World) -> Value {
    let reports = world.chiton(&["verify", "--json"]).json();
    assert_eq!(reports.len(), 1, "{reports:?}");
    reports[0].clone()
}

#[test]
fn a_locked_database_holds_up_no_start_no_effect_and_no_ask() {
    let world = World::new();
    let server = Server::start();
    world.write("old", "old\n");
    world.write("~/diary", "private\n");
    let database = lock_database(&world);
    let script = format!(
        "echo new >old; /bin/echo ran; curl -s {}; cat ~/diary; echo finished",
        server.url("/")
    );
    let session = world.attended(&["--allow-host", &server.host()], &script);
    eventually("the ask to be printed", || {
        let printed = session.so_far().err;
        printed.contains("approval needed").then_some(())
    });
    world.answer("diary", &["approve"]);
    session.line("finished");
    assert_eq!((server.connections(), indexed(&world, "exec")), (1, 0));

    let released = Timestamp::now();
    drop(database);
    session.wait().ok().prints("private");
    for kind in ["exec", "write", "connect", "ask"] {
        let events = world.events(kind);
        let time: Timestamp = events[0]["time"].as_str().unwrap().parse().unwrap();
        assert!(time < released, "{kind} has the time of its indexing");
    }
    assert_eq!(only_report(&world)["standing"], "ended");
    world
        .bare(&format!("ls {STORE}/run/recovery | grep ."))
        .exits(1);
}

#[test]
fn what_was_only_logged_outlives_a_kill_and_is_sealed() {
    let world = World::new();
    world.write("old", "old\n");
    let database = lock_database(&world);
    let session = world.attended(&[], "echo new >old; /bin/echo ready; sleep 600");
    session.line("ready");
    kill(session);
    drop(database);
    assert_eq!(indexed(&world, "exec"), 0);

    let report = only_report(&world);
    assert_eq!(
        (&report["standing"], &report["recovered"]["events"]),
        (&"crashed".into(), &report["events"])
    );
    world.chiton(&["verify"]).ok().prints("recovery sealed");
    world.call("/bin/echo ready");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.read("old"), "old\n");
}

#[test]
fn a_torn_last_record_costs_only_itself() {
    for tear in [
        "truncate -s -1 $log",
        "truncate -s -20 $log",
        r"printf '\x40\0\0\0half' >>$log",
        "head -c 4096 /dev/zero >>$log",
    ] {
        let world = World::new();
        world.write("old", "old\n");
        let database = lock_database(&world);
        let script = "sed -i s/old/new/ old; /bin/true; /bin/echo ready; read -r <&3";
        let session = world.attended(&[], &format!("exec 3< <(sleep 600); {script}"));
        session.line("ready");
        kill(session);
        drop(database);
        world
            .bare(&format!("log=$(ls {STORE}/run/recovery/*.log); {tear}"))
            .ok();
        world
            .chiton(&["verify"])
            .ok()
            .prints("dropped a torn record");
        world.call("/bin/true");
        world.chiton(&["undo", "--to", "0", "--yes"]).ok();
        assert_eq!(world.read("old"), "old\n", "{tear}");
    }
}

/// Enough for several segments and batches.
const LONG_WORK: &str = "exec 3>held; echo first >&3; long=$(printf %0200d 0); mkdir -p $long/$long/$long
    for n in $(seq 1200); do echo $n >$long/$long/$long/$n; done; echo second >&3; /bin/echo ready; sleep 600";

#[test]
fn killed_while_indexing_it_stores_each_event_once() {
    let world = World::new();
    let before = world.tree(".");
    let database = lock_database(&world);
    let session = world.attended(&[], LONG_WORK);
    session.line("ready");
    kill(session);
    drop(database);
    let made = world.tree(".");
    let segments = world.bare(&format!("ls {STORE}/run/recovery/*.log")).out;
    assert!(segments.lines().count() > 1, "{segments}");

    let mut counts = vec![0];
    for pause in (0..).step_by(7) {
        let recovery = world.start(&["chiton", "sessions"]);
        std::thread::sleep(Duration::from_millis(pause));
        kill(recovery);
        counts.push(indexed(&world, "write"));
        if counts.last() >= Some(&1203) || pause > 2000 {
            break;
        }
    }
    counts.dedup();
    assert!(counts.len() > 2, "no kill came in the middle: {counts:?}");
    assert_eq!(only_report(&world)["standing"], "crashed");
    let mut paths: Vec<_> = world
        .events("write")
        .iter()
        .map(|write| write["path"].to_string())
        .filter(|path| !path.contains("held"))
        .collect();
    let all = paths.len();
    paths.sort();
    paths.dedup();
    assert_eq!((all, paths.len()), (1203, 1203));
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.tree("."), before);
    world.chiton(&["redo", "--yes"]).ok();
    assert_eq!(world.tree("."), made);
}

#[test]
fn a_damaged_segment_is_a_finding() {
    let world = World::new();
    let database = lock_database(&world);
    let session = world.attended(&[], LONG_WORK);
    session.line("ready");
    kill(session);
    drop(database);
    let damage = "printf XXXX | dd of=$log bs=1 seek=100000 conv=notrunc";
    world
        .bare(&format!("log=$(ls {STORE}/run/recovery/*.0.log); {damage}"))
        .ok();
    world.chiton(&["log"]).ok().prints("events are missing");
}

#[test]
fn a_command_sees_what_a_stopped_session_has_logged() {
    let world = World::new();
    let database = lock_database(&world);
    let session = world.attended(&[], "/bin/echo ready; sleep 600");
    session.line("ready");
    // Its indexer is not in a transaction while the database is locked.
    session.stop();
    drop(database);
    let found = world.chiton(&["log", "--all", "--json"]);
    session.signal(Signal::CONT);
    found.ok().prints(r#"["/bin/echo","ready"]"#);
    kill(session);
}

/// Shows that no effect goes ahead before `accept`, and that they all do after it.
fn effects_wait(world: &World, session: Running, server: &Server, accept: impl FnOnce()) {
    eventually("the notice", || {
        let printed = session.so_far().err;
        printed
            .contains("waits until its events can be recorded")
            .then_some(())
    });
    world.write("go", "");
    std::thread::sleep(Duration::from_millis(300));
    assert!(
        !world.exists("made") && server.connections() == 0 && !session.so_far().out.contains("ran")
    );
    accept();
    session.wait().ok().prints("ran");
    assert_eq!(
        (world.read("made"), world.events("connect").len()),
        ("new\n".into(), 1)
    );
    // A call that begins while the file is open splits its write in two.
    let writes = world.events("write");
    assert_eq!(writes.last().unwrap()["after"]["size"], 4);
    for pair in writes.windows(2) {
        assert_eq!(pair[0]["after"], pair[1]["before"]);
    }
    world.chiton(&["verify"]).ok();
}

/// A session that starts a program after `first` appears, and has three effects after `go`.
fn waiting_session(world: &World, server: &Server) -> Running {
    let effects = format!(
        "echo new >made & (exec 3<>/dev/tcp/127.0.0.1/{}) & /bin/echo ran & wait",
        server.port
    );
    let script = format!(
        "echo ready; until [ -e first ]; do :; done; /bin/true $(printf %09000d 0) &
        until [ -e go ]; do :; done; {effects}"
    );
    let session = world.attended(&["--allow-host", &server.host()], &script);
    session.line("ready");
    session
}

#[test]
fn effects_wait_while_the_database_refuses_events() {
    let world = World::new();
    let server = Server::start();
    let session = waiting_session(&world, &server);
    let refuse =
        "CREATE TRIGGER full BEFORE INSERT ON events BEGIN SELECT RAISE(FAIL, 'no room'); END";
    world.database().execute_batch(refuse).unwrap();
    world.write("first", "");
    effects_wait(&world, session, &server, || {
        world.database().execute_batch("DROP TRIGGER full").unwrap();
    });
}

#[test]
#[ignore = "needs root"]
fn effects_wait_while_the_log_takes_no_record() {
    let world = World::of_root();
    let server = Server::start();
    world.chiton(&["sessions"]).ok();
    let logs = format!("{STORE}/run/recovery");
    let namespace = |process| std::fs::read_link(format!("/proc/{process}/ns/mnt")).ok();
    assert_ne!(
        namespace("self"),
        namespace("1"),
        "run this with .ci/isolated"
    );
    world
        .bare(&format!("mount -t tmpfs -o size=64k logs {logs}"))
        .ok();
    let session = waiting_session(&world, &server);
    world.bare(&format!("cat /dev/zero >{logs}/filler")).fails();
    world.write("first", "");
    effects_wait(&world, session, &server, || {
        world.bare(&format!("rm {logs}/filler")).ok();
    });
    world.bare(&format!("umount {logs}")).ok();
}
