//! The proxies that chiton itself was told to use. What is meant for one never goes round it.

use http_body_util::Empty;
use hyper::body::Bytes;
use hyper::header::{HOST, HeaderValue, PROXY_AUTHORIZATION};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use tokio_socks::tcp::Socks5Stream;

use super::trust::Trust;
use super::{Failure, Stream, dial};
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
pub struct Gateway {
    host: Host,
    protocol: Protocol,
    settings: Intercept,
}

pub struct Company {
    for_tunnels: Option<Gateway>,
    for_plain_http: Option<Gateway>,
    /// Intercepts whatever `NO_PROXY` does not name.
    unless_excepted: Matcher,
}

fn variable(name: &str) -> Option<String> {
    [name.to_lowercase(), name.into()]
        .iter()
        .filter_map(|name| std::env::var(name).ok())
        .find(|value| !value.is_empty())
}

impl Company {
    pub fn from_environment() -> Result<Self> {
        let [https, all, http] = ["HTTPS_PROXY", "ALL_PROXY", "HTTP_PROXY"].map(|name| {
            let unusable = || {
                Error::new(format!("{name} names no proxy that chiton can use"))
                    .hint("write http://, https:// or socks5://, then [USER:PASSWORD@]HOST:PORT")
            };
            variable(name)
                .map(|url| Gateway::parse(&url).ok_or_else(unusable))
                .transpose()
        });
        let https = https?;
        let all = all?;
        let http = http?;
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
            .map(|gateway| gateway.host.clone())
            .collect()
    }

    pub(super) fn gateway(&self, host: &Host, is_plain_http: bool) -> Option<&Gateway> {
        let is_excepted = || {
            host.is_loopback()
                || format!("http://{host}/")
                    .parse()
                    .is_ok_and(|url| self.unless_excepted.intercept(&url).is_none())
        };
        if is_plain_http {
            &self.for_plain_http
        } else {
            &self.for_tunnels
        }
        .as_ref()
        .filter(|_| !is_excepted())
    }
}

impl Gateway {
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
        let opened =
            tokio::time::timeout(ANSWER_TIME, self.ask_for(host, self.connect(trust).await?)).await;
        opened
            .unwrap_or_else(|_| Err("it does not answer".into()))
            .map_err(|error| self.failure(error))
    }

    async fn ask_for(&self, host: &Host, stream: Stream) -> Result<Stream, super::body::Fault> {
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
        request.headers_mut().extend(
            self.authorization()
                .map(|value| (PROXY_AUTHORIZATION, value)),
        );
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
