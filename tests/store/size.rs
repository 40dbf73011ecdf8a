//! What large, sparse and many files cost, and what happens at the budget.

use super::layout::{self, disk_usage};
use super::{STORE, noise};
use crate::harness::World;

const MIB: u64 = 1 << 20;

fn content_bytes(world: &World) -> u64 {
    disk_usage(world, &format!("{STORE}/blobs"))
}

#[test]
fn a_growing_file_costs_what_changed() {
    let world = World::new();
    world
        .bare("head -c 8M /dev/urandom >log; cp log ~/first")
        .ok();
    // Each `tee` is a call, while the shell keeps the file open.
    world
        .inside("exec 3>>log; for n in $(seq 20); do echo line $n | tee -a log; done")
        .ok();
    for _ in 0..5 {
        world.inside("echo more >>log").ok();
    }
    assert!(content_bytes(&world) < 15 * MIB);
    world.bare("cp log ~/last").ok();
    world.chiton(&["gc"]).ok();
    world.chiton(&["verify"]).ok();
    for session in world.chiton(&["sessions", "--json"]).json() {
        let id = session["id"].as_str().unwrap();
        world.chiton(&["undo", id, "--to", "0", "--yes"]).ok();
    }
    world.bare("cmp log ~/first").ok();
}

#[test]
fn a_file_that_does_not_fit_whole_is_stored_if_its_new_chunks_do() {
    let world = World::new();
    world.config("[store]\nmax_size = '14 MiB'");
    world.bare("head -c 8M /dev/urandom >log").ok();
    world.inside("echo one >>log").ok();
    world.chiton(&["log"]).ok().lacks("not kept");
    let before = layout::count(&world);
    world.bare("head -c 8M /dev/urandom >other").ok();
    world.inside("echo two >>other").fails();
    assert_eq!(layout::count(&world), before, "a refusal stores nothing");
}

#[test]
fn many_new_files_ask_once_their_records_fill_the_budget() {
    let world = World::new();
    world.config("[store]\nmax_size = '2 MiB'");
    world
        .inside("for n in $(seq 20000); do : >$n || exit 1; done")
        .fails()
        .says("change files with no way to undo it");
    assert!(disk_usage(&world, STORE) < 8 * MIB);
    world.config("[store]\nmax_size = '100 KiB'");
    world.inside(": >one; mkdir two").ok();
}

#[test]
fn gc_counts_events_and_reports_what_du_does() {
    let world = World::new();
    world.inside("seq 6000 | xargs mkdir").ok();
    world.inside("seq 6000 | xargs rmdir").ok();
    world.inside("echo new >file").ok();
    let before = disk_usage(&world, STORE);
    let said = world.chiton(&["gc"]).ok().out;
    let (_, size) = said.split_once("takes ").unwrap();
    let (mebibytes, _) = size.split_once(" MiB").unwrap();
    let measured = disk_usage(&world, STORE) as f64 / MIB as f64;
    let error = mebibytes.parse::<f64>().unwrap() - measured;
    assert!(error.abs() < 0.5, "{said}, and du says {measured}");

    world.config("[store]\nmax_size = '1 MiB'");
    world.chiton(&["gc"]).ok().prints("holds 1 session");
    let after = disk_usage(&world, STORE);
    assert!(before > 4 * MIB && after < MIB, "{before}, then {after}");
    world.chiton(&["verify"]).ok();
}

#[test]
fn a_sparse_file_keeps_its_holes() {
    for (size, script) in [("2G", "rm disk"), ("200M", "echo x >disk")] {
        let world = World::new();
        world.config("[store]\nmax_size = '50 MiB'");
        let make = |name: &str| {
            let write = format!("seq 9999 | dd of={name} bs=1M seek=100 conv=notrunc");
            format!("echo start >{name}; truncate -s {size} {name}; {write}")
        };
        world.bare(&make("disk")).ok();
        world.bare(&make("~/copy")).ok();
        world.inside(script).ok();
        assert!(content_bytes(&world) < MIB);
        world.chiton(&["gc"]).ok();
        assert!(content_bytes(&world) < MIB && layout::loose(&world).is_empty());
        world.chiton(&["undo", "--yes"]).ok();
        assert!(disk_usage(&world, "disk") < MIB);
        world.bare("cmp disk ~/copy").ok();
    }
}

#[test]
fn one_runaway_file_asks_before_it_costs_older_sessions_their_undo() {
    let world = World::new();
    world.config("[store]\nmax_size = '40 MiB'");
    world.write("precious", &noise(0, 1 << 20));
    let older = world.inside("rm precious; printf $CHITON_SESSION").ok().out;
    // This makes `gc` run at the end of the next session.
    let long_ago = "UPDATE usage SET swept = '2001-01-01T00:00:00Z'";
    world.database().execute_batch(long_ago).unwrap();
    world
        .inside("for n in $(seq 20); do dd if=/dev/urandom of=dump bs=1M count=5 || exit 1; done")
        .fails()
        .says("change dump with no way to undo it")
        .lacks("old session");
    world
        .chiton(&["log"])
        .ok()
        .prints("a tenth of store.max_size");
    world.chiton(&["gc"]).ok().prints("holds 2 sessions");
    world.chiton(&["undo", &older, "--yes"]).ok();
    assert!(world.read("precious") == noise(0, 1 << 20));
}

/// Runs `script` as root, with the store on a disk of its own. `fill` leaves that with no byte free.
fn on_a_small_disk(world: &World, script: &str) {
    let start = "set -ex; mkdir ~/.local; mount -t tmpfs -o size=48m small ~/.local
        fill() { cat /dev/zero >>~/.local/filler || test $(stat -fc %a ~/.local) = 0; }
        session() { chiton run -- bash -c \"$1; printf \\$CHITON_SESSION\"; }
        free() { echo $(($(stat -fc '%a * %S' ~/.local) >> 20)); }";
    let script = format!("{start}\n{script}");
    world
        .start(&["unshare", "--mount", "bash", "-c", &script])
        .wait()
        .ok();
}

#[test]
#[ignore = "needs root"]
fn with_no_byte_free_undo_delete_and_gc_work() {
    let world = World::of_root();
    world.write("notes", "one\n2\n3\n4\n5\n");
    world.write("small.toml", "[store]\nmax_age_days = 0");
    on_a_small_disk(
        &world,
        "session 'head -c 3M /dev/urandom >old'
        many=$(session 'mkdir many; cd many; seq 12000 | xargs mkdir')
        session 'sed -i s/one/two/ notes'
        echo mine >>notes
        fill; chiton run -- true 2>~/said && exit 1; grep 'chiton gc' ~/said
        fill; chiton sessions; fill; chiton log
        fill; chiton undo --yes
        fill; chiton delete $many --yes; test $(free) -ge 3
        mkdir -p ~/.config/chiton; mv small.toml ~/.config/chiton/config.toml
        fill; chiton gc; test $(free) -ge 2
        chiton verify; session true",
    );
    assert_eq!(world.read("notes"), "one\n2\n3\n4\n5\nmine\n");
}

#[test]
#[ignore = "needs root"]
fn with_no_room_to_copy_a_pack_its_dead_content_still_goes() {
    on_a_small_disk(
        &World::of_root(),
        "first=$(session 'head -c 9M /dev/urandom >kept; head -c 9M /dev/urandom >dead; echo hush-hush >a')
        cp kept ~/copy; session 'rm kept'
        fill; chiton delete $first --yes; test $(free) -ge 8
        grep -r hush-hush ~/.local && exit 1
        chiton undo --yes; cmp kept ~/copy; chiton verify",
    );
}
