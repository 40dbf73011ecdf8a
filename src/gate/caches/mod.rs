//! Shows the agent what the user's package caches hold, as links in its private ones.

mod links;

use std::sync::{Arc, Once};

use super::context::Context;

pub struct Caches {
    context: Arc<Context>,
    /// One for each cache of the policy.
    linked: Vec<Once>,
}

impl Caches {
    pub fn new(context: Arc<Context>) -> Self {
        let caches = &context.policy.toolchains.caches;
        Self {
            linked: caches.iter().map(|_| Once::new()).collect(),
            context,
        }
    }

    /// Brings the caches of this program up to date, the first time in a session.
    pub fn before_running(&self, argv: &[String]) {
        let policy = &self.context.policy;
        if !policy.capabilities.acts_on_paths() {
            return;
        }
        for (cache, linked) in policy.toolchains.caches.iter().zip(&self.linked) {
            if !linked.is_completed() && cache.is_used_by(argv) {
                linked.call_once(|| links::update(cache, &policy.toolchains.private));
            }
        }
    }
}
