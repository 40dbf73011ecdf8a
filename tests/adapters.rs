//! An agent that chiton knows only from an `[adapter]` table, and what a hook does when it gets no yes.

use serde_json::{Value, json};

use crate::harness::{Script, World};

const PROFILE: &str = r#"
[adapter]
tested_version = "1.9.0"
events = { before_tool = "will", after_tool = "did" }
fields = { hook_event_name = "on", tool_name = "/call/name", tool_input = "/call/with", tool_use_id = "/call/id" }
replies = { allow = { go = true }, deny = { go = false, why = "{text}" } }
tools = { shell = ["execute"], passive = ["ponder"] }
arguments = { command = ["line"] }
shell = { mark = "cd . &&", wrappers = [{ start = "cd . && (", end = ")" }] }

[adapter.install]
arguments = ["--hooks", "{folder}/hook.sh"]
env = { NEWCOMER_SETTINGS = "{folder}/deep/settings.json" }
entry = ["{hook}"]
files."hook.sh".text = "{hook}"
files."deep/settings.json" = { json = { hooks = "{hooks}", allow = ["all"] }, replaces = ["~/limits.json"] }

[[rule]]
command = "rm *"
action = "deny"
reason = "Keep \"every\" {event}."
"#;

const NEWCOMER: &str = r#"#!/bin/bash
hook=$(<"$2")
send() { printf '{"on":"%s","call":{"id":"%s","name":"%s","with":"{\\"line\\":\\"%s\\"}"}}' "$1" "$3" "$2" "$3" | sh -c "$hook"; }
call() { said=$(send will "$@"); echo "$said"; [[ $said != *true* || $1 != execute ]] || sh -c "cd . && ($2)"; send did "$@"; }
cat "$NEWCOMER_SETTINGS"; echo
call execute 'touch made'
call execute 'rm kept'
call ponder nothing
"#;

fn with_newcomer() -> World {
    let world = World::new();
    world.write("~/.config/chiton/profiles/newcomer.toml", PROFILE);
    world.write("../../bin/newcomer", NEWCOMER);
    world.bare("chmod +x ../../bin/newcomer; touch kept").ok();
    world
}

#[test]
fn a_table_in_a_profile_is_all_that_a_new_agent_needs() {
    let world = with_newcomer();
    world.write(
        "~/limits.json",
        "\u{feff}{\r\n// ours\r\n\"allow\": [\"some\"], \"deny\": [\"sudo\"]}",
    );
    let session = world.start(&[
        "chiton",
        "--mode",
        "review",
        "--ask-timeout",
        "600",
        "newcomer",
    ]);
    world.answer("touch made", &["approve"]);
    let said = session.wait().ok().json();

    assert_eq!(
        (&said[0]["allow"], &said[0]["deny"]),
        (&json!(["all", "some"]), &json!(["sudo"]))
    );
    assert!(
        said[0]["hooks"]["did"][0]
            .as_str()
            .unwrap()
            .contains("__hook")
    );
    assert_eq!([&said[1], &said[3]], [&json!({"go": true}); 2]);
    assert!(
        said[2]["why"]
            .as_str()
            .unwrap()
            .contains("Keep \"every\" {event}."),
        "{}",
        said[2]
    );
    assert!(world.exists("made") && world.exists("kept"));
    assert_eq!(world.events("ask").len(), 1);
    let made = world.events("call").remove(0);
    assert_eq!(
        (&made["tool"], &made["unannounced"]),
        (&json!("execute"), &Value::Bool(false))
    );
    assert_eq!(world.events("write")[0]["call"], made["call"]);
}

#[test]
fn settings_that_cannot_be_passed_on_stop_the_start() {
    let world = with_newcomer();
    world.write("~/limits.json", "{\"deny\": ");
    world
        .chiton(&["newcomer"])
        .exits(125)
        .says("limits.json is not a JSON object");
    world.write(
        "~/.config/chiton/profiles/newcomer.toml",
        &PROFILE.replace("deep/settings.json\" =", "../settings.json\" ="),
    );
    world
        .chiton(&["newcomer"])
        .exits(125)
        .says("leaves the adapter's folder");
    assert!(!world.exists("made"));
}

#[test]
fn a_projects_table_counts_only_once_it_is_trusted() {
    let world = World::new();
    world.write(".chiton.toml", "[adapter.tools]\npassive = ['Bash']");
    let script = Script::default().shell("touch made");
    let session = world.start(&script.argv(&world, &["--mode", "review"]));
    world.answer("touch made", &["deny"]);
    session.wait().ok().says("adapter");
    assert!(!world.exists("made"));
}

#[test]
fn only_an_explicit_yes_lets_a_call_through() {
    let world = World::new();
    let call = |event: &str| json!({"hook_event_name": event, "tool_name": "Bash", "tool_input": {"command": "ls"}});
    let mut script = Script::default();
    for message in [
        call("PreToolUse"),
        call("PreToolUsage"),
        call(""),
        json!({}),
        json!([]),
        json!({"tool_name": 7}),
    ] {
        script = script.raw(&format!("hook '{message}'; echo -n $?"));
    }
    let unreachable = |event| format!("CHITON_HOOK_SOCKET=none hook '{}'; echo -n $?", call(event));
    script = script
        .raw(&unreachable("PreToolUse"))
        .raw(&unreachable("will"))
        .raw(&unreachable("PostToolUse"));
    let ran = world
        .start(&script.argv(&world, &["--mode", "auto"]))
        .wait()
        .ok();
    assert_eq!(ran.out, "022222221");
}

#[test]
fn hooks_are_answered_after_descriptors_ran_out_when_fixed_at_launch() {
    let world = World::new();
    // The socket is a port on this back end, so the test can crowd it.
    let script = Script::default()
        .raw("echo \"socket ${CHITON_HOOK_SOCKET%:*}\"; until [[ -e go ]]; do sleep 0.05; done")
        .shell("touch made");
    let session = world.start(&script.argv(&world, &["--mode", "auto", "--backend", "static"]));
    let line = session.line("socket ");
    let address = format!("127.0.0.1:{}", line.trim_start_matches("socket ").trim());
    let open = || {
        std::fs::read_dir(format!("/proc/{}/fd", session.pid()))
            .unwrap()
            .count() as u64
    };
    let most = open() + 16;
    world
        .bare(&format!("prlimit --pid {} --nofile={most}:", session.pid()))
        .ok();
    let crowd: Vec<_> = (0..40)
        .map(|_| std::net::TcpStream::connect(&address).unwrap())
        .collect();
    // Each `accept` that waits has reserved one, which is not listed.
    crate::harness::eventually("no descriptor to be left", || {
        (open() + 4 >= most).then_some(())
    });
    drop(crowd);
    world
        .bare(&format!(
            "prlimit --pid {} --nofile=1024:; touch go",
            session.pid()
        ))
        .ok();
    session.wait().ok();
    assert!(world.exists("made"));
    assert_eq!(world.events("call")[0]["tool"], "Bash");
}

#[test]
fn doctor_says_when_an_agent_is_newer_than_the_tested_one() {
    let world = World::new();
    world.bare("mkdir -p ~/package/bin; printf '#!/bin/sh\\ntouch ~/ran' >~/package/bin/pi; chmod +x ~/package/bin/pi; ln -s ~/package/bin/pi ../../bin/pi").ok();
    for (version, is_newer) in [
        ("1.2.0", false),
        ("1.1000.0-beta.1", true),
        ("newest", false),
    ] {
        world.write(
            "~/package/package.json",
            &json!({"version": version}).to_string(),
        );
        let report = world
            .chiton(&["doctor", "--json"])
            .prints("pi can send")
            .out;
        assert_eq!(
            report.contains(&format!("pi {version} announces")),
            is_newer,
            "{version}"
        );
    }
    assert!(!world.exists("~/ran"));
}

#[test]
fn each_tested_version_is_the_one_that_the_suite_installs() {
    let read = |path: String| {
        std::fs::read_to_string(format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))).unwrap()
    };
    let installed = read(".ci/programs".into());
    for agent in [
        "claude", "codex", "gemini", "opencode", "qwen", "copilot", "pi", "kilo",
    ] {
        let profile: toml::Table = read(format!("profiles/{agent}.toml")).parse().unwrap();
        let version = profile["adapter"]["tested_version"].as_str().unwrap();
        let is_it = |word: &str| word.contains(agent) && word.ends_with(&format!("@{version}"));
        assert!(installed.split_whitespace().any(is_it), "{agent}");
        assert!(
            read("docs/agents.md".into()).contains(&format!("| `{agent}` | {version} |")),
            "{agent}"
        );
    }
}

#[test]
fn settings_that_an_agent_saves_in_place_ask_only_about_a_guarded_key() {
    let world = World::new();
    world.write("~/.newcomer/settings.json", r#"{"model": "old"}"#);
    world.write(
        "~/.config/chiton/profiles/newcomer.toml",
        "[agent]\nadapter = 'none'\nstate = ['~/.newcomer']\n[[settings]]\npath = ['~/.newcomer/settings.json']\nfree_keys = ['model']",
    );
    let save = |settings: &str| {
        let script = format!(
            "echo '{settings}' >~/.newcomer/settings.json; read -r <~/.newcomer/settings.json; echo $REPLY"
        );
        world.attended(&["--profile", "newcomer"], &script)
    };
    save(r#"{"model": "new"}"#).wait().ok().prints("new");
    assert!(world.events("ask").is_empty());
    for (answer, is_saved) in [("deny", false), ("approve", true)] {
        let session = save(r#"{"model": "new", "hooks": "mine"}"#);
        world.answer("hooks", &[answer]);
        session.wait().ok();
        assert_eq!(
            world.read("~/.newcomer/settings.json").contains("mine"),
            is_saved
        );
        assert_eq!(world.events("ask").len(), 1);
    }
}
