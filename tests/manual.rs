//! Completions, the man page and the debug log.

use crate::harness::{SECRET, World};

#[test]
fn bash_completes_commands_and_flags_and_none_of_chitons_own() {
    let world = World::new();
    let complete = |words: &str| {
        let script = format!(
            r#". <(chiton completions bash); COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _chiton chiton "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[*]}}""#
        );
        world.bare(&script).ok().out
    };
    assert_eq!(
        [
            complete("chiton und"),
            complete("chiton undo --dr"),
            complete("chiton _")
        ],
        ["undo\n", "--dry-run\n", "\n"]
    );
    assert_eq!(
        [
            complete("chiton cl"),
            complete("chiton --mod"),
            complete("chiton --backend s")
        ],
        ["claude\n", "--mode\n", "supervised static\n"]
    );
    world
        .chiton(&["verfy"])
        .exits(127)
        .says("did you mean `chiton verify`?");
    world
        .chiton(&["completions", "zsh"])
        .ok()
        .prints("#compdef chiton");
}

#[test]
fn the_man_page_has_every_command_and_its_flags() {
    let page = World::new().chiton(&["man"]).ok().lacks("__keep");
    page.prints(".TH chiton 1")
        .prints(".SS \"chiton fork merge\"")
        .prints(r"\-\-allow\-host");
}

#[test]
fn the_debug_log_goes_to_its_file_alone_and_holds_no_secret() {
    let mut world = World::new();
    world.set("CHITON_LOG", world.path("~/debug.log"));
    world.set("DEPLOY_TOKEN", SECRET);
    world.write("~/diary", "");
    let script = format!("cat ~/diary {SECRET}; echo ready; read -r line");
    world
        .chiton(&["--ask-timeout", "0", "sh", "-c", &script])
        .lacks("sandbox::");
    let mut terminal = world.terminal(
        (80, 24),
        &["chiton", "sh", "-c", "echo ready; read -r line"],
    );
    terminal.shows("ready").press("\r").exits(0);
    assert!(!terminal.output().contains("start: "));
    let log = world.read("~/debug.log");
    assert!(
        log.lines()
            .any(|line| line.contains("recorder: denied") && line.contains("/diary"))
            && log.matches("start: starting").count() == 2
            && !log.contains(SECRET),
        "{log}"
    );

    world.set("CHITON_LOG", "/dev/stderr");
    world
        .terminal((120, 24), &["chiton", "touch", "ran"])
        .shows("would draw over the screen")
        .exits(125);
}
