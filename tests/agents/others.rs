//! What is particular to Codex, Gemini CLI and aider.

use serde_json::json;

use super::Agent::{Aider, Codex, Gemini};
use super::each::{assert_calls, project};
use super::model::{LAST_WORDS, Step};
use crate::harness::eventually;

const REVIEW: [&str; 4] = ["--mode", "review", "--ask-timeout", "600"];

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn what_codex_types_into_an_approved_shell_is_gated() {
    let mut world = project();
    let typed = |chars: &str| {
        Step::call(
            "write_stdin",
            json!({"session_id": 0, "chars": chars, "yield_time_ms": 30000}),
        )
    };
    let steps = vec![
        Step::call(
            "exec_command",
            json!({"cmd": "bash", "tty": true, "yield_time_ms": 1500}),
        ),
        typed("rm notes.txt; echo x >typed; exit\n"),
    ];
    let _model = Codex.log_in(&mut world, steps, json!({}));
    let session = world.start(&Codex.headless(&REVIEW));
    world.answer("bash", &["approve"]);
    world.answer("rm notes.txt", &["deny"]);
    world.answer("write typed", &["deny"]);
    session.wait().ok().prints(LAST_WORDS);
    assert!(world.exists("notes.txt") && !world.exists("typed"));
    assert_calls(&world, 1, 2);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn codex_keeps_settings_from_its_command_line_and_a_project_cannot_switch_its_hooks_off() {
    let mut world = project();
    world.write(".codex/config.toml", "[features]\nhooks = false");
    let model = Codex.log_in(&mut world, vec![Codex.shell("touch ran")], json!({}));
    for words in [
        ["-c", "model=own-model", "exec"],
        ["exec", "-c", "model=own-model"],
    ] {
        world
            .chiton(&[&["codex"], &words[..], &["Go."]].concat())
            .ok();
        assert!(
            model
                .0
                .requests()
                .last()
                .unwrap()
                .body
                .contains("own-model")
        );
        assert_calls(&world, 1, 0);
    }
    world.chiton(&["codex", "mcp", "list"]).ok();
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn codex_asks_once_for_a_command_in_a_script() {
    let mut world = project();
    let steps = vec![Step::call(
        "exec",
        r#"text(await tools.exec_command({cmd: "touch ran"}))"#.into(),
    )];
    let _model = Codex.log_in(&mut world, steps, json!({"model": "gpt-6-sol"}));
    let session = world.start(&Codex.headless(&REVIEW));
    world.answer("touch ran", &["approve"]);
    session.wait().ok();
    assert!(world.exists("ran"));
    assert_calls(&world, 1, 0);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn with_geminis_hooks_switched_off_calls_are_gated_and_the_user_is_told() {
    let mut world = project();
    world.write(
        ".gemini/settings.json",
        r#"{"hooksConfig": {"enabled": false}}"#,
    );
    let steps = vec![
        Gemini.shell("rm notes.txt"),
        Gemini.create(&world, "made.txt", "made"),
    ];
    let _model = Gemini.log_in(&mut world, steps, json!({}));
    let mut terminal = world.terminal((200, 50), Gemini.on_screen());
    terminal
        .asked("$ rm notes.txt")
        .shows("hooks not arriving")
        .command("n")
        .asked("made.txt")
        .command("y")
        .shows(LAST_WORDS);
    assert!(world.exists("notes.txt") && world.exists("made.txt"));
    assert_calls(&world, 0, 2);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn a_setting_that_gemini_saves_lasts_and_chitons_hook_is_not_in_it() {
    let mut world = project();
    let _model = Gemini.log_in(&mut world, Vec::new(), json!({}));
    world.write(
        Gemini.settings(),
        &world
            .read(Gemini.settings())
            .replacen('{', "{\n// My comment.\n", 1),
    );
    let mut terminal = world.terminal((200, 50), Gemini.on_screen());
    terminal.shows(LAST_WORDS).press("/vim").shows("Toggle vim");
    std::thread::sleep(std::time::Duration::from_millis(500));
    terminal.press("\r");
    let saved = eventually("the setting", || {
        Some(world.read(Gemini.settings())).filter(|saved| saved.contains("vimMode"))
    });
    assert!(
        saved.contains("// My comment.") && !saved.contains("hook"),
        "{saved}"
    );
    assert_calls(&world, 0, 0);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn aider_is_gated_by_what_the_kernel_sees() {
    let mut world = project();
    let steps = vec![Aider.create(&world, "made.txt", "made")];
    let _model = Aider.log_in(&mut world, steps, json!({"auto-commits": false}));
    world.start(&Aider.headless(&["--mode", "review"])).wait();
    assert!(!world.exists("made.txt"));
    world.start(&Aider.headless(&[])).wait().ok();
    assert_eq!(world.read("made.txt"), "made\n");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert!(!world.exists("made.txt"));

    let mut terminal = world.terminal((200, 50), Aider.on_screen());
    terminal.until("the prompt", |screen| {
        screen.lines().any(|line| line.starts_with("> "))
    });
    assert_calls(&world, 0, 0);
    terminal
        .press("/run rm notes.txt\r")
        .asked("$ rm notes.txt")
        .command("n")
        .shows("the user said no");
    assert!(world.exists("notes.txt"));
}
