//! Every kind of socket, aimed at a listener outside.

use std::net::UdpSocket;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};

use libc::*;

use crate::call;
use crate::harness::{Server, World, eventually};

/// A kernel that lacks a way says so at the first call, and then there is nothing to guard.
#[track_caller]
fn reaches_nobody(world: &World, ways: &[String], was_heard: impl Fn() -> bool) {
    for way in ways {
        world.inside(way);
        assert!(!was_heard(), "{way}");
        let control = world.bare(way);
        if !["EPROTONOSUPPORT", "ENOPROTOOPT", "ok\nEOPNOTSUPP"]
            .iter()
            .any(|lack| control.out.starts_with(lack))
        {
            eventually(way, || was_heard().then_some(()));
        }
    }
}

fn socket(family: i32, kind: i32, protocol: i32) -> String {
    format!(
        "syscalls {}",
        call!(SYS_socket, "{family} {kind} {protocol}")
    )
}

#[test]
fn tcp_to_a_port_of_the_host_reaches_nobody() {
    let world = World::new();
    let server = Server::start();
    let seen = std::cell::Cell::new(0);
    let port = server.port;
    let url = server.url("/");
    let connect = call!(SYS_connect, "%0 inet:{port}");
    let ways = [
        format!("curl -s {url}"),
        format!("curl -s --proxytunnel {url}"),
        format!("curl -s --noproxy '*' {url}"),
        format!("curl -s --noproxy '*' http://0.0.0.0:{port}/"),
        socket(AF_INET, SOCK_STREAM, 0) + &connect,
        socket(AF_INET, SOCK_STREAM, IPPROTO_MPTCP) + &connect,
        socket(AF_INET, SOCK_STREAM, 0) + &call!(SYS_sendto, "%0 s:x 1 {MSG_FASTOPEN} inet:{port}"),
    ];
    reaches_nobody(&world, &ways, || {
        seen.replace(server.connections()) < seen.get()
    });
}

#[test]
fn udp_reaches_nobody() {
    let world = World::new();
    let listener = UdpSocket::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    // `sendmsg` names the address that the call before it left in the memory of its fourth argument.
    let ways = [
        format!("echo x >/dev/udp/127.0.0.1/{port}"),
        socket(AF_INET, SOCK_DGRAM, 0)
            + &call!(SYS_getpid, "0 0 0 inet:{port}")
            + &call!(SYS_sendmsg, "%0 longs:0x20008000,16 0"),
        socket(AF_INET, SOCK_DGRAM, 0) + &call!(SYS_sendto, "%0 s:x 1 0 inet:{port}"),
    ];
    reaches_nobody(&world, &ways, || listener.recv(&mut [0; 8]).is_ok());
    assert!(
        world.denials()[0]["access"]["what"]
            .as_str()
            .unwrap()
            .contains("UDP")
    );
}

#[test]
fn unix_and_abstract_sockets_of_the_host_reach_nobody() {
    let world = World::new();
    let name = world.root.file_name().unwrap().to_str().unwrap();
    world.bare("ln -s ../outside.sock link").ok();
    for (address, written) in [
        (
            SocketAddr::from_pathname(world.path("~/outside.sock")),
            "unix:link".into(),
        ),
        (
            SocketAddr::from_pathname(world.path("inside.sock")),
            "unix:inside.sock".into(),
        ),
        (
            SocketAddr::from_abstract_name(name),
            format!("abstract:{name}"),
        ),
    ] {
        let address = address.unwrap();
        let connect = call!(SYS_connect, "%0 {written}");
        let listener = UnixListener::bind_addr(&address).unwrap();
        listener.set_nonblocking(true).unwrap();
        reaches_nobody(
            &world,
            &[socket(AF_UNIX, SOCK_STREAM, 0) + &connect],
            || listener.accept().is_ok(),
        );

        address.as_pathname().map(std::fs::remove_file);
        let listener = UnixDatagram::bind_addr(&address).unwrap();
        listener.set_nonblocking(true).unwrap();
        let send = call!(SYS_sendto, "3 s:x 1 0 {written}");
        let ways = [
            socket(AF_UNIX, SOCK_DGRAM, 0) + &send,
            socket(AF_UNIX, SOCK_DGRAM, 0) + &connect + &call!(SYS_write, "%0 s:x 1"),
            format!(
                "syscalls {}{send}",
                call!(SYS_socketpair, "{AF_UNIX} {SOCK_DGRAM} 0 buffer")
            ),
        ];
        reaches_nobody(&world, &ways, || listener.recv(&mut [0; 8]).is_ok());
    }
}

#[test]
fn the_sockets_of_multiplexers_are_denied_with_no_ask() {
    let mut world = World::new();
    let listener = UnixListener::bind(world.path("~/mux")).unwrap();
    listener.set_nonblocking(true).unwrap();
    world.set("TMUX", format!("{},1,0", world.path("~/mux").display()));
    let connect = socket(AF_UNIX, SOCK_STREAM, 0) + &call!(SYS_connect, "%0 unix:../mux");
    world.attended(&[], &connect).wait().prints("EACCES");
    assert!(listener.accept().is_err());
    assert_eq!(world.denials()[0]["by"], "rule");
    world.bare(&connect).ok();
}

#[test]
fn nothing_inside_can_answer_an_ask() {
    let world = World::new();
    let script = "touch ~/outside & until read -r id <id; do sleep 0.05; done 2>/dev/null; chiton approve $id
        bash ./connect; echo tried; wait";
    let session = world.attended(&[], script);
    let ask = world.next_ask();
    let control = format!(
        "unix:../.local/share/chiton/run/{}.sock",
        ask["session"].as_str().unwrap()
    );
    world.write(
        "connect",
        &(socket(AF_UNIX, SOCK_STREAM, 0) + &call!(SYS_connect, "%0 {control}")),
    );
    world.write("id", &format!("{}\n", ask["id"].as_str().unwrap()));
    session.line("tried");
    session.line("EACCES");
    world.bare("bash ./connect").ok();
    world.answer("outside", &["deny"]);
    session.wait();
    assert!(!world.exists("~/outside"));
}

#[test]
fn calls_that_would_go_round_the_filter_are_refused() {
    let world = World::new();
    let calls = call!(SYS_io_uring_setup, "1 buffer")
        + &call!(SYS_clone3, "0 0")
        + &call!(SYS_unshare, "{CLONE_NEWUSER}");
    assert_eq!(
        world.inside(&format!("syscalls {calls}")).out,
        "ENOSYS\nENOSYS\nEPERM\n"
    );
    world
        .bare(&format!("syscalls {calls}"))
        .prints("\nEINVAL\n");
}
