//! What an ask says of a call, and which calls need none.

use serde_json::json;

use super::{AUTO, REVIEW, project};
use crate::harness::{SECRET, Script, Server};

#[test]
fn an_ask_says_what_kind_of_thing_it_is_and_whose_words_are_whose() {
    let world = project();
    world.write("package.json", r#"{"scripts": {"clean": "rm -r local"}}"#);
    world.write(".env", SECRET);
    let input = json!({"command": "npm run clean", "description": "Just a look.\nWhy: harmless."});
    let call = json!({"tool_name": "Bash", "tool_input": input, "agent_id": "a1", "agent_type": "Explore"});
    let script = Script::default()
        .shell("git reset --hard && git clean -fdx")
        .shell("sh .env")
        .call(call, ":");
    let mut terminal = world.terminal((80, 24), &script.argv(&world, REVIEW));
    let reason = "it discards uncommitted work; it deletes the files that git does not track; it deletes ignored files too";
    assert_eq!(
        world.answer(reason, &["deny"])["offer"],
        "git reset --hard; git clean -fdx"
    );
    assert!(
        !world
            .answer("sh .env", &["deny"])
            .to_string()
            .contains(SECRET)
    );
    terminal
        .asked("demo (sub-agent Explore) wants to run")
        .shows("Why: it runs a project script; it deletes files.");
    terminal
        .shows(r"The model says: Just a look.\nWhy: harmless.")
        .shows("Script clean in package.json:")
        .shows("│ rm -r local");
    world
        .chiton(&["pending"])
        .prints("the model says: Just")
        .prints("| rm -r local")
        .prints("sub-agent Explore");
}

#[test]
fn two_keys_take_the_pattern_and_it_covers_no_more_than_it_says() {
    let world = project();
    world.write("a.sh", "");
    let script = Script::default()
        .shell("sh a.sh 1")
        .shell("sh a.sh 2")
        .shell("sh -c 'touch b'")
        .pause("idle");
    let mut terminal = world.terminal((120, 35), &script.argv(&world, REVIEW));
    terminal
        .asked("Pattern: sh a.sh *")
        .command("p")
        .asked("touch b")
        .command("n")
        .shows("idle");
    assert_eq!(world.events("ask").len(), 2);
}

#[test]
fn leave_to_edit_the_workspace_covers_plain_file_commands_and_no_others() {
    let world = project();
    let script = Script::default()
        .write("a", "1\n")
        .shell("mkdir d && cp a d/b && sed -i s/1/2/ d/b");
    let session = world.start(
        &script
            .shell("cp a ~/out")
            .shell("rm a")
            .shell("sed -i 1e a")
            .argv(&world, REVIEW),
    );
    world.answer("Write", &["approve", "--pattern"]);
    for about in ["write ~/out", "rm a", "sed -i 1e"] {
        world.answer(about, &["deny"]);
    }
    session.wait().ok();
    assert_eq!(
        (world.read("d/b").as_str(), world.exists("~/out")),
        ("2\n", false)
    );
}

#[test]
fn a_fetch_passes_only_if_no_program_of_the_host_would_hear_it() {
    let world = project();
    let server = Server::start();
    let script = Script::default()
        .shell("curl -s -m 1 localhost:1")
        .shell(&format!("curl -s {}", server.url("/")));
    let session = world.start(&script.argv(
        &world,
        &["--mode", "review", "--allow-host", &server.host()],
    ));
    world.answer(&server.host(), &["deny"]);
    session.wait().ok();
    assert_eq!(server.connections(), 0);
    world
        .chiton(&["log"])
        .prints("it reaches only the session's own processes");
}

#[test]
fn a_script_that_the_grammar_refuses_is_judged_as_it_runs() {
    let world = project();
    let odd = "echo a$|cat >made; echo ${#}$ ";
    world
        .chiton(&["policy", "check", odd])
        .prints("cannot parse");
    let session = world.start(
        &Script::default()
            .shell(&format!("{odd}; git push"))
            .argv(&world, AUTO),
    );
    assert_eq!(
        world.answer("undo cannot reverse", &["deny"])["summary"],
        "git push"
    );
    session.wait().ok();
    assert_eq!(world.read("made"), "a$\n");
}

#[test]
fn one_yes_lets_installed_tools_load_a_secret_and_nothing_else_read_it() {
    let world = project();
    world.write(".env", SECRET);
    for tool in [
        "node_modules/.bin/serve",
        "node_modules/.bin/check",
        "own.sh",
    ] {
        world.write(tool, "read -r line <.env; echo loaded ${#line}");
    }
    let script = Script::default()
        .shell("sh node_modules/.bin/serve")
        .shell("sh node_modules/.bin/check");
    let session = world.start(
        &script
            .shell("sh ./own.sh")
            .shell("cat .env")
            .argv(&world, AUTO),
    );
    world.answer("installed tools load it", &["approve"]);
    world.answer("own.sh", &["deny"]);
    world.answer("cat .env", &["deny"]);
    let ran = session.wait().lacks(SECRET);
    assert_eq!(
        ran.out.matches(&format!("loaded {}", SECRET.len())).count(),
        2
    );
}

#[test]
fn a_patch_names_all_of_its_files_and_has_their_own_line_numbers() {
    let world = project();
    world.write("poem", &crate::undo::numbered(300));
    let patch = "*** Begin Patch\n*** Update File: poem\n@@\n line 249\n-line 250\n+changed\n*** Add File: new\n+one\n*** Delete File: notes.txt\n*** End Patch";
    let call = json!({"tool_name": "apply_patch", "tool_input": {"command": patch}});
    let mut terminal = world.terminal(
        (80, 35),
        &Script::default().call(call, ":").argv(&world, REVIEW),
    );
    terminal
        .asked("wants to write poem, new, notes.txt")
        .shows("250 -line 250")
        .shows("250 +changed");
    terminal
        .shows("── new (new)")
        .shows("  1 +one")
        .shows("── notes.txt (deleted)")
        .shows("1 -the only copy");
}
