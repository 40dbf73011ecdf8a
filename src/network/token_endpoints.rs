//! Answers the agent's requests to token endpoints, so that real tokens pass only between the proxy and the server.

use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{Response, StatusCode};
use serde_json::{Value, json};

use super::link::Link;
use super::oauth::fields::TokenRequest;
use super::oauth::refresh::{Answer, Job};
use super::scrub::Scrubber;
use super::{Client, Failure, Proxy};
use crate::error::Error;
use crate::event::HttpRequest;
use crate::gate::logins::{LentLogin, Meaning};
use crate::policy::credentials::Source;
use crate::policy::google;
use crate::policy::logins::Token;

pub const MAX_BODY_BYTES: usize = 256 << 10;
/// The only fields in which a stand-in is swapped.
const CARRIERS: [&str; 3] = ["refresh_token", "token", "subject_token"];

fn google_stand_in<'a>(proxy: &'a Proxy, request: &HttpRequest) -> Option<&'a str> {
    let mut loans = proxy.vault.loans.iter();
    let loan = loans.find(|loan| matches!(loan.credential.source, Source::Google(_)))?;
    let is_endpoint =
        google::token_host().as_ref() == Some(&request.host) && request.target == "/token";
    is_endpoint.then_some(&loan.stand_in)
}

fn logins_at<'a>(
    proxy: &'a Proxy,
    request: &'a HttpRequest,
) -> impl Iterator<Item = &'a LentLogin> {
    proxy
        .gate
        .copies
        .logins
        .0
        .iter()
        .filter(|lent| lent.login.is_endpoint(request))
}

/// Whether `answer` needs the body of this request.
pub fn is_watched(proxy: &Proxy, request: &HttpRequest) -> bool {
    request.method == "POST"
        && (google_stand_in(proxy, request).is_some() || logins_at(proxy, request).next().is_some())
}

fn json_reply(status: u16, body: Vec<u8>) -> Response<Bytes> {
    let mut reply = Response::new(body.into());
    *reply.status_mut() = StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY);
    reply
        .headers_mut()
        .insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    reply
}

fn unreachable(error: Error) -> Failure {
    Failure::Unreachable(error.cause)
}

/// None for another client's request, which goes on as it is. `readings` is not empty.
pub async fn answer(
    client: &Client,
    request: TokenRequest,
    readings: &[HttpRequest],
    link: &Link,
) -> Result<Option<Response<Bytes>>, Failure> {
    let proxy = &client.proxy;
    if let Some(stand_in) = google_stand_in(proxy, &readings[0])
        && request.get("refresh_token") == google::REFRESH_TOKEN
    {
        let issued = json!({"access_token": stand_in, "token_type": "Bearer", "expires_in": 3600});
        return Ok(Some(json_reply(200, issued.to_string().into())));
    }
    let is_about = |lent: &&LentLogin| {
        CARRIERS
            .iter()
            .any(|field| lent.meaning_of(request.get(field)).is_some())
            || request.get("client_id") == lent.login.client_id
                && request.get("grant_type") == "authorization_code"
    };
    let Some(lent) = logins_at(proxy, &readings[0]).find(is_about) else {
        return Ok(None);
    };
    let of_file = lent.meaning_of(request.get("refresh_token"));
    let is_refresh = matches!(
        of_file,
        Some(Meaning {
            token: Token::Refresh,
            unsaved: None
        })
    );
    client.permit(&lent.credential, readings, link)?;
    client
        .record_use(&lent.credential, &readings[0], is_refresh, link)
        .await?;

    let Answer { status, body } = if is_refresh {
        refresh(proxy, lent, request).await?
    } else {
        exchange(proxy, lent, request).await?
    };
    let mut issued: Value = serde_json::from_str(&body).unwrap_or_default();
    for (token, field) in Token::ISSUED {
        let Some(Value::String(value)) = issued.get_mut(field) else {
            continue;
        };
        *value = match lent.stand_in_for_saved(token, value).filter(|_| is_refresh) {
            Some(stand_in) => stand_in,
            None => lent.stand_in_for_new(token, value).map_err(unreachable)?,
        };
    }
    let mut scrubber = Scrubber::default();
    super::swap::scrub_login(lent, &mut scrubber);
    let body = if issued.is_null() {
        body
    } else {
        issued.to_string()
    };
    Ok(Some(json_reply(status, scrubber.whole(body.as_bytes()))))
}

async fn refresh(
    proxy: &Proxy,
    lent: &LentLogin,
    request: TokenRequest,
) -> Result<Answer, Failure> {
    let job = Job {
        file: lent.login.file.clone(),
        request,
        overrides: proxy.overrides.clone(),
    };
    let outcome = tokio::task::spawn_blocking(move || job.run_apart()).await;
    outcome
        .map_err(|error| Failure::Unreachable(error.to_string()))?
        .map_err(unreachable)
}

/// A log-in, a revocation, or an exchange of one token for another. None of them spends the file's refresh token.
async fn exchange(
    proxy: &Proxy,
    lent: &LentLogin,
    mut request: TokenRequest,
) -> Result<Answer, Failure> {
    for field in CARRIERS {
        if let Some(meaning) = lent.meaning_of(request.get(field)) {
            request.set(field, &lent.value_of(meaning).map_err(unreachable)?);
        }
    }
    let fetched = async { proxy.outbound().fetch(request.build()?).await };
    let reply = fetched
        .await
        .map_err(|error| Failure::Unreachable(error.to_string()))?;
    Ok(Answer {
        status: reply.status().as_u16(),
        body: String::from_utf8_lossy(reply.body()).into(),
    })
}
