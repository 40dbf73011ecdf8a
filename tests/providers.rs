//! Which model providers an agent reaches. Hosts on other machines are judged with no connection made.

use crate::harness::{Server, World};

/// Whether the profile lets its agent reach `host` with no ask.
fn reaches(world: &World, profile: &str, host: &str) -> bool {
    let checks = world.chiton(&["doctor", "--json"]).json();
    let start = format!("{profile} reaches its model at");
    checks
        .iter()
        .filter_map(|check| check["claim"].as_str())
        .any(|claim| claim.starts_with(&start) && claim.contains(host))
}

fn with_agent(name: &str) -> World {
    let world = World::new();
    world.write(&format!("../../bin/{name}"), "#!/bin/sh\n");
    world.bare(&format!("chmod +x ../../bin/{name}")).ok();
    world
}

#[test]
fn a_provider_is_reached_once_the_users_settings_choose_it() {
    let cases = [
        (
            "claude",
            "~/.claude/settings.json",
            r#"{"env": {"CLAUDE_CODE_USE_BEDROCK": "1", "AWS_REGION": "eu-west-3"}}"#,
            "bedrock-runtime.eu-west-3.amazonaws.com",
        ),
        (
            "claude",
            "~/.claude/settings.json",
            "\u{feff}{\r\n// mine\r\n\"env\": {\"CLAUDE_CODE_USE_VERTEX\": 1}}",
            "us-east5-aiplatform.googleapis.com",
        ),
        (
            "claude",
            "~/.claude/settings.json",
            r#"{"env": {"CLAUDE_CODE_USE_FOUNDRY": "true", "ANTHROPIC_FOUNDRY_RESOURCE": "ours"}}"#,
            "ours.services.ai.azure.com",
        ),
        (
            "codex",
            "~/.codex/config.toml",
            "model_provider = 'ollama'",
            "127.0.0.1:11434",
        ),
        (
            "gemini",
            "~/.gemini/settings.json",
            r#"{"security": {"auth": {"selectedType": "vertex-ai"}}}"#,
            "aiplatform.eu.rep.googleapis.com",
        ),
        (
            "opencode",
            "~/.config/opencode/opencode.json",
            r#"{"model": "github-copilot/gpt-5"}"#,
            "api.githubcopilot.com",
        ),
    ];
    for (agent, file, settings, host) in cases {
        let world = with_agent(agent);
        assert!(!reaches(&world, agent, host), "{settings}");
        world.write(file, settings);
        assert!(reaches(&world, agent, host), "{settings}");
    }
}

#[test]
fn a_variable_chooses_it_too_and_cannot_lead_to_another_domain() {
    let mut world = with_agent("claude");
    for (chosen, region, is_reached) in [
        ("1", "us-west-2", true),
        ("0", "us-west-2", false),
        ("1", "example.test/", false),
    ] {
        world.set("CLAUDE_CODE_USE_BEDROCK", chosen);
        world.set("AWS_REGION", region);
        world.write(
            "~/.claude.json",
            r#"{"mcpServers": {"own": {"command": "own", "env": {"AWS_REGION": "sa-east-1"}}}}"#,
        );
        assert_eq!(
            reaches(&world, "claude", "bedrock-runtime"),
            is_reached,
            "{chosen} {region}"
        );
    }
}

#[test]
fn the_agents_own_connection_to_a_likely_provider_asks() {
    let world = World::new();
    let server = Server::start();
    let connect = |host: &str| {
        let resolve = format!("{host}={}", server.host());
        let script = format!(
            "exec 3<>/dev/tcp/{host}/443 && printf 'GET / HTTP/1.0\\r\\n\\r\\n' >&3 && read -r <&3; :"
        );
        world.attended(&["--profile", "demo", "--resolve", &resolve], &script)
    };
    connect("telemetry.test").wait().ok();
    assert_eq!(
        (
            world.events("connect").len(),
            world.events("ask").len(),
            server.connections()
        ),
        (1, 0, 0)
    );

    let session = connect("ours.openai.azure.com");
    world.answer("ours.openai.azure.com", &["approve"]);
    session.wait().ok();
    assert_eq!(server.paths(), ["/"]);
}
