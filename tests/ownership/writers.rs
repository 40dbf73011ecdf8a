//! Undo beside a process that is still writing.

use super::bytes::project;
use super::{Puppet, undo_all};
use crate::harness::eventually;
use crate::undo::numbered;

#[test]
fn undo_changes_nothing_while_the_agent_writes_and_names_the_process() {
    for (holder, program) in [("sleep 600 3>>f &", "sleep"), ("mapper f &", "mapper")] {
        let world = project();
        let mut agent = Puppet::start(&world);
        let pid = agent.run(&format!("touch other; echo agent >>f; {holder}"));
        agent.run(&format!(
            "until grep -qs {program} /proc/$!/comm && grep -qs -e sleep -e /f$ /proc/$!/maps; do :; done"
        ));
        let before = world.tree(".");
        let named = format!("{program} (pid {pid}, started by the agent) has f open for writing");
        undo_all(&world)
            .exits(1)
            .says("nothing was changed")
            .says(&named);
        world
            .chiton(&["undo", "--to", "0", "--dry-run"])
            .exits(1)
            .prints(&named);
        assert_eq!(world.tree("."), before);
        world.chiton(&["undo", "--path", "other", "--yes"]).ok();
        agent.run("kill $!; wait");
        undo_all(&world).ok();
        assert_eq!(world.read("f"), numbered(30));
    }
}

#[test]
fn undo_redo_and_a_merge_wait_for_the_users_own_program() {
    let world = project();
    let hold = || {
        let holder = world.start(&["bash", "-c", "exec 3>>f; echo holding; exec sleep 600"]);
        holder.line("holding");
        holder
    };
    let refused_then_done = |command: &[&str]| {
        let holder = hold();
        let before = world.read("f");
        world
            .chiton(command)
            .exits(1)
            .says(&format!("(pid {}) has f open for writing", holder.pid()));
        assert_eq!(world.read("f"), before);
        drop(holder);
        let _reader = std::fs::File::open(world.path("f")).unwrap();
        world.chiton(command).ok();
        assert_ne!(world.read("f"), before);
    };
    world.inside("echo agent >>f").ok();
    refused_then_done(&["undo", "--yes"]);
    refused_then_done(&["redo", "--yes"]);
    world.inside_with(&["--fork"], "echo forked >>f").ok();
    refused_then_done(&["fork", "merge", "--yes"]);
}

#[test]
fn the_screen_offers_to_end_a_writer_only_if_it_is_the_agents() {
    let world = project();
    let script = "(trap '' TERM; echo agent; exec sleep 600) >>f & until [ -n \"$(grep agent f)\" ]; do :; done; echo ready; read";
    let mut terminal = world.terminal(
        (200, 50),
        &["chiton", "--mode", "auto", "bash", "-c", script],
    );
    terminal
        .shows("ready")
        .command("u")
        .shows("started by the agent) has f open")
        .shows("e end what the agent started");
    let holder = world.start(&["bash", "-c", "exec 3>>f; echo holding; exec sleep 600"]);
    holder.line("holding");
    terminal
        .press("y")
        .press("e")
        .shows(&format!("(pid {}) has f open", holder.pid()))
        .shows("Esc close");
    let mut holder = holder;
    assert!(holder.is_alive());
    drop(holder);
    terminal
        .press("q")
        .command("u")
        .shows("y go ahead")
        .press("y");
    eventually("the undo", || world.events("undo").pop());
}
