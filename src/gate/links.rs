//! Hard links: a file with several names can be changed under the rules of any one of them.

use std::path::Path;

use super::Gate;
use crate::changes::Keep;
use crate::event::Access;
use crate::policy::Zone;

impl Gate {
    /// Whether a second name for a file could be used to change it unseen. If so, programs must copy.
    pub fn may_link(&self, from: &Path, to: &Path) -> bool {
        let files = &self.policy.files;
        let area = |path: &Path| match files.zone(path) {
            _ if files.forbidden(path, true).is_some()
                || self.is_secret(path)
                || self.limiting_rule(&Access::write(path)).is_some() =>
            {
                None
            }
            Zone::Outside => self.is_temp(path).then_some(Keep::IfPossible),
            _ if files.is_vetted(path) => None,
            Zone::State => Some(Keep::IfPossible),
            Zone::Work if files.is_unversioned(path) => Some(Keep::Never),
            Zone::Work => Some(Keep::Always),
        };
        area(from).is_some() && area(from) == area(to)
    }

    /// Whether a change to `path` is saved, so that it can be undone.
    pub fn is_versioned(&self, path: &Path) -> bool {
        self.policy.files.zone(path) == Zone::Work && !self.policy.files.is_unversioned(path)
    }
}
