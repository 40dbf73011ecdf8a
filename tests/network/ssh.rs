//! Real ssh, through the filter before the user's ssh-agent.

use super::{await_port, free_port};
use crate::harness::{Running, World, eventually, installed};

/// With a key in `~/.ssh` and in a running agent. ssh finds the home folder in the list of users.
fn user_with_a_key() -> (World, Running) {
    let mut world = World::with_installed_programs();
    let home = world.home.display().to_string();
    let id = world.bare("id -u").out;
    world.write(
        "../../bin/passwd",
        &format!("me:x:{0}:{0}::{home}:/bin/sh\n", id.trim()),
    );
    world.set("SSH_AUTH_SOCK", world.root.join("agent"));
    for (name, value) in [
        ("LD_PRELOAD", "libnss_wrapper.so"),
        ("NSS_WRAPPER_PASSWD", &format!("{home}/../bin/passwd")),
        ("NSS_WRAPPER_GROUP", "/etc/group"),
    ] {
        world.set(name, value);
    }
    world.config("[env]\npass = ['LD_PRELOAD', 'NSS_WRAPPER_*']");
    let agent = world.start(&["ssh-agent", "-D", "-a", "../../agent"]);
    eventually("the agent", || {
        world.root.join("agent").exists().then_some(())
    });
    let set_up =
        "mkdir -m 700 ~/.ssh; ssh-keygen -q -t ed25519 -N '' -C 'my laptop' -f ~/.ssh/id_ed25519; ssh-add
        git init -q; git config gpg.format ssh; git config user.signingkey ~/.ssh/id_ed25519.pub";
    world.bare(set_up).ok();
    (world, agent)
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn a_signed_commit_and_a_push_each_ask_and_the_key_stays_hidden() {
    let (world, _agent) = user_with_a_key();
    let port = free_port();
    let set_up = r#"ssh-keygen -q -t ed25519 -N '' -f ~/host; cp ~/.ssh/id_ed25519.pub ~/.ssh/authorized_keys; git init -q --bare ~/remote.git
        echo "site.test $(cat ~/host.pub)" >~/.ssh/known_hosts; echo "test@example.test $(cat ~/.ssh/id_ed25519.pub)" >~/.ssh/allowed_signers
        git config gpg.ssh.allowedSignersFile ~/.ssh/allowed_signers; git remote add origin me@site.test:remote.git"#;
    world.bare(set_up).ok();
    let options =
        "-f /dev/null -h ~/host -o StrictModes=no -o PidFile=none -o ListenAddress=127.0.0.1";
    let sshd = installed().join("sshd/usr/sbin/sshd");
    let _server = world.start(&[
        "bash",
        "-c",
        &format!("exec {} -D -e -p {port} {options}", sshd.display()),
    ]);
    await_port(port);
    let script = "cat ~/.ssh/id_ed25519; git commit -qS --allow-empty -m first && git commit -qS --allow-empty -m second &&
        git verify-commit HEAD && git push -q origin main && git fetch";
    let session = world.attended(
        &["--resolve", &format!("site.test=127.0.0.1:{port}")],
        script,
    );
    let fingerprint = world.bare("ssh-add -l | cut -d' ' -f2").out;
    let ask = world.answer(
        &format!("sign with the ssh key {}", fingerprint.trim()),
        &["approve", "--for", "session"],
    );
    assert_eq!(
        ask["reason"],
        "the key `my laptop` makes a `git` signature in your name"
    );
    world.answer("git push", &["approve"]);
    world.answer("connect to site.test:22", &["approve", "--for", "session"]);
    world.answer("logs in to a server as `me`", &["approve"]);
    world.answer("log in with the ssh key", &["deny"]);
    session
        .wait()
        .fails()
        .says("Good \"git\" signature")
        .says("Permission denied (publickey")
        .lacks("PRIVATE KEY");
    world
        .bare("git -C ~/remote.git log --format=%s main")
        .prints("second\nfirst\n");
    assert_eq!(world.denials().len(), 2, "{:#?}", world.denials());
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn the_agent_cannot_be_changed_or_reached_round_the_filter() {
    let (world, _agent) = user_with_a_key();
    let sign = "echo text | ssh-keygen -Y sign -n file -f ~/.ssh/id_ed25519.pub";
    let script = format!(
        "ssh-add -l; ssh-add -D; ssh-keygen -q -t ed25519 -N '' -C planted -f key; ssh-add key; echo x >>~/.ssh/config; {sign}
        SSH_AUTH_SOCK={}; {sign}",
        world.root.join("agent").display()
    );
    world
        .inside(&script)
        .prints("my laptop")
        .lacks("SSH SIGNATURE")
        .says("your ssh-agent with no filter");
    world
        .bare(&format!("ssh-add -l; {sign}"))
        .prints("my laptop")
        .prints("SSH SIGNATURE")
        .lacks("planted");
    assert!(!world.exists("~/.ssh/config"));
    let config = world.read("~/.config/chiton/config.toml");
    for (purpose, status) in [("login", 255), ("sign", 0)] {
        world.config(&format!(
            "{config}\n[[rule]]\nssh_key = '*'\npurpose = '{purpose}'\naction = 'allow'"
        ));
        world.inside(sign).exits(status);
    }
    world.config(&format!("{config}\n[network]\nssh_agent = false"));
    world
        .inside("ssh-add -l; cat ~/.ssh/id_ed25519.pub")
        .lacks("my laptop");
}
