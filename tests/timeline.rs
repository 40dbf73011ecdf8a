//! What outlives a run: `sessions`, `log`, `diff`, `undo` and `redo`.

use rustix::process::Signal;

use crate::harness::World;

fn project() -> World {
    let world = World::new();
    world.write(
        "poem",
        &(1..=20).map(|n| format!("line {n}\n")).collect::<String>(),
    );
    world.write("notes/only copy", "precious");
    world
        .bare(r"printf '\0\1\2' >binary; printf 'no newline' >tool; ln -s poem link")
        .ok();
    world
}

const EDITS: &str = r"sed -i 's/line 3$/third/' poem; rm -r notes; mv binary moved; chmod +x tool; ln -sf tool link
    mkdir -p new/empty; printf '\0\377' >new/data; echo more >>tool";

#[test]
fn sessions_are_listed_newest_first_and_events_follow_the_contract() {
    let world = project();
    world.inside("exit 1").exits(1);
    world.inside("cat poem; touch made; :").ok();
    let sessions = world.chiton(&["sessions", "--json"]).json();
    assert_eq!(
        sessions
            .iter()
            .map(|session| &session["status"])
            .collect::<Vec<_>>(),
        [0, 1]
    );
    world
        .chiton(&["log", sessions[1]["id"].as_str().unwrap()])
        .ok()
        .lacks("touch");
    world
        .chiton(&["log"])
        .prints("touch made")
        .prints("wrote made");
    for (index, event) in world.chiton(&["log", "--json"]).json().iter().enumerate() {
        assert_eq!(event["seq"], index + 1);
        event["time"]
            .as_str()
            .unwrap()
            .parse::<jiff::Timestamp>()
            .unwrap();
    }
    assert_eq!(
        (world.call("cat poem"), world.call("touch made")),
        (1.into(), 2.into())
    );
    let read = &world.events("read")[0];
    let write = &world.events("write")[0];
    assert_eq!(
        (&read["path"], &read["call"]),
        (&world.path("poem").to_str().into(), &1.into())
    );
    assert_eq!(
        (&write["path"], &write["call"]),
        (&world.path("made").to_str().into(), &2.into())
    );
    world
        .chiton(&["log", "nothing"])
        .exits(1)
        .says("chiton sessions");
}

#[test]
fn the_diff_is_one_that_git_applies() {
    let world = project();
    world.bare("cp -a . ../before").ok();
    world.inside(EDITS).ok();
    world
        .bare("chiton diff >../patch && cd ../before && git apply ../patch && mkdir new/empty")
        .ok();
    assert_eq!(world.tree("../before"), world.tree("."));
    world
        .chiton(&["diff", "--call", "1"])
        .prints("-line 3\n+third\n")
        .lacks("notes");
    world
        .chiton(&["diff", "--call", "99"])
        .exits(1)
        .says("no call 99");
}

#[test]
fn undo_and_redo_are_exact() {
    let world = project();
    let before = world.tree(".");
    world.inside(EDITS).ok();
    let after = world.tree(".");
    world
        .chiton(&["undo", "--to", "0", "--dry-run"])
        .ok()
        .prints("restore  notes/only copy");
    world.chiton(&["undo", "--to", "0"]).exits(1).says("--yes");
    assert_eq!(world.tree("."), after);
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.tree("."), before);
    assert_eq!(world.events("undo").len(), 1);
    world.chiton(&["redo", "--yes"]).ok();
    assert_eq!(world.tree("."), after);
    world
        .chiton(&["redo", "--yes"])
        .exits(1)
        .says("nothing to redo");
}

#[test]
fn undo_picks_the_latest_call_one_call_or_one_path() {
    let world = project();
    world
        .inside("touch a; touch b c; touch d; touch e; cat poem; :")
        .ok();
    let left = || {
        ["a", "b", "c", "d", "e"]
            .map(|name| if world.exists(name) { name } else { "" })
            .concat()
    };
    for (flags, expected) in [
        (&[][..], "abcd"),
        (&["--call", "1"], "bcd"),
        (&["--path", "b"], "cd"),
        (&["--to", "2"], "c"),
    ] {
        world.chiton(&[&["undo", "--yes"], flags].concat()).ok();
        assert_eq!(left(), expected, "{flags:?}");
    }
}

#[test]
fn the_users_edits_stay_and_a_conflict_changes_nothing() {
    let world = project();
    world
        .inside("sed -i 's/line 3$/agent/' poem; touch made; :")
        .ok();
    world
        .bare("sed -i 's/line 15/user/; s/agent/agent, reworded/' poem")
        .ok();
    let conflicting = world.tree(".");
    world
        .chiton(&["undo", "--to", "0", "--yes"])
        .exits(1)
        .says("conflict in poem");
    assert_eq!(world.tree("."), conflicting);
    world.bare("sed -i 's/, reworded//' poem").ok();
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert!(world.read("poem").contains("line 3\n") && world.read("poem").contains("user\n"));
}

#[test]
fn a_commit_is_undone_although_the_index_was_refreshed() {
    for version in ["2", "4"] {
        let world = project();
        let commit = "git add . && git commit -qm";
        world
            .bare(&format!(
                "git init -q && {commit} first && git update-index --index-version {version}"
            ))
            .ok();
        let refresh = "touch -d 2020-01-01 tool; git status -s";
        world
            .inside(&format!("echo x >>poem; {commit} second; {refresh}; :"))
            .ok();
        let log = world.chiton(&["log"]).out;
        assert!(
            !log.split_once("exec git status")
                .unwrap()
                .1
                .contains("in .git"),
            "{log}"
        );
        world.bare(&refresh.replace("2020", "2021")).ok();
        world
            .chiton(&["undo", "--to", "0", "--yes"])
            .ok()
            .lacks("history was kept");
        assert_eq!(
            world
                .bare("git fsck --no-dangling && git status -s && git log --format=%s")
                .ok()
                .out,
            "first\n"
        );
    }
}

#[test]
fn a_running_session_can_be_undone_and_so_can_a_killed_one() {
    let world = project();
    let before = world.tree(".");
    let session = world.attended(
        &[],
        "rm -r notes; exec 3>poem; echo half >&3; echo ready; sleep 600",
    );
    session.line("ready");
    world.chiton(&["undo", "--call", "1", "--yes"]).ok();
    assert_eq!(world.read("notes/only copy"), "precious");
    session.signal(Signal::KILL);
    session.wait();
    world.chiton(&["sessions"]).prints("cut off");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.tree("."), before);
}
