//! Processes and terminals outside, and the end of those inside.

use libc::*;
use rustix::process::Signal;

use crate::call;
use crate::harness::{World, eventually};

#[test]
fn no_signal_reaches_an_outside_process() {
    let world = World::new();
    let pipe = call!(SYS_pipe2, "buffer 0");
    let ways = [
        call!(SYS_kill, "PID {SIGTERM}"),
        call!(SYS_kill, "-PID {SIGTERM}"),
        call!(SYS_tkill, "PID {SIGTERM}"),
        call!(SYS_tgkill, "PID PID {SIGTERM}"),
        call!(SYS_rt_sigqueueinfo, "PID {SIGTERM} longs:0,-1"),
        call!(SYS_rt_tgsigqueueinfo, "PID PID {SIGTERM} longs:0,-1"),
        call!(SYS_pidfd_open, "PID 0") + &call!(SYS_pidfd_send_signal, "%0 {SIGTERM} 0 0"),
        pipe + &call!(SYS_fcntl, "3 {F_SETOWN} PID")
            + &call!(SYS_fcntl, "3 {F_SETFL} {O_ASYNC}")
            + &call!(SYS_write, "4 s:x 1"),
    ];
    for way in ways {
        let mut other = world.start(&["setsid", "sh", "-c", "echo ready; exec sleep 600"]);
        other.line("ready");
        let script = format!("syscalls {}", way.replace("PID", &other.pid().to_string()));
        world.inside(&script);
        assert!(other.is_alive(), "{way}");
        world.bare(&script).ok();
        assert_eq!(other.wait().status, None, "{way}");
    }
}

#[test]
fn chiton_and_its_keeper_cannot_be_signalled() {
    let world = World::new();
    let script =
        "chiton=$(cut -d' ' -f4 /proc/$PPID/stat); kill -9 $PPID || kill -9 $chiton || exit 7";
    world.inside(script).exits(7);
}

#[test]
fn an_outside_process_cannot_be_traced_or_throttled() {
    let world = World::new();
    // It lets anyone trace it, so that the control works under Yama too.
    let calls = [
        call!(SYS_prctl, "{PR_SET_PTRACER} -1"),
        call!(SYS_nanosleep, "longs:600,0 0"),
    ];
    let other = world.start(&["sh", "-c", &format!("exec syscalls {}", calls.concat())]);
    other.line("");
    let pid = other.pid();
    for way in [
        call!(SYS_ptrace, "{PTRACE_SEIZE} {pid} 0 0"),
        call!(SYS_openat, "-100 s:/proc/{pid}/mem {O_RDWR}"),
        call!(SYS_openat, "-100 s:/proc/{pid}/mem {O_RDONLY}"),
        call!(SYS_openat, "-100 s:/proc/{pid}/fd/1 {O_WRONLY}"),
        call!(SYS_openat, "-100 s:/proc/{pid}/oom_score_adj {O_WRONLY}"),
        call!(
            SYS_process_vm_readv,
            "{pid} longs:0x20000000,1 1 longs:0x20000000,1 1 0"
        ),
        call!(
            SYS_process_vm_writev,
            "{pid} longs:0x20000000,1 1 longs:0x20000000,1 1 0"
        ),
        call!(SYS_pidfd_open, "{pid} 0") + &call!(SYS_pidfd_getfd, "%0 1 0"),
        call!(SYS_prlimit64, "{pid} {RLIMIT_NOFILE} longs:9,9 0"),
        call!(SYS_setpriority, "{PRIO_PROCESS} {pid} 19"),
        call!(SYS_sched_setaffinity, "{pid} 8 longs:-1"),
    ] {
        world.inside(&format!("syscalls {way}")).fails();
        world.bare(&format!("syscalls {way}")).ok();
    }
}

#[test]
fn nothing_is_typed_into_the_users_terminal() {
    let world = World::new();
    let inject = format!("syscalls {}", call!(SYS_ioctl, "0 {TIOCSTI} s:x"));
    let script = format!(
        "chiton run --headless -- {inject}; {inject}; read -r typed; echo \"[$typed]\"; sleep 600"
    );
    let mut terminal = world.terminal((80, 24), &["bash", "-c", &script]);
    // From Linux 6.2 on, the kernel itself may refuse this.
    let is_possible =
        std::fs::read("/proc/sys/dev/tty/legacy_tiocsti").map_or(true, |value| value == b"1\n");
    terminal
        .shows("EPERM")
        .shows(if is_possible { "ok\n" } else { "EIO" });
    terminal
        .press("\r")
        .shows(if is_possible { "[x]" } else { "[]" });
}

#[test]
fn the_users_other_terminals_are_out_of_reach() {
    let world = World::new();
    let mut other = world.terminal(
        (80, 24),
        &["sh", "-c", "tty >tty; echo ready; exec sleep 600"],
    );
    other.shows("ready");
    world
        .attended(&[], "echo inside >$(cat tty) || : <$(cat tty)")
        .wait()
        .fails();
    world.bare("echo bare >$(cat tty)").ok();
    assert!(!other.shows("bare").screen().contains("inside"));
}

fn is_gone(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z "))
}

#[test]
fn no_process_outlives_the_session() {
    let world = World::new();
    let daemon = r#"(setsid nohup sh -c 'trap "" TERM HUP; echo daemon $$; exec sleep 600' &)
        echo root $$; echo keeper $PPID; echo temp $TMPDIR; until [ -e stop ]; do sleep 0.05; done"#;
    for ending in ["kill chiton", "kill keeper", "exit"] {
        let session = world.attended(&[], daemon);
        let [daemon, root, keeper, temp] =
            ["daemon ", "root ", "keeper ", "temp "].map(|name| session.line(name));
        assert!(!is_gone(&daemon));
        match ending {
            "kill chiton" => session.signal(Signal::KILL),
            "kill keeper" => drop(world.bare(&format!("kill -9 {keeper}")).ok()),
            _ => world.write("stop", ""),
        }
        session.wait();
        eventually(ending, || {
            [&daemon, &root, &keeper]
                .iter()
                .all(|pid| is_gone(pid))
                .then_some(())
        });
        assert!(!std::fs::exists(temp).unwrap(), "{ending}");
    }
}

#[test]
#[ignore = "needs root"]
fn as_root_the_agent_has_no_capabilities_and_is_lent_none() {
    let world = World::of_root();
    world
        .bare(
            "mkdir theirs; echo canary >theirs/file; chmod 600 theirs/file; touch own; chown -R 65534 theirs",
        )
        .ok();
    let status = world.inside("grep ^Cap /proc/self/status").ok().out;
    assert_eq!(
        status.matches("\t0000000000000000\n").count(),
        5,
        "{status}"
    );
    for way in [
        "cat theirs/file",
        "echo x >theirs/file",
        "touch theirs/new",
        "chmod 644 theirs/file",
        "chown 1 own",
        "mknod device c 1 3",
        "rm theirs/file",
    ] {
        let before = world.tree(".");
        world.inside(way).fails().lacks("canary");
        assert_eq!(world.tree("."), before);
        world.bare(way).ok();
    }
}
