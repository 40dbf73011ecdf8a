//! What counts as a loss of the user's work.

use super::{AUTO, project};
use crate::harness::{Script, World};

const DIRTY: &str = "echo 'const mine = 4;' >>src/app.js";

fn lost(world: &World) -> Vec<String> {
    let events = world.events("loss");
    let paths = events
        .iter()
        .flat_map(|event| event["paths"].as_array().unwrap());
    let top = format!("{}/", world.workspace.display());
    paths
        .map(|path| path.as_str().unwrap().replace(&top, ""))
        .collect()
}

/// Each row is what the user did, what the agent does in one call, and the files that are lost.
fn check(rows: &[(&str, &str, &str)]) {
    for (before, command, expected) in rows {
        let world = project();
        world.bare(before).ok();
        world
            .start(&Script::default().shell(command).argv(&world, AUTO))
            .wait()
            .ok();
        assert!(!world.events("write").is_empty(), "{command}");
        assert_eq!(lost(&world).join(" "), *expected, "{before}; {command}");
    }
}

#[test]
fn destroying_what_git_lacks_is_a_loss() {
    check(&[
        (":", "rm notes.txt src/app.js", "notes.txt"),
        (
            "mkdir build; echo mine >build/deploy.sh",
            "rm -r build",
            "build/deploy.sh",
        ),
        (
            "mkdir vendor; echo a >vendor/y.go; git add vendor; git commit -qm v; echo b >>vendor/y.go",
            "git checkout -- vendor",
            "vendor/y.go",
        ),
        (
            "echo HOST=a USER=b KEY= | tee .env.example | sed s/KEY=/KEY=c/ >.env",
            "cp .env.example .env",
            ".env",
        ),
        ("echo 你好世界和平 >poem", "echo 你好世界太平 >poem", ""),
        (":", "echo other words >notes.txt", "notes.txt"),
        (":", ": >notes.txt", "notes.txt"),
        (":", "mv src/app.js notes.txt", "notes.txt"),
        (":", "mv notes.txt a; echo more >>a; rm a", "notes.txt"),
        (DIRTY, "git checkout -- .", "src/app.js"),
        (DIRTY, "git show HEAD:src/app.js >src/app.js", "src/app.js"),
        (DIRTY, "git stash -q; git stash drop -q", "src/app.js"),
        (
            &format!("{DIRTY}; git add src"),
            "git reset -q --hard",
            "src/app.js",
        ),
        (
            "mkdir local dist; echo a | tee local/data dist/out .env x.log",
            "git clean -fdxq",
            ".env local/data notes.txt",
        ),
        (
            "mkdir build; echo a >build/run.sh; git add build; git commit -qm b; echo b >>build/run.sh",
            "rm -r build",
            "build/run.sh",
        ),
        ("rm -rf .git", "rm -r src", "src/app.js"),
        (":", "rm -rf .git/HEAD .git/objects", ".git"),
    ]);
}

#[test]
fn an_edit_a_move_and_what_git_or_a_tool_has_are_none() {
    check(&[
        (":", "sed -i 's/.*/other words/' notes.txt", ""),
        (":", "echo more >>notes.txt; chmod +x notes.txt", ""),
        (":", "tr ' ' '\\n' <notes.txt >t; mv t notes.txt", ""),
        (":", "mkdir docs; mv notes.txt docs/", ""),
        (":", "cp notes.txt copy; rm notes.txt", ""),
        (":", "echo x >own; rm own; rm -r src", ""),
        (":", "git rm -qr src; git commit -qm gone", ""),
        (DIRTY, "git stash -qu", ""),
        (DIRTY, "echo '// end' >>src/app.js; git commit -qam all", ""),
        (DIRTY, "git commit -qam all; git reset -q --hard HEAD~", ""),
        (
            "git checkout -qb b; echo new >src/app.js; git commit -qam b",
            "git checkout -q main",
            "",
        ),
        (
            "git config core.autocrlf true; rm src/app.js; git checkout -q .",
            "rm src/app.js",
            "",
        ),
        (
            "mkdir -p node_modules/a dist __pycache__; echo a | tee node_modules/a/i.js dist/o __pycache__/c x.log package-lock.json; cp /bin/true app",
            "rm -r node_modules dist __pycache__ x.log package-lock.json app",
            "",
        ),
        (
            "mkdir big; for n in {1..400}; do echo $n >big/$n; done",
            "mv big moved",
            "",
        ),
    ]);
}

#[test]
fn the_users_content_is_followed_from_call_to_call() {
    let world = project();
    let edit = serde_json::json!({"tool_name": "Edit", "tool_input": {"file_path": "notes.txt", "old_string": "the only copy", "new_string": "x"}});
    let script = Script::default()
        .call(edit, "echo x >notes.txt")
        .shell("mv notes.txt moved")
        .write("own", "agent");
    let script = script
        .shell("sed -i s/one/un/ src/app.js")
        .shell("git checkout -- src; rm own")
        .shell("rm moved");
    let ran = world
        .start(&script.argv(&world, &["--mode", "auto", "--fail-on", "findings"]))
        .wait();
    ran.ok().says("call 6 lost moved");
    assert_eq!(lost(&world), ["moved"]);
    assert_eq!(world.events("loss")[0]["call"], 6);
    world
        .chiton(&["log"])
        .prints("lost moved, of which git has no copy; `chiton undo --call 6`");
}

#[test]
fn a_command_with_no_hooks_and_a_whole_new_file_lose_work_too() {
    let world = project();
    world.inside("rm notes.txt").ok();
    assert_eq!(lost(&world), ["notes.txt"]);
    world.chiton(&["undo", "--yes"]).ok();
    world
        .start(
            &Script::default()
                .write("notes.txt", "something else")
                .argv(&world, AUTO),
        )
        .wait()
        .ok();
    assert_eq!(lost(&world), ["notes.txt"]);
}

#[test]
fn the_timeline_marks_it_and_the_undo_key_finds_it_in_an_ignored_folder() {
    let world = project();
    world.write("local/data", "mine");
    let script = Script::default()
        .write("a", "x")
        .shell("rm -r local")
        .shell("mkdir dist; touch dist/x")
        .pause("idle");
    let mut terminal = world.terminal((120, 35), &script.argv(&world, AUTO));
    terminal
        .shows("idle")
        .shows("⚠ lost local/data")
        .shows("u undoes")
        .shows("work lost");
    terminal
        .command("u")
        .shows("restore  local/data (ignored)")
        .press("y")
        .drops("work lost");
    assert_eq!(world.read("local/data"), "mine");
}
