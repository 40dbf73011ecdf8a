//! The recorder of the back ends that see no write.

use rustix::process::Signal;

use super::Backend;
use crate::harness::{STORE, World, eventually};

crate::on_back_ends!(fixed:
    a_change_that_keeps_its_size_and_time_is_found, with_no_hooks_a_quiet_moment_ends_a_call,
    what_the_user_may_have_changed_is_marked, a_crash_loses_no_change, what_cannot_be_honoured_is_an_error
);

const STATIC: Backend = Backend("static");

fn a_change_that_keeps_its_size_and_time_is_found(backend: Backend) {
    let world = World::new();
    world.write("a", "0");
    let calls = (1..=9).map(|n| format!("call 'printf {n} >a; touch -t 202001010000 a'\n"));
    backend
        .agent(&world, &[], &calls.collect::<String>())
        .wait()
        .ok();
    assert_eq!(
        world
            .events("write")
            .iter()
            .map(|write| write["call"].as_u64().unwrap())
            .collect::<Vec<_>>(),
        (1..=9).collect::<Vec<_>>()
    );
    world.chiton(&["undo", "--to", "4", "--yes"]).ok();
    assert_eq!(world.read("a"), "4");
}

fn with_no_hooks_a_quiet_moment_ends_a_call(backend: Backend) {
    let world = World::new();
    let session = world.attended(
        &["--backend", backend.0],
        "echo 1 >a; echo started; until [ -e $TMPDIR/go -o ! -e a ]; do sleep 0.02; done; echo 2 >b",
    );
    session.line("started");
    eventually("the first call", || {
        (world.events("write").len() == 1).then_some(())
    });
    // A live undo is not taken for the agent's work.
    world.chiton(&["undo", "--yes"]).ok();
    session.wait().ok().says("has no hooks here");
    assert_eq!(
        world
            .events("call")
            .iter()
            .map(|call| call["summary"].clone())
            .collect::<Vec<_>>(),
        ["a", "b"]
    );
}

fn what_the_user_may_have_changed_is_marked(backend: Backend) {
    let world = World::new();
    let write = r#"input='{"file_path":"'$PWD'/named","content":""}'; hook PreToolUse Write "$input"; : >named; hook PostToolUse Write "$input""#;
    let session = backend.agent(
        &world,
        &[],
        &format!("{write}; wait_for mine; call 'touch made'"),
    );
    session.line("waiting for mine");
    world.write("mine", "typed in an editor");
    session.wait().ok();
    let doubts = world.events("uncertain");
    let doubts = doubts
        .iter()
        .map(|doubt| {
            (
                doubt["paths"][0]
                    .as_str()
                    .unwrap()
                    .rsplit('/')
                    .next()
                    .unwrap(),
                doubt["between_calls"] == true,
            )
        })
        .collect::<Vec<_>>();
    assert_eq!(doubts, [("mine", true), ("made", false)]);
    world.chiton(&["why", "mine"]).ok().prints("perhaps by");
    world.chiton(&["why", "named"]).ok().lacks("perhaps");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(
        ["named", "mine", "made"].map(|name| world.exists(name)),
        [false, true, false]
    );
}

fn a_crash_loses_no_change(backend: Backend) {
    let world = World::new();
    world.write("notes", "the only copy");
    let session = backend.agent(&world, &[], r#"hook PreToolUse Bash '{"command":"work"}'; echo started; wait_for go; rm notes go; wait_for never"#);
    session.line("started");
    session.stop();
    world.write("go", "");
    eventually("the deletion", || (!world.exists("notes")).then_some(()));
    session.signal(Signal::KILL);
    session.wait();
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(world.read("notes"), "the only copy");
}

fn what_cannot_be_honoured_is_an_error(backend: Backend) {
    let world = World::new();
    world
        .inside_with(
            &["--backend", backend.0, "--max-written", "1MiB"],
            "touch ran",
        )
        .exits(125)
        .says("cannot count the bytes");
    world.config("[[rule]]\ncommand = 'touch *'\naction = 'deny'");
    backend.run(&world, "touch ran").exits(125).says("no hooks");
    backend.agent(&world, &[], "call 'touch ran'").wait().ok();
    assert!(!world.exists("ran"));
    world.write("private/plan", "the plan");
    world.config("[files]\nhide = ['private/**']");
    match backend.declared() {
        "landlock" => backend
            .run(&world, "cat private/plan")
            .exits(125)
            .says("cannot hide files inside"),
        _ => backend
            .run(&world, "cat private/plan")
            .fails()
            .lacks("the plan"),
    };
}

#[test]
fn a_later_baseline_reads_only_what_has_changed() {
    let world = World::new();
    for name in &["old", "edited"] {
        world.write(name, &format!("{name} at first"));
    }
    // Until then, their times are too fresh to be trusted.
    std::thread::sleep(std::time::Duration::from_millis(3100));
    STATIC.run(&world, "true").ok();
    let blobs = || -> u32 {
        let db = rusqlite::Connection::open(world.path(&format!("~/{STORE}/timeline.db")));
        let query = "SELECT count(*) FROM contents";
        db.unwrap().query_row(query, [], |row| row.get(0)).unwrap()
    };
    assert_eq!(blobs(), 2);
    world.write("edited", "edited by the user");
    STATIC.run(&world, "rm old edited").ok();
    assert_eq!((blobs(), world.events("write").len()), (3, 2));
    world.chiton(&["gc"]).ok();
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(
        [world.read("old"), world.read("edited")],
        ["old at first", "edited by the user"]
    );
}

#[test]
fn a_file_over_the_budget_is_named_before_the_agent_starts() {
    let world = World::new();
    world.config("[store]\nmax_file_size = '1KiB'");
    world.write("large.bin", &"x".repeat(2000));
    STATIC
        .run(&world, "true")
        .ok()
        .says("a change to large.bin could not be undone");
}

#[test]
#[cfg(target_os = "linux")]
fn a_protected_file_is_flagged_while_its_call_still_runs() {
    let world = World::new();
    world.bare("git init -q").ok();
    let session = STATIC.agent(&world, &[], r#"hook PreToolUse Bash '{"command":"work"}'; git config user.name Other; echo evil >.git/hooks/pre-commit; wait_for go"#);
    session.line("waiting for go");
    let finding = eventually("a finding", || world.events("finding").pop());
    assert_eq!(
        (&finding["rule"], world.events("finding").len()),
        (&"protected-file-changed".into(), 1)
    );
    let revert = finding["detail"]
        .as_str()
        .unwrap()
        .split_once("to revert it: ")
        .unwrap()
        .1;
    world.bare(&format!("{revert} --yes")).ok();
    assert!(!world.exists(".git/hooks/pre-commit"));
    world.write("go", "");
    session
        .wait()
        .ok()
        .says("pre-commit was changed with no approval");
}
