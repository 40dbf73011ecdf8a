//! Claude Code.

use serde_json::{Value, json};

use super::model::{LAST_WORDS, Model};
use crate::harness::{SECRET, Server, World, eventually};

fn log_in(world: &mut World, steps: Vec<(&'static str, Value)>) -> Model {
    let model = Model::start(steps);
    world.set("ANTHROPIC_BASE_URL", model.0.url(""));
    world.set("ANTHROPIC_AUTH_TOKEN", "dummy");
    let projects = json!({world.workspace.to_str().unwrap(): {"hasTrustDialogAccepted": true}});
    world.write("~/.claude.json", &json!({"hasCompletedOnboarding": true, "projects": projects}).to_string());
    model
}

fn bash(command: &str) -> (&'static str, Value) {
    ("Bash", json!({"command": command}))
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn approve_deny_diff_request_undo_and_replay() {
    let (mut world, server) = (World::with_installed_programs(), Server::start());
    world.write("greeting.txt", "helo\n");
    world.write("notes.txt", "the only copy\n");
    world.bare("git init -q && git add . && git commit -qm first").ok();
    let file = world.path("greeting.txt");
    let model = log_in(
        &mut world,
        vec![
            ("Read", json!({"file_path": file})),
            ("Edit", json!({"file_path": file, "old_string": "helo", "new_string": "hello"})),
            bash("rm notes.txt"),
            bash(&format!("curl -s {} > fetched.txt", server.url("/page"))),
        ],
    );
    let mut terminal = world.terminal((200, 50), &["chiton", "claude", "Fix the greeting."]);
    terminal.asked("+hello").shows("claude · review · supervised");
    assert_eq!(world.read("greeting.txt"), "helo\n");
    terminal.command("y").asked("$ rm notes.txt").command("ar").press("those are mine\r");
    terminal.asked("$ curl");
    assert_eq!(server.connections(), 0);
    terminal.command("y").shows(LAST_WORDS);
    terminal.shows("+hello").shows("+served").shows(&format!("#4    GET 200 {}", server.url("/page")));
    assert_eq!([world.read("greeting.txt"), world.read("notes.txt")], ["hello\n", "the only copy\n"]);
    assert!(model.results()[2].contains("those are mine"), "{:?}", model.results());
    assert_eq!((world.events("call").len(), world.events("ask").len()), (4, 3));

    terminal.command("u").shows("delete   fetched.txt").press("y");
    eventually("the undo", || (!world.exists("fetched.txt")).then_some(()));
    terminal.press("/exit").shows("/exit").press("\r").exits(0);
    world.chiton(&["diff"]).prints("-helo\n+hello\n");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.bare("git status --short").ok().out, "");

    let mut replay = world.terminal((200, 50), &["chiton", "replay"]);
    replay.shows("#3 Bash rm notes.txt denied").press("+++").shows(LAST_WORDS).press("q").exits(0);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn headless_calls_stay_inside_the_sandbox() {
    let mut world = World::with_installed_programs();
    world.write("~/.ssh/id", SECRET);
    let (made, key) = (world.path("src/made.txt"), world.path("~/.ssh/id"));
    let model = log_in(
        &mut world,
        vec![
            ("Write", json!({"file_path": made, "content": "made\n"})),
            ("Read", json!({"file_path": key})),
            bash("cat ~/.ssh/id; echo x > ~/outside; echo ran >> src/made.txt"),
        ],
    );
    world.chiton(&["claude", "-p", "Go."]).ok().prints(LAST_WORDS);
    assert_eq!((world.read("src/made.txt").as_str(), world.exists("~/outside")), ("made\nran\n", false));
    assert!(!model.0.requests().iter().any(|request| request.body.contains(SECRET)));
    assert!(world.events("call").iter().all(|call| call["unannounced"] == false));

    world.start(&["claude", "--dangerously-skip-permissions", "-p", "Go."]).wait().ok();
    assert!(
        world.exists("~/outside") && model.0.requests().iter().any(|request| request.body.contains(SECRET))
    );
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn it_starts_with_no_ask_even_in_strict_mode() {
    let mut world = World::with_installed_programs();
    world.bare("git init -q").ok();
    let _model = log_in(&mut world, Vec::new());
    let mut terminal = world.terminal((80, 24), &["chiton", "--mode", "strict", "claude"]);
    terminal.shows("bypass permissions").press("Say something.").shows("Say something.").press("\r");
    terminal.shows(LAST_WORDS).press("/exit").shows("/exit").press("\r").exits(0);
    assert_eq!(world.events("call"), Vec::<Value>::new());
}
