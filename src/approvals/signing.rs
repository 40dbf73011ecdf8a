//! Has the user's ssh-agent sign an answer.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use ssh_key::{HashAlg, LineEnding, PublicKey, SshSig};

use super::ask::{Answer, Ask};
use crate::error::{Context, Error, Result};
use crate::event::redacted;
use crate::event::signature::{NAMESPACE, Signature, fingerprint};
use crate::policy::answers::Signers;

const SIGN_REQUEST: u8 = 13;
const SIGN_RESPONSE: u8 = 14;
/// Without it, an RSA key would sign with SHA-1.
const RSA_SHA2_512: u32 = 4;
const MAX_REPLY_BYTES: u32 = 64 << 10;
/// For finding the key, and touching it.
const TIME_LIMIT: Duration = Duration::from_secs(60);

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

/// None if the agent lacks the key, or the user refuses its use.
fn request(mut agent: &UnixStream, key: &PublicKey, statement: &str) -> io::Result<Option<String>> {
    let data = SshSig::signed_data(NAMESPACE, HashAlg::Sha512, statement.as_bytes())
        .map_err(io::Error::other)?;
    let blob = key.to_bytes().map_err(io::Error::other)?;
    let flags = if key.algorithm().is_rsa() {
        RSA_SHA2_512
    } else {
        0
    };
    let message = [
        &[SIGN_REQUEST][..],
        &with_length(&blob),
        &with_length(&data),
        &flags.to_be_bytes(),
    ]
    .concat();
    agent.write_all(&with_length(&message))?;
    let mut length = [0; 4];
    agent.read_exact(&mut length)?;
    let mut reply = vec![0; u32::from_be_bytes(length).min(MAX_REPLY_BYTES) as usize];
    agent.read_exact(&mut reply)?;
    let [SIGN_RESPONSE, _, _, _, _, signature @ ..] = &reply[..] else {
        return Ok(None);
    };
    let wrap = || {
        SshSig::new(
            key.key_data().clone(),
            NAMESPACE,
            HashAlg::Sha512,
            signature.try_into()?,
        )?
        .to_pem(LineEnding::LF)
    };
    wrap().map(Some).map_err(io::Error::other)
}

pub fn sign(
    ask: &Ask,
    answer: &Answer,
    signers: &Signers,
    socket: Option<&Path>,
) -> Result<Signature> {
    const STEP: &str = "your ssh-agent did not sign the answer";
    if signers.0.is_empty() {
        return Err(Error::new(
            "nobody can approve this: its `signed_by` lists have no key in common",
        )
        .hint("`chiton policy show` has them"));
    }
    let refused = |cause: &str| {
        Error::new(format!("a yes to this must be signed, and {cause}")).hint(format!(
            "`ssh-add` one of these keys: {}",
            signers.fingerprints().join(", ")
        ))
    };
    let socket = socket
        .filter(|socket| socket.is_absolute())
        .ok_or_else(|| refused("SSH_AUTH_SOCK is not set"))?;
    let agent = UnixStream::connect(socket).context(STEP)?;
    agent.set_read_timeout(Some(TIME_LIMIT)).context(STEP)?;
    // The timeline holds no secret, so the hash stands for what redaction takes out.
    let exact = blake3::hash(&serde_json::to_vec(ask).context(STEP)?).to_string();
    let statement = serde_json::json!({"ask": redacted(ask).context(STEP)?, "blake3": exact, "answer": redacted(answer).context(STEP)?});
    let statement = statement.to_string();
    for key in &signers.0 {
        if let Some(signature) = request(&agent, key, &statement).context(STEP)? {
            let signed = Signature {
                id: ask.id.clone(),
                fingerprint: fingerprint(key),
                statement,
                signature,
            };
            return signed
                .signed_ask()
                .map(|_| signed)
                .ok_or_else(|| refused("the signature of your ssh-agent does not hold"));
        }
    }
    Err(refused("your ssh-agent has signed with none of its keys"))
}
