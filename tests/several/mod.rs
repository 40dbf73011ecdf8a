//! Sessions that outlive their terminals, and several of them at once.

mod approver;
mod attach;
mod dashboard;
mod forks;
mod ports;
mod signatures;

use serde_json::Value;

use crate::harness::{World, eventually};

pub const SIZE: (u16, u16) = (120, 35);

/// Starts a script with a screen and no client, and returns the session's id.
pub fn detached(world: &World, flags: &[&str], script: &str) -> String {
    let started =
        world.chiton(&[&["run", "--detach"], flags, &["--", "bash", "-c", script]].concat());
    started.ok().out.trim().into()
}

pub fn session(world: &World, id: &str) -> Value {
    let all = world.chiton(&["sessions", "--json"]).json();
    all.into_iter().find(|session| session["id"] == id).unwrap()
}

/// Returns its exit status.
pub fn await_end(world: &World, id: &str) -> Value {
    eventually("the session to end", || {
        let session = session(world, id);
        (session["running"] == false).then(|| session["status"].clone())
    })
}
