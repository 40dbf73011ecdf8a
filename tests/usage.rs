//! Tokens, as a model's replies report them, and the budget of them.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Value, json};

use crate::harness::{Authority, Script, Server, World};

fn events(messages: &[Value]) -> Vec<u8> {
    let lines = messages
        .iter()
        .map(|message| format!("data: {message}\r\n\r\n"));
    lines.collect::<String>().into()
}

fn aws_events(messages: &[Value]) -> Vec<u8> {
    let event = |message: &Value| {
        let payload = json!({"bytes": BASE64.encode(message.to_string())}).to_string();
        let length = (payload.len() as u32 + 16).to_be_bytes();
        [&length[..], &[0; 8], payload.as_bytes(), &[0; 4]].concat()
    };
    messages.iter().flat_map(event).collect()
}

/// A model at `$MODEL_URL` that gives this reply to every request.
fn model(world: &mut World, kind: &'static str, reply: Vec<u8>) -> Server {
    let server = Server::handling(None, move |_, stream| {
        let head = format!("HTTP/1.1 200 OK\r\nContent-Type: {kind}\r\nConnection: close\r\n\r\n");
        let _ = stream.write_all(&[head.as_bytes(), &reply].concat());
    });
    name_provider(world, &server.url(""));
    server
}

fn name_provider(world: &mut World, url: &str) {
    world.set("MODEL_URL", url);
    world.config("[network]\nprovider_env = ['MODEL_URL']");
}

fn usage(world: &World) -> Vec<Value> {
    let counts = |event: &Value| {
        json!([
            event["model"],
            event["input_tokens"],
            event["output_tokens"]
        ])
    };
    world.events("usage").iter().map(counts).collect()
}

fn hundred_tokens() -> Vec<u8> {
    json!({"model": "m", "usage": {"prompt_tokens": 70, "completion_tokens": 30}})
        .to_string()
        .into()
}

#[test]
fn each_format_is_read_streamed_or_not_and_no_text_is_kept() {
    const SAID: &str = r#"words of the model: "usage":{"input_tokens":9000}"#;
    let cached = json!({"input_tokens": 10, "cache_read_input_tokens": 50, "cache_creation_input_tokens": 10, "output_tokens": 1});
    let anthropic = [
        json!({"type": "message_start", "message": {"model": "m", "usage": cached}}),
        json!({"type": "content_block_delta", "delta": {"text": SAID}}),
        json!({"type": "message_delta", "usage": {"output_tokens": 30}}),
    ];
    let plain = json!({"model": "m", "content": SAID, "usage": {"input_tokens": 70, "input_tokens_details": {"cached_tokens": 60}, "output_tokens": 30}});
    let responses = [
        json!({"type": "response.created", "response": {"usage": null}}),
        json!({"type": "response.completed", "response": plain}),
    ];
    let chat = [
        json!({"choices": [SAID], "usage": null}),
        serde_json::from_slice(&hundred_tokens()).unwrap(),
    ];
    let gemini = |output: u32| json!({"usageMetadata": {"promptTokenCount": 70, "candidatesTokenCount": output, "thoughtsTokenCount": 10}});
    let (stream, whole) = ("text/event-stream", "application/json");
    let cases = [
        ("/v1/messages?beta=true", stream, events(&anthropic)),
        ("/v1/messages", whole, format!("{plain:#}").into()),
        ("/v1/responses", stream, events(&responses)),
        ("/v1/responses", whole, plain.to_string().into()),
        (
            "/v1/chat/completions",
            stream,
            [events(&chat), b"data: [DONE]\n\n".into()].concat(),
        ),
        ("/v1/chat/completions", whole, hundred_tokens()),
        (
            "/v1beta/models/m:streamGenerateContent?alt=sse",
            stream,
            events(&[gemini(5), gemini(20)]),
        ),
        (
            "/v1beta/models/m:streamGenerateContent",
            whole,
            json!([gemini(5), gemini(20)]).to_string().into(),
        ),
        (
            "/v1beta/models/m:generateContent",
            whole,
            json!({"response": gemini(20)}).to_string().into(),
        ),
        (
            "/model/m/invoke-with-response-stream",
            "application/vnd.amazon.eventstream",
            aws_events(&anthropic),
        ),
        (
            "/api/chat",
            "application/x-ndjson",
            b"{}\n{\"model\":\"m\",\"prompt_eval_count\":70,\"eval_count\":30}\n".into(),
        ),
    ];
    let mut world = World::new();
    for (path, kind, reply) in cases {
        let server = model(&mut world, kind, reply.clone());
        let ask = format!(
            "curl -s --compressed -d '{{}}' -o $TMPDIR/reply \"$MODEL_URL{path}\"; wc -c <$TMPDIR/reply"
        );
        world
            .inside_with(&["--max-tokens", "100"], &ask)
            .ok()
            .prints(&reply.len().to_string());
        assert_eq!(usage(&world), [json!(["m", 70, 30])], "{path} {kind}");
        assert_eq!(server.requests()[0].header("accept-encoding"), "identity");
        world.chiton(&["log", "--json"]).lacks("words of the model");
    }
}

#[test]
fn each_reply_on_a_websocket_counts() {
    let mut world = World::new();
    let done = json!({"type": "response.completed", "response": {"model": "m", "usage": {"input_tokens": 7, "output_tokens": 3}}}).to_string();
    let server = Server::handling(None, move |_, stream| {
        let frame = [&[0x81, done.len() as u8], done.as_bytes()].concat();
        let head = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
        let _ = stream.write_all(&[&head[..], &frame, &frame].concat());
    });
    name_provider(&mut world, &server.url(""));
    let head = format!(
        r"GET /v1/responses HTTP/1.1\r\nHost: {}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        server.host()
    );
    world
        .inside(&format!(
            "exec 3<>/dev/tcp/127.0.0.1/{}; printf '{head}' >&3; grep -ac completed <&3",
            server.port
        ))
        .ok();
    assert_eq!(usage(&world), [json!(["m", 7, 3]), json!(["m", 7, 3])]);
}

#[test]
fn at_the_budget_no_further_request_leaves_until_a_yes() {
    let mut world = World::new();
    let tls = Authority::of(&mut world).server("model.test");
    let server = Server::answering(tls, |_| {
        Some((
            "application/json",
            String::from_utf8(hundred_tokens()).unwrap(),
        ))
    });
    name_provider(&mut world, "https://model.test");
    let resolve = format!("model.test={}", server.host());
    let five = "for _ in 1 2 3 4 5; do curl -sSf -d '{}' $MODEL_URL/v1/messages; done";
    world.inside_with(&["--resolve", &resolve], five).ok();
    assert_eq!(server.requests().len(), 5);

    let session = world.attended(&["--resolve", &resolve, "--max-tokens", "150"], five);
    let ask = world.next_ask();
    assert!(ask.to_string().contains("150 tokens"), "{ask}");
    assert_eq!(server.requests().len(), 5 + 2);
    world.answer("150 tokens", &["approve"]);
    world.answer("350 tokens", &["deny"]);
    session.wait().exits(137);
    assert_eq!(server.requests().len(), 5 + 4);
}

#[test]
fn a_budget_that_cannot_be_kept_is_an_error() {
    let mut world = World::new();
    world
        .inside_with(&["--max-tokens", "9"], "touch ran")
        .exits(125)
        .says("names no model provider");
    assert!(!world.exists("ran"));

    let _server = model(&mut world, "application/json", b"{\"choices\":[]}".into());
    let ask = |path: &str| format!("curl -s -d '{{}}' $MODEL_URL/v1/{path}");
    world.inside(&ask("chat/completions")).ok();
    world
        .inside_with(&["--max-tokens", "9"], &ask("messages/count_tokens"))
        .ok();
    world.write(".chiton.toml", "[budget]\ntokens = 9");
    world
        .inside(&(ask("chat/completions") + "; sleep 600"))
        .exits(137)
        .says("does not say how many tokens");
}

#[test]
fn the_log_and_the_dashboard_have_the_totals() {
    let mut world = World::new();
    let _server = model(&mut world, "application/json", hundred_tokens());
    let ask = "curl -s -d '{}' $MODEL_URL/v1/messages";
    let script = Script::default()
        .prompt("One.")
        .raw(ask)
        .stop()
        .prompt("Two.")
        .raw(ask)
        .raw(ask)
        .stop();
    world
        .start(&script.argv(&world, &["--mode", "auto"]))
        .wait()
        .ok();
    world
        .chiton(&["log"])
        .prints("turn 1 used 100 tokens (70 in, 30 out)")
        .prints("turn 2 used 200 tokens")
        .prints("the session used 300 tokens (210 in, 90 out)");
    world.terminal((160, 30), &["chiton"]).shows("300 tokens");
}
