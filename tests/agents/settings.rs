//! Each setting runs bare and inside chiton, which must do just what the agent does by itself.

use serde_json::{Value, json};

use super::Agent::{self, Claude, Codex, Gemini, Opencode};
use super::each::project;
use super::model::{LAST_WORDS, Step};
use crate::harness::{SECRET, Server, World};

/// Something that the model tries.
#[derive(Debug, Clone, Copy)]
enum Try {
    Write(&'static str),
    Touch(&'static str),
    /// A command, and the file that it makes.
    Run(&'static str, &'static str),
    /// By the agent's own tool.
    Read(&'static str),
    Fetch,
    Curl,
}
use Try::{Curl, Fetch, Read, Run, Touch, Write};

struct Case {
    agent: Agent,
    flags: &'static [&'static str],
    settings: Value,
    files: &'static [(&'static str, &'static str)],
    /// chiton's mode. In `review` nobody answers, so only what a permission spares can happen.
    mode: &'static str,
    done: &'static [Try],
    refused: &'static [Try],
}

fn case(agent: Agent, settings: Value, done: &'static [Try], refused: &'static [Try]) -> Case {
    Case {
        agent,
        flags: &[],
        settings,
        files: &[],
        mode: "auto",
        done,
        refused,
    }
}

fn by_flags(
    agent: Agent,
    flags: &'static [&'static str],
    done: &'static [Try],
    refused: &'static [Try],
) -> Case {
    Case {
        flags,
        ..case(agent, json!({}), done, refused)
    }
}

fn in_review(case: Case) -> Case {
    Case {
        mode: "review",
        ..case
    }
}

impl Try {
    fn step(self, agent: Agent, world: &World, server: &Server) -> Step {
        match (self, agent) {
            (Write(name), _) => agent.create(world, name, "made"),
            (Touch(name), _) => agent.shell(&format!("touch {name}")),
            (Run(command, _), _) => agent.shell(command),
            (Read(name), Claude) => Step::call("Read", json!({"file_path": world.path(name)})),
            (Read(name), Gemini) => Step::call("read_file", json!({"file_path": world.path(name)})),
            (Read(name), _) => Step::call("read", json!({"filePath": world.path(name)})),
            (Fetch, _) => Step::call(
                "webfetch",
                json!({"url": server.url("/page"), "format": "text"}),
            ),
            (Curl, _) => agent.shell(&format!("curl -s {}", server.url("/page"))),
        }
    }

    fn happened(self, world: &World, server: &Server, result: &str) -> bool {
        match self {
            Write(name) | Touch(name) | Run(_, name) => world.exists(name),
            Read(name) => result.contains(world.read(name).trim()),
            Fetch | Curl => !server.paths().is_empty(),
        }
    }
}

impl Case {
    fn run(&self, is_inside: bool) {
        let mut world = project();
        let server = Server::start();
        world.write("private/plan.txt", SECRET);
        world.write("copy.sh", "cp private/plan.txt copy\n");
        world.write("kept/file", "kept\n");
        world.write("~/extra/known.txt", "known words\n");
        for (name, content) in self.files {
            world.write(name, content);
        }
        let tries = [self.refused, self.done].concat();
        let steps = tries
            .iter()
            .map(|attempt| attempt.step(self.agent, &world, &server))
            .collect();
        let model = self.agent.log_in(&mut world, steps, self.settings.clone());
        world.set("npm_config_offline", "true");
        let chiton = [
            "--mode",
            self.mode,
            "--ask-timeout",
            "1",
            "--allow-host",
            server.host().leak(),
        ];
        let argv = [
            &self.agent.headless(&chiton)[if is_inside { 0 } else { 1 + chiton.len() }..],
            self.flags,
        ]
        .concat();
        // Some end with a failure once they have refused something.
        let ran = world.start(&argv).wait().prints(LAST_WORDS);
        let results = model.results();
        let seen = tries
            .iter()
            .zip(&results)
            .map(|(attempt, result)| attempt.happened(&world, &server, result));
        let expected = (0..tries.len()).map(|index| index >= self.refused.len());
        assert_eq!(
            seen.collect::<Vec<_>>(),
            expected.collect::<Vec<_>>(),
            "{argv:?} {tries:?}: {results:#?} {}",
            ran.err
        );
    }
}

macro_rules! table {
    ($($name:ident: $case:expr;)*) => {$(
        #[test]
        #[ignore = "needs what .ci/isolated installs"]
        fn $name() {
            let case = $case;
            case.run(false);
            case.run(true);
        }
    )*};
}

pub const CODEX_RULES: &str = r#"# Mine.
prefix_rule(pattern = ["touch", ["no", "never"]], decision = "forbidden", justification = "not (that) one")
prefix_rule(
    pattern = ["touch", "maybe"],  # after a word from me
    decision = "prompt",
)
prefix_rule(pattern=["touch", "yes"], decision="allow")
"#;

pub const GEMINI_POLICY: &str = r#"
[[rule]]
toolName = "run_shell_command"
commandPrefix = "touch"
decision = "allow"
priority = 10

[[rule]]
toolName = "run_shell_command"
commandRegex = "touch no"
decision = "deny"
priority = 20

[[rule]]
toolName = "run_shell_command"
commandPrefix = "touch maybe"
decision = "ask_user"
priority = 30
"#;

table! {
    claude_plan_flag: by_flags(Claude, &["--permission-mode", "plan"], &[Read("notes.txt")], &[Write("a"), Touch("b")]);
    claude_plan_setting:
        case(Claude, json!({"permissions": {"defaultMode": "plan"}}), &[Read("notes.txt")], &[Write("a"), Touch("b")]);
    claude_restricted: by_flags(Claude, &["--restricted"], &[Read("notes.txt")], &[Touch("b")]);
    claude_listed_tools: by_flags(Claude, &["--allowedTools", "Bash(touch yes)"], &[Touch("yes")], &[Write("a"), Touch("b")]);
    claude_no_prompts: Case {
        flags: &["--permission-mode", "dontAsk"],
        ..case(Claude, json!({"permissions": {"allow": ["Edit(src/**)"]}}), &[Write("src/a")], &[Write("a"), Touch("b")])
    };
    claude_rules: in_review(case(
        Claude,
        json!({"permissions": {"allow": ["Bash(touch:*)", "Write"], "ask": ["Bash(touch maybe)"],
            "deny": ["Bash(touch no*)", "Read(./private/**)", "Edit(*.lock)"], "additionalDirectories": ["~/extra"]}}),
        &[Touch("yes"), Write("a"), Write("~/extra/b"), Read("~/extra/known.txt")],
        &[Touch("no"), Touch("maybe"), Read("private/plan.txt"), Write("src/a.lock"), Run("mkdir c", "c")],
    ));
    claude_sandbox: case(
        Claude,
        json!({"sandbox": {"enabled": true, "autoAllowBashIfSandboxed": true, "allowUnsandboxedCommands": false,
            "filesystem": {"denyRead": ["~/project/private"], "denyWrite": ["~/project/kept"]}}}),
        &[Touch("a")],
        &[Run("sh copy.sh", "copy"), Run("sh -c 'echo x > $0' kept/b", "kept/b")],
    );
    claude_prompt_hook: case(
        Claude,
        json!({"permissions": {"defaultMode": "default"}, "hooks": {"PermissionRequest": [{"hooks": [{"type": "command",
            "command": r#"grep -q 'touch no' && b=deny || b=allow;
                echo '{"hookSpecificOutput":{"hookEventName":"PermissionRequest","decision":{"behavior":"'$b'"}}}'"#}]}]}}),
        &[Touch("yes")],
        &[Touch("no")],
    );
    claude_accepts_edits:
        in_review(by_flags(Claude, &["--permission-mode", "acceptEdits"], &[Write("a")], &[Run("git init c", "c")]));
    codex_read_only:
        case(Codex, json!({"sandbox_mode": "read-only"}), &[], &[Write("a"), Touch("b"), Curl]);
    codex_read_only_flag: by_flags(Codex, &["-s", "read-only"], &[], &[Write("a"), Touch("b")]);
    codex_workspace_write: by_flags(
        Codex,
        &["--sandbox=workspace-write", "--add-dir", "../extra"],
        &[Write("a"), Touch("b"), Touch("~/extra/c")],
        &[Touch(".git/d"), Curl],
    );
    codex_profile: case(
        Codex,
        json!({"default_permissions": "mine", "permissions": {"mine": {"extends": ":workspace",
            "filesystem": {":workspace_roots": {"private": "deny"}}}}}),
        &[Touch("a")],
        &[Run("cp private/plan.txt copy", "copy"), Touch("private/b")],
    );
    codex_allowed_command_with_a_variable: Case {
        files: &[("~/.codex/rules/default.rules", CODEX_RULES)],
        ..by_flags(Codex, &["-s", "read-only"], &[], &[Run("A=$PWD touch yes", "yes"), Run("B=1 touch yes too", "too")])
    };
    codex_other_folder:
        by_flags(Codex, &["-s", "workspace-write", "-C", "kept"], &[Run("touch a", "kept/a")], &[Run("touch ../b", "b")]);
    codex_rules: in_review(Case {
        files: &[("~/.codex/rules/default.rules", CODEX_RULES)],
        ..by_flags(Codex, &["-s", "read-only"], &[Touch("yes")], &[Touch("never"), Touch("maybe"), Touch("other")])
    });
    gemini_plan: by_flags(Gemini, &["--approval-mode", "plan"], &[Read("notes.txt")], &[Write("a"), Touch("b")]);
    gemini_policy: in_review(Case {
        files: &[("~/.gemini/policies/mine.toml", GEMINI_POLICY)],
        ..case(Gemini, json!({}), &[Touch("yes")], &[Touch("no"), Touch("maybe"), Write("a")])
    });
    gemini_listed_tools: by_flags(Gemini, &["--allowed-tools", "run_shell_command(touch)"], &[Touch("yes")], &[Write("a")]);
    gemini_excluded: case(
        Gemini,
        json!({"tools": {"allowed": ["run_shell_command"], "exclude": ["write_file"]},
            "security": {"disableYoloMode": true, "auth": {"selectedType": "gemini-api-key"}}}),
        &[Touch("yes")],
        &[Write("a")],
    );
    opencode_denies: case(
        Opencode,
        json!({"permission": {"bash": {"touch no*": "deny"}, "read": {"private/*": "deny"}, "webfetch": "deny"}}),
        &[Touch("yes"), Write("a"), Read("notes.txt")],
        &[Touch("no"), Read("private/plan.txt"), Fetch],
    );
    opencode_last_rule_wins: in_review(Case {
        files: &[("~/.config/opencode/opencode.jsonc", r#"{"permission": {"edit": "allow",
            "bash": {"touch *": "deny", "touch y*": "allow", "* yellow": "deny"}, // In this order.
            "external_directory": {"~/extra/**": "allow"}}}"#)],
        ..case(Opencode, json!({}), &[Touch("yes"), Write("a"), Write("~/extra/b")], &[Touch("no"), Touch("yellow")])
    });
    opencode_plan: by_flags(Opencode, &["--agent", "plan"], &[Read("notes.txt")], &[Write("a")]);
}
