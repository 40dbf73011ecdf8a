//! The store: what it costs, its budgets, and its damage.

mod bulk;
pub mod layout;
mod packs;
mod size;

use std::os::unix::fs::MetadataExt;

use crate::harness::World;
use crate::undo::numbered;

const STORE: &str = "~/.local/share/chiton";

fn noise(seed: usize, length: usize) -> String {
    (0..length / 64)
        .map(|n| blake3::hash(format!("{seed} {n}").as_bytes()).to_string())
        .collect()
}

#[test]
fn it_is_private_deduplicated_and_compressed_and_a_deletion_is_a_move() {
    let world = World::new();
    for name in &["tree/a", "tree/b"] {
        world.write(name, &numbered(10_000));
    }
    let inodes = ["tree/a", "tree/b"].map(|name| world.path(name).metadata().unwrap().ino());
    world.inside("rm -r tree").ok();
    assert_eq!(world.path(STORE).metadata().unwrap().mode() & 0o777, 0o700);
    let [moved] = &layout::loose(&world)[..] else {
        panic!("{:?}", layout::loose(&world))
    };
    let moved = moved.metadata().unwrap();
    assert!(inodes.contains(&moved.ino()) && layout::count(&world) == 1);
    world.chiton(&["gc"]).ok();
    assert!(layout::loose(&world).is_empty());
    assert!(
        matches!(&layout::records(&world)[..], [only] if only.length < moved.len() as usize / 4)
    );
    world.chiton(&["undo", "--yes"]).ok();
    assert_eq!(world.read("tree/b"), numbered(10_000));
}

#[test]
fn a_file_that_is_still_open_is_copied_so_that_it_cannot_change_in_the_store() {
    let world = World::new();
    world.write("file", &numbered(100));
    let mut users = std::fs::File::options()
        .append(true)
        .open(world.path("file"))
        .unwrap();
    world.inside("rm file").ok();
    std::io::Write::write_all(&mut users, b"late").unwrap();
    world.chiton(&["undo", "--yes"]).ok();
    assert_eq!(world.read("file"), numbered(100));
}

#[test]
fn every_file_of_a_burst_is_stored_as_the_agent_closed_it() {
    let world = World::new();
    world
        .inside("mkdir many; for n in $(seq 1500); do echo draft $n >many/$n; echo final $n >many/$n; done")
        .ok();
    let made = world.tree("many");
    world.chiton(&["verify"]).ok();
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert!(!world.exists("many"));
    world.chiton(&["redo", "--yes"]).ok();
    assert_eq!(
        (world.tree("many"), world.read("many/1500")),
        (made, "final 1500\n".into())
    );
}

#[test]
fn new_content_that_the_store_has_no_room_for_is_recorded_as_not_kept() {
    let world = World::new();
    world.config("[store]\nmax_size = '1 KiB'");
    world.inside("seq 2000 >new").ok();
    world
        .chiton(&["log"])
        .ok()
        .prints("not kept: the store is over its budget");
    world.chiton(&["verify"]).ok();
}

#[test]
fn sessions_at_once_in_one_workspace_are_undone_apart() {
    let world = World::new();
    let work = |name: &str| {
        format!(
            "mkdir {name}; for n in $(seq 50); do echo $n {name} >{name}/$n; done; echo session $CHITON_SESSION; until [ -e ../stop ]; do sleep 0.05; done"
        )
    };
    let sessions = ["a", "b", "c"].map(|name| world.attended(&[], &work(name)));
    let ids = sessions.each_ref().map(|session| session.line("session "));
    world.chiton(&["gc"]).ok();
    world
        .chiton(&["delete", &ids[0], "--yes"])
        .exits(1)
        .says("is running");
    world.write("~/stop", "");
    for session in sessions {
        drop(session.wait().ok());
    }
    world.chiton(&["undo", &ids[1], "--to", "0", "--yes"]).ok();
    assert_eq!(
        ["a/50", "b", "c/50"].map(|name| world.exists(name)),
        [true, false, true]
    );
    world.chiton(&["diff", &ids[2]]).ok().prints("+50 c");
}

#[test]
fn a_deleted_session_takes_only_its_own_content_along() {
    let world = World::new();
    let id = world
        .inside("echo hush-hush >a; echo shared >b; printf $CHITON_SESSION")
        .ok()
        .out;
    world.inside("rm b").ok();
    world.chiton(&["delete", &id]).exits(1).says("--yes");
    world.chiton(&["delete", &id, "--yes"]).ok();
    assert_eq!(
        (
            world.chiton(&["sessions", "--json"]).json().len(),
            layout::count(&world)
        ),
        (1, 1)
    );
    world.bare(&format!("grep -r hush-hush {STORE}")).exits(1);
    world.chiton(&["undo", "--yes"]).ok();
}

#[test]
fn gc_deletes_the_oldest_until_the_budgets_hold() {
    let world = World::new();
    for n in 0..4 {
        world.write("file", &noise(n, 2_000_000));
        world.inside("rm file").ok();
    }
    let lists = || {
        layout::records(&world)
            .iter()
            .filter(|found| found.is_list)
            .count()
    };
    let count = || world.chiton(&["sessions", "--json"]).json().len();
    world.chiton(&["gc"]).ok();
    world.config("[store]\nmax_size = '4 MB'");
    world.chiton(&["gc", "--dry-run"]).prints("would delete");
    assert_eq!(count(), 4);
    world.chiton(&["gc"]).ok();
    assert_eq!((count(), lists()), (2, 2));
    world.config("[store]\nmax_age_days = 0");
    world.inside("true").ok();
    world.chiton(&["gc"]).ok();
    assert_eq!((count(), layout::count(&world)), (1, 0));
}

#[track_caller]
fn asks_once_and_loses_nothing_unasked(world: &World, wrapper: &str) {
    for n in 0..3 {
        world.write(&format!("file{n}"), &noise(n, 4 << 20));
    }
    let script = r#"chiton bash -c "rm file0 || truncate -s0 file1 file2" || ! chiton log --json"#;
    let ran = world.bare(&format!("{wrapper} sh -c '{script}'")).fails();
    assert_eq!(
        ran.err
            .matches("denied: change files with no way to undo it")
            .count(),
        2,
        "{ran}"
    );
    assert!((0..3).all(|n| world.read(&format!("file{n}")) == noise(n, 4 << 20)));
    assert!(
        ran.out.contains(r#""kind":"decision""#) && !ran.out.contains(r#""kind":"write""#),
        "{ran}"
    );
}

#[test]
fn over_its_budget_a_write_asks() {
    let world = World::new();
    world.config("[store]\nmax_size = '1 MiB'");
    asks_once_and_loses_nothing_unasked(&world, "");
}

#[test]
#[ignore = "needs root"]
fn on_a_full_disk_a_write_asks() {
    let small_disk = r#"mkdir ~/.local; unshare --mount sh -c 'mount -t tmpfs -o size=3m small ~/.local && exec "$@"' -"#;
    asks_once_and_loses_nothing_unasked(&World::of_root(), small_disk);
}

#[test]
fn a_damaged_or_newer_store_is_reported_and_left_as_it_is() {
    for (damage, message) in [
        ("yes junk | head -c 9000 >timeline.db", "damaged"),
        (": >timeline.db", "damaged"),
        ("rm timeline.db", "damaged"),
        ("truncate -s 5000 timeline.db", "damaged"),
        (
            r"printf '\x63' | dd of=timeline.db bs=1 seek=63 conv=notrunc",
            "format 99",
        ),
    ] {
        let world = World::new();
        world.inside("echo x >file").ok();
        world.chiton(&["gc"]).ok();
        world.bare(&format!("cd {STORE}; {damage}")).ok();
        let before = world.tree(STORE);
        world
            .inside("touch ran")
            .exits(125)
            .says(message)
            .says("hint:");
        world.chiton(&["gc"]).exits(1).says(message);
        assert_eq!(
            (world.tree(STORE), world.exists("ran")),
            (before, false),
            "{damage}"
        );
    }
}

#[test]
fn a_damaged_copy_is_replaced_before_the_original_goes() {
    for content in ["small\n".to_owned(), numbered(100), noise(1, 300_000)] {
        for (first, second) in [
            ("rm f", "rm f"),
            ("rm f", "echo x >f"),
            ("echo x >f", "rm f"),
            ("mv g f", "mv g f"),
        ] {
            let world = World::new();
            let lay_out =
                || [("f", &*content), ("g", "other")].map(|(name, text)| world.write(name, text));
            lay_out();
            world.inside(first).ok();
            layout::damage(&world, &content);
            world.chiton(&["verify"]).exits(1);
            lay_out();
            world.inside(second).ok();
            world.chiton(&["undo", "--yes"]).ok();
            assert!(world.read("f") == content, "{first}, then {second}");
            world.chiton(&["verify"]).ok();
        }
    }
}

#[test]
fn a_damaged_baseline_is_saved_afresh_when_fixed_at_launch() {
    let world = World::new();
    world.write("f", "precious\n");
    // Only a file that has been still for a while is taken on trust.
    world.bare("sleep 3.1").ok();
    for _ in 0..2 {
        world.inside_with(&["--backend", "static"], "true").ok();
    }
    layout::damage(&world, "precious\n");
    world.inside_with(&["--backend", "static"], "rm f").ok();
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.read("f"), "precious\n");
}

#[test]
fn gc_spares_the_baseline_of_a_session_that_is_starting_when_fixed_at_launch() {
    let world = World::new();
    for n in 0..3000 {
        world.write(&format!("{}/{n}", n % 30), &format!("file {n}\n"));
    }
    let before = world.tree(".");
    let session = world.attended(&["--backend", "static"], "rm -r ./*");
    let has_begun = || layout::count(&world) > 20;
    crate::harness::eventually("the first blobs", || has_begun().then_some(()));
    // It must not be stopped in a transaction, for which gc would wait.
    let database = world.database();
    database.execute_batch("BEGIN IMMEDIATE").unwrap();
    session.stop();
    drop(database);
    let saved = layout::count(&world);
    world.chiton(&["gc"]).ok();
    assert_eq!(layout::count(&world), saved);
    session.signal(rustix::process::Signal::CONT);
    session.wait().ok();
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.tree("."), before);
}

#[test]
fn a_denied_operation_changes_nothing_and_records_no_write() {
    for script in [
        "touch -d 2001-01-01 twin",
        "touch -c -h -d 2001-01-01 twin",
        "touch -d 2001-01-01 .git/config",
        "rm big",
        "mv big target/debug/old",
        "mv target/debug/old ../outside",
        "rmdir target/debug",
    ] {
        let world = crate::everyday::repository();
        world.config("[store]\nmax_size = '100 kB'");
        world.write("big", &noise(0, 1 << 20));
        world.write("target/debug/old", "built");
        world.bare("echo x >../outside; ln ../outside twin").ok();
        let state = || {
            (
                world.tree("."),
                world
                    .bare("find . ../outside -type f -printf '%p %T@\n' | sort")
                    .ok()
                    .out,
            )
        };
        let before = state();
        world.inside(script).fails();
        assert_eq!(
            (state(), world.events("write")),
            (before, Vec::new()),
            "{script}"
        );
        assert!(!world.events("call").is_empty(), "{script}");
    }
}
