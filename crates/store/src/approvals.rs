//! The queries on the `approvals` table, which the gate uses to store, find, list and watch approvals.

use std::time::SystemTime;

use anyhow::Result;

use super::{Store, Survives, execute, now, page, records};
use sandboxd_model::{Approval, Digest, Page, Visibility, unix_seconds, variant_name};

impl Store {
    /// Inserts or updates an approval. `change` numbers this change, and must be higher than every earlier
    /// number.
    pub async fn put_approval(&self, approval: &Approval, change: i64) -> Result<()> {
        let Approval { id, requester, tenant, fingerprint, state, expire_time, .. } = approval;
        let (state, expire_time, record) =
            (variant_name(state), unix_seconds(*expire_time), serde_json::to_string(approval)?);
        let row = (
            id.clone(),
            requester.clone(),
            tenant.clone(),
            fingerprint.0,
            state,
            expire_time,
            change,
            record,
        );
        let sql =
            "INSERT INTO approvals (id, requester, tenant, fingerprint, state, expire_time, change, record)
                   VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)
                   ON CONFLICT (id) DO UPDATE SET state = ?5, change = ?7, record = ?8";
        self.commit(Survives::PowerCut, move |db| execute(db, sql, row)).await
    }

    pub async fn approval(&self, id: &str) -> Result<Option<Approval>> {
        let id = id.to_owned();
        self.with_connection(move |db| {
            Ok(records(db, "SELECT record FROM approvals WHERE id = ?", [id])?.pop())
        })
        .await
    }

    /// Returns the requester's oldest approval with this fingerprint that is neither expired nor used.
    pub async fn open_approval(&self, requester: &str, fingerprint: Digest) -> Result<Option<Approval>> {
        let (now, params) = (SystemTime::now(), (requester.to_owned(), now(), fingerprint.0));
        let sql = "SELECT record FROM approvals
                   WHERE requester = ? AND expire_time >= ? AND fingerprint = ? AND state != 'used' ORDER BY seq";
        let found: Vec<Approval> = self.with_connection(move |db| records(db, sql, params)).await?;
        Ok(found.into_iter().find(|approval| approval.expire_time > now))
    }

    /// Returns the approvals of held results that are neither expired nor used.
    pub async fn open_result_approvals(&self) -> Result<Vec<Approval>> {
        let sql = "SELECT record FROM approvals
                   WHERE expire_time >= ? AND state != 'used' AND record ->> '$.is_for_result'";
        self.with_connection(move |db| records(db, sql, [now()])).await
    }

    /// Whether a request in this Run waits for a decision, or has been approved and not yet sent again.
    pub async fn has_open_approval_in(&self, requester: &str, run_id: &str) -> Result<bool> {
        let params = (requester.to_owned(), now(), run_id.to_owned());
        let sql = "SELECT 1 FROM approvals WHERE requester = ? AND expire_time >= ?
                   AND state IN ('pending', 'approved') AND record ->> '$.run_id' = ?";
        self.with_connection(move |db| Ok(db.prepare_cached(sql)?.exists(params)?)).await
    }

    pub async fn count_open_approvals(&self, requester: &str) -> Result<u32> {
        let params = (requester.to_owned(), now());
        let sql =
            "SELECT count(*) FROM approvals WHERE requester = ? AND expire_time >= ? AND state != 'used'";
        self.with_connection(move |db| Ok(db.query_row(sql, params, |row| row.get(0))?)).await
    }

    pub async fn list_approvals(
        &self,
        visibility: &Visibility,
        show_all: bool,
        from: i64,
        size: usize,
    ) -> Result<Page<Approval>> {
        let sql = "SELECT seq, record FROM approvals
                   WHERE (?1 IS NULL OR tenant = ?1) AND (?2 IS NULL OR requester = ?2)
                     AND seq >= ?3 AND (?4 OR (state = 'pending' AND expire_time >= ?5))
                   ORDER BY seq";
        let ((tenant, requester), now) = (visibility_filter(visibility), now());
        self.with_connection(move |db| page(db, sql, (tenant, requester, from, show_all, now), size)).await
    }

    /// Returns the approvals whose latest change has a number from `from` to `to`. An approval whose latest
    /// change is before `first_new_change` is included only if it is still pending.
    pub async fn changed_approvals(
        &self,
        visibility: &Visibility,
        from: i64,
        to: i64,
        first_new_change: i64,
    ) -> Result<Page<Approval>> {
        let sql = "SELECT change, record FROM approvals
                   WHERE (?1 IS NULL OR tenant = ?1) AND (?2 IS NULL OR requester = ?2)
                     AND change BETWEEN ?3 AND ?4 AND (change >= ?5 OR (state = 'pending' AND expire_time >= ?6))
                   ORDER BY change";
        let ((tenant, requester), now) = (visibility_filter(visibility), now());
        self.with_connection(move |db| {
            page(db, sql, (tenant, requester, from, to, first_new_change, now), 100)
        })
        .await
    }

    pub async fn last_approval_change(&self) -> Result<i64> {
        self.with_connection(|db| {
            Ok(db.query_row("SELECT coalesce(max(change), 0) FROM approvals", [], |row| row.get(0))?)
        })
        .await
    }

    /// Deletes the requester's expired approvals, except for the `kept` that expired most recently.
    pub async fn trim_expired_approvals(&self, requester: &str, kept: u32) -> Result<()> {
        let params = (requester.to_owned(), now(), kept);
        let sql = "DELETE FROM approvals WHERE seq IN (SELECT seq FROM approvals WHERE requester = ? AND expire_time < ?
                                                       ORDER BY expire_time DESC LIMIT -1 OFFSET ?)";
        self.with_connection(move |db| execute(db, sql, params)).await
    }

    pub async fn delete_approvals_expired_before(&self, time: SystemTime) -> Result<()> {
        self.with_connection(move |db| {
            execute(db, "DELETE FROM approvals WHERE expire_time < ?", [unix_seconds(time)])
        })
        .await
    }
}

/// Returns the tenant and the requester that a visible approval must have. `None` matches any value.
fn visibility_filter(visibility: &Visibility) -> (Option<String>, Option<String>) {
    match visibility {
        Visibility::All => (None, None),
        Visibility::Tenant(tenant) => (Some(tenant.clone()), None),
        Visibility::Own(requester) => (None, Some(requester.clone())),
    }
}
