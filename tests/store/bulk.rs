//! Work on many files at once: large renames, bursts, formatters and very deep trees.

use rustix::process::Signal;

use crate::harness::World;

/// More than a rename saves before it goes ahead.
const LARGE_FOLDER: &str = "mkdir -p old/{a,b,c}; for n in $(seq 150); do for d in a b c; do echo $d$n >old/$d/$n.txt; done; done";

fn is_undone_and_redone(world: &World, before: &[String], what: &str) {
    let after = world.tree(".");
    assert_ne!(after, before, "{what}");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.tree("."), before, "{what}");
    world.chiton(&["redo", "--yes"]).ok();
    assert_eq!(world.tree("."), after, "{what}");
}

#[test]
fn a_large_rename_is_recorded_whole_whatever_follows_it() {
    for next in [
        "true",
        "echo more >>new/c/150.txt; rm new/a/1.txt; chmod 600 new/b/7.txt",
        "mv new newer; mv newer/a a",
        "mv new old; echo more >>old/c/9.txt",
        "mkdir -p old/c; echo again >old/c/150.txt",
        "rm -r new",
    ] {
        let world = World::new();
        world.bare(LARGE_FOLDER).ok();
        world
            .bare("ln -s a/1.txt old/link; ln old/b/1.txt old/twin")
            .ok();
        let before = world.tree(".");
        // Unlike `mv`, it does not fall back on a copy.
        let rename = "perl -e 'rename q(old), q(new) or die $!'";
        world.inside(&format!("{rename} && {{ {next}; }}")).ok();
        is_undone_and_redone(&world, &before, next);
    }
}

#[test]
fn a_large_rename_outlives_a_kill_just_after_it() {
    let world = World::new();
    world.bare(LARGE_FOLDER).ok();
    let before = world.tree(".");
    let session = world.attended(&[], "mv old new; echo moved; sleep 600");
    session.line("moved");
    session.signal(Signal::KILL);
    session.wait();
    is_undone_and_redone(&world, &before, "killed");
}

#[test]
fn a_large_rename_takes_no_guarded_file_along_unasked() {
    for (config, guarded) in [
        ("", "old/c/.env"),
        ("[files]\nprotect = ['new/c/arrives']", "old/c/arrives"),
        (
            "[[rule]]\naction = 'deny'\npath = 'old/c/kept'",
            "old/c/kept",
        ),
    ] {
        let world = World::new();
        world.config(config);
        world.bare(LARGE_FOLDER).ok();
        world.write(guarded, "TOKEN=dummy\n");
        let rename = "perl -e 'rename q(old), q(new) or die $!'";
        // After EXDEV, `mv` copies, and the file is then a draft.
        let error = if config.contains("protect") {
            "cross-device"
        } else {
            "Permission denied"
        };
        world.inside(rename).fails().says(error);
        assert!(world.exists(guarded) && !world.exists("new"), "{guarded}");
        world.bare(rename).ok();
    }
}

#[test]
fn the_users_edit_of_a_file_in_a_burst_is_never_undone() {
    let world = World::new();
    let script = "for n in $(seq 400); do echo agent >$n.txt; [ $n != 200 ] || echo half; done";
    let session = world.attended(&[], script);
    session.line("half");
    let mut append = std::fs::File::options();
    for n in 150..=200 {
        let file = append.append(true).open(world.path(&format!("{n}.txt")));
        std::io::Write::write_all(&mut file.unwrap(), b"user\n").unwrap();
    }
    session.wait().ok();
    // It leaves the files that it cannot tell, and refuses if one has changed since its record.
    let undo = world.chiton(&["undo", "--to", "0", "--yes"]);
    assert!(
        matches!(undo.status, Some(0 | 1)) && format!("{undo}").contains("150.txt"),
        "{undo}"
    );
    for n in 150..=200 {
        assert!(world.read(&format!("{n}.txt")).contains("user"), "{n}");
    }
    assert_eq!(world.events("write").len(), 400);
    world.chiton(&["undo", "--to", "0", "--yes", "--path", "400.txt"]);
    assert!(!world.exists("400.txt"));
}

#[test]
fn the_users_edit_in_a_large_folder_that_was_just_renamed_is_kept() {
    let world = World::new();
    world
        .bare("mkdir old; cd old; seq 3000 | split -l 1 -da 4")
        .ok();
    let session = world.attended(&[], "mv old new; echo moved");
    session.line("moved");
    world.write("new/x2999", "user\n");
    session.wait().ok();
    let undo = world.chiton(&["undo", "--to", "0", "--yes"]);
    let place = if undo.status == Some(0) && world.exists("old/x2999") && !world.exists("new/x2999")
    {
        "old"
    } else {
        "new"
    };
    assert!(matches!(undo.status, Some(0 | 1)), "{undo}");
    assert_eq!(world.read(&format!("{place}/x2999")), "user\n", "{undo}");
}

#[test]
fn a_formatter_is_undone_and_no_guarded_neighbour_reaches_the_store() {
    let world = World::new();
    world
        .bare("mkdir lib; for n in $(seq 40); do echo old lib $n >lib/$n.rs; done")
        .ok();
    world.config("[files]\nhide = ['lib/hidden.rs']");
    world.write("lib/hidden.rs", "hidden code\n");
    let before = world.tree(".");
    world
        .inside("for n in $(seq 39); do echo new >lib/$n.rs; done")
        .ok();
    let is_stored = |content: &str| {
        let hash = blake3::hash(content.as_bytes());
        let database = world.database();
        let query = database.prepare("SELECT 1 FROM contents WHERE hash = ?");
        query.unwrap().exists([hash.as_bytes()]).unwrap()
    };
    assert!(is_stored("old lib 40\n"), "nothing was stored ahead");
    assert!(!is_stored("hidden code\n"));
    assert_eq!(world.events("write").len(), 39);
    is_undone_and_redone(&world, &before, "formatted");
}

/// Goes down to a folder whose path is half as long again as PATH_MAX.
const DESCEND: &str =
    "name=$(printf %0200d 0); for n in $(seq 30); do mkdir -p $name; cd -P $name; done";

#[test]
fn paths_beyond_path_max_are_saved_and_restored() {
    let world = World::new();
    let deep = |script: &str| format!("set -e; {DESCEND}; {script}");
    let listing = || {
        let list = "find . -printf '%P %m\\n' | sort; cat ./*.txt";
        world.bare(&deep(list)).ok().out
    };
    world
        .bare(&deep(
            "for n in a b c d; do echo $n >$n.txt; done; echo A=dummy >.env",
        ))
        .ok();
    let before = listing();
    let work = "cat a.txt; echo more >>a.txt; rm b.txt; mv c.txt moved.txt; chmod 600 d.txt
        mkdir folder; echo new >folder/new; mv folder renamed; cat .env || echo refused";
    world.inside(&deep(work)).ok().prints("a\nrefused\n");
    let after = listing();
    assert!(after.contains("renamed/new") && after.contains("more"));
    world.chiton(&["diff"]).ok().prints("+more");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(listing(), before);
    world.chiton(&["redo", "--yes"]).ok();
    assert_eq!(listing(), after);
}
