//! Signs a request to AWS anew, with the user's keys, where the agent has signed it with stand-ins.

pub mod keys;

use std::time::SystemTime;

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PercentEncodingMode, SignableBody, SignableRequest, SigningSettings, UriPathNormalizationMode,
    sign,
};
use hyper::Request;
use hyper::header::{self, HeaderMap};

use super::{BoxError, Failure};

/// A body is held whole to be hashed, unless the client has stated its hash.
pub const MAX_BODY_BYTES: usize = 64 << 20;
const STATED_HASH: &str = "x-amz-content-sha256";
/// The signer writes these.
const REPLACED: [&str; 3] = ["authorization", "x-amz-date", "x-amz-security-token"];

/// What the client's own signature says.
pub struct Claim {
    pub region: String,
    pub service: String,
    signed_headers: Vec<String>,
}

/// A request that may be signed, and the keys for it as `keys` finds them.
pub struct Signing {
    pub claim: Claim,
    pub keys: String,
}

impl Claim {
    pub fn of(headers: &HeaderMap) -> Option<Self> {
        let fields = headers
            .get(header::AUTHORIZATION)?
            .to_str()
            .ok()?
            .strip_prefix("AWS4-HMAC-SHA256 ")?;
        let field = |name: &str| {
            fields
                .split(',')
                .find_map(|field| field.trim().strip_prefix(name))
        };
        let [_id, _date, region, service, _] =
            field("Credential=")?.split('/').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        // Each chunk of such a body has a signature of its own.
        if headers
            .get(STATED_HASH)
            .is_some_and(|hash| hash.as_bytes().starts_with(b"STREAMING-AWS4"))
        {
            return None;
        }
        Some(Self {
            region: region.into(),
            service: service.into(),
            signed_headers: field("SignedHeaders=")?
                .split(';')
                .map(Into::into)
                .collect(),
        })
    }
}

pub fn needs_body(headers: &HeaderMap) -> bool {
    !headers.contains_key(STATED_HASH)
}

impl Signing {
    /// `url` is the whole of the request's. `body` is empty unless `needs_body`.
    pub fn sign<B>(&self, request: &mut Request<B>, url: &str, body: &[u8]) -> Result<(), Failure> {
        self.try_to_sign(request, url, body)
            .map_err(|error| Failure::Malformed(format!("cannot sign the request: {error}")))
    }

    fn try_to_sign<B>(
        &self,
        request: &mut Request<B>,
        url: &str,
        body: &[u8],
    ) -> Result<(), BoxError> {
        let Claim {
            region,
            service,
            signed_headers,
        } = &self.claim;
        let mut parts = self.keys.split(' ');
        let (id, secret) = parts
            .next()
            .zip(parts.next())
            .ok_or("the keys are not whole")?;
        let identity =
            Credentials::new(id, secret, parts.next().map(Into::into), None, "chiton").into();
        let mut settings = SigningSettings::default();
        // S3 alone takes a path as it is written.
        if service == "s3" {
            settings.percent_encoding_mode = PercentEncodingMode::Single;
            settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        }
        let parameters = aws_sigv4::sign::v4::SigningParams::builder()
            .identity(&identity)
            .region(region)
            .name(service)
            .time(SystemTime::now())
            .settings(settings)
            .build()?;

        for name in REPLACED {
            request.headers_mut().remove(name);
        }
        let headers = request.headers();
        let body = match headers.get(STATED_HASH) {
            Some(hash) => SignableBody::Precomputed(hash.to_str()?.into()),
            None => SignableBody::Bytes(body),
        };
        let signed = headers
            .iter()
            .filter(|(name, _)| signed_headers.iter().any(|signed| signed == name.as_str()));
        let signed = signed.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let signable = SignableRequest::new(request.method().as_str(), url, signed, body)?;
        let (additions, _) = sign(signable, &parameters.into())?.into_parts();
        additions.apply_to_request_http1x(request);
        Ok(())
    }
}
