//! Asks and their answers, grants, and the leases of credentials.

mod ask;
mod grants;
mod leases;
mod permits;
mod queue;
mod signing;

pub use ask::{Answer, Approval, Ask, Detail, FILE_HEADING, Question};
pub use grants::{Answerer, Grants};
pub use leases::Leases;
pub use queue::{Approvals, CallHeading};
