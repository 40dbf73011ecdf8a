//! What belongs to the project, and not to one session.

use super::{AUTO, project};
use crate::harness::{Script, Server};

#[test]
fn undo_and_diff_name_the_session_that_has_a_change() {
    let world = project();
    world.inside("rm notes.txt").ok();
    let id = world.chiton(&["sessions", "--json"]).json()[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    world.inside("true").ok();
    world
        .chiton(&["undo", "--yes"])
        .ok()
        .says(&format!("has 1 file changed: chiton undo {id}"));
    assert_eq!(
        world
            .chiton(&["diff"])
            .ok()
            .says(&format!("chiton diff {id}"))
            .out,
        ""
    );
    world
        .terminal((100, 24), &["chiton", "undo", "--yes"])
        .shows(&id)
        .exits(0);
    assert!(!world.exists("notes.txt"));
    world
        .terminal((100, 24), &["chiton", "diff"])
        .shows("Use that session?")
        .press("y\r")
        .shows("-the only copy");
    let mut terminal = world.terminal((100, 24), &["chiton", "undo"]);
    terminal
        .shows("Use that session?")
        .press("y\r")
        .shows("Go ahead?")
        .press("y\r")
        .exits(0);
    assert!(world.exists("notes.txt"));
    world
        .chiton(&["undo", "--yes"])
        .ok()
        .says("nothing to undo")
        .lacks(&id);
}

#[test]
fn sessions_say_what_each_was_about_with_this_workspaces_first() {
    let world = project();
    let script = Script::default()
        .prompt("Fix the login.")
        .shell("touch a b; mkdir dist; touch dist/c")
        .prompt("More.");
    world.start(&script.argv(&world, AUTO)).wait().ok();
    world
        .bare("mkdir ~/other; cd ~/other; chiton run -- false")
        .exits(1);
    let listed = world.bare("cd src; chiton sessions").ok().out;
    let lines: Vec<_> = listed.lines().collect();
    assert!(
        ["exit 0", "2 files", "\"Fix the login.\""]
            .iter()
            .all(|part| lines[0].contains(part)),
        "{listed}"
    );
    assert!(lines[1].contains("exit 1"), "{listed}");
    world.chiton(&["undo", "--yes", "--path", "a"]).ok();
    let newest_first = world.chiton(&["sessions", "--json"]).json();
    assert_eq!(
        (
            &newest_first[1]["files_changed"],
            &newest_first[1]["prompt"]
        ),
        (&1.into(), &"Fix the login.".into())
    );
}

#[test]
fn a_resumed_conversation_shows_and_undoes_its_earlier_calls() {
    let world = project();
    let first = Script::resuming("talk")
        .prompt("Earlier work.")
        .shell("rm notes.txt")
        .shell("sed -i s/two/deux/ src/app.js");
    world.start(&first.argv(&world, AUTO)).wait().ok();
    world
        .start(
            &Script::resuming("another")
                .shell("touch unrelated")
                .argv(&world, AUTO),
        )
        .wait()
        .ok();
    let again = Script::resuming("talk")
        .pause("idle")
        .prompt("Go on.")
        .pause("told");
    let mut terminal = world.terminal((200, 50), &again.argv(&world, AUTO));
    terminal
        .shows("❯ Earlier work.")
        .shows("+const deux")
        .shows("── this session")
        .drops("unrelated");
    terminal
        .command("u")
        .shows("revert   src/app.js")
        .press("y")
        .shows("↶ #2");
    terminal
        .click("#1 Bash rm notes")
        .press("u")
        .shows("restore  notes.txt")
        .press("y")
        .shows("↶ #1");
    terminal
        .escape()
        .press("\r")
        .shows("told")
        .shows("(restored)");
    assert_eq!(
        world.bare("git status --short").out,
        "?? notes.txt\n?? unrelated\n"
    );
    world.chiton(&["verify"]).ok();
}

#[test]
fn a_resumed_conversation_keeps_its_untrusted_input() {
    let world = project();
    let server = Server::start();
    let host = server.host();
    let fetch = Script::resuming("talk").shell(&format!("curl -s {}", server.url("/page")));
    world
        .start(&fetch.argv(&world, &["--allow-host", &host]))
        .wait()
        .ok();
    for (conversation, is_planted) in [("talk", true), ("another", false)] {
        let write =
            Script::resuming(conversation).write(conversation, &format!("echo {conversation}"));
        world.start(&write.argv(&world, AUTO)).wait().ok();
        assert_eq!(
            world.chiton(&["why", "--json", conversation]).json()[0]["planted"],
            is_planted
        );
    }
    for session in world.chiton(&["sessions", "--json"]).json() {
        world
            .chiton(&["delete", "--yes", session["id"].as_str().unwrap()])
            .ok();
    }
    assert_eq!(
        world
            .tree(&format!("~/{}/notes", crate::harness::STORE))
            .len(),
        1
    );
}
