//! Checks the signed answers of a session against the asks that they are for.

use std::collections::HashMap;

use serde::Serialize;
use serde_json::Value;

use crate::event::signature::Signature;

#[derive(Debug, Serialize)]
pub struct SignedAnswer {
    pub ask: String,
    pub fingerprint: String,
}

#[derive(Default)]
pub struct SignedAnswers {
    /// The `ask` events that need a signature, by id.
    asks: HashMap<String, Value>,
    pub sound: Vec<SignedAnswer>,
}

impl SignedAnswers {
    /// Takes each event in turn. Returns what is wrong with it.
    pub fn add(&mut self, event: &Value) -> Option<&'static str> {
        let id = event["id"].as_str()?;
        if event["kind"] == "ask" && event["signers"].is_array() {
            self.asks.insert(id.into(), event.clone());
        }
        if event["kind"] != "signature" {
            return None;
        }
        let signature = serde_json::from_value::<Signature>(event.clone()).ok();
        let Some((signed, signature)) = signature
            .as_ref()
            .and_then(Signature::signed_ask)
            .zip(signature)
        else {
            return Some("its signature does not hold");
        };
        let is_same = |asked: &&Value| {
            ["session", "call", "summary", "reason", "signers"]
                .iter()
                .all(|key| asked[key] == signed[key])
        };
        let Some(asked) = self.asks.get(id).filter(is_same) else {
            return Some("what was signed is not what was asked");
        };
        if !asked["signers"]
            .as_array()?
            .contains(&signature.fingerprint.as_str().into())
        {
            return Some("it is signed by a key that the ask does not list");
        }
        self.sound.push(SignedAnswer {
            ask: signature.id,
            fingerprint: signature.fingerprint,
        });
        None
    }
}
