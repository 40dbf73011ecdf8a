//! Servers of several sessions on one port.

use super::{SIZE, detached};
use crate::harness::{Server, World, eventually};
use crate::network::free_port;

/// Through the proxy, and by a connection of its own.
fn fetches(port: u16) -> String {
    format!(
        "for way in '' localhost; do curl -s --retry 50 --retry-delay 1 --retry-connrefused --noproxy \"$way\" localhost:{port}; done"
    )
}

#[test]
fn each_fork_finds_its_own_server_and_the_browser_finds_each() {
    let world = World::new();
    let port = free_port();
    let ids = ["one", "two", "three"].map(|name| {
        let script = format!("serve {port} {name} & sleep 0.5; {}; echo over; read -r; kill %1; wait; curl -sf localhost:{port}; echo status $?; read -r", fetches(port));
        (name, detached(&world, &["--mode", "auto", &format!("--fork={name}")], &script))
    });
    let mut board = world.terminal((160, 40), &["chiton"]);
    let mut clients = Vec::new();
    let mut moved = 0;
    for (name, id) in &ids {
        let mut terminal = world.terminal(SIZE, &["chiton", "attach", id]);
        let screen = terminal.shows("over").screen();
        assert_eq!(
            screen.matches(&format!("{name} on {port}")).count(),
            2,
            "{screen}"
        );
        let log = world.chiton(&["log", id]).out;
        let outside = log
            .split_once("it is http://localhost:")
            .map_or(port.to_string(), |(_, rest)| rest[..5].into());
        if outside != port.to_string() {
            moved += 1;
            terminal.shows(&format!(":{port} at localhost:{outside}"));
        }
        world
            .bare(&format!("curl -s localhost:{outside}"))
            .prints(name);
        board.shows(&format!(":{outside}"));
        clients.push(terminal);
    }
    assert_eq!(moved, 2);
    // With its own server gone, each gets no other's.
    for terminal in clients.iter_mut().rev() {
        let screen = terminal.press("\r").shows("status ").screen();
        assert!(!screen.contains("status 0"), "{screen}");
    }
}

#[test]
fn a_fork_that_has_no_server_yet_does_not_find_another_sessions() {
    let world = World::new();
    let port = free_port();
    detached(&world, &["--mode", "auto"], &format!("serve {port} first"));
    let fetch = format!("curl -sf --noproxy '*' localhost:{port}; echo status $?");
    eventually("the server", || {
        world.bare(&fetch).out.contains("first").then_some(())
    });
    world.inside_with(&["--fork"], &fetch).prints("status 7");
    assert_eq!(world.denials().len(), 0);
}

#[test]
fn only_in_a_fork_does_a_port_move_and_never_one_that_the_policy_names() {
    let world = World::new();
    let server = Server::start();
    let host = server.host();
    let port: u16 = host.rsplit_once(':').unwrap().1.parse().unwrap();
    let serve = format!("timeout 5 serve {port} inside");
    world.inside(&serve).says("Address already in use");
    world
        .inside_with(&["--fork", "--allow-host", &host], &serve)
        .says("Address already in use");
    let script = format!("serve {port} inside sh -c 'curl -s localhost:{port}'");
    world
        .inside_with(&["--fork"], &script)
        .prints(&format!("inside on {port}"))
        .says(&format!("port {port} is taken"));
    assert_eq!(server.connections(), 0);
}
