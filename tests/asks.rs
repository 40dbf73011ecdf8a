//! Scopes, terms and grants, and asks that merge.

use crate::harness::{SECRET, Server, World, eventually};

const REVIEW: [&str; 2] = ["--mode", "review"];
const CONFIG: &str = "~/.config/chiton/config.toml";

#[test]
fn allowing_always_offers_an_editable_rule_and_shows_where_it_goes() {
    let world = World::new();
    let original = "\u{feff}# Mine.\r\n[env] # And this.\r\npass = []\r\n# The end.\r\n";
    world.write("~/dotfiles/chiton.toml", original);
    world
        .bare(
            "mkdir -p ~/.config/chiton; ln -s ~/dotfiles/chiton.toml ~/.config/chiton/config.toml",
        )
        .ok();
    let mut terminal = world.terminal(
        (80, 24),
        &[
            "chiton",
            "bash",
            "-c",
            "touch a.mjs; touch b.mjs; touch c.js",
        ],
    );
    terminal
        .asked("$ touch a.mjs")
        .command("ap")
        .shows("all like: touch *");
    terminal
        .press("\x1b[C\x1b[C")
        .shows("[always]")
        .shows("Saved in ~/.config/chiton/config.toml");
    terminal
        .press("'\r")
        .shows("not closed")
        .press("\x7f.m\r")
        .shows("does not match")
        .press("js\r")
        .asked("c.js")
        .command("n")
        .exits(1);
    assert!(world.exists("b.mjs") && !world.exists("c.js"));
    assert_eq!(
        world.read("~/dotfiles/chiton.toml"),
        format!("{original}\r\n[[rule]]\r\ncommand = \"touch *.mjs\"\r\naction = \"allow\"\r\n")
    );

    let running = world.attended(&REVIEW, "touch d.mjs; echo ready; sleep 600");
    running.line("ready");
    let grants = world.chiton(&["grants", "--json"]).json();
    world
        .chiton(&["revoke", grants[0]["id"].as_str().unwrap()])
        .ok();
    assert_eq!(world.read(CONFIG), original);
    world.inside_with(&REVIEW, "touch e.mjs; :").says("denied");
}

#[test]
fn a_project_grant_lasts_in_its_project_and_leaves_no_file_there() {
    let mut world = World::new();
    let session = world.attended(&REVIEW, "mkdir a; :");
    world.answer("mkdir", &["approve", "--pattern", "--for", "project"]);
    session.wait().ok();
    world
        .inside_with(&REVIEW, "mkdir b; ls -A")
        .prints("a\nb\n");
    world.workspace = world.path("a");
    world.inside_with(&REVIEW, "mkdir c; :").says("denied");
}

#[test]
fn a_live_grant_is_listed_logged_and_revoked() {
    let world = World::new();
    let mut terminal = world.terminal((100, 24), &["chiton", "--", "bash", "--norc"]);
    terminal.shows("bash-").press("touch a\r");
    world.answer("touch a", &["approve", "--pattern", "--for", "15m"]);
    let grant = world.chiton(&["grants", "--json"]).json().remove(0);
    let left = grant["expires"]
        .as_str()
        .unwrap()
        .parse::<jiff::Timestamp>()
        .unwrap()
        .duration_since(jiff::Timestamp::now());
    assert!((1..=15).contains(&left.as_mins()));
    world.chiton(&["log"]).prints("granted command `touch *`");
    terminal
        .press("touch b\r")
        .shows("wrote b")
        .command("g")
        .shows("› command `touch *`")
        .press("x")
        .shows("None.");
    terminal.press("\x1btouch c\r").asked("touch c");
    assert_eq!(world.events("revoke")[0]["id"], grant["id"]);
    world
        .chiton(&["revoke", grant["id"].as_str().unwrap()])
        .exits(1)
        .says("no grant");
}

#[test]
fn a_pattern_covers_no_guarded_file_secret_or_push() {
    let world = World::new();
    world.write(".env", SECRET);
    let session = world.attended(
        &REVIEW,
        "echo x >a; git init -q; echo .env >.gitignore; echo x >.envrc; cat .env; git push; :",
    );
    assert_eq!(
        world.answer("write a", &["approve", "--pattern"])["offer"],
        "./**"
    );
    assert_eq!(
        world.answer("git init", &["approve", "--pattern"])["offer"],
        "git init *"
    );
    assert!(world.answer(".envrc", &["deny"])["offer"].is_null());
    world.answer("secrets", &["deny"]);
    assert_eq!(world.answer("git push", &["deny"])["offer"], "git push *");
    session.wait().lacks(SECRET);
}

#[test]
fn fifty_files_in_one_folder_cost_one_ask() {
    let script = "sh -c 'for n in $(seq 50); do echo x >~/out/$n; done'; :";
    let answers: [(&[&[&str]], usize); 3] = [
        (&[&["approve", "--pattern", "--for", "once"]], 50),
        (&[&["deny"]], 0),
        (&[&["approve"], &["approve"]], 50),
    ];
    for (answers, written) in answers {
        let world = World::new();
        world.bare("mkdir ~/out").ok();
        let session = world.attended(&[], script);
        for answer in answers {
            assert_eq!(world.answer("~/out", answer)["offer"], "~/out/**");
        }
        session.wait().ok();
        assert_eq!(
            (world.tree("~/out").len() - 1, world.events("ask").len()),
            (written, answers.len())
        );
    }
}

#[test]
fn like_asks_merge_and_a_grant_releases_those_that_it_covers() {
    let world = World::new();
    let server = Server::start();
    let session = world.attended(
        &[],
        &format!(
            "for n in 1 2 3; do curl -s {} & done; wait",
            server.url("/")
        ),
    );
    world.next_ask();
    eventually("three calls", || {
        (world.events("call").len() == 3).then_some(())
    });
    assert_eq!(
        world.answer(&server.host(), &["approve", "--for", "session"])["who"],
        "curl"
    );
    assert_eq!(
        (
            session.wait().out.matches("served").count(),
            world.events("ask").len()
        ),
        (3, 1)
    );

    world.write("~/notes/a", "noted");
    let session = world.attended(&REVIEW, "touch a & touch b & cat ~/notes/a & wait");
    eventually("three asks", || {
        (world.chiton(&["pending", "--json"]).json().len() == 3).then_some(())
    });
    world
        .chiton(&["grant", "--read", "../notes", "--command", "touch *"])
        .ok();
    session.wait().prints("noted");
    assert!(world.exists("a") && world.exists("b"));
}

#[test]
fn a_long_command_can_be_read_in_full_with_its_controls_visible() {
    let world = World::new();
    let words: Vec<String> = (0..400).map(|n| format!("w{n:03}")).collect();
    let script = format!("touch '\x1b[2J\u{202e}' {}; :", words.join(" "));
    let mut terminal = world.terminal((80, 24), &["chiton", "bash", "-c", &script]);
    let top = terminal
        .asked("more lines below")
        .command("a")
        .shows("for session")
        .shows(r"\e[2J\u{202e}")
        .screen();
    let both = top + &terminal.press("\x1b[6~").shows("w399").screen();
    assert!(
        words.iter().all(|word| both.contains(word)) && !terminal.output().contains('\u{202e}')
    );
}

#[test]
fn a_waiting_ask_rings_and_shows_in_the_title_and_a_notification() {
    let mut world = World::new();
    world.set("TMUX", "/nowhere,1,0");
    let mut terminal = world.terminal((80, 24), &["chiton", "bash", "-c", "touch a; :"]);
    let output = terminal.asked("touch a").output();
    assert!(
        output.contains("\x1b]2;(waiting for approval) chiton")
            && output.contains("\x07\x1bPtmux;\x1b\x1b]9;chiton: "),
        "{output:?}"
    );
}
