//! Requests that are malformed, endless, slow or too many.

use super::allowed;
use crate::harness::{Server, World};

const OPEN: &str = "exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}";

#[test]
fn malformed_endless_and_slow_requests_are_refused() {
    let world = World::new();
    let server = Server::start();
    let attempts = [
        (r"printf '\1\2 nonsense\r\n\r\n'", "HTTP/1.1 400"),
        (r"printf 'GET /relative HTTP/1.1\r\n\r\n'", "HTTP/1.1 400"),
        (
            r"printf 'POST http://site.test/ HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n'",
            "HTTP/1.1 400",
        ),
        (
            r"printf 'GET http://site.test/ HTTP/1.1\r\nA: '; tr '\0' a </dev/zero",
            "closed",
        ),
        (
            r"printf 'GET http://site.test/ HTTP/1.1\r\n'; while printf a; do sleep 0.5; done",
            "HTTP/1.1 408",
        ),
        (r"printf '\5\1\0\5\3\0\1\0\0\0\0\0\0'", " 05 00 05 07"),
        (
            r"printf 'GET http://site.test/ HTTP/1.1\r\nA: %065536d\r\n\r\n' 0",
            "HTTP/1.1 431",
        ),
        (r"printf '\5\77'", "closed"),
        (
            r"printf 'CONNECT site.test:443 HTTP/1.1\r\n\r\n\26\3\1\77'",
            "closed",
        ),
    ];
    let sessions = attempts.map(|(send, _)| {
        let show = if send.contains(r"\5") {
            "od -An -tx1"
        } else {
            "cat"
        };
        let read = if send.contains("relative") {
            "head -1"
        } else {
            show
        };
        world.attended(
            &allowed(&server),
            &format!("{OPEN}; ({send}) >&3 & {read} <&3; echo closed"),
        )
    });
    for (session, (_, answer)) in sessions.into_iter().zip(attempts) {
        session.wait().prints(answer);
    }
    assert!(server.requests().is_empty());
    world
        .visit(&server, "curl -s http://site.test")
        .prints("served");
}

#[test]
fn connections_beyond_the_limit_get_a_503_and_the_screen_answers_meanwhile() {
    let world = World::new();
    let server = Server::raw(|mut stream| _ = std::io::copy(&mut stream, &mut std::io::sink()));
    let most = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit {
            current: most,
            maximum: most,
        },
    )
    .unwrap();
    let script = "ulimit -n 2000; for n in {1..1024}; do exec {fd}<>/dev/tcp/site.test/443; done
        curl -s http://site.test; read -r line; echo got $line; read";
    let mut terminal = world.terminal(
        (160, 30),
        &[
            &["chiton", "--mode", "auto"],
            &allowed(&server)[..],
            &["bash", "-c", script],
        ]
        .concat(),
    );
    terminal
        .shows("at most 1024 connections")
        .command("w")
        .shows("site.test:443")
        .press("\x1b")
        .drops("Esc back");
    crate::harness::eventually("every connection", || {
        (server.open_connections() == 1024).then_some(())
    });
    terminal.press("keys\r").shows("got keys");
}
