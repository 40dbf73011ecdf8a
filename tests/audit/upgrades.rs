//! The stores of earlier versions, as `tests/stores/make` made them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::Signal;

use super::STORE;
use crate::harness::{World, as_starter};

fn samples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stores")
}

fn world_with(sample: &Path) -> World {
    let world = World::new();
    let mut tar = std::process::Command::new("tar");
    let archive = as_starter(|| tar.arg("-cC").arg(sample).arg(".").output().unwrap().stdout);
    std::fs::write(world.path("store.tar"), archive).unwrap();
    world
        .bare(&format!("mkdir -p {STORE} && tar -xf store.tar -C {STORE}"))
        .ok();
    world
}

fn format_of(world: &World) -> u32 {
    let database = world.database();
    let format = database.pragma_query_value(None, "user_version", |row| row.get(0));
    format.unwrap()
}

fn column(world: &World, query: &str) -> Vec<String> {
    let database = world.database();
    let mut query = database.prepare(query).unwrap();
    let rows = query.query_map([], |row| row.get(0)).unwrap();
    rows.map(Result::unwrap).collect()
}

#[test]
fn a_store_of_each_format_opens_whole() {
    let samples = as_starter(|| {
        let folders = samples().read_dir().unwrap();
        folders
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_dir())
            .collect::<Vec<_>>()
    });
    for sample in &samples {
        let world = world_with(sample);
        let sessions = world.chiton(&["sessions", "--json"]).json();
        assert_eq!(
            sessions
                .iter()
                .map(|session| &session["status"])
                .collect::<Vec<_>>(),
            [3, 0]
        );
        let first = sessions[1]["id"].as_str().unwrap();
        world
            .chiton(&["log", first])
            .ok()
            .prints("cp notes.txt copy.txt  [undone]")
            .prints("blocked: read");
        world
            .chiton(&["diff", first])
            .ok()
            .prints("-first\n+second\n");
        world
            .chiton(&["export", first, "--format", "html"])
            .ok()
            .prints("second");
        world.inside("echo new >file").ok();
        world.chiton(&["undo", "--yes"]).ok();
        assert_eq!(world.chiton(&["verify", "--json"]).json().len(), 3);
        let format = format_of(&world) as usize;
        assert_eq!(format, samples.len(), "each format needs a sample");
    }
}

#[test]
fn an_upgrade_keeps_every_event_hash_and_signature() {
    let world = world_with(&samples().join("2"));
    let record = || {
        [
            "SELECT session || seq || time || body || hash FROM events ORDER BY 1",
            "SELECT chain || seq || hash || signature FROM heads ORDER BY 1",
            "SELECT body || hash FROM ledger ORDER BY seq",
        ]
        .map(|query| column(&world, query))
    };
    let before = record();
    assert!(before.iter().all(|rows| !rows.is_empty()));
    world.chiton(&["verify"]).ok();
    assert!(format_of(&world) > 2);
    assert_eq!(record(), before);
}

#[test]
fn an_upgrade_that_is_killed_runs_again() {
    const MORE: usize = 20_000;
    let world = world_with(&samples().join("1"));
    // Chaining these keeps the upgrade busy, and spills its transaction to the disk.
    let lengthen = format!(
        "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {MORE})
        INSERT INTO events SELECT session, (SELECT max(seq) FROM events WHERE session = one.session) + n,
            time, kind, call, body
        FROM numbers, (SELECT * FROM events WHERE kind = 'exec' LIMIT 1) AS one"
    );
    assert_eq!(world.database().execute(&lengthen, []).unwrap(), MORE);
    let events = || {
        column(
            &world,
            "SELECT session || seq || body FROM events ORDER BY 1",
        )
    };
    let before = events();

    let log = world.path(&format!("{STORE}/timeline.db-wal"));
    let mut upgrade = world.start(&["chiton", "sessions"]);
    while upgrade.is_alive() && !log.metadata().is_ok_and(|log| log.len() > 0) {
        std::thread::sleep(Duration::from_millis(1));
    }
    upgrade.signal(Signal::KILL);
    upgrade.wait();
    assert_eq!(format_of(&world), 1, "the kill came too late");

    assert_eq!(world.chiton(&["verify", "--json"]).json().len(), 2);
    assert!(format_of(&world) > 2);
    assert_eq!(events(), before);
}
