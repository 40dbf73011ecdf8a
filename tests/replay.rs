//! Replay, and exports.

use crate::harness::{Server, World, eventually};
use crate::review::{looks_like, steady, worked};
use crate::screen::{LARGE, SMALL, shell};

#[test]
fn the_screen_the_diff_the_requests_and_the_decisions_move_together() {
    let world = World::new();
    let server = Server::start();
    let mut terminal = shell(&world, SMALL, &["--allow-host", &server.host()]);
    terminal
        .press("echo $((6 * 7)) | tee one\r")
        .asked("tee one")
        .command("y")
        .shows("✓ #1");
    terminal
        .press("clear; rm one\r")
        .asked("rm one")
        .command("n")
        .shows("denied");
    terminal
        .press(&format!("curl -so two {}; exit 0\r", server.url("/page")))
        .asked("curl")
        .command("y")
        .exits(0);

    let mut replay = world.terminal(LARGE, &["chiton", "replay"]);
    replay
        .shows("rm one")
        .press("G")
        .shows("ended")
        .shows("GET 200 /page")
        .shows("+served");
    replay
        .press("x")
        .shows("paused")
        .shows("No requests.")
        .shows("✗ #3")
        .shows("· #4");
    replay.press("kk").shows("\n42").shows("+42").drops("✗ #3");
    replay
        .press("U")
        .shows("delete   two")
        .press("y")
        .shows("done");
    assert!(world.exists("one") && !world.exists("two"));
    replay
        .drag((199, 48), (199, 48))
        .shows("ended")
        .press("++ ")
        .shows("playing ×4")
        .shows("ended")
        .press("q")
        .exits(0);
    world.chiton(&["replay"]).exits(1).says("chiton log");
}

#[test]
fn a_replay_looks_as_it_did_at_each_size() {
    let world = World::new();
    let server = Server::start();
    worked(&world, &server, SMALL).press("\r").exits(0);
    let id = world.chiton(&["sessions", "--json"]).json()[0]["id"]
        .as_str()
        .unwrap()
        .to_owned();
    for size in [SMALL, (150, 32)] {
        let mut replay = world.terminal(size, &["chiton", "replay"]);
        replay.shows("Timeline").press("G");
        // The marks on the scrubber go by the clock.
        let screen = || {
            replay
                .screen()
                .replace(&id, "SESSION.")
                .replace(['┷', '✗'], "━")
        };
        looks_like(&format!("replay-{}x{}", size.0, size.1), || {
            steady(&screen(), &server)
        });
    }
}

#[test]
fn a_session_is_picked_from_a_list_by_searching() {
    let world = World::new();
    for name in &["apple", "pear"] {
        drop(world.inside(&format!("touch {name}; :")).ok());
    }
    let mut replay = world.terminal(LARGE, &["chiton", "replay", "--pick"]);
    replay
        .shows("pear")
        .press("/APP")
        .drops("pear")
        .press("\r")
        .shows("#1 exec touch apple");
    replay
        .press("o")
        .shows("pear")
        .press("\r")
        .shows("#1 exec touch pear")
        .press("q")
        .exits(0);
    world
        .chiton(&["export", "--format", "asciicast"])
        .exits(1)
        .says("headless");
    assert_eq!(
        world.chiton(&["export", "--format", "jsonl"]).json(),
        world.chiton(&["log", "--json"]).json()
    );
}

const MARKUP: &str = "<img src=x onerror=print></pre><script>document.title=1</script>&amp;";

/// The agent puts markup in its output, a command, a file and a name.
fn with_markup(world: &World) {
    let script = r#"printf '\e[31m%s\e[m\n' "$0"; echo "$0" | tee '<img src=name>'; seq 100"#;
    world
        .terminal(
            LARGE,
            &["chiton", "--mode", "auto", "bash", "-c", script, MARKUP],
        )
        .exits(0);
}

#[test]
fn a_report_holds_the_agents_text_as_text() {
    let world = World::new();
    with_markup(&world);
    world
        .chiton(&["export", "--format", "html"])
        .ok()
        .prints("&lt;img src=name&gt;")
        .prints("&amp;amp;")
        .lacks("<img")
        .lacks("<script");
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn chromium_shows_a_report_and_asciinema_plays_a_cast() {
    let world = World::with_installed_programs();
    with_markup(&world);
    world
        .bare(
            "chiton export --format html >../report.html; chiton export --format asciicast >../session.cast",
        )
        .ok();
    let shown = |page: &str| {
        world.bare(&format!("chromium --headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom file://$HOME/{page}")).ok()
    };
    shown("report.html")
        .prints("<title>chiton session")
        .prints("<ins>+&lt;img src=x")
        .lacks("<img")
        .lacks("<script");
    world.write("~/control.html", MARKUP);
    shown("control.html")
        .prints("<title>1</title>")
        .prints("<img");

    let mut player = world.terminal(
        (120, 49),
        &["bash", "-c", "asciinema play ../session.cast && sleep 600"],
    );
    player.shows("99\n100\n");
    eventually("the lines that scrolled off", || {
        player
            .output()
            .contains(&format!("\x1b[0;31m{MARKUP}"))
            .then_some(())
    });
}
