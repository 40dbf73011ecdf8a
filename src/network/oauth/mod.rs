//! OAuth: the requests by which tokens are issued, refreshed and revoked.

pub mod fields;
pub mod google;
pub mod refresh;
