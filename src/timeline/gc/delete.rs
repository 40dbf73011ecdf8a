//! Deletes a session in two steps.
//!
//! One small transaction takes it off the list of sessions and names it in `deletions`. Its other rows go in many
//! more, which the next `gc` or `delete` takes up if this one is killed.

use rusqlite::{Connection, OptionalExtension};

use crate::error::{Error, Result};
use crate::event::{FilePath, SessionId};
use crate::timeline::Store;
use crate::timeline::batches::Batches;
use crate::timeline::chain::{self, LedgerAction};

/// Its events and its content stay until `sweep`.
pub fn delete_session(store: &Store, session: &SessionId) -> Result<()> {
    let _claim = store
        .claim(session)?
        .ok_or_else(|| Error::new(format!("session {session} is running")).hint("end it first"))?;
    let batches = store.batches();
    let query = "SELECT workspace FROM sessions own WHERE id = ?1
        AND NOT EXISTS (SELECT 1 FROM sessions WHERE workspace = own.workspace AND id != ?1)";
    let abandoned: Option<String> = store.db.read(|db| {
        db.query_row(query, [&session.0], |row| row.get(0))
            .optional()
    })?;
    if let Some(workspace) = abandoned {
        delete_baseline(store, &batches, &workspace)?;
    }
    batches.run(|db| unlist(db, &store.key, session))?;
    remove_files(store, session);
    Ok(())
}

/// Half a baseline does no harm: the next session reads the other files again.
fn delete_baseline(store: &Store, batches: &Batches, workspace: &str) -> Result<()> {
    // A session that is starting has no row yet, and may be using it.
    let lock = store.baselines().lock_file(&FilePath::decode(workspace));
    if lock.as_ref().is_ok_and(|file| file.try_lock().is_ok()) {
        delete_rows(batches, ("baselines", "workspace", "path"), workspace)?;
    }
    Ok(())
}

fn unlist(db: &Connection, key: &chain::Key, session: &SessionId) -> rusqlite::Result<()> {
    chain::add_to_ledger(db, key, session, LedgerAction::Deleted)?;
    db.execute("INSERT OR IGNORE INTO deletions VALUES (?)", [&session.0])?;
    for rows in [
        "scanning WHERE session",
        "heads WHERE chain",
        "shipments WHERE session",
        "logs WHERE session",
        "notices WHERE session",
        "sessions WHERE id",
    ] {
        db.execute(&format!("DELETE FROM {rows} = ?"), [&session.0])?;
    }
    Ok(())
}

fn remove_files(store: &Store, session: &SessionId) {
    store.recovery_files(session).remove();
    store.side_files().remove_notes(session);
    let run_files =
        ["lock", "token", "sock"].map(|kind| store.run_folder().join(format!("{session}.{kind}")));
    // Not every session has each of these.
    for file in run_files.into_iter().chain([store.recording(session)]) {
        let _ = std::fs::remove_file(file);
    }
}

/// Deletes the remaining rows of each session in `deletions`.
pub fn finish_deletions(store: &Store, batches: &Batches) -> Result<()> {
    for session in store.deleted_sessions()? {
        remove_files(store, &session);
        for table in [
            ("restores", "session", "rowid"),
            ("open_writes", "session", "path"),
            ("parts", "session", "rowid"),
            ("events", "session", "seq"),
        ] {
            delete_rows(batches, table, &session.0)?;
        }
        batches.run(|db| db.execute("DELETE FROM deletions WHERE session = ?", [&session.0]))?;
    }
    Ok(())
}

/// Deletes the rows of `table` whose `column` is `value`. `key` tells them apart.
fn delete_rows(
    batches: &Batches,
    (table, column, key): (&str, &str, &str),
    value: &str,
) -> Result<()> {
    let statement = format!(
        "DELETE FROM {table} WHERE {column} = ?1
            AND {key} IN (SELECT {key} FROM {table} WHERE {column} = ?1 LIMIT ?2)"
    );
    loop {
        let rows = batches.rows();
        let delete = |zeroing: &str| {
            batches.run(|db| {
                db.pragma_update(None, "secure_delete", zeroing)?;
                db.execute(&statement, (value, rows as i64))
            })
        };
        // A full disk has no room to log the zeroing of a huge row. Its pages are cut off the file afterwards.
        if delete("ON").or_else(|_| delete("FAST"))? < rows {
            return Ok(());
        }
    }
}
