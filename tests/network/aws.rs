//! Requests to AWS, which the proxy signs with keys that the agent never has.

use ring::{digest, hmac};

use crate::harness::{Request, Server, World};

pub const ID: &str = "AKIADUMMY7Q2W9E4R6T1";
pub const KEY: &str = "dummy/4f9a7c21e8b35d60Zx+Yw81Qp7Lk2Mn5Vb3";
const TOKEN: &str = "dummy-session-93Hf7Gd2Ks8Lq1Wz5Xc";

/// Checks Signature Version 4 as its specification has it, for a request with no query.
pub fn is_signed(request: &Request) -> bool {
    let field = |name: &str| {
        let mut fields = request.header("authorization").split([' ', ',']);
        fields
            .find_map(|field| field.strip_prefix(name))
            .unwrap_or_default()
    };
    let Some((ID, scope)) = field("Credential=").split_once('/') else {
        return false;
    };
    let hash = |bytes: &[u8]| hex::encode(digest::digest(&digest::SHA256, bytes));
    let names = field("SignedHeaders=");
    let headers: String = names
        .split(';')
        .map(|name| format!("{name}:{}\n", request.header(name)))
        .collect();
    let path = request.path.replace('%', "%25").replace(':', "%3A");
    let canonical = format!(
        "{}\n{path}\n\n{headers}\n{names}\n{}",
        request.method,
        hash(&request.bytes)
    );
    let text = format!(
        "AWS4-HMAC-SHA256\n{}\n{scope}\n{}",
        request.header("x-amz-date"),
        hash(canonical.as_bytes())
    );
    let mac = |key: Vec<u8>, part: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes())
            .as_ref()
            .to_vec()
    };
    let signature = scope
        .split('/')
        .chain([&*text])
        .fold(format!("AWS4{KEY}").into(), mac);
    hex::encode(signature) == field("Signature=")
}

/// It echoes the headers of a request that is signed.
fn service(world: &World) -> Server {
    let server = Server::answering(None, |request| {
        is_signed(request).then(|| ("text/plain", format!("accepted {:?}", request.headers)))
    });
    world.config(&format!(
        "[network]\nallow = ['{0}']\n[[credential]]\nenv = 'AWS_ACCESS_KEY_ID'\nhosts = ['{0}']\naws = {{ services = ['sqs'], regions = ['eu-west-3'] }}",
        server.host()
    ));
    server
}

fn send(server: &Server, scope: &str) -> String {
    let user = "--user $AWS_ACCESS_KEY_ID:$AWS_SECRET_ACCESS_KEY";
    format!(
        "curl -s --aws-sigv4 aws:amz:{scope} {user} -d 'a body' {}",
        server.url("/queue")
    )
}

#[test]
fn each_source_of_keys_signs_and_stays_outside() {
    let from_variables = |world: &mut World| {
        for (name, value) in [
            ("AWS_ACCESS_KEY_ID", ID),
            ("AWS_SECRET_ACCESS_KEY", KEY),
            ("AWS_SESSION_TOKEN", TOKEN),
        ] {
            world.set(name, value);
        }
    };
    let from_file = |world: &mut World| {
        world.set("AWS_PROFILE", "work");
        let keys = format!(
            "aws_access_key_id = {ID}\r\naws_secret_access_key={KEY} # new\r\naws_session_token = {TOKEN}"
        );
        world.write(
            "~/.aws/credentials",
            &format!("\u{feff}; mine\r\n[default]\r\naws_access_key_id = x\r\n[work]\r\n{keys}"),
        );
    };
    let from_cli = |world: &mut World| {
        world.write("~/.aws/exported", &format!(r#"{{"AccessKeyId": "{ID}", "SecretAccessKey": "{KEY}", "SessionToken": "{TOKEN}"}}"#));
        world.write(
            "../../bin/aws",
            "#!/bin/sh\n[ \"$2\" = export-credentials ] && cat ~/.aws/exported",
        );
        world.bare("chmod +x ../../bin/aws").ok();
    };
    for log_in in [from_variables, from_file, from_cli] {
        let mut world = World::new();
        log_in(&mut world);
        let server = service(&world);
        let script = format!(
            "{}; env; cat $AWS_SHARED_CREDENTIALS_FILE ~/.aws/*; :",
            send(&server, "eu-west-3:sqs")
        );
        world
            .inside(&script)
            .ok()
            .prints("accepted")
            .lacks(ID)
            .lacks(KEY)
            .lacks(TOKEN);
        assert_eq!(server.requests()[0].header("x-amz-security-token"), TOKEN);
        assert_eq!(world.events("credential").len(), 1);
    }
}

#[test]
fn only_the_named_services_and_regions_are_signed() {
    let mut world = World::new();
    let server = service(&world);
    world
        .inside(&send(&server, "eu-west-3:sqs"))
        .ok()
        .prints("no AWS keys were found");
    world.set("AWS_ACCESS_KEY_ID", ID);
    world.set("AWS_SECRET_ACCESS_KEY", KEY);
    for scope in ["eu-west-3:iam", "us-east-1:sqs"] {
        world
            .inside(&send(&server, scope))
            .ok()
            .prints("the credential is not for");
    }
    let as_bearer = format!(
        "curl -s -H \"Authorization: Bearer $AWS_ACCESS_KEY_ID\" {}",
        server.url("/")
    );
    world.inside(&as_bearer).ok().prints("Signature Version 4");
    assert!(server.requests().is_empty());
    world
        .bare(&send(&server, "eu-west-3:iam"))
        .ok()
        .prints("accepted");
}
