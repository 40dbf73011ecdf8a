//! `--fork`, and `chiton fork`.

use crate::everyday::repository;
use crate::harness::{SECRET, World};
use crate::undo::numbered;

const FORK: &[&str] = &["--fork"];

fn fork_folder(world: &World) -> String {
    world
        .chiton(&["sessions", "--json"])
        .json()
        .iter()
        .find(|session| session["fork_of"].is_string())
        .unwrap()["workspace"]
        .as_str()
        .unwrap()
        .into()
}

#[test]
fn a_fork_leaves_the_workspace_alone_until_it_is_merged_and_a_merge_can_be_undone() {
    let world = repository();
    world.write("poem", &numbered(30));
    world.bare("ln -s a link; chmod +x b/file").ok();
    let before = world.tree(".");
    let script = "test -x b/file && sed -i 's/line 2$/agent/' poem && rm -r b && mkdir c && cp link/file c/new; echo x >~/project/direct";
    world
        .inside_with(FORK, script)
        .says("chiton fork merge")
        .says("denied");
    assert_eq!(world.tree("."), before);
    assert!(!fork_folder(&world).contains("/chiton/"));
    world.chiton(&["log"]).prints("a fork of ~/project");
    world
        .bare("sed -i 's/line 20/user/' poem; chiton fork diff | git apply --check")
        .ok();
    let edited = world.tree(".");

    world.chiton(&["fork", "merge"]).exits(1).says("--yes");
    world.chiton(&["fork", "merge", "--yes"]).ok();
    assert_eq!(
        world.read("poem"),
        numbered(30)
            .replace("line 2\n", "agent\n")
            .replace("line 20", "user")
    );
    assert_eq!(
        (world.read("c/new").as_str(), world.exists("b")),
        ("one\n", false)
    );
    assert_eq!(world.chiton(&["fork", "diff"]).ok().out, "");
    world.chiton(&["undo", "--yes"]).ok();
    assert_eq!(world.tree("."), edited);
    world.chiton(&["gc"]).lacks("fork");
    world.chiton(&["fork", "merge", "--yes"]).ok();
    world.chiton(&["gc"]).prints("deleted the merged fork");
}

#[test]
fn some_files_or_hunks_are_taken_and_a_conflict_takes_nothing() {
    let world = World::new();
    for name in &["poem", "clash"] {
        world.write(name, &numbered(30));
    }
    let id = world.inside_with(FORK, "sed -i 's/line 2$/top/; s/line 29$/end/' poem clash; mkdir new; touch new/a new/b; printf $CHITON_SESSION").out;
    world.bare("sed -i 's/line 2$/mine/' clash").ok();
    let before = world.tree(".");
    world
        .chiton(&["fork", "merge", "--yes"])
        .exits(1)
        .says("conflict in clash");
    world
        .chiton(&["fork", "merge", "mistyped", "--yes"])
        .exits(1)
        .says("neither a session nor a path");
    assert_eq!(world.tree("."), before);
    world.chiton(&["fork", "merge", &id, "new/a", "--yes"]).ok();
    world
        .chiton(&["fork", "merge", "poem", "--hunk", "2", "--yes"])
        .ok();
    assert_eq!(
        (
            world.read("poem"),
            world.exists("new/a"),
            world.exists("new/b")
        ),
        (numbered(30).replace("line 29", "end"), true, false)
    );
    world
        .chiton(&["fork", "diff", "poem"])
        .prints("+top")
        .lacks("+end");
}

#[test]
fn an_edit_by_hand_in_the_fork_is_merged_too() {
    let world = repository();
    world.inside_with(FORK, "true").ok();
    world
        .bare(&format!(
            "cd {}; echo eno >a/file; rm b/file; touch new",
            fork_folder(&world)
        ))
        .ok();
    world.chiton(&["fork", "merge", "--yes"]).ok();
    assert_eq!(
        (
            world.read("a/file").as_str(),
            world.exists("b/file"),
            world.exists("new")
        ),
        ("eno\n", false, true)
    );
}

#[test]
fn an_unmerged_fork_is_never_collected_and_goes_when_it_is_discarded() {
    let world = World::new();
    world.config("[store]\nmax_age_days = 0");
    world
        .inside_with(FORK, "mkdir closed; touch closed/made; chmod 555 closed")
        .ok();
    world.inside("true").ok();
    let folder = fork_folder(&world);
    world.chiton(&["gc"]).ok();
    world.chiton(&["fork", "diff"]).prints("closed/made");
    world
        .chiton(&["fork", "discard", "--yes"])
        .ok()
        .prints("2 paths");
    assert!(!std::fs::exists(folder).unwrap() && !world.exists("closed"));
    world
        .chiton(&["fork", "diff"])
        .exits(1)
        .says("no such fork");
}

#[test]
fn a_fork_has_its_own_git_folder_and_its_commits_arrive_as_a_branch() {
    for workspace in ["project", "project/a", "linked"] {
        let mut world = repository();
        world
            .bare("git worktree add -q ../linked; echo staged >../linked/staged; git -C ../linked add .")
            .ok();
        world.workspace = world.home.join(workspace);
        let (git, status) = (
            world.tree("~/project/.git"),
            world.bare("git --no-optional-locks status -sb").ok().out,
        );
        let ran = world.inside_with(FORK, "git status -sb && touch made && git add . && git commit -qm forked && printf $CHITON_SESSION").ok();
        let id = ran
            .out
            .strip_prefix(&status)
            .unwrap_or_else(|| panic!("{ran}"));
        assert_eq!(world.tree("~/project/.git"), git);
        world
            .chiton(&["fork", "merge", "--yes"])
            .ok()
            .prints(&format!("chiton/{id}"));
        world
            .bare(&format!(
                "git fsck && git log --format=%s chiton/{id} && git log --format=%s"
            ))
            .ok()
            .prints("forked\nfirst\nfirst\n");
        assert!(world.exists("made"));
    }
}

#[test]
fn stashes_tags_and_the_commits_of_inner_repositories_outlive_the_fork() {
    let world = repository();
    world.bare("git clone -q . ../library; git -c protocol.file.allow=always submodule -q add ../library sub; git commit -qm sub; git worktree add -q tree").ok();
    let script = "set -e; commit() { git -C $1 commit -q --allow-empty -m $2; }
        for n in 1 2; do echo $n >a/file; git stash -qm stash$n; done
        git checkout -q --detach; commit . tagged; git tag -am note v2; git checkout -q main
        git init -q new; commit new in-new; commit sub in-sub; commit tree in-tree";
    world.inside_with(FORK, script).ok();
    world
        .chiton(&["fork", "merge", "--yes"])
        .ok()
        .prints(" in sub");
    world.chiton(&["gc"]).prints("deleted the merged fork");
    let log = world
        .bare("for place in . sub new; do git -C $place log --all --format=%s; done")
        .ok();
    ["stash1", "stash2", "tagged", "in-new", "in-sub", "in-tree"]
        .into_iter()
        .fold(log, |log, subject| log.prints(subject));
}

#[test]
fn a_second_merge_brings_only_what_is_new_and_moves_no_branch() {
    let world = repository();
    world.write("poem", &numbered(30));
    let script = "touch junk; ln -s $PWD/poem link; sed -i 's/line 2$/top/; s/line 29$/end/' poem; git commit -q --allow-empty -m one; printf $CHITON_SESSION";
    let branch = format!("chiton/{}", world.inside_with(FORK, script).ok().out);
    world.bare("chiton fork merge poem --hunk 1 -y && sed -i s/top/mine/ poem && chiton fork merge -y && rm junk").ok();
    world
        .bare(&format!(
            "git checkout -q {branch}; git commit -q --allow-empty -m mine; git checkout -q main"
        ))
        .ok();
    world
        .bare(&format!(
            "cd {}; touch later; git commit -q --allow-empty -m two",
            fork_folder(&world)
        ))
        .ok();
    world.chiton(&["fork", "merge", "--yes"]).ok();
    world.chiton(&["gc"]).prints("deleted the merged fork");
    assert_eq!(
        world.read("link"),
        numbered(30)
            .replace("line 2\n", "mine\n")
            .replace("line 29", "end")
    );
    assert!(world.exists("later") && !world.exists("junk"));
    world
        .bare(&format!(
            "git log --format=%s {branch}; git log --all --format=%s"
        ))
        .prints("mine\none\n")
        .prints("two");
}

#[test]
fn a_fork_starts_from_any_call_of_a_past_session() {
    let world = repository();
    let id = world.inside("sed -i s/one/1/ a/file; sed -i s/1/uno/ a/file; rm -r b; git commit -qam later; printf $CHITON_SESSION").ok().out;
    world.inside("touch still-later").ok();
    let now = world.tree(".");
    let ran = world
        .inside_with(
            &["--fork-from", &format!("{id}:1")],
            "cat a/file b/file; ls; git fsck --no-dangling; git log --format=%s; touch new",
        )
        .ok();
    assert_eq!(
        (ran.out.as_str(), world.tree(".")),
        ("1\ntwo\na\nb\nfirst\n", now)
    );
    world
        .chiton(&["fork", "diff"])
        .prints("b/new")
        .lacks("a/file");
    world
        .inside_with(&["--fork-from", &format!("{id}:99")], "true")
        .exits(125)
        .says("no call 99");
}

#[test]
fn a_fork_keeps_the_projects_policy_and_its_grants_end_with_it() {
    let world = World::new();
    world.write("private", SECRET);
    world.write("~/notes", "noted");
    world.config("[files]\nhide = ['~/project/private']");
    world.write(".chiton.toml", "[files]\nread = ['~/notes']");
    world.chiton(&["policy", "trust"]).ok();
    let session = world.attended(
        &["--fork", "--mode", "review"],
        "cat private ~/notes; touch a; touch b",
    );
    world.answer("touch a", &["approve", "--pattern", "--for", "always"]);
    world.answer("write b", &["approve"]);
    session.wait().prints("noted").lacks(SECRET);
    assert_eq!(world.chiton(&["grants", "--json"]).json(), [""; 0]);
    world.chiton(&["fork", "merge", "--yes"]).ok();
    assert_eq!(world.read("private"), SECRET);
}
