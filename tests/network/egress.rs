//! Each way to a host: what passes, what is refused, and what the agent is told.

use std::io::Write;

use super::{SITE, allowed, leads_to};
use crate::harness::{Authority, Server, World, eventually};

/// Through the proxy in three ways, and past it in one.
const WAYS: [&str; 5] = [
    "curl -sS",
    "curl -sS --proxytunnel",
    "curl -sS -x socks5h://${http_proxy#http://}",
    "curl -sS -x socks5://${http_proxy#http://}",
    "curl -sS --noproxy '*'",
];

#[test]
fn every_way_reaches_an_allowed_host_by_name_and_no_other() {
    let mut world = World::new();
    let secure = Server::secure(Authority::of(&mut world).server(SITE));
    for (server, scheme, port) in [(Server::start(), "http", 80), (secure, "https", 443)] {
        let script = WAYS
            .map(|way| format!("{way} {scheme}://SITE.test./page"))
            .join("\n");
        world
            .inside_with(&leads_to(&server), &script)
            .lacks("served");
        let denied = world.events("connect");
        assert_eq!(server.connections(), 0);
        assert_eq!(
            world.visit(&server, &script).out,
            "served\n".repeat(WAYS.len())
        );
        for (events, action) in [(denied, "deny"), (world.events("connect"), "allow")] {
            let seen: Vec<_> = events
                .iter()
                .map(|e| {
                    format!(
                        "{} {} {} {}",
                        e["program"], e["host"], e["port"], e["action"]
                    )
                })
                .collect();
            assert_eq!(
                seen,
                vec![format!(r#""curl" "site.test" {port} "{action}""#); WAYS.len()]
            );
        }
        assert_eq!(
            world.events("request").len(),
            if port == 80 { WAYS.len() } else { 0 }
        );
    }
}

#[test]
fn a_denied_request_is_told_why() {
    let world = World::new();
    let server = Server::start();
    world.config("[[rule]]\nhost = 'site.test'\naction = 'deny'\nreason = 'Use the mirror.'");
    for way in [
        "curl -si http://site.test",
        "curl -si --noproxy '*' http://site.test",
        "curl -si https://site.test",
    ] {
        world
            .visit(&server, way)
            .prints("HTTP/1.1 403")
            .prints("site.test:")
            .prints("Use the mirror.");
    }
    assert_eq!(server.connections(), 0);
}

#[test]
fn a_host_header_or_tls_name_for_another_site_is_refused() {
    let mut world = World::new();
    let plain = Server::start();
    let secure = Server::secure(Authority::of(&mut world).server("other.test"));
    for way in WAYS {
        world
            .visit(
                &plain,
                &format!("{way} -H 'Host: other.test' http://site.test"),
            )
            .prints("not that of the allowed host");
        world
            .visit(
                &secure,
                &format!("{way} --connect-to ::site.test: https://other.test"),
            )
            .fails();
        assert!(
            world.denials()[0]["access"]["what"]
                .as_str()
                .unwrap()
                .ends_with("for other.test"),
            "{way}"
        );
    }
    let second = "curl -s -p http://site.test/first --next -s -p -H 'Host: other.test' http://site.test/second";
    world.visit(&plain, second).prints("served\nchiton denied");
    let by_address = format!(
        "curl -s --noproxy '*' -H 'Host: other.test' {}",
        plain.url("/")
    );
    world
        .inside_with(&["--allow-host", &plain.host()], &by_address)
        .prints("not that of the allowed host");
    for disguise in [
        r"\r\nGET / HTTP/1.1",
        r"SSH-2 / HTTP/1.1\r\n\r\nGET / HTTP/1.1",
    ] {
        world.visit(&plain, &format!(r"exec 3<>/dev/tcp/site.test/80; printf '{disguise}\r\nHost: other.test\r\n\r\n' >&3; timeout 1 cat <&3"));
    }
    assert_eq!(
        (plain.paths(), secure.paths()),
        (vec!["/first".into()], vec![])
    );
    world.bare(&by_address).prints("served");
    world
        .bare(&format!(
            "curl -s --connect-to ::{} https://other.test",
            secure.host()
        ))
        .prints("served");
}

#[test]
fn other_protocols_pass_whoever_speaks_first() {
    let world = World::new();
    let server = Server::raw(|mut stream| {
        let mut heard = [0; 5];
        std::io::Read::read_exact(&mut stream, &mut heard)
            .and_then(|()| stream.write_all(&heard))
            .ok();
    });
    let greeter = Server::raw(|mut stream| drop(stream.write_all(b"220 hello\n")));
    for (server, words, answer) in [
        (&server, "hello", "hello"),
        (&server, r"\0\1\2hi", "\0\x01\x02hi"),
        (&greeter, "", "220 hello\n"),
    ] {
        let flags = [leads_to(server), ["--allow-host", "site.test:25"]].concat();
        assert_eq!(
            world
                .inside_with(
                    &flags,
                    &format!("exec 3<>/dev/tcp/site.test/25; printf '{words}' >&3; cat <&3")
                )
                .out,
            answer
        );
    }
}

#[test]
fn a_reply_streams_and_revoking_its_host_closes_it() {
    let mut world = World::new();
    let authority = Authority::of(&mut world);
    let inspected = "[network]\ninspect = ['site.test']";
    for (config, scheme, way) in [
        ("", "http", WAYS[0]),
        ("", "https", WAYS[0]),
        ("", "https", WAYS[4]),
        (inspected, "https", WAYS[0]),
    ] {
        let server = Server::handling(
            authority.server(SITE).filter(|_| scheme == "https"),
            |_, stream| {
                stream
                    .write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\nfirst piece\n")
                    .and_then(|()| stream.flush())
                    .ok();
                let _ = stream.read(&mut [0]);
            },
        );
        world.config(config);
        let session = world.attended(
            &leads_to(&server),
            &format!("{way} -N {scheme}://site.test; echo ended with $?"),
        );
        world.answer(SITE, &["approve", "--for", "session"]);
        session.line("first piece");
        world.chiton(&["revoke", &world.grant_id(SITE)]).ok();
        assert_ne!(session.line("ended with "), "0");
        eventually("the server's end to close", || {
            (server.open_connections() == 0).then_some(())
        });
    }
}

#[test]
fn large_transfers_pass_in_bounded_memory_and_are_counted() {
    const SIZE: usize = 160 << 20;
    let mut world = World::new();
    let server = Server::handling(Authority::of(&mut world).server(SITE), |_, stream| {
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {SIZE}\r\n\r\n").unwrap();
        (0..SIZE >> 20)
            .try_for_each(|_| stream.write_all(&[b'x'; 1 << 20]))
            .ok();
    });
    for config in ["", "[network]\ninspect = ['site.test']"] {
        world.config(config);
        let _ = std::fs::remove_file(world.path("go"));
        let session = world.in_two_steps(
            &allowed(&server),
            "curl -sS https://site.test | (sleep 1; wc -c)",
            ":",
        );
        let status = std::fs::read_to_string(format!("/proc/{}/status", session.pid())).unwrap();
        let peak = status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:"))
            .unwrap();
        assert!(
            peak.trim()
                .trim_end_matches(" kB")
                .parse::<usize>()
                .unwrap()
                << 10
                < SIZE / 2,
            "{peak}"
        );
        world.go_on();
        session.wait().prints(&format!("{SIZE}\n"));
        let received: u64 = world
            .events("transfer")
            .iter()
            .map(|event| event["received"].as_u64().unwrap())
            .sum();
        assert!(
            (SIZE..SIZE + SIZE / 100).contains(&(received as usize)),
            "{received}"
        );
    }
}

#[test]
fn a_name_with_a_nul_or_a_disguised_address_is_no_host() {
    let world = World::new();
    let server = Server::start();
    for name in [
        r"site.test\0.other.test",
        "2130706433",
        "0x7f.1",
        "site.test%%00",
    ] {
        let script = format!(
            r"exec 3<>/dev/tcp/127.0.0.1/${{http_proxy##*:}}; printf 'CONNECT {name}:{} HTTP/1.1\r\n\r\n' >&3; head -1 <&3",
            server.port
        );
        world.visit(&server, &script).prints("HTTP/1.1 400");
    }
    assert_eq!(server.connections(), 0);
}
