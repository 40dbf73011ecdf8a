//! The store: sessions and their events in SQLite, with file content beside it.
//!
//! `Store` itself handles sessions and events. Each other table has a view of its own, as in
//! `store.pins().list()`.

mod ballast;
mod baselines;
mod batches;
mod blobs;
mod canonical;
mod chain;
mod checker;
mod database;
mod disk;
mod events;
mod export;
mod forks;
mod frames;
pub mod gc;
mod in_progress;
mod indexer;
mod log;
mod notices;
mod open_writes;
mod parts;
mod pins;
mod provenance;
mod recorder;
mod records;
mod restores;
mod rows;
mod schema;
mod sessions;
mod shipments;
mod side_files;
mod signed_answers;
mod streams;
mod temp_files;
mod verify;

use std::collections::HashSet;
use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rusqlite::Connection;

pub use baselines::{BaselineFile, BaselineLock, ScanScope, ScanStamp};
pub use blobs::{Blobs, Budget};
pub use forks::Fork;
pub use in_progress::RecoveryFiles;
pub use log::{Log, Record as LogRecord, Recovered, UnderWay};
pub use notices::Notice;
pub use open_writes::OpenWrite;
pub use pins::Pin;
pub use provenance::{Author, Input, InputKind, Provenance, Use};
pub use recorder::Recorder;
pub use records::restore_seq;
pub use sessions::{Claim, SessionInfo};
pub use side_files::{Note, SideFiles};
pub use streams::Streams;
pub use verify::{Report, Standing, verify_export, verify_store};

use self::baselines::BaselineTable;
use self::database::{Db, IF_DAMAGED, IF_UNUSABLE, explain};
use self::forks::ForkTable;
use self::notices::NoticeTable;
use self::open_writes::OpenWriteTable;
use self::pins::PinTable;
use self::provenance::ProvenanceTable;
use self::records::Records;
use self::restores::RestoreTable;
use self::schema::{FORMAT, connect};
use self::shipments::ShipmentTable;
use self::temp_files::TempFileTable;
use crate::error::{Context, Error, Result};
use crate::event::SessionId;

/// How many events are read at a time.
pub const PAGE: usize = 500;
const PINS: &str = "run/pins";
const RECOVERY: &str = "run/recovery";

pub struct Store {
    folder: PathBuf,
    db: Db,
    key: chain::Key,
    pub blobs: Blobs,
    /// A problem that was found on opening it, to be shown to the user.
    pub warning: Option<String>,
    /// Last, so that it ends after the database is closed.
    _loan: Option<ballast::Loan>,
}

impl Store {
    /// For a command of the user's. On a full disk it gets the ballast's room.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::open_with(folder, ballast::Loan::if_disk_is_full(folder))
    }

    pub fn open_for_session(folder: &Path, max_size: u64) -> Result<Self> {
        ballast::check_room_to_start(folder)?;
        let store = Self::open_with(folder, None)?;
        store.top_up_ballast(max_size);
        Ok(store)
    }

    fn open_with(folder: &Path, loan: Option<ballast::Loan>) -> Result<Self> {
        let fail = |error: Error| error.hint(IF_UNUSABLE);
        let step = format!("cannot open the store in {}", folder.display());
        let _guard = create_and_lock(folder).context(&step).map_err(fail)?;
        let blobs = Blobs::of_store(folder);
        let file = folder.join("timeline.db");
        // A new timeline would hide the loss, and `gc` would then delete the content too.
        if !blobs.is_empty() && !file.metadata().is_ok_and(|file| file.len() > 0) {
            return Err(Error::new(format!(
                "{step}: it is damaged: timeline.db is empty or missing"
            ))
            .hint(IF_DAMAGED));
        }
        let key_file = folder.join("signing.key");
        let had_key = key_file.exists();
        let key = chain::Key::load_or_make(&key_file)
            .context(&step)
            .map_err(fail)?;
        let (db, format) = connect(folder, &key).map_err(|error| explain(&error, &step))?;
        if format != FORMAT {
            return Err(Error::new(format!(
                "{step}: it has format {format}, and this chiton reads format {FORMAT}"
            ))
            .hint("upgrade chiton"));
        }
        let mut warning = None;
        if !had_key && is_signed_by_another_key(&db, &key) {
            warning = Some(format!(
                "{} was missing, so there is a new key, and `chiton verify` cannot vouch for earlier sessions",
                key_file.display()
            ));
        }
        Ok(Self {
            folder: folder.into(),
            db: Db::new(db, folder),
            key,
            blobs,
            warning,
            _loan: loan,
        })
    }

    pub fn baselines(&self) -> BaselineTable<'_> {
        BaselineTable { store: self }
    }

    pub fn forks(&self) -> ForkTable<'_> {
        ForkTable { db: &self.db }
    }

    pub fn notices(&self) -> NoticeTable<'_> {
        NoticeTable { db: &self.db }
    }

    pub fn open_writes(&self) -> OpenWriteTable<'_> {
        OpenWriteTable { db: &self.db }
    }

    pub fn pins(&self) -> PinTable<'_> {
        PinTable { db: &self.db }
    }

    pub fn provenance(&self) -> ProvenanceTable<'_> {
        ProvenanceTable { db: &self.db }
    }

    pub fn records(&self) -> Records<'_> {
        Records { store: self }
    }

    pub fn restores(&self) -> RestoreTable<'_> {
        RestoreTable { store: self }
    }

    pub fn shipments(&self) -> ShipmentTable<'_> {
        ShipmentTable { db: &self.db }
    }

    pub fn streams<'a>(&'a self, session: &'a SessionId) -> Streams<'a> {
        Streams {
            db: &self.db,
            session,
        }
    }

    pub fn side_files(&self) -> SideFiles<'_> {
        SideFiles {
            store: &self.folder,
        }
    }

    pub fn temp_files(&self) -> TempFileTable<'_> {
        TempFileTable { db: &self.db }
    }

    /// SQLite's log and chiton's locks work only among the processes of one machine.
    pub fn network_warning(&self) -> Option<String> {
        let kind = crate::os::network_file_system(&self.folder)?;
        Some(format!(
            "the store in {} is on {kind}, where it is slow, and is damaged if two machines use it at once; \
             set XDG_DATA_HOME to a folder on a local disk",
            self.folder.display()
        ))
    }

    pub fn public_key(&self) -> String {
        self.key.public()
    }

    /// Indexes and counts the content that this process has stored, in the caller's transaction.
    fn update_usage(&self, db: &Connection) -> rusqlite::Result<()> {
        self.blobs.save(db)
    }

    /// Indexes the content that other processes have stored and not indexed, as when they died.
    pub fn index_strays(&self) -> Result<()> {
        let found = self.blobs.find_strays();
        if found.context("cannot read the store's packs")? {
            self.db.transact(|db| self.update_usage(db))?;
        }
        Ok(())
    }

    /// Sets room aside for the day when the disk is full.
    pub fn top_up_ballast(&self, max_size: u64) {
        ballast::top_up(&self.folder, max_size);
        self.blobs.measure_again();
    }

    fn batches(&self) -> batches::Batches<'_> {
        batches::Batches::new(&self.db, &self.folder)
    }

    /// The sessions that are deleted, and still have rows.
    fn deleted_sessions(&self) -> Result<Vec<SessionId>> {
        self.db.read(|db| {
            db.prepare("SELECT session FROM deletions")?
                .query_map([], |row| row.get(0).map(SessionId))?
                .collect()
        })
    }

    /// The sessions in which a write or a restore is under way, or was when they died.
    pub fn unfinished_sessions(&self) -> Result<HashSet<SessionId>> {
        let query = "SELECT session FROM restores
            UNION SELECT DISTINCT session FROM open_writes
            UNION SELECT session FROM scanning";
        let mut sessions: HashSet<SessionId> = self.db.read(|db| {
            db.prepare(query)?
                .query_map([], |row| row.get(0).map(SessionId))?
                .collect()
        })?;
        sessions.extend(RecoveryFiles::sessions(&self.folder));
        for deleted in self.deleted_sessions()? {
            sessions.remove(&deleted);
        }
        Ok(sessions)
    }

    /// Makes what was committed so far outlast a power cut.
    pub fn sync(&self) -> Result<()> {
        // SQLite locks only its other files, so closing this one releases no lock of its.
        File::open(self.wal())
            .and_then(|wal| wal.sync_data())
            .context("cannot sync the store")
    }

    fn wal(&self) -> PathBuf {
        self.folder.join("timeline.db-wal")
    }

    /// Empties a long write-ahead log, which the next start would have to read. Does nothing if the store is busy.
    pub fn trim_log(&self) {
        const LONG: u64 = 1 << 20;
        if self.wal().metadata().is_ok_and(|wal| wal.len() > LONG) {
            let _ = self.db.write(|db| {
                db.busy_timeout(std::time::Duration::ZERO)?;
                let _ = db.pragma_update(None, "wal_checkpoint", "TRUNCATE");
                db.busy_timeout(database::PATIENCE)
            });
        }
    }

    pub fn recording(&self, session: &SessionId) -> PathBuf {
        self.folder
            .join("recordings")
            .join(format!("{session}.reels"))
    }

    pub fn recovery_files(&self, session: &SessionId) -> RecoveryFiles {
        RecoveryFiles::of(&self.folder, session)
    }

    /// Where running sessions keep their locks, tokens and control sockets.
    pub fn run_folder(&self) -> PathBuf {
        self.folder.join("run")
    }
}

/// Makes the store's folders. Two first starts at once would both switch to WAL, and SQLite does not wait for
/// that lock, so the caller keeps the folder locked until it has connected.
fn create_and_lock(folder: &Path) -> std::io::Result<File> {
    for name in ["blobs", "recordings", PINS, RECOVERY] {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(folder.join(name))?;
    }
    std::fs::set_permissions(folder, PermissionsExt::from_mode(0o700))?;
    let guard = File::open(folder)?;
    guard.lock()?;
    Ok(guard)
}

fn is_signed_by_another_key(db: &Connection, key: &chain::Key) -> bool {
    match chain::Head::read(db, chain::LEDGER) {
        Ok(Some(head)) => !head.is_signed_by(&key.public(), chain::LEDGER),
        _ => false,
    }
}
