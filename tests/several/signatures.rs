//! Answers that are signed through a real ssh-agent.

use serde_json::Value;

use crate::harness::{Running, World, eventually};

/// The agent holds `~/listed` and `~/other`.
fn with_keys(kind: &str) -> (World, Running, String) {
    let mut world = World::with_installed_programs();
    world.set("SSH_AUTH_SOCK", world.root.join("agent"));
    let agent = world.start(&["ssh-agent", "-D", "-a", "../../agent"]);
    eventually("the agent", || {
        world.root.join("agent").exists().then_some(())
    });
    world.bare(&format!("for key in listed other; do ssh-keygen -q -t {kind} -N '' -C $key -f ~/$key; done; ssh-add ~/listed ~/other")).ok();
    let signed_by = format!("signed_by = ['{}']", world.read("~/listed.pub").trim());
    (world, agent, signed_by)
}

fn approve(world: &World, ask: &Value, flags: &[&str]) -> crate::harness::Ran {
    world.chiton(&[&["approve", ask["id"].as_str().unwrap()], flags].concat())
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn a_yes_needs_the_listed_key_and_its_signature_is_checked_by_verify_and_by_openssh() {
    for kind in ["ed25519", "ecdsa", "rsa"] {
        let (world, _agent, signed_by) = with_keys(kind);
        world.config(&format!(
            "[[rule]]\ncommand = 'touch *'\naction = 'ask'\n{signed_by}"
        ));
        let session = world.attended(&[], "touch made; :");
        let ask = world.next_ask();
        world.bare("ssh-add -d ~/listed").ok();
        approve(&world, &ask, &[]).exits(1).says("must be signed");
        world.bare("ssh-add ~/listed").ok();
        assert!(!world.exists("made"));
        approve(&world, &ask, &[]).ok();
        session.wait().ok();
        assert!(world.exists("made"));

        let fingerprint = ask["signers"][0].as_str().unwrap();
        world
            .chiton(&["verify"])
            .ok()
            .prints(&format!("is signed by {fingerprint}"));
        world
            .chiton(&["log"])
            .prints(&format!("signed by {fingerprint}"));
        let event = &world.events("signature")[0];
        let statement = event["statement"].as_str().unwrap();
        assert_eq!(
            serde_json::from_str::<Value>(statement).unwrap()["ask"],
            ask
        );
        world.write("~/statement", statement);
        world.write("~/signature", event["signature"].as_str().unwrap());
        world.bare("echo me $(cat ~/listed.pub) >~/signers; ssh-keygen -Y verify -f ~/signers -I me -n chiton-answer -s ~/signature <~/statement").ok();

        for (lines, told) in [
            ("signature", "does not hold"),
            ("ask", "not what was asked"),
        ] {
            let forged = format!(
                "chiton export --format jsonl | sed '/\"kind\":\"{lines}\"/s/touch made/touch that/' | chiton verify --file -"
            );
            world.bare(&forged).exits(1).prints(told);
        }
    }
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn no_other_kind_of_yes_gets_round_a_signature() {
    let (mut world, _agent, signed_by) = with_keys("ed25519");
    let rules = format!(
        "[[rule]]\ncommand = 'touch *'\naction = 'ask'\n{signed_by}\n[[rule]]\npath = 'vault'\naction = 'ask'\n{signed_by}"
    );
    world.config(&format!("[approver]\ncommand = 'echo allow'\nirreversible = true\n{rules}\n[[rule]]\ncommand = 'touch made'\naction = 'allow'"));
    world.write(
        ".chiton.toml",
        "[[rule]]\ncommand = 'touch *'\naction = 'ask'",
    );
    world.write("script.sh", "touch made");
    world
        .inside_with(
            &["--mode", "review"],
            "touch made; sh script.sh; sh -c 'echo x >vault'; cp script.sh vault; mkdir other; :",
        )
        .says("must be signed");
    assert_eq!(world.bare("ls").out, "other\nscript.sh\n");

    let session = world.attended(&[], "touch made; :");
    let ask = world.next_ask();
    for flags in [
        &["--for", "session"][..],
        &["--for", "turn"],
        &["--try"],
        &["--pattern=touch *"],
    ] {
        approve(&world, &ask, flags)
            .exits(1)
            .says("only be allowed once");
    }
    world.chiton(&["grant", "--command", "touch made"]).ok();
    world.set("SSH_AUTH_SOCK", "");
    approve(&world, &ask, &[]).exits(1);
    world.answer("touch made", &["deny"]);
    session.wait().ok();
    assert!(!world.exists("made"));
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn every_yes_can_need_one_and_the_agent_of_the_attached_terminal_gives_it() {
    let (mut world, _agent, signed_by) = with_keys("ed25519");
    world.config(&format!("[answers]\n{signed_by}"));
    world.set("SSH_AUTH_SOCK", "/nowhere");
    let id = super::detached(&world, &[], "mkdir one; mkdir two; echo over; read -r");
    world
        .chiton(&["grant", "--command", "mkdir *"])
        .exits(1)
        .says("must be signed");
    world.set("SSH_AUTH_SOCK", world.root.join("agent"));
    let mut terminal = world.terminal(super::SIZE, &["chiton", "attach", &id]);
    terminal
        .asked("A yes is signed by")
        .command("A")
        .shows("over")
        .press("\r")
        .exits(0);
    assert!(
        world.events("signature")[0]["statement"]
            .as_str()
            .unwrap()
            .contains("TrustTurn")
    );

    // A project can take keys away, and add none.
    world.write(
        ".chiton.toml",
        &format!(
            "[answers]\nsigned_by = ['{}']",
            world.read("~/other.pub").trim()
        ),
    );
    let _session = world.attended(&["--mode", "review"], "mkdir three; :");
    approve(&world, &world.next_ask(), &[])
        .exits(1)
        .says("no key in common");
}

#[test]
fn a_mistake_in_the_keys_is_named() {
    let world = World::new();
    for (text, told) in [
        (
            "[answers]\nsigned_by = ['SHA256:abc']",
            "is no public ssh key",
        ),
        ("[answers]\nsigned_by = []", "at least one key"),
    ] {
        world.config(text);
        world.inside("true").exits(125).says(told);
    }
}
