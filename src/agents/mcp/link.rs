//! What a gateway and its session say to each other.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::agents::socket::{Line, Socket};
use crate::error::Result;
use crate::event::CallId;
use crate::gate::{Gate, McpServer, Refusal};
use crate::sync::lock;

#[derive(Serialize, Deserialize)]
pub enum Report {
    Tools(Vec<Value>),
    Call {
        tool: String,
        arguments: Value,
    },
    Result {
        call: CallId,
        result: Value,
        failed: bool,
    },
    Fault(String),
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    /// The user is being asked, and another reply follows.
    Asking,
    Withhold(Vec<String>),
    Allowed(CallId),
    Noted,
    Refused(String),
}

/// The gateway's end. A report that waits keeps its line, and hanging that up withdraws the ask.
pub struct Link {
    socket: String,
    server: McpServer,
    idle: Mutex<Vec<Line>>,
}

fn unreachable(error: &io::Error) -> Reply {
    Reply::Refused(format!("the gateway cannot reach its session: {error}"))
}

impl Link {
    pub fn open(socket: String, server: McpServer) -> io::Result<Self> {
        Ok(Self {
            idle: vec![Line::connect(&socket)?].into(),
            socket,
            server,
        })
    }

    /// The reply, or the line on which to wait for it.
    pub fn report(&self, report: &Report) -> Result<Reply, Line> {
        let idle = lock(&self.idle).pop();
        let sent = idle
            .map_or_else(|| Line::connect(&self.socket), Ok)
            .and_then(|line| line.send(&(&self.server, report)).map(|()| line));
        sent.map_or_else(|error| Ok(unreachable(&error)), |line| self.hear(line))
    }

    fn hear(&self, mut line: Line) -> Result<Reply, Line> {
        match line.receive() {
            Ok(Reply::Asking) => Err(line),
            Ok(reply) => {
                lock(&self.idle).push(line);
                Ok(reply)
            }
            Err(error) => Ok(unreachable(&error)),
        }
    }

    pub fn wait(&self, mut line: Line) -> Reply {
        // It may be hung up on at any moment, so it is not used again.
        line.receive().unwrap_or_else(|error| unreachable(&error))
    }
}

/// The session's end.
pub fn serve(socket: Socket, gate: Arc<Gate>) -> Result<()> {
    socket.serve(gate, |mut line, gate| {
        loop {
            let (server, report) = line.receive()?;
            let is_asking = AtomicBool::new(false);
            let is_waiting = || {
                (is_asking.swap(true, Relaxed) || line.send(&Reply::Asking).is_ok())
                    && line.is_waiting()
            };
            let reply = match report {
                Report::Tools(tools) => gate
                    .vet_tools(&server, &tools, &is_waiting)
                    .map(Reply::Withhold),
                Report::Call { tool, arguments } => Ok(
                    match gate.mcp_call(&server, &tool, arguments, &is_waiting) {
                        Ok(call) => Reply::Allowed(call),
                        Err(Refusal::Denied(reason)) => Reply::Refused(reason),
                        Err(_) => Reply::Refused("the session is ending".into()),
                    },
                ),
                Report::Result {
                    call,
                    result,
                    failed,
                } => gate
                    .mcp_result(call, &result, failed)
                    .map(|()| Reply::Noted),
                Report::Fault(fault) => gate.mcp_fault(&server, &fault).map(|()| Reply::Noted),
            };
            line.send(&reply.unwrap_or_else(|error| Reply::Refused(error.cause)))?;
        }
    })
}
