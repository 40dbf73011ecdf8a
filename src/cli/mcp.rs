//! `chiton mcp` and `chiton pins`

use std::path::Path;
use std::time::Duration;

use super::{open_store, output, run};
use crate::agents::mcp::{self, Gateway, SOCKET_VARIABLE};
use crate::error::{Context, Error, Result};
use crate::event::text::count;
use crate::gate::McpServer;

#[derive(clap::Args)]
#[command(
    after_help = "Outside a session it starts one, with the server in the sandbox. Inside, it joins that one.

Example:
  chiton mcp --name files --ask-timeout 120 -- npx -y @modelcontextprotocol/server-filesystem ."
)]
pub struct Args {
    /// The server's name in rules and on the timeline [default: from its command]
    #[arg(long)]
    name: Option<String>,
    /// How long the server may stay silent on a request [default: 600 for a call, 60 otherwise]
    #[arg(long, value_name = "SECONDS", value_parser = patience)]
    timeout: Option<Duration>,
    #[arg(long, hide = true, overrides_with = "socket")]
    socket: Option<String>,
    #[command(flatten)]
    session: run::Options,
    /// The server, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "SERVER")]
    command: Vec<String>,
}

fn patience(text: &str) -> Result<Duration, &'static str> {
    run::seconds(text)
        .ok()
        .filter(|time| !time.is_zero())
        .ok_or("write a number of seconds, more than 0")
}

pub fn run(
    Args {
        name,
        timeout,
        socket,
        session,
        command,
    }: Args,
) -> Result<u8> {
    let program = mcp::program_name(&command, &std::env::current_dir().unwrap_or_default());
    let server = McpServer {
        name: name.unwrap_or_else(|| mcp::program_name(&command, Path::new(""))),
        program,
    };
    if let Some(socket) = socket.or_else(|| std::env::var(SOCKET_VARIABLE).ok()) {
        return mcp::relay(Gateway {
            socket,
            server,
            command,
            timeout,
        });
    }
    let flags = [
        Some(format!("--name={}", server.name)),
        timeout.map(|time| format!("--timeout={}", time.as_secs_f64())),
    ];
    let words = ["mcp".into()]
        .into_iter()
        .chain(flags.into_iter().flatten())
        .chain(["--".into()])
        .chain(command);
    let own = std::env::current_exe().context("cannot find chiton's own program")?;
    let mut args = run::Args::of(
        [own.into()]
            .into_iter()
            .chain(words.map(Into::into))
            .collect(),
    );
    args.options = session;
    args.options.interaction.headless = true;
    run::run(args, None)
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  chiton pins --forget tracker")]
pub struct PinsArgs {
    /// Print each tool's definition, one JSON object a line
    #[arg(long)]
    json: bool,
    /// Drop this server's pins, so that its next use pins what it offers then
    #[arg(long, value_name = "SERVER", conflicts_with = "json")]
    forget: Option<String>,
}

pub fn pins(args: &PinsArgs) -> Result<u8> {
    let store = open_store()?;
    if let Some(server) = &args.forget {
        let forgotten = Some(store.pins().forget(server)?).filter(|count| *count > 0);
        let unknown = || {
            Error::new(format!("no server `{server}` has pins")).hint("`chiton pins` lists them")
        };
        output::say(&format!(
            "forgot {}",
            count(forgotten.ok_or_else(unknown)?, "pinned tool")
        ));
        return Ok(0);
    }
    let pins = store.pins().list()?;
    if args.json {
        return output::json_lines(pins).map(|()| 0);
    }
    if pins.is_empty() {
        output::say("no MCP server has been used yet");
    }
    let servers = pins.chunk_by(|a, b| (&a.server, &a.program) == (&b.server, &b.program));
    output::lines(servers.map(|tools| {
        let names: Vec<_> = tools.iter().map(|pin| &*pin.tool).collect();
        format!(
            "{} ({}): {}",
            tools[0].server,
            tools[0].program,
            names.join(", ")
        )
    }))
    .map(|()| 0)
}
