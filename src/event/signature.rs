//! Proof of who approved: an answer that is signed with an ssh key, in the format of `ssh-keygen -Y sign`.

use serde::{Deserialize, Serialize};
use ssh_key::{HashAlg, PublicKey, SshSig};

/// No signature that was made for another purpose can pass for an answer.
pub const NAMESPACE: &str = "chiton-answer";

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    /// The ask's.
    pub id: String,
    /// The key's.
    pub fingerprint: String,
    /// What was signed: JSON with the `ask` and the `answer`.
    pub statement: String,
    pub signature: String,
}

pub fn fingerprint(key: &PublicKey) -> String {
    key.fingerprint(HashAlg::Sha256).to_string()
}

impl Signature {
    /// The ask as it was signed, if the signature holds and is by the key that is named.
    pub fn signed_ask(&self) -> Option<serde_json::Value> {
        let signature = SshSig::from_pem(&self.signature).ok()?;
        let key = PublicKey::from(signature.public_key().clone());
        key.verify(NAMESPACE, self.statement.as_bytes(), &signature)
            .ok()?;
        let mut statement: serde_json::Value = serde_json::from_str(&self.statement).ok()?;
        let ask = statement.get_mut("ask")?.take();
        (fingerprint(&key) == self.fingerprint && ask["id"] == *self.id).then_some(ask)
    }
}
