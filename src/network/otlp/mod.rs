//! Sends events from the store to a collector by OTLP/HTTP. The store is the queue, so the agent
//! never waits.

mod logs;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1::SendRequest;
use hyper::header::{
    CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER, USER_AGENT,
};
use hyper::{Request, Response, Uri};

use super::outbound::Outbound;
use super::trust::Trust;
use super::{BoxError, UpstreamProxies};
use crate::error::{Context, Error, Result};
use crate::event::{Host, SessionId, redact};
use crate::policy::Otlp;
use crate::sync::lock;
use crate::timeline::{PAGE, Store};

const REQUEST_TIME: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 4 << 20;
/// No more losses than this are reported at a time.
const MAX_LOSSES: usize = 10;
const SEND_EVERY: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// How long the end of a session waits for the last events to go. The next session sends the rest.
const LAST_TRY: Duration = Duration::from_secs(1);

/// Why a round of sending ended early.
pub enum SendError {
    /// Worth another try. Has the pause that the collector asked for, if it did.
    Temporary(String, Option<Duration>),
    /// The specification forbids another try. The events stay queued for when the cause is mended.
    Permanent(String),
}

pub struct Exporter {
    store: Arc<Store>,
    /// Names the collector in the store and in messages.
    pub name: String,
    url: Uri,
    headers: HeaderMap,
    upstream_proxies: UpstreamProxies,
    trust: Trust,
    connection: Option<SendRequest<Full<Bytes>>>,
    /// The most events in one request. It shrinks when the collector finds a request too large.
    batch: usize,
    /// What the collector would not take, and is not sent again.
    pub losses: Vec<String>,
}

/// Reads headers from a variable in the format of `OTEL_EXPORTER_OTLP_HEADERS`.
fn headers(variable: &str) -> Result<HeaderMap> {
    let list = std::env::var(variable).context(format_args!("otlp.headers_env: {variable}"))?;
    let header = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let value = percent_encoding::percent_decode_str(value.trim())
            .decode_utf8()
            .ok()?;
        crate::event::secrets::learn(&value);
        Some((
            HeaderName::try_from(name.trim()).ok()?,
            HeaderValue::from_str(&value).ok()?,
        ))
    };
    let headers: Option<HeaderMap> = list
        .split(',')
        .filter(|pair| !pair.trim().is_empty())
        .map(header)
        .collect();
    headers.ok_or_else(|| {
        Error::new(format!("{variable} is no list of headers")).hint("write NAME=VALUE,NAME=VALUE")
    })
}

fn retry_after(reply: &Response<Bytes>) -> Option<Duration> {
    let text = reply.headers().get(RETRY_AFTER)?.to_str().ok()?;
    let until = || {
        httpdate::parse_http_date(text)
            .ok()?
            .duration_since(SystemTime::now())
            .ok()
    };
    text.parse().ok().map(Duration::from_secs).or_else(until)
}

impl Exporter {
    /// None unless an endpoint is configured.
    pub fn new(settings: &Otlp, store: Arc<Store>) -> Result<Option<Self>> {
        let Some(endpoint) = &settings.endpoint else {
            return Ok(None);
        };
        let base = endpoint.trim_end_matches('/');
        let url = if base.ends_with("/v1/logs") {
            base.into()
        } else {
            format!("{base}/v1/logs")
        };
        let is_web = url.starts_with("http") && !url.contains(['@', '?', '#']);
        let parsed = Host::of_url(&url)
            .and(url.parse().ok())
            .filter(|_| is_web)
            .ok_or_else(|| {
                Error::new(format!(
                    "otlp.endpoint: `{}` is no collector's URL",
                    redact(endpoint)
                ))
                .hint("write one such as \"http://localhost:4318\"; a token goes in headers_env")
            })?;
        let headers = settings
            .headers_env
            .as_deref()
            .map(headers)
            .transpose()?
            .unwrap_or_default();
        let upstream_proxies = UpstreamProxies::from_environment()?;
        Ok(Some(Self {
            store,
            name: url,
            url: parsed,
            headers,
            upstream_proxies,
            trust: Trust::default(),
            connection: None,
            batch: PAGE,
            losses: Vec::new(),
        }))
    }

    async fn connect(&self) -> Result<SendRequest<Full<Bytes>>, BoxError> {
        let outbound = Outbound {
            overrides: &[],
            upstream_proxies: &self.upstream_proxies,
            trust: &self.trust,
        };
        outbound.connect(&self.url).await
    }

    async fn post(&mut self, body: Bytes) -> Result<Response<Bytes>, BoxError> {
        // The collector may have closed a connection that was kept.
        if let Some(kept) = self.connection.take()
            && let Ok(reply) = self.post_on(kept, body.clone()).await
        {
            return Ok(reply);
        }
        let fresh = self.connect().await?;
        self.post_on(fresh, body).await
    }

    async fn post_on(
        &mut self,
        mut connection: SendRequest<Full<Bytes>>,
        body: Bytes,
    ) -> Result<Response<Bytes>, BoxError> {
        let mut request = Request::post(self.url.path())
            .header(
                HOST,
                self.url
                    .authority()
                    .map_or("", |authority| authority.as_str()),
            )
            .header(CONTENT_TYPE, "application/x-protobuf")
            .header(USER_AGENT, concat!("chiton/", env!("CARGO_PKG_VERSION")))
            .body(Full::new(body))?;
        request.headers_mut().extend(self.headers.clone());
        connection.ready().await?;
        let (head, body) = connection.send_request(request).await?.into_parts();
        // The status counts even if the body cannot be read.
        let body = Limited::new(body, MAX_REPLY_BYTES)
            .collect()
            .await
            .map(|body| body.to_bytes())
            .unwrap_or_default();
        self.connection = Some(connection);
        Ok(Response::from_parts(head, body))
    }

    /// Sends one request. Returns the `seq` of the last event that needs no more sending.
    async fn send(&mut self, session: &SessionId, after: u64) -> Result<u64, SendError> {
        let unreadable = |error: Error| SendError::Temporary(error.cause, None);
        let records = self.store.records();
        let mut page = records.page_after(session, after).map_err(unreadable)?;
        for record in &mut page {
            records
                .fill_start(session, record, logs::MAX_BODY_CHARS)
                .map_err(unreadable)?;
        }
        let start = self.store.records().first(session).map_err(unreadable)?;
        let (body, taken) = logs::request(&start, &page[..page.len().min(self.batch)]);
        let Some(last) = page[..taken].last().and_then(|last| last["seq"].as_u64()) else {
            return Ok(i64::MAX as u64);
        };
        let reply = tokio::time::timeout(REQUEST_TIME, self.post(body.into())).await;
        let reply = reply
            .unwrap_or_else(|_| Err("no answer".into()))
            .map_err(|error| SendError::Temporary(format!("cannot be reached: {error}"), None))?;
        let answered = format!("answered {}", reply.status());
        let loss = match reply.status().as_u16() {
            200..300 => logs::rejection(reply.body()),
            429 | 502..=504 => return Err(SendError::Temporary(answered, retry_after(&reply))),
            413 if taken > 1 => {
                self.batch = taken / 2;
                return Ok(after);
            }
            400 | 413 => Some(answered),
            _ => return Err(SendError::Permanent(answered)),
        };
        if let Some(loss) = loss
            && self.losses.len() < MAX_LOSSES
        {
            let first = after + 1;
            self.losses.push(format!(
                "{loss} (events {first} to {last} of session {session})"
            ));
        }
        Ok(last)
    }

    /// Sends all that the collector lacks, unless another process is doing so.
    async fn catch_up(&mut self) -> Result<(), SendError> {
        let failed = |error: Error| SendError::Temporary(error.cause, None);
        let turn = SessionId(format!(
            "otlp-{:.16}",
            blake3::hash(self.name.as_bytes()).to_hex()
        ));
        let Some(_turn) = self.store.claim(&turn).map_err(failed)? else {
            return Err(SendError::Temporary(
                "is being sent to by another session".into(),
                Some(FIRST_BACKOFF / 5),
            ));
        };
        while let Some((session, after)) = self
            .store
            .shipments()
            .unshipped(Some(&self.name))
            .map_err(failed)?
            .into_iter()
            .next()
        {
            let sent = self.send(&session, after).await?;
            self.store
                .shipments()
                .set_shipped(&self.name, &session, sent)
                .map_err(failed)?;
        }
        Ok(())
    }

    fn runtime() -> Result<tokio::runtime::Runtime> {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .context("cannot start the exporter")
    }

    fn backoff(failures: u32) -> Duration {
        let jitter =
            crate::sync::random::<1>().map_or(1.0, |[byte]| 0.75 + f32::from(byte) / 512.0);
        FIRST_BACKOFF
            .saturating_mul(1 << failures.min(16))
            .min(MAX_BACKOFF)
            .mul_f32(jitter)
    }

    /// Catches up now, with a few tries.
    pub fn ship(&mut self) -> Result<()> {
        const TRIES: u32 = 4;
        let runtime = Self::runtime()?;
        for failures in 0.. {
            match runtime.block_on(self.catch_up()) {
                Ok(()) => break,
                Err(SendError::Temporary(_, pause))
                    if failures + 1 < TRIES && pause.is_none_or(|pause| pause <= MAX_BACKOFF) =>
                {
                    std::thread::sleep(pause.unwrap_or_else(|| Self::backoff(failures)));
                }
                Err(SendError::Temporary(why, _) | SendError::Permanent(why)) => {
                    return Err(behind(&self.name, &why));
                }
            }
        }
        Ok(())
    }

    /// Streams a session's events, and those that earlier ones left, until `Streaming::finish`.
    pub fn stream(self, session: &SessionId) -> Result<Streaming> {
        self.store.shipments().set_shipped(&self.name, session, 0)?;
        let runtime = Self::runtime()?;
        let (end, ended) = channel();
        let (done, finished) = channel();
        let streaming = Streaming {
            name: self.name.clone(),
            end,
            finished,
            progress: Arc::default(),
            is_paused_long: Arc::default(),
        };
        let progress = streaming.progress.clone();
        let is_paused_long = streaming.is_paused_long.clone();
        std::thread::spawn(move || {
            if self.send_until_end(&runtime, &ended, &progress, &is_paused_long) {
                let _ = done.send(());
            }
        });
        Ok(streaming)
    }

    /// Sends in rounds, and once more after the session has `ended`. Returns whether everything was
    /// sent.
    fn send_until_end(
        mut self,
        runtime: &tokio::runtime::Runtime,
        ended: &Receiver<()>,
        progress: &Mutex<Progress>,
        is_paused_long: &AtomicBool,
    ) -> bool {
        let mut failures = 0;
        let mut is_last = false;
        loop {
            let outcome = runtime.block_on(self.catch_up());
            let mut progress = lock(progress);
            progress.losses.append(&mut self.losses);
            // A pause that the collector asked for is kept in full. Any other ends with the
            // session.
            let (pause, is_required) = match outcome {
                Ok(()) if is_last => return true,
                Ok(()) => {
                    failures = 0;
                    progress.trouble = None;
                    (SEND_EVERY, false)
                }
                Err(SendError::Permanent(why)) => {
                    progress.trouble = Some(why);
                    return false;
                }
                Err(SendError::Temporary(why, asked_for)) => {
                    let pause = asked_for.unwrap_or_else(|| Self::backoff(failures));
                    failures += 1;
                    progress.trouble = Some(why);
                    (pause, asked_for.is_some())
                }
            };
            drop(progress);
            is_paused_long.store(is_required && pause > LAST_TRY, SeqCst);
            let wait_for_end = if is_required {
                std::thread::sleep(pause);
                Duration::ZERO
            } else if is_last {
                return false;
            } else {
                pause
            };
            is_last |= ended.recv_timeout(wait_for_end) != Err(RecvTimeoutError::Timeout);
        }
    }
}

fn behind(name: &str, why: &str) -> Error {
    Error::new(format!("the collector at {name} {why}"))
        .hint("nothing is lost: the next session, or `chiton ship`, sends the rest")
}

#[derive(Default)]
struct Progress {
    trouble: Option<String>,
    losses: Vec<String>,
}

pub struct Streaming {
    name: String,
    end: Sender<()>,
    finished: Receiver<()>,
    progress: Arc<Mutex<Progress>>,
    /// Whether the collector has asked for a longer pause than a last try could wait.
    is_paused_long: Arc<AtomicBool>,
}

impl Streaming {
    /// Returns what the user should know.
    pub fn finish(self) -> Vec<Error> {
        let _ = self.end.send(());
        let is_done =
            !self.is_paused_long.load(SeqCst) && self.finished.recv_timeout(LAST_TRY).is_ok();
        let Progress { trouble, losses } = std::mem::take(&mut *lock(&self.progress));
        let mut errors: Vec<_> = losses.iter().map(|loss| lost(&self.name, loss)).collect();
        if !is_done {
            let why = trouble
                .as_deref()
                .unwrap_or("has not taken every event yet");
            errors.push(behind(&self.name, why));
        }
        errors
    }
}

pub fn lost(name: &str, loss: &str) -> Error {
    Error::new(format!("the collector at {name} {loss}"))
        .hint("they are not sent again; `chiton export` has them")
}
