//! How the user steers an agent: asks, trials, turns, losses, review, comments and history.

mod comments;
mod folds;
mod history;
mod losses;
mod outlines;
mod trials;
mod truth;
mod turns;

use crate::harness::World;

const REVIEW: &[&str] = &["--mode", "review"];
const AUTO: &[&str] = &["--mode", "auto"];

/// A repository with one commit, and one file of the user's that git does not have.
fn project() -> World {
    let world = World::new();
    world.write(
        "src/app.js",
        "const one = 1;\nconst two = 2;\nconst three = 3;\n",
    );
    world.write(".gitignore", "node_modules\ndist\n.env\n/local\n*.local\n");
    world
        .bare("git init -q && git add . && git commit -qm first")
        .ok();
    world.write("notes.txt", "the only copy\n");
    world
}
