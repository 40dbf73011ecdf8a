//! A call that runs on trial, and is then kept or taken back.

use super::{REVIEW, project};
use crate::harness::{Script, Server, World, eventually};

const TRY: &[&str] = &["approve", "--try"];
const VERDICT: &str = "has run on trial";
const WORK: &str = "rm notes.txt; sed -i s/two/deux/ src/app.js; mkdir new; echo x >new/file";

#[test]
fn its_effects_are_shown_before_the_model_hears_and_a_no_takes_them_back() {
    let world = project();
    let before = world.tree(".");
    let session = world.start(
        &Script::default()
            .shell(WORK)
            .raw("echo heard")
            .argv(&world, REVIEW),
    );
    assert_eq!(world.answer("rm notes", TRY)["can_try"], true);
    let verdict = world.next_ask();
    assert!(!world.exists("notes.txt") && !session.so_far().out.contains("heard"));
    let effects = [
        "lost: notes.txt, of which git has no copy",
        "new/file  +1 new",
        "notes.txt  -1 deleted",
        "src/app.js  +1 -1",
    ];
    assert_eq!(verdict["effects"], serde_json::json!(effects));
    world.chiton(&["pending"]).prints("| +const deux = 2;");
    let id = verdict["id"].as_str().unwrap();
    world
        .chiton(&["approve", id, "--try"])
        .exits(1)
        .says("tried already");
    world
        .chiton(&["deny", id, "--reason", "Those are my notes."])
        .ok();
    assert_eq!(world.tree("."), before);
    session
        .wait()
        .ok()
        .prints("The reason: Those are my notes.")
        .prints("heard");
    world.chiton(&["log"]).prints("[undone]");
    world.chiton(&["verify"]).ok();
}

#[test]
fn a_yes_keeps_it_and_the_next_call_asks_again() {
    let world = project();
    let session = world.start(
        &Script::default()
            .shell(WORK)
            .write("other", "x")
            .argv(&world, REVIEW),
    );
    world.answer("rm notes", TRY);
    world.answer(VERDICT, &["approve"]);
    world.answer("other", TRY);
    world.answer(VERDICT, &["deny"]);
    session.wait().ok();
    assert_eq!(
        ["new/file", "notes.txt", "other"].map(|name| world.exists(name)),
        [true, false, false]
    );
}

#[test]
fn what_undo_cannot_reverse_is_held_even_where_a_rule_allows_it() {
    let world = project();
    let server = Server::start();
    world
        .bare("git init -q --bare remote.git; mkdir data; echo mine >data/big")
        .ok();
    world.config("rule = [{command = 'git push remote.git main', action = 'allow'}]\n[files]\nunversioned = ['data']");
    world.write("~/outside", "mine");
    let command = format!(
        "curl -s {}; git push remote.git main; rm data/big; cp notes.txt ~/outside; touch made",
        server.url("/")
    );
    let host = server.host();
    let argv = Script::default()
        .shell(&command)
        .argv(&world, &["--mode", "review", "--allow-host", &host]);
    let reached = || {
        let pushed = world
            .bare("git -C remote.git rev-parse -q --verify main")
            .status
            == Some(0);
        [
            server.connections() > 0,
            pushed,
            !world.exists("data/big"),
            world.read("~/outside") != "mine",
        ]
    };
    let session = world.start(&argv);
    world.answer("curl", TRY);
    for about in [
        "undo could not take this back",
        "undo cannot reverse",
        "write data/big",
        "write ~/outside",
    ] {
        let ask = world.next_ask();
        world
            .chiton(&["approve", "--try", ask["id"].as_str().unwrap()])
            .exits(1)
            .says("cannot be tried");
        world.answer(about, &["deny"]);
    }
    let effects = world.answer(VERDICT, &["approve"])["effects"].to_string();
    session.wait().ok();
    for line in [
        &format!("tried to connect to {host}"),
        "git push",
        "made  new",
    ] {
        assert!(effects.contains(line), "{effects}");
    }
    assert_eq!(reached(), [false; 4]);

    let session = world.start(&argv);
    world.answer("curl", &["approve"]);
    session.wait().ok();
    assert_eq!(reached(), [true; 4]);
}

#[test]
fn with_no_hooks_its_exit_is_held_and_the_reason_is_its_error() {
    // A child, a child with its output open, the launched command itself, and the command that replaces it.
    for script in [
        "rm notes.txt; cat notes.txt",
        "seq 3 >notes.txt; cat notes.txt",
        "echo x >notes.txt; cat notes.txt; :",
        "exec 3>notes.txt",
        "exec cp src/app.js notes.txt",
    ] {
        let world = project();
        let session = world.attended(REVIEW, &format!("({script}) 2>&1 | cat; :"));
        world.answer("notes.txt", TRY);
        world.answer(VERDICT, &["deny", "--reason", "Not that."]);
        let ran = session.wait();
        assert_eq!(world.read("notes.txt"), "the only copy\n", "{script}");
        assert!(
            ran.out.contains("Not that.") || ran.err.contains("Not that."),
            "{script}: {ran}"
        );

        let session = world.attended(REVIEW, script);
        world.answer("notes.txt", TRY);
        world.answer(VERDICT, &["deny"]);
        let ran = session.wait();
        assert_eq!(world.read("notes.txt"), "the only copy\n", "{script}");
        assert_eq!(
            ran.out.contains("only copy"),
            script.contains("cat"),
            "{script}: {ran}"
        );
    }
}

#[test]
fn a_background_job_is_ended_with_its_trial() {
    let world = project();
    let job = "while :; do echo tick >>ticks; sleep 0.05; done";
    let script = Script::default().background(job, "ticks").raw("wait");
    let session = world.start(&script.argv(&world, REVIEW));
    world.answer("tick", TRY);
    world.answer("still running", &["deny"]);
    session.wait().ok().prints("took it back");
    assert!(!world.exists("ticks"));
}

#[test]
fn what_nobody_keeps_goes_back() {
    for ending in ["kill", "timeout"] {
        let world = project();
        let mut argv = Script::default().shell(WORK).argv(&world, REVIEW);
        if ending == "timeout" {
            argv[5] = "4";
        }
        let session = world.start(&argv);
        world.answer("rm notes", TRY);
        eventually("the run", || world.exists("new/file").then_some(()));
        if ending == "kill" {
            world.next_ask();
            world.chiton(&["kill"]).ok();
        }
        session.wait();
        assert!(
            world.exists("notes.txt") && !world.exists("new"),
            "{ending}"
        );
    }
}

#[test]
fn a_conflict_with_the_users_edit_leaves_the_ask_open() {
    let world = project();
    let session = world.start(&Script::default().shell(WORK).argv(&world, REVIEW));
    world.answer("rm notes", TRY);
    let id = world.next_ask()["id"].as_str().unwrap().to_owned();
    world.bare("sed -i s/deux/zwei/ src/app.js").ok();
    world
        .chiton(&["deny", &id])
        .exits(1)
        .says("conflict in src/app.js");
    world.chiton(&["approve", &id]).ok();
    session.wait().ok();
    assert!(world.read("src/app.js").contains("zwei"));
}

#[test]
fn no_trial_is_offered_when_fixed_at_launch() {
    let world = World::new();
    let argv = Script::default()
        .shell("touch a")
        .argv(&world, &["--mode", "review", "--backend", "static"]);
    let _session = world.start(&argv);
    let ask = world.next_ask();
    world
        .chiton(&["approve", "--try", ask["id"].as_str().unwrap()])
        .exits(1)
        .says("only the supervised");
    assert!(!world.exists("a"));
}

#[test]
fn one_key_tries_it_and_the_screen_shows_its_diff() {
    let world = project();
    let script = Script::default().shell(WORK).pause("idle");
    let mut terminal = world.terminal((80, 24), &script.argv(&world, REVIEW));
    terminal
        .asked("rm notes")
        .command("T")
        .tried("lost: notes.txt");
    terminal
        .command("a")
        .press("G")
        .shows("+const deux")
        .press("n")
        .shows("take it back")
        .press("no\r");
    terminal.shows("idle");
    assert!(world.exists("notes.txt"));
}

#[test]
fn a_push_that_is_the_whole_command_is_held_too() {
    let world = project();
    world.bare("git init -q --bare ~/remote.git").ok();
    let script = Script::default().shell("git push ../remote.git HEAD");
    let session = world.start(&script.argv(&world, &["--mode", "review"]));
    world.answer("git push", &["approve", "--try"]);
    assert_eq!(
        world.answer("git push", &["deny"])["effects"],
        serde_json::Value::Null
    );
    world.answer("on trial", &["deny"]);
    session.wait().ok();
    assert_eq!(world.bare("git ls-remote ~/remote.git").out, "");
}
