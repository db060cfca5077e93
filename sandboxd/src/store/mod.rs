//! The daemon's one SQLite database.

mod calls;
mod egress;
mod runs;

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, Params};
use serde::de::DeserializeOwned;

pub use self::runs::RunFilter;
use crate::model::Page;

/// Applied in order. `PRAGMA user_version` counts those that have been. Never edit one that was released.
const MIGRATIONS: &[&str] =
    &[include_str!("migrations/001_runs_and_calls.sql"), include_str!("migrations/002_egress.sql")];

/// A page stops growing here, to fit a client's usual limit on a message.
const PAGE_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub struct Store(Arc<Mutex<Connection>>);

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || -> Result<Connection> {
            // SQLite gives its side files the mode of this one.
            OpenOptions::new().append(true).create(true).mode(0o600).open(path)?;
            let mut connection = Connection::open(path)?;
            // NORMAL survives any crash of the daemon. A power cut may lose the last records, but it ends
            // the Runs that they describe too.
            connection.execute_batch(
                "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
                 PRAGMA foreign_keys = ON;",
            )?;
            migrate(&mut connection)?;
            Ok(connection)
        };
        let connection = open().with_context(|| format!("open the store {}", path.display()))?;
        Ok(Self(Arc::new(Mutex::new(connection))))
    }

    /// Off the async threads, because a Run that floods the disk can make a write slow.
    async fn with<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let connection = self.0.clone();
        let task = move || work(&connection.lock().unwrap_or_else(PoisonError::into_inner));
        tokio::task::spawn_blocking(task).await?.context("the store failed")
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
    for migration in &MIGRATIONS[version..] {
        transaction.execute_batch(migration)?;
    }
    transaction.pragma_update(None, "user_version", MIGRATIONS.len() as u32)?;
    Ok(transaction.commit()?)
}

fn execute(connection: &Connection, sql: &str, params: impl Params) -> Result<()> {
    connection.prepare_cached(sql)?.execute(params)?;
    Ok(())
}

/// Runs a query for a `record` column.
fn records<T: DeserializeOwned>(connection: &Connection, sql: &str, params: impl Params) -> Result<Vec<T>> {
    let mut statement = connection.prepare_cached(sql)?;
    let rows = statement.query_map(params, |row| row.get::<_, String>(0))?;
    rows.map(|record| Ok(serde_json::from_str(&record?)?)).collect()
}

/// Runs a query for `seq, record` in the order of `seq`, and takes one page of it.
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
    use crate::model::{EndCause, Ending, RunId};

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

    /// Fails if a change to the domain types would strand what users have stored.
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
        let calls = store.list_calls(&run_id, 0, 10).await.unwrap().items;
        assert_eq!(calls[0].result.as_ref().unwrap().ending, Ending::Exited(3));
    }
}
