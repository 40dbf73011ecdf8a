//! Servers and clients that misbehave.

use serde_json::json;

use super::with_server;

#[test]
fn junk_a_flood_a_forgery_and_silence_each_cost_at_most_one_call() {
    let world = with_server();
    world.write("junk.sh", "echo 'Listening…'; echo '[]'; say clean");
    world.write(
        "huge.sh",
        r#"printf '{"result":"'; head -c 17000000 /dev/zero | tr '\0' x; echo "\",\"id\":$id}""#,
    );
    world.write("forge.sh", r#"say own; id=$((id + 50)); say forged"#);
    world.write("hang.sh", "");
    let mut client = world.gateway(&[]);
    assert_eq!(client.call("junk", json!({})), (false, "clean".into()));
    assert_eq!(
        client.call("huge", json!({})),
        (
            true,
            "chiton: the MCP server notes sent a message of over 16 MiB".into()
        )
    );
    assert_eq!(client.call("forge", json!({})).1, "own");
    client.write("{\"id\": 80, \"method\": \"tools/call\", junk");
    assert!(
        client.reply_to(80)["error"]["message"]
            .as_str()
            .unwrap()
            .contains("no JSON-RPC")
    );
    assert_eq!(client.call("fine", json!({})), (false, "done".into()));
    assert_eq!((client.close(), client.heard.len()), (0, 5));
    world
        .chiton(&["log"])
        .prints("no JSON-RPC message: Listening")
        .prints("a request that was not open");

    let mut client = world.gateway(&["--timeout", "0.3"]);
    assert!(
        matches!(client.call("hang", json!({})), (true, text) if text.contains("did not answer in time"))
    );
    assert_eq!(client.close(), 0);
    assert!(world.read("heard").contains("notifications/cancelled"));
}

#[test]
fn a_crash_fails_the_open_call_and_leaves_the_session_running() {
    let world = with_server();
    world.write("crash.sh", "kill -9 $$");
    let call = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"crash"}}"#;
    let ran = world
        .inside(&format!(
            "echo '{call}' | chiton mcp bash notes.sh; echo \"gateway: $?\""
        ))
        .ok();
    ran.prints("\"isError\":true")
        .prints("ended with status 137")
        .prints("gateway: 137");
    world
        .chiton(&["mcp", "--", "no-such-server"])
        .exits(127)
        .says("not found");
}

#[test]
fn a_server_that_will_not_end_is_ended() {
    let world = with_server();
    assert_eq!(
        world.client_of(&["chiton", "mcp", "sleep", "600"]).close(),
        0
    );
}
