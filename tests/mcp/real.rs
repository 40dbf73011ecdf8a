//! The protocol's reference servers, with and without the gateway.

use serde_json::{Value, json};

use super::Client;
use crate::harness::World;

/// Runs `talk` against the bare server and then through the gateway. Returns the rules of the findings.
fn compare(world: &World, server: &[&str], talk: impl Fn(&mut Client)) -> Vec<Value> {
    let [bare, gated] = [&[][..], &["chiton", "mcp", "--"]].map(|gateway| {
        let mut client = world.client_of(&[gateway, server].concat());
        let about = json!({"name": "test", "version": "1"});
        client.request(
            "initialize",
            json!({"protocolVersion": "2025-06-18", "capabilities": {"sampling": {}}, "clientInfo": about}),
        );
        client.write(r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#);
        client.request("ping", json!({}));
        assert!(client.tools().len() > 10);
        talk(&mut client);
        client.close();
        client.heard.clone()
    });
    assert_eq!(gated, bare);
    let findings: Vec<_> = world
        .events("finding")
        .iter()
        .map(|finding| finding["rule"].clone())
        .collect();
    let pins = world.chiton(&["pins", "--json"]).json().len();
    let calls = world.events("mcp_call").len();
    println!(
        "{}: {} messages alike; {pins} tools, {calls} calls, findings {findings:?}",
        server[0],
        bare.len()
    );
    findings
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn server_everything_answers_the_same_through_the_gateway() {
    let world = World::with_installed_programs();
    let findings = compare(&world, &["mcp-server-everything"], |client| {
        assert_eq!(
            client.call("echo", json!({"message": "naïve 日本"})).1,
            "Echo: naïve 日本"
        );
        assert!(client.call("get-sum", json!({"a": "no number"})).0);
        client.call("get-tiny-image", json!({}));
        client.call("get-structured-content", json!({"location": "Chicago"}));
        client.call(
            "get-annotated-message",
            json!({"messageType": "error", "includeImage": true}),
        );
        client.call("get-resource-links", json!({"count": 3}));
        for list in [
            "resources/list",
            "resources/templates/list",
            "prompts/list",
            "no/such",
        ] {
            client.request(list, json!({}));
        }
        let long = |seconds: f32| json!({"name": "trigger-long-running-operation", "arguments": {"duration": seconds, "steps": 2}});
        let mut with_progress = long(0.2);
        with_progress["_meta"] = json!({"progressToken": "p"});
        client.request("tools/call", with_progress);
        client.hear(|message| message["params"]["progress"] == 2);

        let sampling = client.send(
            "tools/call",
            json!({"name": "trigger-sampling-request", "arguments": {"prompt": "Hi."}}),
        );
        let asked = client.hear(|message| message["method"] == "sampling/createMessage");
        let sample = json!({"model": "m", "role": "assistant", "content": {"type": "text", "text": "Hello."}});
        client.write(&json!({"jsonrpc": "2.0", "id": asked["id"], "result": sample}).to_string());
        assert!(client.reply_to(sampling).to_string().contains("Hello."));

        let cancelled = client.send("tools/call", long(1.0));
        client.write(&json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": cancelled}}).to_string());
        client.request("ping", json!({}));
    });
    assert_eq!(findings, [""; 0]);
}

#[test]
#[ignore = "needs what .ci/isolated installs"]
fn server_filesystem_answers_the_same_through_the_gateway() {
    let world = World::with_installed_programs();
    let [file, folder] = ["notes.txt", "."].map(|name| world.path(name));
    let findings = compare(&world, &["mcp-server-filesystem", "."], |client| {
        world.write("notes.txt", "the only copy\n");
        assert_eq!(
            client.call("read_text_file", json!({"path": file})).1,
            "the only copy\n"
        );
        client.call(
            "edit_file",
            json!({"path": file, "edits": [{"oldText": "only", "newText": "first"}]}),
        );
        client.call(
            "write_file",
            json!({"path": file, "content": "x".repeat(300_000)}),
        );
        client.call("read_text_file", json!({"path": file}));
        client.call("directory_tree", json!({"path": folder}));
        assert!(
            client
                .call("read_text_file", json!({"path": "/etc/passwd"}))
                .0
        );
    });
    assert_eq!(findings, [""; 0]);
    world.chiton(&["undo", "--call", "3", "--yes"]).ok();
    assert_eq!(world.read("notes.txt"), "the first copy\n");
}
