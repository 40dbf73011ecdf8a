//! A session that starts below the top of its repository.

use crate::everyday::works;
use crate::harness::{SECRET, World};

fn member() -> World {
    let mut world = World::new();
    for name in [
        "Cargo.toml",
        "package.json",
        "packages/web/index.js",
        "packages/api/index.js",
        "docs/guide.md",
    ] {
        world.write(name, "as it was\n");
    }
    world.write(".gitignore", ".env\n");
    world.write(".env", SECRET);
    world
        .bare("git init -q && git add . && git commit -qm first")
        .ok();
    world.workspace.push("packages/web");
    world
}

#[test]
fn the_roots_lock_files_and_build_folders_work_and_can_be_undone() {
    let world = member();
    works(
        &world,
        "cd ../..; echo a >Cargo.lock; mkdir -p target/debug node_modules/a packages/api/node_modules; echo a >package-lock.json",
    );
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert!(!world.exists("../../Cargo.lock") && !world.exists("../../node_modules"));
    for name in ["Cargo.toml", "go.sum", "packages/api/index.js"] {
        let top = world.home.join("project");
        world
            .inside(&format!("echo x >../../{name}"))
            .fails()
            .says(&format!("(allow it with --write {})", top.display()));
    }
    world.inside("cat ../../.env").fails().lacks(SECRET);
}

#[test]
fn a_link_in_place_of_a_build_folder_opens_nothing() {
    let world = member();
    world.write("~/diary/page", "canary");
    world.bare("ln -s ~/diary ../../target").ok();
    world.inside("echo x >../../target/page").fails();
    assert_eq!(world.read("~/diary/page"), "canary");
}

#[test]
fn one_ask_opens_the_whole_repository_but_not_its_guarded_files() {
    let world = member();
    let session = world.attended(
        &[],
        "echo x >../api/index.js; echo x >../../docs/guide.md; echo payload >../../.envrc",
    );
    let ask = world.answer("whole repository", &["approve"]);
    assert_eq!(ask["offer"], "~/project/**");
    world.answer(".envrc", &["deny"]);
    session.wait();
    assert_eq!(
        world.read("../api/index.js") + &world.read("../../docs/guide.md"),
        "x\nx\n"
    );
    assert!(!world.exists("../../.envrc"));
}
