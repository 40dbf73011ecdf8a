//! What works alike on every back end.

use super::Backend;
use crate::harness::{Authority, SECRET, Server, World, eventually};

crate::on_back_ends!(all:
    streams_and_the_status_pass_through, a_build_is_recorded_and_undone, a_hook_holds_its_call,
    requests_go_through_the_proxy, the_agent_has_a_real_terminal, ctrl_c_reaches_a_shells_job,
    ls_works_or_the_launch_says_that_it_does_not, a_session_is_frozen_and_killed_from_outside
);

pub fn streams_and_the_status_pass_through(backend: Backend) {
    let world = World::new();
    let run = format!(
        "echo typed | chiton --backend {} bash -c 'cat; echo wrong >&2; echo x >$TMPDIR/a && exit 7'",
        backend.0
    );
    assert_eq!(world.bare(&run).exits(7).says("wrong").out, "typed\n");
    world.write("broken", "#!/no/such/shell\n");
    world
        .bare(&format!(
            "chmod +x broken; chiton --backend {} ./broken",
            backend.0
        ))
        .lacks("panicked")
        .says("broken");
}

pub fn a_build_is_recorded_and_undone(backend: Backend) {
    let world = World::new();
    world.write("src/main.c", "int main(void) { return 0; }\n");
    world.write("notes/only.txt", "the only copy\n");
    world
        .bare("git init -q && git add src && git commit -qm first && ln -s notes/only.txt link")
        .ok();
    let before = [world.tree("src"), world.tree("notes")];
    let calls = "call 'cc src/main.c -o app && ./app'; call 'echo // more >>src/main.c; git commit -qam second'; call 'rm -r notes link; chmod 700 src'";
    backend.agent(&world, &[], calls).wait().ok();
    assert_eq!(world.events("call").len(), 3);
    world
        .chiton(&["diff", "--call", "2"])
        .ok()
        .prints("+// more")
        .lacks("only.txt");
    world.chiton(&["undo", "--to", "0", "--yes"]).ok();
    assert_eq!(
        (
            [world.tree("src"), world.tree("notes")],
            world.exists("app")
        ),
        (before, false)
    );
    assert_eq!(
        world
            .bare("cat link; git log --format=%s; git status -s")
            .ok()
            .out,
        "the only copy\nfirst\n?? link\n?? notes/\n"
    );
    world.chiton(&["redo", "--yes"]).ok();
    assert!(world.exists("app") && !world.exists("notes"));
    world.chiton(&["verify"]).ok();
}

pub fn a_hook_holds_its_call(backend: Backend) {
    let world = World::new();
    let session = backend.agent(
        &world,
        &["--mode", "review"],
        "call 'touch a'; call 'touch b'",
    );
    world.answer("touch a", &["deny"]);
    world.answer("touch b", &["approve"]);
    session.wait().ok();
    assert_eq!((world.exists("a"), world.exists("b")), (false, true));
}

pub fn requests_go_through_the_proxy(backend: Backend) {
    let mut world = World::new();
    let secure = Server::secure(Authority::of(&mut world).server("api.example.test"));
    let other = Server::start();
    let host = format!("api.example.test:{}", secure.port);
    world.config(&format!(
        "[[credential]]\nenv = 'API_TOKEN'\nhosts = ['{host}']"
    ));
    world.set("API_TOKEN", SECRET);
    let script = format!(
        r#"echo $API_TOKEN; call 'curl -s --oauth2-bearer $API_TOKEN https://{host}/'; call 'curl -s {}'"#,
        other.url("/asked")
    );
    let session = backend.agent(
        &world,
        &[
            "--allow-host",
            &host,
            "--resolve",
            "api.example.test=127.0.0.1",
        ],
        &script,
    );
    world.answer(&other.host(), &["approve"]);
    session.wait().ok().prints("served\nserved").lacks(SECRET);
    assert_eq!(
        secure.requests()[0].header("authorization"),
        format!("Bearer {SECRET}")
    );
    assert_eq!(
        world
            .events("request")
            .iter()
            .map(|request| request["call"].as_u64())
            .collect::<Vec<_>>(),
        [Some(1), Some(2)]
    );
}

pub fn the_agent_has_a_real_terminal(backend: Backend) {
    let world = World::new();
    let script = "trap 'echo interrupted; exit 3' INT; [ -t 0 ] && echo on a terminal; read -r line; echo got $line >typed
        until [ $(stty size | cut -d' ' -f1) -gt 30 ]; do sleep 0.05; done; echo it grew; while :; do sleep 0.05; done";
    let mut terminal = world.terminal(
        (100, 24),
        &[
            "chiton",
            "--mode",
            "auto",
            "--backend",
            backend.0,
            "bash",
            "-c",
            script,
        ],
    );
    terminal.shows("on a terminal").press("hello\r");
    eventually("the line", || world.exists("typed").then_some(()));
    terminal
        .resize((100, 40))
        .shows("it grew")
        .press("\x03")
        .exits(3);
    assert_eq!(world.read("typed"), "got hello\n");
    terminal.shows("1 file");
}

pub fn ctrl_c_reaches_a_shells_job(backend: Backend) {
    let world = World::new();
    let mut terminal = world.terminal(
        (100, 24),
        &[
            "chiton",
            "--mode",
            "auto",
            "--backend",
            backend.0,
            "bash",
            "--norc",
        ],
    );
    terminal
        .shows("bash-")
        .press("PS1='status $?>'; sh -c 'echo be''gun; exec sleep 600'\r")
        .shows("begun");
    terminal
        .press("\x03")
        .shows("status 130>")
        .press("exit 3\r")
        .exits(3);
}

fn ls_works_or_the_launch_says_that_it_does_not(backend: Backend) {
    let ran = backend.run(&World::new(), "touch a; ls -l a");
    assert_ne!(
        ran.out.starts_with("-rw"),
        ran.err.contains("`ls -l` and `stat`"),
        "{}",
        ran.err
    );
}

pub fn a_session_is_frozen_and_killed_from_outside(backend: Backend) {
    let world = World::new();
    let session = backend.agent(&world, &[], "wait_for go; touch went; wait_for never");
    session.line("waiting for go");
    backend.run(&world, "true").ok();
    world.chiton(&["freeze"]).ok();
    world.write("go", "");
    std::thread::sleep(std::time::Duration::from_millis(400));
    assert!(!world.exists("went"));
    world.chiton(&["resume"]).ok();
    session.line("waiting for never");
    world.chiton(&["kill"]).ok();
    session.wait().exits(137).says("the session was killed");
}

crate::on_back_ends!(all #[ignore = "needs what .ci/isolated installs"]: zsh_has_here_documents);

fn zsh_has_here_documents(backend: Backend) {
    backend
        .run(&World::new(), "zsh -c 'cat <<END\nthe text\nEND'")
        .ok()
        .prints("the text");
}
