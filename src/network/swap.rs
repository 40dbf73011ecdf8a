//! Puts the real value of a credential in a request, in place of its stand-in.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderName, HeaderValue};
use hyper::{Request, Response};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::aws::{Claim, Signing};
use super::dial::Place;
use super::link::Link;
use super::scrub::Scrubber;
use super::vault::{Loan, secrets_in};
use super::{Client, Failure};
use crate::event::{Body, HttpRequest};
use crate::gate::logins::{LentLogin, Meaning};
use crate::policy::aws::AwsScope;
use crate::policy::credentials::{Credential, STAND_IN_END, Source};

/// A value goes only in a header or parameter with one of these words in its name. A server may
/// store or show any other.
const CARRIERS: [&str; 4] = ["auth", "key", "token", "secret"];
const IN_QUERY: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

fn is_carrier(name: &str) -> bool {
    let name = name.to_lowercase();
    CARRIERS.iter().any(|word| name.contains(word)) && !name.contains("idempotency")
}

/// What a reply from a credential's host is cleaned with.
pub struct Swapped {
    scrubber: Scrubber,
    /// Whether a real value went out in the request.
    has_value: bool,
    /// Set if the request has yet to be signed.
    pub signing: Option<Signing>,
}

impl Client {
    /// `readings` are the request under each method that the server might take it for. Returns None
    /// for a host that no credential names.
    pub async fn swap<B>(
        &self,
        request: &mut Request<B>,
        readings: &[HttpRequest],
        link: &Link,
    ) -> Result<Option<Swapped>, Failure> {
        let loans: Vec<_> = self
            .proxy
            .vault
            .loans
            .iter()
            .filter(|loan| loan.credential.goes_to(&link.target.host))
            .collect();
        let logins = self.proxy.gate.copies.logins.0.iter();
        let logins: Vec<_> = logins
            .filter(|lent| lent.credential.goes_to(&link.target.host))
            .collect();
        if loans.is_empty() && logins.is_empty() {
            return Ok(None);
        }
        let mut swapped = Swapped {
            scrubber: Scrubber::default(),
            has_value: false,
            signing: None,
        };
        for loan in &loans {
            let is_used = carries(request, &loan.stand_in);
            if is_used && let Source::Aws(scope) = &loan.credential.source {
                let claim = self.claim_within(scope, request, link)?;
                let keys = self.real_value(loan, readings, link).await?;
                request.headers_mut().remove(header::AUTHORIZATION);
                swapped.signing = Some(Signing { claim, keys });
                swapped.has_value = true;
            } else if is_used {
                let value = self.real_value(loan, readings, link).await?;
                replace_in_headers(request, &loan.stand_in, &value, &mut swapped.scrubber)?;
                replace_in_query(request, &loan.stand_in, &value)?;
                swapped.has_value = true;
            }
            scrub_every_form(loan, &mut swapped.scrubber);
        }
        for lent in logins {
            if let Some((stand_in, meaning)) = login_stand_in(request, lent) {
                self.permit(&lent.credential, readings, link)?;
                let value = lent.value_of(meaning).map_err(|error| {
                    self.refuse_use(&lent.credential, &readings[0], &error.cause)
                })?;
                self.record_use(&lent.credential, &readings[0], false, link)
                    .await?;
                replace_in_headers(request, &stand_in, &value, &mut swapped.scrubber)?;
                replace_in_query(request, &stand_in, &value)?;
                // Another session may have refreshed it since.
                swapped.scrubber.add(&value, &stand_in);
                swapped.has_value = true;
            }
            scrub_login(lent, &mut swapped.scrubber);
        }
        if carries(request, STAND_IN_END) {
            let what = format!("use a stand-in toward {}", link.target.host);
            return Err(self.refuse(
                what,
                "it is from another session, or stands for a credential for other hosts",
            ));
        }
        // A compressed reply could not be scrubbed.
        request.headers_mut().insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        request
            .headers_mut()
            .remove(header::SEC_WEBSOCKET_EXTENSIONS);
        Ok(Some(swapped))
    }

    fn claim_within<B>(
        &self,
        scope: &AwsScope,
        request: &Request<B>,
        link: &Link,
    ) -> Result<Claim, Failure> {
        let refuse =
            |reason: &str| self.refuse(format!("sign a request to {}", link.target.host), reason);
        let claim = Claim::of(request.headers())
            .ok_or_else(|| refuse("chiton signs only whole requests, with Signature Version 4"))?;
        if !scope.covers(&claim.service, &claim.region) {
            return Err(refuse(&format!(
                "the credential is not for {:.40} in {:.40}",
                claim.service, claim.region
            )));
        }
        Ok(claim)
    }

    /// The real value, if this request may have it. Its use is on the timeline by then.
    async fn real_value(
        &self,
        loan: &Loan,
        readings: &[HttpRequest],
        link: &Link,
    ) -> Result<String, Failure> {
        let credential = &loan.credential;
        self.permit(credential, readings, link)?;
        let fetched = loan.value(&self.proxy.gate, self.proxy.outbound()).await;
        let (value, refreshed) =
            fetched.map_err(|error| self.refuse_use(credential, &readings[0], &error.cause))?;
        // The lease may have ended during the fetch.
        self.permit(credential, readings, link)?;
        self.record_use(credential, &readings[0], refreshed, link)
            .await?;
        Ok(value)
    }

    fn refuse_use(&self, credential: &Credential, request: &HttpRequest, reason: &str) -> Failure {
        let HttpRequest {
            method,
            target,
            host,
        } = request;
        self.refuse(
            format!(
                "use {} for {method} {target} toward {host}",
                credential.name
            ),
            reason,
        )
    }

    /// Fails unless this request may have the credential's real value.
    pub fn permit(
        &self,
        credential: &Credential,
        readings: &[HttpRequest],
        link: &Link,
    ) -> Result<(), Failure> {
        let name = &credential.name;
        let Some(request) = readings.first() else {
            return Err(Failure::Malformed("the request has no method".into()));
        };
        let refuse = |reason: &str| self.refuse_use(credential, request, reason);
        match link.place {
            Place::Sandbox => return Err(refuse("that server runs inside the sandbox")),
            Place::OtherMachine if !link.target.is_tls => {
                let advice = if credential.login().is_some() {
                    format!("; `--read {name}` hands the agent its tokens")
                } else if credential.is_model_key {
                    format!("; `--env {name}` hands the agent the key")
                } else {
                    String::new()
                };
                return Err(refuse(&format!(
                    "a credential goes to another machine only over TLS{advice}"
                )));
            }
            _ if !readings.iter().all(|reading| credential.serves(reading)) => {
                return Err(refuse("the credential is not for this method and path"));
            }
            _ => {}
        }
        match self.proxy.gate.permissions.leases.ending(credential) {
            Some(ending) => Err(refuse(&format!("its lease {ending}"))),
            None => Ok(()),
        }
    }

    pub async fn record_use(
        &self,
        credential: &Credential,
        request: &HttpRequest,
        refreshed: bool,
        link: &Link,
    ) -> Result<(), Failure> {
        let event = Body::Credential {
            name: credential.name.clone(),
            request: request.clone(),
            refreshed,
        };
        let call = link.flow.call;
        let recorded = super::decide(&self.proxy.gate, move |gate, waiting| {
            Ok(gate
                .context
                .recorder
                .record_patiently(call, event, waiting)?)
        })
        .await;
        recorded.map_err(|_| Failure::Denied("its use cannot be recorded".into()))
    }
}

/// Has `scrubber` replace the loan's values in each encoding that a server is likely to echo.
fn scrub_every_form(loan: &Loan, scrubber: &mut Scrubber) {
    let values = loan.values();
    for value in values
        .iter()
        .flat_map(|value| secrets_in(&loan.credential, value))
    {
        if loan.credential.is_secret(value) {
            scrub_value(value, &loan.stand_in, scrubber);
        }
    }
}

pub fn scrub_login(lent: &LentLogin, scrubber: &mut Scrubber) {
    for (value, stand_in) in lent.secrets() {
        if lent.credential.is_secret(&value) {
            scrub_value(&value, &stand_in, scrubber);
        }
    }
}

fn scrub_value(value: &str, stand_in: &str, scrubber: &mut Scrubber) {
    let in_url = utf8_percent_encode(value, IN_QUERY).to_string();
    let in_json = value.replace('/', "\\/");
    for form in [value, &in_url, &in_json] {
        scrubber.add(form, stand_in);
    }
    scrubber.add(&BASE64.encode(value), &BASE64.encode(stand_in));
}

/// A stand-in of this log-in by which the request is authorized. Only its end is known beforehand.
fn login_stand_in<B>(request: &Request<B>, lent: &LentLogin) -> Option<(String, Meaning)> {
    let headers = request
        .headers()
        .values()
        .filter_map(|value| value.to_str().ok());
    let mut words = headers
        .chain(request.uri().query())
        .flat_map(|text| text.split(|c: char| !c.is_ascii_alphanumeric() && !"._-".contains(c)));
    words.find_map(|word| {
        let meaning = lent.meaning_of(word)?;
        (meaning.token.authorizes_requests() && carries(request, word))
            .then(|| (word.into(), meaning))
    })
}

/// The `USER:PASSWORD` of basic authorization: in base 64 as it was sent, and decoded.
fn basic_log_in(header: &str) -> Option<(&str, String)> {
    let (scheme, encoded) = header.split_once(' ')?;
    if !scheme.eq_ignore_ascii_case("basic") {
        return None;
    }
    let encoded = encoded.trim();
    Some((
        encoded,
        String::from_utf8(BASE64.decode(encoded).ok()?).ok()?,
    ))
}

fn header_carries(name: &HeaderName, value: &HeaderValue, stand_in: &str) -> bool {
    let holds_it = |text| match basic_log_in(text) {
        Some((_, decoded)) => decoded.contains(stand_in),
        None => text.contains(stand_in),
    };
    is_carrier(name.as_str()) && value.to_str().is_ok_and(holds_it)
}

/// `parameter` is one `NAME=VALUE` of a query.
fn parameter_carries(parameter: &str, stand_in: &str) -> bool {
    parameter
        .split_once('=')
        .is_some_and(|(name, value)| is_carrier(name) && value.contains(stand_in))
}

fn query_carries(query: &str, stand_in: &str) -> bool {
    query
        .split('&')
        .any(|parameter| parameter_carries(parameter, stand_in))
}

/// Whether the request has `stand_in` in a place where a real value may go.
fn carries<B>(request: &Request<B>, stand_in: &str) -> bool {
    let mut headers = request.headers().iter();
    headers.any(|(name, value)| header_carries(name, value, stand_in))
        || query_carries(request.uri().query().unwrap_or_default(), stand_in)
}

fn does_not_fit() -> Failure {
    Failure::Malformed("the credential does not fit in this request".into())
}

fn replace_in_headers<B>(
    request: &mut Request<B>,
    stand_in: &str,
    value: &str,
    scrubber: &mut Scrubber,
) -> Result<(), Failure> {
    for (name, header) in request.headers_mut() {
        if !header_carries(name, header, stand_in) {
            continue;
        }
        let text = header.to_str().unwrap_or_default();
        let new = match basic_log_in(text) {
            Some((encoded, decoded)) => {
                let real = BASE64.encode(decoded.replace(stand_in, value));
                scrubber.add(&real, encoded);
                format!("Basic {real}")
            }
            None => text.replace(stand_in, value),
        };
        *header = HeaderValue::from_str(&new).map_err(|_| does_not_fit())?;
        header.set_sensitive(true);
    }
    Ok(())
}

fn replace_in_query<B>(
    request: &mut Request<B>,
    stand_in: &str,
    value: &str,
) -> Result<(), Failure> {
    let query = request.uri().query().unwrap_or_default();
    if !query_carries(query, stand_in) {
        return Ok(());
    }
    let value = utf8_percent_encode(value, IN_QUERY).to_string();
    let mut parameters = Vec::new();
    for parameter in query.split('&') {
        if parameter_carries(parameter, stand_in) {
            parameters.push(parameter.replace(stand_in, &value));
        } else {
            parameters.push(parameter.to_owned());
        }
    }
    let uri = format!("{}?{}", request.uri().path(), parameters.join("&"));
    *request.uri_mut() = uri.parse().map_err(|_| does_not_fit())?;
    Ok(())
}

impl Swapped {
    /// Cleans the head of a reply, and returns what its body must pass through.
    pub fn clean<B: hyper::body::Body>(
        self,
        response: &mut Response<B>,
    ) -> Result<Option<Scrubber>, Failure> {
        self.scrubber.headers(response.headers_mut());
        response.extensions_mut().remove::<ReasonPhrase>();
        let codings = [
            (header::CONTENT_ENCODING, "identity"),
            (header::TRANSFER_ENCODING, "chunked"),
        ];
        let is_encoded = codings.iter().any(|(name, plain)| {
            response
                .headers()
                .get_all(name)
                .iter()
                .any(|coding| !coding.as_bytes().eq_ignore_ascii_case(plain.as_bytes()))
        });
        match (response.body().is_end_stream(), is_encoded) {
            (false, true) if self.has_value => {
                let reason = "the reply is compressed although that was declined, so it cannot be checked for the credential";
                return Err(Failure::Unreachable(reason.into()));
            }
            (false, true) => return Ok(None),
            // Scrubbing may change the length.
            (false, false) => {
                response.headers_mut().remove(header::CONTENT_LENGTH);
            }
            (true, _) => {}
        }
        Ok(Some(self.scrubber))
    }
}
