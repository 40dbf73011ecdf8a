//! Gets an access token with Google's application default credentials.

use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use ring::signature::{RSA_PKCS1_SHA256, RsaKeyPair};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use serde_json::{Value, json};

use super::fields::TokenRequest;
use crate::error::{Context, Error, Result};
use crate::event::text::quote;
use crate::network::outbound::Outbound;
use crate::policy::google::{FILE_VARIABLE, TOKEN_URL};

const SCOPE: &str = "https://www.googleapis.com/auth/cloud-platform";
const STEP: &str = "cannot get a token from Google";

/// None for a kind of credentials that only `gcloud` knows, such as a federated identity.
pub async fn access_token(real: &Value, outbound: Outbound<'_>) -> Result<Option<String>> {
    let field = |name: &str| real[name].as_str().unwrap_or_default();
    let request = match field("type") {
        "authorized_user" => {
            let [id, secret, token] =
                ["client_id", "client_secret", "refresh_token"].map(|name| (name, field(name)));
            TokenRequest::form(
                TOKEN_URL,
                &[("grant_type", "refresh_token"), id, secret, token],
            )
        }
        "service_account" => {
            let grant = ("grant_type", "urn:ietf:params:oauth:grant-type:jwt-bearer");
            TokenRequest::form(TOKEN_URL, &[grant, ("assertion", &assertion(real)?)])
        }
        _ => return Ok(None),
    };
    let reply = outbound
        .fetch(request.build().context(STEP)?)
        .await
        .context(STEP)?;
    let issued: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
    match issued["access_token"].as_str() {
        Some(token) => Ok(Some(token.into())),
        None => Err(Error::new(format!(
            "{STEP}: it answered {} {:.60}; run `gcloud auth application-default login`",
            reply.status(),
            issued["error"].as_str().unwrap_or_default()
        ))),
    }
}

pub fn read(file: &Path) -> Result<Value> {
    let real = crate::policy::google::read(file).filter(|real| real["type"].is_string());
    real.ok_or_else(|| {
        Error::new(format!(
            "{} holds no credentials of Google's; run `gcloud auth application-default login`",
            file.display()
        ))
    })
}

pub fn gcloud_command(file: &Path) -> String {
    let file = quote(&file.to_string_lossy()).to_string();
    format!("{FILE_VARIABLE}={file} gcloud auth application-default print-access-token")
}

/// The signed JSON Web Token by which a service account asks.
fn assertion(account: &Value) -> Result<String> {
    let pem = account["private_key"].as_str().unwrap_or_default();
    let key = match PrivateKeyDer::from_pem_slice(pem.as_bytes()) {
        Ok(PrivateKeyDer::Pkcs1(key)) => RsaKeyPair::from_der(key.secret_pkcs1_der()).ok(),
        Ok(PrivateKeyDer::Pkcs8(key)) => RsaKeyPair::from_pkcs8(key.secret_pkcs8_der()).ok(),
        _ => None,
    };
    let key = key.ok_or_else(|| Error::new("the service account's `private_key` is no RSA key"))?;
    let now = jiff::Timestamp::now().as_second();
    let header = json!({"alg": "RS256", "typ": "JWT"});
    let claims = json!({"iss": account["client_email"], "scope": SCOPE, "aud": TOKEN_URL, "iat": now, "exp": now + 3600});
    let signed = [header, claims]
        .map(|part| BASE64.encode(part.to_string()))
        .join(".");
    let mut signature = vec![0; key.public().modulus_len()];
    let random = ring::rand::SystemRandom::new();
    key.sign(
        &RSA_PKCS1_SHA256,
        &random,
        signed.as_bytes(),
        &mut signature,
    )
    .context(STEP)?;
    Ok(format!("{signed}.{}", BASE64.encode(signature)))
}
