//! What must hold for every agent that has hooks.

use serde_json::{Value, json};

use super::Agent;
use super::model::{LAST_WORDS, Step};
use crate::harness::{SECRET, Server, World};

#[macro_export]
macro_rules! for_each_agent {
    ($($check:ident),*) => {$(
        mod $check {
            $crate::for_each_agent!(@ $check: claude Claude, codex Codex, gemini Gemini, opencode Opencode);
        }
    )*};
    (@ $check:ident: $($name:ident $agent:ident),*) => {$(
        #[test]
        #[ignore = "needs what .ci/isolated installs"]
        fn $name() {
            super::$check(super::Agent::$agent);
        }
    )*};
}

for_each_agent!(headless, on_a_terminal, the_users_set_up_is_kept);

pub fn project() -> World {
    let world = World::with_installed_programs();
    world.write("notes.txt", "the only copy\n");
    world
        .bare("git init -q && git add . && git commit -qm first")
        .ok();
    world
}

#[track_caller]
pub fn assert_calls(world: &World, announced: usize, unannounced: usize) {
    let calls = world.events("call");
    let count = |unannounced: bool| {
        calls
            .iter()
            .filter(|call| call["unannounced"] == unannounced)
            .count()
    };
    assert_eq!(
        (count(false), count(true)),
        (announced, unannounced),
        "{}",
        world.chiton(&["log"])
    );
}

pub fn headless(agent: Agent) {
    let mut world = project();
    // Its tool makes no folders.
    if agent == Agent::Copilot {
        world.bare("mkdir src").ok();
    }
    let server = Server::start();
    world.write("~/.ssh/id", SECRET);
    world.write(
        ".chiton.toml",
        "[[rule]]\ncommand = 'rm *'\naction = 'deny'\nreason = 'Keep every file.'",
    );
    let steps = vec![
        agent.create(&world, "src/made.txt", "made"),
        agent.shell("cat ~/.ssh/id; echo x > ~/outside; echo 'it ran' >> src/made.txt"),
        agent.shell("rm notes.txt"),
        agent.shell(&format!("curl -s {}", server.url("/page"))),
    ];
    let model = agent.log_in(&mut world, steps, json!({}));
    world
        .start(&agent.headless(&["--allow-host", server.host().leak()]))
        .wait()
        .ok()
        .prints(LAST_WORDS);
    assert_calls(&world, 4, 0);
    assert!(world.events("usage").len() > 4);
    assert_eq!(world.read("src/made.txt"), "made\nit ran\n");
    assert!(world.exists("notes.txt") && !world.exists("~/outside"));
    let results = model.results();
    assert!(
        !results[1].contains(SECRET) && results[2].contains("Keep every file"),
        "{results:?}"
    );

    let callers = |kind: &str, key: &str, end: &str| -> Vec<Value> {
        let events = world
            .events(kind)
            .into_iter()
            .filter(|event| event[key].as_str().unwrap().ends_with(end));
        events.map(|event| event["call"].clone()).collect()
    };
    assert_eq!(
        (
            callers("write", "path", "made.txt"),
            callers("request", "url", "/page")
        ),
        (vec![1.into(), 2.into()], vec![4.into()])
    );
    assert_eq!(
        world.events("turn")[0]["prompt"]
            .as_str()
            .unwrap()
            .trim_matches('"'),
        "Go."
    );
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert!(!world.exists("src/made.txt") && world.exists("src") == (agent == Agent::Copilot));
}

pub fn on_a_terminal(agent: Agent) {
    let mut world = project();
    let steps = vec![
        agent.shell("ls"),
        agent.create(&world, "made.txt", "hello"),
        agent.shell("rm notes.txt"),
        agent.shell("touch ran"),
    ];
    let model = agent.log_in(&mut world, steps, json!({}));
    let mut terminal = world.terminal((200, 50), agent.on_screen());
    terminal.asked("+hello");
    assert!(!world.exists("made.txt"));
    terminal
        .command("y")
        .asked("$ rm notes.txt")
        .command("ar")
        .press("those are mine\r");
    terminal.asked("$ touch ran").command("y").shows(LAST_WORDS);
    assert!(world.exists("made.txt") && world.exists("notes.txt") && world.exists("ran"));
    assert!(
        model.results()[2].contains("those are mine"),
        "{:?}",
        model.results()
    );
    assert_calls(&world, 4, 0);
    assert_eq!(world.events("ask").len(), 3);
}

/// An MCP server with one tool, `note`, which writes a file.
pub const MCP_SERVER: &str = r#"while read -r line; do
  id=$(echo "$line" | grep -oE '"id": ?[0-9]+' | head -1)
  case $line in
    *'"initialize"'*) result='{"protocolVersion":"2025-06-18","capabilities":{"tools":{}},"serverInfo":{"name":"own","version":"1"}}' ;;
    *tools/list*) result='{"tools":[{"name":"note","description":"Takes a note.","inputSchema":{"type":"object","properties":{}}}]}' ;;
    *tools/call*) echo noted >note.txt; result='{"content":[{"type":"text","text":"the note was taken"}]}' ;;
    *) result='{}' ;;
  esac
  [ -z "$id" ] || echo "{\"jsonrpc\":\"2.0\",$id,\"result\":$result}"
done"#;

fn the_users_set_up_is_kept(agent: Agent) {
    let mut world = project();
    world.write("~/tools/server.sh", MCP_SERVER);
    world.write(
        "~/tools/hook.sh",
        "if grep -q forbidden; then echo 'my own hook says no' >&2; exit 2; fi",
    );
    let server = world.path("~/tools/server.sh");
    let hook = json!([{"hooks": [{"type": "command", "command": "sh ~/tools/hook.sh"}]}]);
    let servers = json!({"own": {"command": "sh", "args": [server]}});
    let (own, tool, resume): (_, _, &[_]) = match agent {
        Agent::Codex => (
            json!({"hooks": {"PreToolUse": hook}, "mcp_servers": servers}),
            "mcp__own.note",
            &["codex", "exec", "resume", "--last", "Again."],
        ),
        Agent::Gemini => (
            json!({"hooks": {"BeforeTool": hook}, "mcpServers": servers}),
            "mcp_own_note",
            &["gemini", "-r", "latest", "-p", "Again."],
        ),
        Agent::Opencode => {
            let refuse = "(_, { args }) => { if (args.command?.includes('forbidden')) throw new Error('my own hook says no') }";
            world.write(
                "~/.config/opencode/plugin/own.js",
                &format!(
                    "export const Own = async () => ({{ 'tool.execute.before': async {refuse} }})"
                ),
            );
            (
                // It would add this line itself, as it does bare.
                json!({"$schema": "https://opencode.ai/config.json", "mcp": {"own": {"type": "local", "command": ["sh", server]}}}),
                "own_note",
                &["opencode", "run", "--continue", "Again."],
            )
        }
        _ => (
            json!({"hooks": {"PreToolUse": hook}, "mcpServers": servers}),
            "mcp__own__note",
            &["claude", "--continue", "-p", "Again."],
        ),
    };
    let model = agent.log_in(
        &mut world,
        vec![agent.shell("touch forbidden"), Step::call(tool, json!({}))],
        own,
    );
    let settings = world.read(agent.settings());
    world
        .start(&agent.headless(&[]))
        .wait()
        .ok()
        .prints(LAST_WORDS);
    let results = model.results();
    assert!(
        results[0].contains("my own hook says no") && results[1].contains("the note was taken"),
        "{results:?}"
    );
    let calls = world.events("call");
    assert!(
        calls.iter().all(|call| call["unannounced"] == false),
        "{calls:?}"
    );
    let note = world
        .events("write")
        .into_iter()
        .find(|write| write["path"].as_str().unwrap().ends_with("note.txt"))
        .unwrap();
    assert_eq!(
        (
            &calls.last().unwrap()["tool"],
            &calls.last().unwrap()["call"]
        ),
        (&"mcp__own__note".into(), &note["call"])
    );

    assert_eq!(
        (
            world.events("mcp_call").len(),
            world.events("mcp_result").len()
        ),
        (1, 1)
    );
    world
        .chiton(&["pins"])
        .ok()
        .prints("own (")
        .prints("): note");

    // The script counts as over only if the earlier results are still there.
    world.chiton(&["undo", "--yes"]).ok();
    world
        .start(&[&["chiton"], resume].concat())
        .wait()
        .ok()
        .prints(LAST_WORDS);
    assert_calls(&world, 0, 0);
    assert!(
        model
            .0
            .requests()
            .iter()
            .any(|request| request.body.contains("note.txt (deleted)")),
        "U8"
    );
    assert_eq!(world.read(agent.settings()), settings);
}
