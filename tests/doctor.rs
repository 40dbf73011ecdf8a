//! `chiton doctor`, and the protection that a session records.

use serde_json::Value;

use crate::harness::World;

const AREAS: [&str; 6] = [
    "isolation",
    "egress",
    "credential scope",
    "host integrations",
    "approval",
    "tool coverage",
];

fn status_of(output: &str, claim: &str) -> Value {
    let line = output.lines().find(|line| line.contains(claim)).unwrap();
    serde_json::from_str::<Value>(line).unwrap()["status"].clone()
}

#[test]
fn each_area_has_evidence_and_each_gap_a_fix() {
    let world = World::new();
    let checks = world.chiton(&["doctor", "--json"]).json();
    for area in AREAS {
        assert!(
            checks
                .iter()
                .any(|check| check["area"] == area && check["status"] == "evidenced"),
            "{area}"
        );
    }
    for check in checks {
        assert!(check["enforced_by"].is_string());
        assert_eq!(
            check["fix"].is_string(),
            check["status"] != "evidenced",
            "{check}"
        );
    }
    assert_eq!(world.chiton(&["sessions", "--json"]).json(), [""; 0]);
}

#[test]
fn a_config_that_opens_something_is_found_out() {
    let world = World::new();
    world.config(
        "[files]\nwrite = ['~/letter']\n[env]\npass = ['*']\n[network]\nallow = ['example.test']",
    );
    let report = world.chiton(&["doctor", "--json"]).exits(1).out;
    for claim in ["no write outside", "no token from", "example.test"] {
        assert_eq!(status_of(&report, claim), "open", "{claim}");
    }
    assert_eq!(status_of(&report, "~/.ssh"), "evidenced");
}

#[test]
fn it_says_which_secrets_an_agent_holds() {
    let mut world = World::new();
    world
        .bare("mkdir ~/bin && ln -s /bin/true ~/bin/claude")
        .ok();
    world.add_to_path(&world.path("~/bin"));
    world.set("ANTHROPIC_API_KEY", "dummy-4f9a7c21e8b35d60");
    world
        .chiton(&["doctor"])
        .prints("claude gets a stand-in for ANTHROPIC_API_KEY")
        .lacks("claude holds");
    world.write(
        "~/.claude/.credentials.json",
        r#"{"claudeAiOauth": {"accessToken": "dummy-a"}}"#,
    );
    world
        .chiton(&["doctor"])
        .prints("claude gets stand-ins for its log-in")
        .lacks("claude holds");
    world.write("~/.claude/.credentials.json", r#"{"newer": "dummy-a"}"#);
    world.set("ANTHROPIC_ADMIN_KEY", "dummy-90b1c7d2e3f4a5b6");
    let report = world.chiton(&["doctor", "--json"]).lacks("dummy-").out;
    for claim in [
        "claude holds its own log-in token",
        "claude holds the real value of ANTHROPIC_ADMIN_KEY",
    ] {
        assert_eq!(status_of(&report, claim), "open", "{claim}");
    }
}

#[test]
fn nothing_is_evidenced_without_a_sandbox() {
    World::new()
        .bare("without landlock chiton doctor")
        .exits(1)
        .lacks("evidenced")
        .prints("lsm=");
}

#[test]
fn a_session_records_the_protection_that_was_in_force() {
    let world = World::new();
    world
        .bare("CHITON_LANDLOCK_ABI=2 without pidfd_getfd chiton true")
        .ok();
    let protection = &world.events("start")[0]["protection"];
    assert_eq!(
        (&protection["landlock_abi"], &protection["pidfd_getfd"]),
        (&2.into(), &false.into())
    );
    world
        .chiton(&["log"])
        .prints("supervised back end")
        .prints("Landlock ABI 2");
}
