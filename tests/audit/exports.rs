//! OCSF, following, searching, and the recipe for CI.

use serde_json::Value;

use crate::harness::{Server, World, eventually, installed};

#[test]
fn each_session_names_its_user_host_agent_and_policy() {
    let world = World::new();
    let hash = |flags: &[&str]| {
        world.inside_with(flags, "true").ok();
        world.events("start")[0]["policy_hash"].clone()
    };
    let plain = hash(&[]);
    let session = &world.chiton(&["sessions", "--json"]).json()[0];
    let [user, host] =
        ["id -un", "uname -n"].map(|command| world.bare(command).out.trim().to_owned());
    assert_eq!(
        ["user", "host", "agent"].map(|key| session[key].as_str().unwrap()),
        [&*user, &*host, "bash"]
    );
    assert_eq!(hash(&[]), plain);
    assert_ne!(hash(&["--allow-host", "a.test"]), plain);
    world.config("[files]\nread = ['~/notes']");
    assert_ne!(hash(&[]), plain);
    assert_eq!(hash(&["--fixed"]), plain);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn ocsf_is_valid_against_its_schema() {
    let world = World::with_installed_programs();
    world.do_a_bit_of_everything(&Server::start());
    world.chiton(&["undo", "--yes"]).ok();
    world.write("~/check.py", include_str!("../programs/check_ocsf.py"));
    let check = |edit: &str| {
        world.bare(&format!(
            "chiton export --format ocsf | sed '{edit}' | {}/checkers/bin/python ~/check.py",
            installed().display()
        ))
    };
    let classes: std::collections::BTreeSet<_> =
        check("").ok().out.lines().map(String::from).collect();
    assert_eq!(
        Vec::from_iter(classes),
        ["1001", "1007", "2004", "4001", "4002", "6002", "6003"]
    );
    check("s/cmd_line/command/").fails().says("ValidationError");
}

#[test]
fn ocsf_keeps_every_event() {
    let world = World::new();
    world.do_a_bit_of_everything(&Server::start());
    let events = world.chiton(&["export", "--format", "ocsf"]).json();
    assert_eq!(
        events
            .iter()
            .map(|event| event["unmapped"].clone())
            .collect::<Vec<_>>(),
        world.chiton(&["log", "--json"]).json()
    );
    let refusal = events
        .iter()
        .find(|event| event["type_uid"] == 400_105)
        .unwrap();
    assert_eq!(
        (&refusal["dst_endpoint"]["hostname"], &refusal["action_id"]),
        (&"denied.test".into(), &2.into())
    );
    assert_eq!(
        refusal["policy"]["uid"],
        events[0]["unmapped"]["policy_hash"]
    );
}

#[test]
fn a_follower_gets_each_event_once_as_it_happens() {
    let world = World::new();
    let session = world.attended(
        &[],
        "touch early; echo ready; until [ -e go ]; do sleep 0.05; done; touch late",
    );
    session.line("ready");
    let [one, all] = [&[][..], &["--all"]]
        .map(|flags| world.start(&[&["chiton", "log", "--follow", "--json"], flags].concat()));
    eventually("the first call", || {
        one.so_far().out.contains("touch early").then_some(())
    });
    world.write("go", "");
    session.wait().ok();
    let hashes = |events: Vec<Value>| {
        events
            .iter()
            .map(|event| event["hash"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        hashes(one.wait().json()),
        hashes(world.chiton(&["log", "--json"]).json())
    );

    world.inside("true").ok();
    let shipped = eventually("both ends", || {
        Some(all.so_far().out).filter(|out| out.matches(r#""kind":"end""#).count() == 2)
    });
    world.write("shipped.jsonl", &shipped);
    assert_eq!(
        world
            .chiton(&["verify", "--json", "--file", "shipped.jsonl"])
            .json()
            .len(),
        2
    );
    world
        .bare("chiton log --follow --json --all | head -1")
        .ok();
}

#[test]
fn a_search_spans_sessions() {
    let world = World::new();
    world.do_a_bit_of_everything(&Server::start());
    world.inside("cat made.txt; true").ok();
    let kinds = |flag: &str, pattern: &str| {
        world
            .chiton(&["search", "--json", flag, pattern])
            .json()
            .iter()
            .map(|event| event["kind"].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(kinds("--path", "./MADE.txt"), ["write", "read"]);
    assert_eq!(kinds("--path", "diary"), ["decision"]);
    assert_eq!(kinds("--host", "*.test:80"), ["connect"]);
    assert_eq!(kinds("--command", "curl*PURGE"), ["exec", "call", "exec"]);
    assert_eq!(kinds("--finding", "instructions-changed"), ["finding"]);
    world
        .chiton(&["search", "--finding"])
        .ok()
        .prints("CLAUDE.md was written");
    world
        .chiton(&["search", "--host", "100%"])
        .exits(1)
        .says("nothing found");
}

#[test]
fn a_run_fails_on_denials_or_findings_only_when_asked_to() {
    let world = World::new();
    world.write("~/diary", "private\n");
    let denied = "cat ~/diary; true";
    let flagged = "echo $RANDOM >AGENTS.md";
    let cases = [
        (denied, "denials", 123),
        (denied, "findings", 0),
        (flagged, "denials,findings", 123),
        (flagged, "high-findings", 0),
    ];
    for (script, check, status) in cases
        .into_iter()
        .chain([("cat ~/diary; exit 7", "denials", 7)])
    {
        world
            .inside_with(&["--fail-on", check], script)
            .exits(status);
    }
}
