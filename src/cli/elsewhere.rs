//! When the latest session has no change to show or undo, points to the one that has.

use std::io::IsTerminal;

use super::output;
use crate::error::Result;
use crate::event::text::local_time;
use crate::review::StoredReview;
use crate::timeline::{SessionInfo, Store};

/// Names the latest other session of the workspace that has standing changes. With `may_offer` and a terminal, the user
/// can take it instead. `command` is the one that is running.
pub fn offer(
    store: &Store,
    latest: &SessionInfo,
    command: &str,
    may_offer: bool,
) -> Result<Option<SessionInfo>> {
    let same_place =
        |other: &SessionInfo| other.id != latest.id && other.workspace == latest.workspace;
    for other in store.sessions()?.into_iter().filter(same_place) {
        let counts = StoredReview::count_files(store, &other)?;
        if counts.total() == 0 {
            continue;
        }
        let day = local_time(other.started, "%Y-%m-%d %H:%M");
        output::say(&format!(
            "session {} ({day}) has {}: chiton {command} {0}",
            other.id,
            counts.describe()
        ));
        let has_terminal = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
        if may_offer && has_terminal && output::confirm("Use that session?")? {
            return store
                .find_session(Some(&other.id.0), &latest.location)
                .map(Some);
        }
        break;
    }
    Ok(None)
}
