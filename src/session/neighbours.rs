//! Lets each session know how many asks wait in the others, with no daemon between them. A session that has asks
//! keeps their number in a file.

use std::path::PathBuf;
use std::sync::Arc;

use crate::event::SessionId;
use crate::gate::Gate;
use crate::sync::Waker;
use crate::timeline::Store;

fn folder(store: &Store) -> PathBuf {
    store.run_folder().join("asking")
}

/// Keeps this session's file up to date, until the result is dropped.
pub fn publish_asks(gate: &Arc<Gate>) -> Waker {
    let context = gate.context.clone();
    let (subscribed, changes) = context.approvals.watchers.subscribe();
    std::thread::spawn(move || {
        let folder = folder(&context.store);
        let file = folder.join(&context.session.0);
        // A number that cannot be written is only missing from other status lines.
        for () in changes {
            let _ = match context.approvals.pending().len() {
                0 => std::fs::remove_file(&file),
                asks => std::fs::create_dir_all(&folder)
                    .and_then(|()| std::fs::write(&file, asks.to_string())),
            };
        }
    });
    subscribed
}

pub fn asks_elsewhere(store: &Store, own: &SessionId) -> usize {
    let mut asks = 0;
    for entry in std::fs::read_dir(folder(store))
        .into_iter()
        .flatten()
        .flatten()
    {
        let session = SessionId(entry.file_name().to_string_lossy().into());
        if !store.is_held(&session) {
            let _ = std::fs::remove_file(entry.path());
        } else if session != *own {
            let number = std::fs::read_to_string(entry.path()).unwrap_or_default();
            asks += number.parse().unwrap_or(1);
        }
    }
    asks
}
