//! The queries on the `calls` table, which `run` writes and the gate reads. A call's idempotency key is
//! updated in the same transaction as the call.

use anyhow::Result;

use super::{Store, Survives, execute, keys, page, records};
use sandboxd_model::{CallAdmission, CallRecord, Excerpt, KeyedWork, Page, RunId};

/// How many of a Run's ended calls are kept.
const KEPT_CALLS: u32 = 1000;

impl Store {
    /// Inserts a call that is about to start, and claims its idempotency key if it has one.
    pub async fn insert_call(&self, call: &CallRecord) -> Result<()> {
        let row = (call.id.clone(), call.run_id.to_string(), serde_json::to_string(call)?);
        let claim = call.admission.key.clone().map(|key| {
            (key, KeyedWork::Call { record: without_admission(call).into(), cut_positions: [None; 2] })
        });
        self.commit(Survives::required_for(&claim), move |db| {
            // `ended` is the call's position in the order of its Run's endings, or 0 while it runs. `began`
            // is the highest position at the time when the call was inserted.
            let sql = "INSERT INTO calls (id, run_id, ended, began, record)
                       VALUES (?1, ?2, 0, (SELECT coalesce(max(ended), 0) FROM calls WHERE run_id = ?2), ?3)";
            execute(db, sql, row)?;
            claim.map_or(Ok(()), |(key, work)| keys::claim(db, &key, &work))
        })
        .await
    }

    /// Stores what has become known about a running call since it was inserted.
    pub async fn update_call(&self, call: &CallRecord) -> Result<()> {
        let row = (serde_json::to_string(call)?, call.id.clone());
        self.commit(Survives::Crash, move |db| execute(db, "UPDATE calls SET record = ? WHERE id = ?", row))
            .await
    }

    /// Stores a call's result. If the Run then has too many ended calls, it deletes the call that ended
    /// first.
    ///
    /// `output` is stored under the call's key. `None` means that the call never started, which releases the
    /// key.
    pub async fn end_call(&self, call: &CallRecord, output: Option<&[Excerpt; 2]>) -> Result<()> {
        let (key, output, call) = (call.admission.key.clone(), output.cloned(), without_admission(call));
        self.commit(Survives::required_for(&key), move |db| {
            let end =
                "UPDATE calls SET record = ?3, ended = (SELECT max(ended) + 1 FROM calls WHERE run_id = ?1)
                       WHERE id = ?2";
            execute(db, end, (call.run_id.as_str(), &call.id, serde_json::to_string(&call)?))?;
            let prune = "DELETE FROM calls WHERE run_id = ?1
                         AND ended BETWEEN 1 AND (SELECT max(ended) FROM calls WHERE run_id = ?1) - ?2";
            execute(db, prune, (call.run_id.as_str(), KEPT_CALLS))?;

            let Some(key) = key else { return Ok(()) };
            let Some(output) = output else { return keys::release(db, &key) };
            let limit = keys::output_limit(db, &key, output[0].data.len() + output[1].data.len())?;
            let [stdout, stderr] = output.map(|excerpt| excerpt.truncated_to(limit));
            let run_id = call.run_id.clone();
            let work = KeyedWork::Call { record: call.into(), cut_positions: [stdout.cut_at, stderr.cut_at] };
            keys::complete(db, &key, &work, run_id.as_str(), [&stdout.data, &stderr.data])
        })
        .await
    }

    /// Deletes a call whose start was refused, and releases its key.
    pub async fn delete_call(&self, call: &CallRecord) -> Result<()> {
        let (id, key) = (call.id.clone(), call.admission.key.clone());
        self.commit(Survives::Crash, move |db| {
            execute(db, "DELETE FROM calls WHERE id = ?", [id])?;
            key.map_or(Ok(()), |key| keys::release(db, &key))
        })
        .await
    }

    /// Returns an upper bound on the number of calls in the same Run that have ended since the call `id`
    /// began.
    pub async fn calls_ended_since(&self, id: &str) -> Result<usize> {
        let sql = "SELECT (SELECT max(ended) FROM calls WHERE run_id = own.run_id) - began
                          + (SELECT count(*) FROM calls WHERE run_id = own.run_id AND ended = 0)
                   FROM calls AS own WHERE id = ?";
        let id = id.to_owned();
        self.with_connection(move |db| Ok(db.query_row(sql, [id], |row| row.get::<_, i64>(0))?.try_into()?))
            .await
    }

    pub async fn call(&self, run_id: &RunId, id: &str) -> Result<Option<CallRecord>> {
        let key = (run_id.to_string(), id.to_owned());
        self.with_connection(move |db| {
            Ok(records(db, "SELECT record FROM calls WHERE run_id = ? AND id = ?", key)?.pop())
        })
        .await
    }

    pub async fn running_calls(&self, run_id: &RunId) -> Result<Vec<CallRecord>> {
        let run_id = run_id.to_string();
        self.with_connection(move |db| {
            records(db, "SELECT record FROM calls WHERE run_id = ? AND ended = 0", [run_id])
        })
        .await
    }

    pub async fn list_calls(
        &self,
        run_id: &RunId,
        running_only: bool,
        from: i64,
        size: usize,
    ) -> Result<Page<CallRecord>> {
        let params = (run_id.to_string(), from, running_only);
        let sql = "SELECT seq, record FROM calls WHERE run_id = ? AND seq >= ? AND (NOT ? OR ended = 0) ORDER BY seq";
        self.with_connection(move |db| page(db, sql, params, size)).await
    }
}

/// Returns the record without its audit entry and its key, which are needed only until the call ends.
fn without_admission(call: &CallRecord) -> CallRecord {
    CallRecord { admission: CallAdmission::default(), ..call.clone() }
}
