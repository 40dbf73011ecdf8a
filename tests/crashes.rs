//! chiton is killed at random moments, and nothing is lost.

use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use rustix::process::Signal;

use crate::harness::{Running, World};
use crate::undo::numbered;

const WORK: &str =
    "rm -r gone; for file in kept/*; do echo more >>$file; done; mv kept moved; chmod 700 moved
    sed -i s/line/row/ moved/1*; mkdir made; cp moved/* made; ln -s made link";

fn project() -> World {
    let world = World::new();
    for n in 0..24 {
        world.write(
            &format!("{}/{n}", ["gone", "kept"][n % 2]),
            &numbered(10 * n),
        );
    }
    world
}

/// Fifty seeded fractions of how long the work takes on this machine.
fn moments(work: impl FnOnce()) -> Vec<Duration> {
    let began = Instant::now();
    work();
    let whole = began.elapsed();
    let mut runner = TestRunner::new(crate::fidelity::config());
    (0..50)
        .map(|_| whole.mul_f64((0.0..1.0_f64).new_tree(&mut runner).unwrap().current()))
        .collect()
}

fn kill_after(running: Running, moment: Duration) {
    std::thread::sleep(moment);
    running.signal(Signal::KILL);
    running.wait();
}

#[test]
fn killed_while_recording_it_can_undo_all_that_happened() {
    let measured = project();
    let mut partial = 0;
    for moment in moments(|| drop(measured.inside(WORK).ok())) {
        let world = project();
        let before = world.tree(".");
        kill_after(world.start(&["chiton", "bash", "-c", WORK]), moment);
        partial += usize::from(world.tree(".") != before && !world.exists("link"));
        world.chiton(&["undo", "--to", "0", "--yes"]);
        assert_eq!(world.tree("."), before, "killed after {moment:?}");
    }
    assert!(partial > 0, "no kill came in the middle of the work");
}

#[test]
fn killed_while_restoring_it_ends_up_with_one_tree_or_the_other() {
    let world = project();
    let before = world.tree(".");
    world.inside(WORK).ok();
    let after = world.tree(".");
    let undo = ["chiton", "undo", "--to", "0", "--yes"];
    let redo = ["chiton", "redo", "--yes"];
    let mut partial = 0;
    let moments = moments(|| drop(world.start(&undo).wait().ok()));
    // The writing is about a tenth of a restore, so fifty kills can all miss it.
    for (count, moment) in moments.into_iter().cycle().take(500).enumerate() {
        if count >= 50 && partial > 0 {
            break;
        }
        kill_after(
            world.start(if world.tree(".") == before {
                &redo
            } else {
                &undo
            }),
            moment,
        );
        partial += usize::from(![&before, &after].contains(&&world.tree(".")));
        let is_undone = world.events("undo").len() > world.events("redo").len();
        assert_eq!(
            &world.tree("."),
            if is_undone { &before } else { &after },
            "killed after {moment:?}"
        );
    }
    assert!(partial > 0, "no kill came in the middle of a restore");
}
