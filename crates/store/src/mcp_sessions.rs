//! The queries on the `mcp_sessions` table. The `mcp` crate defines the JSON of a session's record.

use std::collections::HashMap;

use anyhow::Result;

use super::{Store, execute};

impl Store {
    /// Inserts a session, or replaces its record.
    pub async fn put_mcp_session(&self, id: &str, record: String) -> Result<()> {
        let row = (id.to_owned(), record);
        let sql =
            "INSERT INTO mcp_sessions (id, record) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET record = ?2";
        self.with_connection(move |db| execute(db, sql, row)).await
    }

    /// Returns the record of every session, by its id.
    pub async fn mcp_sessions(&self) -> Result<HashMap<String, String>> {
        self.with_connection(|db| {
            let mut statement = db.prepare("SELECT id, record FROM mcp_sessions")?;
            let rows = statement.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?;
            Ok(rows.collect::<rusqlite::Result<_>>()?)
        })
        .await
    }

    pub async fn delete_mcp_session(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        self.with_connection(move |db| execute(db, "DELETE FROM mcp_sessions WHERE id = ?", [id])).await
    }
}
