//! Upstream proxies: those that the user's `HTTPS_PROXY` and similar variables name, as in a
//! company.
//!
//! If one fails, the connection fails. chiton never falls back to a direct one.

use http_body_util::Empty;
use hyper::body::Bytes;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio_socks::tcp::Socks5Stream;

use super::trust::Trust;
use super::{BoxError, Failure, Stream, dial};
use crate::error::{Error, Result};
use crate::event::Host;

const ANSWER_TIME: std::time::Duration = std::time::Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
enum Protocol {
    Http,
    Https,
    Socks,
}

#[derive(Clone)]
pub struct UpstreamProxy {
    host: Host,
    protocol: Protocol,
    settings: Intercept,
}

pub struct UpstreamProxies {
    for_tunnels: Option<UpstreamProxy>,
    for_plain_http: Option<UpstreamProxy>,
    /// Intercepts whatever `NO_PROXY` does not name.
    unless_excepted: Matcher,
}

/// The lower-case spelling wins, as it does for curl.
fn variable(name: &str) -> Option<String> {
    [name.to_lowercase(), name.into()]
        .iter()
        .filter_map(|name| std::env::var(name).ok())
        .find(|value| !value.is_empty())
}

impl UpstreamProxies {
    pub fn from_environment() -> Result<Self> {
        let https = UpstreamProxy::from_variable("HTTPS_PROXY")?;
        let all = UpstreamProxy::from_variable("ALL_PROXY")?;
        let http = UpstreamProxy::from_variable("HTTP_PROXY")?;
        let exceptions = variable("NO_PROXY").unwrap_or_default();
        Ok(Self {
            for_plain_http: http.clone().or(all.clone()).or(https.clone()),
            for_tunnels: https.or(all).or(http),
            unless_excepted: Matcher::builder().all("http://any").no(exceptions).build(),
        })
    }

    pub fn hosts(&self) -> Vec<Host> {
        self.for_tunnels
            .iter()
            .chain(&self.for_plain_http)
            .map(|proxy| proxy.host.clone())
            .collect()
    }

    /// None if the host is to be reached directly.
    pub(super) fn for_host(&self, host: &Host, is_plain_http: bool) -> Option<&UpstreamProxy> {
        let proxy = if is_plain_http {
            &self.for_plain_http
        } else {
            &self.for_tunnels
        };
        proxy.as_ref().filter(|_| !self.is_excepted(host))
    }

    fn is_excepted(&self, host: &Host) -> bool {
        let url = format!("http://{host}/").parse();
        host.is_loopback() || url.is_ok_and(|url| self.unless_excepted.intercept(&url).is_none())
    }
}

impl UpstreamProxy {
    fn from_variable(name: &str) -> Result<Option<Self>> {
        let Some(url) = variable(name) else {
            return Ok(None);
        };
        match Self::parse(&url) {
            Some(proxy) => Ok(Some(proxy)),
            None => Err(
                Error::new(format!("{name} names no proxy that chiton can use"))
                    .hint("write http://, https:// or socks5://, then [USER:PASSWORD@]HOST:PORT"),
            ),
        }
    }

    fn parse(url: &str) -> Option<Self> {
        let settings = Matcher::builder()
            .all(url)
            .build()
            .intercept(&"http://any/".parse().ok()?)?;
        let (protocol, usual_port) = match settings.uri().scheme_str()? {
            "http" => (Protocol::Http, 80),
            "https" => (Protocol::Https, 443),
            "socks5" | "socks5h" => (Protocol::Socks, 1080),
            _ => return None,
        };
        let (name, port) = Host::split_port(settings.uri().authority()?.as_str())?;
        Some(Self {
            host: Host::new(name, port.unwrap_or(usual_port))?,
            protocol,
            settings,
        })
    }

    /// Whether it takes plain requests for full URLs. Many refuse a tunnel to port 80.
    pub fn speaks_http(&self) -> bool {
        self.protocol != Protocol::Socks
    }

    pub fn authorization(&self) -> Option<HeaderValue> {
        self.settings.basic_auth().cloned()
    }

    fn failure(&self, error: impl std::fmt::Display) -> Failure {
        Failure::Unreachable(format!("the proxy at {} failed: {error}", self.host))
    }

    pub(super) async fn connect(&self, trust: &Trust) -> Result<Stream, Failure> {
        let found = tokio::net::lookup_host((self.host.name(), self.host.port())).await;
        let addresses: Vec<_> = found.map_err(|error| self.failure(error))?.collect();
        let stream = Box::new(
            dial::connect(&addresses)
                .await
                .map_err(|error| self.failure(error))?,
        );
        match self.protocol {
            Protocol::Https => trust
                .connect(&self.host, stream, false)
                .await
                .map(|(stream, _)| stream),
            _ => Ok(stream),
        }
    }

    pub(super) async fn tunnel(&self, host: &Host, trust: &Trust) -> Result<Stream, Failure> {
        let stream = self.connect(trust).await?;
        match tokio::time::timeout(ANSWER_TIME, self.request_tunnel(host, stream)).await {
            Ok(opened) => opened.map_err(|error| self.failure(error)),
            Err(_) => Err(self.failure("it does not answer")),
        }
    }

    async fn request_tunnel(&self, host: &Host, stream: Stream) -> Result<Stream, BoxError> {
        if self.protocol == Protocol::Socks {
            let target = (host.name(), host.port());
            return Ok(Box::new(match self.settings.raw_auth() {
                Some((user, password)) => {
                    Socks5Stream::connect_with_password_and_socket(stream, target, user, password)
                        .await?
                }
                None => Socks5Stream::connect_with_socket(stream, target).await?,
            }));
        }
        let mut request = hyper::Request::connect(host.to_string())
            .header(HOST, host.to_string())
            .body(Empty::<Bytes>::new())?;
        if let Some(value) = self.authorization() {
            request.headers_mut().insert(PROXY_AUTHORIZATION, value);
        }
        let mut builder = hyper::client::conn::http1::Builder::new();
        let (mut sender, connection) = builder
            .title_case_headers(true)
            .handshake(TokioIo::new(stream))
            .await?;
        tokio::spawn(connection.with_upgrades());
        let response = sender.send_request(request).await?;
        if !response.status().is_success() {
            return Err(format!("it answered {} for {host}", response.status()).into());
        }
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
    }
}
