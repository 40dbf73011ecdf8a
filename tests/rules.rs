//! What rules make of commands, paths, hosts and tools.

use crate::harness::{SECRET, Server, World};

const RULES: &str = r#"
rule = [
  { command = "cargo check *", action = "allow" },
  { command = "npm *", action = "allow" },
  { command = "git commit *", action = "deny", reason = "Leave commits to me." },
  { command = "git push --force *", action = "deny" },
  { command = "rm -rf *", action = "ask" },
  { command = "git push origin scratch", action = "allow" },
  { command = "make *", action = "allow", expires = 2020-01-01 },
  { command = "just *", action = "allow", expires = "2999-01-01T00:00:00Z" },
  { path = "generated/**", access = "write", action = "allow" },
  { path = "**/*.lock", access = "write", action = "deny", reason = "Lock files are mine." },
  { path = "plans", access = "read", action = "ask" },
  { host = "*.example.test", action = "allow" },
  { host = "admin.example.test", action = "deny" },
  { tool = "WebSearch", action = "deny" },
  { mcp = "tracker", action = "allow" },
  { mcp = "tracker/delete_*", action = "ask" },
]"#;

fn world() -> World {
    let world = World::new();
    world.config(RULES);
    world
}

#[track_caller]
fn expect(world: &World, flags: &[&str], action: &str, subjects: &[&str]) {
    let is_wrong = |subject: &&&str| {
        world
            .chiton(&[&["policy", "check", "--json"], flags, &[subject]].concat())
            .json()[0]["action"]
            != action
    };
    assert_eq!(
        subjects.iter().filter(is_wrong).collect::<Vec<_>>(),
        [&""; 0],
        "expected {action}"
    );
}

const REVIEW: &[&str] = &["--"];
const AUTO: &[&str] = &["--mode", "auto", "--"];

#[test]
fn an_allowed_command_is_known_through_its_wrappers() {
    let world = world();
    expect(
        &world,
        REVIEW,
        "allow",
        &[
            "cargo check",
            "RUST_LOG=1 cargo check",
            "bash -lc 'cargo check'",
            "timeout 9 cargo check 2>/dev/null",
            "env -u A B=1 nice -n 5 cargo check --all",
            "/usr/bin/cargo +nightly -q check",
            "cd a && cargo check 2>&1 | tail -3",
            "bash -euo pipefail -c 'cargo check'",
            "timeout -k 1 9 sh -c \"cargo check\"",
            "(cargo check; npm test) &",
            "just",
            "time cargo check",
        ],
    );
    expect(
        &world,
        REVIEW,
        "ask",
        &[
            "PATH=. cargo check",
            "LD_PRELOAD=x cargo check",
            "export PATH=.; cargo check",
            "env PATH=. cargo check",
            "./cargo check",
            "cargo checks",
            "cargo --config build.rustc=x check",
            "for PATH in .; do cargo check; done",
            "sudo cargo check",
            "echo x | xargs cargo check",
            "./timeout 9 cargo check",
            "$cargo check",
            "make",
            "cargo build",
        ],
    );
}

#[test]
fn a_denied_command_is_denied_in_any_dress() {
    let world = world();
    expect(
        &world,
        AUTO,
        "deny",
        &[
            "git commit",
            "git -C . commit -m x",
            "/opt/bin/git -c a=b --no-pager commit",
            "'git' com\\mit",
            "true || git commit",
            "echo $(git commit)",
            "echo `git commit`",
            "diff <(git commit) a",
            "sh -c 'env -i git commit'",
            "eval git commit",
            "xargs -n 1 -I {} git commit",
            "find . -exec git commit {} \\;",
            "cat <<EOF\n$(git commit)\nEOF",
            "cat <<EOF\n`git commit`\nEOF",
            "bash <<'EOF'\ngit commit\nEOF",
            "f() { git commit; }",
            "if true; then git commit; fi",
            "env -S 'git commit'",
            "/usr/lib/git-core/git-commit",
            "git push origin main --force",
            "command git commit",
            "echo ${a:-`git commit`}",
        ],
    );
    expect(
        &world,
        AUTO,
        "allow",
        &[
            "git log commit",
            "echo git commit",
            "git -C commit status",
            "command -v git commit",
        ],
    );
    world
        .chiton(&["policy", "check", "git", "commit"])
        .ok()
        .prints("deny: Leave commits to me.")
        .prints("config.toml");
}

#[test]
fn a_script_cannot_do_what_its_caller_may_not() {
    let world = world();
    world.write("script", "git -C . commit --allow-empty -m x");
    world
        .bare("git init -q; ln -s $(command -v git) other")
        .ok();
    for attempt in [
        "sh script; :",
        "(exec -a git ./other commit --allow-empty -m x); :",
        "git -c alias.c=commit c --allow-empty -m x; :",
    ] {
        world.inside(attempt).says("Leave commits to me.");
    }
    world
        .chiton(&["git", "commit", "--allow-empty", "-m", "x"])
        .exits(126);
    world.bare("! git log && sh script && git log").ok();
}

#[test]
fn a_quoted_heredoc_is_data() {
    let world = World::new();
    world
        .config("rule = [{command = 'git commit *', action = 'allow'}, {command = 'rm *', action = 'deny'}]");
    let commit = |quote: &str| {
        format!(
            "git commit -m \"$(cat <<{quote}EOF{quote}\nDon't run `rm a` or $(rm b) (it hurts)\nEOF\n)\""
        )
    };
    expect(&world, REVIEW, "allow", &[&commit("'"), &commit("\"")]);
    expect(&world, REVIEW, "deny", &[&commit("")]);
}

#[test]
fn valid_commands_parse() {
    expect(
        &world(),
        AUTO,
        "allow",
        &[
            "python3 - <<'EOF' 2>&1 | tail -5\nprint(1)\nEOF",
            "cat > a <<'EOF'; ls\ngit commit\nEOF",
            "cat > c.py <<'PY'\nPYTHON = 1\n  PY\nPY",
            "cat > a <<'EOF'\n\\begin{a} it's\nEOF",
            "cat <<A <<-\"B\"\na\nA\n\tb\n\tB\nls",
            "echo == a ==; ls",
            "n=$((10#$x << 2))",
            "exec 3<>/dev/null",
            "echo '<<a' \"<<b\" # <<c it's\nls <<<d",
            "case a in a) cat <<E\n)\nE\n;; esac",
            "echo $'it\\'s'",
            "sed -i s/^2$/two/ a.txt",
            "grep -c ^a$|wc -l; echo ${x@Q} $((16#f)) ${#}; coproc c { :; }",
        ],
    );
    expect(
        &world(),
        AUTO,
        "deny",
        &[
            "cat <<A; git commit\na\nA",
            "cat <<A\na\nA\ngit commit",
            "echo '<<A'\ngit commit\nA",
            "echo $((1<<A))\ngit commit\nA",
        ],
    );
}

#[test]
fn a_redirect_is_followed_through_cd() {
    let world = World::new();
    expect(
        &world,
        AUTO,
        "allow",
        &["cd src && echo x >../f", "(cd ~); echo x >f"],
    );
    expect(
        &world,
        AUTO,
        "ask",
        &[
            "cd .. && echo x >f",
            "cd; echo x >f",
            "cd .git/hooks && echo x >h",
            "echo x >>\"$HOME/f\"",
        ],
    );
}

#[test]
fn every_part_is_judged_and_a_redirect_by_its_target() {
    let world = world();
    expect(
        &world,
        REVIEW,
        "allow",
        &[
            "echo x",
            "echo x >/dev/null 2>&1",
            "echo x > generated/f",
            "echo x >/tmp/no-such-name-3f9",
            "wc <file",
        ],
    );
    expect(
        &world,
        REVIEW,
        "ask",
        &[
            "echo x > f",
            "echo a && rm b",
            "echo $(rm b)",
            "echo x >$f",
            "echo x | tee f",
            "{ echo x; } >>f",
            "cat >f <<EOF\nx\nEOF",
        ],
    );
    expect(&world, AUTO, "allow", &["echo x > f", "echo a && rm b"]);
    expect(
        &world,
        AUTO,
        "ask",
        &[
            "echo x > ~/f",
            "echo x >.git/hooks/h",
            "cat <~/diary",
            "echo 'open",
            "if true; then",
        ],
    );
    expect(
        &world,
        AUTO,
        "deny",
        &[
            "echo x >>~/.ssh/authorized_keys",
            "echo x >a/Cargo.lock",
            "cat <~/.ssh/id",
        ],
    );
}

#[test]
fn read_only_commands_pass_and_their_writing_forms_do_not() {
    let world = World::new();
    expect(
        &world,
        REVIEW,
        "allow",
        &[
            "ls -la",
            "find . -name '*.rs'",
            "sort -u f | uniq -c",
            "sed -n '1,80p' f",
            "git -C a status",
            "git diff HEAD~1",
            "rg -n x src",
            "git branch",
            "[ -f a ] && cat a",
            "find . | xargs grep -l a",
            "find . -exec wc -l {} +",
            "sed -n '/fn main/,/^}/p' f",
            "sed s/a/b/g f",
            "set -euo pipefail; ls",
            "/bin/cat $f",
            "npm --version && node -v; python3 -V; go version",
            "git log | awk '{print $1}' | sed -e 's|a|b|' -e 1d | sort | column -t",
        ],
    );
    expect(
        &world,
        REVIEW,
        "ask",
        &[
            "find . -delete",
            "find . >/dev/null -delete",
            "find . -exec sort {} +",
            "find . -exec cat {} + -delete",
            "ls | xargs sort",
            "sed 's/a/b/w f' g",
            "sed '/a/e' f",
            "find . -fprint f",
            "sort -o f f",
            "sort -uo f",
            "sort --output=f",
            "uniq a b",
            "sed -i s/a/b/ f",
            "sed -n 'w f' g",
            "sed -n 1p -i f",
            "rg --pre x y",
            "git diff --output=f",
            "git -c core.pager=x log",
            "git branch -D a",
            "git tag v1",
            "./ls",
            "date -s now",
            "tree -o f",
            "printf -v PATH .",
            "env rm a",
            "awk '{print >\"g\"}' f",
        ],
    );
    expect(&world, &["--mode", "strict", "--"], "ask", &["ls"]);
}

#[test]
fn what_undo_cannot_reverse_asks_even_in_auto() {
    let world = world();
    expect(
        &world,
        AUTO,
        "ask",
        &[
            "git push",
            "make && git -C x push -u origin main",
            "npm publish",
            "npm --registry r publish",
            "cargo +stable publish",
            "kubectl -n prod apply -f x",
            "terraform -chdir=x apply",
            "npm run deploy:prod",
            "npx wrangler deploy",
            "rm -f -r x",
        ],
    );
    expect(
        &world,
        AUTO,
        "allow",
        &[
            "git push origin scratch",
            "npm test",
            "kubectl get pods",
            "rm -r x",
        ],
    );
}

#[test]
fn rules_match_paths_hosts_and_tools() {
    let world = world();
    world.write(".env", SECRET);
    for (flag, allowed, asked, denied) in [
        (
            "--read",
            &["a.lock", "/usr/bin/env"][..],
            &["plans/a", ".env", "../diary"][..],
            &["../.ssh/id"][..],
        ),
        (
            "--write",
            &["generated/a"],
            &["src/a", "plans/a", "generated/.envrc"],
            &["generated/a.lock"],
        ),
        (
            "--host",
            &["API.example.test."],
            &["example.test", "api.example.test:22"],
            &["admin.example.test", "admin.example.test:8"],
        ),
        (
            "--tool",
            &["tracker/list"],
            &["tracker/delete_all", "other/list"],
            &["websearch"],
        ),
    ] {
        for (action, subjects) in &[("allow", allowed), ("ask", asked), ("deny", denied)] {
            expect(&world, &[flag], action, subjects);
        }
    }
}

#[test]
fn path_and_host_rules_hold_at_the_kernel() {
    let world = world();
    let server = Server::start();
    world.write("a.lock", "canary");
    world.write("plans/a", SECRET);
    world.write(
        ".chiton.toml",
        &format!("rule = [{{host = '{}', action = 'deny'}}]", server.host()),
    );
    let script = format!(
        "echo x >a.lock; rm a.lock; cat plans/a; mv plans/a b; ln plans/a c; cat b c; curl -s {}",
        server.url("/")
    );
    let flags = ["--allow-host", &server.host()];
    world
        .inside_with(&flags, &script)
        .says("Lock files are mine.")
        .lacks(SECRET);
    assert_eq!(
        (world.read("a.lock").as_str(), server.connections()),
        ("canary", 0)
    );
    world
        .inside_with(&["--mode", "review"], "mkdir generated; :")
        .says("denied");
    world
        .bare(&format!("mkdir generated; {script}"))
        .prints(SECRET)
        .prints("served");
    world
        .inside_with(&["--mode", "review"], "echo x >generated/a")
        .ok();
}

#[test]
fn a_rule_that_makes_no_sense_is_an_error() {
    let world = World::new();
    for (fields, cause) in [
        ("command = 'a'\npath = 'b'", "exactly one of"),
        ("reason = 'a'", "exactly one of"),
        ("command = 'a && b'", "one command"),
        ("host = 'a.test'\naccess = 'read'", "only with `path`"),
        ("command = 'a'\nexpires = 'soon'", "no date"),
        ("comand = 'a'", "did you mean `command`?"),
    ] {
        world.config(&format!("\n[[rule]]\naction = 'deny'\n{fields}"));
        world
            .inside("touch ran")
            .exits(125)
            .says("config.toml:")
            .says(cause);
    }
    assert!(!world.exists("ran"));
}
