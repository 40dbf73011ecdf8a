//! `chiton demo`, and bare `chiton`.

use crate::harness::World;

/// The demo makes its scratch folder in the test's own.
fn newcomer() -> World {
    let mut world = World::new();
    world.set("TMPDIR", world.root.clone());
    world
}

fn enter_scratch_folder(world: &mut World) {
    world.workspace = world.chiton(&["sessions", "--json"]).json()[0]["workspace"]
        .as_str()
        .unwrap()
        .into();
}

#[test]
fn the_demo_does_real_work_and_obeys_each_answer() {
    let mut world = newcomer();
    let mut terminal = world.terminal((80, 24), &["chiton", "demo"]);
    terminal
        .asked("/style-guide")
        .command("y")
        .shows("A greeting starts with");
    terminal.asked("+echo \"Hello, $name!\"").command("n");
    terminal
        .asked("sh test.sh")
        .command("y")
        .shows("FAIL: got 'Helo, Ada'");
    terminal
        .asked("sh tidy.sh")
        .command("T")
        .tried("lost: talk.draft")
        .command("n");
    terminal.press("my talk\r").shows("took it back");
    terminal
        .asked("rm -r notes")
        .command("y")
        .shows("Done.")
        .shows("lost notes/ideas.txt");
    enter_scratch_folder(&mut world);
    assert!(!world.exists("notes") && !terminal.output().contains("a-dummy-token"));
    terminal
        .command("u")
        .shows("restore  notes/ideas.txt")
        .press("y")
        .shows("done.")
        .press("\r")
        .exits(0);
    assert!(world.exists("talk.draft") && world.read("notes/ideas.txt").contains("only copy"));
}

#[test]
fn the_demo_runs_to_its_end_without_a_terminal() {
    let mut world = newcomer();
    world
        .chiton(&["demo"])
        .ok()
        .prints("PASS")
        .prints("A greeting starts with")
        .lacks("a-dummy-token");
    enter_scratch_folder(&mut world);
    world.bare("sh test.sh").ok();
    assert_eq!(
        world.events("request")[0]["call"],
        world.call("/style-guide")
    );
    assert!(
        world
            .events("call")
            .iter()
            .all(|call| call["unannounced"] == false)
    );
}

#[test]
fn bare_chiton_offers_agents_the_demo_and_past_sessions() {
    let mut world = newcomer();
    world.set("PATH", world.root.join("bin"));
    world.write("../../bin/aider", "#!/bin/sh\necho I am the agent\n");
    world.chiton(&["/bin/chmod", "+x", "no such file"]).exits(1);
    world
        .terminal((80, 24), &["chiton"])
        .shows("demo")
        .shows("/bin/chmod")
        .drops("aider")
        .press("q")
        .exits(0);
    world
        .start(&["/bin/chmod", "+x", "../../bin/aider"])
        .wait()
        .ok();
    world
        .terminal((80, 24), &["chiton"])
        .shows("› run     aider")
        .press("\r")
        .shows("I am the agent")
        .exits(0);
}
