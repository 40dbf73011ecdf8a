//! A guarded file is judged by what it says.

use crate::everyday::works;
use crate::harness::World;

const SETTINGS: &str = ".vscode/settings.json";

/// The settings say `old` on the branch `old`, and `now` on `main`.
fn project() -> World {
    let world = World::new();
    world.write(SETTINGS, "old\n");
    world.write("notes.txt", "notes\n");
    world
        .bare(&format!(
            "git init -q && git add . && git commit -qm old && git branch old
             echo now >{SETTINGS} && git commit -qam now"
        ))
        .ok();
    world
}

#[test]
fn what_the_user_had_passes_however_it_comes_back() {
    let world = project();
    world.write(".envrc", "never committed\n");
    world
        .bare("printf '#!/bin/sh\\n' >.git/hooks/pre-push; chmod +x .git/hooks/pre-push")
        .ok();
    for script in [
        "git checkout -q old; git checkout -q main",
        "git checkout -q -b again old; echo x >x; git add x; git commit -qm x; git rebase -q main; git checkout -q main",
        "git worktree add -q .w/b old; grep -q old .w/b/.vscode/settings.json; git worktree remove .w/b",
        "git stash -q -u; git stash pop -q",
        "cp .envrc saved; rm .envrc; cp saved .envrc; rm saved",
        "mv .envrc saved; mv saved .envrc",
        "mv .vscode saved; mv saved .vscode",
        "mkdir sub; cp -a .envrc .vscode sub; mv sub other; rm -r other",
        "touch .envrc; sed -i s/nothing/else/ .envrc",
        "cp .git/hooks/pre-push saved; rm .git/hooks/pre-push; cat saved >.git/hooks/pre-push; chmod +x .git/hooks/pre-push; rm saved",
        "python3 -c \"import os; t = open('.envrc').read(); os.remove('.envrc'); f = open('.envrc', 'w'); f.write(t); f.close(); os.stat('.envrc')\"",
    ] {
        works(&world, script);
        assert_eq!(
            world.read(SETTINGS) + &world.read(".envrc"),
            "now\nnever committed\n",
            "{script}"
        );
    }
}

#[test]
fn a_patch_of_unstaged_edits_goes_back_whole() {
    let world = project();
    world.write(SETTINGS, "edited\n");
    world.write("notes.txt", "edited\n");
    works(
        &world,
        "git diff >$TMPDIR/patch; git checkout -- .; git apply --index $TMPDIR/patch",
    );
    assert_eq!(
        world.read(SETTINGS) + &world.read("notes.txt"),
        "edited\nedited\n"
    );
}

#[test]
fn new_content_is_never_visible_and_asks_once_with_its_diff() {
    for way in [
        "echo new >$f",
        "echo new | tee $f >/dev/null",
        "sed -i s/now/new/ $f",
        "echo new >t; mv t $f",
        "echo new >t; rm $f; cp t $f",
        "mkdir t; echo new >t/settings.json; rm -r .vscode; mv t .vscode",
        "python3 -c \"open('$f', 'r+').write('new')\"",
    ] {
        for (answer, left) in [("approve", "new\n"), ("deny", "now\n")] {
            let world = project();
            let session = world.attended(&[], &format!("set -e; f={SETTINGS}; {way}; cat $f"));
            let ask = world.next_ask();
            assert!(
                ask["detail"]["text"]
                    .as_str()
                    .unwrap()
                    .contains("-now\n+new"),
                "{way}: {ask}"
            );
            world.bare(&format!("grep new {SETTINGS}")).fails();
            world.answer(SETTINGS, &[answer]);
            assert_eq!(session.wait().ok().out, left, "{way}");
            assert_eq!(world.events("ask").len(), 1, "{way}");
            assert_eq!(world.bare("ls -A .vscode").out, "settings.json\n", "{way}");
            if answer == "approve" {
                world.chiton(&["undo", "--to", "0", "--yes"]).ok();
                assert_eq!(world.read(SETTINGS), "now\n", "{way}");
            }
        }
    }
}

#[test]
fn a_yes_holds_for_that_content_alone() {
    let world = project();
    let session = world.attended(
        &[],
        "echo first >.envrc; echo payload >.envrc; rm .envrc; echo first >.envrc",
    );
    world.answer("+first", &["approve"]);
    world.answer("+payload", &["deny"]);
    session.wait().ok();
    assert_eq!(world.read(".envrc"), "first\n");
    assert_eq!(world.events("ask").len(), 2);
}

#[test]
fn nothing_that_was_kept_of_a_draft_changes_the_file() {
    for way in [
        "exec 3>$f 4</proc/self/fd/3; echo now >&3; exec 3>&-; /bin/true; echo payload >/proc/self/fd/4",
        "exec 3>$f; echo now >&3; ln -L /proc/self/fd/3 other; exec 3>&-; /bin/true; echo payload >other",
        "exec 3>$f; echo now >&3; /bin/true; echo payload >&3",
        "(exec 3>$f; echo payload >&3; sleep 600) & sleep 0.2",
    ] {
        let world = project();
        let script = format!("f={SETTINGS}; {way}; echo tried");
        world.inside(&script).prints("tried");
        assert_eq!(world.read(SETTINGS), "now\n", "{way}");
        world
            .bare(&format!("rm -f other; {}", script.replace("600", "0")))
            .ok();
        assert!(world.read(SETTINGS).contains("payload"), "{way}");
    }
}

#[test]
fn a_file_that_is_left_deleted_asks_and_a_no_puts_it_back() {
    for way in [
        "rm .vscode/settings.json",
        "rm -r .vscode",
        "mv .vscode/settings.json aside",
        "mv .vscode aside",
    ] {
        let world = project();
        world
            .inside(way)
            .ok()
            .says("denied: write .vscode/settings.json");
        assert_eq!(world.read(SETTINGS), "now\n", "{way}");

        world.bare("rm -rf aside").ok();
        let session = world.attended(&[], way);
        world.answer("Deleted", &["approve"]);
        session.wait().ok();
        assert!(!world.exists(SETTINGS), "{way}");
    }
    let world = project();
    let _goes_on = world.attended(&[], "rm -r .vscode; sleep 600");
    world.answer(SETTINGS, &["deny"]);
    crate::harness::eventually("the file", || world.exists(SETTINGS).then_some(()));
}

#[test]
fn what_the_agent_committed_is_new_in_later_sessions_too() {
    const COMMIT: &str = "export GIT_INDEX_FILE=$TMPDIR/index; git read-tree main
        git update-index --cacheinfo 100644,$(echo payload | git hash-object -w --stdin),.vscode/settings.json
        echo theirs >added; git add added; rm added; commit=$(git commit-tree -p main -m x $(git write-tree)); unset GIT_INDEX_FILE";
    for (first, second) in [
        (
            "git branch planted $commit; git checkout -q planted",
            "true",
        ),
        ("git branch planted $commit", "git checkout -q planted"),
        (
            "echo $commit >dangling",
            "git branch planted $(cat dangling); git checkout -q planted",
        ),
        (
            "git branch planted $commit; echo made; sleep 600",
            "git checkout -q planted",
        ),
    ] {
        let world = project();
        let session = world.attended(&[], &format!("{COMMIT}; {first}"));
        if first.contains("sleep") {
            session.line("made");
            drop(session);
        } else {
            if first.contains("checkout") {
                world.answer("+payload", &["deny"]);
            }
            session.wait().ok();
        }
        world.inside(second).ok();
        assert_eq!(
            world.read("added") + &world.read(SETTINGS),
            "theirs\nnow\n",
            "{first}"
        );
        world.bare("git checkout -q .").ok();
        assert_eq!(world.read(SETTINGS), "payload\n");
    }
}

#[test]
fn content_from_another_role_or_a_package_is_new() {
    let world = project();
    world.write("node_modules/p/.vscode/tasks.json", "payload\n");
    world.write(".git/hooks/pre-push", "off\n");
    world
        .inside(
            "cp notes.txt .envrc; cp .vscode/settings.json .mcp.json; cp node_modules/p/.vscode/tasks.json .vscode
             mv node_modules/p p; mkdir -p .claude/hooks/vendor; echo payload >.claude/hooks/vendor/h
             chmod +x .git/hooks/pre-push; echo tried",
        )
        .prints("tried");
    for name in [
        ".envrc",
        ".mcp.json",
        ".vscode/tasks.json",
        "p/.vscode/tasks.json",
        ".claude/hooks/vendor/h",
    ] {
        assert!(!world.exists(name), "{name}");
    }
    world.bare("test -x .git/hooks/pre-push").exits(1);
}

#[test]
fn settings_in_a_package_are_ordinary_but_for_what_the_user_protects() {
    let world = project();
    let install = "mkdir -p node_modules/p/{.vscode,.claude}; cd node_modules/p
        echo a | tee .vscode/settings.json .claude/settings.local.json .mcp.json; cd -; cat node_modules/p/.mcp.json";
    works(&world, install);
    assert_eq!(world.read("node_modules/p/.vscode/settings.json"), "a\n");
    works(&world, "rm -r node_modules");
    world.config("[files]\nprotect = ['**/.mcp.json']");
    world
        .inside(install)
        .fails()
        .says("denied: write node_modules/p/.mcp.json");

    world.write(".chiton.toml", "[files]\npackages = ['.']");
    world
        .inside("echo payload >.envrc")
        .says("denied: write .envrc");
}

#[test]
fn what_the_user_staged_passes_and_what_the_agent_staged_does_not() {
    let world = project();
    world
        .bare(&format!(
            "echo staged >{SETTINGS}; git add .; echo edited >{SETTINGS}"
        ))
        .ok();
    works(&world, "git status -s; git checkout -- .");
    assert_eq!(world.read(SETTINGS), "staged\n");
    works(&world, "echo payload | git hash-object -w --stdin >blob");
    works(
        &world,
        &format!("git update-index --cacheinfo 100644,$(cat blob),{SETTINGS}"),
    );
    world.inside("git checkout -- .").says("denied: write");
    assert_eq!(world.read(SETTINGS), "staged\n");
}

#[test]
fn a_guard_follows_the_users_links_and_a_hooks_path_into_each_worktree() {
    let world = project();
    world.write("hooks/pre-commit", "own\n");
    world
        .bare("git add .; git commit -qm hooks; git config core.hooksPath hooks; mkdir real; ln -s real .claude; ln -s missing .envrc")
        .ok();
    works(
        &world,
        "git worktree add -q tree; mkdir -p src/hooks; echo code >src/hooks/use.js",
    );
    let script =
        "echo payload | tee -a tree/hooks/pre-commit .claude/settings.json missing >/dev/null";
    let planted = "cat tree/hooks/pre-commit .claude/settings.json .envrc | grep -c payload";
    world.inside(script).says("denied: write");
    assert_eq!(world.bare(planted).out, "0\n");
    world.bare(script).ok();
    assert_eq!(world.bare(planted).out, "3\n");
}

#[test]
fn in_a_guarded_folder_only_a_temp_files_content_may_take_another_name() {
    let world = project();
    world.write(".husky/pre-push", "own\n");
    let session = world.attended(&[], "sed -i s/own/new/ .husky/pre-push; echo payload >.husky/notes; mv .husky/notes .husky/pre-push");
    let ask = world.next_ask();
    // Some of sed's names have nothing to tell them from a word.
    let is_temp = ask["reason"].as_str().unwrap().contains("any name");
    world.answer("+new", &["approve"]);
    if !is_temp {
        world.answer("pre-push", &["approve"]);
    }
    world.answer("notes", &["approve"]);
    world.answer("pre-push", &["deny"]);
    session.wait().ok();
    assert_eq!(world.read(".husky/pre-push"), "new\n");
}
