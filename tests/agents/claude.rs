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

/// Thirty calls that install, edit, test and commit.
fn feature_task(world: &World, registry: &Server) -> Vec<Step> {
    let shell = |commands: &[&str]| {
        commands
            .iter()
            .map(|command| Claude.shell(command))
            .collect::<Vec<_>>()
    };
    let read = |name: &str| Step::call("Read", json!({"file_path": world.path(name)}));
    let edit = |name: &str, old: &str, new: &str| {
        Step::call(
            "Edit",
            json!({"file_path": world.path(name), "old_string": old, "new_string": new}),
        )
    };
    let test = "require('node:test')('adds', () => require('assert').equal(require('../src/sum')(1, 2), 3))";
    let commit = "git commit -m \"$(cat <<'EOF'\nAdd `sum`\n\nWith a test.\nEOF\n)\"";
    [
        shell(&[
            "git status --short",
            "ls -la",
            "git log --oneline | head -5",
            "git checkout -b feature",
        ]),
        vec![read("package.json"), read("notes.txt")],
        shell(&[
            &format!("npm view --registry {} library version", registry.url("/")),
            "npm install --no-audit ./library",
            "mkdir -p src test",
        ]),
        vec![
            Claude.create(world, "src/sum.js", "module.exports = (a, b) => a - b"),
            Claude.create(world, "test/sum.js", test),
        ],
        shell(&[
            "npm test 2>&1 | tail -20",
            "node -e 'console.log(require(\"./src/sum\")(1, 2))'",
            "grep -rn module src",
        ]),
        vec![read("src/sum.js"), edit("src/sum.js", "a - b", "a + b")],
        shell(&[
            "npm test",
            "node --check src/sum.js",
            "echo node_modules > .gitignore",
        ]),
        vec![
            edit("notes.txt", "only copy", "only copy, now with sums"),
            Claude.create(world, "docs/sum.md", "Adds."),
        ],
        shell(&[
            "sed -i s/Adds/Sums/ docs/sum.md",
            "find . -name '*.js' -not -path './node_modules/*' | wc -l",
            "CI=1 timeout 60 npm test",
        ]),
        shell(&[
            "git diff --stat",
            "git add -A",
            "git status --short",
            commit,
            "git log -1 --stat",
            "cat docs/sum.md",
        ]),
    ]
    .concat()
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn a_feature_task_stays_within_its_budget_of_asks() {
    for (mode, budget) in [("auto", 3), ("review", 8)] {
        let mut world = project();
        let registry = Server::answering(None, |_| {
            Some((
                "application/json",
                json!({"name": "library", "versions": {}}).to_string(),
            ))
        });
        world.write(
            "package.json",
            r#"{"name": "app", "scripts": {"test": "node --test"}}"#,
        );
        world.write(
            "library/package.json",
            r#"{"name": "library", "version": "1.0.0"}"#,
        );
        let steps = feature_task(&world, &registry);
        assert_eq!(steps.len(), 30);
        let _model = Claude.log_in(&mut world, steps, json!({}));
        let mut session = world.start(&Claude.headless(&["--mode", mode, "--ask-timeout", "600"]));
        eventually("the task to end", || {
            for ask in world.chiton(&["pending", "--json"]).json() {
                world
                    .chiton(&["approve", ask["id"].as_str().unwrap(), "--pattern"])
                    .ok();
            }
            (!session.is_alive()).then_some(())
        });
        assert_calls(&world, 30, 0);
        world
            .bare("git log -1 --format=%s; git status -s; node --test")
            .ok()
            .prints("Add `sum`\n");
        let asks = world.events("ask");
        println!("{mode}: {} asks", asks.len());
        assert!(
            asks.len() <= budget && registry.connections() > 0,
            "{asks:#?}"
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
