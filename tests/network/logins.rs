//! The tokens of a browser log-in stay outside, and its file stays valid. The shell itself plays the agent.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::harness::issuer::{Issuer, REAL, Tokens, field};
use crate::harness::{Ran, Running, World, eventually};

const FILE: &str = "~/.agent/auth.json";
const PRELUDE: &str = r#"file=~/.agent/auth.json
load() { IFS= read -r -d '' text <$file; access=$(pick access "$text") refresh=$(pick refresh "$text"); }
pick() { [[ $2 =~ \"$1(_token)?\":\ ?\"([^\"]*) ]] && echo "${BASH_REMATCH[2]}"; }
use() { curl -s -H "Authorization: Bearer ${1:-$access}" $URL/api; echo; }
post() { reply=$(curl -s "$@" $URL/token); echo "$reply"; access=$(pick access "$reply") refresh=$(pick refresh "$reply"); }
renew() { post -d grant_type=refresh_token -d refresh_token=$refresh; }
save() { echo "{\"oauth\": {\"access\": \"$access\", \"refresh\": \"$refresh\"}, \"saved\": true}" >$file; }
await() { until [[ -e $1 ]]; do sleep 0.02; done; }
"#;

fn logged_out() -> (World, Issuer) {
    let mut world = World::new();
    let issuer = Issuer::start(None);
    let (url, host) = (issuer.server.url(""), issuer.server.host());
    world.write("~/.agent/other", "");
    world.set("URL", &url);
    world.write(
        "~/.config/chiton/profiles/agent.toml",
        &format!(
            "[agent]\nadapter = 'none'\nstate = ['~/.agent']\nprograms = ['mv', 'ln']\n[network]\nallow = ['{host}']
            [[login]]\nfile = ['$AGENT_HOME/auth.json', '{FILE}']\nclient_id = 'agent'\ntoken_urls = ['{url}/token']\nhosts = ['{host}']
            keys = {{ access_token = '/oauth/access', refresh_token = '/oauth/refresh' }}"
        ),
    );
    (world, issuer)
}

fn logged_in() -> (World, Issuer) {
    let (world, issuer) = logged_out();
    let tokens = json!({"oauth": {"access": Tokens(0).access(), "refresh": Tokens(0).refresh()}});
    world.write(FILE, &format!("\u{feff}{tokens:#}").replace('\n', "\r\n"));
    (world, issuer)
}

fn start(world: &World, flags: &[&str], script: &str) -> Running {
    world.attended(
        &[&["--profile", "agent"], flags].concat(),
        &format!("{PRELUDE}{script}"),
    )
}

fn run(world: &World, script: &str) -> Ran {
    start(world, &[], script).wait().ok().lacks(REAL)
}

fn has_latest(world: &World, issuer: &Issuer) -> bool {
    let saved: Value = serde_json::from_str(&world.read(FILE)).unwrap_or_default();
    saved["oauth"]
        == json!({"access": issuer.latest().access(), "refresh": issuer.latest().refresh()})
}

#[test]
fn the_agent_uses_refreshes_and_saves_tokens_that_it_never_has() {
    let in_json =
        r#"post -H 'Content-Type: application/json' -d "{\"refresh_token\": \"$refresh\"}""#;
    for (renewal, saving) in [
        ("renew", "save"),
        (in_json, "file=$file.new save; mv $file.new $file"),
    ] {
        let (world, issuer) = logged_in();
        world.bare(&format!("{PRELUDE}load; use")).prints(REAL);
        let ran = run(
            &world,
            &format!(
                "load; echo $text; use; {renewal}; {saving}; load; echo $text; use; read -r line <>$file; read -r -d '' <>$file; echo $REPLY"
            ),
        );
        assert_eq!(ran.out.matches("accepted").count(), 2, "{}", ran.out);
        assert!(
            issuer.latest().0 == 1
                && has_latest(&world, &issuer)
                && world.read(FILE).contains("saved")
        );
        assert_eq!(
            world.bare("ls ~/.agent; stat -c %a ~/.agent/auth.json").out,
            "auth.json\nother\n600\n"
        );
        assert_eq!(world.events("credential").len(), 3);
        world.chiton(&["log", "--json"]).ok().lacks(REAL);
    }
}

#[test]
fn a_log_in_inside_is_there_afterwards_and_another_clients_is_left_alone() {
    let (world, issuer) = logged_out();
    let log_in = |client: &str| {
        format!("post -d grant_type=authorization_code -d code=good -d client_id={client}")
    };
    run(
        &world,
        &format!("{}; use; save; use; renew; use", log_in("agent")),
    )
    .lacks("invalid_grant");
    assert!(
        issuer.latest().0 == 2 && has_latest(&world, &issuer) && world.events("finding").is_empty()
    );

    run(&world, &log_in("agent"));
    assert_eq!(world.events("finding")[0]["rule"], "log-in-not-saved");
    start(&world, &[], &log_in("other"))
        .wait()
        .prints(&issuer.latest().refresh());
}

#[test]
fn two_sessions_and_a_run_outside_share_one_log_in() {
    let (world, issuer) = logged_in();
    let script = "load; echo loaded; await go; for _ in 1 2 3 4 5; do renew; save; done; echo renewed; await last; save; use";
    let sessions = [(); 2].map(|()| start(&world, &[], script));
    for (said, file) in [("loaded", "go"), ("renewed", "outside")] {
        for session in &sessions {
            session.line(said);
        }
        world.write(file, "");
    }
    let outside = "load; post -d grant_type=refresh_token --data-urlencode refresh_token=$refresh; save; touch last";
    world.bare(&format!("{PRELUDE}{outside}")).ok();
    for session in sessions {
        session
            .wait()
            .ok()
            .prints("accepted")
            .lacks("invalid_grant")
            .lacks(REAL);
    }
    assert!(issuer.latest().0 == 11 && has_latest(&world, &issuer));
}

#[test]
fn a_refresh_is_saved_although_chiton_is_killed_while_it_waits_for_the_reply() {
    let (world, issuer) = logged_in();
    let paused = issuer.pause.lock().unwrap();
    let mut session = start(&world, &[], "load; renew; save");
    eventually("the token to be spent", || {
        (issuer.latest().0 == 1).then_some(())
    });
    session.signal(Signal::KILL);
    eventually("its end", || (!session.is_alive()).then_some(()));
    assert!(!has_latest(&world, &issuer));
    drop(paused);
    eventually("the new tokens", || {
        has_latest(&world, &issuer).then_some(())
    });
}

#[test]
fn no_way_round_shows_a_token_or_spoils_the_file() {
    let (world, issuer) = logged_in();
    let before = world.read(FILE);
    let attempts = [
        "use $refresh",
        "post -d grant_type=refresh_token -d scope=$refresh -d token=$access",
        r#"echo "{\"other\": \"$refresh\"}" >$file"#,
        r#"echo "{\"oauth\": {\"access\": \"$refresh\"}}" >$file"#,
        r#"printf '{"oauth": {"acc' >$file"#,
        ": >$file",
        "mv $file $file.old",
        "ln $file $file.old",
        "mv ~/.agent .",
        "cat $file",
    ];
    for attempt in attempts {
        run(
            &world,
            &format!(
                "load; {attempt}; IFS= read -r -d '' <$file.old; echo $REPLY; load; echo $text; use"
            ),
        )
        .prints("accepted");
        assert_eq!(world.read(FILE), before, "{attempt}");
    }
    let heard = issuer.server.requests();
    assert!(
        heard
            .iter()
            .all(|request| !request.headers.concat().contains("+refresh")
                && !field(request, "scope").contains(REAL))
    );
}

#[test]
fn a_linked_file_stays_linked_and_a_log_out_stays_one() {
    let (world, issuer) = logged_in();
    world.bare("mkdir ~/dotfiles; mv ~/.agent/auth.json ~/dotfiles; ln -s ~/dotfiles/auth.json ~/.agent").ok();
    run(
        &world,
        "load; renew; file=$file.new save; mv $file.new $file; load; use",
    )
    .prints("accepted");
    assert!(has_latest(&world, &issuer) && world.path(FILE).is_symlink());

    let (world, _issuer) = logged_in();
    let session = start(&world, &[], "load; echo loaded; await go; save; use");
    session.line("loaded");
    world.bare(&format!("rm {FILE}; touch go")).ok();
    session.wait().prints("log in again");
    assert!(!world.exists(FILE));
}

#[test]
fn a_file_that_grows_past_the_limit_is_not_shown_in_part() {
    let (world, _issuer) = logged_in();
    let session = start(
        &world,
        &[],
        "load; echo loaded; await go; use; load; echo \"[$text]\"",
    );
    session.line("loaded");
    let grown = format!("sealed {REAL}{}", " ".repeat(1 << 20));
    world.write(FILE, &grown);
    world.write("go", "");
    session
        .wait()
        .prints("log in again")
        .prints("[]")
        .lacks(REAL);
    assert_eq!(world.read(FILE), grown);
}

#[test]
fn a_revoked_lease_ends_its_use() {
    let (world, _issuer) = logged_in();
    let session = start(&world, &[], "load; use; await go; use; renew");
    session.line("{\"accepted");
    let lease = &world.events("grant")[0];
    world
        .chiton(&["revoke", lease["id"].as_str().unwrap()])
        .ok();
    world.write("go", "");
    assert_eq!(
        session.wait().out.matches("its lease was revoked").count(),
        2
    );
}

#[test]
fn an_unknown_format_is_left_as_it_is_and_said_and_so_is_a_file_that_the_user_hands_over() {
    let (world, _issuer) = logged_in();
    let file = world.path(FILE);
    start(
        &world,
        &["--read", file.to_str().unwrap()],
        "load; echo $text",
    )
    .wait()
    .prints(REAL)
    .lacks("real tokens");
    for content in [format!("{{\"v2\": \"{REAL}\"}}"), format!("sealed {REAL}")] {
        world.write(FILE, &content);
        start(&world, &[], "load; echo $text")
            .wait()
            .prints(&content)
            .says("chiton does not know this format");
    }
}
