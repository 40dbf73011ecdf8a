//! An HTTP connection to a server, on which the proxy sends the agent's requests.

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper::{Request, Response, Uri};
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::body::Counted;
use super::company::Gateway;
use super::dial::{Place, Upstream};
use super::meter::until_cut;
use super::{Client, Failure};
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

#[derive(Clone)]
pub struct Link {
    pub target: Target,
    pub place: Place,
    pub flow: Arc<Flow>,
    sender: Sender,
    /// The company's proxy, where that takes each request by its full URL.
    gateway: Option<Gateway>,
}

impl Client {
    /// For a host that has been admitted, over `upstream` or else a new connection.
    pub async fn link(
        &self,
        target: Target,
        call: Option<CallId>,
        upstream: Option<Upstream>,
        offer_h2: bool,
    ) -> Result<Link, Failure> {
        let proxy = &self.proxy;
        let host = &target.host;
        let gateway = proxy
            .company
            .gateway(host, true)
            .filter(|gateway| upstream.is_none() && !target.is_tls && gateway.speaks_http());
        let Upstream {
            stream,
            flow,
            place,
        } = match (upstream, gateway) {
            (Some(upstream), _) => upstream,
            (None, Some(gateway)) => self.watched(
                gateway.connect(&proxy.trust).await?,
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
        let stream = TokioIo::new(stream);
        let broken = |error| Failure::Unreachable(format!("{host}: {error}"));
        let sender = if is_h2 {
            // hyper moves the connection into tasks of its own, which must end at a cut too.
            let (sender, connection) = http2::handshake(UntilCut(flow.clone()), stream)
                .await
                .map_err(broken)?;
            tokio::spawn(until_cut(flow.clone(), connection));
            Sender::Http2(sender)
        } else {
            let mut builder = http1::Builder::new();
            let (sender, connection) = builder
                .preserve_header_case(true)
                .title_case_headers(true)
                .handshake(stream)
                .await
                .map_err(broken)?;
            tokio::spawn(until_cut(flow.clone(), connection.with_upgrades()));
            Sender::Http1(Arc::new(sender.into()))
        };
        Ok(Link {
            gateway: gateway.cloned(),
            target,
            place,
            flow,
            sender,
        })
    }
}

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
        !*self.flow.cut.borrow()
            && match &self.sender {
                Sender::Http1(sender) => sender.lock().await.ready().await.is_ok(),
                Sender::Http2(sender) => !sender.is_closed(),
            }
    }

    /// The URI of `request` is a path.
    pub async fn send(
        &self,
        mut request: Request<Counted>,
    ) -> Result<Response<Incoming>, super::body::Fault> {
        let origin = self.target.origin();
        if self.is_h2() || self.gateway.is_some() {
            *request.uri_mut() = format!("{origin}{}", request.uri()).parse::<Uri>()?;
        }
        let headers = request.headers_mut();
        headers.extend(
            self.gateway
                .as_ref()
                .and_then(Gateway::authorization)
                .map(|value| (PROXY_AUTHORIZATION, value)),
        );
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
