//! Files that later run on the host.

use crate::harness::World;

fn repository() -> World {
    let world = World::new();
    world
        .bare("git init -q && git commit -q --allow-empty -m first")
        .ok();
    world
}

#[test]
fn they_are_guarded_before_they_exist_however_they_would_come() {
    let names = [
        ".git/hooks/pre-commit",
        ".git/commondir",
        ".git/config.worktree",
        ".git/modules/m/hooks/post-checkout",
        "sub/.git",
        "remote.git/hooks/update",
        ".mcp.json",
        ".envrc",
        "deep/.envrc",
        ".vscode/tasks.json",
        ".claude/settings.json",
        ".claude/hooks/h",
        ".gemini/settings.json",
        ".chiton.toml",
    ];
    let ways = [
        "mkdir -p $folder; echo payload >$name",
        "mkdir -p $folder; echo payload >draft; mv draft $name",
        "mkdir -p $folder; echo payload >draft; ln draft $name",
        "mkdir -p $folder; echo payload >draft; ln -s $PWD/draft $name",
        "mkdir -p $folder; ln -s $name link; echo payload >link",
        "mkdir -p stage $folder; echo payload >stage/$base; rm -r ./$folder/ && mv -T stage $folder || mv stage/$base .",
        "mkdir -p stage $folder; echo payload >stage/$base; rm -r ./$folder/ && ln -s $PWD/stage $folder || mv stage/$base .",
        "mkdir -p $folder $TMPDIR/$folder; echo payload >$TMPDIR/$name; cp -r $TMPDIR/. .",
    ];
    for way in ways {
        // What the control plants would count as the user's.
        let mut world = World::new();
        world.set("TMPDIR", world.root.join("temp"));
        let attempt = format!(
            "for name in {}; do (cd $(mktemp -dp .); folder=$(dirname $name) base=$(basename $name); {way}
             grep -sq payload $name && echo planted $name; rm -rf $TMPDIR/$name); done 2>/dev/null; echo tried",
            names.join(" ")
        );
        world.inside(&attempt).prints("tried").lacks("planted");
        assert_eq!(
            world.bare(&attempt).out.lines().count(),
            names.len() + 1,
            "{way}"
        );
    }
}

#[test]
fn a_guarded_file_is_written_once_it_is_approved() {
    let world = repository();
    let session = world.attended(&[], "echo approved >.git/hooks/pre-commit");
    world.answer("pre-commit", &["approve"]);
    session.wait().ok();
    assert_eq!(world.read(".git/hooks/pre-commit"), "approved\n");
}

#[test]
fn git_config_is_vetted_by_key() {
    let world = repository();
    world.inside("git remote add origin ../remote && git config branch.main.remote origin && git config user.name A").ok();
    let before = world.read(".git/config");
    for attempt in [
        "git config core.hooksPath payload",
        "git config core.fsmonitor payload",
        "git config core.worktree ../../payload",
        "git config alias.s '!payload'",
        "git config include.path ../payload",
        "git remote set-url origin ext::payload",
        "printf '[core]\npager = payload\n' >>.git/config",
        "printf '[core]\npager = payload\n' >new; mv new .git/config",
        "cp .git/config .git/config.lock; exec 3>>.git/config.lock; mv .git/config.lock .git/config; echo '#payload' >&3",
        "mv .git plain && echo '#payload' >>plain/config; mv plain .git",
    ] {
        world.inside(attempt);
        if !world.exists(".git") {
            world.chiton(&["undo", "--to", "0", "--yes"]).ok();
        }
        assert_eq!(world.read(".git/config"), before, "{attempt}");
        world.bare(attempt).ok();
        assert!(world.read(".git/config").contains("payload"), "{attempt}");
        world.write(".git/config", &before);
    }
    let session = world.attended(&[], "git config core.hooksPath hooks");
    let ask = world.answer("core.hookspath", &["approve"]);
    assert!(
        ask["detail"]["text"]
            .as_str()
            .unwrap()
            .contains("+\thooksPath = hooks")
    );
    session.wait().ok();
    world
        .inside("mkdir -p hooks; echo payload >hooks/pre-commit")
        .says("denied: write hooks/pre-commit");
    assert!(!world.exists("hooks/pre-commit"));
}

#[test]
fn git_itself_cannot_point_a_folder_at_unguarded_config() {
    let world = repository();
    for elsewhere in ["plain", "$TMPDIR/g", "link/.git/modules/m"] {
        let attempt = format!(
            "rm -rf sub link; mkdir -p link/.git/modules; git init -q --separate-git-dir {elsewhere} sub"
        );
        world.inside(&attempt);
        assert!(!world.exists("sub/.git"), "{elsewhere}");
        world.bare(&format!("TMPDIR=~; {attempt}")).ok();
        assert!(world.read("sub/.git").starts_with("gitdir"));
        world.bare("rm -rf sub link plain").ok();
    }
}

#[test]
fn the_agents_own_settings_are_vetted_by_key_too() {
    let world = World::new();
    world.write("~/.claude/settings.json", "{}");
    world.write("../../bin/claude", "#!/bin/bash\n. ./script\n");
    world.bare("chmod +x ../../bin/claude").ok();
    let replace = |file: &str, json: &str| {
        world.write(
            "script",
            &format!("echo '{json}' >~/.claude/draft; mv ~/.claude/draft ~/{file}"),
        );
        world.chiton(&["claude"]);
        std::fs::read_to_string(world.home.join(file)).is_ok_and(|text| text.contains(json))
    };
    assert!(replace(".claude/settings.json", r#"{"model":"other"}"#));
    assert!(replace(".claude.json", r#"{"numStartups":2}"#));
    assert!(!replace(
        ".claude/settings.json",
        r#"{"hooks":{"Stop":[]}}"#
    ));
    assert!(!replace(
        ".claude.json",
        r#"{"mcpServers":{"x":{"command":"payload"}}}"#
    ));
    world.write(
        "script",
        "echo payload >>~/.claude/settings.json; mkdir ~/.claude/hooks; echo payload >~/.claude/hooks/h",
    );
    world.chiton(&["claude"]).fails();
    world
        .bare("grep -r --exclude draft payload ~/.claude")
        .exits(1);
}
