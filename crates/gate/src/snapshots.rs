//! The gate's handlers for snapshots: creating, finding, listing and deleting them. `api/src/snapshots.rs`
//! calls them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use serde_json::json;

use super::operation::Operation;
use super::pipeline::spawn_if;
use super::{Gate, Paging, RequestContext};
use sandboxd_model::limits::Bounds;
use sandboxd_model::{Action, Caller, Error, Result, Snapshot, SnapshotMetadata, clip, is_safe_name, limits};
use sandboxd_run::SNAPSHOT_FORMAT;

impl Gate {
    pub async fn create_snapshot(
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: &str,
        name: &str,
        ttl: Option<Duration>,
    ) -> Result<Arc<Snapshot>> {
        let (run, config) = (self.find_live_run(context, run_id).await?, self.config.get());
        if !is_safe_name(name, 128) {
            let rule = "give 1 to 128 letters, digits and `-_.`, with no dot first";
            return Err(Error::invalid("name", format!("\"{}\" is not valid; {rule}", clip(name, 80))));
        }
        let bounds = Bounds {
            max: if context.is_admin { limits::TTL.max } else { config.snapshots.max_ttl },
            ..limits::TTL
        };
        let ttl = bounds
            .check(ttl.unwrap_or(config.snapshots.ttl))
            .map_err(|problem| Error::invalid("ttl", problem))?;
        context.update_audit_entry(|entry| entry.target = name.into());
        let operation = Operation::in_run(Action::CreateSnapshot, &run);
        let permit = self
            .admission
            .authorize_and_admit(context, operation, json!({"name": name, "ttl": ttl.as_secs()}))
            .await?;

        // Expired snapshots are removed first, because they still occupy their names and count against the
        // quota.
        self.runs.remove_expired_snapshots().await;
        let metadata = SnapshotMetadata {
            format: SNAPSHOT_FORMAT,
            name: name.into(),
            owner: context.name.clone(),
            tenant: context.tenant.clone(),
            run_id: run.id.clone(),
            create_time: SystemTime::now(),
            expire_time: SystemTime::now() + ttl,
            bytes: 0,
        };
        let draft = match self.runs.snapshots.reserve(metadata, config.limits(&context.tenant)) {
            Ok(draft) => draft,
            Err(error) => return Err(permit.roll_back(error).await),
        };
        let (runs, owner) = (self.runs.clone(), context.name.clone());
        spawn_if(true, async move { permit.record_result(runs.snapshot(&owner, run, draft).await) }).await
    }

    /// Finds a snapshot that the caller may see. An empty `owner` means the caller.
    pub fn get_snapshot(&self, context: &RequestContext, owner: &str, name: &str) -> Result<Arc<Snapshot>> {
        let owner =
            self.resolve_caller_name(context, "owner", if owner.is_empty() { &context.name } else { owner })?;
        self.runs.snapshots.get(if context.may_see(&owner) { &owner } else { "" }, name)
    }

    /// Returns one page of the snapshots that the caller may see, and the token of the next page.
    pub fn list_snapshots(&self, caller: &Caller, paging: Paging) -> Result<(Vec<Arc<Snapshot>>, String)> {
        let position =
            |snapshot: &Snapshot| format!("{}\0{}", snapshot.metadata.owner, snapshot.metadata.name);
        let (first, size, mut page) = (paging.decode_token()?, paging.size()?, self.runs.snapshots.list());
        page.retain(|snapshot| {
            caller.may_see(&snapshot.metadata.owner) && position(snapshot).as_bytes() >= &first[..]
        });
        let token = page.get(size).map(|next| Paging::token_for(position(next).as_bytes()));
        page.truncate(size);
        Ok((page, token.unwrap_or_default()))
    }

    /// Deletes a snapshot. As with destroying a Run, no policy, limit or full disk can prevent this.
    pub async fn delete_snapshot(&self, context: &RequestContext, owner: &str, name: &str) -> Result<()> {
        let (snapshot, runs) = (self.get_snapshot(context, owner, name)?, self.runs.clone());
        context.update_audit_entry(|entry| {
            (entry.target, entry.tenant) = (name.into(), snapshot.metadata.tenant.clone())
        });
        self.audit.enqueue(context.audit_entry("requested"));
        context.stop_auditing_refusals();
        Ok(tokio::task::spawn_blocking(move || runs.remove_snapshot(&snapshot))
            .await
            .map_err(anyhow::Error::from)??)
    }
}
