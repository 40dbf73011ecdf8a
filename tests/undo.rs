//! Undo that never loses work.

use libc::*;
use proptest::prelude::*;

use crate::call;
use crate::everyday::repository;
use crate::harness::{SECRET, World, eventually};
use crate::store::layout;

pub fn numbered(lines: usize) -> String {
    (1..=lines).map(|n| format!("line {n}\n")).collect()
}

fn without_git(tree: Vec<String>) -> Vec<String> {
    tree.into_iter()
        .filter(|entry| !entry.starts_with("\".git/"))
        .collect()
}

#[test]
fn whatever_a_command_destroys_comes_back() {
    for command in [
        "sed -i s/one/1/ a/file",
        "rm -r a ignored",
        "mv a b/moved",
        "for n in 1 2 3; do echo $n >a/$n; done",
        "git reset -q --hard",
        "git clean -qfdx",
        "git checkout -qf side",
        "git stash -qa",
        "git commit -qam second",
        "git gc -q --prune=now",
        "rm -rf .git",
        "git branch -qD side; git reflog expire --expire=now --all; git gc -q --prune=now",
        "git merge -q side -m merge --autostash",
    ] {
        let world = repository();
        world.bare("git checkout -qb side; echo side >b/file; git commit -qam side; git checkout -q main; echo ignored >.git/info/exclude").ok();
        world.write("ignored/big", &numbered(200));
        world
            .bare("echo staged >>a/file; git add a; echo unstaged >>a/file; echo new >untracked")
            .ok();
        let state = || {
            (without_git(world.tree(".")), world.bare("git fsck --no-dangling && git status -sb && git diff --cached && git log --all --format=%H%d").ok().out)
        };
        let before = state();
        world.inside(&format!("{command}; :")).ok();
        assert!(!world.events("write").is_empty(), "{command}");
        world.chiton(&["undo", "--to", "0", "--yes"]).ok();
        assert_eq!(state(), before, "{command}");
    }
}

#[test]
fn history_is_kept_if_the_user_has_built_on_it() {
    for start in ["git init -q; git commit -q --allow-empty -m first", ":"] {
        let world = World::new();
        world.bare(start).ok();
        world
            .inside("git init -q; echo x >made; git add .; git commit -qm agent")
            .ok();
        world
            .bare("git branch mine; git commit -q --allow-empty -m user")
            .ok();
        world
            .chiton(&["undo", "--to", "0", "--yes"])
            .ok()
            .prints("history was kept");
        assert!(!world.exists("made"));
        world
            .bare("git fsck && git log --format=%s")
            .ok()
            .prints("user\nagent\n");
    }
}

#[test]
fn one_hunk_goes_and_the_rest_stays() {
    let world = World::new();
    world.write("poem", &numbered(40));
    world
        .inside("sed -i 's/line 2$/top/; s/line 20$/middle/; s/line 39$/end/' poem; :")
        .ok();
    world.bare("sed -i 's/line 10$/user/' poem").ok();
    let expected = numbered(40).replace("line 10\n", "user\n");
    world
        .chiton(&["undo", "--path", "poem", "--hunk", "4", "--yes"])
        .exits(1)
        .says("has 3 hunks");
    world
        .chiton(&["undo", "--path", "poem", "--hunk", "2", "--yes"])
        .ok();
    assert_eq!(
        world.read("poem"),
        expected
            .replace("line 2\n", "top\n")
            .replace("line 39\n", "end\n")
    );
    world
        .chiton(&["undo", "--path", "poem", "--hunk", "2", "--yes"])
        .exits(1)
        .says("left to undo");
    world.chiton(&["undo", "--call", "1", "--yes"]).ok();
    assert_eq!(world.read("poem"), expected);
    world
        .chiton(&["undo", "--path", "mistyped", "--yes"])
        .exits(1)
        .says("no change to that path");
}

#[test]
fn a_hunk_a_file_and_all_after_a_call_are_undone_from_the_screen() {
    let world = World::new();
    for name in &["a", "b"] {
        world.write(name, &numbered(30));
    }
    let script = "touch first; sed -i 's/line 2$/top/; s/line 29$/end/' a b; read";
    let mut terminal = world.terminal(
        (200, 50),
        &["chiton", "--mode", "auto", "bash", "-c", script],
    );
    let becomes =
        |name: &str, text: String| eventually(name, || (world.read(name) == text).then_some(()));
    terminal
        .shows("b +2 -2")
        .command("d")
        .shows("› @@ -1,5")
        .press("n")
        .shows("› @@ -26")
        .press("h")
        .shows("Undo 1 hunk of call 2")
        .press("y");
    becomes("a", numbered(30).replace("line 2\n", "top\n"));
    terminal.press("nf").shows("revert   b").press("y");
    becomes("b", numbered(30));
    terminal
        .command("t")
        .press("kU")
        .shows("revert   a")
        .press("y");
    becomes("a", numbered(30));
    assert!(world.exists("first"));
}

#[test]
fn a_conflict_shows_what_changed_since() {
    let world = World::new();
    world.write("file", "old\n");
    world.inside("echo agent >file").ok();
    world.write("file", "user\n");
    world
        .chiton(&["undo", "--yes"])
        .exits(1)
        .prints("| -agent\n")
        .prints("| +user\n");
    assert_eq!(world.read("file"), "user\n");
}

#[test]
fn a_conflict_over_permissions_says_so_and_offers_only_what_is_left_to_try() {
    let world = World::new();
    world.inside("echo agent >file").ok();
    world.bare("chmod 700 file").ok();
    let refusal = |flags: &[&str]| {
        world
            .chiton(&[&["undo", "--yes"], flags].concat())
            .exits(1)
            .says("its permissions have changed since")
    };
    refusal(&[]).says("add the later calls");
    refusal(&["--to", "0"]).lacks("later calls").says("--path");
    assert_eq!(world.read("file"), "agent\n");
}

#[test]
fn a_missing_blob_or_an_unwritable_target_changes_nothing() {
    for damage in ["missing", "damaged", "unwritable"] {
        let world = World::new();
        world.write("a", "first");
        world.write("z/file", "last");
        world.inside("rm a z/file").ok();
        match damage {
            "missing" => {
                let last = layout::records(&world).pop().unwrap();
                let cut = format!("truncate -s {} {}", last.offset, last.pack.display());
                world.bare(&cut).ok();
            }
            "damaged" => layout::damage(&world, "last"),
            _ => drop(world.bare("chmod 555 z").ok()),
        }
        world
            .chiton(&["undo", "--yes"])
            .exits(1)
            .says("nothing was changed");
        assert!(!world.exists("a"), "{damage}");
        world.chiton(&["undo", "--path", "a", "--yes"]).ok();
    }
}

#[test]
fn recording_changes_nothing_in_git() {
    let world = repository();
    world.bare("git clone -q . ../library; git -c protocol.file.allow=always submodule -q add ../library sub; echo a >>a/file; git add a; echo b >>a/file").ok();
    let before = world.tree(".git");
    let session = world.attended(
        &[],
        "echo x | tee -a a/file sub/b/file; echo ready; sleep 600",
    );
    session.line("ready");
    session.signal(rustix::process::Signal::KILL);
    session.wait();
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(
        (world.tree(".git"), world.read("sub/b/file")),
        (before, "two\n".into())
    );
}

#[test]
fn what_cannot_be_kept_asks_and_is_listed() {
    let world = World::new();
    world.config("[store]\nmax_file_size = '1 KiB'");
    world.write("huge", &numbered(1000));
    world.write("small", "small");
    world.inside("echo x >huge").fails().says("no way to undo");
    assert_eq!(world.read("huge"), numbered(1000));

    // Neither deleting a large file nor making one needs a copy of it.
    world.inside("cat huge >small; rm huge").ok();
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(
        (world.read("small"), world.read("huge")),
        ("small".into(), numbered(1000))
    );

    world.write("huge", &numbered(2000));
    let session = world.attended(&[], "echo x >huge");
    world.answer("store.max_file_size", &["approve"]);
    session.wait().ok();
    world
        .chiton(&["undo", "--to", "0", "--yes"])
        .prints("huge stays as it is");
    assert_eq!(world.read("huge"), "x\n");
}

#[test]
fn undo_works_without_git() {
    let mut world = World::new();
    world.write("file", "old\n");
    world.set("PATH", world.root.join("bin"));
    world.chiton(&["/bin/sh", "-c", "echo new >file"]).ok();
    world.chiton(&["diff"]).prints("-old\n+new\n");
    world.chiton(&["undo", "--yes"]).ok();
    world
        .chiton(&["--fork", "/bin/sh", "-c", "echo forked >>file"])
        .ok();
    world.chiton(&["fork", "merge", "--yes"]).ok();
    assert_eq!(world.read("file"), "old\nforked\n");
}

#[test]
fn ignores_modes_symlinks_and_hard_links_are_exact_both_ways() {
    let world = repository();
    world.bare("echo a >.gitignore; ln -s a link; ln a/file twin; ln b/file other; echo x >c; ln c d; mkdir -m 2750 empty").ok();
    let before = world.tree(".");
    world.inside("echo b >.gitignore; chmod 751 b; ln -sfn b link; echo more >>twin; sed -i s/two/2/ other; rm c d; rmdir empty; ln twin third").ok();
    let after = world.tree(".");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.tree("."), before);
    world.chiton(&["redo", "--yes"]).ok();
    assert_eq!(world.tree("."), after);
}

#[test]
fn the_agent_is_told_once_what_was_reverted() {
    let world = World::new();
    world.write(
        "prompt.json",
        r#"{"hook_event_name":"UserPromptSubmit","prompt":"Go on."}"#,
    );
    let prompt = || {
        world
            .inside_with(
                &["--profile", "demo"],
                "$(command -v chiton) __hook $CHITON_HOOK_SOCKET <prompt.json; :",
            )
            .ok()
    };
    world.inside("touch made").ok();
    world.chiton(&["undo", "--yes"]).ok();
    prompt()
        .prints("additionalContext")
        .prints("made (deleted)");
    prompt().lacks("made");
}

#[test]
fn undo_touches_only_what_was_recorded_and_lists_what_it_cannot_reverse() {
    let world = repository();
    let server = crate::harness::Server::start();
    world.write(".env", SECRET);
    world.write("target/debug/old", "old");
    world.config("rule = [{command = 'git push *', action = 'allow'}]");
    let script = format!(
        "mkdir new; touch new/made; echo built >target/debug/old; curl -s {}; git push nowhere; :",
        server.url("/")
    );
    world
        .inside_with(&["--allow-host", &server.host()], &script)
        .ok();
    world.write("new/later", "the user's");
    let undone = world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    undone
        .prints("target/debug/old stays as it is")
        .prints(&format!("sent to {}", server.host()))
        .prints("`git push nowhere` cannot be taken back");
    assert_eq!(
        [".env", "target/debug/old", "new/later"].map(|name| world.read(name)),
        [SECRET, "built\n", "the user's"]
    );
    assert!(!world.exists("new/made"));
}

#[test]
fn writes_through_a_mapping_or_a_long_open_descriptor_are_covered() {
    let world = World::new();
    world.write("mapped", "old content");
    world.write("source", "NEW");
    let map = call!(SYS_openat, "-100 s:mapped {O_RDWR}")
        + &call!(SYS_mmap, "0 11 3 {MAP_SHARED} %0 0")
        + &call!(SYS_close, "%0");
    let fill = call!(SYS_openat, "-100 s:source 0")
        + &call!(SYS_truncate, "s:mapped 11")
        + &call!(SYS_nanosleep, "longs:0,300000000 0")
        + &call!(SYS_read, "%3 %1 3");
    world
        .inside(&format!(
            "exec 7>log; syscalls {map}{fill}; echo early >&7; sleep 0.3; mv log renamed; echo late >&7"
        ))
        .ok();
    let after = world.tree(".");
    assert_eq!(
        [world.read("mapped"), world.read("renamed")],
        ["NEW content", "early\nlate\n"]
    );
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(
        (world.read("mapped").as_str(), world.tree(".").len()),
        ("old content", 3)
    );
    world.chiton(&["redo", "--yes"]).ok();
    assert_eq!(world.tree("."), after);
}

#[test]
fn a_symlink_that_the_agent_swaps_in_does_not_mislead_a_restore() {
    let world = World::new();
    world.write("folder/file", "the user's");
    world.write("~/outside/kept", "canary");
    let before = world.tree("~/outside");
    let session = world.attended(&[], "rm folder/file; echo ready; while :; do mv -T folder aside; ln -s ~/outside folder; rm folder; mv -T aside folder; done");
    session.line("ready");
    eventually("an undo to get through", || {
        world
            .chiton(&["undo", "--call", "1", "--yes"])
            .status
            .filter(|status| *status == 0)
    });
    assert_eq!(world.tree("~/outside"), before);
}

proptest! {
    #![proptest_config(proptest::test_runner::Config { cases: 15, ..crate::fidelity::config() })]

    /// Each edit is to a line of its own, by the agent or by the user, while one session runs.
    #[test]
    fn the_users_edits_in_between_stay(edits in prop::collection::btree_map((0..2_usize, 1..10_usize), (any::<bool>(), 0..3_usize), 1..8).prop_map(Vec::from_iter).prop_shuffle()) {
        let world = World::new();
        (0..2).for_each(|file| world.write(&format!("file{file}"), &numbered(40)));
        world.bare("cp -a . ../expected; mkfifo ../orders").ok();
        let session = world.attended(&["--read", "../orders"], "echo ready; while :; do read -r order <../orders; sh -c \"$order\"; done");
        session.line("ready");
        for (number, ((file, place), (is_agents, kind))) in edits.iter().enumerate() {
            let edit = format!("sed -i '/^line {}$/{}' file{file}", place * 4, ["d", "c changed", "a added"][*kind]);
            if *is_agents {
                world.bare(&format!("echo \"{edit}; echo done {number}.\" >../orders")).ok();
                session.line(&format!("done {number}."));
            } else {
                world.bare(&format!("{edit}; cd ../expected; {edit}")).ok();
            }
        }
        let after = world.tree(".");
        let patch = world.chiton(&["diff"]).ok().out;
        for ((_, place), (_, kind)) in edits.iter().filter(|((_, place), (is_agents, _))| !is_agents && edits.iter().filter(|edit| edit.0.1 == *place).count() == 1) {
            prop_assert!(!patch.contains(&format!("\n-line {}\n", place * 4)), "{kind}: {patch}");
        }
        world.chiton(&["undo", "--to", "0", "--yes"]).ok();
        prop_assert_eq!(world.tree("."), world.tree("../expected"));
        world.chiton(&["redo", "--yes"]);
        prop_assert_eq!(world.tree("."), after);
    }
}
