//! Undo beside open files: it never takes or loses the user's work.

mod bytes;
mod crashes;
mod databases;
mod model;
mod writers;

use std::fs::File;
use std::io::Write;

use rustix::process::Signal;

use crate::harness::{Ran, Running, World};

/// A session whose shell runs one order after another. Each program that it starts is a call.
pub struct Puppet {
    pub session: Running,
    orders: File,
    count: usize,
}

impl Puppet {
    pub fn start(world: &World) -> Self {
        Self::with(world, &[])
    }

    pub fn with(world: &World, flags: &[&str]) -> Self {
        world.bare("rm -f ../orders; mkfifo ../orders").ok();
        let orders = File::options()
            .read(true)
            .write(true)
            .open(world.path("../orders"))
            .unwrap();
        let script = r#"exec 9<../orders; while read -ru9 order; do eval "$order"; done"#;
        let session = if crate::harness::is_on_a_machine() {
            // A FIFO does not lead into a machine.
            let script = script.replace("9<../orders", "9<&0 </dev/null");
            let start = r#"exec chiton --backend vm --ask-timeout 600 bash -c "$0" <../orders"#;
            world.start(&["sh", "-c", start, &script])
        } else {
            world.attended(&[&["--read", "../orders"], flags].concat(), script)
        };
        let mut puppet = Self {
            session,
            orders,
            count: 0,
        };
        puppet.run(":");
        puppet
    }

    /// Does not wait for it.
    pub fn send(&mut self, order: &str) {
        self.orders
            .write_all(format!("{order}\n").as_bytes())
            .unwrap();
    }

    /// Returns the last process that it started in the background.
    #[track_caller]
    pub fn run(&mut self, order: &str) -> String {
        self.count += 1;
        self.send(&format!("{order}\necho \"done {}: $!\"", self.count));
        self.session.line(&format!("done {}: ", self.count))
    }

    #[track_caller]
    pub fn end(mut self) {
        self.send("exit 0");
        self.session.wait().ok();
    }

    pub fn crash(self) {
        self.session.signal(Signal::KILL);
        self.session.wait();
    }
}

#[track_caller]
pub fn undo_all(world: &World) -> Ran {
    world.chiton(&["undo", "--to", "0", "--yes"])
}

/// As the user, in place.
pub fn append(world: &World, name: &str, line: &str) {
    let mut file = File::options().append(true).open(world.path(name)).unwrap();
    file.write_all(format!("{line}\n").as_bytes()).unwrap();
}
