//! Erases the output that is stored under idempotency keys, so that none of it stays in the database's files.
//! This happens when a key expires and, for a key that the SDK generated, when its Run or MCP session ends.
//!
//! SQLite's `secure_delete` overwrites deleted data in the database file. The write-ahead log keeps the old
//! pages until the next checkpoint.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use rusqlite::{Connection, Params};

use super::{Shared, Store, execute, now};
use sandboxd_model::{RunId, lock};

/// One transaction erases about this much output at most. Deleted pages are overwritten through the
/// write-ahead log, so this keeps that log small, and ensures that no call waits long for the store.
const BATCH_BYTES: i64 = 2 << 20;
const BATCH_ROWS: u32 = 64;

/// The minimum length of a padded record, which is at least one database page. See [`pad`].
const PADDING_BYTES: usize = 4096;

/// Pads a key's JSON record with spaces, so that the output after it is stored entirely in overflow pages.
///
/// SQLite copies the first part of a row when it rebalances a table, and does not always overwrite the old
/// copy. It never copies overflow pages that way.
pub(super) fn pad(record: &mut String) {
    record.push_str(&" ".repeat(PADDING_BYTES.saturating_sub(record.len())));
}

impl Store {
    /// Deletes one batch of expired keys. Returns whether there may be more.
    pub async fn delete_expired_keys(&self) -> Result<bool> {
        let find = "SELECT seq, length(stdout) + length(stderr) FROM keys WHERE expire_time < ? LIMIT ?";
        let delete = "DELETE FROM keys WHERE seq = ?";
        Ok(self.blocking(move |shared| shared.erase_batch(find, (now(), BATCH_ROWS), delete)).await?.is_full)
    }

    pub(super) async fn erase_run_output(&self, run: &RunId) -> Result<()> {
        self.erase_output_from(run.as_str()).await
    }

    /// Erases the output that was kept only for the life of `source`, which is the id of a Run or of an MCP
    /// session. The keys and their results stay.
    pub async fn erase_output_from(&self, source: &str) -> Result<()> {
        let find = "SELECT seq, length(stdout) + length(stderr) FROM keys WHERE output_source = ? LIMIT ?";
        // Setting a stream's entry in the stored `cuts` to 0 tells a repeated request that the whole stream
        // is missing.
        let erase = "UPDATE keys SET output_source = NULL, stdout = x'', stderr = x'',
                     record = json_replace(record, '$.call.cuts', json_array(
                         iif(length(stdout) > 0, 0, record ->> '$.call.cuts[0]'),
                         iif(length(stderr) > 0, 0, record ->> '$.call.cuts[1]')))
                     WHERE seq = ?";
        let mut has_erased = false;
        loop {
            let params = (source.to_owned(), BATCH_ROWS);
            let batch = self.blocking(move |shared| shared.erase_batch(find, params, erase)).await?;
            has_erased |= batch.has_erased;
            if !batch.is_full {
                break;
            }
        }
        // A failure is only logged, because a Run must be able to end on a full disk. The gate's maintenance
        // task retries the checkpoint.
        if has_erased
            && let Err(error) = self.blocking(|shared| shared.checkpoint(&lock(&shared.connection))).await
        {
            tracing::warn!(source, "cannot yet clear erased output from the write-ahead log: {error:#}");
        }
        Ok(())
    }
}

impl Shared {
    /// Runs `erase` on each row of a batch. `find` selects the rows' `seq` and the size of their output.
    fn erase_batch(&self, find: &str, params: impl Params, erase: &str) -> Result<Batch> {
        let mut connection = lock(&self.connection);
        let transaction = connection.transaction()?;
        let (mut rows, mut bytes) = (0, 0);
        for (seq, length) in sizes(&transaction, find, params)? {
            execute(&transaction, erase, [seq])?;
            (rows, bytes) = (rows + 1, bytes + length);
            if bytes >= BATCH_BYTES {
                break;
            }
        }
        transaction.commit()?;
        self.wal_has_deleted_output.fetch_or(bytes > 0, Relaxed);
        Ok(Batch { has_erased: bytes > 0, is_full: rows == BATCH_ROWS || bytes >= BATCH_BYTES })
    }
}

struct Batch {
    has_erased: bool,
    is_full: bool,
}

fn sizes(db: &Connection, sql: &str, params: impl Params) -> Result<Vec<(i64, i64)>> {
    let mut statement = db.prepare_cached(sql)?;
    let rows = statement.query_map(params, |row| <(i64, i64)>::try_from(row))?;
    Ok(rows.collect::<Result<_, _>>()?)
}
