//! The daemon's SQLite database, which the gate, `run` and `egress` use through [`Store`].
//!
//! This file opens and migrates the database, and runs its transactions. `runs`, `calls`, `keys`, `stdin`,
//! `approvals`, `spending`, `egress` and the `mcp_*` modules hold the queries for each kind of record. `erase`
//! removes stored output, and `space` limits and reclaims disk space. `loss_check` detects lost records at
//! startup, with the help of `sync_mark` and `wal`.

mod approvals;
mod calls;
mod egress;
mod erase;
mod keys;
mod loss_check;
mod mcp_sessions;
mod runs;
mod space;
mod spending;
mod stdin;
mod steps;
mod sync_mark;
mod wal;

use std::fs::{File, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, ErrorCode, Params};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

pub use self::runs::{RunFilter, RunSummary};
pub use self::space::own_bytes_used;
use self::sync_mark::{MarkFile, SyncMark};
use sandboxd_model::{Error, Page, Reason, is_out_of_space, lock, unix_seconds};

/// The migrations, in the order in which they are applied. `PRAGMA user_version` counts the applied
/// migrations. Never edit a migration that has been released.
const MIGRATIONS: &[&str] = &[
    include_str!("migrations/001_runs_and_calls.sql"),
    include_str!("migrations/002_egress.sql"),
    include_str!("migrations/003_gate.sql"),
    include_str!("migrations/004_state_disk.sql"),
    include_str!("migrations/005_key_stdin.sql"),
    include_str!("migrations/006_run_names.sql"),
    include_str!("migrations/007_mcp_sessions.sql"),
    include_str!("migrations/008_steps.sql"),
];

// The store's files in a state directory. The sync mark's name does not begin with the database's name, so
// that a command that removes or replaces `sandboxd.db*` leaves the mark alone.
pub const DATABASE: &str = "sandboxd.db";
const WAL_FILE: &str = "sandboxd.db-wal";
const SYNC_MARK_FILE: &str = "sync-mark";

/// A page of a listing ends once it exceeds this size, so that it fits a client's usual limit on a message.
const PAGE_BYTES: usize = 2 << 20;

const DISK_FULL_RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// A handle to the database. All clones share one connection.
#[derive(Clone)]
pub struct Store(Arc<Shared>);

struct Shared {
    connection: Mutex<Connection>,
    /// SQLite's write-ahead log. Syncing it here makes a commit durable without holding the connection.
    wal: File,
    /// Whether the write-ahead log may still hold output that has been deleted from the database.
    wal_has_deleted_output: AtomicBool,
    /// The sync mark's file. It is `None` for a store that no later daemon will open, or if the disk was too
    /// full to create the file.
    mark: Option<MarkFile>,
    /// The number of writes that are waiting for disk space.
    stalled_writes: watch::Sender<usize>,
}

/// The kind of failure that a commit must survive.
#[derive(Clone, Copy, PartialEq)]
enum Survives {
    /// A crash of the daemon. A power cut may lose the latest such commits, but it also ends every Run.
    Crash,
    /// A power cut. The commit is synced to disk before it returns.
    PowerCut,
}

impl Store {
    /// Opens the store of the state directory `dir`. It fails if records that had been synced are gone.
    pub fn open_checked(dir: &Path) -> Result<Self> {
        loss_check::check(dir)?;
        let mut shared = Shared::open(&dir.join(DATABASE))?;
        // A full disk must not keep the daemon from starting, because only a daemon can destroy Runs.
        match MarkFile::open(&dir.join(SYNC_MARK_FILE)) {
            Ok(mark) => shared.mark = Some(mark),
            Err(error) if is_out_of_space(&error) => tracing::warn!(%error, "cannot make {SYNC_MARK_FILE}"),
            Err(error) => {
                return Err(error).with_context(|| format!("open {SYNC_MARK_FILE} in {}", dir.display()));
            }
        }
        for outcome in [shared.sync_all(), shared.reclaim_space()] {
            outcome.unwrap_or_else(|error| tracing::warn!("cannot checkpoint the store: {error:#}"));
        }
        loss_check::remove_consent(dir)?;
        Ok(Self(shared.into()))
    }

    /// Opens a store without checking for lost records, for a database that lasts only as long as this
    /// process.
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self(Shared::open(path)?.into()))
    }

    /// Moves every record into the database file, syncs that file, and empties the write-ahead log.
    pub async fn sync_all(&self) -> Result<()> {
        self.blocking(Shared::sync_all).await
    }

    /// Retries `write` until the disk has space for it. This is for recording something that has already
    /// happened, and so cannot be refused.
    pub async fn retry_while_disk_full<Write: Future<Output = Result<()>>>(
        &self,
        write: impl Fn() -> Write,
    ) -> Result<()> {
        let is_full = |error: &anyhow::Error| {
            error.downcast_ref::<Error>().is_some_and(|error| error.reason == Reason::StateDiskFull)
        };
        let mut outcome = write().await;
        if outcome.as_ref().is_err_and(is_full) {
            tracing::warn!("the state disk is full, so a record waits for room");
            self.0.stalled_writes.send_modify(|stalled_writes| *stalled_writes += 1);
            while outcome.as_ref().is_err_and(is_full) {
                tokio::time::sleep(DISK_FULL_RETRY_INTERVAL).await;
                outcome = write().await;
            }
            self.0.stalled_writes.send_modify(|stalled_writes| *stalled_writes -= 1);
        }
        outcome
    }

    /// Completes once any write is waiting for disk space.
    pub async fn wait_for_stalled_write(&self) {
        let _ = self.0.stalled_writes.subscribe().wait_for(|stalled_writes| *stalled_writes > 0).await;
    }

    /// Runs `work` with the connection. It uses a blocking thread, because a Run that floods the disk can
    /// make a write slow.
    async fn with_connection<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.blocking(move |shared| work(&lock(&shared.connection))).await
    }

    /// Runs `work` in one transaction.
    async fn commit(
        &self,
        survives: Survives,
        work: impl FnOnce(&Connection) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        self.blocking(move |shared| shared.commit(survives, work)).await
    }

    /// Runs `work` on a blocking thread, and converts a full disk into the API's error for that.
    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let shared = self.0.clone();
        let outcome = tokio::task::spawn_blocking(move || work(&shared)).await?;
        outcome.map_err(|error| match error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) {
            Some(ErrorCode::DiskFull) => Error::state_disk_full().into(),
            _ if error.downcast_ref().is_some_and(is_out_of_space) => Error::state_disk_full().into(),
            _ => error.context("the store failed"),
        })
    }
}

impl Shared {
    fn open(path: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            // The file is created here to set its mode, which SQLite copies to the write-ahead log.
            let is_new =
                OpenOptions::new().append(true).create(true).mode(0o600).open(path)?.metadata()?.len() == 0;
            let mut connection = Connection::open(path)?;
            connection.execute_batch("PRAGMA locking_mode = EXCLUSIVE")?;
            if is_new {
                // `auto_vacuum` must be set before the first page is written. It makes each commit return the
                // pages that it frees to the filesystem.
                connection.execute_batch("PRAGMA synchronous = OFF; PRAGMA auto_vacuum = FULL")?;
            }
            connection.execute_batch(
                "PRAGMA synchronous = NORMAL; PRAGMA journal_mode = WAL; PRAGMA secure_delete = ON;
                 PRAGMA foreign_keys = ON; PRAGMA journal_size_limit = 16777216;",
            )?;
            // Without this, SQLite copies the pages that a large statement changes to a file in /var/tmp, and
            // keeps that file. Erased output would survive there.
            connection.execute_batch("PRAGMA temp_store = MEMORY")?;
            connection.set_prepared_statement_cache_capacity(64);
            migrate(&mut connection)?;
            Ok(Self {
                connection: connection.into(),
                wal: File::options().write(true).open(format!("{}-wal", path.display()))?,
                wal_has_deleted_output: AtomicBool::new(false),
                mark: None,
                stalled_writes: watch::Sender::new(0),
            })
        };
        open().with_context(|| format!("open the store {}", path.display()))
    }

    fn commit(&self, survives: Survives, work: impl FnOnce(&Connection) -> Result<()>) -> Result<()> {
        let to_sync = {
            let mut connection = lock(&self.connection);
            let transaction = connection.transaction()?;
            work(&transaction)?;
            let mark =
                (survives == Survives::PowerCut).then(|| SyncMark::advance(&transaction)).transpose()?;
            transaction.commit()?;
            mark
        };
        if let Some(mark) = to_sync {
            self.wal.sync_data()?;
            self.mark.iter().for_each(|file| file.write(mark));
        }
        Ok(())
    }

    fn sync_all(&self) -> Result<()> {
        // This empty commit advances the sync mark, so that the next daemon notices if any earlier commit is
        // lost.
        let counted = self.commit(Survives::PowerCut, |_| Ok(()));
        self.checkpoint(&lock(&self.connection))?;
        self.mark.iter().try_for_each(MarkFile::sync)?;
        counted
    }
}

impl Survives {
    /// Returns `PowerCut` if there is an idempotency key. Work under a key may have had effects outside this
    /// host, and must not be done again after a reboot.
    fn required_for<T>(key: &Option<T>) -> Self {
        if key.is_some() { Self::PowerCut } else { Self::Crash }
    }
}

fn migrate(connection: &mut Connection) -> Result<()> {
    let transaction = connection.transaction()?;
    let version = transaction.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0))? as usize;
    ensure!(
        version <= MIGRATIONS.len(),
        "its format is {version}, and this sandboxd reads up to {}; run a newer sandboxd",
        MIGRATIONS.len()
    );
    for (index, migration) in MIGRATIONS.iter().enumerate().skip(version) {
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", index as u32 + 1)?;
    }
    Ok(transaction.commit()?)
}

/// Returns the current time in Unix seconds, which is how the tables store times.
fn now() -> i64 {
    unix_seconds(SystemTime::now())
}

fn execute(connection: &Connection, sql: &str, params: impl Params) -> Result<()> {
    connection.prepare_cached(sql)?.execute(params)?;
    Ok(())
}

/// Runs a query that selects one JSON column, and deserializes each row.
fn records<T: DeserializeOwned>(connection: &Connection, sql: &str, params: impl Params) -> Result<Vec<T>> {
    let mut statement = connection.prepare_cached(sql)?;
    let rows = statement.query_map(params, |row| row.get::<_, String>(0))?;
    rows.map(|record| Ok(serde_json::from_str(&record?)?)).collect()
}

/// Runs a query that selects a position and a JSON record, ordered by position, and returns the first page.
fn page<T: DeserializeOwned>(
    connection: &Connection,
    sql: &str,
    params: impl Params,
    size: usize,
) -> Result<Page<T>> {
    let mut statement = connection.prepare_cached(sql)?;
    let mut rows = statement.query(params)?;
    let (mut items, mut bytes) = (Vec::new(), 0);
    while let Some(row) = rows.next()? {
        if items.len() == size || bytes > PAGE_BYTES {
            return Ok(Page { items, next: Some(row.get(0)?) });
        }
        let record: String = row.get(1)?;
        bytes += record.len();
        items.push(serde_json::from_str(&record)?);
    }
    Ok(Page { items, next: None })
}

#[cfg(test)]
mod tests {
    use super::*;
    use sandboxd_model::{EndCause, Ending, RunId};

    #[test]
    fn a_store_from_a_newer_release_is_refused_and_left_alone() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
        let error = format!("{:#}", Store::open(&path).err().unwrap());
        assert!(error.contains("its format is 99"), "{error}");
        let version =
            Connection::open(&path).unwrap().pragma_query_value(None, "user_version", |row| row.get(0));
        assert_eq!(version, Ok(99));
    }

    /// Fails if a change to the domain types would make the records that users have stored unreadable.
    #[tokio::test]
    async fn records_of_format_1_still_open() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("db");
        let rows = include_str!("format_1_sample.sql");
        Connection::open(&path).unwrap().execute_batch(&[MIGRATIONS[0], rows].concat()).unwrap();

        let store = Store::open(&path).unwrap();
        let run_id = RunId::parse("local-0123456789abcdef").unwrap();
        let run = store.run(&run_id).await.unwrap().unwrap();
        assert_eq!((run.spec.granted.caps.pids, run.end.unwrap().cause), (256, EndCause::Expired));
        assert_eq!((run.spec.granted.egress.allow, store.egress_bytes(&run_id).await.unwrap()), (vec![], 0));
        assert_eq!(
            (&run.spec.tenant[..], store.spent_by(run_id.as_str()).await.unwrap().calls),
            ("uid:0", 0)
        );
        let calls = store.list_calls(&run_id, false, 0, 10).await.unwrap().items;
        assert_eq!(calls[0].result.as_ref().unwrap().ending, Ending::Exited(3));
    }
}
