//! Commands, from start to exit.

use crate::harness::{Authority, Server, World, installed};
use crate::rounds::{compare, fill, installed_peers, peers, scaled, time, words};

pub fn start() {
    for files in [10, scaled(100_000)] {
        let world = World::with_installed_programs();
        fill(&world, "src", files, 0);
        let mut peers = peers(&world, &[], None);
        peers.swap(0, 2);
        compare(
            &format!("start and exit among {files} files"),
            21,
            &peers,
            |peer| time(&world, peer, &["true"]),
        );
    }
}

pub fn cargo() {
    let mut world = World::with_installed_programs();
    let toolchain = installed()
        .join("rustup/toolchains")
        .read_dir()
        .unwrap()
        .next()
        .unwrap()
        .unwrap();
    world.add_to_path(&toolchain.path().join("bin"));
    world
        .bare(&format!(
            "cp -r {}/sources/* .",
            installed_peers().display()
        ))
        .ok();
    world.write(
        ".cargo/config.toml",
        "[source.crates-io]\nreplace-with = 'vendor'\n[source.vendor]\ndirectory = 'vendor'",
    );
    let peers = peers(&world, &[], None);
    let builds = scaled(1);
    let script = format!(
        "for n in $(seq {builds}); do cargo build -q --offline --target-dir target/$n; done"
    );
    compare(
        &format!("{builds} × cargo build of regex and serde_json"),
        15,
        &peers,
        |peer| {
            world.bare("rm -rf target").ok();
            time(&world, peer, &["sh", "-ec", &script])
        },
    );
}

pub fn make() {
    let world = World::with_installed_programs();
    world
        .bare(&format!(
            "cp {}/sources/vendor/lua-src/lua-5.4.*/*.[ch] .",
            installed_peers().display()
        ))
        .ok();
    let copies = scaled(1);
    world
        .bare(&format!(
            "for n in $(seq 2 {copies}); do for c in l*.c; do cp $c $n$c; done; done"
        ))
        .ok();
    world.write(
        "Makefile",
        "CFLAGS = -O2\nliblua.a: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(AR) rc $@ $^\n",
    );
    compare(
        &format!("{copies} × make -j2 of Lua 5.4"),
        15,
        &peers(&world, &[], None),
        |peer| {
            world.bare("rm -f *.o *.a").ok();
            time(&world, peer, &["make", "-sj2"])
        },
    );
}

pub fn execs() {
    let world = World::with_installed_programs();
    let count = scaled(1000);
    let script = format!("for i in $(seq {count}); do /bin/true; done");
    let peers = peers(&world, &[], None);
    compare(&format!("{count} short execs"), 21, &peers, |peer| {
        time(&world, peer, &["sh", "-c", &script])
    });
}

pub fn grep() {
    let world = World::with_installed_programs();
    let files = scaled(20_000);
    fill(&world, "src", files, 0);
    world.write("~/unwatched.toml", "[files]\nwatch_reads = false");
    let others = vec![(
        "watch_reads = false",
        words("chiton run --profile ~/unwatched.toml --"),
    )];
    compare(
        &format!("grep -r over {files} files"),
        41,
        &[peers(&world, &[], None), others].concat(),
        |peer| time(&world, peer, &["grep", "-r", "item_77_7(", "src"]),
    );
}

pub fn unpack() {
    let world = World::with_installed_programs();
    let files = scaled(20_000);
    let mut salt = 0;
    let peers = peers(&world, &[], None);
    fill(&world, "src", files, 0);
    world.bare("tar cf all.tar src && rm -r src").ok();
    compare(
        &format!("unpack and delete {files} files"),
        3,
        &peers,
        |peer| {
            // Content that the store has already would cost less.
            salt += 1;
            world
                .bare(&format!(
                    "sed -i 's|// .\\{{6\\}}$|// {salt:06}|' all.tar && sync"
                ))
                .ok();
            time(&world, peer, &["sh", "-c", "tar xf all.tar && rm -r src"])
        },
    );
}

pub fn download() {
    let mut world = World::with_installed_programs();
    let megabytes = scaled(1000);
    let tls = Authority::of(&mut world).server("127.0.0.1");
    for (scheme, tls) in [("https", tls), ("http", None)] {
        let server = Server::handling(tls, move |_, stream| {
            let head = format!("HTTP/1.1 200 OK\r\nContent-Length: {megabytes}000000\r\n\r\n");
            let chunk = vec![b'x'; 1_000_000];
            let _ = stream
                .write_all(head.as_bytes())
                .and_then(|()| (0..megabytes).try_for_each(|_| stream.write_all(&chunk)));
        });
        let (url, mut peers) = (
            format!("{scheme}://{}/", server.host()),
            peers(&world, &[], Some(&server.host())),
        );
        // The others have no proxy.
        peers.retain(|(name, _)| ["bare", "chiton", "srt"].contains(name));
        compare(&format!("{megabytes} MB by {scheme}"), 5, &peers, |peer| {
            time(&world, peer, &["curl", "-sSfo", "/dev/null", &url])
        });
    }
}
