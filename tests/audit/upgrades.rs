//! The stores of earlier versions, as `tests/stores/make` made them.

use std::path::Path;

use super::STORE;
use crate::harness::{World, as_starter};

#[test]
fn a_store_of_each_format_opens_whole() {
    let samples = as_starter(|| {
        let folders = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("tests/stores")
            .read_dir()
            .unwrap();
        folders
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_dir())
            .collect::<Vec<_>>()
    });
    for sample in &samples {
        let world = World::new();
        let archive = as_starter(|| {
            std::process::Command::new("tar")
                .arg("-cC")
                .arg(sample)
                .arg(".")
                .output()
                .unwrap()
                .stdout
        });
        std::fs::write(world.path("store.tar"), archive).unwrap();
        world
            .bare(&format!("mkdir -p {STORE} && tar -xf store.tar -C {STORE}"))
            .ok();

        let sessions = world.chiton(&["sessions", "--json"]).json();
        assert_eq!(
            sessions
                .iter()
                .map(|session| &session["status"])
                .collect::<Vec<_>>(),
            [3, 0]
        );
        let first = sessions[1]["id"].as_str().unwrap();
        world
            .chiton(&["log", first])
            .ok()
            .prints("cp notes.txt copy.txt  [undone]")
            .prints("blocked: read");
        world
            .chiton(&["diff", first])
            .ok()
            .prints("-first\n+second\n");
        world
            .chiton(&["export", first, "--format", "html"])
            .ok()
            .prints("second");
        world.inside("echo new >file").ok();
        world.chiton(&["undo", "--yes"]).ok();
        assert_eq!(world.chiton(&["verify", "--json"]).json().len(), 3);
        let format: usize = world
            .database()
            .pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))
            .unwrap() as usize;
        assert_eq!(format, samples.len(), "each format needs a sample");
    }
}
