//! Asks without a screen: `pending`, `approve`, `deny`, and the three modes.

use crate::harness::{Server, World};

const REVIEW: [&str; 2] = ["--mode", "review"];

#[test]
fn a_command_waits_until_it_is_approved() {
    let world = World::new();
    let session = world.attended(&REVIEW, "touch made; echo status $?");
    let ask = world.next_ask();
    assert_eq!(ask["summary"], "touch made");
    world
        .chiton(&["pending"])
        .prints(ask["id"].as_str().unwrap())
        .prints("touch made");
    assert!(!world.exists("made"));
    world.answer("touch made", &["approve"]);
    session.wait().ok().prints("status 0");
    assert!(world.exists("made"));
    let decision = &world.events("decision")[0];
    assert_eq!(
        (&decision["action"], &decision["by"]),
        (&"allow".into(), &"user".into())
    );
    world
        .chiton(&["approve", ask["id"].as_str().unwrap()])
        .exits(1)
        .says("no ask");
}

#[test]
fn a_denied_command_does_not_run_and_hears_why() {
    let world = World::new();
    world.write("kept", "x");
    let session = world.attended(&REVIEW, "rm kept 2>&1; echo status $?");
    world.answer("rm kept", &["deny", "--reason", "I need that file"]);
    session
        .wait()
        .prints("I need that file")
        .prints("status 126");
    assert!(world.exists("kept"));
    assert_eq!(world.denials()[0]["reason"], "I need that file");
}

#[test]
fn once_asks_again_and_for_the_session_does_not() {
    let world = World::new();
    let session = world.attended(&REVIEW, "for i in 1 2 3 4; do touch made; done");
    world.answer("touch made", &["approve"]);
    world.answer("touch made", &["approve", "--for", "session"]);
    session.wait().ok();
    assert_eq!(
        (world.events("ask").len(), world.events("call").len()),
        (2, 4)
    );
}

#[test]
fn an_approval_covers_the_calls_whole_process_tree() {
    let world = World::new();
    world.write("build.sh", "mkdir out; touch out/a; sh -c 'cp out/a out/b'");
    let session = world.attended(&REVIEW, "sh build.sh; :");
    world.answer("sh build.sh", &["approve"]);
    session.wait().ok();
    assert!(world.exists("out/b"));
    assert_eq!(world.events("call").len(), 1);
}

#[test]
fn with_nobody_to_answer_ask_means_deny() {
    let world = World::new();
    for flags in [&REVIEW[..], &["--mode", "review", "--ask-timeout", "0.2"]] {
        world
            .inside_with(flags, "touch made; echo x >also")
            .fails()
            .says("denied: touch made");
        assert!(!world.exists("made") && !world.exists("also"));
        assert!(
            world
                .denials()
                .iter()
                .all(|denial| denial["by"] == "timeout")
        );
    }
}

#[test]
fn each_mode_asks_for_its_own_share() {
    let world = World::new();
    world.write("file", "content");
    for (mode, reads, writes) in [
        ("strict", false, false),
        ("review", true, false),
        ("auto", true, true),
    ] {
        let ran = world.inside_with(
            &["--mode", mode],
            "cat file; touch made; touch ~/outside; :",
        );
        assert_eq!(
            (ran.out == "content", world.exists("made")),
            (reads, writes),
            "{mode}: {ran}"
        );
        assert!(!world.exists("~/outside"), "{mode}");
    }
}

#[test]
fn a_host_is_reached_only_once_it_is_allowed() {
    let world = World::new();
    let server = Server::start();
    let fetch = format!("curl -sf {}; :", server.url("/page?token=hush"));
    let session = world.attended(&[], &fetch);
    world.answer(&server.host(), &["deny"]);
    session.wait().lacks("served");
    assert_eq!(server.connections(), 0);

    let session = world.attended(&[], &fetch);
    world.answer(&server.host(), &["approve"]);
    session.wait().prints("served");
    assert_eq!(server.paths(), ["/page?token=hush"]);
    let request = &world.events("request")[0];
    assert_eq!(
        (&request["method"], &request["call"]),
        (&"GET".into(), &world.call("curl"))
    );
    assert_eq!(world.events("connect")[0]["port"], server.port);
    world
        .chiton(&["log", "--json"])
        .prints("token=REDACTED")
        .lacks("hush");
    world.chiton(&["sessions", "--json"]).lacks("hush");
}

#[test]
fn a_resolved_name_must_still_be_allowed() {
    let world = World::new();
    let server = Server::start();
    let host = format!("api.example.test:{}", server.port);
    let (resolve, fetch) = (
        ["--resolve", "api.example.test=127.0.0.1"],
        format!("curl -s http://{host}/"),
    );
    world
        .inside_with(&resolve, &fetch)
        .prints("chiton denied")
        .says(&format!("--allow-host {host}"));
    assert_eq!(server.connections(), 0);
    let allowed = [&resolve[..], &["--allow-host", &host]].concat();
    world.inside_with(&allowed, &fetch).prints("served");
    world
        .inside_with(&allowed, &format!("{fetch} --proxytunnel"))
        .prints("served");
}

#[test]
fn a_decision_has_a_code_for_its_reason() {
    let world = World::new();
    world.write("~/diary", "words");
    world.write("~/.ssh/id_ed25519", "key");
    world.inside("cat ~/diary ~/.ssh/id_ed25519; true").ok();
    let codes: Vec<_> = world
        .denials()
        .iter()
        .map(|denial| denial["code"].clone())
        .collect();
    assert_eq!(codes, ["outside", "hidden"]);
}
