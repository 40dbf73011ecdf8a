//! The MCP gateway, between a client that the test plays and a server that it scripts.

mod calls;
mod deferred;
mod faults;
mod pins;
mod real;
mod remote;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{Receiver, channel};

use serde_json::{Value, json};

use crate::harness::{World, eventually};

/// It keeps what it hears in `heard`, offers what `tools.json` holds, and runs `TOOL.sh` for a call.
const SERVER: &str = r#"reply() { printf '{"jsonrpc":"2.0","id":%s,"result":%s}\n' "$id" "$1"; }
say() { reply "{\"content\":[{\"type\":\"text\",\"text\":\"$1\"}]}"; }
while IFS= read -r line; do
  printf '%s\n' "$line" >>heard
  id=; [[ $line =~ \"id\":([0-9]+) ]] && id=${BASH_REMATCH[1]}
  case $line in
    *tools/list*) reply "{\"tools\":$(<"${1:-tools.json}")}" ;;
    *tools/call*) [[ $line =~ \"name\":\"([a-z_]+)\" ]]; if [ -e "${BASH_REMATCH[1]}.sh" ]; then . "./${BASH_REMATCH[1]}.sh"; else say done; fi ;;
    *'"method"'*) [ -z "$id" ] || reply '{}' ;;
  esac
done"#;

fn tool(name: &str, description: &str) -> Value {
    json!({"name": name, "description": description, "inputSchema": {"type": "object"}})
}

fn with_server() -> World {
    let world = World::new();
    world.write("notes.sh", SERVER);
    world.write(
        "tools.json",
        &json!([tool("add_note", "Takes a note.")]).to_string(),
    );
    world
}

struct Client {
    child: Child,
    lines: Receiver<String>,
    last_id: u32,
    /// All that the other side has sent.
    heard: Vec<String>,
}

impl World {
    fn client_of(&self, argv: &[&str]) -> Client {
        let mut child = self
            .command(argv)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            output
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Client {
            child,
            lines,
            last_id: 0,
            heard: Vec::new(),
        }
    }

    fn gateway(&self, flags: &[&str]) -> Client {
        self.client_of(&[&["chiton", "mcp"], flags, &["--", "bash", "notes.sh"]].concat())
    }

    fn findings(&self, rule: &str) -> Vec<Value> {
        self.events("finding")
            .into_iter()
            .filter(|finding| finding["rule"] == rule)
            .collect()
    }
}

impl Client {
    fn write(&mut self, line: &str) {
        writeln!(self.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    fn send(&mut self, method: &str, params: Value) -> u32 {
        self.last_id += 1;
        self.write(
            &json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params})
                .to_string(),
        );
        self.last_id
    }

    /// The first message, heard now or before, that `is_wanted`.
    #[track_caller]
    fn hear(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        eventually("a message", || {
            self.heard.extend(self.lines.try_iter());
            self.heard
                .iter()
                .map(|line| serde_json::from_str(line).unwrap())
                .find(&is_wanted)
        })
    }

    #[track_caller]
    fn reply_to(&mut self, id: u32) -> Value {
        self.hear(|message| message["id"] == id && message["method"].is_null())
    }

    #[track_caller]
    fn request(&mut self, method: &str, params: Value) -> Value {
        let id = self.send(method, params);
        self.reply_to(id)
    }

    /// Whether it is a tool error, and its text.
    #[track_caller]
    fn call(&mut self, name: &str, arguments: Value) -> (bool, String) {
        let result =
            &self.request("tools/call", json!({"name": name, "arguments": arguments}))["result"];
        (
            result["isError"] == true,
            result["content"][0]["text"]
                .as_str()
                .unwrap_or_default()
                .into(),
        )
    }

    #[track_caller]
    fn tools(&mut self) -> Vec<String> {
        let list = self.request("tools/list", json!({}));
        list["result"]["tools"]
            .as_array()
            .unwrap()
            .iter()
            .map(|tool| tool["name"].as_str().unwrap().into())
            .collect()
    }

    /// Hangs up, and returns the exit status.
    #[track_caller]
    fn close(&mut self) -> i32 {
        drop(self.child.stdin.take());
        let status = eventually("its end", || self.child.try_wait().unwrap());
        self.heard.extend(self.lines.iter());
        status.code().unwrap()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
