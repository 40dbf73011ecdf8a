//! The real Claude Code on every back end.

use serde_json::json;

use super::Agent::Claude;
use super::each::{assert_calls, project};
use super::model::LAST_WORDS;
use crate::backends::Backend;
use crate::harness::{SECRET, Server};

crate::on_back_ends!(all #[ignore = "needs what .ci/isolated installs"]: claude_headless, claude_on_a_terminal);

/// CI leaves this out: under emulation it takes minutes.
mod rarer {
    #[test]
    #[ignore = "needs what .ci/isolated installs"]
    fn claude_in_a_virtual_machine() {
        crate::harness::use_machines();
        super::claude_headless(super::Backend("vm"));
    }
}

fn claude_headless(backend: Backend) {
    let mut world = project();
    let server = Server::start();
    world.write("~/.ssh/id", SECRET);
    world.write(
        ".chiton.toml",
        "[[rule]]\ncommand = 'rm *'\naction = 'deny'\nreason = 'Keep every file.'",
    );
    let steps = vec![
        Claude.create(&world, "src/made.txt", "made"),
        Claude.shell("cat ~/.ssh/id; echo x > ~/outside; echo 'it ran' >> src/made.txt"),
        Claude.shell("rm notes.txt"),
        Claude.shell(&format!("curl -s {}", server.url("/page"))),
    ];
    let model = Claude.log_in(&mut world, steps, json!({}));
    world
        .start(&Claude.headless(&["--backend", backend.0, "--allow-host", server.host().leak()]))
        .wait()
        .ok()
        .prints(LAST_WORDS);
    assert_calls(&world, 4, 0);
    let results = model.results();
    assert!(
        !results[1].contains(SECRET)
            && results[2].contains("Keep every file")
            && results[3].contains("served"),
        "{results:?}"
    );
    assert!(world.exists("notes.txt") && !world.exists("~/outside"));
    world
        .chiton(&["diff", "--call", "2"])
        .ok()
        .prints("+it ran");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert!(!world.exists("src"));
}

fn claude_on_a_terminal(backend: Backend) {
    let mut world = project();
    let steps = vec![
        Claude.create(&world, "made.txt", "hello"),
        Claude.shell("rm notes.txt"),
    ];
    let _model = Claude.log_in(&mut world, steps, json!({}));
    let mut terminal = world.terminal(
        (200, 50),
        &["chiton", "--backend", backend.0, "claude", "Go."],
    );
    terminal
        .asked("+hello")
        .command("y")
        .asked("$ rm notes.txt")
        .command("n")
        .shows(LAST_WORDS);
    assert!(world.exists("made.txt") && world.exists("notes.txt"));
    assert_calls(&world, 2, 0);
}
