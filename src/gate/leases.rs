//! The credentials that are on loan to the session. Their values stay with the proxy.

use jiff::Timestamp;

use super::Gate;
use crate::error::Result;
use crate::event::{Body, Grant};
use crate::policy::credentials::{Credential, Source};

pub(super) struct Lease {
    grant: Grant,
    is_revoked: bool,
}

impl Gate {
    fn lease_id(&self, credential: &Credential) -> String {
        format!(
            "{:.6}",
            blake3::hash(format!("{} {}", self.session, credential.name).as_bytes()).to_hex()
        )
    }

    /// Puts a lease on the timeline and among the grants.
    pub fn lend(&self, credential: &Credential) -> Result<()> {
        let ends = credential
            .ttl
            .filter(|_| credential.source == Source::Variable);
        let grant = Grant {
            id: self.lease_id(credential),
            rule: credential.describe(),
            source: format!("session {}", self.session),
            expires: ends.and_then(|ttl| Timestamp::now().checked_add(ttl).ok()),
        };
        self.state().leases.push(Lease {
            grant: grant.clone(),
            is_revoked: false,
        });
        self.record(None, Body::Grant(grant))
    }

    /// Why a lease is over, if it is.
    pub fn lease_ending(&self, credential: &Credential) -> Option<&'static str> {
        let id = self.lease_id(credential);
        self.state()
            .leases
            .iter()
            .find(|lease| lease.grant.id == id)
            .map_or(Some("was never lent"), Lease::ending)
    }

    pub(super) fn running_leases(&self) -> Vec<Grant> {
        self.state()
            .leases
            .iter()
            .filter(|lease| lease.ending().is_none())
            .map(|lease| lease.grant.clone())
            .collect()
    }

    /// Also closes the connections to its hosts, as a reply or a WebSocket could go on for ever.
    pub(super) fn revoke_lease(&self, id: &str) -> bool {
        let mut state = self.state();
        let Some(lease) = state
            .leases
            .iter_mut()
            .find(|lease| lease.grant.id == id && !lease.is_revoked)
        else {
            return false;
        };
        lease.is_revoked = true;
        let revoked = self
            .policy
            .credentials
            .iter()
            .find(|credential| self.lease_id(credential) == id);
        state.cut_flows(|flow| revoked.is_some_and(|credential| credential.goes_to(&flow.host)));
        true
    }
}

impl Lease {
    fn ending(&self) -> Option<&'static str> {
        let has_expired = self
            .grant
            .expires
            .is_some_and(|end| end <= Timestamp::now());
        self.is_revoked
            .then_some("was revoked")
            .or(has_expired.then_some("has expired"))
    }
}
