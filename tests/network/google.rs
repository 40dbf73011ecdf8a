//! Access tokens from Google's application default credentials, of which the agent has only stand-ins.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use serde_json::{Value, json};

use crate::harness::issuer::{REAL, field};
use crate::harness::{Authority, Ran, Server, World};

pub const TOKEN_HOST: &str = "oauth2.googleapis.com";
pub const ACCESS_TOKEN: &str = "ya29.R3ALt0ken9f4c-access";
const DEFAULT_FILE: &str = "~/.config/gcloud/application_default_credentials.json";

pub fn log_in(world: &World) {
    let user = json!({"type": "authorized_user", "client_id": "gcloud", "client_secret": REAL, "refresh_token": REAL, "quota_project_id": "ours"});
    world.write(DEFAULT_FILE, &user.to_string());
}

/// It takes the user's refresh token, and assertions that are signed with the key whose public half this is.
pub fn token_server(authority: &Authority, public_key: Vec<u8>) -> Server {
    Server::answering(authority.server(TOKEN_HOST), move |request| {
        let is_signed = || {
            let assertion = field(request, "assertion");
            let (signed, signature) = assertion.rsplit_once('.')?;
            let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, &public_key);
            key.verify(signed.as_bytes(), &BASE64.decode(signature).ok()?)
                .ok()?;
            let claims: Value =
                serde_json::from_slice(&BASE64.decode(signed.split_once('.')?.1).ok()?).ok()?;
            Some(
                claims["iss"] == "robot@ours.test"
                    && claims["aud"] == format!("https://{TOKEN_HOST}/token"),
            )
        };
        let is_user =
            field(request, "refresh_token") == REAL && field(request, "client_secret") == REAL;
        (is_user || is_signed()?).then(|| {
            (
                "application/json",
                json!({"access_token": ACCESS_TOKEN}).to_string(),
            )
        })
    })
}

/// What a library of Google's does: it trades the file's refresh token for an access token, and uses that.
fn use_api(mut world: World, public_key: Vec<u8>) -> Ran {
    let tokens = token_server(&Authority::of(&mut world), public_key);
    let api = Server::answering(None, |request| {
        let is_valid = request.header("authorization") == format!("Bearer {ACCESS_TOKEN}");
        is_valid.then(|| ("text/plain", format!("accepted {ACCESS_TOKEN}")))
    });
    world.config(&format!(
        "[network]\nallow = ['{0}', '{TOKEN_HOST}']\n[[credential]]\nenv = 'GOOGLE_APPLICATION_CREDENTIALS'\ngoogle = true\nhosts = ['{0}']",
        api.host()
    ));
    let script = format!(
        r#"pick() {{ grep -oP "\"$1\":\"\K[^\"]*"; }}; cat $GOOGLE_APPLICATION_CREDENTIALS key.json {DEFAULT_FILE}; echo project $GOOGLE_CLOUD_PROJECT
        token=$(curl -s -d refresh_token=$(pick refresh_token <$GOOGLE_APPLICATION_CREDENTIALS) https://{TOKEN_HOST}/token | pick access_token)
        curl -s -H "Authorization: Bearer $token" {}"#,
        api.url("/")
    );
    let resolve = format!("{TOKEN_HOST}={}", tokens.host());
    world
        .inside_with(&["--resolve", &resolve], &script)
        .prints("accepted")
        .prints("ours")
        .lacks(REAL)
        .lacks("PRIVATE KEY")
        .lacks("raced-secret")
}

#[test]
fn a_users_credentials_give_a_token() {
    let world = World::new();
    log_in(&world);
    use_api(world, Vec::new());
}

#[test]
fn gcloud_is_asked_about_any_other_kind() {
    let world = World::new();
    let federated =
        json!({"type": "external_account", "quota_project_id": "ours", "client_secret": REAL});
    world.write(DEFAULT_FILE, &federated.to_string());
    let gcloud = format!(
        "#!/bin/sh\ngrep -q external \"$GOOGLE_APPLICATION_CREDENTIALS\" && echo {ACCESS_TOKEN}"
    );
    world.write("../../bin/gcloud", &gcloud);
    world.bare("chmod +x ../../bin/gcloud").ok();
    use_api(world, Vec::new());
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn a_service_accounts_key_signs_for_a_token() {
    for form in ["", "-traditional"] {
        let mut world = World::new();
        let key = world
            .bare(&format!("openssl genrsa {form} | tee ~/key.pem"))
            .ok()
            .out;
        world
            .bare("openssl rsa -in ~/key.pem -RSAPublicKey_out -outform DER -out ~/public.der")
            .ok();
        let account = json!({"type": "service_account", "client_email": "robot@ours.test", "private_key": key, "project_id": "ours"});
        world.write("key.json", &account.to_string());
        world.set("GOOGLE_APPLICATION_CREDENTIALS", "key.json");
        let public_key = std::fs::read(world.path("~/public.der")).unwrap();
        use_api(world, public_key).prints("project ours");
    }
}
