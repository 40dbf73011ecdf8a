//! The earlier sessions of a resumed conversation. They are read from the store on a thread of their own.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};

use crate::error::Result;
use crate::event::SessionId;
use crate::review::Review;
use crate::sync::Waker;
use crate::timeline::Store;
use crate::ui::panes::Earlier;

/// How many events are folded in before old ones are dropped, as in a live view.
const TRIM_EVERY: u64 = 1000;

pub struct EarlierSessions {
    store: Arc<Store>,
    wake: Waker,
    wanted: Vec<SessionId>,
    loading: Option<Receiver<Result<Vec<Earlier>>>>,
    /// Oldest first.
    pub loaded: Vec<Earlier>,
}

impl EarlierSessions {
    pub fn new(store: Arc<Store>, wake: Waker) -> Self {
        Self {
            store,
            wake,
            wanted: Vec::new(),
            loading: None,
            loaded: Vec::new(),
        }
    }

    /// Takes what has been read, and starts on `sessions` if they are new.
    pub fn update(&mut self, sessions: &[SessionId]) -> Result<()> {
        if self.wanted != sessions {
            self.wanted = sessions.into();
            self.reload();
        }
        if let Some(loaded) = self
            .loading
            .as_ref()
            .and_then(|loading| loading.try_recv().ok())
        {
            self.loaded = loaded?;
        }
        Ok(())
    }

    pub fn reload(&mut self) {
        let (sender, receiver) = channel();
        self.loading = Some(receiver);
        let (store, wake, wanted) = (self.store.clone(), self.wake.clone(), self.wanted.clone());
        std::thread::spawn(move || {
            // A newer load may have taken the place of this one.
            let _ = sender.send(
                wanted
                    .into_iter()
                    .map(|session| load(&store, session))
                    .collect(),
            );
            wake();
        });
    }
}

fn load(store: &Store, session: SessionId) -> Result<Earlier> {
    let mut review = Review::default();
    store.each_event(&session, 0, |event| {
        review.add(&event);
        if event.seq % TRIM_EVERY == 0 {
            review.forget_old();
        }
    })?;
    Ok(Earlier { session, review })
}
