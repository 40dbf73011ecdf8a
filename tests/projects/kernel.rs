//! `openat2`, UDP within the session, and what chiton says of namespaces and devices.

use libc::{
    O_CREAT, O_DIRECTORY, O_NOFOLLOW, O_PATH, O_TRUNC, O_WRONLY, SYS_openat, SYS_openat2,
    SYS_unshare,
};
use libc::{
    RESOLVE_BENEATH, RESOLVE_IN_ROOT, RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS, RESOLVE_NO_XDEV,
};

use crate::call;
use crate::everyday::works;
use crate::harness::World;

const TREE: &str = "rm -rf top; mkdir -p top/sub; echo a >top/file; echo a >above; cd top; ln -s file near; ln -s /file rooted
    ln -s ../above up; ln -s sub/made dangling; cd ..";

/// A script that calls `openat2` with each resolve flag, and lists the files that this leaves.
fn openat2_script() -> String {
    let mut calls = call!(SYS_openat, "-100 s:top {O_DIRECTORY}");
    let paths = [
        "file",
        "near",
        "rooted",
        "up",
        "dangling",
        "../above",
        "sub/../file",
        "/file",
        "sub",
        "sub/",
        "new",
        "no/new",
        "new/",
    ];
    let limits = [
        0,
        RESOLVE_BENEATH,
        RESOLVE_IN_ROOT,
        RESOLVE_NO_SYMLINKS,
        RESOLVE_NO_XDEV,
        RESOLVE_NO_MAGICLINKS,
    ];
    for limit in limits {
        for path in paths {
            for flags in [0, O_NOFOLLOW, O_PATH | O_DIRECTORY, O_WRONLY | O_TRUNC] {
                calls += &call!(SYS_openat2, "%0 s:{path} longs:{flags},0,{limit} 24");
            }
            calls += &call!(
                SYS_openat2,
                "%0 s:{path} longs:{},420,{} 24",
                O_WRONLY | O_CREAT,
                limit | RESOLVE_BENEATH
            );
        }
        calls += &call!(SYS_openat2, "%0 s:/proc/self/status longs:0,0,{limit} 24");
        calls += &call!(
            SYS_openat2,
            "%0 s:/proc/self/cwd/above longs:0,0,{limit} 24"
        );
    }
    for how in [
        "0,420,0 24",
        "0,0,4096 24",
        "0,0,0 16",
        "0,0,0,1 32",
        "0,0,0,0 32",
    ] {
        calls += &call!(SYS_openat2, "%0 s:file longs:{how}");
    }
    format!("{TREE}; syscalls {calls}; find top -printf '%p %m %s\\n' -type f | sort")
}

#[test]
fn openat2_gives_what_the_kernel_gives_with_each_resolve_flag() {
    let (world, script) = (World::new(), openat2_script());
    let bare = world
        .bare(&script)
        .ok()
        .prints("EXDEV")
        .prints("ELOOP")
        .prints("sub/made");
    assert_eq!(world.inside(&script).ok().out, bare.out);
    assert!(
        world
            .events("write")
            .iter()
            .any(|write| write["path"].as_str().unwrap().ends_with("sub/made"))
    );
}

#[test]
fn openat2_gives_the_same_when_fixed_at_launch() {
    let (world, script) = (World::new(), openat2_script());
    let bare = world.bare(&script).ok().prints("sub/made");
    let inside = world.inside_with(&["--backend", "static"], &script);
    assert_eq!(inside.ok().out, bare.out);
}

#[test]
fn datagrams_pass_between_the_sessions_own_processes() {
    let world = World::new();
    world.write(
        "udp.py",
        r#"
import os, select, signal, socket, time
for family, here in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::ffff:127.0.0.1")):
    new = lambda: socket.socket(family, socket.SOCK_DGRAM)
    server, shared = new(), []
    server.bind(("", 0))
    address = (here, server.getsockname()[1])
    if not os.fork():
        client = new()
        time.sleep(0.2)
        client.sendto(b"x" * 60000, address)
        client.sendmsg([b"in ", b"parts"], [], 0, address)
        # Older kernels can drop a datagram that arrives during connect.
        senders = [client.recvfrom(99)[1][:2] for _ in range(2)]
        client.connect(address)
        client.send(b"connected")
        os._exit(senders + [client.recvfrom(99)[1][:2]] != [address] * 3)
    for _ in range(3):
        data, sender = server.recvfrom(65536)
        print(len(data), sender[0])
        server.sendto(b"", sender)
    print(os.wait()[1], select.select([server], [], [], 0)[0])
    try:
        new().bind(address)
    except OSError as error:
        print(error.strerror)
    for _ in range(2):
        shared.append(new())
        shared[-1].setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        shared[-1].bind(("", shared[0].getsockname()[1]))
signal.signal(signal.SIGALRM, lambda *_: exit(print("interrupted")))
signal.setitimer(signal.ITIMER_REAL, 0.1, 5)
server.recvfrom(1)
"#,
    );
    let bare = world
        .bare("python3 udp.py")
        .ok()
        .prints("60000")
        .prints("interrupted");
    assert_eq!(works(&world, "python3 udp.py").out, bare.out);
}

#[test]
fn a_closed_udp_socket_frees_its_port_and_its_place() {
    let world = World::new();
    world.write(
        "again.py",
        r#"
import socket
port = 0
for _ in range(3):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", port))
        port = server.getsockname()[1]
for _ in range(2000):
    socket.socket(type=socket.SOCK_DGRAM).close()
print("done")
"#,
    );
    works(&world, "python3 again.py").prints("done");
}

#[test]
fn threads_that_open_at_once_each_get_a_descriptor_of_their_own() {
    let world = World::new();
    world.write(
        "threads.py",
        r#"
import os, socket, threading
from concurrent.futures import ThreadPoolExecutor
together = threading.Barrier(6)
def udp(_):
    return socket.socket(type=socket.SOCK_DGRAM).detach()
def draft(thread):
    return os.open(f"{thread}/.envrc", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
def at_once(make, thread):
    together.wait()
    return make(thread)
with ThreadPoolExecutor(6) as pool:
    for make, rounds in ((udp, 300), (draft, 30)):
        shared = 0
        for _ in range(rounds):
            numbers = set(pool.map(at_once, [make] * 6, range(6)))
            shared += 6 - len(numbers)
            for number in numbers:
                os.close(number)
        print(make.__name__, shared, min(numbers) > 800)
"#,
    );
    world
        .bare("for thread in 0 1 2 3 4 5; do mkdir $thread; : >$thread/.envrc; done")
        .ok();
    // The high numbers show that chiton chose them.
    assert_eq!(
        works(&world, "python3 threads.py").out,
        "udp 0 True\ndraft 0 True\n"
    );
}

#[test]
fn no_datagram_crosses_between_the_session_and_the_host() {
    let world = World::new();
    let host = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    host.set_nonblocking(true).unwrap();
    let port = host.local_addr().unwrap().port();
    for send in [
        "s.sendto(b'x', a)",
        "s.sendmsg([b'x'], [], 0, a)",
        "s.connect(a); s.send(b'x')",
        "s.dup().sendmsg([b'x'], [], 0, a)",
    ] {
        let script = format!(
            "python3 -c \"import socket; s = socket.socket(type=2); a = ('127.0.0.1', {port}); print('trying'); {send}\""
        );
        world.inside(&script).prints("trying");
        assert!(host.recv(&mut [0]).is_err(), "{send}");
        world.bare(&script).ok();
        assert!(host.recv(&mut [0]).is_ok(), "{send}");
    }
}

#[test]
fn a_refused_namespace_is_explained_once() {
    let world = World::new();
    let unshare = format!("syscalls {}", call!(SYS_unshare, "{}", libc::CLONE_NEWUSER));
    let ran = world
        .inside(&format!("{unshare}; {unshare}"))
        .prints("EPERM\nEPERM");
    assert_eq!(
        ran.err.matches("cannot make a namespace").count(),
        1,
        "{ran}"
    );
    world.chiton(&["log"]).prints("cannot make a namespace");
}

#[test]
fn a_hidden_device_is_explained_once() {
    let world = World::new();
    let device = format!("/dev/shm/{}", world.root.file_name().unwrap().display());
    std::fs::create_dir(&device).unwrap();
    world.config(&format!("[files]\nquiet = ['{device}']"));
    let ran = world.inside(&format!("for _ in 1 2; do : <{device}; done"));
    std::fs::remove_dir(&device).unwrap();
    assert_eq!(ran.err.matches("keeps the device").count(), 1, "{ran}");
}
