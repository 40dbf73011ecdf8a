//! Gives the agent stand-ins for the tokens in its log-in file, and puts the tokens back when it saves that file.
//!
//! A stand-in means whatever the real file holds at the moment of its use. So a refresh by another session, or by
//! a run outside chiton, counts here at once, and no session writes an old token over a new one.

pub mod file;

use std::path::Path;
use std::sync::Mutex;

use serde_json::Value;

use self::file::Locked;
use crate::error::{Context, Error, Result};
use crate::event::secrets;
use crate::policy::Policy;
use crate::policy::credentials::{Credential, STAND_IN_END, new_mark, prefix_of};
use crate::policy::logins::{Login, Token, parse};
use crate::sync::lock;

const MAX_STAND_INS: usize = 256;

struct StandIn {
    mark: String,
    token: Token,
    /// From a new log-in, until the agent has saved it at one of the file's known keys.
    unsaved: Option<String>,
}

/// What a stand-in stands for.
pub struct Meaning {
    pub token: Token,
    /// None for the token that the file holds.
    pub unsaved: Option<String>,
}

pub struct LentLogin {
    pub credential: Credential,
    pub login: Login,
    /// Those for the file's own tokens come first.
    stand_ins: Mutex<Vec<StandIn>>,
}

pub struct Logins(pub Vec<LentLogin>);

impl Logins {
    pub fn new(policy: &Policy) -> Result<Self> {
        let mut all = Vec::new();
        for credential in &policy.credentials {
            if let Some(login) = credential.login() {
                all.push(LentLogin::new(credential, login)?);
            }
        }
        Ok(Self(all))
    }

    pub fn in_file(&self, path: &Path) -> Option<&LentLogin> {
        self.0.iter().find(|lent| lent.login.file.is_at(path))
    }
}

/// Agents read the claims of a JSON Web Token, which is worthless without its signature.
fn stand_in_for(value: &str, mark: &str) -> String {
    match value.split('.').collect::<Vec<_>>()[..] {
        [header, claims, _] if header.starts_with("eyJ") => format!("{header}.{claims}.{mark}"),
        _ => format!("{}{mark}", prefix_of(value)),
    }
}

/// Whether this is what is left of a JSON object whose writing has not ended.
fn is_cut_short(content: &[u8]) -> bool {
    let start = String::from_utf8_lossy(content);
    let start = start.trim_start_matches('\u{feff}').trim_start();
    start.is_empty() || start.starts_with('{') && parse(content).is_null()
}

impl LentLogin {
    fn new(credential: &Credential, login: &Login) -> Result<Self> {
        let mut stand_ins = Vec::new();
        for token in login.file.keys.keys() {
            stand_ins.push(StandIn {
                mark: new_mark()?,
                token: *token,
                unsaved: None,
            });
        }
        Ok(Self {
            credential: credential.clone(),
            login: login.clone(),
            stand_ins: stand_ins.into(),
        })
    }

    /// None if this is not one of its stand-ins.
    pub fn meaning_of(&self, text: &str) -> Option<Meaning> {
        let stand_ins = lock(&self.stand_ins);
        let found = stand_ins
            .iter()
            .find(|stand_in| text.ends_with(&stand_in.mark))?;
        Some(Meaning {
            token: found.token,
            unsaved: found.unsaved.clone(),
        })
    }

    pub fn value_of(&self, meaning: Meaning) -> Result<String> {
        let in_file = || {
            let content = file::content_of(&self.login.file);
            self.login
                .file
                .token_in(&content, meaning.token)
                .map(Into::into)
        };
        meaning.unsaved.or_else(in_file).ok_or_else(logged_out)
    }

    /// Each real token, with its stand-in.
    pub fn secrets(&self) -> Vec<(String, String)> {
        self.secrets_with(&file::content_of(&self.login.file))
    }

    fn secrets_with(&self, content: &Value) -> Vec<(String, String)> {
        let mut pairs = Vec::new();
        for StandIn {
            mark,
            token,
            unsaved,
        } in lock(&self.stand_ins).iter()
        {
            if let Some(value) = unsaved
                .as_deref()
                .or(self.login.file.token_in(content, *token))
            {
                self.credential.redact(value);
                pairs.push((value.into(), stand_in_for(value, mark)));
            }
        }
        pairs
    }

    /// The stand-in for a token that the file holds.
    pub fn stand_in_for_saved(&self, token: Token, value: &str) -> Option<String> {
        let stand_ins = lock(&self.stand_ins);
        let is_it = |stand_in: &&StandIn| stand_in.token == token && stand_in.unsaved.is_none();
        Some(stand_in_for(value, &stand_ins.iter().find(is_it)?.mark))
    }

    /// A stand-in for a token that is not in the file.
    pub fn stand_in_for_new(&self, token: Token, value: &str) -> Result<String> {
        secrets::learn(value);
        let mut stand_ins = lock(&self.stand_ins);
        if stand_ins.len() == MAX_STAND_INS {
            return Err(Error::new(
                "this session has had too many log-ins; start another",
            ));
        }
        let mark = new_mark()?;
        let stand_in = stand_in_for(value, &mark);
        stand_ins.push(StandIn {
            mark,
            token,
            unsaved: Some(value.into()),
        });
        Ok(stand_in)
    }

    /// The file as the agent finds it.
    pub fn copy(&self) -> Vec<u8> {
        let bytes = file::bytes_of(&self.login.file);
        if is_cut_short(&bytes) {
            return Vec::new();
        }
        let real = parse(&bytes);
        if real.is_null() {
            return bytes;
        }
        let mut content = real.clone();
        for token in self.login.file.keys.keys() {
            let value = self.login.file.token_in(&real, *token);
            if let Some(stand_in) = value.and_then(|value| self.stand_in_for_saved(*token, value)) {
                self.login.file.set_token(&mut content, *token, &stand_in);
            }
        }
        let mut text = format!("{content:#}");
        for (value, stand_in) in self.secrets_with(&real) {
            if self.credential.is_secret(&value) {
                text = text.replace(&value, &stand_in);
            }
        }
        text.into()
    }

    /// Replaces the real file with what the agent wrote. After an error it is as it was.
    pub fn save(&self, written: &[u8]) -> Result<()> {
        const STEP: &str = "cannot save the log-in";
        if is_cut_short(written) {
            return Err(Error::new("the new log-in is not whole"));
        }
        let locked = Locked::take(&self.login.file).context(STEP)?;
        if memchr::memmem::find(written, STAND_IN_END.as_bytes()).is_none() {
            return locked.replace(written).context(STEP);
        }
        let old = file::content_of(&self.login.file);
        let mut new = parse(written);
        let mut saved = Vec::new();
        for (token, key) in &self.login.file.keys {
            let Some(Value::String(place)) = new.pointer_mut(key) else {
                continue;
            };
            let value = match self.meaning_of(place) {
                Some(Meaning {
                    unsaved: Some(value),
                    ..
                }) => value,
                Some(meaning) if meaning.token == *token => self
                    .login
                    .file
                    .token_in(&old, *token)
                    .ok_or_else(logged_out)?
                    .into(),
                _ => continue,
            };
            saved.push((*token, value.clone()));
            *place = value;
        }
        let text = self.with_new_tokens(format!("{new:#}"));
        // A later session would show a token at any other key to the agent.
        if new.is_null() || text.contains(STAND_IN_END) {
            return Err(Error::new(
                "it has a stand-in where chiton expects no such token; log in outside chiton",
            ));
        }
        locked.replace(text.as_bytes()).context(STEP)?;
        for stand_in in lock(&self.stand_ins).iter_mut() {
            if let Some((token, _)) = saved
                .iter()
                .find(|(_, value)| stand_in.unsaved.as_ref() == Some(value))
            {
                stand_in.token = *token;
                stand_in.unsaved = None;
            }
        }
        Ok(())
    }

    /// A newer agent may keep a new log-in at other keys, and must find it there after the session.
    fn with_new_tokens(&self, mut text: String) -> String {
        for StandIn { mark, unsaved, .. } in lock(&self.stand_ins).iter() {
            if let Some(value) = unsaved {
                let quoted = Value::from(stand_in_for(value, mark)).to_string();
                text = text.replace(&quoted, &Value::from(value.as_str()).to_string());
            }
        }
        text
    }

    /// Whether the latest log-in of this session ends with it, as the agent did not keep it in the file.
    pub fn is_unsaved(&self) -> bool {
        let stand_ins = lock(&self.stand_ins);
        let latest = stand_ins
            .iter()
            .rfind(|stand_in| stand_in.token == Token::Refresh);
        latest
            .and_then(|stand_in| stand_in.unsaved.as_ref())
            .is_some_and(|value| {
                let content = file::bytes_of(&self.login.file);
                memchr::memmem::find(&content, value.as_bytes()).is_none()
            })
    }
}

pub fn logged_out() -> Error {
    Error::new("the log-in is gone from its file; log in again")
}
