//! What agents do to real projects: install, check out and reformat whole trees. All of it runs offline.

use crate::harness::World;
use crate::rounds::{compare, fill, installed_peers, peers, scaled, time};

const FILES_THAT_DIFFER: usize = 900;

/// Content that the store has already would cost less, so each turn starts with an empty store.
fn reset(world: &World, leftovers: &str) {
    world
        .bare(&format!(
            "rm -rf ~/.local/share/chiton {leftovers}; chiton sessions; sync"
        ))
        .ok();
}

pub fn npm() {
    let world = World::with_installed_programs();
    let project = installed_peers().join("vite");
    world
        .bare(&format!(
            "cp {0}/package*.json . && cp -r {0}/cache .",
            project.display()
        ))
        .ok();
    let script = "npm ci --offline --cache cache --no-audit --no-fund --logs-max 0";
    world.bare(script).ok();
    let files = world.bare("find node_modules -type f").out.lines().count();
    compare(
        &format!("npm ci of {files} files"),
        5,
        &peers(&world, &[], None),
        |peer| {
            reset(&world, "node_modules");
            time(&world, peer, &["sh", "-c", script])
        },
    );
}

pub fn uv() {
    let world = World::with_installed_programs();
    let wheels = installed_peers().join("wheels");
    world
        .bare(&format!(
            "cp -r {} . && mkdir -p ~/.cache",
            wheels.display()
        ))
        .ok();
    let script = "uv venv -q --python /usr/bin/python3 && \
        uv pip install -q --offline --no-index --find-links wheels numpy pandas scipy";
    compare(
        "uv pip install of numpy, pandas and scipy, with an empty cache",
        5,
        &peers(&world, &["~/.cache"], None),
        |peer| {
            reset(&world, ".venv ~/.cache/uv ~/.cache/chiton");
            time(&world, peer, &["sh", "-c", script])
        },
    );
}

pub fn checkout() {
    let world = World::with_installed_programs();
    let files = scaled(FILES_THAT_DIFFER);
    fill(&world, "lib", 2 * files, 0);
    world.bare("git init -qb one").ok();
    for (salt, next) in [(1, "git checkout -qb two"), (2, "true")] {
        fill(&world, "src", files, salt);
        world
            .bare(&format!("git add . && git commit -qm {salt} && {next}"))
            .ok();
    }
    compare(
        &format!("git checkout between branches that differ in {files} files"),
        9,
        &peers(&world, &[], None),
        |peer| {
            world.bare("git checkout -q one").ok();
            reset(&world, "");
            time(&world, peer, &["git", "checkout", "-q", "two"])
        },
    );
}

pub fn format() {
    const FORMATTER: &str = "
import glob
for name in glob.glob('src/*/*.rs'):
    with open(name) as old:
        text = old.read()
    with open(name, 'w') as new:
        new.write(text.replace(' + ', '+'))";
    let world = World::with_installed_programs();
    let files = scaled(FILES_THAT_DIFFER);
    compare(
        &format!("rewriting {files} files in place"),
        9,
        &peers(&world, &[], None),
        |peer| {
            fill(&world, "src", files, 0);
            reset(&world, "");
            time(&world, peer, &["/usr/bin/python3", "-c", FORMATTER])
        },
    );
}
