//! Tool calls: those of a real agent, and the hook and the gateway alone.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::World;
use crate::model::{Model, Step};
use crate::rounds::{compare, median, peers, report, scaled, time, words};

pub fn claude() {
    let mut world = World::with_installed_programs();
    let shell = |command: &str| Step::call("Bash", json!({"command": command}));
    let steps = (0..scaled(5)).flat_map(|n| {
        let file = world.path(&format!("part{n}.js"));
        [
            shell("git status --short"),
            Step::call(
                "Write",
                json!({"file_path": file, "content": "console.log(1 - 2)\n"}),
            ),
            Step::call("Read", json!({"file_path": file})),
            Step::call(
                "Edit",
                json!({"file_path": file, "old_string": "-", "new_string": "+"}),
            ),
            shell(&format!(
                "node part{n}.js && grep -rn console . --include '*.js'"
            )),
            shell(&format!(
                "git add part{n}.js && git commit -qm 'Add part {n}'"
            )),
        ]
    });
    let model = Model::start(None, steps.collect());
    world.set("ANTHROPIC_BASE_URL", model.0.url(""));
    world.set("ANTHROPIC_AUTH_TOKEN", "dummy-4f9a7c21e8b35d60");
    // With no network, its other requests would fail at different speeds.
    world.set("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1");
    world.write("~/.claude.json", r#"{"hasCompletedOnboarding": true}"#);
    world.write("~/.claude/settings.json", "{}");
    let peers = peers(
        &world,
        &["~/.claude", "~/.claude.json"],
        Some(&model.0.host()),
    );
    compare(
        &format!("a task of {} calls in Claude Code", scaled(30)),
        7,
        &peers,
        |peer| {
            world.bare("rm -rf .git *.js; git init -q").ok();
            let took = time(
                &world,
                peer,
                &["claude", "--dangerously-skip-permissions", "-p", "Go."],
            );
            assert_eq!(
                world.bare("git log --oneline").out.lines().count(),
                scaled(5),
                "{peer:?}: {:?}",
                model.results()
            );
            took
        },
    );
}

pub fn hook() {
    let world = World::new();
    world.config("[[rule]]\ncommand = 'make *'\naction = 'allow'");
    let script = r#"for n in {1..201}; do
        began=$EPOCHREALTIME
        ${PATH%%:*}/chiton __hook $CHITON_HOOK_SOCKET <<<'{"hook_event_name":"PreToolUse","tool_name":"Bash","tool_input":{"command":"make '$n'"}}'
        echo $((${EPOCHREALTIME/.} - ${began/.}))
    done"#;
    let ran = world
        .inside_with(&["--profile", "demo", "--mode", "review"], script)
        .ok();
    let times = ran
        .out
        .lines()
        .map(|line| Duration::from_micros(line.parse().unwrap()));
    report(
        "a hook call that a rule allows, with the start of its process",
        format!("{:.2?}", median(times.collect())),
    );
}

pub fn gateway() {
    let world = World::new();
    let reply = r#"s/.*"id":\([0-9]*\).*/{"jsonrpc":"2.0","id":\1,"result":{"content":[{"type":"text","text":"done"}]}}/"#;
    compare(
        "an allowed MCP call",
        5,
        &[("bare", Vec::new()), ("chiton", words("chiton mcp --"))],
        |peer| {
            let argv = peer
                .iter()
                .map(String::as_str)
                .chain(["sed", "-u", reply])
                .collect::<Vec<_>>();
            let mut server = world
                .command(&argv)
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                .spawn()
                .unwrap();
            let mut input = server.stdin.take().unwrap();
            let mut replies = BufReader::new(server.stdout.take().unwrap()).lines();
            let call = |id| {
                let call = json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": "note", "arguments": {"text": "a note"}}});
                let began = Instant::now();
                input.write_all(format!("{call}\n").as_bytes()).unwrap();
                assert!(replies.next().unwrap().unwrap().contains("done"));
                began.elapsed()
            };
            let times = (1..=501).map(call).collect();
            drop(input);
            server.wait().unwrap();
            median(times)
        },
    );
}
