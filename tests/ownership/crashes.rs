//! What changed once the sandbox was dead is the user's.

use rustix::process::{Pid, Signal};

use super::bytes::project;
use super::{Puppet, append, undo_all};
use crate::harness::{STORE, World, eventually};
use crate::undo::numbered;

/// Waits for the keeper's report, which no chiton command has read yet.
fn crash(agent: Puppet, world: &World) {
    agent.crash();
    let is_written = || {
        world
            .bare(&format!("test -s ~/{STORE}/run/recovery/*.report"))
            .status
            == Some(0)
    };
    eventually("the keeper's report", || is_written().then_some(()));
}

#[test]
fn edits_after_a_crash_stay_and_the_agents_go() {
    for edit in [
        "sed -i '1i USER' f",
        "(echo USER; cat f) >../draft; cat ../draft >f",
    ] {
        let world = project();
        let mut agent = Puppet::start(&world);
        agent.run("exec 3>>f; echo agent >&3");
        crash(agent, &world);
        world.bare(&format!("{edit}; chiton gc")).ok();
        undo_all(&world).ok().lacks("cannot tell");
        assert_eq!(world.read("f"), format!("USER\n{}", numbered(30)), "{edit}");
    }
}

#[test]
fn an_edit_that_chiton_had_not_heard_of_when_it_died_stays() {
    for order in ["exec 3>>f 4>>f; echo agent >&3", "echo agent >>f"] {
        for edit in ["echo USER >>f", "sed -i '$a USER' f"] {
            let world = project();
            let mut agent = Puppet::start(&world);
            agent.run(order);
            agent.session.stop();
            world.bare(edit).ok();
            agent.crash();
            world.chiton(&["diff"]).ok().prints("+agent");
            undo_all(&world);
            assert!(world.read("f").ends_with("USER\n"), "{order}; {edit}");
        }
    }
}

#[test]
fn with_the_keeper_killed_too_a_later_edit_is_left() {
    let world = project();
    world.write("untouched since", "old\n");
    let mut agent = Puppet::start(&world);
    agent.run("exec 3>>f 4>>'untouched since'; echo agent >&3; echo agent >&4; echo keeper $PPID; sleep 0.5");
    let keeper = Pid::from_raw(agent.session.line("keeper ").parse().unwrap()).unwrap();
    agent.session.stop();
    rustix::process::kill_process(keeper, Signal::KILL).unwrap();
    agent.crash();
    world.bare("sleep 0.05").ok();
    append(&world, "f", "USER");
    undo_all(&world).ok().prints("f stays as it is");
    assert_eq!(
        [world.read("f"), world.read("untouched since")],
        [numbered(30) + "agent\nUSER\n", "old\n".into()]
    );
}

#[test]
fn a_scan_after_a_crash_leaves_what_changed_later_even_when_fixed_at_launch() {
    let world = project();
    world.write("../notes/mine", "USER");
    let session = world.attended(
        &["--backend", "static"],
        "echo agent >made; echo ready; sleep 600",
    );
    session.line("ready");
    session.signal(Signal::KILL);
    session.wait();
    eventually("the report", || {
        world
            .bare(&format!("test -s ~/{STORE}/run/recovery/*.report"))
            .status
            .filter(|s| *s == 0)
    });
    world
        .bare("sleep 0.05; echo USER >>f; mv ../notes notes")
        .ok();
    undo_all(&world).ok().prints("may be yours");
    assert_eq!(
        (world.read("f"), world.exists("made")),
        (numbered(30) + "USER\n", false)
    );
    assert_eq!(world.read("notes/mine"), "USER");
}

#[test]
fn an_interrupted_undo_is_finished_around_what_the_user_has_changed_or_opened_since() {
    let world = World::new();
    for n in 0..400 {
        world.write(&format!("f{n:03}"), &numbered(30));
    }
    let open = |name| rusqlite::Connection::open(world.path(name)).unwrap();
    open("z.db")
        .execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE rows (who)")
        .unwrap();
    world.bare("cp z.db ../next.db").ok();
    open("../next.db")
        .execute("INSERT INTO rows VALUES ('agent')", [])
        .unwrap();
    world
        .inside_with(
            &["--read", "../next.db"],
            "sed -i 1s/^/agent/ f*; cp ../next.db z.db",
        )
        .ok();
    // The kill has to land between the first file and the last few.
    eventually("a kill in the middle", || {
        let mut undo = world.start(&["chiton", "undo", "--to", "0", "--yes"]);
        while undo.is_alive() && world.read("f000").starts_with("agent") {}
        drop(undo);
        let is_halfway = world.read("f390").starts_with("agent");
        if !is_halfway {
            world.chiton(&["redo", "--yes"]).ok();
        }
        is_halfway.then_some(())
    });
    append(&world, "f398", "USER");
    let mut held = std::fs::File::options()
        .append(true)
        .open(world.path("f399"))
        .unwrap();
    let database = open("z.db");
    database
        .execute("INSERT INTO rows VALUES ('user')", [])
        .unwrap();
    world
        .chiton(&["log"])
        .ok()
        .says("but for what has been changed or opened since")
        .says("f398")
        .says("z.db");
    std::io::Write::write_all(&mut held, b"USER\n").unwrap();
    drop((held, database));
    assert_eq!(world.read("f397"), numbered(30));
    let rows = open("z.db").query_row("SELECT group_concat(who) FROM rows", [], |row| {
        row.get::<_, String>(0)
    });
    assert_eq!(rows.unwrap(), "agent,user");
    world
        .chiton(&[
            "undo", "--to", "0", "--path", "f398", "--path", "f399", "--yes",
        ])
        .ok();
    assert_eq!(
        [world.read("f398"), world.read("f399")],
        [(); 2].map(|()| numbered(30) + "USER\n")
    );
}
