//! Profiles, the user's config and themes.

use crate::harness::{SECRET, World};

#[test]
fn a_bad_profile_names_file_line_and_cause_and_starts_nothing() {
    let world = World::new();
    for (toml, place, cause) in [
        (
            "[files]\nraed = []\n",
            "bad.toml:2:",
            "did you mean `read`?",
        ),
        ("\n\n[files\n", "bad.toml:3:", "expected `]`"),
        (
            "[network]\nallow = [\n  \"https://a.test\",\n]\n",
            "bad.toml:",
            "no scheme",
        ),
        (
            "[files]\nhide = \"x\"\n",
            "bad.toml:2:",
            "expected a sequence",
        ),
        (
            "[[rule]]\ncommand = \"x\"\naction = \"alow\"\n",
            "bad.toml:3:",
            "did you mean `allow`?",
        ),
        (
            "extends = [\"missing\"]\n",
            "bad.toml:1:",
            "no profile `missing`",
        ),
    ] {
        world.write("bad.toml", toml);
        world
            .inside_with(&["--profile", "./bad.toml"], "touch ran")
            .exits(125)
            .says(place)
            .says(cause);
    }
    world
        .inside_with(&["--profile", "nameless"], "touch ran")
        .exits(125)
        .says("no profile `nameless`");
    world.write(".chiton.toml", "nonsense");
    world.inside("touch ran").exits(125).says(".chiton.toml:1:");
    assert!(!world.exists("ran"));
}

#[test]
fn a_profile_widens_and_narrows() {
    let world = World::new();
    world.write("~/notes/a", "noted");
    world.write("~/sibling/b", "old");
    world.write("secrets/c", SECRET);
    world.write(
        "~/own.toml",
        "extends = ['base']\n[files]\nread = ['~/notes']\nwrite = ['../sibling']\nhide = ['secrets/**']\nprotect = ['deploy/**']\n",
    );
    let script = "cat ~/notes/a secrets/c; echo new >../sibling/b; mkdir -p deploy; touch deploy/d";
    world
        .inside_with(&["--profile", "../own.toml"], script)
        .prints("noted")
        .lacks(SECRET);
    assert_eq!(
        (world.read("~/sibling/b").as_str(), world.exists("deploy/d")),
        ("new\n", false)
    );
    world.inside(script).ok().prints(SECRET).lacks("noted");
}

#[test]
fn a_project_file_narrows_and_cannot_widen() {
    let world = World::new();
    world.write("~/notes/a", SECRET);
    world.write("private", SECRET);
    world.write(
        ".chiton.toml",
        "[files]\nread = ['~/notes']\nhide = ['private']\n",
    );
    world
        .inside("cat ~/notes/a private")
        .fails()
        .lacks(SECRET)
        .says("files.read");
}

#[test]
fn a_file_saved_with_a_bom_and_crlf_reads_the_same() {
    let world = World::new();
    world.write("~/notes/a", "noted");
    world.config("\u{feff}# From Windows.\r\n[files]\r\nread = [\r\n  \"~/notes\",\r\n]\r\n");
    world.inside("cat ~/notes/a").ok().prints("noted");
}

#[test]
fn the_theme_and_the_prefix_come_from_the_config() {
    use alacritty_terminal::vte::ansi::{Color, Rgb};
    let world = World::new();
    world.config("[ui]\ntheme = 'own'\nprefix = 'ctrl+g'\n");
    world
        .terminal((80, 24), &["chiton", "touch", "ran"])
        .shows("no theme `own`")
        .exits(125);
    assert!(!world.exists("ran"));
    world.write(
        "~/.config/chiton/themes/own.toml",
        "bar = 'white on #010203'\n",
    );
    let mut terminal = world.terminal((80, 24), &["chiton", "cat"]);
    assert_eq!(
        terminal.cell("supervised").bg,
        Color::Spec(Rgb { r: 1, g: 2, b: 3 })
    );
    terminal.press("\x07?").shows("Keys, after Ctrl+G");
}
