use anyhow::Result;

use super::{Store, execute, page, records};
use crate::model::{CallRecord, Page, RunId};

/// How many of a Run's ended calls are kept.
const KEPT_CALLS: u32 = 1000;

impl Store {
    pub async fn insert_call(&self, call: &CallRecord) -> Result<()> {
        let row = (call.id.clone(), call.run_id.to_string(), serde_json::to_string(call)?);
        let sql = "INSERT INTO calls (id, run_id, ended, record) VALUES (?, ?, 0, ?)";
        self.with(move |db| execute(db, sql, row)).await
    }

    /// Stores a call's result, and forgets the one that ended first if the Run has too many.
    pub async fn end_call(&self, call: &CallRecord) -> Result<()> {
        let (id, run_id, record) = (call.id.clone(), call.run_id.to_string(), serde_json::to_string(call)?);
        self.with(move |db| {
            let end =
                "UPDATE calls SET record = ?3, ended = (SELECT max(ended) + 1 FROM calls WHERE run_id = ?1)
                       WHERE id = ?2";
            execute(db, end, (&run_id, id, record))?;
            let prune = "DELETE FROM calls WHERE run_id = ?1
                         AND ended BETWEEN 1 AND (SELECT max(ended) FROM calls WHERE run_id = ?1) - ?2";
            execute(db, prune, (&run_id, KEPT_CALLS))
        })
        .await
    }

    pub async fn delete_call(&self, id: &str) -> Result<()> {
        let id = id.to_owned();
        self.with(move |db| execute(db, "DELETE FROM calls WHERE id = ?", [id])).await
    }

    pub async fn call(&self, run_id: &RunId, id: &str) -> Result<Option<CallRecord>> {
        let key = (run_id.to_string(), id.to_owned());
        self.with(move |db| {
            Ok(records(db, "SELECT record FROM calls WHERE run_id = ? AND id = ?", key)?.pop())
        })
        .await
    }

    pub async fn running_calls(&self, run_id: &RunId) -> Result<Vec<CallRecord>> {
        let run_id = run_id.to_string();
        self.with(move |db| records(db, "SELECT record FROM calls WHERE run_id = ? AND ended = 0", [run_id]))
            .await
    }

    pub async fn list_calls(&self, run_id: &RunId, from: i64, size: usize) -> Result<Page<CallRecord>> {
        let params = (run_id.to_string(), from);
        let sql = "SELECT seq, record FROM calls WHERE run_id = ? AND seq >= ? ORDER BY seq";
        self.with(move |db| page(db, sql, params, size)).await
    }
}
