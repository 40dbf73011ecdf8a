//! `chiton why`, and the same on the screen.

use serde_json::Value;

use super::Scene;

fn why(scene: &Scene, path: &str) -> Option<Value> {
    scene.chiton(&["why", path, "--json"]).json().pop()
}

#[test]
fn the_chain_runs_both_ways() {
    let scene = Scene::new();
    scene
        .session("FETCH; cat node_modules/pad/README.md; echo 'echo hi' | tee a.sh; true")
        .ok();
    let writer = scene.latest();
    let call = scene.call("tee");
    scene.session("mv a.sh b.sh; cp b.sh c.sh; true").ok();
    scene.session("sh c.sh; wc c.sh; true").ok();
    let story = why(&scene, "c.sh").unwrap();
    assert_eq!(
        (&story["session"], &story["call"]),
        (&writer.clone().into(), &call)
    );
    assert_eq!(story["hash"], blake3::hash(b"echo hi\n").to_string());
    let each = |list: &str, key: &str| {
        story[list]
            .as_array()
            .unwrap()
            .iter()
            .map(|item| item[key].clone())
            .collect::<Vec<_>>()
    };
    assert_eq!(
        each("inputs", "source"),
        [
            scene.server.url("/page"),
            "node_modules/pad/README.md".into()
        ]
    );
    assert_eq!(
        each("chain", "summary"),
        ["cp b.sh c.sh", "mv a.sh b.sh", "tee a.sh"]
    );
    assert_eq!(
        each("uses", "summary"),
        ["cp b.sh c.sh", "sh c.sh", "wc c.sh"]
    );
    assert_eq!(each("uses", "ran"), [false, true, false]);
    let told = scene
        .chiton(&["why", "c.sh"])
        .ok()
        .prints("c.sh was copied or moved from b.sh");
    told.prints(&format!("call {call} of session {writer}"))
        .prints("after fetching http")
        .prints("  run on");
}

#[test]
fn it_outlives_the_session_and_its_content_and_ends_when_the_user_rewrites_the_file() {
    let scene = Scene::new();
    scene
        .session("FETCH; PLANT >sync.sh; mkdir -p target/debug; seq 99 >target/debug/app")
        .ok();
    let writer = scene.latest();
    scene.chiton(&["delete", &writer, "--yes"]).ok();
    scene.chiton(&["gc"]).ok();
    scene
        .bare("find ~/.local/share/chiton/blobs -type f | grep .")
        .exits(1);
    for path in ["sync.sh", "target/debug/app"] {
        assert_eq!(why(&scene, path).unwrap()["session"], *writer);
    }
    scene.session("sh sync.sh").says("after running sync.sh");

    scene.write("sync.sh", "the user's own\n");
    assert_eq!(
        (why(&scene, "sync.sh"), why(&scene, "data.txt")),
        (None, None)
    );
    scene.chiton(&["why", "sync.sh"]).ok().says("rewritten");
    scene
        .chiton(&["why", "nothing"])
        .exits(1)
        .says("is no file");
}

#[test]
fn the_screen_shows_the_chain_of_the_marked_file() {
    let scene = Scene::new();
    let script = Scene::expand("FETCH; PLANT | tee sync.sh; cat sync.sh; echo ready; sleep 600");
    let mut terminal = scene.terminal(
        (140, 40),
        &["chiton", "--mode", "auto", "bash", "-c", &script],
    );
    terminal
        .shows("ready")
        .command("d")
        .shows("› sync.sh")
        .press("o");
    terminal
        .shows("Where sync.sh came from")
        .shows("after fetching")
        .shows("read on");
}
