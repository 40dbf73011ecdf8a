//! Links, pictures and updates, for an agent that cannot reach the desktop.

use crate::harness::{World, eventually};

/// Puts a script on the PATH.
fn install(world: &World, name: &str, script: &str) {
    world.write(
        &format!("../../bin/{name}"),
        &format!("#!/bin/bash\n{script}\n"),
    );
    world.bare(&format!("chmod +x ../../bin/{name}")).ok();
}

#[test]
fn a_link_opens_outside_once_approved_and_the_browser_outlives_the_session() {
    let mut world = World::new();
    install(
        &world,
        "browser",
        "until [ -e ~/ended ] || [ ! -e ~ ]; do sleep 0.05; done; echo \"$1\" >>~/opened",
    );
    world.set("BROWSER", "browser");
    let script = "xdg-open http://login.test/first; echo status $?; $BROWSER 'http://login.test/second?a=$(b)'; echo status $?; xdg-open file:///etc; :";
    let session = world.attended(&["--profile", "demo"], script);
    world.answer("open http://login.test/first in your browser", &["deny"]);
    world.answer("second", &["approve"]);
    session.wait().prints("status 126\nstatus 0\n");
    world.write("~/ended", "");
    let opened = eventually("the browser", || {
        std::fs::read_to_string(world.path("~/opened"))
            .ok()
            .filter(|text| text.ends_with('\n'))
    });
    assert_eq!(opened, "http://login.test/second?a=$(b)\n");
}

#[test]
fn a_dragged_or_pasted_picture_arrives_and_nothing_else_does() {
    let mut world = World::new();
    world.write("~/Pictures/my shot.png", "dragged");
    world.write("~/Pictures/other.png", "private");
    install(&world, "xclip", r"printf '\x89PNG clipboard'");
    world.set("DISPLAY", ":none");
    let script = r#"echo ready; while read path; do read -r content <"$path"; echo "got [${content#*PNG }]"; content=; done"#;
    let mut terminal = world.terminal(
        (120, 24),
        &["chiton", "--profile", "demo", "bash", "-c", script],
    );
    let folder = world.path("~/Pictures").display().to_string();
    terminal
        .shows("ready")
        .press(&format!("{folder}/other.png\r"))
        .shows("got []");
    terminal
        .press(&format!("\x1b[200~{folder}/my\\ shot.png\x1b[201~\r"))
        .shows("got [dragged]");
    terminal.press("\x16\r").shows("got [clipboard]");
}

#[test]
fn an_agent_that_updates_itself_is_refused_with_a_hint() {
    let world = World::new();
    install(&world, "aider", "echo '# newer' >>$0");
    world
        .start(&["chiton", "--ask-timeout", "600", "aider"])
        .wait()
        .fails()
        .says("run its update outside chiton");
    assert!(!world.read("../../bin/aider").ends_with("newer\n"));
    world.bare("aider").ok();
}
