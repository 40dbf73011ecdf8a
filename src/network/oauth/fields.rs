//! A request to a token endpoint, whose body is a form or JSON.

use hyper::Request;
use hyper::body::Bytes;
use hyper::http::request::Parts;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::network::BoxError;

#[derive(Serialize, Deserialize)]
pub struct TokenRequest {
    url: String,
    headers: Vec<(String, String)>,
    is_json: bool,
    fields: Map<String, Value>,
}

impl TokenRequest {
    pub fn new(url: &str, head: &Parts, body: &[u8]) -> Self {
        let json: Option<Map<String, Value>> = serde_json::from_slice(body).ok();
        let form = || {
            form_urlencoded::parse(body)
                .map(|(name, value)| (name.into(), value.into()))
                .collect()
        };
        let headers = head.headers.iter();
        Self {
            url: url.into(),
            headers: headers
                .filter_map(|(name, value)| Some((name.to_string(), value.to_str().ok()?.into())))
                .collect(),
            is_json: json.is_some(),
            fields: json.unwrap_or_else(form),
        }
    }

    pub fn form(url: &str, fields: &[(&str, &str)]) -> Self {
        Self {
            url: url.into(),
            headers: vec![(
                "content-type".into(),
                "application/x-www-form-urlencoded".into(),
            )],
            is_json: false,
            fields: fields
                .iter()
                .map(|(name, value)| ((*name).into(), (*value).into()))
                .collect(),
        }
    }

    /// Empty if there is no such field.
    pub fn get(&self, name: &str) -> &str {
        self.fields
            .get(name)
            .and_then(Value::as_str)
            .unwrap_or_default()
    }

    pub fn set(&mut self, name: &str, value: &str) {
        self.fields.insert(name.into(), value.into());
    }

    pub fn build(&self) -> Result<Request<Bytes>, BoxError> {
        let body = if self.is_json {
            serde_json::to_string(&self.fields)?
        } else {
            let pairs = self.fields.keys().map(|name| (name, self.get(name)));
            form_urlencoded::Serializer::new(String::new())
                .extend_pairs(pairs)
                .finish()
        };
        let mut request = Request::post(&self.url);
        for (name, value) in &self.headers {
            request = request.header(name, value);
        }
        Ok(request.body(body.into())?)
    }
}
