//! `chiton verify`, and what happens when an event cannot be recorded.

use std::fs::File;

use rustix::fs::{Mode, OFlags};
use rustix::process::Signal;
use serde_json::Value;

use super::STORE;
use crate::harness::{Server, World, eventually};
use crate::store::layout;

fn faults(ran: crate::harness::Ran) -> Vec<String> {
    let reports = ran
        .exits(1)
        .out
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect::<Vec<Value>>();
    let faults = reports
        .iter()
        .flat_map(|report| report["faults"].as_array().unwrap());
    faults
        .map(|fault| format!("{} {}", fault["kind"].as_str().unwrap(), fault["seq"]))
        .collect()
}

#[test]
fn each_kind_of_tampering_is_found_and_named() {
    let world = World::new();
    world.do_a_bit_of_everything(&Server::start());
    world.bare(&format!("cp -a {STORE} ~/intact")).ok();
    let last = world.events("end")[0]["seq"].clone();
    let swap = "UPDATE events SET seq = -seq WHERE seq IN (4, 7); UPDATE events SET seq = 11 + seq WHERE seq < 0";
    let cases: [(&str, &[&str]); 12] = [
        (
            "UPDATE events SET body = replace(body, 'bash', 'dash') WHERE seq = 2",
            &["edited 2"],
        ),
        (
            "UPDATE events SET time = '2020-01-01T00:00:00Z' WHERE seq = 3",
            &["edited 3"],
        ),
        ("UPDATE events SET call = 9 WHERE seq = 4", &["edited 4"]),
        (
            "UPDATE events SET kind = 'mode' WHERE seq = 5",
            &["edited 5"],
        ),
        (
            "UPDATE events SET body = 'junk' WHERE seq = 5",
            &["edited 5"],
        ),
        ("DELETE FROM events WHERE seq IN (5, 6)", &["dropped 5"]),
        (swap, &["reordered 4", "reordered 7"]),
        ("DELETE FROM events WHERE seq > 8", &["cut_off 9"]),
        (
            "DELETE FROM events WHERE seq > 8; UPDATE heads SET seq = 8, hash = (SELECT hash FROM events WHERE seq = 8) WHERE chain != 'ledger'",
            &["signature null"],
        ),
        ("UPDATE sessions SET command = 'true'", &["edited null"]),
        (
            "DELETE FROM events; DELETE FROM sessions; DELETE FROM heads WHERE chain != 'ledger'",
            &["missing null"],
        ),
        (
            "DELETE FROM events; DELETE FROM sessions; DELETE FROM ledger; DELETE FROM heads WHERE chain != 'ledger'",
            &["cut_off 1"],
        ),
    ];
    for (tampering, expected) in cases {
        world
            .bare(&format!("rm -r {STORE}; cp -a ~/intact {STORE}"))
            .ok();
        world
            .chiton(&["verify"])
            .ok()
            .prints(&format!("intact, {last} events"));
        world.database().execute_batch(tampering).unwrap();
        assert_eq!(
            faults(world.chiton(&["verify", "--json"])),
            expected,
            "{tampering}"
        );
    }

    for harm in [
        "rm $blob",
        "truncate -s -1 $blob",
        "printf XX | dd of=$blob bs=1 seek=46 conv=notrunc",
    ] {
        let first_blob = format!("blob=$(find {STORE}/blobs -type f | head -1)");
        world
            .bare(&format!(
                "rm -rf {STORE}; cp -a ~/intact {STORE}; {first_blob}; {harm}"
            ))
            .ok();
        assert!(faults(world.chiton(&["verify", "--json"]))[0].starts_with("blob"));
    }
}

#[test]
fn a_later_undo_does_not_sign_over_a_cut() {
    let world = World::new();
    world.inside("echo a >a; cat /etc/hostname; true").ok();
    let cut = "DELETE FROM events WHERE kind = 'end';
        UPDATE heads SET (seq, hash) = (SELECT seq, hash FROM events ORDER BY seq DESC) WHERE chain != 'ledger'";
    world.database().execute_batch(cut).unwrap();
    world.chiton(&["undo", "--yes"]).ok();
    world.chiton(&["verify"]).exits(1).prints("DAMAGED");
}

#[test]
fn a_crash_an_undo_and_gc_are_no_damage() {
    let world = World::new();
    world.config("[store]\nmax_age_days = 0");
    world.inside("echo a >a").ok();
    let session = world.attended(&[], "echo b >b; exec 3>open; echo ready; sleep 600");
    session.line("ready");
    world.chiton(&["verify"]).ok().prints("it is running");
    session.signal(Signal::KILL);
    session.wait();
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    world.chiton(&["gc"]).ok();
    let reports = world.chiton(&["verify", "--json"]).json();
    assert_eq!(
        reports
            .iter()
            .map(|report| &report["standing"])
            .collect::<Vec<_>>(),
        ["deleted", "crashed"]
    );
    world
        .chiton(&["verify", reports[0]["session"].as_str().unwrap()])
        .ok()
        .prints("deleted by `gc`");
    world
        .chiton(&["verify", "none"])
        .exits(1)
        .says("no session");
}

#[test]
fn a_session_that_ends_during_the_check_has_not_crashed() {
    let world = World::new();
    world.inside("echo a >a").ok();
    let session = world.attended(&[], "echo ready; sleep 600");
    session.line("ready");
    // A pipe in place of the first session's content holds the check there.
    let blob = layout::loose_path(&world, "a\n").with_extension("raw");
    world
        .bare(&format!(
            "blob={}; rm {STORE}/blobs/packs/*; echo a >~/saved; mkdir ${{blob%/*}}; mkfifo $blob; ln -s $blob ~/pipe",
            blob.display()
        ))
        .ok();
    let check = world.start(&["chiton", "verify", "--json"]);
    let mut pipe = eventually("the check to reach the pipe", || {
        rustix::fs::open(
            world.path("~/pipe"),
            OFlags::WRONLY | OFlags::NONBLOCK,
            Mode::empty(),
        )
        .ok()
        .map(File::from)
    });
    session.signal(Signal::TERM);
    session.wait();
    std::io::copy(&mut File::open(world.path("~/saved")).unwrap(), &mut pipe).unwrap();
    drop(pipe);
    let reports = check.wait().json();
    assert_eq!(
        reports
            .iter()
            .map(|report| &report["standing"])
            .collect::<Vec<_>>(),
        ["ended", "running"]
    );
}

#[test]
fn an_export_is_checked_on_another_machine() {
    let world = World::new();
    let other = World::new();
    world.do_a_bit_of_everything(&Server::start());
    let export = world.chiton(&["export", "--format", "jsonl"]).ok().out;
    let key = world.chiton(&["verify", "--public-key"]).ok().out;
    let check = |change: &dyn Fn(&mut Vec<String>), key: &str| {
        let mut lines = export.lines().map(String::from).collect();
        change(&mut lines);
        other.write("export.jsonl", &lines.join("\n"));
        other.chiton(&["verify", "--json", "--file", "export.jsonl", "--key", key])
    };
    check(&|_| {}, &key).ok();
    other
        .chiton(&["verify", "export.jsonl"])
        .ok()
        .prints("intact")
        .says(key.trim());
    assert!(!other.exists(STORE));
    assert_eq!(
        faults(check(
            &|lines| lines[1] = lines[1].replace("bash", "dash"),
            &key
        )),
        ["edited 2"]
    );
    let false_seal = format!(r#""seal":{{"key":"{}","signature":"00"}}"#, key.trim());
    for (field, fault) in [
        (r#""kind":"read""#, "edited 5"),
        (r#""seal":{"note":1}"#, "edited 5"),
        (&false_seal, "signature 5"),
    ] {
        assert_eq!(
            faults(check(
                &|lines| lines[4].insert_str(1, &format!("{field},")),
                &key
            )),
            [fault]
        );
    }
    assert_eq!(
        faults(check(&|lines| drop(lines.remove(3)), &key)),
        ["dropped 4"]
    );
    assert_eq!(
        faults(check(&|lines| lines.swap(3, 4), &key)),
        ["reordered 5"]
    );
    assert_eq!(
        faults(check(&|lines| lines.truncate(9), &key)),
        ["cut_off null"]
    );
    assert_eq!(
        faults(check(
            &|_| {},
            &other.chiton(&["verify", "--public-key"]).out
        )),
        ["signature null"]
    );
    check(&|lines| lines.push("{".into()), &key)
        .exits(1)
        .says("is no event");
}

#[test]
fn the_sandbox_cannot_reach_the_key() {
    let world = World::new();
    let read = format!("cat {STORE}/signing.key");
    let inside = world.inside(&read).fails();
    inside.lacks(&world.bare(&read).ok().out);
}

#[test]
fn a_lost_key_is_not_replaced_in_silence() {
    for command in [&["run", "--", "true"][..], &["sessions"]] {
        let world = World::new();
        world.inside("true").ok().lacks("new key");
        world.bare(&format!("rm {STORE}/signing.key")).ok();
        world.chiton(command).ok().says("new key");
    }
}
