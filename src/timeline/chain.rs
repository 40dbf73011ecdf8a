//! Each event is hashed with the hash before it, and the last hash of each session is signed.

use std::io::{BufWriter, Write};
use std::path::Path;

use jiff::Timestamp;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::canonical::{self, Fields};
use super::database::{damaged, from_json, to_json};
use crate::event::{CallId, SessionId};

/// The name of the chain that lists the sessions. No session has it.
pub const LEDGER: &str = "ledger";
pub const COLUMNS: &str = "session, seq, time, call, body, hash";

pub struct Key {
    pair: Ed25519KeyPair,
    /// The head that this process signed last, which it need not check again.
    latest: std::sync::Mutex<Option<(String, Head)>>,
}

impl Key {
    pub fn load_or_make(file: &Path) -> std::io::Result<Self> {
        if !file.exists() {
            let mut draft = tempfile::NamedTempFile::new_in(file.parent().unwrap_or(file))?;
            draft.write_all(hex::encode(crate::sync::random::<32>()?).as_bytes())?;
            draft.as_file().sync_all()?;
            draft.persist_noclobber(file)?;
        }
        let seed = hex::decode(std::fs::read_to_string(file)?.trim()).ok();
        let pair = seed.and_then(|seed| Ed25519KeyPair::from_seed_unchecked(&seed).ok());
        let damaged = || {
            std::io::Error::other(format!(
                "{} is damaged; restore it, or delete it for a new key",
                file.display()
            ))
        };
        Ok(Self {
            pair: pair.ok_or_else(damaged)?,
            latest: std::sync::Mutex::default(),
        })
    }

    pub fn public(&self) -> String {
        hex::encode(self.pair.public_key())
    }
}

/// The end of a chain.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Head {
    pub seq: u64,
    pub hash: String,
    pub signature: String,
}

/// What an export's last line carries.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Seal {
    pub key: String,
    pub signature: String,
}

impl Head {
    fn message(&self, chain: &str) -> String {
        format!("chiton head\n{chain}\n{}\n{}", self.seq, self.hash)
    }

    pub fn is_signed_by(&self, public_key: &str, chain: &str) -> bool {
        let (Ok(key), Ok(signature)) = (hex::decode(public_key), hex::decode(&self.signature))
        else {
            return false;
        };
        UnparsedPublicKey::new(&ED25519, key)
            .verify(self.message(chain).as_bytes(), &signature)
            .is_ok()
    }

    pub fn read(db: &Connection, chain: &str) -> rusqlite::Result<Option<Self>> {
        let read = |row: &Row| {
            Ok(Self {
                seq: row.get::<_, i64>(0)?.cast_unsigned(),
                hash: row.get(1)?,
                signature: row.get(2)?,
            })
        };
        db.prepare_cached("SELECT seq, hash, signature FROM heads WHERE chain = ?")?
            .query_row([chain], read)
            .optional()
    }

    /// Where to go on from. A head that is not this key's is not built on, as signing that would hide the damage.
    pub fn to_extend(
        db: &Connection,
        key: &Key,
        chain: &str,
        last_seq: u64,
    ) -> rusqlite::Result<Self> {
        let is_ours = |head: &Self| {
            *crate::sync::lock(&key.latest) == Some((chain.into(), head.clone()))
                || head.is_signed_by(&key.public(), chain)
        };
        Ok(match Self::read(db, chain)? {
            Some(head) if is_ours(&head) && head.seq >= last_seq => head,
            None if last_seq == 0 => Self::default(),
            _ => Self {
                seq: last_seq,
                hash: "broken".into(),
                signature: String::new(),
            },
        })
    }

    /// Gives `record` the next `seq`, and moves the head to it.
    pub fn advance(&mut self, record: &mut Value) {
        self.seq += 1;
        record["seq"] = self.seq.into();
        self.hash = link(&self.hash, record);
    }

    /// Gives an event the next `seq`, and moves the head to it. `body` is its JSON object, with the keys in any
    /// order, and `time` is as it is stored. Returns its kind.
    pub fn advance_json<'a>(
        &mut self,
        session: &SessionId,
        time: &str,
        call: Option<CallId>,
        body: &'a str,
    ) -> rusqlite::Result<Option<&'a str>> {
        let own = canonical::fields(body).map_err(damaged)?;
        let kind = own.iter().find(|(key, _)| key == "kind");
        let kind = kind.map(|(_, kind)| kind.trim_matches('"'));
        let envelope = Envelope::new(session, self.seq + 1, time, call)?;
        self.hash = link_fields(&self.hash, envelope.around(own)).map_err(damaged)?;
        self.seq += 1;
        Ok(kind)
    }

    pub fn save(mut self, db: &Connection, key: &Key, chain: &str) -> rusqlite::Result<()> {
        self.signature = hex::encode(key.pair.sign(self.message(chain).as_bytes()));
        *crate::sync::lock(&key.latest) = Some((chain.into(), self.clone()));
        let row = params![chain, self.seq.cast_signed(), self.hash, self.signature];
        db.prepare_cached("INSERT OR REPLACE INTO heads VALUES (?, ?, ?, ?)")?
            .execute(row)
            .map(drop)
    }
}

/// What is hashed with an event's body, each as JSON.
pub struct Envelope([(&'static str, Option<String>); 4]);

impl Envelope {
    pub fn new(
        session: &SessionId,
        seq: u64,
        time: &str,
        call: Option<CallId>,
    ) -> rusqlite::Result<Self> {
        Ok(Self([
            ("session", Some(to_json(session)?)),
            ("seq", Some(seq.to_string())),
            ("time", Some(to_json(&time)?)),
            ("call", call.map(|call| call.to_string())),
        ]))
    }

    pub fn around<'a>(&'a self, mut fields: Fields<'a>) -> Fields<'a> {
        for (name, value) in &self.0 {
            if let Some(value) = value {
                fields.retain(|(key, _)| key != name);
                fields.push(((*name).into(), value));
            }
        }
        fields
    }
}

/// BLAKE3 of the previous hash, then of the record as compact JSON with sorted keys. It has no `hash` or `seal`.
pub fn link(previous: &str, record: &mut Value) -> String {
    record.sort_all_objects();
    let mut text = Vec::with_capacity(512);
    text.extend(previous.as_bytes());
    // A value can always be written to memory.
    let _ = serde_json::to_writer(&mut text, record);
    blake3::hash(&text).to_hex().to_string()
}

/// The same as `link`, for a record that is still text.
pub fn link_fields(previous: &str, fields: Fields) -> std::io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    let mut text = BufWriter::new(&mut hasher);
    text.write_all(previous.as_bytes())?;
    canonical::write_object(fields, &mut text)?;
    text.flush()?;
    drop(text);
    Ok(hasher.finalize().to_hex().to_string())
}

/// An event as it is exported, from a row of `COLUMNS`.
pub fn record(row: &Row) -> rusqlite::Result<Value> {
    let mut record: serde_json::Map<String, Value> = from_json(row, 4)?;
    if let Some(call) = row.get::<_, Option<i64>>(3)? {
        record.insert("call".into(), call.into());
    }
    record.insert("seq".into(), row.get::<_, i64>(1)?.into());
    for (name, column) in [("session", 0), ("time", 2), ("hash", 5)] {
        if let Some(text) = row.get::<_, Option<String>>(column)? {
            record.insert(name.into(), text.into());
        }
    }
    Ok(record.into())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LedgerAction {
    Created,
    /// It was recorded by a version that kept no chain, and has had one since.
    Sealed,
    /// It died, and recovery has signed the rest of its log.
    Recovered,
    Deleted,
}

/// The hash of a session's row. None if there is no such session.
pub fn digest(db: &Connection, session: &SessionId) -> rusqlite::Result<Option<String>> {
    let query = "SELECT json_array(id, started, workspace, command) FROM sessions WHERE id = ?";
    let row: Option<String> = db
        .prepare_cached(query)?
        .query_row([&session.0], |row| row.get(0))
        .optional()?;
    Ok(row.map(|row| blake3::hash(row.as_bytes()).to_hex().to_string()))
}

pub fn add_to_ledger(
    db: &Connection,
    key: &Key,
    session: &SessionId,
    entry: LedgerAction,
) -> rusqlite::Result<()> {
    add_to_ledger_with(db, key, session, entry, json!({}))
}

/// `record` is an object with further fields for the entry.
pub fn add_to_ledger_with(
    db: &Connection,
    key: &Key,
    session: &SessionId,
    entry: LedgerAction,
    mut record: Value,
) -> rusqlite::Result<()> {
    let last: i64 = db.query_row("SELECT coalesce(max(seq), 0) FROM ledger", [], |row| {
        row.get(0)
    })?;
    let mut head = Head::to_extend(db, key, LEDGER, last.cast_unsigned())?;
    record["kind"] = json!(entry);
    record["session"] = json!(session);
    record["time"] = json!(Timestamp::now());
    record["digest"] = json!(digest(db, session)?);
    head.advance(&mut record);
    db.execute(
        "INSERT INTO ledger VALUES (?, ?, ?)",
        params![head.seq.cast_signed(), record.to_string(), head.hash],
    )?;
    head.save(db, key, LEDGER)
}

/// Gives chains to the sessions of a store that had none.
pub fn seal_all(db: &Connection, key: &Key) -> rusqlite::Result<()> {
    let sessions: Vec<String> = db
        .prepare("SELECT id FROM sessions ORDER BY rowid")?
        .query_map([], |row| row.get(0))?
        .collect::<Result<_, _>>()?;
    for session in sessions {
        let mut head = Head::default();
        let mut events = db.prepare(&format!(
            "SELECT {COLUMNS} FROM events WHERE session = ? ORDER BY seq"
        ))?;
        let mut rows = events.query([&session])?;
        while let Some(row) = rows.next()? {
            head.seq = row.get::<_, i64>(1)?.cast_unsigned();
            // An event that cannot be read must not keep the rest of the store shut. `verify` reports it.
            head.hash = link(&head.hash, &mut record(row).unwrap_or_default());
            let update = "UPDATE events SET hash = ? WHERE session = ? AND seq = ?";
            db.prepare_cached(update)?.execute(params![
                head.hash,
                session,
                head.seq.cast_signed()
            ])?;
        }
        head.save(db, key, &session)?;
        add_to_ledger(db, key, &SessionId(session), LedgerAction::Sealed)?;
    }
    Ok(())
}
