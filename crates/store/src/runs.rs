//! The queries on the `runs` table, which `run` writes and the gate reads.

use std::time::SystemTime;

use anyhow::Result;

use super::{Store, Survives, egress, execute, keys, page, records};
use sandboxd_model::{HostName, IdempotencyKey, KeyedWork, Labels, Page, RunId, RunRecord, unix_seconds};

/// Selects the Runs of a listing.
pub struct RunFilter {
    /// The owner whose Runs are listed, or `None` for all owners.
    pub owner: Option<String>,
    pub labels: Labels,
    pub show_ended: bool,
}

impl Store {
    /// Inserts or updates a Run's record. If the Run has ended, this erases the output that was kept only for
    /// its lifetime.
    pub async fn put_run(&self, run: &RunRecord) -> Result<()> {
        if run.end.is_some() {
            self.erase_run_output(&run.id).await?;
        }
        self.put_new_run(None, run, &[]).await
    }

    /// Stores a Run's record and claims its idempotency key, in one transaction. `names` are the host names
    /// that the Run's egress gateway knows from the start.
    pub async fn put_new_run(
        &self,
        key: Option<&IdempotencyKey>,
        run: &RunRecord,
        names: &[HostName],
    ) -> Result<()> {
        let names = (!names.is_empty()).then(|| egress::names_row(&run.id, 0, names)).transpose()?;
        let claim = key.map(|key| {
            // A key outlasts its Run, so the key's copy of the record omits fields that may be large or
            // private.
            let mut kept = Box::new(run.clone());
            kept.spec.defaults.env.clear();
            kept.spec.granted.egress.allow.clear();
            kept.spec.max.egress.allow.clear();
            kept.spec.secrets.clear();
            (key.clone(), KeyedWork::Run(kept))
        });
        let end_time = run.end.as_ref().map(|end| unix_seconds(end.time));
        let row = (run.id.to_string(), run.owner.clone(), end_time, serde_json::to_string(run)?);
        let sql = "INSERT INTO runs (id, owner, end_time, record) VALUES (?1, ?2, ?3, ?4)
                   ON CONFLICT (id) DO UPDATE SET end_time = ?3, record = ?4";
        self.commit(Survives::required_for(&claim), move |db| {
            execute(db, sql, row)?;
            names.into_iter().try_for_each(|row| execute(db, egress::PUT_NAMES, row))?;
            claim.map_or(Ok(()), |(key, work)| keys::claim(db, &key, &work))
        })
        .await
    }

    pub async fn run(&self, id: &RunId) -> Result<Option<RunRecord>> {
        let id = id.to_string();
        self.with_connection(move |db| Ok(records(db, "SELECT record FROM runs WHERE id = ?", [id])?.pop()))
            .await
    }

    pub async fn running_runs(&self) -> Result<Vec<RunRecord>> {
        self.with_connection(|db| records(db, "SELECT record FROM runs WHERE end_time IS NULL", [])).await
    }

    pub async fn list_runs(&self, filter: RunFilter, from: i64, size: usize) -> Result<Page<RunRecord>> {
        let sql = "SELECT seq, record FROM runs
                   WHERE seq >= ?1 AND (?2 IS NULL OR owner = ?2) AND (?3 OR end_time IS NULL)
                     AND NOT EXISTS (SELECT key, value FROM json_each(?4)
                                     EXCEPT SELECT key, value FROM json_each(record, '$.spec.labels'))
                   ORDER BY seq";
        let params = (from, filter.owner, filter.show_ended, serde_json::to_string(&filter.labels)?);
        self.with_connection(move |db| page(db, sql, params, size)).await
    }

    pub async fn mark_run_as_being_destroyed(&self, id: &RunId) -> Result<()> {
        let sql =
            "UPDATE runs SET record = json_set(record, '$.is_being_destroyed', json('true')) WHERE id = ?";
        let id = id.to_string();
        self.with_connection(move |db| execute(db, sql, [id])).await
    }

    /// Deletes a Run's record together with its calls.
    pub async fn delete_run(&self, id: &RunId) -> Result<()> {
        self.erase_run_output(id).await?;
        let id = id.to_string();
        self.with_connection(move |db| execute(db, "DELETE FROM runs WHERE id = ?", [id])).await
    }

    pub async fn delete_runs_ended_before(&self, time: SystemTime) -> Result<()> {
        self.with_connection(move |db| {
            execute(db, "DELETE FROM runs WHERE end_time < ?", [unix_seconds(time)])
        })
        .await
    }
}
