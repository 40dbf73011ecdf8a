//! The user's comments on files and lines.

use super::{AUTO, project};
use crate::harness::{SECRET, Script};

#[test]
fn a_comment_reaches_the_next_prompt_in_its_workspace_once() {
    let mut world = project();
    world.write("saved.txt", "\u{feff}first\r\nsecond\r\n");
    world.write(".env", SECRET);
    world
        .bare("cd src; chiton comment app.js:2 'Name it better.'")
        .ok();
    for place in ["saved.txt:1", ".env:1", "notes.txt"] {
        world.chiton(&["comment", place, "Look."]).ok();
    }
    let run = |world: &crate::harness::World| {
        let script = Script::default()
            .shell("ls")
            .raw("echo then")
            .prompt("go")
            .raw("echo later")
            .prompt("on");
        world.start(&script.argv(world, AUTO)).wait().ok()
    };
    let workspace = std::mem::replace(&mut world.workspace, world.home.join("other"));
    world.write("file", "");
    run(&world).prints("later").lacks("Look.");
    world.workspace = workspace;
    let heard = run(&world).lacks(SECRET).out;
    let expected = r"src/app.js:2\n> const two = 2;\nName it better.\n\nsaved.txt:1\n> first\nLook.\n\n.env:1\nLook.\n\nnotes.txt\nLook.";
    assert!(
        heard.split("then").nth(1).unwrap().contains(expected),
        "{heard}"
    );
    assert!(heard.ends_with("later\n"), "{heard}");
    world
        .chiton(&["log"])
        .prints("on src/app.js:2: Name it better.");
}

#[test]
fn what_does_not_fit_one_hook_follows_with_the_next() {
    let world = project();
    for name in ["a", "b", "c"] {
        world
            .chiton(&["comment", "notes.txt", &name.repeat(3900)])
            .ok();
    }
    let script = Script::default().prompt("go").shell("true");
    let heard = world.start(&script.argv(&world, AUTO)).wait().ok().out;
    let lines: Vec<_> = heard
        .lines()
        .map(|line| ["aaa", "bbb", "ccc"].map(|text| line.contains(text)))
        .collect();
    assert_eq!(lines, [[true, true, false], [false, false, true]]);
}

#[test]
fn a_bad_comment_says_what_is_wrong() {
    let world = project();
    for (place, text, cause) in [
        ("missing:1", "x", "there is no file missing"),
        ("notes.txt:2", "x", "notes.txt has 1 line"),
        ("notes.txt:0", "x", "count from 1"),
        ("src:1", "x", "cannot read src"),
        ("notes.txt", " ", "is empty"),
        ("notes.txt", &"x".repeat(4001), "at most 4000"),
    ] {
        world.chiton(&["comment", place, text]).exits(1).says(cause);
    }
}

#[test]
fn a_line_of_the_diff_pane_takes_a_comment() {
    let world = project();
    let script = Script::default()
        .shell("sed -i s/two/deux/ src/app.js")
        .pause("idle");
    let script = script
        .raw("exec >heard")
        .prompt("go")
        .raw("echo told >&2; read -r");
    let mut terminal = world.terminal((80, 24), &script.argv(&world, AUTO));
    terminal
        .shows("idle")
        .command("d")
        .shows("› @@")
        .press("jjc")
        .shows("│ const two = 2;")
        .press("Why?\r");
    terminal
        .shows("your next prompt")
        .press("jcIn English.\r")
        .escape()
        .shows("idle");
    crate::harness::eventually("both", || {
        (world
            .path(&format!("~/{}/comments", crate::harness::STORE))
            .read_dir()
            .unwrap()
            .count()
            == 2)
            .then_some(())
    });
    terminal.press("\r").shows("told");
    let expected = r"src/app.js:2 (a line that was removed)\n> const two = 2;\nWhy?\n\nsrc/app.js:2\n> const deux = 2;\nIn English.";
    assert!(
        world.read("heard").contains(expected),
        "{}",
        world.read("heard")
    );
}
