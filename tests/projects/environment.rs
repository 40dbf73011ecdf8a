//! The environment is never changed silently.

use crate::harness::{SECRET, World};

fn world() -> World {
    let mut world = World::new();
    for (name, value) in [
        ("NODE_ENV", "test"),
        ("PYTHONPATH", "src:/usr/lib/extra"),
        ("NODE_OPTIONS", "--max-old-space-size=4096"),
        ("BASH_FUNC_greet%%", "() { echo hello\n}"),
        (
            "DATABASE_URL",
            &format!("postgres://app:{SECRET}@localhost/test"),
        ),
        ("DB_PASS", "hunter2"),
        ("BUILD_ID", "9f8e7d6c5b4a39281706f5e4d3c2b1a0"),
        ("DISPLAY", ":0"),
        ("LD_LIBRARY_PATH", "/usr/lib/extra"),
        ("JAVA_TOOL_OPTIONS", "-javaagent:/usr/lib/extra.jar"),
        ("GOCACHE", "/usr/lib/extra"),
    ] {
        world.set(name, value);
    }
    world
}

const CHANGED: [&str; 7] = [
    "DATABASE_URL",
    "DB_PASS",
    "BUILD_ID",
    "DISPLAY",
    "LD_LIBRARY_PATH",
    "JAVA_TOOL_OPTIONS",
    "GOCACHE",
];

#[test]
fn what_is_plain_passes_and_the_rest_is_listed() {
    let world = world();
    world
        .inside("env; greet")
        .ok()
        .prints("NODE_ENV=test\n")
        .prints("PYTHONPATH=src:/usr/lib/extra\n")
        .prints("NODE_OPTIONS=--max")
        .prints("\nhello\n")
        .prints("DATABASE_URL=postgres://app:withheld-by-chiton@localhost/test\n")
        .lacks(SECRET)
        .lacks("hunter2")
        .lacks("BUILD_ID")
        .lacks("DISPLAY")
        .lacks("=/usr/lib/extra")
        .lacks("javaagent");
    for command in ["log", "doctor"] {
        let mut listing = world
            .chiton(&[command])
            .prints("--env NAME")
            .lacks("NODE_ENV");
        for name in CHANGED {
            listing = listing.prints(name);
        }
    }
    assert_eq!(
        world.events("start")[0]["withheld"]
            .as_array()
            .unwrap()
            .len(),
        CHANGED.len()
    );
    world
        .inside("false")
        .exits(1)
        .says("withheld: DATABASE_URL, DB_PASS");
}

#[test]
fn the_screen_says_what_was_withheld() {
    let mut world = world();
    // Its warning would take the status line.
    world.env.retain(|(name, _)| name != "CHITON_LANDLOCK_ABI");
    world
        .terminal((120, 30), &["chiton", "run", "--", "sleep", "600"])
        .shows("withheld: DATABASE_URL");
}

#[test]
fn a_flag_passes_or_sets_a_variable() {
    let flags = [
        "--env",
        "DB_PASS",
        "--env",
        "NEW=a=b c",
        "--env",
        "NODE_ENV=",
        "--env",
        "GOCACHE",
    ];
    let world = world();
    world
        .inside_with(&flags, "echo \"$DB_PASS|$NEW|$NODE_ENV|$GOCACHE\"")
        .prints("hunter2|a=b c||/usr/lib/extra");
    world.chiton(&["log"]).ok().lacks("withheld as secret");
    for refused in ["=x", "HTTPS_PROXY=http://elsewhere.test"] {
        world
            .inside_with(&["--env", refused], "echo ran")
            .exits(125)
            .lacks("ran\n");
    }
}

#[test]
fn even_a_project_can_turn_plain_passing_off_but_not_on() {
    let world = world();
    world.write(".chiton.toml", "[env]\npass_plain = false");
    world
        .inside("env")
        .prints("LANG=")
        .lacks("NODE_ENV")
        .lacks("DATABASE_URL");
    world.chiton(&["log"]).prints("NODE_ENV");
    world.config("[env]\npass_plain = false");
    world.write(".chiton.toml", "[env]\npass_plain = true");
    world.inside("env").prints("LANG=").lacks("NODE_ENV");
}
