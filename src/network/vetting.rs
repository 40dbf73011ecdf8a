//! Holds back what is sent to a server while the gate looks at the connection again ("vets" it), as
//! it does after a secret was read or when a budget is reached.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::{Failure, Stream, dial};
use crate::gate::{Flow, Gate, Refusal};

type Vetting = Pin<Box<dyn Future<Output = Result<(), Failure>> + Send>>;

pub struct VettedStream {
    stream: Stream,
    gate: Arc<Gate>,
    flow: Arc<Flow>,
    /// The decision that a write is waiting for.
    vetting: Option<Vetting>,
}

impl VettedStream {
    pub fn new(stream: Stream, gate: Arc<Gate>, flow: Arc<Flow>) -> Self {
        Self {
            stream,
            gate,
            flow,
            vetting: None,
        }
    }
}

pub async fn vet(gate: Arc<Gate>, flow: Arc<Flow>) -> Result<(), Failure> {
    if !gate.flows.must_vet(&flow) {
        return Ok(());
    }
    let host = flow.host.clone();
    super::decide(&gate, move |gate, waiting| gate.flows.vet(&flow, waiting))
        .await
        .map_err(|refusal| match refusal {
            Refusal::Denied(reason) => dial::denied(&host, &reason),
            _ => dial::denied(&host, "the session is ending"),
        })
}

impl AsyncRead for VettedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(task, buffer)
    }
}

impl AsyncWrite for VettedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self {
            stream,
            gate,
            flow,
            vetting,
        } = &mut *self;
        while vetting.is_some() || gate.flows.must_vet(flow) {
            let vetted = ready!(
                vetting
                    .get_or_insert_with(|| Box::pin(vet(gate.clone(), flow.clone())))
                    .as_mut()
                    .poll(task)
            );
            *vetting = None;
            vetted.map_err(|failure| {
                flow.cut.send_replace(true);
                io::Error::other(failure.reason())
            })?;
        }
        let room = usize::try_from(gate.flows.room_to_send(flow)).unwrap_or(usize::MAX);
        Pin::new(stream)
            .poll_write(task, &bytes[..bytes.len().min(room)])
            .map_ok(|length| {
                gate.flows.count_sent(flow, length);
                length
            })
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}
