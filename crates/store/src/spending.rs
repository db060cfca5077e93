//! Stores what the gate's accounts must remember across a restart: the spending against each budget, and the
//! fingerprints of writes, which policy rules about repeats need.

use anyhow::Result;

use super::{Store, Survives, execute, records};
use sandboxd_model::{BudgetUsage, Digest};

impl Store {
    /// Stores the totals of tenants, by name, and of Runs and MCP sessions, by id. One that has no record is
    /// skipped.
    pub async fn put_spending(
        &self,
        tenants: Vec<(String, BudgetUsage)>,
        runs_and_sessions: Vec<(String, BudgetUsage)>,
    ) -> Result<()> {
        self.commit(Survives::Crash, move |db| {
            for (sql, rows) in [
                ("REPLACE INTO spending (tenant, record) VALUES (?1, ?2)", &tenants),
                ("UPDATE runs SET spent = ?2 WHERE id = ?1", &runs_and_sessions),
                ("UPDATE mcp_sessions SET spent = ?2 WHERE id = ?1", &runs_and_sessions),
            ] {
                rows.iter()
                    .try_for_each(|(name, spent)| execute(db, sql, (name, serde_json::to_string(&spent)?)))?;
            }
            Ok(())
        })
        .await
    }

    /// Returns the totals of the tenants that have spent something on `day` or later.
    pub async fn spent_by_tenants(&self, day: i64) -> Result<Vec<(String, BudgetUsage)>> {
        let sql = "SELECT json_array(tenant, json(record)) FROM spending WHERE record ->> 'day' >= ?";
        self.with_connection(move |db| records(db, sql, [day])).await
    }

    pub async fn spent_by(&self, run_or_session: &str) -> Result<BudgetUsage> {
        let id = run_or_session.to_owned();
        let sql =
            "SELECT spent FROM runs WHERE id = ?1 UNION ALL SELECT spent FROM mcp_sessions WHERE id = ?1";
        self.with_connection(move |db| Ok(records(db, sql, [id])?.pop().unwrap_or_default())).await
    }

    /// Stores the fingerprint of a write. It does nothing unless the Run or the session has a record.
    pub async fn put_fingerprint(&self, run_or_session: &str, fingerprint: Digest) -> Result<()> {
        let row = [serde_json::to_string(&fingerprint)?, run_or_session.to_owned()];
        self.with_connection(move |db| {
            execute(db, "INSERT OR IGNORE INTO writes SELECT id, ? FROM runs WHERE id = ?", row.clone())?;
            execute(db, "INSERT OR IGNORE INTO mcp_writes SELECT id, ? FROM mcp_sessions WHERE id = ?", row)
        })
        .await
    }

    pub async fn seen_fingerprints(&self, run_or_session: &str) -> Result<Vec<Digest>> {
        let id = run_or_session.to_owned();
        let sql = "SELECT record FROM writes WHERE run_id = ?1
                   UNION ALL SELECT record FROM mcp_writes WHERE session_id = ?1";
        self.with_connection(move |db| records(db, sql, [id])).await
    }
}
