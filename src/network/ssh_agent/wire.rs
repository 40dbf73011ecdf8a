//! The messages of the ssh-agent protocol, as far as the filter reads them.

use std::collections::HashMap;
use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// OpenSSH's own limit.
const MAX_MESSAGE_BYTES: u32 = 256 << 10;
/// Names and comments are cut to this length, as an ask shows them.
const MAX_TEXT_CHARS: usize = 80;

// The types of message.
pub const FAILURE: u8 = 5;
pub const LIST_KEYS: u8 = 11;
const SIGN: u8 = 13;
const EXTENSION: u8 = 27;
const USER_AUTH_REQUEST: u8 = 50;

/// Waits for a message to begin for as long as it takes, and for the rest of it up to `time_limit`.
pub async fn receive(
    stream: &mut (impl AsyncRead + Unpin),
    time_limit: Duration,
) -> io::Result<Vec<u8>> {
    let length = stream.read_u32().await?;
    if length > MAX_MESSAGE_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let mut message = vec![0; length as usize];
    tokio::time::timeout(time_limit, stream.read_exact(&mut message)).await??;
    Ok(message)
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), message: &[u8]) -> io::Result<()> {
    stream.write_all(&with_length(message)).await
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

pub enum Request<'a> {
    ListKeys,
    /// Tells the agent which server a log-in is for, so that it can enforce a key's own limits.
    BindSession,
    OtherExtension,
    Sign(SignRequest<'a>),
    /// A request to sign that is malformed, or whose data is of no known kind.
    SignUnknown,
    /// Such as adding, removing or locking keys.
    Other,
}

pub struct SignRequest<'a> {
    /// A public key or a certificate, as the agent lists it.
    pub identity: &'a [u8],
    /// The same without any certificate, so that a rule for a key holds for its certificates too.
    pub public_key: Vec<u8>,
    pub data: SignedData,
}

pub enum SignedData {
    Login {
        user: String,
    },
    /// As `ssh-keygen -Y sign` makes. git's namespace is `git`.
    Signature {
        namespace: String,
    },
}

impl<'a> Request<'a> {
    pub fn parse(message: &'a [u8]) -> Self {
        let Some((kind, rest)) = message.split_first() else {
            return Self::Other;
        };
        let mut fields = Fields(rest);
        match *kind {
            LIST_KEYS => Self::ListKeys,
            EXTENSION => match fields.bytes() {
                Some(b"session-bind@openssh.com") => Self::BindSession,
                _ => Self::OtherExtension,
            },
            SIGN => sign_request(fields).map_or(Self::SignUnknown, Self::Sign),
            _ => Self::Other,
        }
    }
}

/// The comment of each identity in the agent's answer to `LIST_KEYS`.
pub fn comments(answer: &[u8]) -> HashMap<Vec<u8>, String> {
    // The message's type and the number of identities come first.
    let mut fields = Fields(answer.get(5..).unwrap_or_default());
    let mut comments = HashMap::new();
    while let Some(identity) = fields.bytes()
        && let Some(comment) = fields.text()
    {
        comments.insert(identity.to_vec(), comment);
    }
    comments
}

/// Reads strings as ssh writes them: each follows its length in four bytes.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn bytes(&mut self) -> Option<&'a [u8]> {
        let (length, rest) = self.0.split_first_chunk()?;
        let (field, rest) = rest.split_at_checked(u32::from_be_bytes(*length) as usize)?;
        self.0 = rest;
        Some(field)
    }

    fn text(&mut self) -> Option<String> {
        let text = String::from_utf8_lossy(self.bytes()?);
        Some(text.chars().take(MAX_TEXT_CHARS).collect())
    }
}

fn sign_request(mut fields: Fields<'_>) -> Option<SignRequest<'_>> {
    let identity = fields.bytes()?;
    Some(SignRequest {
        identity,
        public_key: public_key(identity)?,
        data: signed_data(fields.bytes()?)?,
    })
}

fn signed_data(data: &[u8]) -> Option<SignedData> {
    if let Some(rest) = data.strip_prefix(b"SSHSIG") {
        let namespace = Fields(rest).text()?;
        return Some(SignedData::Signature { namespace });
    }
    let mut fields = Fields(data);
    let _session_id = fields.bytes()?;
    let mut fields = Fields(fields.0.strip_prefix(&[USER_AUTH_REQUEST])?);
    let user = fields.text()?;
    let _service = fields.bytes()?;
    let method = fields.bytes()?;
    method
        .starts_with(b"publickey")
        .then_some(SignedData::Login { user })
}

/// The key inside a certificate. A key is returned as it is.
fn public_key(identity: &[u8]) -> Option<Vec<u8>> {
    let mut fields = Fields(identity);
    let kind = fields.text()?;
    let Some(base) = kind.strip_suffix("-cert-v01@openssh.com") else {
        return Some(identity.into());
    };
    // `sk-` marks a key on a hardware token.
    let key_kind = if base.starts_with("sk-") {
        format!("{base}@openssh.com")
    } else {
        base.into()
    };
    let field_count = match base {
        "ssh-ed25519" => 1,
        "ssh-dss" => 4,
        _ if base.starts_with("sk-ecdsa") => 3,
        _ => 2,
    };
    let _nonce = fields.bytes()?;
    let mut key = with_length(key_kind.as_bytes());
    for _ in 0..field_count {
        key.extend(with_length(fields.bytes()?));
    }
    Some(key)
}

#[cfg(test)]
pub mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;
    use crate::testing::{ChunkedStream, block_on, chunk_lengths, config, damaged};

    /// Each kind of key, the kind of its certificates, and the number of its fields.
    const KINDS: [(&str, &str, usize); 6] = [
        ("ssh-ed25519", "ssh-ed25519", 1),
        ("ssh-rsa", "ssh-rsa", 2),
        ("ssh-dss", "ssh-dss", 4),
        ("ecdsa-sha2-nistp256", "ecdsa-sha2-nistp256", 2),
        ("sk-ssh-ed25519@openssh.com", "sk-ssh-ed25519", 2),
        (
            "sk-ecdsa-sha2-nistp256@openssh.com",
            "sk-ecdsa-sha2-nistp256",
            3,
        ),
    ];

    fn receive_all(bytes: &[u8], lengths: &[usize]) -> (Vec<Vec<u8>>, io::ErrorKind) {
        let mut stream = ChunkedStream::new(bytes, lengths);
        let mut messages = Vec::new();
        block_on(async {
            loop {
                match receive(&mut stream, Duration::from_secs(60)).await {
                    Ok(message) => messages.push(message),
                    Err(error) => return (messages, error.kind()),
                }
            }
        })
    }

    pub fn check_message(message: &[u8]) {
        let is_short = |text: &String| text.chars().count() <= MAX_TEXT_CHARS;
        assert!(comments(message).values().all(is_short));
        // Only these three kinds of request can reach the agent.
        match Request::parse(message) {
            Request::ListKeys => assert_eq!(message[0], LIST_KEYS),
            Request::BindSession => {
                assert!(message.starts_with(b"\x1b\0\0\0\x18session-bind@openssh.com"));
            }
            Request::Sign(request) => {
                assert!(message.starts_with(&[vec![SIGN], with_length(request.identity)].concat()));
                let (SignedData::Login { user: text } | SignedData::Signature { namespace: text }) =
                    &request.data;
                assert!(is_short(text));
            }
            Request::OtherExtension | Request::SignUnknown | Request::Other => {}
        }
    }

    pub fn check(bytes: &[u8], lengths: &[usize]) {
        let received = receive_all(bytes, lengths);
        assert_eq!(received, receive_all(bytes, &[usize::MAX]));
        let (messages, error) = received;
        let mut rest = bytes;
        for message in &messages {
            assert!(message.len() <= MAX_MESSAGE_BYTES as usize);
            rest = rest.strip_prefix(&with_length(message)[..]).unwrap();
            check_message(message);
        }
        // A length over the limit is refused before anything is allocated or awaited.
        let next_length = rest.first_chunk().copied().map(u32::from_be_bytes);
        assert_eq!(
            error == io::ErrorKind::InvalidData,
            next_length > Some(MAX_MESSAGE_BYTES)
        );
    }

    fn strings(fields: &[&[u8]]) -> Vec<u8> {
        fields.iter().flat_map(|field| with_length(field)).collect()
    }

    fn field() -> impl Strategy<Value = Vec<u8>> {
        prop::collection::vec(any::<u8>(), 0..120)
    }

    /// A public key, and a certificate for it.
    fn key_and_certificate() -> impl Strategy<Value = (Vec<u8>, Vec<u8>)> {
        (select(&KINDS[..]), field()).prop_map(|((kind, base, count), field)| {
            let fields = with_length(&field).repeat(count);
            let head = strings(&[format!("{base}-cert-v01@openssh.com").as_bytes(), b"nonce"]);
            (
                [&with_length(kind.as_bytes()), &fields[..]].concat(),
                [head, fields, strings(&[b"the rest"])].concat(),
            )
        })
    }

    fn message() -> impl Strategy<Value = Vec<u8>> {
        let identity = (key_and_certificate(), any::<bool>())
            .prop_map(|((key, certificate), is_plain)| if is_plain { key } else { certificate });
        let login = |user: Vec<u8>| {
            let fields = strings(&[&user, b"ssh-connection", b"publickey"]);
            [with_length(b"session"), vec![USER_AUTH_REQUEST], fields].concat()
        };
        let data = prop_oneof![
            field().prop_map(login),
            field().prop_map(|namespace| [&b"SSHSIG"[..], &with_length(&namespace)].concat()),
            field(),
        ];
        let extension = select(&["session-bind@openssh.com", "query"][..]);
        let (list, sign) = (vec![12, 0, 0, 0, 1], vec![SIGN]);
        prop_oneof![
            4 => (identity, data, select(vec![sign.clone(), sign, list]))
                .prop_map(|(identity, data, head)| [head, strings(&[&identity, &data])].concat()),
            1 => extension.prop_map(|name| [vec![EXTENSION], with_length(name.as_bytes())].concat()),
            1 => (0..30_u8).prop_map(|kind| vec![kind]),
        ]
    }

    fn stream() -> impl Strategy<Value = Vec<u8>> {
        let framed = prop_oneof![
            8 => damaged(message()).prop_map(|message| with_length(&message)),
            1 => (MAX_MESSAGE_BYTES..MAX_MESSAGE_BYTES + 2).prop_map(|n| n.to_be_bytes().to_vec()),
        ];
        prop::collection::vec(framed, 1..5).prop_map(|messages| messages.concat())
    }

    proptest! {
        #![proptest_config(config(300))]

        #[test]
        fn any_stream_gives_messages_within_the_limits_or_an_error(
            bytes in damaged(stream()),
            lengths in chunk_lengths(),
        ) {
            check(&bytes, &lengths);
        }

        #[test]
        fn a_certificate_counts_as_the_key_inside_it((key, certificate) in key_and_certificate()) {
            prop_assert_eq!(public_key(&certificate), Some(key));
        }
    }
}
