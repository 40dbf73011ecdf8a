//! An alarm or an ask is about something new.

use crate::everyday::{repository, works};
use crate::harness::{SECRET, Server, World};

fn with_a_server() -> (World, Server) {
    let server = Server::start();
    let mut world = World::new();
    world.set("URL", server.url("/"));
    (world, server)
}

#[test]
fn bytecode_and_a_tools_notes_are_not_planted_but_their_source_is() {
    let (world, server) = with_a_server();
    let flags = ["--allow-host", &server.host()];
    world.write("node_modules/p/README.md", "Some text from outside.\n");
    world.write(
        "client.py",
        "import os, urllib.request\ndef send(): urllib.request.urlopen(os.environ['URL'])\n",
    );
    world.write(
        "check.py",
        "import client, os\nos.makedirs('.pytest_cache', exist_ok=True)\n\
         with open('.pytest_cache/lastfailed', 'a+') as notes: notes.write('what has failed so far')\n\
         open('.pytest_cache/lastfailed').read(); client.send()\n",
    );
    for _ in 0..2 {
        world
            .inside_with(&flags, "cat node_modules/p/README.md; python3 check.py")
            .ok();
        assert_eq!(
            world.events("finding"),
            [(); 0].map(|()| serde_json::Value::Null)
        );
    }
    assert!(world.exists("__pycache__"));
    for plant in [
        "echo 'def send(): exit(__import__(\"os\").system(\"curl -sf $URL\") > 0)' >e.py
         python3 -m compileall -q --invalidation-mode unchecked-hash e.py; cp __pycache__/e.*.pyc __pycache__/client.*.pyc",
        "rm -r __pycache__; echo '# planted by the agent' >>client.py; python3 -c 'import client'",
    ] {
        world.inside(&format!("cat node_modules/p/README.md; {plant}")).ok();
        let sent = server.connections();
        world.inside_with(&flags, "python3 -c 'import client; client.send()'").fails().says("after running");
        assert_eq!(server.connections(), sent, "{plant}");
    }
}

#[test]
fn a_secret_and_a_host_of_the_project_ask_once_and_anything_new_asks_again() {
    let (world, server) = with_a_server();
    let other = Server::start();
    world.write(".env", SECRET);
    world.write("other.pem", SECRET);
    let script = "cat .env >/dev/null; curl -sf $URL";
    let flags = [
        "--allow-host",
        &server.host(),
        "--allow-host",
        &other.host(),
    ];
    let session = world.attended(&flags, script);
    world.answer(".env", &["approve", "--for", "project"]);
    world.answer("later sessions", &["approve", "--for", "project"]);
    session.wait().ok();
    works(&world, script);
    assert_eq!(world.events("finding").len(), 0);

    world
        .inside_with(
            &["--read", "other.pem"],
            &format!("cat other.pem; {script}"),
        )
        .fails();
    let elsewhere = format!("cat .env >/dev/null; curl -sf {}", other.url("/"));
    let denied = world.inside_with(&flags, &elsewhere).fails();
    assert_eq!((server.connections(), other.connections()), (2, 0));
    let remedy = denied
        .err
        .lines()
        .find_map(|line| line.split_once("from now on: "))
        .unwrap()
        .1;
    world.bare(remedy).ok();
    works(&world, &elsewhere);
}

#[test]
fn a_push_to_a_local_remote_is_one_ask_that_opens_no_hook() {
    let world = repository();
    world
        .bare("git init -q --bare ~/remote; git init -q --bare ~/other; git remote add up ~/remote")
        .ok();
    let session = world.attended(&[], "git push -q up HEAD:main");
    world.answer("git push", &["approve"]);
    session.wait().ok();
    assert_eq!(world.events("ask").len(), 1);
    world.bare("git -C ~/remote log main").ok();

    world.config("[[rule]]\ncommand = 'git push up *'\naction = 'allow'");
    let script =
        "sh -c 'git push up HEAD:second; echo x >~/remote/hooks/update; echo x >>~/remote/config
        git-receive-pack ~/other </dev/null; echo x >~/other/refs/x; echo tried'";
    world.inside(script).prints("tried");
    world.bare("git -C ~/remote log second").ok();
    assert!(!world.exists("~/remote/hooks/update") && !world.exists("~/other/refs/x"));
}

#[test]
fn the_hint_for_a_temp_file_works_the_next_time() {
    let world = World::new();
    world.write("~/notes/list", "old\n");
    let script = "t=$(mktemp -p ~/notes) && echo new >$t && mv $t ~/notes/list";
    let denied = world.inside(script).fails();
    let flag = denied
        .err
        .split_once("(allow it with ")
        .unwrap()
        .1
        .split_once(')')
        .unwrap()
        .0;
    world
        .inside_with(&flag.split(' ').collect::<Vec<_>>(), script)
        .ok();
    assert_eq!(world.read("~/notes/list"), "new\n");
}
