//! Opened TLS, and rules for methods and paths.

use super::{SITE, leads_to};
use crate::harness::{Authority, Server, World};

const INSPECT: &str = "[network]\ninspect = ['site.test']\n";
const ISSUER: &str = "curl -sSv https://site.test/a?b=1 2>&1";

#[test]
fn tls_is_opened_only_for_the_hosts_that_are_named() {
    let mut world = World::new();
    let server = Server::secure(Authority::of(&mut world).server(SITE));
    world.config("[network]\ninspect = ['other.test']");
    world
        .visit(&server, ISSUER)
        .prints("issuer: CN=The company's CA")
        .prints("served");
    assert!(world.events("request").is_empty());

    world.config(INSPECT);
    let keys = "; grep -rh PRIVATE $TMPDIR ~/.cache/chiton; tail -3 $SSL_CERT_FILE >>authorities";
    for _ in 0..2 {
        world
            .visit(&server, &[ISSUER, keys].concat())
            .prints("issuer: CN=chiton")
            .prints("served")
            .lacks("PRIVATE");
    }
    let authorities = world.read("authorities");
    assert_ne!(
        authorities[..authorities.len() / 2],
        authorities[authorities.len() / 2..]
    );
    world.store_lacks("PRIVATE KEY");
    let log = world
        .chiton(&["log"])
        .prints("GET 200 https://site.test/a?b=1")
        .prints("↓7 B");
    assert_eq!(
        world.events("request")[0]["call"],
        world.call("curl"),
        "{log}"
    );
}

#[test]
fn a_server_that_cannot_be_verified_hears_nothing() {
    let mut world = World::new();
    let wrong_name = Server::secure(Authority::of(&mut world).server("other.test"));
    world.config(INSPECT);
    for server in [
        wrong_name,
        Server::secure(Authority::unknown().server(SITE)),
    ] {
        world
            .visit(&server, "curl -sik https://site.test")
            .prints("502")
            .prints("cannot verify site.test:443");
        assert!(server.paths().is_empty() && world.denials().len() == 1);
        world
            .bare(&format!("curl -sk https://{}", server.host()))
            .prints("served");
    }
}

#[test]
fn a_host_can_be_read_only() {
    let mut world = World::new();
    let server = Server::secure(Authority::of(&mut world).server(SITE));
    let attempts = "for how in /repos/a '/repos/b -d x' /users '/repos/../users --path-as-is' '/repos/c -H X-HTTP-Method-Override:DELETE'
        do curl -s https://site.test$how; done; curl -s -H 'Host: other.test' https://site.test/repos/d";
    world.config(
        "[[rule]]\nhost = 'site.test'\nmethods = ['GET']\npaths = ['/repos/*']\naction = 'allow'",
    );
    world
        .inside_with(&leads_to(&server), attempts)
        .prints("chiton denied POST /repos/b to site.test:443: only some requests");
    assert_eq!(
        (server.paths(), world.denials().len()),
        (vec!["/repos/a".into()], 5)
    );

    world.config(
        "[[rule]]\nhost = 'site.test'\nmethods = ['post', 'DELETE']\naction = 'deny'\nreason = 'Only read.'",
    );
    world.visit(&server, attempts).prints("Only read.");
    assert_eq!(
        server.paths()[1..],
        ["/repos/a", "/users", "/repos/../users"]
    );
}

#[test]
fn a_suggested_profile_opens_no_more_of_a_host_than_was_used() {
    let mut world = World::new();
    let server = Server::secure(Authority::of(&mut world).server(SITE));
    world.config("[[rule]]\nhost = 'site.test'\nmethods = ['GET']\naction = 'allow'");
    world
        .chiton(&["policy", "check", "--host", SITE])
        .prints("rules allow some requests");
    let used = "curl -s https://site.test/a?b=1; curl -s -d x https://site.test/c; curl -s -d x --path-as-is https://site.test/c/../d";
    world.inside_with(&leads_to(&server), used);
    let suggested = world.chiton(&["policy", "suggest"]).ok().lacks("..").out;
    world.config(&suggested);
    world.inside_with(
        &leads_to(&server),
        &format!("{used}; curl -s -X DELETE https://site.test/a"),
    );
    assert_eq!(server.paths(), ["/a?b=1", "/a?b=1", "/c"], "{suggested}");
}

#[test]
fn a_request_can_ask_and_its_like_be_granted() {
    let mut world = World::new();
    let server = Server::secure(Authority::of(&mut world).server(SITE));
    world.config("[[rule]]\nhost = 'site.test'\nmethods = ['POST']\naction = 'ask'");
    let session = world.attended(
        &super::allowed(&server),
        "for path in issues/1 issues/2 keys; do curl -s -d x https://site.test/$path; done",
    );
    let ask = world.answer(
        "send POST /issues/1",
        &["approve", "--for", "session", "--pattern"],
    );
    assert_eq!(ask["offer"], "/issues/*");
    world.answer("send POST /keys", &["deny", "--reason", "not the keys"]);
    session.wait().prints("not the keys");
    assert_eq!(server.paths(), ["/issues/1", "/issues/2"]);
}
