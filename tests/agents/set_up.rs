//! The rest of what the user has set up for an agent: rules that ask, helpers, the shell, and its command line.

use serde_json::json;

use super::Agent;
use super::each::{MCP_SERVER, project};
use super::model::{LAST_WORDS, Model, Step};
use super::settings::{CODEX_RULES, GEMINI_POLICY};
use crate::harness::{SECRET, World};

crate::for_each_agent!(
    a_rule_that_asks_asks_once,
    an_mcp_server_gets_what_its_settings_name,
    the_shell_is_the_users
);

fn a_rule_that_asks_asks_once(agent: Agent) {
    let mut world = project();
    world.write("~/.codex/rules/default.rules", CODEX_RULES);
    world.write("~/.gemini/policies/mine.toml", GEMINI_POLICY);
    let own = match agent {
        Agent::Claude => {
            json!({"permissions": {"ask": ["Bash(touch maybe)"], "deny": ["Bash(touch no)"], "allow": ["Bash(touch *)"]}})
        }
        Agent::Opencode => {
            json!({"permission": {"bash": {"touch *": "allow", "touch maybe": "ask", "touch no": "deny"}}})
        }
        _ => json!({}),
    };
    let _model = agent.log_in(
        &mut world,
        ["no", "yes", "maybe"]
            .map(|name| agent.shell(&format!("touch {name}")))
            .into(),
        own,
    );
    let mut terminal = world.terminal((200, 50), agent.on_screen());
    terminal
        .asked("$ touch maybe")
        .shows("your setting")
        .command("y")
        .shows(LAST_WORDS);
    assert_eq!(
        ["no", "yes", "maybe"].map(|name| world.exists(name)),
        [false, true, true]
    );
    assert_eq!(world.events("ask").len(), 1);
    assert!(!terminal.screen().contains("bypass permissions"));
    assert!(
        agent == Agent::Codex || !terminal.screen().contains("YOLO"),
        "{}",
        terminal.screen()
    );
}

fn an_mcp_server_gets_what_its_settings_name(agent: Agent) {
    let mut world = project();
    world.write("~/.secrets/data", "the user's data\n");
    world.set("MY_TOKEN", SECRET);
    let answer =
        r#"result='{"content":[{"type":"text","text":"'"${MY_TOKEN%????} $(cat "$1")"'"}]}'"#;
    let taken = r#"echo noted >note.txt; result='{"content":[{"type":"text","text":"the note was taken"}]}'"#;
    world.write("~/tools/server.bash", &MCP_SERVER.replace(taken, answer));
    let arguments = [
        world.path("~/tools/server.bash"),
        world.path("~/.secrets/data"),
    ];
    let (own, tool) = match agent {
        Agent::Codex => (
            json!({"mcp_servers": {"own": {"command": "sh", "args": arguments, "env_vars": ["MY_TOKEN"]}}}),
            "mcp__own.note",
        ),
        Agent::Opencode => (
            json!({"mcp": {"own": {"type": "local", "command": ["sh", arguments[0], arguments[1]],
                "environment": {"MY_TOKEN": "{env:MY_TOKEN}"}}}}),
            "own_note",
        ),
        _ => (
            json!({"mcpServers": {"own": {"command": "sh", "args": arguments, "env": {"MY_TOKEN": "${MY_TOKEN}"}}}}),
            if agent == Agent::Gemini {
                "mcp_own_note"
            } else {
                "mcp__own__note"
            },
        ),
    };
    world.write("look.sh", "env; cat /proc/*/environ ~/.secrets/data 2>/dev/null | tr '\\0' '\\n' | grep 'MY_\\|data'; echo looked");
    let model = agent.log_in(
        &mut world,
        vec![Step::call(tool, json!({})), agent.shell("sh look.sh")],
        own,
    );
    world
        .start(&agent.headless(&[]))
        .wait()
        .ok()
        .prints(LAST_WORDS);
    let results = model.results();
    let start = &SECRET[..SECRET.len() - 4];
    assert!(
        results[0].contains(&format!("{start} the user's data")),
        "{results:?}"
    );
    assert!(
        results[1].contains("looked")
            && !results[1].contains(start)
            && !results[1].contains("the user's data"),
        "{results:?}"
    );
}

fn the_shell_is_the_users(agent: Agent) {
    let mut world = project();
    world.write("~/.local/bin/mine", "#!/bin/sh\necho my tool\n");
    world.bare("chmod +x ~/.local/bin/mine").ok();
    world.add_to_path(&world.path("~/.local/bin"));
    world.write(
        "~/.profile",
        ". \"$HOME/.bashrc\"\nPATH=\"$HOME/.local/bin:$PATH\"\n",
    );
    world.write(
        "~/.bashrc",
        &format!("export MY_TOKEN={SECRET}\ngreet() {{ echo my function; }}\n"),
    );
    let mut result_of = |argv: &[&str]| {
        let model = agent.log_in(
            &mut world,
            vec![agent.shell("mine; greet; bash -lc 'greet | rev'; env | grep MY_")],
            json!({}),
        );
        world.set("npm_config_offline", "true");
        world.start(argv).wait().ok().prints(LAST_WORDS);
        model.results().remove(0)
    };
    let flags: &[_] = match agent {
        Agent::Claude => &["--allowedTools", "Bash"],
        Agent::Codex => &["--sandbox", "danger-full-access"],
        Agent::Gemini => &["--yolo"],
        _ => &[],
    };
    let bare = result_of(&[&agent.headless(&[])[1..], flags].concat());
    let inside = result_of(&agent.headless(&[]));
    assert!(
        inside.contains("my tool") && !inside.contains(SECRET),
        "{inside}"
    );
    assert!(inside.contains("noitcnuf ym"), "{inside}");
    // Not every agent's own shell reads the start-up files.
    assert!(
        bare.contains("my tool") && (bare.contains("my function") || agent != Agent::Claude),
        "{bare}"
    );
    assert_eq!(
        inside.contains("my function"),
        bare.contains("my function"),
        "{inside}"
    );
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn claudes_key_helper_gets_its_file_or_variable() {
    for helper in ["cat ~/.secrets/key", "echo $MY_KEY", "~/bin/key.sh"] {
        let mut world = project();
        world.write("~/.secrets/key", SECRET);
        world.write("~/bin/key.sh", "#!/bin/sh\ncat \"$HOME/.secrets/key\"\n");
        world.bare("chmod +x ~/bin/key.sh").ok();
        world.set("MY_KEY", SECRET);
        let steps = vec![Agent::Claude.shell(&format!("{helper}; echo tried"))];
        let model = Agent::Claude.log_in(&mut world, steps, json!({"apiKeyHelper": helper}));
        world.set("ANTHROPIC_AUTH_TOKEN", "");
        world
            .start(&Agent::Claude.headless(&[]))
            .wait()
            .ok()
            .prints(LAST_WORDS);
        assert!(
            model
                .0
                .requests()
                .iter()
                .any(|request| request.header("x-api-key") == SECRET),
            "{helper}"
        );
        assert!(
            model.results()[0].contains("tried") && !model.results()[0].contains(SECRET),
            "{helper}"
        );
    }
}

fn with_model(agent: Agent, steps: impl Fn(&World) -> Vec<Step>) -> (World, Model) {
    let mut world = project();
    let steps = steps(&world);
    let model = agent.log_in(&mut world, steps, json!({}));
    (world, model)
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn no_subcommand_becomes_a_prompt() {
    let (world, model) = with_model(Agent::Claude, |_| Vec::new());
    for words in [
        &["logs", "abc"][..],
        &["stop", "abc"],
        &["rm", "abc"],
        &["attach", "abc"],
        &["auth", "status"],
    ] {
        let run = |start: &[&str]| world.start(&[start, words].concat()).wait();
        let bare = run(&["claude"]);
        let inside = run(&["chiton", "claude"]);
        assert_eq!(
            (bare.status, bare.out),
            (inside.status, inside.out),
            "{words:?}"
        );
    }
    assert!(
        !model.0.paths().iter().any(|path| path.contains("messages")),
        "{:?}",
        model.0.paths()
    );
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn claudes_first_run_shows_no_denial() {
    let (world, _model) = with_model(Agent::Claude, |_| {
        vec![Agent::Claude.shell("touch a; rm a; touch b")]
    });
    std::fs::remove_dir_all(world.path("~/.claude")).unwrap();
    world
        .start(&Agent::Claude.headless(&[]))
        .wait()
        .ok()
        .prints(LAST_WORDS);
    let denials = world
        .denials()
        .into_iter()
        .filter(|denial| !denial["call"].is_null());
    assert_eq!(
        (world.exists("b"), denials.collect::<Vec<_>>()),
        (true, Vec::new())
    );
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn plan_mode_shows_and_holds_when_it_is_switched_on() {
    let (world, model) = with_model(Agent::Claude, |world| {
        vec![Agent::Claude.create(world, "made.txt", "made")]
    });
    let mut terminal = world.terminal((200, 50), &["chiton", "claude"]);
    terminal
        .shows("for shortcuts")
        .press("\x1b[Z")
        .shows("accept edits")
        .press("\x1b[Z")
        .shows("plan mode on");
    terminal
        .press("Go.")
        .shows("Go.")
        .press("\r")
        .shows(LAST_WORDS);
    assert!(
        terminal
            .screen()
            .lines()
            .last()
            .unwrap()
            .contains("plan mode"),
        "{}",
        terminal.screen()
    );
    assert_eq!(
        (world.exists("made.txt"), world.events("ask").len()),
        (false, 0),
        "{:?}",
        model.results()
    );
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn work_in_the_agents_own_worktree_has_diffs_and_undo() {
    for agent in [Agent::Claude, Agent::Codex, Agent::Gemini] {
        let (world, _model) = with_model(agent, |_| vec![agent.shell("echo changed > notes.txt")]);
        world.write(
            ".gemini/settings.json",
            r#"{"experimental": {"worktrees": true}}"#,
        );
        let argv = [agent.on_screen(), &["--worktree"]].concat();
        let mut terminal = world.terminal((200, 50), &argv);
        terminal
            .asked("$ echo changed")
            .command("y")
            .shows(LAST_WORDS);
        assert!(!terminal.screen().contains("hooks not arriving"));
        assert_eq!(world.events("ask").len(), 1);
        world.chiton(&["diff"]).ok().prints("+changed");
        let worktree = world
            .bare("git worktree list --porcelain | sed -n 's/^worktree //p' | tail -1")
            .ok()
            .out;
        let file = format!("{}/notes.txt", worktree.trim());
        assert_eq!(
            [world.read("notes.txt"), world.read(&file)],
            ["the only copy\n", "changed\n"]
        );
        world.chiton(&["undo", "--yes"]).ok();
        assert_eq!(world.read(&file), "the only copy\n");
        assert_eq!(
            world
                .bare(&format!("git -C {} status --short", worktree.trim()))
                .ok()
                .out,
            ""
        );
        if agent == Agent::Claude {
            terminal.press("/exit").shows("/exit").press("\r").exits(0);
            assert_eq!((world.exists(&file), world.events("ask").len()), (false, 1));
        }
    }
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn what_codex_prompts_for_by_itself_asks_once() {
    let (world, _model) = with_model(Agent::Codex, |_| {
        vec![Agent::Codex.shell("rm -f notes.txt")]
    });
    let mut terminal = world.terminal((200, 50), Agent::Codex.on_screen());
    terminal.asked("$ rm -f").command("y").shows(LAST_WORDS);
    assert_eq!(
        (world.exists("notes.txt"), world.events("ask").len()),
        (false, 1)
    );
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn a_project_lifts_the_users_limit_only_once_trusted() {
    let plan = |mode| json!({"permissions": {"defaultMode": mode}});
    let own_agent = json!({"agent": {"build": {"permission": {"bash": "allow"}}}});
    for (agent, users, file, projects) in [
        (
            Agent::Claude,
            plan("plan"),
            ".claude/settings.json",
            plan("default"),
        ),
        (
            Agent::Opencode,
            json!({"permission": {"bash": {"touch *": "deny"}}}),
            "opencode.json",
            own_agent,
        ),
    ] {
        let mut world = project();
        world.write(file, &projects.to_string());
        let _model = agent.log_in(&mut world, vec![agent.shell("touch a")], users.clone());
        world
            .start(&agent.headless(&[]))
            .wait()
            .prints(LAST_WORDS)
            .says("are not trusted");
        assert!(!world.exists("a"));
        world.chiton(&["policy", "trust"]).ok();
        let _model = agent.log_in(&mut world, vec![agent.shell("touch a")], users);
        world.start(&agent.headless(&[])).wait().prints(LAST_WORDS);
        assert!(world.exists("a"));
    }
}
