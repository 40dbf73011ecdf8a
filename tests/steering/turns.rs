//! Turns: trusting one, its summary, and its diff and undo.

use super::{AUTO, REVIEW, project};
use crate::harness::{Script, Server};

const FOR_TURN: &[&str] = &["approve", "--for", "turn"];

#[test]
fn trust_lasts_to_the_end_of_the_turn_and_goes_as_far_as_auto() {
    for mode in ["review", "strict"] {
        let world = project();
        let first = Script::default()
            .prompt("one")
            .shell("touch a")
            .write("b", "x")
            .shell("git push")
            .shell("rm a");
        let script = first
            .stop()
            .shell("touch c")
            .prompt("two")
            .shell("touch d")
            .prompt("three")
            .shell("touch e");
        let session = world.start(&script.argv(&world, &["--mode", mode]));
        world.answer("touch a", FOR_TURN);
        world.answer("git push", &["deny"]);
        world.answer("touch c", &["deny"]);
        world.answer("touch d", FOR_TURN);
        world.answer("touch e", &["deny"]);
        session.wait().ok();
        assert_eq!(
            ["a", "b", "c", "d", "e"].map(|name| world.exists(name)),
            [false, true, false, true, false]
        );
        world
            .chiton(&["log"])
            .prints("you allowed it for this turn")
            .prints("allowed: you trusted this turn");
    }
}

#[test]
fn trust_lets_waiting_calls_go_but_opens_nothing_that_they_name() {
    let world = project();
    world.write("~/private", "mine");
    let session = world.attended(
        REVIEW,
        "cp ~/private copy & until [ -e go ]; do :; done; touch a; wait",
    );
    world.next_ask();
    world.write("go", "");
    let second = crate::harness::eventually("two asks", || {
        world.chiton(&["pending", "--json"]).json().get(1).cloned()
    });
    world
        .chiton(&[FOR_TURN, &[second["id"].as_str().unwrap()]].concat())
        .ok();
    world.answer("read ~/private", &["deny"]);
    session.wait();
    assert_eq!([world.exists("a"), world.exists("copy")], [true, false]);
}

#[test]
fn with_no_hooks_each_typed_line_is_a_turn() {
    let world = project();
    let mut terminal = world.terminal((100, 24), &["chiton", "bash", "--norc"]);
    terminal
        .shows("bash-")
        .press("touch a; mkdir b; echo fin$?\r")
        .asked("touch a")
        .command("A");
    terminal
        .shows("fin0")
        .shows("turn trusted")
        .press("touch c\r")
        .asked("touch c")
        .drops("turn trusted");
    assert!(world.exists("b"));
}

#[test]
fn the_summary_says_what_changed_and_its_keys_review_and_undo_the_turn() {
    let world = project();
    let server = Server::start();
    let host = server.host();
    world.config("rule = [{command = 'git commit *', action = 'deny'}]");
    let script = Script::default()
        .prompt("first")
        .write("kept", "x")
        .stop()
        .prompt("second");
    let script = script
        .shell("rm notes.txt; sed -i s/two/deux/ src/app.js")
        .shell(&format!("curl -s {}", server.url("/")));
    let argv = script
        .shell("git commit -am x")
        .stop()
        .pause("idle")
        .argv(&world, &["--mode", "auto", "--allow-host", &host]);
    let mut terminal = world.terminal((200, 50), &argv);
    terminal
        .shows("Turn 2 is over")
        .shows("│ lost notes.txt")
        .shows("2 files changed: notes.txt, src/app.js");
    terminal
        .shows(&format!("sent to {host}"))
        .shows("denied git commit -am x")
        .shows("v review turn  U undo turn");
    terminal
        .resize((80, 24))
        .shows("Turn 2 is over: lost notes.txt · ")
        .shows("v review turn");
    terminal
        .command("v")
        .shows("Diffs · turn · 2 files")
        .shows("+const deux")
        .escape();
    terminal
        .command("U")
        .shows("restore  notes.txt")
        .press("y")
        .shows("done.")
        .drops("work lost");
    assert!(world.exists("notes.txt") && world.exists("kept"));
}

#[test]
fn diff_and_undo_take_a_turn_which_no_notification_begins() {
    let world = project();
    let notification = "<task-notification>\n<task-id>b1</task-id>\n</task-notification>";
    let script = Script::default()
        .prompt("one")
        .write("a", "1\n")
        .stop()
        .prompt(notification)
        .write("b", "2\n");
    let script = script.prompt("nothing").prompt("three").write("c", "3\n");
    world.start(&script.argv(&world, AUTO)).wait().ok();
    assert_eq!(world.events("turn").len(), 3);
    let stat = world.chiton(&["diff", "--turn", "1", "--stat"]).ok().out;
    assert_eq!(stat, "a  +1 new\nb  +1 new\n2 files changed +2\n");
    for command in ["diff", "undo"] {
        world
            .chiton(&[command, "--turn", "4"])
            .exits(1)
            .says("the session has 3 turns");
    }
    world
        .chiton(&["undo", "--turn", "2", "--yes"])
        .ok()
        .says("nothing to undo");
    world.chiton(&["undo", "--turn", "1", "--yes"]).ok();
    assert_eq!(
        ["a", "b", "c"].map(|name| world.exists(name)),
        [false, false, true]
    );
}
