//! `[approver]`: the user's own program answers beside the screen.

use crate::harness::{World, eventually};

const REVIEW: &[&str] = &["--mode", "review"];

fn with_approver(script: &str, more: &str) -> World {
    let world = World::new();
    world.write("~/approver", script);
    world.config(&format!("[approver]\ncommand = 'bash ~/approver'\n{more}"));
    world
}

#[test]
fn its_answers_count_and_are_marked_as_its_own() {
    let world = with_approver(
        "tee -a ~/asks | grep -q '\"summary\":\"touch good' && echo allow harmless || echo 'deny: not that'",
        "",
    );
    world
        .inside_with(REVIEW, "touch good; touch bad; :")
        .ok()
        .says("not that");
    assert_eq!((world.exists("good"), world.exists("bad")), (true, false));
    assert_eq!(world.bare("cat ~/asks").json()[1]["summary"], "touch bad");
    let decisions = world.events("decision");
    let marks: Vec<_> = decisions
        .iter()
        .map(|decision| format!("{} {}", decision["by"], decision["code"]))
        .collect();
    assert_eq!(
        marks,
        [
            r#""approver" "approver_allows""#,
            r#""approver" "approver_denies""#
        ]
    );
    world
        .chiton(&["log"])
        .prints("your approver allowed it: harmless");
}

#[test]
fn each_kind_of_failure_leaves_the_ask_to_the_user() {
    for (script, told) in [
        ("echo allow; echo broken >&2; exit 3", "broken"),
        ("echo allowed", "printed `allowed`"),
        ("sleep 600", "did not answer in 1 second"),
    ] {
        let world = with_approver(script, "timeout = 1");
        let session = world.attended(REVIEW, "touch made; :");
        eventually(told, || session.so_far().err.contains(told).then_some(()));
        assert!(!world.exists("made"));
        world.answer("touch made", &["approve"]);
        session.wait().ok();
        assert!(world.exists("made"));
        world
            .inside_with(REVIEW, "touch other; :")
            .says("nobody approved it");
    }
}

#[test]
fn it_is_ended_when_the_user_answers_first() {
    let world = with_approver("echo $$ >~/pid; sleep 600; echo allow", "");
    let _session = world.attended(REVIEW, "touch made; while :; do read -rt 1 <> <(:); done");
    eventually("the approver", || world.exists("~/pid").then_some(()));
    world.answer("touch made", &["deny"]);
    let folder = format!("/proc/{}", world.read("~/pid").trim());
    eventually("its end", || (!world.exists(&folder)).then_some(()));
}

#[test]
fn it_approves_what_undo_cannot_reverse_only_if_configured_to() {
    let own_rule = "[[rule]]\ncommand = 'git push *'\naction = 'ask'";
    for (more, pushes) in [
        ("", false),
        (own_rule, false),
        ("irreversible = true", true),
    ] {
        let world = with_approver("echo allow", more);
        world.bare("git init -q --bare ~/remote.git; git init -q; git commit -q --allow-empty -m first; git remote add origin ~/remote.git").ok();
        let ran = world.inside("git push -q origin main; :");
        assert_eq!(
            world.bare("git ls-remote origin").out.contains("main"),
            pushes,
            "{ran}"
        );
        assert_eq!(ran.err.contains("approver.irreversible"), !pushes, "{ran}");
    }
}

#[test]
fn neither_a_project_nor_the_agent_can_supply_it() {
    let mut world = World::new();
    world.write(
        ".chiton.toml",
        "[approver]\ncommand = 'echo allow'\n[files]\nread = ['~/notes']",
    );
    world.chiton(&["policy", "trust"]).ok();
    world
        .inside_with(REVIEW, "touch made; :")
        .says("counts in no file of a project")
        .says("denied");

    world.write("bin/judge", "#!/bin/sh\necho allow");
    world.bare("chmod +x bin/judge").ok();
    world.config("[approver]\ncommand = 'sh ~/project/bin/judge'");
    world
        .inside("true")
        .exits(125)
        .says("could change your approver");
    world.config("[approver]\ncommand = 'judge'");
    world.add_to_path(&world.path("bin"));
    world.inside_with(REVIEW, "touch made; :").says("not found");
    assert!(!world.exists("made"));
}

#[test]
fn the_recipe_in_the_manual_works() {
    let manual = include_str!("../../docs/approver.md");
    let recipe = manual
        .split("```sh\n")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    for (reply, is_made) in [("allow", true), ("deny not now", false)] {
        let server = crate::harness::Server::answering(None, move |request| {
            Some((
                "text/plain",
                if request.body.is_empty() {
                    format!("\n\n{reply}\n")
                } else {
                    String::new()
                },
            ))
        });
        let mut world = with_approver(recipe, "");
        world.set("NTFY_TOPIC_URL", server.url("/topic"));
        world.inside_with(REVIEW, "touch made; :").ok();
        assert_eq!(world.exists("made"), is_made);
        let requests = server.requests();
        assert!(requests[0].body.contains("touch made"));
        let answers = server.paths()[1].split_once("/raw").unwrap().0.to_owned();
        assert!(
            requests[0]
                .header("actions")
                .contains(&format!("{answers}, body=allow"))
        );
    }
}
