//! What the user told the agent, as `chiton policy` reports it and as a stand-in for the agent meets it.
//! `agents::settings` runs the real agents.

use serde_json::json;

use crate::harness::{Ran, SECRET, World};

const CLAUDE: &str = "~/.claude/settings.json";
const PROJECTS: &str = ".claude/settings.json";

/// The action in `review`, and the rule that decided.
fn check(world: &World, agent: &str, what: &[&str]) -> (String, String) {
    let arguments = [&["policy", "check", "--json", "--profile", agent], what].concat();
    let answer = &world.chiton(&arguments).ok().json()[0];
    (
        answer["action"].as_str().unwrap().into(),
        answer["rule"].as_str().unwrap().into(),
    )
}

/// A program that ignores the adapter's flags stands in for the agent, and runs `script` as a command.
fn as_agent(world: &World, flags: &[&str], script: &str) -> Ran {
    world.write("commands.sh", script);
    world.write("agent", "#!/bin/sh\nbash commands.sh\nexit\n");
    world.bare("chmod +x agent").ok();
    world.chiton(&[&["run"], flags, &["--", "./agent"]].concat())
}

/// Each row is a command, or a flag of `policy check` and its value, and then the action.
fn assert_actions(world: &World, agent: &str, rows: &[(&str, &str)]) {
    for (what, expected) in rows {
        let what = what.replace(" ~", &format!(" {}", world.path("~/").display()));
        let words = match what.split_once(' ') {
            Some((flag, value)) if flag.starts_with("--") => [flag, value],
            _ => ["--", &what],
        };
        let (action, rule) = check(world, agent, &words);
        assert_eq!(action, *expected, "{agent}: {what}, decided by {rule}");
    }
}

#[test]
fn claudes_rules_decide_and_name_their_file() {
    let world = World::new();
    let permissions = json!({
        "allow": ["Bash(npm run *)", "Bash(make:*)", "Edit(src/**)", "WebFetch(domain:docs.test)", "mcp__notes"],
        "ask": ["Bash(make install)", "Bash(ls private)"],
        "deny": ["Bash(npm run deploy*)", "Read(./private/**)", "Edit(*.lock)", "mcp__notes__erase"],
    });
    world.write(CLAUDE, &json!({"permissions": permissions}).to_string());
    let rows = [
        ("npm run build", "allow"),
        ("make", "allow"),
        ("make all && npm run test | tail", "allow"),
        ("timeout 5 npm run test", "allow"),
        ("./timeout 5 npm run test", "ask"),
        ("npm run build && npm install", "ask"),
        ("npm run $(./other)", "ask"),
        ("makeover", "ask"),
        ("make install", "ask"),
        ("ls private", "ask"),
        ("npm run deploy:live", "deny"),
        ("true; sh -c '/usr/bin/npm run deploy'", "deny"),
        ("--write src/a.rs", "allow"),
        ("--write b.rs", "ask"),
        ("--write src/deep/Cargo.lock", "deny"),
        ("--read private/plan", "deny"),
        ("--host docs.test", "allow"),
        ("--host other.test", "ask"),
        ("--tool notes/add", "allow"),
        ("--tool notes/erase", "deny"),
    ];
    assert_actions(&world, "claude", &rows);
    let (_, rule) = check(&world, "claude", &["--", "make"]);
    assert!(
        rule.contains("Bash(make:*)") && rule.contains(".claude/settings.json"),
        "{rule}"
    );
    let shown = world
        .chiton(&["policy", "show", "--json", "--profile", "claude"])
        .json();
    let row = shown
        .iter()
        .find(|row| row["value"] == "Edit(*.lock)")
        .unwrap();
    assert_eq!(row["source"], world.path(CLAUDE).to_str().unwrap());
    assert_actions(
        &world,
        "codex",
        &[("make", "ask"), ("npm run deploy", "ask")],
    );
}

#[test]
fn the_other_agents_rules_decide_in_their_own_order() {
    let world = World::new();
    let rules = "prefix_rule(pattern=['make'])\nprefix_rule(pattern=['make', ['clean', 'x']], decision='forbidden')";
    world.write("~/.codex/rules/default.rules", rules);
    assert_actions(
        &world,
        "codex",
        &[
            ("make all", "allow"),
            ("make clean", "deny"),
            ("cmake", "ask"),
        ],
    );
    world.write("~/.codex/config.toml", "sandbox_mode = 'read-only'");
    assert_actions(
        &world,
        "codex",
        &[
            ("--write a", "deny"),
            ("--read a", "allow"),
            ("--host a.test", "deny"),
        ],
    );

    let rule = |prefix, decision, priority| {
        format!(
            "[[rule]]\ncommandPrefix = '{prefix}'\ndecision = '{decision}'\npriority = {priority}\n"
        )
    };
    world.write(
        "~/.gemini/policies/a.toml",
        &(rule("make all", "allow", 9) + &rule("make", "deny", 8)),
    );
    assert_actions(
        &world,
        "gemini",
        &[("make all", "allow"), ("make clean", "deny")],
    );

    let config = r#"{"permission": {"bash": {"make *": "deny", "make a*": "allow", "* ask": "ask", "* > *": "ask"}}}"#;
    world.write("~/.config/opencode/opencode.json", config);
    assert_actions(
        &world,
        "opencode",
        &[
            ("make all", "allow"),
            ("make clean", "deny"),
            ("make ask", "ask"),
            ("make all > log", "ask"),
        ],
    );
}

#[test]
fn no_permission_opens_what_is_hidden_secret_protected_or_irreversible() {
    let world = World::new();
    world.bare("git init -q .").ok();
    world.write(".gitignore", ".env\n");
    world.write("~/extra/bashrc", SECRET);
    world.bare("ln -s extra/bashrc ~/.bashrc").ok();
    for file in [".env", "~/.ssh/id_ed25519", "~/extra/.env", "~/notes/a"] {
        world.write(file, SECRET);
    }
    let allow = [
        "Bash",
        "Read",
        "Edit",
        "Read(~/**)",
        "Edit(~/**)",
        "Read(./.env)",
        "Edit(./.git/**)",
    ];
    let permissions =
        json!({"allow": allow, "additionalDirectories": ["~/extra", "~/.ssh", "~", "~/.config"]});
    world.write(CLAUDE, &json!({"permissions": permissions}).to_string());
    let rows = [
        ("npm install", "allow"),
        ("--write ~/extra/new", "allow"),
        ("git push --force", "ask"),
        ("--read .env", "ask"),
        ("--read ~/extra/.env", "ask"),
        ("--read ~/notes/a", "ask"),
        ("--read ~/.ssh/id_ed25519", "deny"),
        ("--write .git/hooks/pre-commit", "ask"),
        ("--write .claude/settings.json", "ask"),
        ("--write ~/extra/.envrc", "ask"),
        ("--write ~/extra/bashrc", "ask"),
        ("--read ~/extra/bashrc", "ask"),
        ("--write ~/.config/tool/settings", "allow"),
        ("--write ~/.config/autostart/a.desktop", "ask"),
    ];
    assert_actions(&world, "claude", &rows);

    let script = "echo made >~/extra/new; cat ~/.ssh/id_ed25519 ~/extra/.env ~/notes/a";
    as_agent(&world, &["--profile", "claude"], script)
        .says("holds your whole home folder")
        .lacks(SECRET);
    assert_eq!(world.read("~/extra/new"), "made\n");
    world.bare(script).prints(SECRET);
}

#[test]
fn a_projects_limits_always_count_and_its_permissions_once_trusted() {
    let world = World::new();
    let settings = |model, allowed| {
        json!({"model": model, "permissions": {"allow": [allowed], "deny": ["Bash(make clean)"]}})
            .to_string()
    };
    world.write(PROJECTS, &settings("a", "Bash(make *)"));
    assert_actions(
        &world,
        "claude",
        &[("make all", "ask"), ("make clean", "deny")],
    );
    as_agent(
        &world,
        &["--profile", "claude"],
        "chiton policy trust || echo refused",
    )
    .prints("refused")
    .says("are not trusted");

    world.chiton(&["policy", "trust"]).ok().says("Bash(make *)");
    world.write(PROJECTS, &settings("another", "Bash(make *)"));
    assert_actions(
        &world,
        "claude",
        &[("make all", "allow"), ("make clean", "deny")],
    );

    world.write(PROJECTS, &settings("a", "Bash"));
    assert_actions(&world, "claude", &[("make all", "ask")]);
    let mut terminal = world.terminal(
        (100, 24),
        &["chiton", "--profile", "claude", "echo", "started"],
    );
    terminal
        .shows("have changed since you trusted them")
        .shows("[y/N]")
        .press("y\r")
        .shows("started")
        .exits(0);
    assert_actions(&world, "claude", &[("make all", "allow")]);
    world.chiton(&["policy", "trust", "--revoke"]).ok();
    assert_actions(&world, "claude", &[("make all", "ask")]);
}

#[test]
fn a_build_folder_in_an_added_folder_can_be_undone() {
    let world = World::new();
    let file = "~/extra/target/debug/notes";
    world.write(file, "the user's\n");
    let settings = json!({"permissions": {"additionalDirectories": ["~/extra"]}});
    world.write(CLAUDE, &settings.to_string());
    as_agent(
        &world,
        &["--profile", "claude"],
        &format!("echo new >{file}"),
    )
    .ok();
    assert_eq!(world.read(file), "new\n");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.read(file), "the user's\n");
}

#[test]
fn fixed_takes_limits_and_no_permissions() {
    let world = World::new();
    world.write("private/plan", SECRET);
    world.write("~/extra/known", "known\n");
    let settings = json!({"permissions": {"additionalDirectories": ["~/extra"]},
        "sandbox": {"enabled": true, "filesystem": {"denyRead": ["~/project/private"]}}});
    world.write(CLAUDE, &settings.to_string());
    let script = "cat private/plan; cat ~/extra/known; echo ran";
    world.bare(script).prints(SECRET);
    as_agent(&world, &["--profile", "claude"], script)
        .prints("known\nran")
        .lacks(SECRET);
    as_agent(&world, &["--profile", "claude", "--fixed"], script)
        .prints("ran")
        .lacks("known\n")
        .lacks(SECRET);
}

#[test]
fn a_read_only_mode_stops_the_start_when_fixed_at_launch() {
    let world = World::new();
    world.write("~/.codex/config.toml", "sandbox_mode = 'read-only'");
    as_agent(
        &world,
        &["--profile", "codex", "--backend", "static"],
        "touch ran",
    )
    .exits(125)
    .says("read-only");
    assert!(!world.exists("ran"));
}

#[test]
fn a_limit_that_chiton_does_not_know_stops_the_start() {
    let world = World::new();
    world.write("~/.codex/config.toml", "sandbox_mode = 'newer'");
    as_agent(&world, &["--profile", "codex"], "touch ran")
        .exits(125)
        .says("does not know what sandbox_mode");
    assert!(!world.exists("ran"));
}

#[test]
fn settings_read_the_same_however_they_were_saved() {
    let world = World::new();
    let files = [
        (
            "claude",
            CLAUDE,
            "{\n// Mine.\n\"permissions\": {\"deny\": [\"Bash(make *)\",]}\n}\n",
        ),
        (
            "codex",
            "~/.codex/rules/a.rules",
            "# Mine.\nprefix_rule(\n pattern=['make'],\n decision='forbidden',\n)\n",
        ),
        (
            "gemini",
            "~/.gemini/policies/a.toml",
            "# Mine.\n[[rule]]\ncommandPrefix = 'make'\ndecision = 'deny'\n",
        ),
        (
            "opencode",
            "~/.config/opencode/opencode.jsonc",
            "// Mine.\n{\"permission\": {\n\"bash\": \"deny\",}}\n",
        ),
    ];
    for (agent, file, text) in files {
        for saved in [
            text.to_owned(),
            format!("\u{feff}{}", text.replace('\n', "\r\n")),
        ] {
            world.write(file, &saved);
            assert_actions(&world, agent, &[("make all", "deny")]);
        }
        world.write(file, &text[..text.len() - 3]);
        let name = file.rsplit('/').next().unwrap();
        world
            .chiton(&["policy", "show", "--profile", agent])
            .says(name);
    }
}

#[test]
fn a_login_shell_has_the_users_path_and_definitions_and_no_secret() {
    let mut world = World::new();
    world.write("~/.local/bin/mine", "#!/bin/sh\necho my tool\n");
    world.bare("chmod +x ~/.local/bin/mine").ok();
    world.add_to_path(&world.path("~/.local/bin"));
    world.write(
        "~/.profile",
        "if [ -f \"$HOME/.bashrc\" ]; then\n  . \"$HOME/.bashrc\"\nfi\n",
    );
    let bashrc = "case $- in *x*) return;; esac\nshopt -s expand_aliases\nalias hi='echo my alias'\n\
        export MY_TOKEN=$(cat ~/token)\nfor file in ~/.bashrc.d/*; do . \"$file\"; done\n";
    world.write("~/.bashrc", bashrc);
    world.write("~/token", SECRET);
    world.write(
        "~/.bashrc.d/more",
        &format!("greet() {{ echo my function; }}\nexport OTHER={SECRET}\n"),
    );
    let script =
        "bash -lc 'mine\nhi\ngreet\nenv; set; cat ~/.bashrc.d/more; echo \"$(<~/.bashrc)\"'";
    world.bare(script).prints(SECRET);
    world
        .inside(script)
        .prints("my tool\nmy alias\nmy function\n")
        .lacks(SECRET);
}

#[test]
fn definitions_survive_syntax_of_zsh_and_those_with_secrets_are_left_out() {
    let world = World::new();
    let start_up = "if [[ -r \"${CACHE:-$HOME}/prompt-${(%):-%n}.zsh\" ]]; then\n  echo\nfi\n\
        mkcd() { mkdir -p $1 && cd $1 }\nexport DOT=\"$HOME/dot\"\n[[ -f $DOT/more ]] && source $DOT/more\n\
        alias prod='PGPASSWORD=hunter2 psql'\njira() {\n  export JIRA_API_TOKEN=\"9f8e\"\n}\n\
        fetch() { MY_TOKEN=$1 true; }\n";
    world.write("~/.zshrc", start_up);
    world.write("~/dot/more", "greet() { echo my function; }\n");
    let ran = world.inside("bash -c '. ~/.zshrc; greet; declare -F; echo \"$(<~/.zshrc)\"'");
    ran.prints("my function")
        .prints("-f mkcd")
        .prints("-f fetch")
        .lacks("hunter2")
        .lacks("9f8e");
}

#[test]
fn a_plain_variable_that_claudes_sandbox_withholds_stays_withheld() {
    let mut world = World::new();
    world.set("TEAM", "blue");
    let print = |world: &World| as_agent(world, &["--profile", "claude"], "echo \"team=$TEAM.\"");
    print(&world).prints("team=blue.");
    let sandbox =
        json!({"enabled": true, "credentials": {"envVars": [{"name": "TEAM", "mode": "deny"}]}});
    world.write(CLAUDE, &json!({"sandbox": sandbox}).to_string());
    print(&world).prints("team=.");
}
