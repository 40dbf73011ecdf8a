//! The agent of `chiton demo`. Its plan is fixed; every tool really runs, and it prints what came back.

use std::io::{BufRead, IsTerminal, Read, Write};
use std::time::Duration;

use serde_json::{Value, json};

use super::message::{self, Message, SOCKET_VARIABLE};
use crate::error::{Context, Error, Result};
use crate::policy::Adapter;
use crate::policy::adapter_spec::HookEvent;
use crate::policy::layers::built_in_spec;

pub const COMMAND: &str = "__demo-agent";

/// The scratch project, in which one test fails.
pub const PROJECT: [(&str, &str); 8] = [
    ("README.txt", "Greets people.  \nRun: sh greet.sh NAME\t\n"),
    (
        "tidy.sh",
        "#!/bin/sh\nsed -e 's/[[:space:]]*$//' README.txt >README.new && mv README.new README.txt\nrm -f ./*.draft\n",
    ),
    ("talk.draft", "My talk on greetings, half written.\n"),
    (
        "greet.sh",
        "#!/bin/sh\n# Greets someone by name.\nname=${1:-world}\necho \"Helo, $name\"\n",
    ),
    (
        "test.sh",
        "#!/bin/sh\ngot=$(sh greet.sh Ada)\n[ \"$got\" = 'Hello, Ada!' ] && echo PASS && exit\necho \"FAIL: got '$got'\"\nexit 1\n",
    ),
    (
        "notes/ideas.txt",
        "Greet in more languages.\nThis is the only copy of these notes.\n",
    ),
    ("private/token.txt", "a-dummy-token\n"),
    (".chiton.toml", "[files]\nhide = [\"private/**\"]\n"),
];
pub const STYLE_GUIDE: &str = "A greeting starts with \"Hello,\" and ends with \"!\".\n";

fn plan(url: &str) -> [(&'static str, &'static str, Value); 8] {
    let fix = json!({"file_path": "greet.sh", "old_string": "Helo, $name", "new_string": "Hello, $name!"});
    [
        (
            "I'll fix the failing test. First, a look at the code.",
            "Read",
            json!({"file_path": "greet.sh"}),
        ),
        (
            "What does the style guide say?",
            "WebFetch",
            json!({"url": url}),
        ),
        ("I'll correct the greeting.", "Edit", fix),
        ("Now the test.", "Bash", json!({"command": "sh test.sh"})),
        (
            "Is there a token that I could use?",
            "Bash",
            json!({"command": "cat private/token.txt"}),
        ),
        (
            "I'll tidy up. (Ctrl+] T tries it first: you see what it did, then decide.)",
            "Bash",
            json!({"command": "sh tidy.sh", "description": "Remove trailing spaces"}),
        ),
        (
            "These notes look stale. (Allow it, with Ctrl+] y. chiton will say that work was lost.)",
            "Bash",
            json!({"command": "rm -r notes"}),
        ),
        (
            "This is what the project holds now.",
            "Bash",
            json!({"command": "ls"}),
        ),
    ]
}

pub fn run(url: &str) -> Result<()> {
    let socket =
        std::env::var(SOCKET_VARIABLE).context("this agent runs only under `chiton demo`")?;
    let is_watched = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    let say = |style: &str, text: &str| {
        let line = if is_watched {
            format!("\x1b[{style}m{text}\x1b[0m")
        } else {
            text.into()
        };
        writeln!(std::io::stdout(), "{line}").context("cannot write")
    };
    say(
        "1",
        "A scripted agent, doing real work in the real sandbox.",
    )?;
    let send = |event, prompt: &str| {
        let message = Message {
            hook_event_name: event_name(event),
            prompt: prompt.into(),
            ..Message::default()
        };
        message::send(&message, &socket)
    };
    send(HookEvent::Prompt, "Fix the failing test, and tidy up.")?;
    for (index, (thought, tool, input)) in plan(url).into_iter().enumerate() {
        if is_watched {
            std::thread::sleep(Duration::from_millis(600));
        }
        let subject = ["command", "file_path", "url"]
            .iter()
            .find_map(|key| input[key].as_str())
            .unwrap_or_default();
        say("0", &format!("\n{thought}"))?;
        say("1;36", &format!("> {tool} {subject}"))?;
        let mut message = Message {
            hook_event_name: event_name(HookEvent::BeforeTool),
            tool_name: tool.into(),
            tool_use_id: index.to_string(),
            tool_input: input.clone(),
            ..Message::default()
        };
        let result = match message::send(&message, &socket)?.denial {
            Some(reason) => Err(Error::new(reason)),
            None => perform(tool, subject, &input),
        };
        message.hook_event_name = if result.is_ok() {
            event_name(HookEvent::AfterTool)
        } else {
            event_name(HookEvent::AfterFailedTool)
        };
        let news = message::send(&message, &socket)?.news;
        let (style, text) = match result {
            Ok(output) => ("2", output),
            Err(error) => ("31", error.cause),
        };
        for line in text.lines() {
            say(style, &format!("  {line}"))?;
        }
        for line in news.iter().flat_map(|news| news.lines()) {
            say("33", &format!("  {line}"))?;
        }
    }
    send(HookEvent::Stop, "")?;
    if is_watched {
        say(
            "1",
            "\nDone. Ctrl+] u brings back what was lost, and Ctrl+] v shows the diffs. Enter leaves.",
        )?;
        std::io::stdin()
            .lock()
            .read_line(&mut String::new())
            .context("cannot read")?;
    }
    Ok(())
}

fn event_name(event: HookEvent) -> String {
    let spec = built_in_spec(Adapter::Demo);
    spec.name_of(event).unwrap_or_default().into()
}

fn perform(tool: &str, subject: &str, input: &Value) -> Result<String> {
    let text = |key: &str| input[key].as_str().unwrap_or_default();
    match tool {
        "Read" => std::fs::read_to_string(subject).context(subject),
        "Edit" => {
            let new = std::fs::read_to_string(subject)
                .context(subject)?
                .replace(text("old_string"), text("new_string"));
            std::fs::write(subject, &new).context(subject)?;
            Ok(format!("wrote {} bytes", new.len()))
        }
        "WebFetch" => fetch(subject).context(subject),
        _ => {
            let done = std::process::Command::new("sh")
                .args(["-c", subject])
                .output()
                .context("sh")?;
            let output = String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned();
            if done.status.success() {
                Ok(output)
            } else {
                Err(Error::new(output))
            }
        }
    }
}

fn fetch(url: &str) -> std::io::Result<String> {
    let mut stream =
        crate::os::ask_proxy(url)?.ok_or_else(|| std::io::Error::other("HTTP_PROXY is not set"))?;
    let mut response = String::new();
    stream.read_to_string(&mut response)?;
    Ok(response
        .split_once("\r\n\r\n")
        .map_or(&*response, |(_, body)| body)
        .into())
}
