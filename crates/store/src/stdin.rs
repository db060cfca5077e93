//! Stores the hashes of what was written to the stdin of commands that have an idempotency key, so that the
//! gate can compare a repeat's stdin with them. Each row is deleted together with its key.

use anyhow::Result;
use rusqlite::OptionalExtension;

use super::{Store, execute};
use sandboxd_model::{Digest, StdinRecord};

impl Store {
    /// Creates a call's stdin record. It does nothing if the call already has one, or if its key is gone.
    pub async fn begin_stdin(
        &self,
        key: Digest,
        call_id: &str,
        caller: &str,
        stdin: &StdinRecord,
    ) -> Result<()> {
        let row = (call_id.to_owned(), caller.to_owned(), serde_json::to_string(stdin)?, key.0);
        let sql = "INSERT OR IGNORE INTO key_stdin (key_id, call_id, caller, record)
                   SELECT id, ?, ?, ? FROM keys WHERE id = ?";
        self.with_connection(move |db| execute(db, sql, row)).await
    }

    /// Returns the name of the caller who owns the call's key, and the call's stdin record.
    pub async fn stdin(&self, call_id: &str) -> Result<Option<(String, StdinRecord)>> {
        let call_id = call_id.to_owned();
        self.with_connection(move |db| {
            let mut statement =
                db.prepare_cached("SELECT caller, record FROM key_stdin WHERE call_id = ?")?;
            let row = statement.query_row([call_id], |row| <(String, String)>::try_from(row)).optional()?;
            row.map(|(caller, record)| Ok((caller, serde_json::from_str(&record)?))).transpose()
        })
        .await
    }

    /// Updates a call's stdin record. This needs no sync: the call's result is synced later, and a power cut
    /// before then loses the call anyway.
    pub async fn put_stdin(&self, call_id: &str, stdin: &StdinRecord) -> Result<()> {
        let row = (serde_json::to_string(stdin)?, call_id.to_owned());
        self.with_connection(move |db| execute(db, "UPDATE key_stdin SET record = ? WHERE call_id = ?", row))
            .await
    }
}
