//! Behind a company's proxy and CA.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::{Arc, Mutex};

use super::{SITE, free_port};
use crate::harness::{Authority, Request, Server, World};

/// An HTTP and SOCKS5 proxy that leads every tunnel to `port`. It notes the first line of what it is asked.
fn gateway(port: u16) -> (Server, Arc<Mutex<Vec<String>>>) {
    let asked = Arc::new(Mutex::new(Vec::new()));
    let notes = asked.clone();
    let serve = move |mut client: TcpStream| {
        let mut heard = [0; 300];
        client.peek(&mut heard[..1]).ok()?;
        if heard[0] == 5 {
            client
                .read(&mut heard)
                .and_then(|_| client.write_all(&[5, 0]))
                .ok()?;
            let length = client.read(&mut heard).ok()?;
            notes.lock().unwrap().push(format!(
                "SOCKS {}",
                String::from_utf8_lossy(&heard[5..length - 2])
            ));
            client.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).ok()?;
        } else {
            let request = Request::read(&mut client)?;
            notes.lock().unwrap().push(format!(
                "{} {} {}",
                request.method,
                request.path,
                request.header("proxy-authorization")
            ));
            if request.method != "CONNECT" {
                return client
                    .write_all(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\nserved\n")
                    .ok();
            }
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").ok()?;
        }
        let mut server = TcpStream::connect(("127.0.0.1", port)).ok()?;
        let mut from = client.try_clone().ok()?;
        let mut to = server.try_clone().ok()?;
        std::thread::spawn(move || std::io::copy(&mut from, &mut to));
        std::io::copy(&mut server, &mut client)
            .and_then(|_| client.shutdown(std::net::Shutdown::Both))
            .ok()
    };
    (Server::raw(move |client| _ = serve(client)), asked)
}

#[test]
fn every_way_out_goes_through_the_upstream_proxy_and_none_falls_back() {
    let mut world = World::new();
    let direct = Server::start();
    let site = Server::secure(Authority::of(&mut world).server(SITE));
    let (gateway, asked) = gateway(site.port);
    let own_setting = format!("-x {}", gateway.url(""));
    let ways = [
        "",
        "--noproxy '*'",
        "-x socks5h://${http_proxy#http://}",
        &own_setting,
    ];
    let script = |url: &str| ways.map(|way| format!("curl -s {way} {url}")).join("\n");
    let take = || std::mem::take(&mut *asked.lock().unwrap());
    world.set(
        "HTTPS_PROXY",
        format!("http://me:pass%20word@{}", gateway.host()),
    );
    for config in ["", "[network]\ninspect = ['site.test']"] {
        world.config(config);
        for (url, line) in [
            ("https://site.test", "CONNECT site.test:443"),
            ("http://site.test/a", "GET http://site.test/a"),
        ] {
            assert_eq!(
                world.visit(&direct, &script(url)).out,
                "served\n".repeat(ways.len())
            );
            assert_eq!(
                take(),
                vec![format!("{line} Basic bWU6cGFzcyB3b3Jk"); ways.len()]
            );
        }
    }
    world
        .visit(&direct, &(script("https://other.test") + "; env"))
        .lacks("served")
        .lacks("pass");
    assert!(take().is_empty());

    world.set("HTTPS_PROXY", format!("socks5://{}", gateway.host()));
    world
        .visit(&direct, "curl -s https://site.test")
        .prints("served");
    assert_eq!(take(), ["SOCKS site.test"]);

    world.set("HTTPS_PROXY", format!("127.0.0.1:{}", free_port()));
    world
        .visit(
            &direct,
            "curl -s http://site.test; curl -s --noproxy '*' https://site.test",
        )
        .prints("the proxy at 127.0.0.1:");
    assert_eq!(direct.connections(), 0);
    world.set("NO_PROXY", "localhost, .test");
    world
        .visit(&direct, "curl -s http://site.test")
        .prints("served");
    assert_eq!(direct.connections(), 1);

    world.set("HTTPS_PROXY", "ftp://gateway.test");
    world
        .inside("true")
        .exits(125)
        .says("HTTPS_PROXY names no proxy that chiton can use");
}
