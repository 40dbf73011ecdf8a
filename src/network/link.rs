//! The proxy's connections to servers, and HTTP on top of them. A `Link` is one that takes
//! requests.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::body::Counted;
use super::dial::{Place, Upstream};
use super::meter::until_cut;
use super::upstream_proxy::UpstreamProxy;
use super::vetting::VettedStream;
use super::{BoxError, Client, Failure, Stream};
use crate::event::{CallId, Host};
use crate::gate::Flow;

#[derive(Clone, PartialEq)]
pub struct Target {
    pub host: Host,
    pub is_tls: bool,
}

impl Target {
    /// The start of a URL, with no port where that is the usual one.
    pub fn origin(&self) -> String {
        let (scheme, usual) = if self.is_tls {
            ("https", ":443")
        } else {
            ("http", ":80")
        };
        let host = self.host.to_string();
        format!("{scheme}://{}", host.strip_suffix(usual).unwrap_or(&host))
    }
}

#[derive(Clone)]
enum Sender {
    Http1(Arc<tokio::sync::Mutex<http1::SendRequest<Counted>>>),
    Http2(http2::SendRequest<Counted>),
}

impl Sender {
    /// Shakes hands, and runs the connection until it ends or the gate cuts it.
    async fn start(stream: Stream, is_h2: bool, flow: Arc<Flow>) -> hyper::Result<Self> {
        let stream = TokioIo::new(stream);
        if is_h2 {
            let (sender, connection) = http2::handshake(UntilCut(flow.clone()), stream).await?;
            tokio::spawn(until_cut(flow, connection));
            return Ok(Self::Http2(sender));
        }
        let (sender, connection) = http1::Builder::new()
            .preserve_header_case(true)
            .title_case_headers(true)
            .handshake(stream)
            .await?;
        tokio::spawn(until_cut(flow, connection.with_upgrades()));
        Ok(Self::Http1(Arc::new(sender.into())))
    }
}

#[derive(Clone)]
pub struct Link {
    pub target: Target,
    pub place: Place,
    pub flow: Arc<Flow>,
    sender: Sender,
    /// Set if the link leads to an upstream proxy, which takes each request by its full URL.
    upstream_proxy: Option<UpstreamProxy>,
}

impl Client {
    /// Connects to an admitted host, through the upstream proxy if there is one.
    pub async fn reach(&self, host: &Host, call: Option<CallId>) -> Result<Upstream, Failure> {
        let reached = match self.proxy.upstream_proxies.for_host(host, false) {
            Some(upstream_proxy) => {
                let tunnel = upstream_proxy.tunnel(host, &self.proxy.trust).await;
                tunnel.map(|stream| (stream, Place::OtherMachine))
            }
            None => self.reach_directly(host).await,
        };
        let (stream, place) =
            reached.inspect_err(|failure| self.note_unreachable(host, call, failure))?;
        Ok(self.register(stream, place, host, call))
    }

    fn note_unreachable(&self, host: &Host, call: Option<CallId>, failure: &Failure) {
        let network = &self.proxy.gate.network;
        network.note_unreachable(&self.origin, call, host, &failure.reason());
    }

    /// Registers a new connection with the gate, which can then count, hold and cut it.
    fn register(
        &self,
        stream: Stream,
        place: Place,
        host: &Host,
        call: Option<CallId>,
    ) -> Upstream {
        let flow = self.proxy.gate.flows.open(call, host, &self.origin, None);
        Upstream {
            stream: Box::new(VettedStream::new(
                stream,
                self.proxy.gate.clone(),
                flow.clone(),
            )),
            place,
            flow,
        }
    }

    /// Starts HTTP with an admitted host, over `upstream` or else a new connection.
    pub async fn link(
        &self,
        target: Target,
        call: Option<CallId>,
        upstream: Option<Upstream>,
        offer_h2: bool,
    ) -> Result<Link, Failure> {
        let proxy = &self.proxy;
        let host = &target.host;
        let upstream_proxy = proxy
            .upstream_proxies
            .for_host(host, true)
            .filter(|via| upstream.is_none() && !target.is_tls && via.speaks_http());
        let Upstream {
            stream,
            flow,
            place,
        } = match (upstream, upstream_proxy) {
            (Some(upstream), _) => upstream,
            (None, Some(upstream_proxy)) => self.register(
                upstream_proxy
                    .connect(&proxy.trust)
                    .await
                    .inspect_err(|failure| self.note_unreachable(host, call, failure))?,
                Place::OtherMachine,
                host,
                call,
            ),
            (None, None) => self.reach(host, call).await?,
        };
        let (stream, is_h2) = if target.is_tls {
            proxy
                .trust
                .connect(host, stream, offer_h2)
                .await
                .inspect_err(|failure| {
                    self.refuse(format!("use TLS with {host}"), &failure.reason());
                })?
        } else {
            (stream, false)
        };
        let sender = Sender::start(stream, is_h2, flow.clone())
            .await
            .map_err(|error| Failure::Unreachable(format!("{host}: {error}")))?;
        Ok(Link {
            upstream_proxy: upstream_proxy.cloned(),
            target,
            place,
            flow,
            sender,
        })
    }
}

/// Runs the tasks that hyper starts for HTTP/2, so that they too end when the gate cuts the
/// connection.
#[derive(Clone)]
struct UntilCut(Arc<Flow>);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for UntilCut {
    fn execute(&self, work: F) {
        TokioExecutor::new().execute(until_cut(self.0.clone(), work));
    }
}

impl Link {
    pub fn is_h2(&self) -> bool {
        matches!(self.sender, Sender::Http2(_))
    }

    /// False once the server has closed it, or the gate has cut it.
    pub async fn is_ready(&self) -> bool {
        if *self.flow.cut.borrow() {
            return false;
        }
        match &self.sender {
            Sender::Http1(sender) => sender.lock().await.ready().await.is_ok(),
            Sender::Http2(sender) => !sender.is_closed(),
        }
    }

    /// The URI of `request` is a path.
    pub async fn send(
        &self,
        mut request: Request<Counted>,
    ) -> Result<Response<Incoming>, BoxError> {
        let origin = self.target.origin();
        if self.is_h2() || self.upstream_proxy.is_some() {
            *request.uri_mut() = format!("{origin}{}", request.uri()).parse::<Uri>()?;
        }
        let headers = request.headers_mut();
        if let Some(upstream_proxy) = &self.upstream_proxy
            && let Some(value) = upstream_proxy.authorization()
        {
            headers.insert(PROXY_AUTHORIZATION, value);
        }
        Ok(match &self.sender {
            Sender::Http1(sender) => {
                headers
                    .entry(HOST)
                    .or_insert(origin.rsplit('/').next().unwrap_or_default().parse()?);
                let response = sender.lock().await.send_request(request);
                response.await?
            }
            Sender::Http2(sender) => sender.clone().send_request(request).await?,
        })
    }
}
