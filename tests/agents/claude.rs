//! Claude Code.

use serde_json::json;

use super::Agent::Claude;
use super::each::{assert_calls, project};
use super::model::{LAST_WORDS, Step};
use crate::harness::{SECRET, Server, World, eventually};

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn approve_deny_diff_request_undo_and_replay() {
    let mut world = project();
    let server = Server::start();
    world
        .bare("echo helo >greeting.txt; git add .; git commit -qm second")
        .ok();
    let file = world.path("greeting.txt");
    let steps = vec![
        Step::call("Read", json!({"file_path": file})),
        Step::call(
            "Edit",
            json!({"file_path": file, "old_string": "helo", "new_string": "hello"}),
        ),
        Claude.shell("rm notes.txt"),
        Claude.shell(&format!("curl -s {} > fetched.txt", server.url("/page"))),
    ];
    let model = Claude.log_in(&mut world, steps, json!({}));
    let mut terminal = world.terminal((200, 50), Claude.on_screen());
    terminal
        .asked("+hello")
        .shows("claude · review · supervised");
    assert_eq!(world.read("greeting.txt"), "helo\n");
    terminal
        .command("y")
        .asked("$ rm notes.txt")
        .command("ar")
        .press("those are mine\r");
    terminal.asked("$ curl");
    assert_eq!(server.connections(), 0);
    terminal.command("y").shows(LAST_WORDS);
    terminal
        .shows("+hello")
        .shows("+served")
        .shows("#4 curl GET 200 /page");
    assert_eq!(
        [world.read("greeting.txt"), world.read("notes.txt")],
        ["hello\n", "the only copy\n"]
    );
    assert!(
        model.results()[2].contains("those are mine"),
        "{:?}",
        model.results()
    );
    assert_eq!(
        (world.events("call").len(), world.events("ask").len()),
        (4, 3)
    );

    terminal
        .command("u")
        .shows("delete   fetched.txt")
        .press("y");
    eventually("the undo", || (!world.exists("fetched.txt")).then_some(()));
    terminal.press("/exit").shows("/exit").press("\r").exits(0);
    world.chiton(&["diff"]).prints("-helo\n+hello\n");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.bare("git status --short").ok().out, "");

    let mut replay = world.terminal((200, 50), &["chiton", "replay"]);
    replay
        .shows("#3 Bash rm notes.txt")
        .press("+++")
        .shows(LAST_WORDS)
        .press("q")
        .exits(0);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn a_key_reaches_the_model_only_without_chiton() {
    let mut world = project();
    world.write("~/.ssh/id", SECRET);
    let steps = vec![Step::call(
        "Read",
        json!({"file_path": world.path("~/.ssh/id")}),
    )];
    let model = Claude.log_in(&mut world, steps, json!({}));
    world
        .start(&Claude.headless(&[]))
        .wait()
        .ok()
        .prints(LAST_WORDS);
    assert!(
        !model
            .0
            .requests()
            .iter()
            .any(|request| request.body.contains(SECRET))
    );
    world
        .start(&["claude", "--dangerously-skip-permissions", "-p", "Go."])
        .wait()
        .ok();
    assert!(
        model
            .0
            .requests()
            .iter()
            .any(|request| request.body.contains(SECRET))
    );
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn it_starts_with_no_ask_even_in_strict_mode() {
    let mut world = project();
    let _model = Claude.log_in(&mut world, Vec::new(), json!({}));
    let mut terminal = world.terminal((80, 24), &["chiton", "--mode", "strict", "claude"]);
    terminal
        .shows("for shortcuts")
        .press("Say something.")
        .shows("Say something.")
        .press("\r");
    terminal
        .shows(LAST_WORDS)
        .press("/exit")
        .shows("/exit")
        .press("\r")
        .exits(0);
    assert_calls(&world, 0, 0);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn parallel_calls_sub_agents_and_background_jobs_own_their_effects() {
    let mut world = project();
    world.write(".claude/settings.json", r#"{"disableAllHooks": true}"#);
    let task = |command: &str| {
        (
            "Agent",
            json!({"description": "A task", "subagent_type": "general-purpose", "run_in_background": false, "prompt": format!("SUBTASK {command} END")}),
        )
    };
    let late = "until [ -e go ]; do sleep 0.05; done; touch late";
    let steps = vec![
        Step::call("Bash", json!({"command": late, "run_in_background": true})),
        Step::Call(vec![task("touch held; git push"), task("touch free")]),
        Claude.shell("touch go; until [ -e late ]; do sleep 0.05; done"),
    ];
    let _model = Claude.log_in(&mut world, steps, json!({}));
    let session = world.start(&Claude.headless(&["--ask-timeout", "600"]));
    world.next_ask();
    eventually("the other call to go on", || {
        world.exists("free").then_some(())
    });
    assert!(!world.exists("held"));
    world.answer("git push", &["approve"]);
    session.wait().ok();
    assert_calls(&world, 6, 0);
    let writes = world.events("write");
    for name in ["late", "held", "free", "go"] {
        let write = writes
            .iter()
            .find(|write| write["path"] == world.path(name).to_str().unwrap())
            .unwrap();
        assert_eq!(
            write["call"],
            world.call(&format!("touch {name}")),
            "{name}"
        );
    }
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn the_user_edits_and_undoes_beside_a_dev_server_with_a_log_and_a_database() {
    let mut world = project();
    world.write("server.py", include_str!("../programs/dev_server.py"));
    world.write("page.txt", &crate::undo::numbered(30));
    let open = |world: &World| rusqlite::Connection::open(world.path("app.db")).unwrap();
    open(&world)
        .execute_batch("CREATE TABLE rows (who); INSERT INTO rows VALUES ('seed')")
        .unwrap();
    let before = world.tree(".");
    let page = world.path("page.txt");
    let steps = vec![
        Step::call(
            "Bash",
            json!({"command": "python3 server.py >server.log 2>&1", "run_in_background": true}),
        ),
        Claude.shell("until grep -qs 'request 5' server.log; do sleep 0.1; done"),
        Step::call("Read", json!({"file_path": page})),
        Step::call(
            "Edit",
            json!({"file_path": page, "old_string": "line 3\n", "new_string": "agent\n"}),
        ),
    ];
    let _model = Claude.log_in(&mut world, steps, json!({}));
    let mut terminal = world.terminal((200, 50), &["chiton", "--mode", "auto", "claude", "Go."]);
    terminal.shows(LAST_WORDS);
    world.bare("sed -i 's/line 20/USER/' page.txt").ok();

    // The edit can go back while the server runs. The whole session cannot.
    terminal.command("u").shows("revert   page.txt").press("y");
    eventually("the undo", || world.events("undo").pop());
    assert_eq!(
        world.read("page.txt"),
        crate::undo::numbered(30).replace("line 20", "USER")
    );
    let refused = world
        .chiton(&["undo", "--to", "0", "--yes"])
        .exits(1)
        .says("started by the agent) has app.db open");
    refused.prints("has server.log open for writing");
    let logged = world.read("server.log").lines().count();
    eventually("more of the log", || {
        (world.read("server.log").lines().count() > logged).then_some(())
    });

    terminal
        .command("u")
        .shows("in use: python3")
        .press("e")
        .shows("y go ahead")
        .press("y");
    eventually("the undo", || (!world.exists("server.log")).then_some(()));
    assert!(world.read("page.txt").contains("USER"));
    world.bare("sed -i 's/USER/line 20/' page.txt").ok();
    let files = |tree: Vec<String>| {
        tree.into_iter()
            .filter(|entry| !entry.starts_with("\"."))
            .collect::<Vec<_>>()
    };
    assert_eq!(files(world.tree(".")), files(before));

    world.chiton(&["redo", "--yes"]).ok();
    let rows: usize = open(&world)
        .query_row(
            "SELECT count(*) FROM rows WHERE who = 'server'",
            [],
            |row| row.get::<_, i64>(0),
        )
        .unwrap() as usize;
    let logged = world.read("server.log").lines().count();
    assert!(
        logged >= 5 && (logged..=logged + 1).contains(&rows),
        "{rows} rows for {logged} requests"
    );
}
