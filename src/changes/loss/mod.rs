//! Finds the calls that destroyed content which the user had, and which git does not have.
//!
//! The `Ledger` follows whose content each file holds. When a call is over, `lost` looks at what it did to the user's.

mod judge;
mod ledger;

pub use judge::lost;
pub use ledger::{Ledger, Suspects};
