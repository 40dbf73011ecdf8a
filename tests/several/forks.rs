//! Forks by name, what runs inside them, and merges that meet resistance.

use serde_json::json;

use crate::everyday::repository;
use crate::harness::{SECRET, World};

const ONE: &[&str] = &["--fork=one"];
const TWO: &[&str] = &["--fork=two"];

#[test]
fn a_fork_is_entered_again_by_its_name_and_listed() {
    let world = repository();
    world.inside_with(ONE, "echo 1 >same; echo 1 >own").ok();
    world.inside_with(TWO, "test ! -e own && echo 2 >same").ok();
    world
        .inside_with(ONE, "cat own; echo 1 >more")
        .prints("1")
        .says("back in the fork one");
    world.inside_with(&["--fork"], "true").ok();
    let forks = world.chiton(&["fork", "list", "--json"]).json();
    let names: Vec<_> = forks.iter().map(|fork| &fork["name"]).collect();
    assert_eq!(names, ["fork-1", "one", "two"]);
    assert_eq!(forks[1]["files_changed"], 3);
    assert_eq!(
        forks[1]["overlaps"],
        json!([{"fork": "two", "paths": ["same"]}])
    );
    world
        .chiton(&["fork", "list"])
        .prints("one also changed same");
    world
        .chiton(&[
            "undo",
            forks[2]["sessions"][0].as_str().unwrap(),
            "--dry-run",
        ])
        .prints("in a fork");
    world.chiton(&["fork", "diff", "two"]).prints("+2");
    world
        .chiton(&["fork", "merge", "one", "own", "more", "--yes"])
        .ok();
    assert_eq!((world.exists("more"), world.exists("same")), (true, false));
    world.chiton(&["fork", "discard", "two", "--yes"]).ok();
    world.inside_with(TWO, "test ! -e same").ok();
    assert_eq!(
        world.chiton(&["fork", "list", "--json"]).json()[0]["files_changed"],
        0
    );
    world
        .inside_with(&["--fork=../x"], "true")
        .exits(125)
        .says("letters, digits");
}

#[test]
fn what_tools_made_on_both_sides_never_blocks_a_merge() {
    let world = repository();
    world.write(".gitignore", "node_modules\n.env\n");
    let test = "mkdir -p node_modules/.vite a/__pycache__; for f in node_modules/.vite/results a/__pycache__/m.pyc run.log; do echo $PWD >$f; done";
    world
        .inside_with(
            ONE,
            &format!(
                "{test}; mkdir node_modules/new; echo x >node_modules/new/index.js; echo x >source"
            ),
        )
        .ok();
    world.bare(test).ok();
    let ours = world.read("run.log");
    world
        .chiton(&["fork", "merge", "--yes"])
        .ok()
        .prints("generated on both sides");
    assert!(world.exists("source") && world.exists("node_modules/new/index.js"));
    assert_eq!(world.read("node_modules/.vite/results"), ours);

    // Two installations are not mixed. What no tool makes still conflicts.
    world.inside_with(TWO, "echo fork >node_modules/new/index.js; echo x >node_modules/second; echo fork >package-lock.json").ok();
    world
        .bare("echo user | tee node_modules/new/index.js >package-lock.json")
        .ok();
    world
        .chiton(&["fork", "merge", "--yes"])
        .exits(1)
        .says("conflict in package-lock.json");
    world
        .chiton(&["fork", "merge", "--yes", "--conflicts", "fork"])
        .ok();
    assert_eq!(
        (
            world.exists("node_modules/second"),
            &*world.read("package-lock.json")
        ),
        (false, "fork\n")
    );
}

fn in_conflict() -> World {
    let world = repository();
    world.write("poem", "first\nsecond\nthird\n");
    world
        .inside_with(ONE, "sed -i s/second/agent/ poem; echo new >a/new")
        .ok();
    world.bare("sed -i s/second/user/ poem").ok();
    world
}

#[test]
fn a_conflict_shows_both_sides_and_is_settled_in_each_way() {
    let markers = "first\n<<<<<<< workspace\nuser\n=======\nagent\n>>>>>>> fork\nthird\n";
    for (way, poem) in [
        ("workspace", "first\nuser\nthird\n"),
        ("fork", "first\nagent\nthird\n"),
        ("markers", markers),
        ("tool", "second\nuser\nagent\n"),
    ] {
        let world = in_conflict();
        let tool = r#"for f in "$BASE" "$LOCAL" "$REMOTE"; do sed -n 2p "$f"; done >"$MERGED""#;
        world
            .bare(&format!(
                "git config merge.tool mine; git config mergetool.mine.cmd '{tool}'"
            ))
            .ok();
        let before = world.tree(".");
        world
            .chiton(&["fork", "merge", "--yes"])
            .exits(1)
            .prints("| +user")
            .prints("| +agent")
            .says("--conflicts");
        assert_eq!(world.tree("."), before);
        world
            .chiton(&["fork", "merge", "--yes", "--conflicts", way])
            .ok();
        assert_eq!(
            (&*world.read("poem"), world.exists("a/new")),
            (poem, true),
            "{way}"
        );
        world
            .chiton(&["fork", "merge", "--yes"])
            .ok()
            .prints("Nothing is left");
        world.chiton(&["undo", "--yes"]).ok();
        assert_eq!(world.tree("."), before);
        world.chiton(&["fork", "list"]).prints("not merged");
    }
}

#[test]
fn in_a_terminal_each_conflict_is_asked_about_and_a_failing_tool_changes_nothing() {
    let world = in_conflict();
    world.bare("rm -r a; git config merge.tool bad; git config mergetool.bad.cmd false; git config mergetool.bad.trustExitCode true").ok();
    let before = world.tree(".");
    world
        .chiton(&["fork", "merge", "--yes", "--conflicts", "tool"])
        .exits(1)
        .says("did not settle");
    assert_eq!(world.tree("."), before);
    let mut terminal = world.terminal(super::SIZE, &["chiton", "fork", "merge"]);
    terminal
        .shows("a/new: the [w]orkspace's")
        .press("f\r")
        .shows("poem: the [w]orkspace's")
        .press("m\r");
    terminal.shows("Go ahead?").press("y\r").exits(0);
    assert_eq!(world.read("a/new"), "new\n");
    assert!(world.read("poem").contains("<<<<<<<"));
}

#[test]
fn merges_into_one_workspace_take_turns() {
    let world = repository();
    world.write("poem", &crate::undo::numbered(30));
    world.inside_with(ONE, "sed -i 's/line 2$/one/' poem").ok();
    world.inside_with(TWO, "sed -i 's/line 28/two/' poem").ok();
    let mut first = world.terminal(super::SIZE, &["chiton", "fork", "merge", "one"]);
    first.shows("Go ahead?");
    let second = world.start(&["chiton", "fork", "merge", "two", "--yes"]);
    crate::harness::eventually("the wait", || {
        second
            .so_far()
            .err
            .contains("waiting for another")
            .then_some(())
    });
    first.press("y\r").exits(0);
    second.wait().ok();
    assert!(world.read("poem").contains("one\n") && world.read("poem").contains("two\n"));
}

#[test]
fn what_is_granted_or_guarded_for_the_project_is_so_in_the_fork() {
    let world = repository();
    world.write(".gitignore", ".env\n");
    world.write(".env", SECRET);
    world.inside_with(ONE, "cat .env").says("--read .env)");
    world
        .inside_with(&["--fork=one", "--read", ".env"], "cat .env")
        .prints(SECRET);
    world
        .chiton(&["grant", "--read", ".env", "--for", "project"])
        .ok();
    world.inside_with(ONE, "cat .env").prints(SECRET);
    let original = world.inside_with(ONE, "cat ~/project/.env").says("denied");
    assert!(!original.out.contains(SECRET));

    world.config("[[rule]]\npath = '~/project/a/**'\naccess = 'write'\naction = 'deny'");
    world
        .inside_with(
            &["--fork=one", "--write", "b"],
            "echo x >a/new; echo x >b/new; echo x >~/project/b/direct; ls b",
        )
        .prints("new")
        .says("denied: write a/new");
    assert!(!world.exists("b/direct"));
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn a_virtual_environment_and_an_editable_install_run_the_forks_code() {
    let mut world = World::with_installed_programs();
    world.write("src/shop.py", "import sys\nprint('original', sys.prefix)\n");
    let install = |venv: &str| {
        format!(
            "python3 -m venv --without-pip {venv} && echo $PWD/src >$(echo {venv}/lib/*/site-packages)/shop.pth"
        )
    };
    let script = r#"printf '#!%s/.venv/bin/python\nimport shop\n' $PWD >.venv/bin/shop; chmod +x .venv/bin/shop"#;
    world
        .bare(&format!(
            "{} && {} && {script}; ln -s $PWD/src link",
            install(".venv"),
            install("~/elsewhere")
        ))
        .ok();
    let edit = "sed -i s/original/forked/ link/shop.py; cp .venv/bin/shop .venv/bin/new";
    let ran = world
        .inside_with(
            ONE,
            &format!("{edit}; .venv/bin/shop; . .venv/bin/activate; python -c 'import shop'"),
        )
        .ok();
    assert_eq!(
        ran.out
            .lines()
            .filter(|line| line.starts_with("forked") && line.contains("-one/project/.venv"))
            .count(),
        2,
        "{ran}"
    );

    for venv in ["project/.venv", "elsewhere"] {
        world.set("VIRTUAL_ENV", world.home.join(venv));
        world.add_to_path(&world.home.join(venv).join("bin"));
        world
            .chiton(&["--fork=one", "python", "-c", "import shop"])
            .ok()
            .prints("forked");
    }
    assert_eq!(world.denials().len(), 0);
    world.chiton(&["fork", "merge", "--yes"]).ok();
    world.chiton(&["fork", "discard", "--yes"]).ok();
    world
        .bare(".venv/bin/new")
        .ok()
        .prints(&format!("forked {}/.venv", world.workspace.display()));
}
