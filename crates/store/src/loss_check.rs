//! Keeps a daemon from starting on a database that has lost synced records. Such a daemon would destroy the
//! Runs that it no longer knows, and would run keyed commands a second time.
//!
//! [`super::Store::open_checked`] runs this check, which relies on `sync_mark` and `wal`.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode};

use super::sync_mark::SyncMark;
use super::{DATABASE, SYNC_MARK_FILE, WAL_FILE, now, wal};
use sandboxd_host::ignore_missing;
use sandboxd_host::state_dir::make_private_dir;

/// The operator creates this file to let the next start go on without the lost records.
const CONSENT_FILE: &str = "accept-lost-records";

/// Checking every page of a larger database would hold up the start. SQLite still reports a malformed page
/// when a request reads it.
const MAX_SCANNED_BYTES: u64 = 256 << 20;

enum Loss {
    /// Nothing in the database can be used.
    Total(String),
    /// The database is intact, but lacks its latest records.
    Partial(&'static str),
}

/// Fails if the database in the state directory `dir` has lost records. It changes nothing in `dir`, unless
/// the operator has accepted the loss.
pub fn check(dir: &Path) -> Result<()> {
    let (database, consent) = (dir.join(DATABASE), dir.join(CONSENT_FILE));
    if let Some(loss) = find_loss(dir).with_context(|| format!("check the store {}", database.display()))? {
        let problem = match &loss {
            Loss::Total(problem) => problem.as_str(),
            Loss::Partial(problem) => problem,
        };
        if !consent.try_exists()? {
            bail!(
                "refusing to start, because records have been lost: the database {} {problem}. Nothing was changed, \
                 and no Run was destroyed. Put back the latest {DATABASE} with its {WAL_FILE}, and start again. To go on \
                 without the lost records, as after restoring a backup, run `sudo touch {}` and start again; Runs \
                 with no record are then destroyed, and a request whose key was lost runs again if it is repeated",
                database.display(),
                consent.display()
            );
        }
        tracing::warn!(
            "the database {problem}; going on without the lost records, because {CONSENT_FILE} exists"
        );
        if let Loss::Total(_) = loss {
            move_aside(dir).context("move the damaged database aside")?;
        }
        ignore_missing(fs::remove_file(dir.join(SYNC_MARK_FILE)))?;
    }
    Ok(())
}

/// Removes the operator's consent file. Consent holds for one start, so that it cannot hide a later loss.
pub fn remove_consent(dir: &Path) -> io::Result<()> {
    ignore_missing(fs::remove_file(dir.join(CONSENT_FILE)))
}

fn find_loss(dir: &Path) -> Result<Option<Loss>> {
    let expected = SyncMark::read(&dir.join(SYNC_MARK_FILE))?;
    let has_entries = |name| fs::read_dir(dir.join(name)).is_ok_and(|mut entries| entries.next().is_some());
    // A daemon writes to these folders only after it has created its database.
    let was_used = expected.is_some() || has_entries("audit") || has_entries("runs");
    let total = |problem: &str| Ok(Some(Loss::Total(problem.into())));

    // The sizes are checked before SQLite opens the files, because SQLite deletes the write-ahead log of an
    // empty database.
    let wal_bytes = file_size(&dir.join(WAL_FILE))?.unwrap_or(0);
    let bytes = match file_size(&dir.join(DATABASE))? {
        None | Some(0) if !was_used => return Ok(None),
        None => return total("is missing"),
        Some(0) => return total("is empty"),
        Some(bytes) => bytes,
    };
    // The write-ahead log is scanned only if there is no sync mark. The mark is the better test, because a
    // power cut can damage the unsynced end of the log without losing a synced record.
    let has_damaged_wal = expected.is_none()
        && wal_bytes > 0
        && wal::would_drop_commits(BufReader::new(File::open(dir.join(WAL_FILE))?))?;

    let found = match inspect(&dir.join(DATABASE), bytes, wal_bytes) {
        Err(error)
            if matches!(
                error.sqlite_error_code(),
                Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)
            ) =>
        {
            return total(&format!("is damaged ({error})"));
        }
        found => found?,
    };
    let partial = |problem| Ok(Some(Loss::Partial(problem)));
    match (expected, found.mark) {
        _ if !found.is_intact => total("is truncated or damaged"),
        _ if was_used && !found.has_tables => total("has no tables"),
        _ if has_damaged_wal => partial("has a damaged write-ahead log"),
        (None, _) => Ok(None),
        (Some(expected), Some(mark)) if mark.database != expected.database => {
            partial("is not the one that this state directory had")
        }
        (Some(expected), Some(mark)) if mark.commits >= expected.commits => Ok(None),
        (Some(_), _) => partial("is an older copy, or its write-ahead log is damaged or missing"),
    }
}

struct Contents {
    is_intact: bool,
    has_tables: bool,
    mark: Option<SyncMark>,
}

/// Opens and examines the database. `bytes` and `wal_bytes` are the sizes of its two files.
fn inspect(path: &Path, bytes: u64, wal_bytes: u64) -> rusqlite::Result<Contents> {
    let db = Connection::open(path)?;
    // Closing would otherwise delete the write-ahead log, including a damaged part that might be recoverable.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
    let has_tables = db.table_exists(None::<&str>, "runs")?;
    let page_bytes: u32 = db.pragma_query_value(None, "page_size", |row| row.get(0))?;
    // A checkpoint that ran out of space can leave a partial page, but then the write-ahead log has that
    // page.
    let has_whole_pages = wal_bytes > 0 || bytes.is_multiple_of(page_bytes.into());
    let passes_scan = bytes > MAX_SCANNED_BYTES
        || db.query_row("PRAGMA quick_check(1)", [], |row| row.get::<_, String>(0))? == "ok";
    Ok(Contents {
        is_intact: has_whole_pages && passes_scan,
        has_tables,
        mark: SyncMark::from_database(&db)?,
    })
}

fn file_size(path: &Path) -> io::Result<Option<u64>> {
    match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        metadata => Ok(Some(metadata?.len())),
    }
}

/// Moves what is left of the database to a new folder, for an operator who wants to try to recover it.
fn move_aside(dir: &Path) -> Result<()> {
    let folder = dir.join(format!("damaged-{}", now()));
    for name in [WAL_FILE, DATABASE] {
        if file_size(&dir.join(name))?.is_some_and(|bytes| bytes > 0) {
            make_private_dir(&folder)?;
            fs::rename(dir.join(name), folder.join(name))?;
            tracing::warn!("moved {name} to {}", folder.display());
        }
    }
    Ok(())
}
