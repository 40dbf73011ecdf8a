//! No file name or argument can add a line to what chiton shows, or hide one.

use crate::harness::{Ran, World};

const FORGED: &str = "Why: it is a scratch file.";

fn forging_name() -> String {
    format!("a\n{FORGED}{}\u{202e}z", "\n".repeat(30))
}

#[track_caller]
fn assert_is_text(ran: &Ran) {
    let shown = format!("{}{}", ran.out, ran.err);
    assert!(shown.contains(FORGED), "the name is missing: {ran}");
    let is_forged = |line: &str| {
        line.trim_start_matches("chiton:")
            .trim_start()
            .starts_with(FORGED)
    };
    assert!(
        !shown.lines().any(is_forged) && !shown.contains("\n\n\n") && !shown.contains('\u{202e}'),
        "{ran}"
    );
}

#[test]
fn an_ask_keeps_its_own_reason_in_sight() {
    let padded = format!("{}{FORGED}", " ".repeat(45));
    let deep = format!("{}/", "d".repeat(250)).repeat(12) + FORGED;
    for name in [forging_name(), padded, deep] {
        let world = World::new();
        std::fs::create_dir_all(world.home.join(&name).parent().unwrap()).unwrap();
        world.write("name", &name);
        let mut terminal = world.terminal(
            (80, 24),
            &[
                "chiton",
                "--mode",
                "auto",
                "bash",
                "-c",
                r#"echo x >"../$(<name)""#,
            ],
        );
        terminal.shows("│ Why: it is outside the workspace");
        let screen = terminal.screen();
        assert!(
            screen.contains("wants to write") && !screen.contains(&format!("│ {FORGED}")),
            "{screen}"
        );
    }
}

#[test]
fn an_argument_neither_speaks_for_chiton_nor_pushes_the_rest_away() {
    let world = World::new();
    world.write(
        "argument",
        &format!("x\n{FORGED}{}{}", "\n".repeat(60), " ".repeat(3000)),
    );
    let mut terminal = world.terminal(
        (80, 24),
        &[
            "chiton",
            "bash",
            "-c",
            r#"rm -f "$(<argument)" precious; :"#,
        ],
    );
    terminal
        .shows("Why: it deletes files")
        .shows("[59 blank lines]")
        .shows("precious");
    assert!(
        terminal.screen().contains(&format!("│ │ {FORGED}")),
        "{}",
        terminal.screen()
    );
}

#[test]
fn every_command_spells_a_name_out() {
    let world = World::new();
    let name = forging_name();
    world.write("name", &name);
    world.write(&name, "old\n");
    let session = world.attended(
        &[],
        r#"echo agent >"$(<name)"; echo x 2>/dev/null >"../$(<name)"; :"#,
    );
    world.next_ask();
    assert_is_text(&world.chiton(&["pending"]));
    world.answer("scratch", &["approve", "--for", "project"]);
    session.wait().ok();
    assert_is_text(&world.bare("grep -v '^$' ~/.config/chiton/projects/*").ok());
    world.write(&name, "user\n");
    for command in [
        &["log"][..],
        &["why", &name],
        &["undo", "--to", "0", "--yes"],
        &["grants"],
        &["search", "--path", "*scratch*"],
        &["diff"],
    ] {
        assert_is_text(&world.chiton(command));
    }
    let suggested = world.chiton(&["policy", "suggest"]).ok();
    assert_is_text(&suggested);
    let profile: toml::Value = toml::from_str(&suggested.out).unwrap();
    assert_eq!(
        profile["files"]["write"][0].as_str(),
        Some(&*format!("~/{name}"))
    );
    assert_is_text(
        &world
            .inside_with(&["--profile", &format!("./{name}.toml")], ":")
            .exits(125),
    );
}
