//! Creates [`Runs`] when the daemon starts, and takes over the Runs that an earlier daemon left.

use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use super::disk_watch::DiskWatch;
use super::{
    Account, Accounting, CapacityTracker, RunResources, Runs, Snapshots, StartTokenSource, call_result,
    connect_network, follow, output,
};
use sandboxd_backend::{Backends, host_reservation};
use sandboxd_egress::{Egress, Gateway};
use sandboxd_model::{CallRecord, EndCause, Enforcement, Result, RunEnd, RunRecord};
use sandboxd_store::Store;

/// Whether an older release built the sandbox, which therefore lacks the protections ("guards") that were
/// added since.
pub fn has_older_guards(enforcement: &Enforcement) -> bool {
    enforcement.guards_version < sandboxd_proto::GUARDS_VERSION
}

impl Runs {
    /// Adopts each Run that has a record and is still alive, records the end of each Run that has died, and
    /// removes every other sandbox. Then starts the tasks that watch all Runs.
    pub async fn recover(
        node: String,
        backends: Backends,
        egress: Arc<Egress>,
        capacity: CapacityTracker,
        store: Store,
        accounting: Arc<dyn Accounting>,
        snapshots: Arc<Snapshots>,
    ) -> Result<Arc<Self>> {
        let runs = Arc::new(Self {
            accounting,
            snapshots,
            node,
            backends,
            egress,
            capacity: Arc::new(capacity),
            store,
            pools: Default::default(),
            names: Default::default(),
            networks: Default::default(),
            volumes: Default::default(),
            sharing: Default::default(),
            start_token_source: Mutex::new(Some(StartTokenSource(()))),
            live: Mutex::default(),
        });
        let mut records = runs.store.running_runs().await?;
        // A build ends with its daemon, so the Run of its step is destroyed.
        records.iter_mut().for_each(|record| record.is_being_destroyed |= record.spec.is_build_step);
        // This is read first, because `Backends::recover` removes the folders of dead Runs.
        let full_mounts = Vec::from_iter(records.iter().map(|record| {
            let mount = record.spec.granted.mounts.get(runs.backends.full_mount_index(&record.id)?)?;
            Some(EndCause::MountFull(mount.target.clone()))
        }));
        // The Run of an MCP server is adopted only if its session can be resumed. Nobody could reach any other.
        let sessions = runs.store.mcp_sessions().await?;
        let wanted = records.iter().filter(|record| {
            !record.is_being_destroyed
                && record.spec.server.as_ref().is_none_or(|server| sessions.contains_key(&server.session_id))
        });
        let mut sandboxes = runs
            .backends
            .recover(wanted.map(|record| (record.id.clone(), record.spec.backend)).collect())
            .await?;
        let adopted = records.iter().filter(|record| sandboxes.contains_key(&record.id));
        runs.backends.sweep_volumes(adopted.map(|record| &record.spec))?;
        for (mut record, known_cause) in records.into_iter().zip(full_mounts) {
            let calls = runs.store.running_calls(&record.id).await?;
            let account = runs.accounting.reopen(&record).await?;
            match sandboxes.remove(&record.id) {
                Some(sandbox) => {
                    tracing::info!(run = %record.id, calls = calls.len(), "adopted");
                    if has_older_guards(&record.enforcement) {
                        tracing::warn!(run = %record.id, "an older sandboxd built it, so it has only that release's guards");
                    }
                    let reservation =
                        runs.capacity.reserve_existing(&host_reservation(&record.spec), &record.owner);
                    let name_lease = runs.names.lease(&record.owner, &record.spec.name, &record.id)?;
                    let gateway =
                        Gateway::adopt(&runs.egress, &record.id, &record.spec, account.clone()).await?;
                    // Nothing may fail after this, because dropping `shared` would delete a live Run's volumes.
                    let shared = runs.acquire_shared(&record.owner, &record.id, &mut record.spec)?;
                    let gateway = Arc::new(gateway.with_members(shared.memberships.clone()));
                    let opened = connect_network(&gateway, &*sandbox, &record.spec, &shared, None).await;
                    let disk = DiskWatch::new(runs.backends.disks(), &record.id, true);
                    let run = runs.register_run(
                        record,
                        (sandbox, disk),
                        gateway,
                        RunResources { reservation, name_lease, account, shared },
                        calls,
                    );
                    tokio::spawn(run.clone().restore_freezer_state());
                    if let Err(error) = opened {
                        run.end(EndCause::Lost(format!("its network could not be taken over: {error:#}")));
                    } else if !run.spec.granted.egress.host_ports.is_empty() {
                        // The previous daemon may have died before it told the agent about these ports.
                        tokio::spawn(run.resend_host_ports());
                    }
                }
                // If the disk is full, the task finishes in the background, so that the other Runs can be
                // served and destroyed.
                None => tokio::select! {
                    recorded = tokio::spawn(runs.clone().record_dead_run(record, known_cause, calls, account)) => recorded.map_err(anyhow::Error::from)??,
                    () = runs.store.wait_for_stalled_write() => {}
                },
            }
        }
        tokio::spawn(Self::watch_disks(Arc::downgrade(&runs)));
        tokio::spawn(Self::watch_host_ports(Arc::downgrade(&runs)));
        tokio::spawn(Self::watch_file_locks(Arc::downgrade(&runs)));
        Ok(runs)
    }

    /// Records the end of a Run that was not adopted, and of the calls that were running in it.
    async fn record_dead_run(
        self: Arc<Self>,
        mut record: RunRecord,
        known_cause: Option<EndCause>,
        calls: Vec<CallRecord>,
        account: Arc<dyn Account>,
    ) -> Result<()> {
        let now = SystemTime::now();
        let end = match known_cause {
            _ if record.is_being_destroyed => RunEnd { time: now, cause: EndCause::Destroyed },
            Some(cause) => RunEnd { time: now, cause },
            None if record.destroy_time() <= now => {
                RunEnd { time: record.destroy_time(), cause: EndCause::Expired }
            }
            None => RunEnd { time: now, cause: EndCause::Lost("it died while the daemon was down".into()) },
        };
        tracing::info!(run = %record.id, cause = %end.cause, "ended");
        Egress::forget_secrets(&record.id, &record.spec);
        for mut call in calls {
            call.result = Some(call_result::lost("the Run ended while the daemon was down", &call));
            let output = output::missing_output(&call);
            follow::record_result(&call, Some(&output), &*account, &self.store).await?;
        }
        account.close(&end.cause).await;
        if record.is_being_destroyed {
            return Ok(self.store.retry_while_disk_full(|| self.store.delete_run(&record.id)).await?);
        }
        record.end = Some(end);
        Ok(self.store.retry_while_disk_full(|| self.store.put_run(&record)).await?)
    }
}
