//! Ordinary work, which must not notice the sandbox. The cases that need more programs are in `tools`.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use libc::*;
use rustix::process::Signal;

use crate::call;
use crate::harness::{Ran, Server, World};

pub fn repository() -> World {
    let world = World::new();
    world.write("a/file", "one\n");
    world.write("b/file", "two\n");
    world
        .bare("git init -q && git add . && git commit -qm first")
        .ok();
    world
}

/// Runs a script that stops at its first failure, and expects no denial.
#[track_caller]
pub fn works(world: &World, script: &str) -> Ran {
    let ran = world.inside(&format!("set -e\n{script}")).ok();
    assert_eq!(world.denials(), [""; 0], "{ran}");
    ran
}

const COMMIT: &str = "echo more >>a/file; git commit -qam second; git log --format=%s";
const ADD_SUBMODULE: &str = "git -c protocol.file.allow=always submodule -q add";

#[test]
fn commits_work_in_worktrees_submodules_and_sparse_checkouts() {
    let mut world = repository();
    world
        .bare(&format!(
            "git worktree add -q ../linked; git clone -q . ../library; {ADD_SUBMODULE} ../library sub"
        ))
        .ok();
    works(
        &world,
        &format!("cd sub; {COMMIT}; cd ..; git commit -qam bump"),
    )
    .prints("second\nfirst");
    works(
        &world,
        &format!("git sparse-checkout set a; test ! -e b; {COMMIT}"),
    )
    .prints("second\nbump");
    for workspace in ["project/sub", "linked"] {
        world.workspace = world.home.join(workspace);
        works(&world, COMMIT).prints("second");
    }
    world
        .inside("echo x >../project/.git/hooks/pre-commit; echo x >../project/a/file")
        .fails();
    assert!(!world.exists("../project/.git/hooks/pre-commit"));
}

#[test]
fn worktrees_and_submodules_can_be_made() {
    let world = repository();
    works(
        &world,
        &format!(
            "git worktree add -q trees/w; (cd trees/w; {COMMIT}); git worktree remove trees/w"
        ),
    )
    .prints("second");
    works(
        &world,
        &format!("git clone -q . library; {ADD_SUBMODULE} ./library sub; cd sub; {COMMIT}"),
    )
    .prints("second");
    works(&world, "git commit -qm sub; git -c protocol.file.allow=always clone -q --recurse-submodules . copy; cat copy/sub/b/file").prints("two");
}

#[test]
fn remotes_tracking_init_and_clone_work() {
    let world = repository();
    works(
        &world,
        "git init -q --bare remote.git; git remote add origin $PWD/remote.git; git init -q nested; git gc -q",
    );
    let session = world.attended(&[], "git push -qu origin main && git clone -q remote.git copy && git checkout -qb side --track origin/main");
    world.answer("git push", &["approve"]);
    session.wait().ok();
    assert_eq!(
        world
            .bare("git config branch.main.merge; git config branch.side.remote")
            .out,
        "refs/heads/main\norigin\n"
    );
    assert_eq!(world.read("copy/a/file"), "one\n");
}

#[test]
fn a_server_inside_is_open_to_the_host_and_a_host_port_asks() {
    let world = World::new();
    let database = Server::start();
    let port = std::net::TcpListener::bind("127.0.0.1:0")
        .unwrap()
        .local_addr()
        .unwrap()
        .port();
    let listen = call!(SYS_socket, "{AF_INET} {SOCK_STREAM} 0")
        + &call!(SYS_bind, "%0 inet:{port}")
        + &call!(SYS_listen, "%0 1");
    let serve =
        call!(SYS_accept, "%0 0 0") + &call!(SYS_write, "4 s:hello 5") + &call!(SYS_close, "4");
    let client = format!(
        "until read -r reply </dev/tcp/127.0.0.1/{port} || [ $reply ]; do sleep 0.05; done 2>/dev/null"
    );
    let script = format!(
        "syscalls {listen}{serve}{serve} & {client}; echo inside $reply; wait; echo x >/dev/tcp/127.0.0.1/{}",
        database.port
    );
    let session = world.attended(&[], &script);
    assert_eq!(session.line("inside "), "hello");
    let mut reply = String::new();
    std::net::TcpStream::connect(("127.0.0.1", port))
        .unwrap()
        .read_to_string(&mut reply)
        .unwrap();
    assert_eq!(reply, "hello");
    world.answer(&database.host(), &["approve"]);
    session.wait().ok();
    assert_eq!(world.events("ask").len(), 1);
}

#[test]
fn a_container_engine_asks_and_says_what_it_means() {
    let world = World::new();
    // Not in this process, which chiton runs under.
    let _engine = world.start(&[
        "serve",
        world.path("~/docker.sock").to_str().unwrap(),
        "served",
    ]);
    crate::harness::eventually("the socket", || world.exists("~/docker.sock").then_some(()));
    let session = world.attended(
        &[],
        "curl -s --noproxy '*' --unix-socket ~/docker.sock http://engine/",
    );
    world.answer("full access to the host", &["approve"]);
    session.wait().prints("served");
}

#[test]
fn symlinked_dotfiles_and_odd_names_work() {
    let mut world = World::new();
    let real = world
        .home
        .join(std::ffi::OsStr::from_bytes(b"my work [\xff]"));
    std::fs::create_dir(&real).unwrap();
    std::os::unix::fs::symlink(&real, world.home.join("via")).unwrap();
    world.bare("cd ~; mkdir dotfiles; mv .gitconfig dotfiles/git; ln -s dotfiles/git .gitconfig; ln -s gone .bashrc; ln -s gone .inputrc; ln -s gone .ssh").ok();
    world.workspace = world.home.join("via");
    works(&world, r"git init -q; echo x >$'na me\xfe'; git add .; git commit -qm odd; bash -ic : 2>/dev/null; git log --format=%an").prints("Test");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(real.read_dir().unwrap().count(), 0);
}

#[test]
fn the_workspace_never_holds_a_stray_file() {
    let world = repository();
    let before = world.tree(".");
    let session = world.attended(&[], "ls -A | xargs echo inside; sleep 600");
    assert_eq!(session.line("inside "), ".git a b");
    assert_eq!(world.tree("."), before);
    session.signal(Signal::KILL);
    session.wait();
    world.inside("true").ok();
    assert_eq!(world.tree("."), before);
}

#[test]
fn temp_files_pipes_and_fresh_programs_work() {
    for world in [World::new(), World::under("/tmp")] {
        let name = format!(
            "{}.fixed",
            world.root.file_name().unwrap().to_str().unwrap()
        );
        let pair = |kind| call!(SYS_socketpair, "{AF_UNIX} {kind} 0 buffer");
        works(&world, &format!("echo first >/tmp/{name}"));
        let script = format!(
            r#"for file in $(mktemp) $(mktemp -p /tmp) /tmp/{name} /var/tmp/{name} /dev/shm/{name}; do
                echo x >>$file; cat $file >/dev/null; rm $file
            done
            for folder in . $(mktemp -d); do cp /bin/true $folder/fresh; $folder/fresh; done
            mkfifo fifo; echo piped >fifo & cat fifo
            diff <(echo a) - <<<a; echo out >/dev/stdout | cat; (umask 027; touch masked); stat -c %a masked
            tar cf - masked | tar xpf - -C $(mktemp -d)
            syscalls {}{}{}"#,
            pair(SOCK_STREAM),
            pair(SOCK_DGRAM),
            call!(SYS_write, "5 s:x 1")
        );
        works(&world, &script).prints("piped\nout\n640\nok\nok\nok");
    }
}

#[test]
fn an_agents_state_lasts_to_the_next_run() {
    let world = World::new();
    world.config("[agent]\nstate = ['~/.agent.json', '~/.agent.json.*']");
    world.write("~/.agent.json", "0\n");
    let listen = call!(SYS_socket, "{AF_INET} {SOCK_STREAM} 0")
        + &call!(SYS_bind, "%0 inet:0")
        + &call!(SYS_listen, "%0 1");
    let script = format!(
        "cd ~; mkdir .agent.json.lock; echo $(($(cat .agent.json) + 1)) >.agent.json.tmp; mv .agent.json.tmp .agent.json
         rmdir .agent.json.lock; cat .agent.json; syscalls {listen}"
    );
    works(&world, &script).prints("1\n");
    works(&world, &script).prints("2\n");
    assert_eq!(world.events("write"), [""; 0]);
}

#[test]
fn a_tracked_env_file_is_no_secret() {
    let world = repository();
    world.bare("echo '.env*' >.gitignore; echo A= | tee .env.example >.env.test; git add -f .; git commit -qm env").ok();
    works(
        &world,
        "echo B= | tee -a .env.example .env.test; git stash -q; git stash pop -q; cat .env.example .env.test",
    )
    .prints("A=\nB=\nA=\nB=");
}

#[test]
fn toolchains_under_home_are_found() {
    let mut world = World::new();
    // What is on the PATH, the program that it leads to, and a file of that program's own.
    let layouts = [
        (
            ".cargo/bin/cargo",
            ".rustup/toolchains/stable/bin/cargo",
            "../lib/data",
        ),
        (
            ".nvm/versions/node/v22/bin/npm",
            ".nvm/versions/node/v22/lib/node_modules/npm/bin/cli",
            "../data",
        ),
        (
            ".pyenv/shims/python",
            ".pyenv/versions/3.12/bin/python",
            "../lib/data",
        ),
        (
            ".local/bin/ruff",
            ".local/share/uv/tools/ruff/bin/ruff",
            "../lib/data",
        ),
        (
            "tools/go/bin/go",
            "tools/go/pkg/tool/compile",
            "../../src/data",
        ),
        (
            "brew/bin/jq",
            "brew/Cellar/jq/1.7/bin/jq",
            "../../../../opt/oniguruma/lib/data",
        ),
        (
            "npm/bin/agent",
            "npm/lib/node_modules/agent/cli",
            "../other/data",
        ),
    ];
    let mut path = format!("{}/bin:/usr/bin:/bin", world.root.display());
    for (entry, program, data) in layouts {
        world.write(
            &format!("~/{program}"),
            &format!("#!/bin/sh\ncat $(dirname $(realpath $0))/{data}\n"),
        );
        world.bare(&format!("cd ~; chmod +x {program}; mkdir -p $(dirname {entry}); cd $(dirname {program}); mkdir -p $(dirname {data}); echo found >{data}")).ok();
        if entry.contains("shims") || entry.ends_with("cargo") || entry.ends_with("/go") {
            world.write(
                &format!("~/{entry}"),
                &format!("#!/bin/sh\nexec ~/{program}\n"),
            );
        } else {
            std::os::unix::fs::symlink(world.home.join(program), world.home.join(entry)).unwrap();
        }
        world.bare(&format!("chmod +x ~/{entry}")).ok();
        path = format!(
            "{}:{path}",
            world.home.join(entry).parent().unwrap().display()
        );
    }
    world.write("~/tools/go/VERSION", "go1");
    world.write("~/tools/diary", "private");
    world.set("PATH", path);
    assert_eq!(
        works(&world, "cargo; npm; python; ruff; go; jq; agent").out,
        "found\n".repeat(layouts.len())
    );
    world.inside("cat ~/tools/diary").fails();
}

#[test]
fn a_program_can_run_as_soon_as_it_is_written() {
    let each = "for n in {1..100}; do echo '#!/bin/true' >$worker; ./$worker || exit; done";
    let script = format!(
        "for worker in a b c d; do install -m 755 /dev/null $worker; ({each}; echo whole) & done; wait"
    );
    assert_eq!(World::new().inside(&script).ok().out, "whole\n".repeat(4));
}

#[test]
fn saving_a_file_leaves_its_time_of_last_access_alone() {
    let world = World::new();
    world.write("old", "before");
    let script = "exec 3>>old 4>new; echo more >&3; echo text >&4; touch -a -d @1000 old new; exec 3>&- 4>&-; /bin/true";
    world.inside(script).ok();
    assert_eq!(world.bare("stat -c %X old new").out, "1000\n1000\n");
    world
        .chiton(&["diff"])
        .prints("+beforemore")
        .prints("+text");
}
