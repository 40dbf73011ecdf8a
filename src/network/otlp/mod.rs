//! Sends events from the store to a collector by OTLP/HTTP. The store is the queue, so the agent never waits.

mod logs;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{
    CONTENT_TYPE, HOST, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER, USER_AGENT,
};
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;

use super::body::Fault;
use super::trust::Trust;
use super::{Company, Stream, dial};
use crate::error::{Context, Error, Result};
use crate::event::{Host, SessionId, redact};
use crate::policy::Otlp;
use crate::sync::lock;
use crate::timeline::{PAGE, Store};

const REQUEST_TIME: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: usize = 4 << 20;
const SEND_EVERY: Duration = Duration::from_secs(1);
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// What is not sent by then, the next session sends.
const LAST_TRY: Duration = Duration::from_secs(1);

/// Why a round of sending ended early.
pub enum Setback {
    /// With the pause that the collector asked for.
    ForNow(String, Option<Duration>),
    /// The specification forbids another try. The events stay queued for when the cause is mended.
    ForGood(String),
}

pub struct Exporter {
    store: Arc<Store>,
    /// Names the collector in the store and in messages.
    pub name: String,
    url: Uri,
    host: Host,
    headers: HeaderMap,
    company: Company,
    trust: Trust,
    connection: Option<SendRequest<Full<Bytes>>>,
    batch: usize,
    /// What the collector would not take, and is not sent again.
    pub losses: Vec<String>,
}

/// As in `OTEL_EXPORTER_OTLP_HEADERS`.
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

fn pause_in(reply: &Response<Bytes>) -> Option<Duration> {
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
        let (host, parsed) = Host::of_url(&url)
            .zip(url.parse().ok())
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
        let company = Company::from_environment()?;
        let (trust, connection, losses) = Default::default();
        Ok(Some(Self {
            store,
            name: url,
            url: parsed,
            host,
            headers,
            company,
            trust,
            connection,
            batch: PAGE,
            losses,
        }))
    }

    async fn connect(&self) -> Result<SendRequest<Full<Bytes>>, Fault> {
        let mut stream: Stream = match self.company.gateway(&self.host, false) {
            Some(gateway) => gateway
                .tunnel(&self.host, &self.trust)
                .await
                .map_err(|failure| failure.reason())?,
            None => {
                let name = if self.host.name() == "127.0.0.1" {
                    self.url.host().unwrap_or_default()
                } else {
                    self.host.name()
                };
                let found =
                    tokio::net::lookup_host((name.trim_matches(['[', ']']), self.host.port()))
                        .await?;
                Box::new(dial::connect(&found.collect::<Vec<_>>()).await?)
            }
        };
        if self.url.scheme_str() == Some("https") {
            stream = self
                .trust
                .connect(&self.host, stream, false)
                .await
                .map_err(|failure| failure.reason())?
                .0;
        }
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }

    async fn post(&mut self, body: Bytes) -> Result<Response<Bytes>, Fault> {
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
    ) -> Result<Response<Bytes>, Fault> {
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
        // Its status is the answer, whatever becomes of the rest.
        let body = Limited::new(body, MAX_REPLY_BYTES)
            .collect()
            .await
            .map(|body| body.to_bytes())
            .unwrap_or_default();
        self.connection = Some(connection);
        Ok(Response::from_parts(head, body))
    }

    /// Sends one request. Returns the `seq` up to which the session is then dealt with.
    async fn send(&mut self, session: &SessionId, after: u64) -> Result<u64, Setback> {
        let unreadable = |error: Error| Setback::ForNow(error.cause, None);
        let page = self
            .store
            .records()
            .page_after(session, after)
            .map_err(unreadable)?;
        let start = self.store.records().first(session).map_err(unreadable)?;
        let (body, taken) = logs::request(&start, &page[..page.len().min(self.batch)]);
        let Some(last) = page[..taken].last().and_then(|last| last["seq"].as_u64()) else {
            return Ok(i64::MAX as u64);
        };
        let reply = tokio::time::timeout(REQUEST_TIME, self.post(body.into())).await;
        let reply = reply
            .unwrap_or_else(|_| Err("no answer".into()))
            .map_err(|fault| Setback::ForNow(format!("cannot be reached: {fault}"), None))?;
        let answered = format!("answered {}", reply.status());
        let loss = match reply.status().as_u16() {
            200..300 => logs::rejection(reply.body()),
            429 | 502..=504 => return Err(Setback::ForNow(answered, pause_in(&reply))),
            413 if taken > 1 => {
                self.batch = taken / 2;
                return Ok(after);
            }
            400 | 413 => Some(answered),
            _ => return Err(Setback::ForGood(answered)),
        };
        self.losses
            .extend(loss.filter(|_| self.losses.len() < 10).map(|loss| {
                format!(
                    "{loss} (events {} to {last} of session {session})",
                    after + 1
                )
            }));
        Ok(last)
    }

    /// Sends all that the collector lacks, unless another process is doing so.
    async fn catch_up(&mut self) -> Result<(), Setback> {
        let failed = |error: Error| Setback::ForNow(error.cause, None);
        let turn = SessionId(format!(
            "otlp-{:.16}",
            blake3::hash(self.name.as_bytes()).to_hex()
        ));
        let Some(_turn) = self.store.claim(&turn).map_err(failed)? else {
            return Err(Setback::ForNow(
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
                Err(Setback::ForNow(_, pause))
                    if failures + 1 < TRIES && pause.is_none_or(|pause| pause <= MAX_BACKOFF) =>
                {
                    std::thread::sleep(pause.unwrap_or_else(|| Self::backoff(failures)));
                }
                Err(Setback::ForNow(why, _) | Setback::ForGood(why)) => {
                    return Err(behind(&self.name, &why));
                }
            }
        }
        Ok(())
    }

    /// Streams a session's events, and those that earlier ones left, until `Streaming::finish`.
    pub fn stream(mut self, session: &SessionId) -> Result<Streaming> {
        self.store.shipments().set_shipped(&self.name, session, 0)?;
        let runtime = Self::runtime()?;
        let (end, ended) = channel();
        let (done, finished) = channel();
        let streaming = Streaming {
            name: self.name.clone(),
            end,
            finished,
            news: Arc::default(),
            is_held_up: Arc::default(),
        };
        let news = streaming.news.clone();
        let is_held_up = streaming.is_held_up.clone();
        std::thread::spawn(move || {
            let mut failures = 0;
            let mut is_last = false;
            loop {
                let outcome = runtime.block_on(self.catch_up());
                let mut news = lock(&news);
                news.losses.append(&mut self.losses);
                let (pause, must_wait) = match outcome {
                    Ok(()) if is_last => return done.send(()).unwrap_or_default(),
                    Ok(()) => {
                        failures = 0;
                        news.trouble = None;
                        (SEND_EVERY, false)
                    }
                    Err(Setback::ForGood(why)) => return news.trouble = Some(why),
                    Err(Setback::ForNow(why, pause)) => {
                        failures += 1;
                        news.trouble = Some(why);
                        (
                            pause.unwrap_or_else(|| Self::backoff(failures - 1)),
                            pause.is_some(),
                        )
                    }
                };
                drop(news);
                is_held_up.store(pause > LAST_TRY && must_wait, SeqCst);
                if must_wait {
                    std::thread::sleep(pause);
                } else if is_last {
                    return;
                }
                is_last |= ended.recv_timeout(if must_wait { Duration::ZERO } else { pause })
                    != Err(RecvTimeoutError::Timeout);
            }
        });
        Ok(streaming)
    }
}

fn behind(name: &str, why: &str) -> Error {
    Error::new(format!("the collector at {name} {why}"))
        .hint("nothing is lost: the next session, or `chiton ship`, sends the rest")
}

#[derive(Default)]
struct News {
    trouble: Option<String>,
    losses: Vec<String>,
}

pub struct Streaming {
    name: String,
    end: Sender<()>,
    finished: Receiver<()>,
    news: Arc<Mutex<News>>,
    /// Whether the collector has asked for a longer pause than a last try could wait.
    is_held_up: Arc<AtomicBool>,
}

impl Streaming {
    /// Returns what the user should know.
    pub fn finish(self) -> Vec<Error> {
        let _ = self.end.send(());
        let is_done = !self.is_held_up.load(SeqCst) && self.finished.recv_timeout(LAST_TRY).is_ok();
        let News { trouble, losses } = std::mem::take(&mut *lock(&self.news));
        let losses = losses.into_iter().map(|loss| lost(&self.name, &loss));
        losses
            .chain((!is_done).then(|| {
                behind(
                    &self.name,
                    trouble
                        .as_deref()
                        .unwrap_or("has not taken every event yet"),
                )
            }))
            .collect()
    }
}

pub fn lost(name: &str, loss: &str) -> Error {
    Error::new(format!("the collector at {name} {loss}"))
        .hint("they are not sent again; `chiton export` has them")
}
