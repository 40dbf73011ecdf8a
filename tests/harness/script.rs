//! An agent with hooks, as a shell script. It prints what chiton tells it, and the output of its calls.

use serde_json::{Value, json};

use super::World;

#[derive(Default)]
pub struct Script {
    lines: Vec<String>,
    conversation: String,
}

fn quote(text: &str) -> String {
    format!("'{}'", text.replace('\'', r"'\''"))
}

impl Script {
    pub fn resuming(conversation: &str) -> Self {
        let mut script = Self {
            conversation: conversation.into(),
            ..Self::default()
        };
        script.lines.push(script.hook("SessionStart", json!({})));
        script
    }

    fn hook(&self, event: &str, mut message: Value) -> String {
        message["hook_event_name"] = event.into();
        message["session_id"] = self.conversation.as_str().into();
        format!("hook {}", quote(&message.to_string()))
    }

    /// Something that the agent does by itself.
    pub fn raw(mut self, line: &str) -> Self {
        self.lines.push(line.into());
        self
    }

    pub fn prompt(self, text: &str) -> Self {
        let line = self.hook("UserPromptSubmit", json!({"prompt": text}));
        self.raw(&line)
    }

    pub fn stop(self) -> Self {
        let line = self.hook("Stop", json!({}));
        self.raw(&line)
    }

    /// Says `text`, and waits for Enter.
    pub fn pause(self, text: &str) -> Self {
        self.raw(&format!("echo {text}; read -r"))
    }

    /// `action` is what the agent does if the call is allowed.
    pub fn call(self, mut message: Value, action: &str) -> Self {
        message["tool_use_id"] = self.lines.len().to_string().into();
        let [before, after] =
            ["PreToolUse", "PostToolUse"].map(|event| self.hook(event, message.clone()));
        self.raw(&format!(
            "said=$({before}); if [[ $said ]]; then echo \"$said\"; else {action}\n{after}; fi"
        ))
    }

    pub fn shell(self, command: &str) -> Self {
        let message = json!({"tool_name": "Bash", "tool_input": {"command": command}});
        self.call(message, &format!("sh -c {}", quote(command)))
    }

    /// The agent reports the call as over once `sign` exists, while its command runs on.
    pub fn background(self, command: &str, sign: &str) -> Self {
        let message = json!({"tool_name": "Bash", "tool_input": {"command": command}});
        self.call(
            message,
            &format!(
                "sh -c {} & until [[ -e {sign} ]]; do :; done",
                quote(command)
            ),
        )
    }

    pub fn write(self, file: &str, content: &str) -> Self {
        let message =
            json!({"tool_name": "Write", "tool_input": {"file_path": file, "content": content}});
        self.call(message, &format!("printf %s {} >{file}", quote(content)))
    }

    /// The command that runs it under chiton, with these flags.
    pub fn argv<'a>(&self, world: &World, flags: &[&'a str]) -> Vec<&'a str> {
        let hook = format!(
            r#"hook() {{ {}/bin/chiton __hook $CHITON_HOOK_SOCKET <<<"$1"; }}"#,
            world.root.display()
        );
        world.write(
            "../../bin/agent",
            &format!("{hook}\n{}\n:\n", self.lines.join("\n")),
        );
        let start = ["chiton", "run", "--profile", "demo", "--ask-timeout", "600"];
        [&start, flags, &["bash", "../../bin/agent"]].concat()
    }
}
