//! The credentials that are on loan to the session. Their values stay with the proxy.

use std::sync::{Arc, Mutex};

use jiff::Timestamp;

use crate::error::Result;
use crate::event::{Body, Grant, SessionId};
use crate::policy::credentials::{Credential, Source};
use crate::sync::lock;
use crate::timeline::Recorder;

struct Lease {
    /// The credential's.
    name: String,
    grant: Grant,
    is_revoked: bool,
}

impl Lease {
    fn ending(&self) -> Option<&'static str> {
        if self.is_revoked {
            Some("was revoked")
        } else if self
            .grant
            .expires
            .is_some_and(|end| end <= Timestamp::now())
        {
            Some("has expired")
        } else {
            None
        }
    }
}

pub struct Leases {
    recorder: Arc<Recorder>,
    session: SessionId,
    all: Mutex<Vec<Lease>>,
}

impl Leases {
    pub fn new(recorder: Arc<Recorder>, session: SessionId) -> Self {
        Self {
            recorder,
            session,
            all: Mutex::default(),
        }
    }

    /// Puts a lease on the timeline and among the grants.
    pub fn lend(&self, credential: &Credential) -> Result<()> {
        let hash = blake3::hash(format!("{} {}", self.session, credential.name).as_bytes());
        let lifetime = credential
            .ttl
            .filter(|_| credential.source == Source::Variable);
        let grant = Grant {
            id: format!("{:.6}", hash.to_hex()),
            rule: credential.describe(),
            source: format!("session {}", self.session),
            expires: lifetime.and_then(|lifetime| Timestamp::now().checked_add(lifetime).ok()),
        };
        lock(&self.all).push(Lease {
            name: credential.name.clone(),
            grant: grant.clone(),
            is_revoked: false,
        });
        self.recorder.record(None, Body::Grant(grant))
    }

    /// How a lease came to be over, if it is.
    pub fn ending(&self, credential: &Credential) -> Option<&'static str> {
        match lock(&self.all)
            .iter()
            .find(|lease| lease.name == credential.name)
        {
            Some(lease) => lease.ending(),
            None => Some("was never lent"),
        }
    }

    pub fn running(&self) -> Vec<Grant> {
        let all = lock(&self.all);
        all.iter()
            .filter(|lease| lease.ending().is_none())
            .map(|lease| lease.grant.clone())
            .collect()
    }

    /// Returns the name of the credential, if this is the id of a lease.
    pub fn revoke(&self, id: &str) -> Option<String> {
        let mut all = lock(&self.all);
        let lease = all
            .iter_mut()
            .find(|lease| lease.grant.id == id && !lease.is_revoked)?;
        lease.is_revoked = true;
        self.recorder.note(None, Body::Revoke { id: id.into() });
        Some(lease.name.clone())
    }
}
