//! Starting a command, and how it ends.

use std::io::Write;
use std::process::Stdio;

use rustix::process::Signal;

use crate::harness::World;

#[test]
fn the_status_is_the_commands() {
    let world = World::new();
    world.inside("exit 7").exits(7);
    world.inside("kill -TERM $$").exits(143);
    world.chiton(&["sh", "-c", "exit 3"]).exits(3);
    world.chiton(&["--", "sh", "-c", "exit 4"]).exits(4);
    world
        .chiton(&["--mode", "strict", "sh", "-c", "exit 5"])
        .exits(5);
}

#[test]
fn what_cannot_start_exits_as_in_a_shell() {
    let world = World::new();
    world.write("plain", "echo ran");
    world
        .chiton(&["no-such-agent"])
        .exits(127)
        .says("command not found");
    world.chiton(&["./plain"]).exits(126).says("chmod +x");
    world
        .chiton(&["run", "--mode", "lax", "--", "true"])
        .exits(125)
        .says("review, auto, strict");
}

#[test]
fn headless_streams_pass_through_untouched() {
    let world = World::new();
    let mut command = world.command(&[
        "chiton",
        "run",
        "--headless",
        "--",
        "sh",
        "-c",
        "cat >/dev/stdout; echo e >&2",
    ]);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child
        .stdin
        .take()
        .unwrap()
        .write_all(b"\0\xff\x1b[2J\r\n")
        .unwrap();
    let output = child.wait_with_output().unwrap();
    assert_eq!(output.stdout, b"\0\xff\x1b[2J\r\n");
    assert!(output.stderr.ends_with(b"e\n"));
}

#[test]
fn a_signal_to_chiton_reaches_the_command() {
    let world = World::new();
    let session = world.attended(
        &[],
        "trap 'exit 9' TERM; echo ready; while :; do sleep 0.05; done",
    );
    session.line("ready");
    session.signal(Signal::TERM);
    session.wait().exits(9);
}

#[test]
fn only_plain_and_named_variables_are_passed() {
    let mut world = World::new();
    world.set("SOME_TOKEN", "abc");
    assert_eq!(world.inside("echo $SOME_TOKEN-$LANG").out, "-C.UTF-8\n");
    assert_eq!(
        world
            .inside_with(&["--env", "SOME_TOKEN"], "echo $SOME_TOKEN")
            .out,
        "abc\n"
    );
}

#[test]
fn a_mistyped_path_and_a_full_disk_say_what_to_do() {
    let world = World::new();
    world
        .inside_with(&["--read", "../ntoes"], "true")
        .ok()
        .says("ntoes: nothing is there; check the path");
    world
        .inside_with(&["--read", "."], "true")
        .ok()
        .lacks("nothing is there");
    #[cfg(target_os = "linux")]
    world
        .bare("chiton export --format jsonl >/dev/full")
        .exits(1)
        .says("a disk with room");
}

#[test]
fn home_is_refused_as_a_workspace() {
    let mut world = World::new();
    world.workspace = world.home.clone();
    world
        .inside("touch ran")
        .exits(125)
        .says("home folder")
        .says("hint:");
    assert!(!world.exists("ran"));
}

#[test]
fn nothing_runs_if_the_sandbox_cannot_be_set_up() {
    let world = World::new();
    for (missing, cause) in [
        ("landlock", "Landlock"),
        ("landlock_restrict_self", "Landlock"),
        ("seccomp", "seccomp"),
        ("ptrace", "ptrace"),
        ("process_vm_readv", "memory"),
    ] {
        world
            .bare(&format!("without {missing} chiton -- touch ran"))
            .exits(125)
            .says(cause)
            .says("hint:");
        assert!(!world.exists("ran"), "{missing}");
    }
    world
        .bare("CHITON_LANDLOCK_ABI=1 chiton -- touch ran")
        .exits(125)
        .says("5.19");
    world
        .inside("chiton -- touch ran")
        .exits(125)
        .says("outside any other chiton");
    assert!(!world.exists("ran"));
    world.bare("without landlock touch ran").ok();
}
