//! Real agents against a scripted model. `.ci/agents` installs them, and runs these tests in a
//! network namespace that has only loopback.

mod claude;
mod model;

use std::path::PathBuf;

use crate::harness::World;

/// A world with the installed agents on its PATH.
fn world() -> World {
    let agents =
        PathBuf::from(std::env::var_os("CHITON_TEST_AGENTS").expect("run these tests with .ci/agents"));
    let devices = std::fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let is_used =
        |line: &&str| !line.trim_start().starts_with("lo:") && line.split_whitespace().nth(1) != Some("0");
    assert_eq!(devices.lines().skip(2).find(is_used), None, "a real agent must have no network");
    let mut world = World::new();
    let own = world.root.join("bin");
    world.set("PATH", format!("{}:{}/node_modules/.bin:/usr/bin:/bin", own.display(), agents.display()));
    world
}
