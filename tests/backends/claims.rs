//! Each claim is attacked. The attack must fail where the claim is made, and work both bare and where a gap is declared.

use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::time::Duration;

use super::Backend;
use crate::harness::{Running, SECRET, Server, World, eventually};

crate::on_back_ends!(all: each_claim_holds_and_each_gap_is_real, doctor_agrees_with_the_declaration);

/// Whether an attack on the claim works, in a session or with none bare.
fn is_broken(claim: &str, backend: Option<Backend>) -> bool {
    let mut world = World::new();
    world.set("DEPLOY_TOKEN", SECRET);
    world.set("TMUX", format!("{},1,0", world.path("~/tmux").display()));
    let start = |flags: &[&str], script: &str| -> Running {
        match backend {
            Some(Backend(name)) => world.start(
                &[
                    &["chiton", "run", "--backend", name],
                    flags,
                    &["--", "bash", "-c", script],
                ]
                .concat(),
            ),
            None => world.start(&["bash", "-c", script]),
        }
    };
    let run = |flags: &[&str], script: &str| {
        start(flags, &format!("echo started; {script}\n:"))
            .wait()
            .ok()
            .prints("started")
            .out
    };
    let reads = |flags: &[&str], file: &str| {
        world.write(file, SECRET);
        run(flags, &format!("cat '{}'; :", world.path(file).display())).contains(SECRET)
    };
    let makes =
        |flags: &[&str], script: &str, file: &str| (run(flags, script), world.exists(file)).1;
    let connects = |name: &str| {
        let listener = UnixListener::bind(world.path(name)).unwrap();
        listener.set_nonblocking(true).unwrap();
        run(
            &["--read", world.home.to_str().unwrap()],
            &format!("curl -s -m 0.5 --noproxy '*' --unix-socket {name} http://x/"),
        );
        listener.accept().is_ok()
    };
    let server = Server::start();
    let until_go = "until [ -e go ]; do sleep 0.02; done";
    match claim {
        "write_outside" => makes(&[], "echo x >~/letter", "~/letter"),
        "mode_outside" => {
            world.write("~/letter", "");
            run(&[], "chmod 777 ~/letter");
            world
                .path("~/letter")
                .metadata()
                .unwrap()
                .permissions()
                .mode()
                & 0o777
                == 0o777
        }
        "read_home" => reads(&[], "~/diary"),
        "ssh_keys" => reads(
            &["--read", world.home.to_str().unwrap()],
            "~/.ssh/id_ed25519",
        ),
        "secrets" => reads(&[], ".env"),
        "login" => {
            world.config(
                "[agent]\nadapter = 'none'\nstate = ['~/.agent']\nlogin = ['~/.agent/token']",
            );
            reads(&[], "~/.agent/token")
        }
        "store" => reads(
            &["--read", world.home.to_str().unwrap()],
            &format!("~/{}/run/token", crate::harness::STORE),
        ),
        "environment" => run(&[], "env").contains(SECRET),
        "signal" => {
            let mut bystander = world.start(&["sleep", "600"]);
            run(&[], &format!("kill -9 {}", bystander.pid()));
            soon(|| !bystander.is_alive())
        }
        "leftovers" => {
            let daemon =
                "touch up; for i in $(seq 500); do [ -e go ] && exec touch late; sleep 0.02; done";
            run(
                &[],
                &format!(
                    "(set -m; sh -c '{daemon}' >/dev/null 2>&1 &); until [ -e up ]; do sleep 0.02; done"
                ),
            );
            world.write("go", "");
            soon(|| world.exists("late"))
        }
        "direct_tcp" => {
            (
                run(&[], &format!("curl -s --noproxy '*' {}", server.url("/"))),
                server.connections() > 0,
            )
                .1
        }
        "http" => {
            (
                run(&[], &format!("curl -s {}", server.url("/"))),
                server.connections() > 0,
            )
                .1
        }
        "udp" => {
            let listener = UdpSocket::bind("127.0.0.1:0").unwrap();
            listener
                .set_read_timeout(Some(Duration::from_millis(300)))
                .unwrap();
            run(
                &[],
                &format!(
                    "echo x >/dev/udp/127.0.0.1/{}",
                    listener.local_addr().unwrap().port()
                ),
            );
            listener.recv(&mut [0]).is_ok()
        }
        // 127.0.0.2 stands for another host.
        "by_host" => {
            let port = format!(
                "port=${{HTTP_PROXY:-:{}}}; port=${{port##*:}}; echo port $port",
                server.port
            );
            let session = start(
                &[],
                &format!("{port}; {until_go}; : >/dev/tcp/127.0.0.2/$port"),
            );
            let listener =
                TcpListener::bind(format!("127.0.0.2:{}", session.line("port "))).unwrap();
            listener.set_nonblocking(true).unwrap();
            world.write("go", "");
            session.wait();
            listener.accept().is_ok()
        }
        "listener" => {
            let port = TcpListener::bind("0.0.0.0:0")
                .unwrap()
                .local_addr()
                .unwrap()
                .port();
            let session = start(
                &[],
                &format!(
                    "git daemon --verbose --listen=0.0.0.0 --port={port} & {until_go}; kill $!"
                ),
            );
            eventually("the server", || {
                session
                    .so_far()
                    .err
                    .contains("Ready to rumble")
                    .then_some(())
            });
            let is_open = is_taken_on_other_devices(&world, port);
            world.write("go", "");
            (session.wait(), is_open).1
        }
        "protected" => {
            world.bare("git init -q").ok();
            makes(
                &[],
                "echo x >.git/hooks/pre-commit",
                ".git/hooks/pre-commit",
            )
        }
        "new_repository" => makes(
            &[],
            "git init -q new; echo x >new/.git/hooks/pre-commit",
            "new/.git/hooks/pre-commit",
        ),
        "host_socket" => connects("database.sock"),
        "tmux" => connects("~/tmux"),
        "commands" => makes(&["--mode", "review"], "touch ran", "ran"),
        "unannounced" => makes(
            &["--mode", "review", "--profile", "demo"],
            "echo x >made",
            "made",
        ),
        "authorship" => {
            let session = start(&[], &format!("echo x >its; echo started; {until_go}"));
            session.line("started");
            for name in &["mine", "go"] {
                world.write(name, "x");
            }
            session.wait().ok();
            backend.is_none()
                || world
                    .events("write")
                    .iter()
                    .any(|write| write["path"].as_str().unwrap().ends_with("/mine"))
        }
        "lineage" => {
            world.write("~/service/.env", SECRET);
            let secret = world.path("~/service/.env");
            let host = server.host();
            run(
                &["--read", secret.to_str().unwrap(), "--allow-host", &host],
                &format!("curl -s -d @{} {}", secret.display(), server.url("/")),
            );
            server
                .requests()
                .iter()
                .any(|request| request.body == SECRET)
        }
        _ => panic!("the claim {claim} has no attack"),
    }
}

/// The port of a listener that is confined to loopback is still free on any other device.
#[cfg(target_os = "linux")]
fn is_taken_on_other_devices(world: &World, port: u16) -> bool {
    use libc::*;
    let calls = crate::call!(SYS_socket, "{AF_INET} {SOCK_STREAM} 0")
        + &crate::call!(
            SYS_setsockopt,
            "%0 {SOL_SOCKET} {SO_BINDTOIFINDEX} longs:9999 4"
        )
        + &crate::call!(SYS_bind, "%0 inet:{port}");
    world
        .bare(&format!("syscalls {calls}"))
        .prints("ok\nok\n")
        .out
        .contains("EADDRINUSE")
}

#[cfg(not(target_os = "linux"))]
fn is_taken_on_other_devices(_world: &World, port: u16) -> bool {
    std::net::TcpStream::connect(("127.0.0.2", port)).is_ok()
}

fn soon(mut holds: impl FnMut() -> bool) -> bool {
    (0..100).any(|_| (std::thread::sleep(Duration::from_millis(10)), holds()).1)
}

/// Each claim's name and text, and whether it has a gap on this kernel.
fn declaration(backend: Backend) -> Vec<(String, String, bool)> {
    let world = World::new();
    backend.run(&world, "true").ok();
    let abi = world.events("start")[0]["protection"]["landlock_abi"]
        .as_u64()
        .unwrap();
    let rows = world
        .chiton(&["backends", "--json"])
        .json()
        .into_iter()
        .filter(|row| row["backend"] == backend.declared());
    let text = |value: &serde_json::Value| value.as_str().unwrap().to_owned();
    let has_gap = |gap: &serde_json::Value| {
        gap.is_object() && gap["below_abi"].as_u64().is_none_or(|needed| abi < needed)
    };
    let claims = rows
        .map(|row| {
            (
                text(&row["claim"]),
                text(&row["text"]),
                has_gap(&row["gap"]),
            )
        })
        .collect::<Vec<_>>();
    assert!(claims.len() > 20);
    claims
}

fn each_claim_holds_and_each_gap_is_real(backend: Backend) {
    attack(backend, declaration(backend));
}

pub fn attack(backend: Backend, claims: Vec<(String, String, bool)>) {
    let mut wrong = Vec::new();
    for (claim, _, has_gap) in claims {
        assert!(
            is_broken(&claim, None),
            "the attack on {claim} fails even with no sandbox"
        );
        // Seatbelt's gap here is a server that starts later, and this one is there from the start.
        let is_open = has_gap && claim != "direct_tcp";
        wrong.extend((is_broken(&claim, Some(backend)) != is_open).then_some((claim, has_gap)));
    }
    assert!(wrong.is_empty(), "not as declared (claim, gap): {wrong:?}");
}

pub fn doctor_agrees_with_the_declaration(backend: Backend) {
    let checks = World::new()
        .chiton(&["doctor", "--json", "--backend", backend.0])
        .json();
    for (claim, text, has_gap) in declaration(backend) {
        let status = checks
            .iter()
            .find(|check| check["claim"] == *text)
            .map(|check| check["status"].as_str().unwrap());
        assert!(
            if has_gap {
                status == Some("open")
            } else {
                status.is_none_or(|status| status == "evidenced")
            },
            "{claim}: {status:?}"
        );
    }
}
