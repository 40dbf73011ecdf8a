//! Packs beside crashes, running sessions and `gc`.

use std::time::Instant;

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use rustix::process::Signal;

use super::{STORE, layout, noise};
use crate::harness::World;

#[test]
fn content_that_was_never_indexed_is_found_up_to_a_torn_record() {
    let world = World::new();
    world.write("small", "small\n");
    world.write("large", &noise(0, 600_000));
    let before = world.tree(".");
    // Not the same: two threads may each store a copy of that, and gc drops one.
    world.inside("echo x >small; echo y >large").ok();
    let forget = "DELETE FROM contents; DELETE FROM packs";
    world.database().execute_batch(forget).unwrap();
    let pack = layout::packs(&world).remove(0);
    let whole = std::fs::read(&pack).unwrap();
    std::fs::write(&pack, [&whole[..], &whole[..50]].concat()).unwrap();
    world.chiton(&["verify"]).ok();
    world.chiton(&["gc"]).ok();
    let pack = layout::packs(&world).remove(0);
    assert_eq!(pack.metadata().unwrap().len(), whole.len() as u64);
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.tree("."), before);
}

#[test]
fn gc_keeps_the_sound_one_of_two_copies_and_merges_tiny_packs() {
    let world = World::new();
    for n in 0..6 {
        world.write("f", &format!("file {}\n", n / 2));
        world.inside("rm f").ok();
        if n % 2 == 0 {
            layout::damage(&world, &format!("file {}\n", n / 2));
        }
    }
    assert_eq!(layout::packs(&world).len(), 6);
    world.chiton(&["gc"]).ok();
    assert_eq!((layout::packs(&world).len(), layout::count(&world)), (1, 3));
    world.chiton(&["verify"]).ok();
}

#[test]
fn content_that_a_running_session_reuses_outlives_the_session_that_stored_it() {
    let world = World::new();
    let first = world
        .inside("echo shared >a; echo hush-hush >b; printf $CHITON_SESSION")
        .ok()
        .out;
    let session = world.attended(&[], "rm a; echo ready; sleep 600");
    session.line("ready");
    world
        .chiton(&["delete", &first, "--yes"])
        .ok()
        .says("may be left");
    session.signal(Signal::KILL);
    session.wait();
    world.chiton(&["gc"]).ok();
    world.bare(&format!("grep -r hush-hush {STORE}")).exits(1);
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.read("a"), "shared\n");
}

#[test]
fn gc_packs_the_files_of_an_older_format() {
    let world = World::new();
    world.write("f", "old\n");
    world.inside("rm f").ok();
    std::fs::remove_file(&layout::packs(&world)[0]).unwrap();
    let path = layout::loose_path(&world, "old\n");
    std::fs::create_dir(path.parent().unwrap()).unwrap();
    std::fs::write(path, zstd::encode_all(&b"old\n"[..], 1).unwrap()).unwrap();
    world.chiton(&["verify"]).ok();
    world.chiton(&["gc"]).ok();
    assert_eq!((layout::loose(&world).len(), layout::count(&world)), (0, 1));
    world.chiton(&["undo", "--yes"]).ok();
    assert_eq!(world.read("f"), "old\n");
}

#[test]
fn killed_while_it_compacts_gc_loses_nothing_and_the_next_one_finishes() {
    let world = World::new();
    // Each pack gets content that dies with its session, and content that the last session needs.
    for n in 0..4 {
        let script = format!(
            "mkdir -p kept dead; head -c 1500k /dev/urandom >kept/{n}
            head -c 300k /dev/urandom >dead/{n}; for i in $(seq 40); do echo hush-hush {n} $i >dead/{n}-$i; echo {n} $i >kept/{n}-$i; done"
        );
        world.inside(&script).ok();
    }
    world.write("kept/moved", &noise(0, 1 << 20));
    let before = world.tree("kept");
    world.inside("rm -r kept").ok();
    world.config("[store]\nmax_age_days = 0");
    world.bare(&format!("cp -a {STORE} ~/intact")).ok();
    let old_packs = layout::packs(&world);

    let began = Instant::now();
    world.chiton(&["gc"]).ok();
    let whole = began.elapsed();
    let records = layout::count(&world);
    let mut runner = TestRunner::new(crate::fidelity::config());
    let mut partial = 0;
    for round in 0..300 {
        if round >= 20 && partial >= 2 {
            break;
        }
        let reset = format!("rm -rf kept {STORE}; cp -a ~/intact {STORE}");
        world.bare(&reset).ok();
        let moment = whole.mul_f64((0.0..1.0_f64).new_tree(&mut runner).unwrap().current());
        let gc = world.start(&["chiton", "gc"]);
        std::thread::sleep(moment);
        gc.signal(Signal::KILL);
        gc.wait();
        let packs = layout::packs(&world);
        let has = |is_old| packs.iter().any(|pack| old_packs.contains(pack) == is_old);
        partial += usize::from(has(true) && has(false));

        println!("killed after {moment:?}");
        world.chiton(&["verify"]).ok();
        world.chiton(&["gc"]).ok();
        assert_eq!(layout::count(&world), records);
        world.bare(&format!("grep -r hush-hush {STORE}")).exits(1);
        world.chiton(&["undo", "--to", "0", "--yes"]).ok();
        assert_eq!(world.tree("kept"), before);
    }
    assert!(partial > 0, "no kill came in the middle of a compaction");
}
