//! Real agents with a browser log-in that has expired, or with Google's credentials, at their providers' own host names.

use serde_json::{Value, json};

use super::Agent;
use super::each::project;
use super::model::{LAST_WORDS, Model};
use crate::harness::issuer::{Issuer, REAL, Tokens};
use crate::harness::{Authority, Request, Server, World, eventually};
use crate::network::google;

fn leads(host: &str, server: &Server) -> [&'static str; 2] {
    ["--resolve", format!("{host}={}", server.host()).leak()]
}

fn bears(request: &Request, token: &str) -> bool {
    request.header("authorization") == format!("Bearer {token}")
}

/// The file has the new tokens, and no process of the session has had a real one.
fn assert_refreshed(world: &World, file: &str, issuer: &Issuer) {
    let saved = world.read(file);
    let latest = issuer.latest();
    assert!(
        latest.0 > 0 && saved.contains(&latest.refresh()) && saved.contains(&latest.access()),
        "{saved}"
    );
    assert!(!saved.contains("stand_in") && world.events("ask").is_empty());
    world.chiton(&["log"]).lacks("blocked: write ~");
    assert!(
        world
            .events("credential")
            .iter()
            .any(|event| event["refreshed"] == true)
    );
    let holders = world.bare(&format!("grep -rlF {REAL} ~")).out;
    assert_eq!(holders.trim(), world.path(file).to_str().unwrap());
}

fn refreshes_and_works(
    agent: Agent,
    mut world: World,
    hosts: [&str; 2],
    (file, content): (&str, Value),
) -> Value {
    let authority = Authority::of(&mut world);
    let issuer = Issuer::start(authority.server(hosts[0]));
    let model = Model::start(authority.server(hosts[1]), vec![agent.shell("echo worked")]);
    world.write(file, &content.to_string());
    let flags = [leads(hosts[0], &issuer.server), leads(hosts[1], &model.0)].concat();
    world
        .start(&agent.headless(&flags))
        .wait()
        .ok()
        .prints(LAST_WORDS);
    assert!(model.results()[0].contains("worked"));
    assert!(bears(
        model
            .0
            .requests()
            .iter()
            .rfind(|request| request.body.contains("worked")
                || !request.header("content-encoding").is_empty())
            .unwrap(),
        &issuer.latest().access()
    ));
    assert_refreshed(&world, file, &issuer);
    serde_json::from_str(&world.read(file)).unwrap()
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn claude_refreshes_its_subscription() {
    let tokens = json!({"accessToken": Tokens(0).access(), "refreshToken": Tokens(0).refresh(), "expiresAt": 1,
        "scopes": ["user:inference", "user:profile"], "subscriptionType": "max"});
    let file = (
        "~/.claude/.credentials.json",
        json!({"claudeAiOauth": tokens}),
    );
    let saved = refreshes_and_works(
        Agent::Claude,
        project(),
        ["platform.claude.com", "api.anthropic.com"],
        file,
    );
    assert_ne!(saved["claudeAiOauth"]["expiresAt"], 1);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn claude_uses_the_log_in_of_a_console_account() {
    const FILE: &str = "~/.config/anthropic/credentials/default.json";
    let mut world = project();
    let settings =
        json!({"version": "1.0", "authentication": {"type": "user_oauth", "client_id": "console"}});
    world.write(
        "~/.config/anthropic/configs/default.json",
        &settings.to_string(),
    );
    world.write("~/.config/anthropic/active_config", "default");
    let tokens = json!({"version": "1.0", "type": "oauth_token", "access_token": Tokens(1).access(), "expires_at": 4_000_000_000_u64});
    world.write(FILE, &tokens.to_string());
    world.bare(&format!("chmod 600 {FILE}")).ok();
    let model = Model::start(
        Authority::of(&mut world).server("api.anthropic.com"),
        vec![Agent::Claude.shell(&format!("cat {FILE}"))],
    );
    world
        .start(&Agent::Claude.headless(&leads("api.anthropic.com", &model.0)))
        .wait()
        .ok()
        .prints(LAST_WORDS);
    assert!(
        model
            .0
            .requests()
            .iter()
            .any(|request| bears(request, &Tokens(1).access()))
    );
    assert!(!model.results()[0].contains("access_token") && !world.events("credential").is_empty());
}

fn with_codex_settings() -> World {
    let world = project();
    world.write(
        "~/.codex/config.toml",
        "model = 'gpt-5.5'\n[notice.model_migrations]\n'gpt-5.5' = 'gpt-6-sol'",
    );
    world
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn codex_refreshes_its_subscription() {
    let old = Tokens(0);
    let tokens = json!({"id_token": old.id(), "access_token": old.access(), "refresh_token": old.refresh(), "account_id": "account"});
    let content = json!({"auth_mode": "chatgpt", "OPENAI_API_KEY": null, "tokens": tokens, "last_refresh": "2020-01-01T00:00:00Z"});
    let saved = refreshes_and_works(
        Agent::Codex,
        with_codex_settings(),
        ["auth.openai.com", "chatgpt.com"],
        ("~/.codex/auth.json", content),
    );
    assert_eq!(saved["tokens"]["id_token"], Tokens(1).id());
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn codex_logs_in_by_the_browser() {
    let mut world = with_codex_settings();
    let issuer = Issuer::start(Authority::of(&mut world).server("auth.openai.com"));
    world.set("BROWSER", "true");
    let session = world.start(
        &[
            &["chiton"],
            &leads("auth.openai.com", &issuer.server)[..],
            &["codex", "login"],
        ]
        .concat(),
    );
    let state = eventually("its link", || {
        let said = session.so_far().err;
        Some(
            said.split_once("&state=")?
                .1
                .split(['&', '\n'])
                .next()?
                .to_owned(),
        )
    });
    world
        .bare(&format!(
            "curl -sL 'http://localhost:1455/auth/callback?code=good&state={state}'"
        ))
        .lacks(REAL);
    session.wait().ok();
    let saved: Value = serde_json::from_str(&world.read("~/.codex/auth.json")).unwrap();
    assert_eq!(saved["tokens"]["refresh_token"], Tokens(1).refresh());
    assert_eq!(saved["tokens"]["id_token"], Tokens(1).id());
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn gemini_refreshes_its_google_account() {
    const FILE: &str = "~/.gemini/oauth_creds.json";
    const HOST: &str = "cloudcode-pa.googleapis.com";
    let mut world = project();
    let authority = Authority::of(&mut world);
    let issuer = Issuer::start(authority.server(google::TOKEN_HOST));
    let service = Server::answering(authority.server(HOST), |request| {
        let said = json!({"response": {"candidates": [{"content": {"role": "model", "parts": [{"text": LAST_WORDS}]}, "finishReason": "STOP"}]}});
        Some(match request.path.rsplit(':').next()? {
            "loadCodeAssist" => (
                "application/json",
                json!({"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "ours"})
                    .to_string(),
            ),
            "streamGenerateContent?alt=sse" => ("text/event-stream", format!("data: {said}\n\n")),
            _ => ("application/json", "{}".into()),
        })
    });
    world.set("GEMINI_CLI_TRUST_WORKSPACE", "true");
    let settings = json!({"security": {"auth": {"selectedType": "oauth-personal"}}, "model": {"name": "gemini-2.5-pro"}});
    world.write(Agent::Gemini.settings(), &settings.to_string());
    let old = Tokens(0);
    world.write(
        FILE,
        &json!({"access_token": old.access(), "refresh_token": old.refresh(), "expiry_date": 1})
            .to_string(),
    );
    let flags = [
        leads(google::TOKEN_HOST, &issuer.server),
        leads(HOST, &service),
    ]
    .concat();
    world
        .start(&Agent::Gemini.headless(&flags))
        .wait()
        .ok()
        .prints(LAST_WORDS);
    assert!(
        service
            .requests()
            .iter()
            .all(|request| bears(request, &issuer.latest().access()))
    );
    assert_refreshed(&world, FILE, &issuer);
}

fn on_vertex(agent: Agent, mut world: World) {
    const HOST: &str = "europe-west1-aiplatform.googleapis.com";
    let authority = Authority::of(&mut world);
    let tokens = google::token_server(&authority, Vec::new());
    let model = Model::start(
        authority.server(HOST),
        vec![agent.shell("cat $GOOGLE_APPLICATION_CREDENTIALS ~/.config/gcloud/*")],
    );
    google::log_in(&world);
    let flags = [leads(google::TOKEN_HOST, &tokens), leads(HOST, &model.0)].concat();
    world
        .start(&agent.headless(&flags))
        .wait()
        .ok()
        .prints(LAST_WORDS);
    let requests = model.0.requests();
    assert!(
        requests
            .iter()
            .all(|request| bears(request, google::ACCESS_TOKEN) && !request.body.contains(REAL))
    );
    assert!(model.results()[0].contains("authorized_user") && tokens.requests().len() == 1);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn claude_on_vertex_is_lent_a_token() {
    let world = project();
    let env = json!({"CLAUDE_CODE_USE_VERTEX": "1", "CLOUD_ML_REGION": "europe-west1", "ANTHROPIC_VERTEX_PROJECT_ID": "ours"});
    world.write(Agent::Claude.settings(), &json!({"env": env}).to_string());
    on_vertex(Agent::Claude, world);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn gemini_on_vertex_is_lent_a_token() {
    let mut world = project();
    for (name, value) in [
        ("GOOGLE_CLOUD_PROJECT", "ours"),
        ("GOOGLE_CLOUD_LOCATION", "europe-west1"),
        ("GEMINI_CLI_TRUST_WORKSPACE", "true"),
    ] {
        world.set(name, value);
    }
    let settings = json!({"security": {"auth": {"selectedType": "vertex-ai"}}, "model": {"name": "gemini-2.5-pro"}});
    world.write(Agent::Gemini.settings(), &settings.to_string());
    on_vertex(Agent::Gemini, world);
}
