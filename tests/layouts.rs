//! Undo, diff and forks in the layouts that people's projects really have.

use crate::everyday::repository;
use crate::harness::World;
use crate::ownership::undo_all;

#[track_caller]
fn goes_back_and_forth(world: &World, script: &str) {
    let tree = || world.tree(".");
    let before = tree();
    world.inside(script).ok();
    let after = tree();
    assert_ne!(before, after, "{script}");
    undo_all(world).ok();
    assert_eq!(tree(), before, "{script}");
    world.chiton(&["redo", "--yes"]).ok();
    assert_eq!(tree(), after, "{script}");
    undo_all(world).ok();
    assert_eq!(tree(), before, "{script}");
}

#[test]
fn a_locked_folder_is_opened_for_undo_and_locked_again() {
    for (start, script) in [
        (":", "echo b >>d/g; chmod 644 d"),
        (
            ":",
            "echo b >>d/e/h; mkdir d/new; echo x >d/new/x; chmod 0 d/new d/e d",
        ),
        ("chmod 555 d", "echo b >>d/g"),
        (
            "chmod 555 d d/e; chmod 444 d/g",
            "(chmod u+w d d/e; rm -f d/g; echo x >d/e/x; chmod u-w d d/e); :",
        ),
    ] {
        let world = World::new();
        world.write("d/g", "a\n");
        world.write("d/e/h", "a\n");
        world.bare(start).ok();
        let before = world.tree(".");
        world.inside(script).ok();
        undo_all(&world).ok();
        assert_eq!(world.tree("."), before, "{script}");
        world.chiton(&["redo", "--yes"]).ok();
        undo_all(&world).ok();
        assert_eq!(world.tree("."), before, "{script}");
    }
}

#[test]
fn unversioned_files_move_back_with_their_folder() {
    for script in [
        "mv p q",
        "mv p q; mkdir r; mv q r/s",
        "mv p/target old",
        "mv p/target/release/app app",
        "mv p/main.rs p/target/release",
    ] {
        let world = World::new();
        world.write("p/main.rs", "source");
        world.write("p/target/release/app", "built");
        world.write("p/__pycache__/x.pyc", "compiled");
        goes_back_and_forth(&world, script);
    }
}

#[test]
fn a_file_too_large_to_save_moves_back() {
    let world = World::new();
    world.config("[store]\nmax_file_size = '1 KiB'");
    world.write("p/huge", &"x".repeat(5000));
    let before = world.tree(".");
    let session = world.attended(&[], "mv p q");
    world.answer("no way to undo", &["approve"]);
    session.wait().ok();
    undo_all(&world).ok();
    assert_eq!(world.tree("."), before);
}

#[test]
fn a_workspace_that_was_renamed_is_undone_where_it_is_now() {
    let mut world = repository();
    let before = world.tree(".");
    let id = world
        .inside("echo x >>a/file; rm -r b; touch new; printf $CHITON_SESSION")
        .ok()
        .out;
    world.bare("mv ../project ../renamed").ok();
    world.workspace = world.home.clone();
    world
        .chiton(&["undo", &id, "--yes"])
        .exits(1)
        .says("is gone")
        .says("run this there");
    world.workspace = world.home.join("renamed");
    world.chiton(&["diff"]).prints("+++ b/a/file");
    world
        .chiton(&["undo", "--path", "new", "--yes"])
        .ok()
        .prints("delete   new");
    world.bare("mv ../renamed ../again").ok();
    world.workspace = world.home.join("again");
    world.chiton(&["redo", "--yes"]).ok();
    undo_all(&world).ok();
    assert_eq!(world.tree("."), before);
}

fn git_state(world: &World, folder: &str) -> String {
    let report =
        "git fsck --no-dangling && git status -sb && git log --all --format=%H%d && git stash list";
    world
        .bare(&format!("cd {folder} && {report} && git submodule status"))
        .ok()
        .out
}

#[test]
fn a_submodule_goes_back_wherever_it_is() {
    for place in ["src/objects/lib", "refs/lib", "objects"] {
        for script in [
            "git checkout -q HEAD~",
            "echo x >>a/file; git commit -qam agent; git branch objects/x",
        ] {
            let world = repository();
            world
                .bare("git clone -q . ../library; cd ../library; echo newer >a/file; git commit -qam newer")
                .ok();
            world.bare(&format!("git -c protocol.file.allow=always submodule -q add ../library {place}; git commit -qm sub")).ok();
            let before = [git_state(&world, "."), git_state(&world, place)];
            let commit = world
                .inside(&format!("cd {place}; {script}; git rev-parse HEAD"))
                .ok()
                .out;
            undo_all(&world).ok().prints(&format!("index of {place}"));
            assert_eq!(
                [git_state(&world, "."), git_state(&world, place)],
                before,
                "{place}: {script}"
            );
            world
                .bare(&format!("git -C {place} cat-file -e {commit}"))
                .ok();
        }
    }
}

/// Each makes `~/project/tree` a work tree whose git folder is not called `.git`.
const OTHER_GIT_FOLDERS: [&str; 2] = [
    "git clone -q --bare ../origin .bare; git -C .bare worktree add -q ../tree main",
    "git clone -q --bare ../origin .; git worktree add -q tree main",
];

fn with_origin() -> World {
    let world = repository();
    world.bare("mv ../project ../origin; mkdir ../project").ok();
    world
}

#[test]
fn a_git_folder_of_any_name_keeps_its_objects_and_its_later_history() {
    for layout in OTHER_GIT_FOLDERS {
        let mut world = with_origin();
        world.bare(layout).ok();
        world.workspace = world.path("tree");
        let before = git_state(&world, ".");
        let commit = world
            .inside("echo agent >>a/file; git commit -qam agent; git rev-parse HEAD")
            .ok()
            .out;
        world.chiton(&["diff"]).prints("+agent").lacks("left out");
        undo_all(&world).ok().prints("this resets");
        assert_eq!(git_state(&world, "."), before, "{layout}");
        world.bare(&format!("git cat-file -e {commit}")).ok();

        world.chiton(&["redo", "--yes"]).ok();
        world.bare("git commit -q --allow-empty -m user").ok();
        undo_all(&world).ok().prints("history was kept");
        assert_eq!(world.read("a/file"), "one\n");
        world
            .bare("git fsck && git log --format=%s")
            .ok()
            .prints("user\nagent\n");
    }
}

#[test]
fn a_folder_that_is_only_called_git_is_an_ordinary_one() {
    let world = World::new();
    world.write("fixture/.git/objects/old", "old");
    goes_back_and_forth(&world, "echo new >fixture/.git/objects/new");
}

#[test]
fn a_worktree_that_the_user_has_committed_in_stays_one() {
    let world = repository();
    world.inside("git worktree add -q side").ok();
    world
        .bare("cd side; echo user >mine; git add mine; git commit -qm user")
        .ok();
    undo_all(&world).ok().prints("history was kept");
    world
        .bare("git -C side log -1 --format=%s%d")
        .ok()
        .prints("user (HEAD -> side)");
}

#[test]
fn a_merge_moves_no_branch_in_a_git_folder_of_another_name() {
    let world = repository();
    world
        .bare("mv .git .store; echo 'gitdir: .store' >.git; echo .store >.store/info/exclude")
        .ok();
    let main = || world.bare("git rev-parse main").ok().out;
    let before = main();
    world
        .inside_with(&["--fork"], "echo agent >>a/file; git commit -qam agent")
        .ok();
    world
        .chiton(&["fork", "merge", "--yes"])
        .ok()
        .prints("branch  chiton/")
        .lacks(".store");
    assert_eq!(
        (main(), world.read("a/file")),
        (before, "one\nagent\n".into())
    );
}

#[test]
fn no_undo_or_redo_breaks_what_the_user_has_done_in_git_since() {
    const UNDO: &str = "chiton undo --to 0 -y";
    const REDO: &str = "chiton redo -y";
    let stage = "echo staged >u; git add u";
    let expire = "git reflog expire --expire=now --all; git gc -q --prune=now";
    for (start, agent, user) in [
        (
            format!("{stage}; git reset -q"),
            "git prune",
            format!("{UNDO}; git add u; git commit -qm user; {REDO}"),
        ),
        (
            ":".into(),
            "echo x >>a/file; git commit -qam agent",
            format!("{UNDO}; git prune; {REDO}"),
        ),
        (
            "echo x >>a/file; git stash -q".into(),
            "git stash drop",
            format!("git gc -q --prune=now; {UNDO}"),
        ),
        (
            stage.into(),
            "git rm -q --cached u",
            format!("git prune; {UNDO}"),
        ),
        (
            "git switch -qc x; git commit -q --allow-empty -m x; git switch -q main; git gc -q"
                .into(),
            "git branch -qD x",
            format!("{expire}; {UNDO}"),
        ),
        (
            ":".into(),
            "git branch x",
            format!("git switch -q x; {UNDO}"),
        ),
        (
            ":".into(),
            "git branch x",
            format!("git worktree add -q ../tree x; {UNDO}; git -C ../tree log"),
        ),
        (
            ":".into(),
            "git pack-refs --all",
            format!("{UNDO} --path .git/packed-refs"),
        ),
    ] {
        let world = repository();
        world.bare(&start).ok();
        world.inside(agent).ok();
        world
            .bare(&format!(
                "set -e; {user}; git fsck --no-dangling; git log --all; git log; git write-tree"
            ))
            .ok();
    }
}

#[test]
fn gc_spares_a_merged_fork_that_the_user_has_worked_in_since() {
    let world = repository();
    let fork = world
        .inside_with(&["--fork"], "echo x >>a/file; pwd")
        .ok()
        .out
        .trim()
        .to_owned();
    world.chiton(&["fork", "merge", "--yes"]).ok();
    let held = std::fs::File::options()
        .append(true)
        .open(format!("{fork}/a/file"))
        .unwrap();
    world.chiton(&["gc", "--dry-run"]).ok().lacks("merged fork");
    drop(held);
    world
        .chiton(&["gc", "--dry-run"])
        .ok()
        .prints("merged fork");
    world
        .bare(&format!("echo mine >{fork}/.git/hooks/pre-commit"))
        .ok();
    world.chiton(&["gc"]).ok().lacks("merged fork");
}

/// What holds in any repository. `flags` are those of `git init`.
fn check_format(new_world: fn() -> World, flags: &str) {
    let start = |world: &World| {
        world.write("a/file", "one\n");
        world
            .bare(&format!(
                r"git init -q {flags}; printf '\0old' >binary; git add .; git commit -qm first"
            ))
            .ok();
    };
    let world = new_world();
    start(&world);
    let before = git_state(&world, ".");
    world.inside(r"printf '\0new' >binary; printf '\0' >added; git add .; git commit -qm agent; git checkout -qb side").ok();
    world.bare("chiton diff >../patch").ok();
    undo_all(&world).ok();
    assert_eq!(git_state(&world, "."), before, "{flags}");
    world.bare("git apply ../patch").ok();
    assert_eq!([world.read("binary"), world.read("added")], ["\0new", "\0"]);

    let world = new_world();
    start(&world);
    world.bare("echo mine >a/file; git stash -q").ok();
    world
        .inside_with(
            &["--fork"],
            "for n in 1 2; do echo stashed $n >a/file; git stash -q; done",
        )
        .ok();
    world.chiton(&["fork", "merge", "--yes"]).ok();
    let brought = "for b in $(git for-each-ref --format='%(refname)' refs/heads/chiton); do git show $b:a/file; done | sort";
    assert_eq!(
        world.bare(brought).ok().out,
        "stashed 1\nstashed 2\n",
        "{flags}"
    );

    for (how, head) in [("-b side", "side\n"), ("--detach", "HEAD\n")] {
        let mut world = new_world();
        start(&world);
        world
            .bare(&format!(
                "git worktree add -q {how} ../linked; git commit -q --allow-empty -m later"
            ))
            .ok();
        world.workspace = world.path("../linked");
        let script = "git rev-parse --abbrev-ref HEAD; git log --format=%s; git status -s; git commit -q --allow-empty -m agent";
        assert_eq!(
            world.inside_with(&["--fork"], script).ok().out,
            format!("{head}first\n"),
            "{flags}"
        );
        world.chiton(&["fork", "merge", "--yes"]).ok();
        world
            .bare("git log --format=%s --branches='chiton/*'")
            .ok()
            .prints("agent\nfirst\n");
    }
}

#[test]
fn undo_diff_and_forks_work_with_either_hash() {
    check_format(World::new, "");
    check_format(World::new, "--object-format=sha256");
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn undo_diff_and_forks_work_with_reftable() {
    let with_new_git = || {
        let mut world = World::with_installed_programs();
        let git = crate::harness::installed().join("git");
        world.add_to_path(&git.join("bin"));
        world.config(&format!("files.read = [{git:?}]"));
        world
    };
    check_format(with_new_git, "--ref-format=reftable");
    check_format(with_new_git, "--ref-format=reftable --object-format=sha256");
}
