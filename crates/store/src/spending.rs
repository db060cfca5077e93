//! Stores what the gate's accounts must remember across a restart: the spending against each budget, and the
//! fingerprints of a Run's writes, which policy rules about repeats need.

use anyhow::Result;

use super::{Store, Survives, execute, records};
use sandboxd_model::{BudgetUsage, Digest, RunId};

impl Store {
    /// Stores the totals of tenants, by name, and of Runs, by id. A Run that has no record is skipped.
    pub async fn put_spending(
        &self,
        tenants: Vec<(String, BudgetUsage)>,
        runs: Vec<(String, BudgetUsage)>,
    ) -> Result<()> {
        self.commit(Survives::Crash, move |db| {
            for (sql, rows) in [
                ("REPLACE INTO spending (tenant, record) VALUES (?1, ?2)", tenants),
                ("UPDATE runs SET spent = ?2 WHERE id = ?1", runs),
            ] {
                rows.into_iter()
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

    pub async fn spent_by_run(&self, id: &RunId) -> Result<BudgetUsage> {
        let id = id.to_string();
        self.with_connection(move |db| {
            Ok(records(db, "SELECT spent FROM runs WHERE id = ?", [id])?.pop().unwrap_or_default())
        })
        .await
    }

    /// Stores the fingerprint of a write. It does nothing unless `run_or_session` is a Run that has a record.
    pub async fn put_fingerprint(&self, run_or_session: &str, fingerprint: Digest) -> Result<()> {
        let row = (serde_json::to_string(&fingerprint)?, run_or_session.to_owned());
        self.with_connection(move |db| {
            execute(db, "INSERT OR IGNORE INTO writes SELECT id, ? FROM runs WHERE id = ?", row)
        })
        .await
    }

    pub async fn seen_fingerprints(&self, id: &RunId) -> Result<Vec<Digest>> {
        let id = id.to_string();
        self.with_connection(move |db| records(db, "SELECT record FROM writes WHERE run_id = ?", [id])).await
    }
}
