//! The layers of policy files, and `chiton policy`.

use crate::harness::{SECRET, Server, World};

const WIDENING: &str = "[files]\nread = ['~/notes']\n";

fn can_read_notes(world: &World) -> bool {
    world.write("~/notes/a", SECRET);
    world.inside("cat ~/notes/a").out.contains(SECRET)
}

#[test]
fn a_project_file_widens_only_while_its_exact_content_is_trusted() {
    let world = World::new();
    world.write(".chiton.toml", "extends = ['./shared.toml']");
    world.write("shared.toml", WIDENING);
    world.inside("chiton policy trust").fails();
    assert!(!can_read_notes(&world));
    world
        .chiton(&["policy", "trust"])
        .ok()
        .says("files.read = \"~/notes\"");
    assert!(can_read_notes(&world));
    world
        .inside("echo '# more' >>shared.toml")
        .says("denied: write shared.toml");
    assert!(can_read_notes(&world));

    world.write("shared.toml", &WIDENING.replace('\n', "\r\n"));
    assert!(can_read_notes(&world));
    world.write("shared.toml", &format!("{WIDENING}write = ['~']"));
    assert!(!can_read_notes(&world));
    world
        .inside("true")
        .says("has changed since you trusted it");

    let mut terminal = world.terminal((80, 24), &["chiton", "cat", "../notes/a"]);
    terminal
        .shows("files.write = \"~\"")
        .shows("[y/N]")
        .press("y\r")
        .shows(SECRET)
        .exits(0);
    world.chiton(&["policy", "trust", "--revoke"]).ok();
    assert!(!can_read_notes(&world));
}

#[test]
fn trust_is_for_one_folder() {
    let mut world = World::new();
    for file in &["~/project/.chiton.toml", "~/other/.chiton.toml"] {
        world.write(file, WIDENING);
    }
    world.chiton(&["policy", "trust"]).ok();
    world.workspace = world.path("~/other");
    assert!(!can_read_notes(&world));
}

#[test]
fn show_gives_each_value_its_source() {
    let world = World::new();
    world.config("[network]\nallow = ['own.test']");
    world.write(
        ".chiton.toml",
        "[files]\nread = ['~/notes']\nhide = ['private']",
    );
    let rows = world
        .chiton(&["policy", "show", "--json", "--profile", "claude"])
        .json();
    for (value, source, ignored) in [
        ("~/.ssh", "built-in base", false),
        ("api.anthropic.com:443", "built-in claude", false),
        ("own.test", "config.toml", false),
        ("private", ".chiton.toml", false),
        ("~/notes", ".chiton.toml", true),
    ] {
        let row = rows.iter().find(|row| row["value"] == value).unwrap();
        assert!(
            row["source"].as_str().unwrap().ends_with(source) && row["ignored"] == ignored,
            "{row}"
        );
    }
}

#[test]
fn a_guard_with_an_unset_variable_is_pointed_out() {
    let world = World::new();
    world.config("[files]\nhide = ['$MISTYPED/keys']");
    world
        .inside("true")
        .ok()
        .says("`$MISTYPED/keys` guards nothing");
}

#[test]
fn the_suggested_profile_covers_the_session_and_no_more() {
    let world = World::new();
    let server = Server::start();
    for name in &["~/notes/a", "~/notes/b", "~/out/old", "~/diary"] {
        world.write(name, "text");
    }
    let script = format!(
        "cat ~/notes/a; for n in 1 2 3; do echo x >~/out/$n; done; curl -s {}; touch made .envrc; git push; :",
        server.url("/")
    );
    world.inside_with(&["--read", "../notes"], &script).ok();
    let profile = world.chiton(&["policy", "suggest"]).ok().out;
    world.write("~/suggested.toml", &profile);
    world
        .inside_with(&["--profile", "../suggested.toml"], &script)
        .ok()
        .prints("served");
    assert_eq!(world.denials(), [""; 0], "{profile}");
    world
        .inside_with(
            &["--profile", "../suggested.toml"],
            "cat ~/notes/b || cat ~/diary || touch ~/notes/a",
        )
        .fails();
}

#[test]
fn the_published_schema_is_current_and_refuses_unknown_keys() {
    let schema = World::new().chiton(&["policy", "schema"]).ok().out;
    assert_eq!(
        schema,
        include_str!("../assets/profile.schema.json"),
        "run `chiton policy schema` to renew it"
    );
    let schema: serde_json::Value = serde_json::from_str(&schema).unwrap();
    assert_eq!(
        schema["definitions"]["Files"]["additionalProperties"],
        false
    );
}

#[test]
#[ignore = "needs root"]
fn nothing_overrides_the_administrators_denials() {
    let world = World::of_root();
    world.write(
        "~/etc/chiton/policy.toml",
        "[files]\nhide = ['~/notes']\nread = ['~/diary']\n[[rule]]\ncommand = 'touch *'\naction = 'deny'",
    );
    world.config(
        "rule = [{command = 'touch made', action = 'allow'}, {path = '~/notes', action = 'allow'}]",
    );
    for name in &["~/notes/a", "~/diary"] {
        world.write(name, SECRET);
    }
    let attempt = "chiton --read ../notes sh -c 'cat ~/notes/a ~/diary; touch made'";
    // The file is laid over /etc in a mount namespace of this command's own.
    let governed = format!("mount -t overlay overlay -o lowerdir=$HOME/etc:/etc /etc && {attempt}");
    world
        .start(&["unshare", "--mount", "bash", "-c", &governed])
        .wait()
        .exits(126)
        .lacks(SECRET)
        .says("ignored: files.read");
    world.bare(attempt).ok().prints(SECRET);
}
