//! Rows that outlive the process, in SQLite. A save is atomic, and survives a crash without an `fsync`.
//!
//! Nothing is on disk until the first write, so a mount that only reads pays nothing.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, ErrorCode, OptionalExtension};
use rustix::fs::{FallocateFlags, fallocate};

use crate::Errno;

pub(crate) const FILE: &str = "journal";
pub(crate) const LOG_FILE: &str = "journal-wal";
pub(crate) const BALLAST_FILE: &str = "ballast";
pub(crate) const SPOOL_DIR: &str = "spool";

const FORMAT: u32 = 1;
/// Disk space that we hold and give up when the disk is full, so that a flush can still record its progress.
const BALLAST_SIZE: u64 = 1 << 20;

/// A row's id, and its new value or `None` to remove it.
pub(crate) type Edit = (String, Option<String>);

pub(crate) struct Journal {
    dir: PathBuf,
    /// What the rows are changes to. It is stored with them.
    target: String,
    database: Option<Connection>,
    has_ballast: bool,
    closed: bool,
}

impl Journal {
    pub(crate) fn new(dir: PathBuf, target: String) -> Self {
        Self { dir, target, database: None, has_ballast: false, closed: false }
    }

    /// Opens and locks the journal that an earlier mount left, if one did.
    ///
    /// A newer format is `Unsupported`, a journal in use `ResourceBusy`, and a broken one `InvalidData`.
    pub(crate) fn resume(&mut self) -> io::Result<Option<Contents>> {
        if !self.dir.join(FILE).try_exists()? {
            return Ok(None);
        }
        let database = connect(&self.dir)?;
        let contents = match database.pragma_query_value(None, "user_version", |row| row.get(0)) {
            Ok(0_u32) => return Ok(None),
            Ok(FORMAT) => read(&database).map_err(to_io)?,
            Ok(format) => {
                let message = format!("a newer sandmount wrote it, in format {format}");
                return Err(io::Error::new(io::ErrorKind::Unsupported, message));
            }
            Err(error) => return Err(to_io(error)),
        };
        self.database = Some(database);
        Ok(Some(contents))
    }

    /// Makes the journal and the spool's folder, if they are not there yet.
    pub(crate) fn create(&mut self) -> io::Result<()> {
        self.database().map(drop)
    }

    /// Makes sure that new work can be recorded. It fails while the disk is full.
    pub(crate) fn prepare(&mut self) -> io::Result<()> {
        if !self.has_ballast {
            self.create()?;
            let ballast = File::create(self.dir.join(BALLAST_FILE))?;
            match fallocate(ballast, FallocateFlags::empty(), 0, BALLAST_SIZE) {
                Ok(()) | Err(Errno::OPNOTSUPP) => self.has_ballast = true,
                Err(error) => {
                    self.drop_ballast();
                    return Err(error.into());
                }
            }
        }
        Ok(())
    }

    pub(crate) fn save(&mut self, edits: &[Edit]) -> io::Result<()> {
        let database = self.database()?;
        if write(database, edits).is_ok() {
            return Ok(());
        }
        // A full disk is the one failure that we can do something about. After a checkpoint the log
        // starts again in the space that it already has.
        self.drop_ballast();
        let database = self.database()?;
        let _ = database.execute_batch("PRAGMA wal_checkpoint(RESTART)");
        write(database, edits).map_err(to_io)
    }

    /// Work that makes every save so far, and the names of the spool's files, survive a power loss.
    pub(crate) fn syncer(&self) -> impl FnOnce() -> io::Result<()> + use<> {
        let dir = self.database.as_ref().map(|_| self.dir.clone());
        move || {
            let Some(dir) = dir else { return Ok(()) };
            // Not the database itself: closing it would drop SQLite's lock, and checkpoints sync it.
            let parent = dir.parent().unwrap_or(&dir).to_owned();
            [dir.join(SPOOL_DIR), dir.join(LOG_FILE), dir, parent]
                .iter()
                .try_for_each(|path| File::open(path)?.sync_all())
        }
    }

    /// Lets go of the files, as a crash would.
    pub(crate) fn close(&mut self) {
        (self.database, self.has_ballast, self.closed) = (None, false, true);
    }

    /// Deletes the journal and the spool. The rows go first, so a crash leaves none without its bytes.
    pub(crate) fn remove(&mut self) -> io::Result<()> {
        self.close();
        for name in [FILE, LOG_FILE, BALLAST_FILE] {
            unless_missing(fs::remove_file(self.dir.join(name)))?;
        }
        unless_missing(fs::remove_dir_all(self.dir.join(SPOOL_DIR)))?;
        // It stays if it holds data that recovery set aside.
        let _ = fs::remove_dir(&self.dir);
        Ok(())
    }

    fn drop_ballast(&mut self) {
        self.has_ballast = false;
        let _ = fs::remove_file(self.dir.join(BALLAST_FILE));
    }

    fn database(&mut self) -> io::Result<&mut Connection> {
        let database = match self.database.take() {
            Some(database) => database,
            None if self.closed => return Err(Errno::NOTCONN.into()),
            None => {
                DirBuilder::new().recursive(true).mode(0o700).create(self.dir.join(SPOOL_DIR))?;
                let mut database = connect(&self.dir)?;
                lay_out(&mut database, &self.target).map_err(to_io)?;
                database
            }
        };
        Ok(self.database.insert(database))
    }
}

pub(crate) struct Contents {
    pub(crate) target: String,
    /// Ids and values.
    pub(crate) rows: Vec<(String, String)>,
}

fn connect(dir: &Path) -> io::Result<Connection> {
    let connect = || {
        let database = Connection::open(dir.join(FILE))?;
        database.busy_timeout(Duration::ZERO)?;
        // The exclusive lock keeps a second server out, and spares SQLite its shared-memory file.
        // NORMAL syncs only at checkpoints, which is the least that keeps it whole through a power loss.
        database.execute_batch(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 8000",
        )?;
        database.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
        Ok(database)
    };
    connect().map_err(to_io)
}

fn lay_out(database: &mut Connection, target: &str) -> rusqlite::Result<()> {
    database.execute_batch("PRAGMA page_size = 2048")?;
    // It commits only after it has answered. `execute_batch` stops at the answer, and would miss a failure.
    database.query_one("PRAGMA journal_mode = WAL", [], |_| Ok(()))?;
    let transaction = database.transaction()?;
    transaction.execute_batch(
        "CREATE TABLE target (name TEXT NOT NULL);
         CREATE TABLE rows (id TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID",
    )?;
    transaction.execute("INSERT INTO target VALUES (?)", [target])?;
    transaction.pragma_update(None, "user_version", FORMAT)?;
    transaction.commit()
}

fn read(database: &Connection) -> rusqlite::Result<Contents> {
    let target = database.query_row("SELECT name FROM target", [], |row| row.get(0)).optional()?;
    let mut select = database.prepare("SELECT id, value FROM rows")?;
    let rows = select.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect::<Result<_, _>>()?;
    Ok(Contents { target: target.unwrap_or_default(), rows })
}

fn write(database: &mut Connection, edits: &[Edit]) -> rusqlite::Result<()> {
    let apply = |database: &Connection, (id, value): &Edit| {
        match value {
            Some(value) => database.prepare_cached("REPLACE INTO rows VALUES (?, ?)")?.execute([id, value]),
            None => database.prepare_cached("DELETE FROM rows WHERE id = ?")?.execute([id]),
        }
        .map(drop)
    };
    if let [edit] = edits {
        return apply(database, edit);
    }
    let transaction = database.transaction()?;
    edits.iter().try_for_each(|edit| apply(&transaction, edit))?;
    transaction.commit()
}

fn to_io(error: rusqlite::Error) -> io::Error {
    let kind = match error.sqlite_error_code() {
        Some(ErrorCode::DiskFull) => return Errno::NOSPC.into(),
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => io::ErrorKind::ResourceBusy,
        Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase) | None => io::ErrorKind::InvalidData,
        Some(_) => io::ErrorKind::Other,
    };
    io::Error::new(kind, error)
}

/// Refuses a row that we cannot have written, before any of it is shown or sent.
pub(crate) fn require_sound(id: &str, is_sound: bool) -> io::Result<()> {
    let damaged = || io::Error::new(io::ErrorKind::InvalidData, format!("the row {id:.200} makes no sense"));
    is_sound.then_some(()).ok_or_else(damaged)
}

pub(crate) fn unless_missing(result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}
