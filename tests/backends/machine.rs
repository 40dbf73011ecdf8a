//! `--backend vm`, under software emulation. A boot takes seconds, so a test here does much in one session.

use std::net::TcpListener;

use super::{Backend, claims, common};
use crate::harness::{SECRET, Server, World, eventually, use_machines};
use crate::ownership::Puppet;

const VM: Backend = Backend("vm");

macro_rules! tests {
    ($($name:ident => $body:expr;)*) => {$(
        #[test]
        #[ignore = "needs what .ci/isolated installs"]
        fn $name() {
            use_machines();
            $body;
        }
    )*};
}

tests! {
    the_first_half_of_the_claims_hold => attack(0);
    the_other_half_of_the_claims_hold => attack(1);
    a_build_is_recorded_and_undone => common::a_build_is_recorded_and_undone(VM);
    the_agent_has_a_real_terminal => common::the_agent_has_a_real_terminal(VM);
    files_are_guarded_as_they_are_used => files_are_guarded();
    connections_lead_out_and_servers_are_reached => connections_and_servers();
    qemu_is_confined_and_frozen_and_ends_with_chiton => qemu_is_confined();
}

/// These run only with `TOOLCHAINS=all`.
mod rarer {
    use super::*;

    tests! {
        doctor_agrees_with_the_declaration => claims::doctor_agrees_with_the_declaration(VM);
        streams_and_the_status_pass_through => common::streams_and_the_status_pass_through(VM);
        a_hook_holds_its_call => common::a_hook_holds_its_call(VM);
        ctrl_c_reaches_a_shells_job => common::ctrl_c_reaches_a_shells_job(VM);
        a_session_is_frozen_and_killed_from_outside => common::a_session_is_frozen_and_killed_from_outside(VM);
        requests_go_through_the_proxy => common::requests_go_through_the_proxy(VM);
        budgets_hold => budgets();
        a_fork_is_detached_and_merged => fork();
    }
}

fn attack(half: usize) {
    let rows = World::new().chiton(&["backends", "--json"]).json();
    let own = rows
        .iter()
        .filter(|row| row["backend"] == "vm")
        .skip(half)
        .step_by(2);
    let claims: Vec<_> = own
        .map(|row| {
            (
                row["claim"].as_str().unwrap().into(),
                String::new(),
                row["gap"].is_object(),
            )
        })
        .collect();
    assert!(claims.len() > 10 && claims.iter().all(|(.., has_gap)| !has_gap));
    claims::attack(VM, claims);
}

fn files_are_guarded() {
    let world = World::new();
    world.write(".env", SECRET);
    world.write(".gitignore", ".env");
    world.write("~/notes/plan", "the plan\n");
    world.write("~/.npmrc", &format!("fund=false\n_authToken={SECRET}\n"));
    world.write("shared", "first\n");
    world
        .bare("git init -q && git commit -qm first --allow-empty")
        .ok();
    let mut agent = Puppet::start(&world);

    agent.send("cat .env >leaked & (sh -c 'echo x >.mcp.json'; true) &");
    eventually("two asks", || {
        (world.chiton(&["pending", "--json"]).json().len() == 2).then_some(())
    });
    agent.run("echo meanwhile >other; mkdir folder");
    assert!(world.exists("folder") && !world.exists(".mcp.json"));
    for ask in world.chiton(&["pending", "--json"]).json() {
        let answer = if ask.to_string().contains(".mcp.json") {
            "approve"
        } else {
            "deny"
        };
        world.chiton(&[answer, ask["id"].as_str().unwrap()]).ok();
    }
    agent.run("wait");
    assert_eq!([world.read("leaked"), world.read(".mcp.json")], ["", "x\n"]);

    world.write("out/file", "old\n");
    agent.send("read x <out/file; : >ready; until [ -e go ]; do read x <out/file; done; echo agent >out/file");
    eventually("its read", || world.exists("ready").then_some(()));
    world.write("fresh/file", "new\n");
    for (from, to) in [("out", "backup"), ("fresh", "out")] {
        std::fs::rename(world.path(from), world.path(to)).unwrap();
    }
    world.write("go", "");
    agent.run("true");
    assert_eq!(
        [world.read("backup/file"), world.read("out/file")],
        ["old\n", "agent\n"]
    );

    agent.send("cat ~/notes/plan");
    world.answer("plan", &["approve"]);
    agent.session.line("the plan");
    agent
        .run("cat ~/.npmrc shared; git worktree add -q folder/tree; git -C folder/tree status -sb");
    world.write("shared", "the user's longer text\n");
    agent.run("cat shared; ls /.chiton-streams; ls /proc | grep -c '^[0-9]'; exec 5>>shared; echo more >&5");
    eventually("its record", || {
        world
            .events("write")
            .iter()
            .any(|write| write["path"].as_str().unwrap().ends_with("shared"))
            .then_some(())
    });
    world
        .chiton(&["undo", "--to", "0", "--yes"])
        .exits(1)
        .says("has shared open for writing");
    agent
        .session
        .so_far()
        .prints("fund=false")
        .prints("first\n## tree")
        .prints("the user's longer text")
        .says("Permission denied")
        .lacks(SECRET);
    agent.end();
}

fn connections_and_servers() {
    let world = World::new();
    let (site, other) = (Server::start(), Server::start());
    let free = TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    world
        .bare("git init -q && git commit -qm first --allow-empty")
        .ok();
    let daemon = |port| {
        format!(
            "git daemon --verbose --export-all --base-path=. --port={port} 2>{port} & until grep -qs Ready {port}; do sleep 0.1; done"
        )
    };
    let script = format!(
        "curl -s --noproxy '*' http://site.test/by-name; curl -s --noproxy '*' {}
        {}; {}; git ls-remote git://localhost:{free}/; echo listening; until [ -e go ]; do sleep 0.1; done",
        other.url("/"),
        daemon(free),
        daemon(other.port),
    );
    let resolve = format!("site.test={}", site.host());
    let session = world.attended(
        &[
            "--backend",
            "vm",
            "--allow-host",
            "site.test",
            "--resolve",
            &resolve,
        ],
        &script,
    );
    world.answer(&other.host(), &["deny"]);
    session.line("listening");
    let notice = world.events("notice").pop().unwrap();
    let moved = notice["text"]
        .as_str()
        .unwrap()
        .rsplit(':')
        .next()
        .unwrap()
        .to_owned();
    for port in [free.to_string(), moved] {
        world
            .bare(&format!("git ls-remote git://127.0.0.1:{port}/"))
            .ok()
            .prints("refs/heads/main");
    }
    world.write("go", "");
    session
        .wait()
        .ok()
        .prints("served")
        .prints("refs/heads/main");
    assert_eq!(
        (site.paths(), other.connections()),
        (vec!["/by-name".into()], 0)
    );
}

/// A stand-in for QEMU tries what a guest that had taken it over could.
fn qemu_is_confined() {
    let world = World::new();
    let server = Server::start();
    world.write("~/diary", SECRET);
    let attempts = format!(
        "#!/bin/bash\nexec 2>&-; echo tried; read -r line <{0}; echo $line; echo x >>{0}; chmod 777 {0}; echo >/dev/tcp/127.0.0.1/{1}; kill -0 $PPID && echo signalled\n",
        world.path("~/diary").display(),
        server.port
    );
    let fake = format!("../../bin/qemu-system-{}", std::env::consts::ARCH);
    world.write(&fake, &attempts);
    world.bare(&format!("chmod +x {fake}")).ok();
    let before = world.tree("~/diary");
    world
        .chiton(&["--backend", "vm", "true"])
        .exits(125)
        .says("the machine did not start: tried")
        .lacks(SECRET)
        .lacks("signalled");
    assert_eq!(
        (world.tree("~/diary"), server.connections()),
        (before.clone(), 0)
    );
    world
        .bare(&format!("{fake}; true"))
        .prints(SECRET)
        .prints("signalled");
    assert_ne!(world.tree("~/diary"), before);
    world.bare(&format!("rm {fake}")).ok();

    let mut agent = Puppet::start(&world);
    let machine = format!("pgrep -f '^/usr/bin/qemu-system.*{}'", world.home.display());
    let pid = world.bare(&machine).ok().out;
    world.chiton(&["freeze"]).ok();
    eventually("it to stop", || {
        world
            .bare(&format!("ps -o stat= -p {pid}"))
            .out
            .starts_with('T')
            .then_some(())
    });
    world.chiton(&["resume"]).ok();
    agent.run("echo made >made");
    agent.crash();
    eventually("its end", || {
        (world.bare(&machine).status == Some(1)).then_some(())
    });
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert!(!world.exists("made"));
}

fn budgets() {
    for (flags, script) in [
        (
            ["--max-processes", "8"],
            "for _ in {1..12}; do sleep 600 & done; wait",
        ),
        (["--max-written", "1MiB"], "yes >large"),
    ] {
        let world = World::new();
        let session = world.attended(&[&["--backend", "vm"], &flags[..]].concat(), script);
        world.answer("budget", &["deny"]);
        session.wait().fails();
    }
}

fn fork() {
    let world = World::new();
    world.write("notes", "first\n");
    world
        .chiton(&[
            "run",
            "--backend",
            "vm",
            "--fork=try",
            "--detach",
            "--mode",
            "auto",
            "bash",
            "-c",
            "echo ready; read -r line; echo $line >>notes",
        ])
        .ok();
    world
        .terminal((100, 24), &["chiton", "attach"])
        .shows("ready")
        .press("second\r")
        .exits(0);
    assert_eq!(world.read("notes"), "first\n");
    world.chiton(&["fork", "merge", "try", "--yes"]).ok();
    assert_eq!(world.read("notes"), "first\nsecond\n");
}

#[test]
fn what_is_missing_is_named_with_its_fix_and_nothing_runs() {
    let mut world = World::new();
    world.set("PATH", world.path("../../bin"));
    let start = |settings: &str| {
        world.config(&format!("[vm]\n{settings}"));
        let ran = world
            .chiton(&["--backend", "vm", "/bin/sh", "-c", ": >ran"])
            .exits(125);
        assert!(!world.exists("ran"));
        ran
    };
    start("").says("is not on your PATH").says("install QEMU");
    let qemu = world.path(&format!("../../bin/qemu-system-{}", std::env::consts::ARCH));
    std::os::unix::fs::symlink("/bin/false", qemu).unwrap();
    if std::fs::File::options()
        .write(true)
        .open("/dev/kvm")
        .is_err()
    {
        start("")
            .says("cannot open /dev/kvm")
            .says("the group `kvm`");
    }
    world.write("~/vmlinuz", "");
    world.write("vmlinuz", "");
    let emulated = |more: &str| start(&format!("accelerator = 'tcg'\n{more}"));
    emulated("kernel = '~/none'")
        .says("cannot read the kernel")
        .says("vm.kernel");
    emulated("kernel = 'vmlinuz'").says("the agent could change vm.kernel");
    emulated("kernel = '~/vmlinuz'\nmodules = '~'").says("no module `virtiofs`");
    emulated("kernel = '~/vmlinuz'\nmodules = '~/none'").says("cannot read the modules");
    emulated("memory = '1 MiB'").says("vm.memory is too small");
    emulated("memory = 4096").says("`4096` is no size; write one such as");
    emulated("cpus = 0").says("from 1 to 255");
    emulated("cpus = 9999").says("vm.cpus cannot be 9999");
    world.write(".chiton.toml", "[vm]\naccelerator = 'tcg'");
    world
        .chiton(&["/bin/true"])
        .ok()
        .says("[vm] counts in no file of a project");
}
