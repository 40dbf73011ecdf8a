//! Puts the real value of a credential in a request, in place of its stand-in.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderValue};
use hyper::{Request, Response};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::dial::Place;
use super::link::Link;
use super::scrub::Scrubber;
use super::vault::{Loan, STAND_IN_END};
use super::{Client, Failure};
use crate::event::{Body, HttpRequest};

/// A server may store or show any other header or parameter.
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
    has_value: bool,
}

impl Client {
    /// `readings` are what the server may take the request for. None for a host that no credential names.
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
        if loans.is_empty() {
            return Ok(None);
        }
        let mut swapped = Swapped {
            scrubber: Scrubber::default(),
            has_value: false,
        };
        for loan in &loans {
            if rewrite(request, &loan.stand_in, None, &mut swapped.scrubber)? {
                let value = self.draw(loan, readings, link).await?;
                swapped.has_value |=
                    rewrite(request, &loan.stand_in, Some(&value), &mut swapped.scrubber)?;
            }
            for value in loan
                .values()
                .iter()
                .filter(|value| loan.credential.is_secret(value))
            {
                let encoded = utf8_percent_encode(value, IN_QUERY).to_string();
                for form in &[value, &encoded, &value.replace('/', "\\/")] {
                    swapped.scrubber.add(form, &loan.stand_in);
                }
                swapped
                    .scrubber
                    .add(&BASE64.encode(value), &BASE64.encode(&loan.stand_in));
            }
        }
        if rewrite(request, STAND_IN_END, None, &mut swapped.scrubber)? {
            let what = format!("use a stand-in toward {}", link.target.host);
            return Err(self.refuse(
                what,
                "it is from another session, or stands for a credential for other hosts",
            ));
        }
        // What is compressed could not be scrubbed.
        request.headers_mut().insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        request
            .headers_mut()
            .remove(header::SEC_WEBSOCKET_EXTENSIONS);
        Ok(Some(swapped))
    }

    /// The real value, if this request may have it. Its use is on the timeline by then.
    async fn draw(
        &self,
        loan: &Loan,
        readings: &[HttpRequest],
        link: &Link,
    ) -> Result<String, Failure> {
        let gate = &self.proxy.gate;
        let name = &loan.credential.name;
        let Some(request) = readings.first() else {
            return Err(Failure::Malformed("the request has no method".into()));
        };
        let refuse = |reason: &str| {
            self.refuse(
                format!(
                    "use {name} for {} {} toward {}",
                    request.method, request.target, request.host
                ),
                reason,
            )
        };
        match link.place {
            Place::Sandbox => return Err(refuse("that server runs inside the sandbox")),
            Place::OtherMachine if !link.target.is_tls => {
                let advice = if loan.credential.is_model_key {
                    format!("; `--env {name}` hands the agent the key")
                } else {
                    String::new()
                };
                return Err(refuse(&format!(
                    "a credential goes to another machine only over TLS{advice}"
                )));
            }
            _ if !readings
                .iter()
                .all(|reading| loan.credential.serves(reading)) =>
            {
                return Err(refuse("the credential is not for this method and path"));
            }
            _ => {}
        }
        let is_running = || {
            gate.lease_ending(&loan.credential)
                .map_or(Ok(()), |ending| Err(refuse(&format!("its lease {ending}"))))
        };
        is_running()?;
        let (value, refreshed) = loan
            .value(gate)
            .await
            .map_err(|error| refuse(&error.cause))?;
        is_running()?;
        let event = Body::Credential {
            name: name.clone(),
            request: request.clone(),
            refreshed,
        };
        let call = link.flow.call;
        let recorded = super::decide(gate, move |gate, waiting| {
            gate.record_first(call, event, waiting)
        })
        .await;
        recorded
            .map(|()| value)
            .map_err(|_| Failure::Denied("its use cannot be recorded".into()))
    }
}

/// Whether the request carries `stand_in`. With a value, that takes its place.
fn rewrite<B>(
    request: &mut Request<B>,
    stand_in: &str,
    value: Option<&str>,
    scrubber: &mut Scrubber,
) -> Result<bool, Failure> {
    let unfit = || Failure::Malformed("the credential does not fit in this request".into());
    let mut is_found = false;
    for (_, header) in request
        .headers_mut()
        .iter_mut()
        .filter(|(name, _)| is_carrier(name.as_str()))
    {
        let Ok(text) = header.to_str() else { continue };
        let basic = text
            .split_once(' ')
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))
            .map(|(_, encoded)| encoded.trim());
        let decoded =
            basic.and_then(|encoded| String::from_utf8(BASE64.decode(encoded).ok()?).ok());
        let is_here = decoded.as_deref().unwrap_or(text).contains(stand_in);
        is_found |= is_here;
        let Some(value) = value.filter(|_| is_here) else {
            continue;
        };
        let new = match basic.zip(decoded) {
            Some((encoded, decoded)) => {
                let real = BASE64.encode(decoded.replace(stand_in, value));
                scrubber.add(&real, encoded);
                format!("Basic {real}")
            }
            None => text.replace(stand_in, value),
        };
        *header = HeaderValue::from_str(&new).map_err(|_| unfit())?;
        header.set_sensitive(true);
    }
    let carries = |pair: &str| {
        pair.split_once('=')
            .is_some_and(|(name, given)| is_carrier(name) && given.contains(stand_in))
    };
    let pairs: Vec<_> = request
        .uri()
        .query()
        .unwrap_or_default()
        .split('&')
        .collect();
    let is_in_query = pairs.iter().any(|pair| carries(pair));
    if let Some(value) = value
        .filter(|_| is_in_query)
        .map(|value| utf8_percent_encode(value, IN_QUERY).to_string())
    {
        let pairs: Vec<_> = pairs
            .iter()
            .map(|pair| {
                if carries(pair) {
                    pair.replace(stand_in, &value)
                } else {
                    pair.to_string()
                }
            })
            .collect();
        *request.uri_mut() = format!("{}?{}", request.uri().path(), pairs.join("&"))
            .parse()
            .map_err(|_| unfit())?;
    }
    Ok(is_found || is_in_query)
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
            (false, false) => drop(response.headers_mut().remove(header::CONTENT_LENGTH)),
            (true, _) => {}
        }
        Ok(Some(self.scrubber))
    }
}
