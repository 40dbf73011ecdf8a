//! Carries the bytes of a connection that the gate counts and can cut.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::Stream;
use crate::gate::Flow;

const BUFFER_BYTES: usize = 32 << 10;

struct Metered {
    stream: Stream,
    flow: Arc<Flow>,
}

/// Runs the work on a connection until it ends, or the gate cuts it. A failure concerns only its
/// two ends.
pub async fn until_cut(flow: Arc<Flow>, work: impl Future) {
    let mut cut = flow.cut.subscribe();
    tokio::select! {
        _ = work => {}
        _ = cut.wait_for(|is_cut| *is_cut) => {}
    }
}

pub async fn carry(mut client: Stream, server: Stream, flow: Arc<Flow>) {
    let mut server = Metered {
        stream: server,
        flow: flow.clone(),
    };
    until_cut(
        flow,
        tokio::io::copy_bidirectional_with_sizes(
            &mut client,
            &mut server,
            BUFFER_BYTES,
            BUFFER_BYTES,
        ),
    )
    .await;
}

/// A stream whose first bytes have been read already.
pub fn rewind(read: Vec<u8>, stream: Stream) -> Stream {
    if read.is_empty() {
        return stream;
    }
    let (reader, writer) = tokio::io::split(stream);
    Box::new(tokio::io::join(
        tokio::io::AsyncReadExt::chain(io::Cursor::new(read), reader),
        writer,
    ))
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let polled = Pin::new(&mut self.stream).poll_read(task, buffer);
        self.flow
            .received
            .fetch_add((buffer.filled().len() - before) as u64, Relaxed);
        polled
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        task: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.stream).poll_write(task, bytes);
        if let Poll::Ready(Ok(length)) = polled {
            self.flow.sent.fetch_add(length as u64, Relaxed);
        }
        polled
    }

    fn poll_flush(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(task)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, task: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(task)
    }
}
