//! Package managers against the registries that the user's own settings name.

use super::leads_to;
use crate::harness::{SECRET, Server, World, installed};

/// Serves the files under `~/registry`.
fn registry(world: &World) -> Server {
    let root = world.path("~/registry");
    Server::handling(None, move |request, stream| {
        let is_page = request.path.ends_with('/');
        let file = std::fs::read(
            root.join(&request.path[1..])
                .join(if is_page { "index.html" } else { "" })
                .components()
                .collect::<std::path::PathBuf>(),
        );
        let status = if file.is_ok() { 200 } else { 404 };
        let kind = if is_page {
            "text/html"
        } else {
            "application/json"
        };
        let file = file.unwrap_or_default();
        write!(
            stream,
            "HTTP/1.1 {status} So\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
            file.len()
        )
        .unwrap();
        stream.write_all(&file).ok();
    })
}

const PUBLISH: &str = r#"mkdir -p ~/registry/{npm,files,simple/setuptools,cargo/li/br} ~/library-1.0.0/src ~/.config/{pip,uv}; cd ~/library-1.0.0
    echo '{"name":"library","version":"1.0.0","bin":"index.js"}' >package.json; printf '#!/usr/bin/env node\nconsole.log("from npm")' >index.js
    printf '[package]\nname = "library"\nversion = "1.0.0"\n' >Cargo.toml; echo 'pub const FROM: &str = "from cargo";' >src/lib.rs
    cd ~/registry; tar -C ~ -czf files/library.tgz library-1.0.0; cp /usr/share/python-wheels/setuptools-*.whl files
    echo "<a href=\"/$(echo files/*.whl)\">$(basename files/*.whl)</a>" >simple/setuptools/index.html
    echo '{"name":"library","dist-tags":{"latest":"1.0.0"},"versions":{"1.0.0":{"name":"library","version":"1.0.0",
        "bin":{"library":"index.js"},"dist":{"tarball":"http://site.test/files/library.tgz"}}}}' >npm/library
    echo '{"dl":"http://site.test/files/{crate}.tgz"}' >cargo/config.json
    echo '{"name":"library","vers":"1.0.0","deps":[],"features":{},"cksum":"'$(sha256sum files/library.tgz | cut -c-64)'"}' >cargo/li/br/library"#;

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn npm_cargo_pip_and_uv_use_the_users_registry_after_one_ask() {
    let mut world = World::with_installed_programs();
    world
        .bare(&format!(
            "ln -s {0}/rustup ~/.rustup; mkdir ~/.cargo; cp -a {0}/cargo-bin ~/.cargo/bin",
            installed().display()
        ))
        .ok();
    world.add_to_path(&world.path("~/.cargo/bin"));
    world.bare(PUBLISH).ok();
    world.write(
        "~/.npmrc",
        &format!(
            "registry=http://site.test/npm/\n//site.test/npm/:_authToken={SECRET}\naudit=false\n"
        ),
    );
    world.write(
        "~/.config/pip/pip.conf",
        &format!(
            "[global]\nindex-url = http://me:{SECRET}@site.test/simple\ntrusted-host = site.test\n"
        ),
    );
    world.set(
        "UV_INDEX_URL",
        format!("http://me:{SECRET}@site.test/simple"),
    );
    let mirror = "[source.crates-io]\nreplace-with = 'own'\n[registries.own]\nindex = 'sparse+http://site.test/cargo/'";
    world.write(
        "~/.cargo/config.toml",
        &format!("{mirror}\ntoken = '{SECRET}'\n"),
    );
    let server = registry(&world);
    let import = "-c 'import setuptools; print(\"from\", setuptools.__name__)'";
    let script = format!(
        r#"set -e; npm init -y; npm install library; npm ci; npx library; node -e 'require("library")'
        cargo init -q --name app --vcs none; echo 'library = "1"' >>Cargo.toml
        echo 'fn main() {{ println!("{{}}", library::FROM) }}' >src/main.rs; cargo run -q
        python3 -m venv venv; venv/bin/pip install --disable-pip-version-check -I setuptools; venv/bin/python {import}
        uv run --no-project --with setuptools python {import}; cat ~/.npmrc ~/.config/pip/pip.conf ~/.cargo/config.toml $CARGO_HOME/config.toml; env"#
    );
    let session = world.attended(&leads_to(&server), &script);
    world.answer("connect to site.test:80", &["approve", "--for", "project"]);
    session
        .wait()
        .ok()
        .prints("from npm\nfrom npm\nfrom cargo\n")
        .prints("from setuptools\nfrom setuptools\n")
        .lacks(SECRET);
    assert_eq!((world.events("ask").len(), world.denials()), (1, vec![]));
    assert!(
        server
            .requests()
            .iter()
            .all(|request| request.header("authorization").is_empty())
    );
    assert!(
        !world.exists("~/.npm")
            && !world.exists("~/.cache/uv")
            && !world.exists("~/.cargo/registry")
    );
    world
        .inside_with(&leads_to(&server), "npm view library version")
        .prints("1.0.0");
    world
        .inside_with(&["--read", "../.npmrc"], "cat ~/.npmrc")
        .prints(SECRET);
}
