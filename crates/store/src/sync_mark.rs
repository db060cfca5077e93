//! Counts the database's synced commits twice: in the database, and in a small file beside it.
//!
//! The file is written only after a commit is on the disk, so no crash or power cut can leave the file ahead
//! of the database. If `loss_check` finds the file ahead, records have been lost.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;

use rusqlite::Connection;

use sandboxd_model::lock;

/// Identifies a database, and counts its synced commits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SyncMark {
    /// A random number that distinguishes this database from any other.
    pub database: i64,
    pub commits: i64,
}

impl SyncMark {
    /// Reads the mark in the database. Returns `None` if the database's format is too old to have one.
    pub fn from_database(db: &Connection) -> rusqlite::Result<Option<Self>> {
        if !db.table_exists(None::<&str>, "sync_mark")? {
            return Ok(None);
        }
        db.query_row("SELECT database_id, commits FROM sync_mark", [], Self::from_row).map(Some)
    }

    /// Increments the count, as part of the current transaction of `db`.
    pub fn advance(db: &Connection) -> rusqlite::Result<Self> {
        let sql = "UPDATE sync_mark SET commits = commits + 1 RETURNING database_id, commits";
        db.prepare_cached(sql)?.query_row([], Self::from_row)
    }

    /// Reads the mark in the file. Returns `None` if the file is missing or incomplete.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let parse = || {
            let (database, commits) = str::from_utf8(&bytes).ok()?.trim().split_once(' ')?;
            Some(Self { database: database.parse().ok()?, commits: commits.parse().ok()? })
        };
        Ok(parse())
    }

    fn from_row(row: &rusqlite::Row) -> rusqlite::Result<Self> {
        Ok(Self { database: row.get(0)?, commits: row.get(1)? })
    }
}

/// The file that holds the mark. It has a fixed length and is overwritten in place, so it can be updated on a
/// full disk.
pub struct MarkFile {
    file: File,
    /// The highest count that was written. Commits can finish their syncs in any order.
    written: Mutex<i64>,
}

impl MarkFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        Ok(Self { file, written: Mutex::new(0) })
    }

    /// Writes the mark, unless a later mark has been written. A failure is only logged, because the commit
    /// has already happened.
    pub fn write(&self, SyncMark { database, commits }: SyncMark) {
        let mut written = lock(&self.written);
        if commits > *written {
            *written = commits;
            if let Err(error) =
                self.file.write_all_at(format!("{database:020} {commits:020}\n").as_bytes(), 0)
            {
                tracing::warn!(%error, "cannot record how far the database has been synced");
            }
        }
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }
}
