//! An OAuth server that rotates its refresh tokens: each works once.

use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD as BASE64;
use rustls::ServerConfig;
use serde_json::{Value, json};

use super::{Request, Server};

/// Part of each real token, and of no stand-in.
pub const REAL: &str = "R3ALt0ken9f4c";

/// The tokens that a server has issued last, by their number.
pub struct Tokens(pub u32);

impl Tokens {
    /// A JSON Web Token, whose secret is its signature.
    fn signed(&self, kind: &str) -> String {
        let expires = if self.0 == 0 {
            1_000_000_000
        } else {
            4_000_000_000_u64
        };
        let account = json!({"chatgpt_account_id": "account", "chatgpt_plan_type": "pro", "chatgpt_user_id": "user"});
        let claims = json!({"exp": expires, "email": "user@mail.test", "https://api.openai.com/auth": account});
        let [header, claims] =
            [json!({"alg": "RS256"}), claims].map(|part| BASE64.encode(part.to_string()));
        format!("{header}.{claims}.{REAL}{kind}{}", self.0)
    }

    pub fn access(&self) -> String {
        self.signed("access")
    }

    pub fn id(&self) -> String {
        self.signed("id")
    }

    pub fn refresh(&self) -> String {
        format!("1//{REAL}+refresh{}", self.0)
    }
}

pub struct Issuer {
    pub server: Server,
    latest: Arc<Mutex<u32>>,
    /// While a test holds this, the server has spent a refresh token and not yet answered.
    pub pause: Arc<Mutex<()>>,
}

pub fn field(request: &Request, name: &str) -> String {
    let json: Value = serde_json::from_str(&request.body).unwrap_or_default();
    let mut form = form_urlencoded::parse(&request.bytes);
    let in_form = form
        .find(|(own, _)| own == name)
        .map(|(_, value)| value.into());
    json[name]
        .as_str()
        .map(Into::into)
        .or(in_form)
        .unwrap_or_default()
}

impl Issuer {
    /// Any request but a POST for tokens is echoed if it has the latest access token.
    pub fn start(tls: Option<Arc<ServerConfig>>) -> Self {
        let (latest, pause) = (Arc::new(Mutex::new(0)), Arc::new(Mutex::new(())));
        let (number, paused) = (latest.clone(), pause.clone());
        let server = Server::handling(tls, move |request, stream| {
            let mut number = number.lock().unwrap();
            let authorization = request.header("authorization");
            let is_valid = field(request, "code") == "good"
                || field(request, "refresh_token") == Tokens(*number).refresh();
            let (status, body) = if request.path.ends_with("/token") && is_valid {
                *number += 1;
                let tokens = Tokens(*number);
                drop(number);
                drop(paused.lock());
                let scope = "user:inference user:profile";
                (
                    200,
                    json!({"access_token": tokens.access(), "refresh_token": tokens.refresh(), "id_token": tokens.id(),
                    "token_type": "Bearer", "expires_in": 3600, "scope": scope}),
                )
            } else if authorization == format!("Bearer {}", Tokens(*number).access()) {
                (
                    200,
                    json!({"accepted": authorization, "expires_in": 3600, "scope": "all"}),
                )
            } else {
                (
                    400,
                    json!({"error": "invalid_grant", "error_description": field(request, "refresh_token")}),
                )
            };
            let head = "Content-Type: application/json\r\nConnection: close";
            let body = body.to_string();
            let _ = write!(
                stream,
                "HTTP/1.1 {status} -\r\n{head}\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
        });
        Self {
            server,
            latest,
            pause,
        }
    }

    pub fn latest(&self) -> Tokens {
        Tokens(*self.latest.lock().unwrap())
    }
}
