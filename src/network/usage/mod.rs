//! Reads how many tokens a model's replies use, as they pass. Nothing else of them is kept.

mod formats;
mod framing;

use std::sync::Arc;

use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use serde_json::Value;

use self::framing::{Framing, Splitter};
use crate::event::{Host, Usage};
use crate::gate::Gate;

/// Follows the reply to one request, or the replies on one WebSocket.
pub struct UsageMeter {
    gate: Arc<Gate>,
    host: Host,
    model_in_path: String,
    splitter: Splitter,
    /// Of the reply that is passing.
    usage: Option<Usage>,
    /// Whether a reply has begun that must name its usage.
    is_owed: bool,
}

impl UsageMeter {
    /// None unless `request` asks a model for a reply. It then declines compression, which would hide the counts.
    pub fn for_request<B>(gate: &Arc<Gate>, host: &Host, request: &mut Request<B>) -> Option<Self> {
        let path = request.uri().path();
        let may_ask =
            request.method() == Method::POST || request.headers().contains_key(header::UPGRADE);
        if !may_ask || !formats::asks_a_model(path) || !gate.policy.providers.may_serve(host) {
            return None;
        }
        let model_in_path = formats::model_in(path);
        let headers = request.headers_mut();
        headers.insert(
            header::ACCEPT_ENCODING,
            HeaderValue::from_static("identity"),
        );
        headers.remove(header::SEC_WEBSOCKET_EXTENSIONS);
        Some(Self {
            gate: gate.clone(),
            host: host.clone(),
            model_in_path,
            splitter: Splitter::new(Framing::Text),
            usage: None,
            is_owed: false,
        })
    }

    /// None for a refusal, which uses no tokens.
    pub fn for_response<B>(mut self, response: &Response<B>) -> Option<Self> {
        let kind = response.headers().get(header::CONTENT_TYPE);
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            self.splitter = Splitter::new(Framing::WebSocket);
            return Some(self);
        }
        if kind.is_some_and(|kind| kind == "application/vnd.amazon.eventstream") {
            self.splitter = Splitter::new(Framing::AwsEvents);
        }
        self.is_owed = true;
        response.status().is_success().then_some(self)
    }

    pub fn feed(&mut self, piece: &[u8]) {
        let had_overflowed = self.splitter.has_overflowed;
        for message in self.splitter.feed(piece) {
            self.read(&message);
        }
        if self.splitter.has_overflowed && !had_overflowed {
            self.gate.budgets.miss_usage(&self.host);
        }
    }

    /// The reply has come whole.
    pub fn finish(&mut self) {
        for message in self.splitter.finish() {
            self.read(&message);
        }
        self.end_reply();
    }

    fn read(&mut self, bytes: &[u8]) {
        if bytes.trim_ascii() == b"[DONE]" {
            return self.end_reply();
        }
        let documents = serde_json::Deserializer::from_slice(bytes)
            .into_iter()
            .map_while(Result::ok);
        let messages = documents.flat_map(|document| match document {
            Value::Array(messages) => messages,
            message => vec![message],
        });
        for message in messages {
            let said = formats::read(&message);
            if let Some(usage) = said.usage {
                self.raise_to(usage);
            }
            self.is_owed = (self.is_owed || said.is_last) && !said.is_error;
            if said.is_last {
                self.end_reply();
            }
        }
    }

    /// In every format, a later count includes the earlier ones.
    fn raise_to(&mut self, latest: Usage) {
        let usage = self.usage.get_or_insert_with(|| Usage {
            model: self.model_in_path.clone(),
            ..Usage::default()
        });
        let before = usage.total();
        usage.input_tokens = usage.input_tokens.max(latest.input_tokens);
        usage.output_tokens = usage.output_tokens.max(latest.output_tokens);
        if !latest.model.is_empty() {
            usage.model = latest.model;
        }
        self.gate.budgets.count_tokens(usage.total() - before);
    }

    fn end_reply(&mut self) {
        match (self.usage.take(), std::mem::take(&mut self.is_owed)) {
            (Some(usage), _) => self.gate.budgets.record_usage(usage),
            (None, true) => self.gate.budgets.miss_usage(&self.host),
            (None, false) => {}
        }
    }
}

impl Drop for UsageMeter {
    /// A reply that was cut off counts as far as it came.
    fn drop(&mut self) {
        self.is_owed = false;
        self.end_reply();
    }
}
