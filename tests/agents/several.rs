//! Three agents at once, in three forks of one web project.

use serde_json::json;

use super::Agent::{self, Claude, Codex, Gemini};
use super::each::project;
use super::model::{LAST_WORDS, Step};
use crate::harness::{World, eventually, patiently, toolchains};
use crate::network::free_port;

fn web_project() -> World {
    let world = project();
    world.write("index.html", "<h1>Shop</h1>\n");
    world.write(".gitignore", "node_modules\n");
    let vite = toolchains().join("vite");
    world
        .bare(&format!(
            "cp -r {}/node_modules . && git add . && git commit -qm shop",
            vite.display()
        ))
        .ok();
    world
}

/// Returns the session's id.
fn start_in_fork(
    world: &mut World,
    agent: Agent,
    name: &str,
    steps: Vec<Step>,
) -> (String, super::model::Model) {
    let flag = format!("--fork={name}");
    world.chiton(&[&flag, "true"]).ok();
    // The user has told the agent that they trust the fork's folder.
    let root = world.chiton(&["fork", "list", "--json"]).json()[0]["root"]
        .as_str()
        .unwrap()
        .into();
    let project = std::mem::replace(&mut world.workspace, root);
    let model = agent.log_in(world, steps, json!({}));
    world.workspace = project;
    let started = world.chiton(&[&["run", "--detach", &flag], &agent.on_screen()[1..]].concat());
    (started.ok().out.trim().into(), model)
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn they_serve_on_one_port_are_answered_from_the_dashboard_outlive_a_terminal_and_are_merged() {
    let mut world = web_project();
    let port = free_port();
    let team = [(Claude, "cart"), (Codex, "login"), (Gemini, "search")].map(|(agent, name)| {
        let serve = format!(
            "npx vite --host 127.0.0.1 --port {port} --strictPort >vite.log 2>&1 & \
             curl -sf --retry 90 --retry-delay 1 --retry-connrefused localhost:{port}/which.txt >{name}.got; until [ -e stop ]; do sleep 0.2; done; kill $!"
        );
        let serve = match agent {
            Codex => Step::call("exec_command", json!({"cmd": serve, "yield_time_ms": 30000})),
            _ => agent.shell(&serve),
        };
        let steps = vec![agent.shell(&format!("echo {name} | tee which.txt >{name}.html")), serve];
        (name, start_in_fork(&mut world, agent, name, steps))
    });
    let forks = world.chiton(&["fork", "list", "--json"]).json();
    let root = |name: &str| {
        forks.iter().find(|fork| fork["name"] == name).unwrap()["root"]
            .as_str()
            .unwrap()
            .to_owned()
    };

    let (_, (first, _)) = &team[0];
    let _server = world.start(&["tmux", "-S", "../tmux", "-D"]);
    eventually("tmux", || world.exists("../tmux").then_some(()));
    world
        .bare(&format!(
            "tmux -S ../tmux new -d -x 150 -y 40 chiton attach {first}"
        ))
        .ok();
    eventually("the ask", || {
        world
            .bare("tmux -S ../tmux capture-pane -p")
            .out
            .contains("Approval needed")
            .then_some(())
    });
    world
        .bare("kill -9 $(tmux -S ../tmux display -p '#{pid}')")
        .ok();

    let mut board = world.terminal((200, 50), &["chiton"]);
    board.shows("frozen, asking");
    for (name, (id, _)) in &team {
        board.press(&format!("/{id}\x1b[B"));
        if id == first {
            board
                .press("\r")
                .shows("claude · review")
                .command("D")
                .shows("waiting for you");
        }
        board
            .asked(&format!("{name}.html"))
            .press("y")
            .asked("npx vite")
            .press("y");
    }
    for (name, (id, _)) in &team {
        let got = format!("{}/{name}.got", root(name));
        let own = patiently(|| {
            std::fs::read_to_string(&got)
                .ok()
                .filter(|text| text.trim() == *name)
        });
        assert!(own.is_some(), "{}", world.chiton(&["log", id]));
        let address = format!("port {port} is at ");
        let screen = board
            .press(&format!("/{id}\x1b[B"))
            .shows(&format!("  {id}  "))
            .shows("also changed which.txt")
            .shows(&address)
            .screen();
        let url = screen
            .split_once(&address)
            .unwrap()
            .1
            .lines()
            .next()
            .unwrap();
        world.bare(&format!("curl -s {url}/which.txt")).prints(name);
    }
    for (name, (id, _)) in &team {
        world.write(&format!("{}/stop", root(name)), "");
        let mut terminal = world.terminal((150, 40), &["chiton", "attach", id]);
        terminal
            .shows(LAST_WORDS)
            .command("qy")
            .shows("next: chiton fork diff");
        world
            .chiton(&["fork", "merge", name, "--yes", "--conflicts", "fork"])
            .ok();
    }
    assert_eq!(
        world.bare("cat cart.html login.html search.html").out,
        "cart\nlogin\nsearch\n"
    );
    world.chiton(&["verify"]).ok();
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn a_fork_is_entered_again_with_its_conversation() {
    let mut world = project();
    let model = Claude.log_in(&mut world, vec![Claude.shell("touch made")], json!({}));
    world
        .chiton(&["--fork", "claude", "-p", "Remember the walrus."])
        .ok();
    world
        .chiton(&["--fork", "claude", "--continue", "-p", "More."])
        .ok()
        .says("back in the fork fork-1");
    let requests = model.0.requests();
    assert!(
        requests
            .iter()
            .any(|request| request.body.contains("walrus") && request.body.contains("More."))
    );
    assert_eq!(world.chiton(&["fork", "list", "--json"]).json().len(), 1);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn an_agent_that_asks_the_user_itself_is_shown_as_waiting() {
    let mut world = project();
    let options =
        json!([{"label": "Red", "description": "Warm"}, {"label": "Blue", "description": "Cold"}]);
    let question = json!({"questions": [{"question": "Which colour?", "header": "Colour", "multiSelect": false, "options": options}]});
    let _model = Claude.log_in(
        &mut world,
        vec![Step::call("AskUserQuestion", question)],
        json!({}),
    );
    let mut terminal = world.terminal((150, 40), Claude.on_screen());
    let mut board = world.terminal((150, 40), &["chiton"]);
    terminal.shows("Which colour?");
    assert!(
        !board
            .shows("waiting for you")
            .screen()
            .contains("ask waiting")
    );
    terminal.press("\r").shows(LAST_WORDS);
    board.shows("idle");
}
