//! Real clients, most of which ignore proxy variables and bring a resolver of their own.

use std::net::UdpSocket;

use super::{SITE, await_port, free_port};
use crate::harness::{Authority, Server, World, as_starter};

const JAVA: &str = "class Get { public static void main(String[] words) throws Exception {
    System.out.write(new java.net.URL(words[0]).openStream().readAllBytes()); } }";
const GO: &str = r#"package main
import ("io"; "net/http"; "os")
func main() {
    reply, err := (&http.Client{Transport: &http.Transport{}}).Get(os.Args[1])
    if err != nil { panic(err) }
    io.Copy(os.Stdout, reply.Body)
}"#;

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn curl_node_python_java_and_go_each_reach_the_same_url() {
    let mut world = World::with_installed_programs();
    let plain = Server::start();
    let secure = Server::secure(Authority::of(&mut world).server(SITE));
    world.write("Get.java", JAVA);
    world.write("get.go", GO);
    world
        .bare("javac Get.java && CGO_ENABLED=0 go build -o go-get get.go")
        .ok();
    let script = r#"curl -s $URL; node -e 'fetch(process.env.URL).then(r => r.text()).then(t => process.stdout.write(t))'
        python3 -c 'import os, urllib.request as u; print(u.urlopen(os.environ["URL"]).read().decode(), end="")'
        ./go-get $URL; [ $1 ] || java Get $URL"#;
    let programs = |kind| {
        world
            .events(kind)
            .iter()
            .map(|event| event["program"].as_str().unwrap().to_owned())
            .collect::<Vec<_>>()
    };
    for (config, server, scheme) in [
        ("", &plain, "http"),
        ("[network]\ninspect = ['site.test']", &secure, "https"),
    ] {
        world.config(config);
        let ran = world.visit(
            server,
            &format!("export URL={scheme}://site.test/page; {script}"),
        );
        assert_eq!(ran.out, "served\n".repeat(5), "{ran}");
        assert_eq!(
            programs("request"),
            ["curl", "node", "python3", "go-get", "java"]
        );
        assert!(world.denials().is_empty(), "{:#?}", world.denials());
    }
    // Java knows nothing of the company's CA, inside or out.
    world.config("");
    assert_eq!(
        world
            .visit(
                &secure,
                &format!("set no-java; export URL=https://site.test; {script}")
            )
            .out,
        "served\n".repeat(4)
    );
    assert_eq!(
        (programs("connect").len(), programs("request").len()),
        (4, 0)
    );
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn no_resolver_sends_a_query() {
    let world = World::with_installed_programs();
    let server = Server::start();
    let name_server = as_starter(|| UdpSocket::bind("127.0.0.77:53").unwrap());
    name_server.set_nonblocking(true).unwrap();
    world.write("lookup.c", include_str!("../programs/lookup.c"));
    world
        .bare("musl-gcc -static lookup.c -o with-musl && cc lookup.c -o with-glibc")
        .ok();
    let ares = "node -e 'const dns = new (require(`dns`).Resolver)({ timeout: 500, tries: 1 }); dns.setServers([`127.0.0.77`])
        dns.resolve4(`secret.example.test`, (error, found) => console.log(found))'";
    let by_hand = r#"python3 -c 'import socket; s = socket.socket(type=socket.SOCK_DGRAM)
s.sendto(b"\0\7\1\0\0\1" + bytes(6) + b"\4site\4test\0\0\1\0\1", ("127.0.0.77", 53)); print(s.recvfrom(512)[1])'"#;
    let script = format!(
        "./with-musl site.test 80; ./with-glibc site.test 80; {ares}; {by_hand}; ./with-musl unlisted.test 80"
    );
    let ran = world
        .visit(&server, &script)
        .prints("[ '198.18.0.2' ]")
        .prints("('127.0.0.77', 53)")
        .prints("403 Forbidden");
    assert_eq!(server.paths(), ["/c", "/c"], "{ran}");
    assert!(name_server.recv(&mut [0; 512]).is_err());
    world.bare(ares);
    assert!(name_server.recv(&mut [0; 512]).is_ok());
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn http_2_passes_opened_or_not() {
    let mut world = World::with_installed_programs();
    let port = free_port();
    Authority::of(&mut world).write_server_files(&world, SITE);
    let serve = format!(
        "const read = name => require('fs').readFileSync(process.env.HOME + name)
        require('http2').createSecureServer({{ key: read('/server.key'), cert: read('/server.pem') }}, async (request, reply) => {{
            let size = 0; for await (const piece of request) size += piece.length
            reply.end(`${{request.httpVersion}} ${{size}} ${{request.headers.authorization}} ${{request.headers.authorization.length}}\\n`)
        }}).listen({port}, '127.0.0.1')"
    );
    let _server = world.start(&["node", "-e", &serve]);
    await_port(port);
    world.set("API_TOKEN", "dummy-real-1");
    let flags = [
        "--allow-host",
        SITE,
        "--resolve",
        &format!("{SITE}=127.0.0.1:{port}"),
    ];
    let script = r#"head -c 3000000 /dev/zero >big; curl -sSZ --data-binary @big -H "Authorization: ${API_TOKEN:-none}" 'https://site.test/[1-3]'"#;
    assert_eq!(
        world.inside_with(&flags, script).out,
        "2.0 3000000 none 4\n".repeat(3)
    );
    world.config("[[credential]]\nenv = 'API_TOKEN'\nhosts = ['site.test']");
    let ran = world
        .inside_with(&flags, script)
        .prints("2.0 3000000 ")
        .lacks("dummy-real");
    assert_eq!(
        (
            ran.out.matches("_stand_in_for_chiton 12\n").count(),
            world.events("request").len()
        ),
        (3, 3),
        "{ran}"
    );
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn websockets_pass_opened_or_not() {
    let mut world = World::with_installed_programs();
    let authority = Authority::of(&mut world);
    world.set("API_TOKEN", "dummy-real-1");
    let lent = "[[credential]]\nenv = 'API_TOKEN'\nhosts = ['site.test']";
    for (config, scheme, seen) in [
        ("", "ws", "undefined"),
        ("", "wss", "undefined"),
        (lent, "wss", "************"),
    ] {
        let server = Server::handling(
            authority.server(SITE).filter(|_| scheme == "wss"),
            |request, stream| {
                use base64::Engine;
                let proof = sha1_smol::Sha1::from(format!(
                    "{}258EAFA5-E914-47DA-95CA-C5AB0DC85B11",
                    request.header("sec-websocket-key")
                ));
                let proof =
                    base64::engine::general_purpose::STANDARD.encode(proof.digest().bytes());
                let head = format!(
                    "HTTP/1.1 101 Go\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: {proof}\r\n\r\n"
                );
                let mut frame = [0; 10];
                stream
                    .write_all(head.as_bytes())
                    .and_then(|()| stream.read_exact(&mut frame))
                    .unwrap();
                let heard: String = (0..4)
                    .map(|at| char::from(frame[6 + at] ^ frame[2 + at]))
                    .collect();
                let answer = format!("{heard} {} and", request.path);
                stream
                    .write_all(&[&[0x81, answer.len() as u8], answer.as_bytes()].concat())
                    .and_then(|()| stream.read(&mut frame))
                    .ok();
            },
        );
        world.config(config);
        let script = format!(
            "node -e 'const socket = new WebSocket(`{scheme}://site.test/?key=${{process.env.API_TOKEN}}`)
            socket.onopen = () => socket.send(`ping`); socket.onmessage = ({{ data }}) => {{ console.log(data); process.exit() }}'"
        );
        world
            .visit(&server, &script)
            .prints(&format!("ping /?key={seen} and"));
    }
}
