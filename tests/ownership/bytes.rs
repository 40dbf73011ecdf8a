//! Whose bytes are whose, while the session lives.

use std::os::unix::fs::PermissionsExt;

use rustix::process::Signal;

use super::{Puppet, append, undo_all};
use crate::harness::{World, eventually};
use crate::undo::numbered;

pub fn project() -> World {
    let world = World::new();
    world.write("f", &numbered(30));
    world
}

fn await_write(world: &World) {
    eventually("a write event", || world.events("write").pop());
}

#[test]
fn an_edit_after_several_descriptors_closed_at_once_is_the_users() {
    let world = project();
    let mut agent = Puppet::start(&world);
    agent.run("/bin/echo agent >>f 2>>f 3>>f");
    await_write(&world);
    std::fs::write(world.path("f"), format!("USER\n{}", world.read("f"))).unwrap();
    agent.end();
    world.chiton(&["diff"]).ok().prints("+agent").lacks("USER");
    undo_all(&world).ok();
    assert_eq!(world.read("f"), format!("USER\n{}", numbered(30)));
}

#[test]
fn another_inode_at_the_path_is_the_users() {
    let world = project();
    let mut agent = Puppet::start(&world);
    agent.run("exec 3>>f; echo agent >&3");
    world.bare("sed -i '1i USER' f").ok();
    await_write(&world);
    agent.run("echo lost with the old inode >&3");
    // The agent holds no file that undo would replace.
    undo_all(&world).ok().lacks("cannot tell");
    assert_eq!(world.read("f"), format!("USER\n{}", numbered(30)));
}

#[test]
fn writes_follow_a_file_that_the_user_renames() {
    let world = project();
    let mut agent = Puppet::start(&world);
    agent.run("exec 3>>f");
    world.bare("mv f g; chiton log").ok();
    agent.run("echo agent >&3");
    agent.end();
    undo_all(&world).ok().prints("revert   g");
    assert_eq!((world.read("g"), world.exists("f")), (numbered(30), false));
}

#[test]
fn an_edit_between_two_writes_of_one_call_stays() {
    let world = project();
    let mut agent = Puppet::start(&world);
    let mut kept = numbered(30);
    for round in 0..5 {
        agent.run(&format!("echo agent {round} >>f; : <f"));
        let line = format!("USER {round}\n");
        kept.insert_str(0, &line);
        world.write("draft", &(line + &world.read("f")));
        std::fs::rename(world.path("draft"), world.path("f")).unwrap();
    }
    agent.end();
    undo_all(&world).ok();
    assert_eq!(world.read("f"), kept);
}

#[test]
fn a_file_that_both_wrote_is_said_to_be_so_and_stays_unless_it_is_named() {
    for (open, close) in [
        ("exec 3>>f", "exec 3>&-"),
        ("exec 3>>f 4>>f 5>>f", "exec 3>&- 4>&- 5>&-"),
        ("exec 3>>f", ":"),
    ] {
        let world = project();
        let mut agent = Puppet::start(&world);
        agent.run(&format!("touch other; {open}; echo agent >&3"));
        // Two opens in a row, which inotify would report as one.
        agent.session.stop();
        world.bare("exec 3>>f 4<f 4<&-; echo USER >&3").ok();
        agent.session.signal(Signal::CONT);
        agent.run(&format!("/bin/true; echo more >&3; {close}"));
        agent.end();
        let both = numbered(30) + "agent\nUSER\nmore\n";
        world
            .chiton(&["diff"])
            .ok()
            .says("f may hold edits of yours");
        world.chiton(&["log"]).prints("may have written f: ");
        world
            .chiton(&["export", "--format", "html"])
            .prints("f may hold edits of yours");
        undo_all(&world)
            .ok()
            .prints("f stays as it is")
            .prints("cannot tell")
            .says("done, but for f");
        assert_eq!(
            (world.read("f"), world.exists("other")),
            (both.clone(), false),
            "{open}"
        );
        world
            .chiton(&["undo", "--yes"])
            .ok()
            .says("nothing to undo");
        world
            .chiton(&["undo", "--to", "0", "--path", ".", "--yes"])
            .ok();
        assert_eq!(world.read("f"), both);
        world
            .chiton(&["undo", "--to", "0", "--path", "f", "--yes"])
            .ok()
            .prints("any edit of yours");
        assert_eq!(world.read("f"), numbered(30));
        world.chiton(&["redo", "--yes"]).ok();
        assert_eq!(world.read("f"), both);
    }
}

#[test]
fn what_was_moved_from_a_name_that_is_now_shared_stays_where_it_went() {
    let world = project();
    let mut agent = Puppet::start(&world);
    agent.run("mv f g");
    agent.run("/bin/echo later | tee -a g; exec 3>>f; echo agent >&3");
    append(&world, "f", "USER");
    agent.run("echo more >&3");
    agent.end();
    undo_all(&world)
        .ok()
        .prints("f stays as it is")
        .prints("g goes back only in part: it holds what was moved from f");
    assert_eq!(
        [world.read("f"), world.read("g")],
        ["agent\nUSER\nmore\n".into(), numbered(30)]
    );
    world
        .chiton(&["undo", "--to", "0", "--path", "f", "--path", "g", "--yes"])
        .ok();
    assert_eq!((world.read("f"), world.exists("g")), (numbered(30), false));
}

#[test]
fn a_file_that_the_user_had_open_first_is_shared() {
    let world = project();
    let mut users = std::fs::File::options()
        .append(true)
        .open(world.path("f"))
        .unwrap();
    let mut agent = Puppet::start(&world);
    agent.run("exec 3>>f; echo agent >&3");
    std::io::Write::write_all(&mut users, b"USER\n").unwrap();
    agent.end();
    drop(users);
    undo_all(&world).ok().prints("cannot tell");
    assert_eq!(world.read("f"), numbered(30) + "agent\nUSER\n");
}

#[test]
fn the_users_bytes_come_back_when_the_agent_moves_or_deletes_a_shared_file() {
    for (order, name) in [
        ("mv f g", "g"),
        ("exec 3>&- 4>&-; mv f g", "f"),
        ("rm f", "f"),
        ("sed -i 1d f", "f"),
    ] {
        let world = project();
        let mut agent = Puppet::start(&world);
        agent.run("exec 3>>f 4>>f; echo agent >&3");
        append(&world, "f", "USER");
        agent.run(order);
        agent.end();
        undo_all(&world).ok().prints("cannot tell");
        assert_eq!(world.read(name), numbered(30) + "agent\nUSER\n", "{order}");
    }
}

#[test]
fn readers_and_a_change_of_mode_make_no_file_shared() {
    let world = project();
    let mut agent = Puppet::start(&world);
    agent.run("exec 3>>f 4>>f; echo agent >&3");
    let _tail = std::fs::File::open(world.path("f")).unwrap();
    world.bare("cat f; chmod 755 f; chiton log").ok();
    agent.run("cat f; exec 4>&-; /bin/echo more >>f");
    agent.end();
    undo_all(&world).ok().lacks("cannot tell");
    let mode = world.path("f").metadata().unwrap().permissions().mode() & 0o777;
    assert_eq!((world.read("f"), mode), (numbered(30), 0o755));
}

#[test]
fn a_touch_neither_ends_the_agents_write_nor_loses_it() {
    let world = project();
    let mut agent = Puppet::start(&world);
    agent.run("exec 3>>f; echo early >&3");
    world.bare("touch f; chiton log").ok();
    agent.run("echo late >&3");
    agent.end();
    world.chiton(&["diff"]).prints("+early\n+late\n");
    world
        .chiton(&["undo", "--to", "0", "--path", "f", "--yes"])
        .ok();
    assert_eq!(world.read("f"), numbered(30));
}

#[test]
fn parallel_writers_leave_a_record_that_goes_back_and_forth() {
    for writers in [
        "for i in 1 2; do (for j in $(seq 200); do echo $i$j >>f; done) & done; wait",
        "for i in 1 2 3; do (exec 3>>f; for j in $(seq 3000); do echo $i$j >&3; done) & /bin/true; done; wait",
        "(for i in 1 2; do for j in $(seq 200); do echo $i$j >>f; done & done; wait); :",
    ] {
        let world = project();
        world.inside(writers).ok();
        let after = world.read("f");
        let added = world
            .chiton(&["diff"])
            .out
            .lines()
            .filter(|line| line.starts_with('+'))
            .count()
            - 1;
        assert_eq!(added, after.lines().count() - 30, "{writers}");
        for to in (0..world.events("call").len()).rev() {
            world
                .chiton(&["undo", "--to", &to.to_string(), "--yes"])
                .ok()
                .lacks("cannot tell");
        }
        assert_eq!(world.read("f"), numbered(30), "{writers}");
        while world.chiton(&["redo", "--yes"]).status == Some(0) {}
        assert_eq!(world.read("f"), after, "{writers}");
    }
}

#[test]
fn undo_to_a_call_takes_along_what_an_earlier_call_wrote_in_between() {
    let world = project();
    let mut agent = Puppet::start(&world);
    agent.run("mkfifo $TMPDIR/go; (echo one >>f; read <$TMPDIR/go; echo three >>f) & until grep -q one f; do :; done");
    agent.run("sh -c 'echo two >>f'; echo >$TMPDIR/go; wait");
    agent.end();
    let to = world.call("echo two").as_u64().unwrap() - 1;
    world
        .chiton(&["undo", "--to", &to.to_string(), "--yes"])
        .ok()
        .prints("was still writing f");
    assert_eq!(world.read("f"), numbered(30) + "one\n");
}

#[test]
fn when_the_event_queue_overflows_only_files_written_meanwhile_are_in_doubt() {
    let world = project();
    world.write("quiet", "old\n");
    let mut agent = Puppet::start(&world);
    agent.run("exec 3>>f 4>>quiet; echo agent >&3; echo agent >&4; sleep 0.1");
    world.chiton(&["log"]).ok();
    agent.session.stop();
    let queue: usize = std::fs::read_to_string("/proc/sys/fs/inotify/max_queued_events")
        .unwrap()
        .trim()
        .parse()
        .unwrap();
    for n in 0..=queue {
        std::fs::File::create(world.path(["noise", "more noise"][n % 2])).unwrap();
    }
    append(&world, "f", "USER");
    agent.session.signal(Signal::CONT);
    agent.end();
    undo_all(&world).ok().prints("f stays as it is");
    assert_eq!(
        [world.read("f"), world.read("quiet")],
        [numbered(30) + "agent\nUSER\n", "old\n".into()]
    );
}

#[test]
fn the_byte_budget_counts_until_the_agents_last_descriptor_closes_and_no_longer() {
    let world = project();
    let mut agent = Puppet::with(&world, &["--max-written", "1MiB"]);
    agent.run("/bin/echo agent >>f 2>>f 3>>f; exec 3>>log; sleep 0.1");
    append(&world, "f", &"the user's ".repeat(300_000));
    world.bare("touch log").ok();
    agent.run("sleep 0.3");
    assert_eq!(world.events("finding").len(), 0);
    agent.send("head -c 3000000 /dev/zero >&3");
    world.answer("1.0 MiB written", &["deny"]);
}

#[test]
fn the_users_file_comes_back_with_the_agents_folder_that_it_was_deleted_in() {
    let world = World::new();
    let mut agent = Puppet::start(&world);
    agent.run("mkdir -p d/e; touch d/agents");
    world.write("d/e/mine", "USER");
    agent.run("rm -r d");
    agent.end();
    undo_all(&world).ok();
    assert_eq!(
        (world.read("d/e/mine"), world.exists("d/agents")),
        ("USER".into(), false)
    );
}

#[test]
fn a_reader_does_not_make_a_file_that_arrived_open_shared() {
    let world = project();
    let mut agent = Puppet::start(&world);
    agent.run("exec 3>>$TMPDIR/t; echo agent >&3; mv $TMPDIR/t new; echo more >&3");
    let _reader = std::fs::File::open(world.path("new")).unwrap();
    agent.run("exec 3>&-");
    agent.end();
    undo_all(&world).ok().lacks("cannot tell");
    assert!(!world.exists("new"));
}

#[test]
fn undo_to_is_exact_after_an_undo_that_had_nothing_to_change() {
    let world = project();
    world.write("d/c", "kept\n");
    let start = world.tree(".");
    world.inside("mv d e; mv e d; true").ok();
    world.chiton(&["undo", "--yes", "--call", "1"]).ok();
    assert_eq!(world.tree("."), start);
    undo_all(&world).ok();
    assert_eq!(world.tree("."), start);
}
