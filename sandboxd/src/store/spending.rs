//! What budgets and rules about repeats must remember through a restart.

use anyhow::Result;

use super::{Store, Survives, execute, records};
use crate::model::{Digest, RunId, Spent};

impl Store {
    /// Both lists are by name. A Run that has no record is passed over.
    pub async fn put_spending(
        &self,
        tenants: Vec<(String, Spent)>,
        runs: Vec<(String, Spent)>,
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

    pub async fn spent_by_tenants(&self, day: i64) -> Result<Vec<(String, Spent)>> {
        let sql = "SELECT json_array(tenant, json(record)) FROM spending WHERE record ->> 'day' >= ?";
        self.with(move |db| records(db, sql, [day])).await
    }

    pub async fn spent_by_run(&self, id: &RunId) -> Result<Spent> {
        let id = id.to_string();
        self.with(move |db| {
            Ok(records(db, "SELECT spent FROM runs WHERE id = ?", [id])?.pop().unwrap_or_default())
        })
        .await
    }

    /// Does nothing unless `place` is a Run that has a record.
    pub async fn put_write(&self, place: &str, fingerprint: Digest) -> Result<()> {
        let row = (serde_json::to_string(&fingerprint)?, place.to_owned());
        self.with(move |db| {
            execute(db, "INSERT OR IGNORE INTO writes SELECT id, ? FROM runs WHERE id = ?", row)
        })
        .await
    }

    pub async fn writes(&self, id: &RunId) -> Result<Vec<Digest>> {
        let id = id.to_string();
        self.with(move |db| records(db, "SELECT record FROM writes WHERE run_id = ?", [id])).await
    }
}
