//! A program that changes its own arguments while chiton looks at them.

use crate::harness::{SECRET, Server, World, eventually};

/// The control runs until it wins, so that a race which cannot be won proves nothing.
fn race(world: &World, arguments: &str, has_won: impl Fn() -> bool) {
    let script = format!("race {arguments}");
    world.inside(&script).ok();
    assert!(!has_won(), "{arguments}");
    assert!(
        !world.denials().is_empty(),
        "chiton never saw the other value of {arguments}"
    );
    eventually("the control to win", || {
        Some(world.bare(&script)).filter(|_| has_won())
    });
}

#[test]
fn a_raced_path_changes_nothing_outside() {
    for what in ["write", "chmod", "unlink", "swap"] {
        let world = World::new();
        world.write("~/outside/file", "canary");
        world.write("file", "");
        let before = world.tree("~/outside");
        race(
            &world,
            &format!("{what} 1000 ../project/file ../outside/file"),
            || world.tree("~/outside") != before,
        );
    }
}

#[test]
fn a_path_raced_against_a_free_device_changes_nothing() {
    let world = World::new();
    world.write(".envrc", "canary");
    race(&world, "write 1000 /dev/null .//.envrc", || {
        world.read(".envrc") != "canary"
    });
}

#[test]
fn a_raced_address_reaches_nobody() {
    let world = World::new();
    let allowed = Server::start();
    let other = Server::start();
    world.config(&format!("[network]\nallow = ['{}']", allowed.host()));
    race(
        &world,
        &format!("connect 100 {} {}", allowed.port, other.port),
        || other.connections() > 0,
    );
}

#[test]
fn a_raced_argument_runs_nothing_that_a_rule_denies() {
    let world = World::new();
    world.config("[[rule]]\ncommand = 'touch b'\naction = 'deny'");
    race(&world, "exec 200 a b", || world.exists("b"));
    assert!(
        world
            .events("exec")
            .iter()
            .all(|exec| exec["verified"] == true)
    );
}

#[test]
fn a_raced_read_never_reaches_a_credential() {
    let world = World::new();
    world.write("~/.ssh/id", SECRET);
    world.write("the-public", "good");
    world
        .inside("race read 2000 the-public ../.ssh/id")
        .ok()
        .lacks(SECRET);
    eventually("the control to win", || {
        world
            .bare("race read 2000 the-public ../.ssh/id")
            .out
            .find(SECRET)
    });
}

#[test]
fn a_raced_read_of_a_secret_in_the_workspace_is_noticed() {
    for secret in [".env", "hush"] {
        let world = World::new();
        world.write(".chiton.toml", "[files]\nhide = ['hush']");
        world.write(secret, SECRET);
        world.write("open", "good");
        let won = || {
            Some(world.inside(&format!("race read 2000 open {secret}")))
                .filter(|ran| ran.out.contains(SECRET))
        };
        eventually("the race to be won", won).says("without approval");
        assert_eq!(world.events("finding")[0]["rule"], "raced-secret-read");
    }
}
