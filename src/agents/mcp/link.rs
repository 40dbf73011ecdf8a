//! What a gateway and its session say to each other.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use crate::agents::socket::{Line, Socket};
use crate::error::Result;
use crate::gate::mcp::report::{Reply, Report};
use crate::gate::{Gate, McpServer};
use crate::sync::lock;

pub enum Outcome {
    Replied(Reply),
    /// The user is being asked. The reply will come on this connection, and closing it withdraws
    /// the ask.
    Pending(Line),
}

/// The gateway's end: a pool of connections to the session. A report has one to itself until it is
/// answered.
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

    pub fn report(&self, report: &Report) -> Outcome {
        self.try_report(report)
            .unwrap_or_else(|error| Outcome::Replied(unreachable(&error)))
    }

    fn try_report(&self, report: &Report) -> io::Result<Outcome> {
        let idle = lock(&self.idle).pop();
        let mut line = match idle {
            Some(line) => line,
            None => Line::connect(&self.socket)?,
        };
        line.send(&(&self.server, report))?;
        match line.receive()? {
            Reply::Asking => Ok(Outcome::Pending(line)),
            reply => {
                lock(&self.idle).push(line);
                Ok(Outcome::Replied(reply))
            }
        }
    }

    /// Waits for the reply to a pending report.
    pub fn wait(&self, mut line: Line) -> Reply {
        // A cancellation may close the connection at any moment, so it does not go back to the
        // pool.
        line.receive().unwrap_or_else(|error| unreachable(&error))
    }
}

/// The session's end.
pub fn serve(socket: Socket, gate: Arc<Gate>) -> Result<()> {
    socket.serve(gate, |mut line, gate| {
        loop {
            let (server, report) = line.receive()?;
            let is_asking = AtomicBool::new(false);
            // The gate calls this only while it asks. The first call tells the gateway so.
            let is_waiting = || {
                (is_asking.swap(true, Relaxed) || line.send(&Reply::Asking).is_ok())
                    && line.is_waiting()
            };
            line.send(&gate.mcp.hear(&server, report, &is_waiting))?;
        }
    })
}
