//! The body of a request or a reply as it streams through. Its bytes are counted, and a reply is
//! scrubbed.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Either, Full, Limited};
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};

use super::scrub::Scrubber;
use super::usage::UsageMeter;
use super::{BoxError, Failure};
use crate::gate::Flow;

/// A body is held whole only if the proxy must read it.
pub type Content = Either<Incoming, Full<Bytes>>;
pub type ReplyBody = UnsyncBoxBody<Bytes, BoxError>;

pub fn whole(bytes: Bytes) -> ReplyBody {
    Full::new(bytes).map_err(Into::into).boxed_unsync()
}

pub async fn read_whole(body: Content, limit: usize) -> Result<Bytes, Failure> {
    match Limited::new(body, limit).collect().await {
        Ok(all) => Ok(all.to_bytes()),
        Err(error) => Err(Failure::Malformed(format!(
            "cannot read the body of the request, up to {limit} bytes: {error}"
        ))),
    }
}

pub struct Counted {
    body: Content,
    flow: Arc<Flow>,
    counter: fn(&Flow) -> &AtomicU64,
    scrubber: Option<Scrubber>,
    meter: Option<UsageMeter>,
    /// Set once the body has ended. Holds its trailers, if any, which follow the scrubber's last
    /// bytes.
    ending: Option<Option<Frame<Bytes>>>,
}

impl Counted {
    pub fn sent(body: Content, flow: Arc<Flow>) -> Self {
        Self {
            body,
            flow,
            counter: |flow| &flow.sent,
            scrubber: None,
            meter: None,
            ending: None,
        }
    }

    pub fn received(
        body: Incoming,
        flow: Arc<Flow>,
        scrubber: Option<Scrubber>,
        meter: Option<UsageMeter>,
    ) -> Self {
        let scrubber = scrubber.filter(|_| !body.is_end_stream());
        Self {
            body: Either::Left(body),
            flow,
            counter: |flow| &flow.received,
            scrubber,
            meter,
            ending: None,
        }
    }
}

impl Body for Counted {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        task: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        if let Some(ending) = &mut self.ending {
            return Poll::Ready(ending.take().map(Ok));
        }
        let mut frame = ready!(Pin::new(&mut self.body).poll_frame(task)).transpose()?;
        let data = frame.as_ref().and_then(Frame::data_ref);
        (self.counter)(&self.flow).fetch_add(data.map_or(0, Bytes::len) as u64, Relaxed);
        let is_over = data.is_none() || self.body.is_end_stream();
        if let Some(meter) = &mut self.meter {
            meter.feed(data.map_or(&[], |data| data));
            if is_over {
                meter.finish();
            }
        }
        let Some(scrubber) = &mut self.scrubber else {
            return Poll::Ready(frame.map(Ok));
        };
        let scrubbed = match data {
            Some(data) => scrubber.feed(data),
            None => {
                if let Some(trailers) = frame.as_mut().and_then(Frame::trailers_mut) {
                    scrubber.headers(trailers);
                }
                let last = scrubber.finish();
                self.ending = Some(frame);
                last
            }
        };
        Poll::Ready(Some(Ok(Frame::data(scrubbed.into()))))
    }

    fn is_end_stream(&self) -> bool {
        self.scrubber.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        if self.scrubber.is_some() {
            SizeHint::new()
        } else {
            self.body.size_hint()
        }
    }
}
