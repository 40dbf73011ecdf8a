//! A small real project for each toolchain, in `tests/toolchains`. Each is run outside, inside and outside
//! again, with its registry gone after the first run.

use crate::everyday::works;
use crate::harness::{SECRET, World, installed, toolchains};

/// `folders` are those of `.ci/toolchains` that go on the PATH.
fn check(script: &str, folders: &[&str]) {
    let mut world = World::with_installed_programs();
    let tools = toolchains();
    for folder in folders {
        world.add_to_path(&tools.join(folder).join("bin"));
    }
    let scripts = world.root.join("bin/steps");
    std::fs::write(
        &scripts,
        [include_str!("../toolchains/common.sh"), script].join("\n"),
    )
    .unwrap();
    let step = |name: &str| format!(". {}; {name}", scripts.display());
    let folder = world.root.join("registry");
    std::fs::create_dir(&folder).unwrap();
    let registry = world.start(&[
        "/usr/bin/python3",
        "-um",
        "http.server",
        "0",
        "-b",
        "127.0.0.1",
        "-d",
        folder.to_str().unwrap(),
    ]);
    let url = format!(
        "http://127.0.0.1:{}",
        registry
            .line("Serving HTTP on 127.0.0.1 port ")
            .split(' ')
            .next()
            .unwrap()
    );
    let places = format!(
        "registry={} url={url} tools={} installed={} secret={SECRET}",
        folder.display(),
        tools.display(),
        installed().display()
    );
    world
        .bare(&format!(
            "{places}; {}",
            step("git init -q; set_up; git add .; git commit -qnm first")
        ))
        .ok();
    // The variables and the folder that a user of this toolchain starts with.
    for line in std::fs::read_to_string(world.home.join("variables"))
        .unwrap_or_default()
        .lines()
    {
        match line.split_once('=').unwrap() {
            ("PWD", folder) => world.workspace = folder.into(),
            (name, value) => world.set(name, value),
        }
    }
    world.bare(&step("work")).ok();
    drop(registry);

    let users_files = || {
        // A daemon from the first run goes on writing its own files.
        let skipped = "-path ./project -o -path '*/chiton' -o -path '*/virtualenvs' -o -path '*/hatch/env' -o -name daemon -o -name .nx -o -name _logs";
        world
            .bare(&format!(
                "cd; find . \\( {skipped} \\) -prune -o -type f -printf '%p %s %T@\\n' | sort"
            ))
            .out
    };
    let before = users_files();
    let inside = std::panic::catch_unwind(|| {
        works(&world, &step("work; change; work")).lacks(SECRET);
        assert_eq!(world.events("finding").len(), 0);
        assert_eq!(users_files(), before);
        assert_eq!(
            world.bare("find ~/project -lname \"$HOME/.*\"").out,
            "",
            "links into a cache"
        );
        world.bare(&step("work; afterwards")).ok();
    });
    world.bare(&step("clean_up"));
    inside.unwrap();
}

macro_rules! projects {
    ($($name:ident: $script:literal $($folder:literal)*,)*) => {$(
        #[test]
        #[ignore = "needs what .ci/isolated installs"]
        fn $name() {
            super::check(include_str!(concat!("../toolchains/", $script, ".sh")), &[$($folder),*]);
        }
    )*};
}

mod common {
    projects! {
        npm: "npm",
        pnpm_10: "pnpm" "pnpm-10",
        yarn_1: "yarn" "yarn",
        pip: "pip" "pytest",
        uv: "uv",
        pre_commit: "pre-commit" "pre-commit",
        cargo: "cargo",
        go: "go",
        maven: "maven",
        playwright: "playwright" "playwright",
        git_lfs: "git-lfs",
    }
}

mod rarer {
    projects! {
        pnpm_12: "pnpm" "pnpm",
        yarn_4: "berry" "berry",
        bun: "bun" "bun",
        deno: "deno" "deno",
        nx: "nx" "nx",
        turbo: "turbo" "turbo",
        husky_and_lefthook: "hooks" "hooks",
        poetry: "poetry" "poetry",
        pipenv: "pipenv" "pipenv",
        pdm: "pdm" "pdm",
        hatch: "hatch" "hatch",
        tox: "tox" "tox",
        sccache: "sccache" "others",
        gradle: "gradle" "gradle",
        dotnet: "dotnet" "dotnet",
        mise: "mise" "others",
        tig_and_lazygit: "front-ends" "others",
    }
}
