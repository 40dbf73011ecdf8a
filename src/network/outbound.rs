//! Requests that chiton makes by itself, which no guard judges.

use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response, Uri};
use hyper_util::rt::TokioIo;

use super::dial::{self, Override};
use super::trust::Trust;
use super::{BoxError, Stream, UpstreamProxies};
use crate::event::Host;

const REQUEST_TIME: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: usize = 1 << 20;

#[derive(Clone, Copy)]
pub struct Outbound<'a> {
    pub overrides: &'a [Override],
    pub upstream_proxies: &'a UpstreamProxies,
    pub trust: &'a Trust,
}

impl Outbound<'_> {
    pub async fn connect(self, url: &Uri) -> Result<SendRequest<Full<Bytes>>, BoxError> {
        let host = Host::of_url(&url.to_string()).ok_or("it is no http or https URL")?;
        let fixed = self
            .overrides
            .iter()
            .find_map(|fixed| fixed.address_of(&host));
        let mut stream: Stream = match (self.upstream_proxies.for_host(&host, false), fixed) {
            (Some(upstream_proxy), _) => {
                let tunnel = upstream_proxy.tunnel(&host, self.trust).await;
                tunnel.map_err(|failure| failure.reason())?
            }
            (None, Some(address)) => Box::new(dial::connect(&[address]).await?),
            (None, None) => {
                // As it was written, since `Host` has one name for all of loopback.
                let name = url.host().unwrap_or_default().trim_matches(['[', ']']);
                let found: Vec<_> = tokio::net::lookup_host((name, host.port()))
                    .await?
                    .collect();
                Box::new(dial::connect(&found).await?)
            }
        };
        if url.scheme_str() == Some("https") {
            let secured = self.trust.connect(&host, stream, false).await;
            stream = secured.map_err(|failure| failure.reason())?.0;
        }
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(sender)
    }

    /// Sends one small request, whose URI is a whole URL, and reads all of the reply.
    pub async fn fetch(self, mut request: Request<Bytes>) -> Result<Response<Bytes>, BoxError> {
        let url = request.uri().clone();
        *request.uri_mut() = url
            .path_and_query()
            .map_or("/", |path| path.as_str())
            .parse()?;
        let headers = request.headers_mut();
        let authority = url.authority().map_or("", |authority| authority.as_str());
        headers.insert(header::HOST, authority.parse()?);
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        for name in [
            header::CONTENT_LENGTH,
            header::TRANSFER_ENCODING,
            header::EXPECT,
        ] {
            headers.remove(name);
        }
        let exchange = async {
            let mut connection = self.connect(&url).await?;
            let (head, body) = connection
                .send_request(request.map(Full::new))
                .await?
                .into_parts();
            let body = Limited::new(body, MAX_REPLY_BYTES).collect().await?;
            Ok(Response::from_parts(head, body.to_bytes()))
        };
        tokio::time::timeout(REQUEST_TIME, exchange)
            .await
            .unwrap_or_else(|_| Err("no answer".into()))
    }
}
