//! Who may answer an ask besides the user at the screen, and which answers must be signed.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::event::signature::fingerprint;

/// A program that is run outside the sandbox for each ask. It counts in no file of a project.
#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Approver {
    /// For `sh -c`. It gets the ask's JSON, and prints `allow` or `deny`, and optionally a reason.
    pub command: String,
    /// Whether its `allow` also counts for what undo cannot reverse.
    #[serde(default)]
    pub irreversible: bool,
    /// The seconds after which it is ended.
    #[serde(default = "ten_minutes")]
    pub timeout: u32,
}

fn ten_minutes() -> u32 {
    600
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Answers {
    /// Every yes must be signed by one of these ssh keys.
    pub signed_by: Option<Signers>,
}

/// Public ssh keys, each written as in its `.pub` file.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "Vec<String>", into = "Vec<String>")]
#[schemars(with = "Vec<String>")]
pub struct Signers(#[schemars(with = "Vec<String>")] pub Vec<ssh_key::PublicKey>);

impl TryFrom<Vec<String>> for Signers {
    type Error = String;

    fn try_from(lines: Vec<String>) -> Result<Self, String> {
        use ssh_key::{Algorithm, EcdsaCurve};
        let parse = |line: &String| {
            let key = ssh_key::PublicKey::from_openssh(line.trim()).map_err(|_| {
                format!("`{line:.40}` is no public ssh key; write a line as `ssh-add -L` prints it")
            })?;
            match key.algorithm() {
                Algorithm::Ed25519
                | Algorithm::SkEd25519
                | Algorithm::SkEcdsaSha2NistP256
                | Algorithm::Rsa { .. }
                | Algorithm::Ecdsa {
                    curve: EcdsaCurve::NistP256,
                } => Ok(key),
                other => Err(format!(
                    "chiton cannot check a key of the type {other}; use Ed25519, RSA or ECDSA on P-256"
                )),
            }
        };
        if lines.is_empty() {
            return Err("list at least one key, or nobody could approve".into());
        }
        lines.iter().map(parse).collect::<Result<_, _>>().map(Self)
    }
}

impl From<Signers> for Vec<String> {
    fn from(signers: Signers) -> Self {
        signers
            .0
            .iter()
            .filter_map(|key| key.to_openssh().ok())
            .collect()
    }
}

impl Signers {
    pub fn fingerprints(&self) -> Vec<String> {
        self.0.iter().map(fingerprint).collect()
    }

    /// The keys that meet every requirement. None if there is no requirement.
    pub fn meeting<'a>(requirements: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        let mut requirements = requirements.into_iter();
        let mut keys = requirements.next()?.0.clone();
        for other in requirements {
            keys.retain(|key| {
                other
                    .0
                    .iter()
                    .any(|listed| listed.key_data() == key.key_data())
            });
        }
        Some(Self(keys))
    }
}
