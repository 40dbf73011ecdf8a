//! The audit trail, and the ways by which it leaves the store.

mod exports;
mod log;
mod otlp;
mod upgrades;
mod verify;

use crate::harness::{Server, World};

const STORE: &str = "~/.local/share/chiton";

impl World {
    pub fn database(&self) -> rusqlite::Connection {
        let db = rusqlite::Connection::open(self.path(STORE).join("timeline.db")).unwrap();
        db.busy_timeout(std::time::Duration::from_secs(30)).unwrap();
        db
    }

    /// A session with events of most kinds.
    fn do_a_bit_of_everything(&self, server: &Server) {
        self.write("notes.txt", "the only copy\n");
        self.write("~/diary", "private\n");
        let script = format!(
            "cat notes.txt ~/diary; echo new >made.txt; echo more >>notes.txt; rm notes.txt; mkdir d; ln -s d l; echo hi >CLAUDE.md
            curl -s {}; curl -s -X PURGE {0}; curl -s http://denied.test/; true",
            server.url("/page")
        );
        self.inside_with(&["--allow-host", &server.host()], &script)
            .ok();
    }
}
