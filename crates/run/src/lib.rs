//! Manages the Runs of this daemon and the calls in them. The gate calls this layer once it has admitted a
//! request. This layer uses `backend` to build and destroy sandboxes, talks to the agent in each sandbox, and
//! saves its state in `store`.
//!
//! - This file has [`Runs`], which creates, finds and snapshots Runs. `recovery` adopts the Runs of an
//!   earlier daemon, and `capacity` keeps all Runs within what the host has. `names` keeps the names of
//!   live Runs unique.
//! - `start_token` has the proof of admission that starting a Run or a call requires, and `owned` starts the
//!   Runs of MCP servers.
//! - `lifecycle` has [`Run`] and its state machine. `deadline`, `pause`, `suspend`, `egress`, `hold` and
//!   `host_ports` change a live Run. `watchdog`, `disk_check`, `disk_watch`, `file_locks` and `cpu_budget`
//!   watch it.
//! - `sharing` gives a Run its private `networks` and its `volumes`, which a `weak_map` finds by name.
//! - `call` starts a [`Call`], and `call_state` has its state machine. `follow` and `agent_report` wait for
//!   its ending, `call_result` describes the ending, and `output` reads its output. `files`, `port_forward`
//!   and `stdin` are the other requests to the agent, and `agent` is the connection that they all use.
//! - `output_hints` explains the failures that a call's output reports, and `mount_hint` those in writable
//!   mounts. `listing_cache` keeps the names of a large folder between the pages of its listing.
//! - `pool` and `pooled_sandbox` keep sandboxes ready in advance, and `snapshots` stores saved Runs.
//! - `helper_group` caps and charges the helpers of a remote MCP server as if they were a Run.
//! - `commit` turns a Run's files into the layers of an image.
//! - `accounting` has the traits through which Runs report their usage to the gate.

mod accounting;
mod agent;
mod agent_report;
mod call;
mod call_result;
mod call_state;
mod capacity;
mod commit;
mod connection_limit;
mod cpu_budget;
mod deadline;
mod disk_check;
mod disk_watch;
mod egress;
mod file_locks;
mod files;
mod follow;
mod helper_group;
mod hold;
mod host_ports;
mod lifecycle;
mod listing_cache;
mod metrics;
mod mount_hint;
mod names;
mod networks;
mod output;
mod output_hints;
mod owned;
mod pause;
mod pool;
mod pooled_sandbox;
mod port_forward;
mod recovery;
mod save_tracker;
mod sharing;
mod snapshot_checksums;
mod snapshot_folder;
mod snapshots;
mod start_token;
mod stdin;
mod suspend;
mod volumes;
mod watchdog;
mod weak_map;

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use scopeguard::ScopeGuard;
use tokio::sync::oneshot;
use tracing::Instrument;

pub use self::accounting::{Account, Accounting, SessionUsageGuard};
pub use self::call::{Call, CancelOnDrop, wire_ulimit};
pub use self::capacity::CapacityTracker;
use self::capacity::{Requester, Reservation};
use self::disk_watch::DiskWatch;
pub use self::files::{Download, FileTarget, Upload, Uploaded};
pub use self::helper_group::HelperGroup;
pub use self::lifecycle::{Run, run_ended_error};
use self::names::{NameLease, Names, name_not_released, name_taken};
pub use self::output::{Attachment, Event};
pub use self::owned::OwnedRun;
pub use self::pool::PoolPlan;
use self::pool::Pools;
use self::pooled_sandbox::PooledSandbox;
pub use self::port_forward::{PortReader, PortWriter};
pub use self::recovery::has_older_guards;
use self::sharing::Shared;
pub use self::sharing::SharingLock;
pub use self::snapshot_folder::LAYERS_FORMAT as SNAPSHOT_FORMAT;
pub use self::snapshots::{SnapshotDraft, Snapshots};
pub use self::start_token::{StartToken, StartTokenSource};
pub use self::stdin::Stdin;
pub use sandboxd_backend::wire_tmpfs;
use sandboxd_backend::{Backends, BuiltSandbox, Sandbox, host_reservation, snapshot_space_needed};
use sandboxd_egress::{Egress, Gateway};
use sandboxd_host::sockets::EgressSockets;
use sandboxd_ingest::SpaceCheck;
use sandboxd_model::{
    CallRecord, EndCause, Enforcement, Error, IdempotencyKey, Reason, Result, RunId, RunRecord, RunSpec,
    SecretValue, Snapshot, SystemSettings, lock,
};
use sandboxd_store::Store;

/// How long the record of an expired or lost Run is kept.
const RECORD_RETENTION: Duration = Duration::from_secs(24 * 3600);
/// How long shutdown waits for sandboxes to be removed. It is well within the time that systemd gives a
/// daemon to stop.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a request for a name waits for the name's previous Run to finish ending.
const NAME_RELEASE_TIMEOUT: Duration = Duration::from_secs(30);

/// The values of the secrets that a caller has supplied, by name.
pub type SecretValues = BTreeMap<String, SecretValue>;

/// What a Run acquires before it is registered, and holds until it has ended.
struct RunResources {
    reservation: Reservation,
    name_lease: Option<NameLease>,
    account: Arc<dyn Account>,
    shared: Shared,
}

/// Everything that is needed to create a Run that the gate has admitted.
pub struct NewRun {
    pub id: RunId,
    pub owner: String,
    pub spec: RunSpec,
    pub secret_values: SecretValues,
    /// The folder of the snapshot to restore the Run from, if any.
    pub snapshot: Option<PathBuf>,
    /// A pooled sandbox to use instead of building one. Its id must be the same as `id`.
    pub pooled: Option<PooledSandbox>,
    /// The lock under which the policy saw what the Run could reach through others.
    pub sharing_lock: Option<SharingLock>,
}

/// All live Runs of this daemon, and the services that are needed to create more.
pub struct Runs {
    pub accounting: Arc<dyn Accounting>,
    pub snapshots: Arc<Snapshots>,
    node: String,
    backends: Backends,
    egress: Arc<Egress>,
    capacity: Arc<CapacityTracker>,
    store: Store,
    pools: Pools,
    names: Names,
    networks: networks::Networks,
    volumes: volumes::Volumes,
    sharing: sharing::SharingRuns,
    start_token_source: Mutex<Option<StartTokenSource>>,
    live: Mutex<HashMap<RunId, Arc<Run>>>,
}

impl Runs {
    pub fn new_id(&self) -> RunId {
        RunId::generate(&self.node)
    }

    /// Returns the only [`StartTokenSource`] the first time, and `None` after that. The gate takes it.
    pub fn take_start_token_source(&self) -> Option<StartTokenSource> {
        lock(&self.start_token_source).take()
    }

    /// Fails if a live Run of `owner` is named `name`. This reserves nothing, so [`Runs::create`] can still
    /// find the name taken.
    pub async fn check_name_is_free(&self, owner: &str, name: &str) -> Result<()> {
        // A client can learn that a Run has ended a moment before the Run releases its name.
        if let Some(holder) = self.names.holder(owner, name).and_then(|id| self.get(&id))
            && holder.ensure_not_ended().is_err()
        {
            let _ = tokio::time::timeout(NAME_RELEASE_TIMEOUT, holder.wait_until_closed()).await;
        }
        let Some(holder) = self.names.holder(owner, name) else { return Ok(()) };
        let has_ended = self.get(&holder).is_some_and(|run| run.ensure_not_ended().is_err());
        Err(if has_ended { name_not_released(name, &holder) } else { name_taken(name, &holder) })
    }

    /// Checks whether the host could build a Run with this spec now. This is for a dry run, so it builds no
    /// sandbox, reserves no capacity and evicts no image.
    pub async fn check(&self, owner: &str, spec: &RunSpec, snapshot: Option<&Path>) -> Result<()> {
        if let Some(dir) = snapshot {
            self.prepare_snapshot(dir, |bytes| self.capacity.reserve_free_disk(bytes))?;
            self.backends.check_snapshot(spec, dir).await?;
        }
        self.egress.prepare_secrets(spec).await?;
        self.capacity.check_run(&host_reservation(spec), self.requester(owner))?;
        self.backends.check_and_fingerprint(spec).await.map(drop)
    }

    /// Whether the host has the capacity for a Run with this spec now.
    pub fn has_room_for(&self, owner: &str, spec: &RunSpec) -> bool {
        self.capacity.check_run(&host_reservation(spec), self.requester(owner)).is_ok()
    }

    /// Creates a Run. If this future is dropped, the build still finishes, and the Run is then destroyed.
    pub async fn create(self: &Arc<Self>, new_run: NewRun, token: StartToken) -> Result<Arc<Run>> {
        let key = token.redeem(&new_run.spec)?.key;
        // The build runs in its own task, so that a caller that disconnects cannot stop it halfway.
        let (runs, (sender, receiver)) = (self.clone(), oneshot::channel());
        let build = async move {
            // The guard travels through the channel, so the Run is destroyed unless this future receives it.
            let guarded = |run| scopeguard::guard(run, |run: Arc<Run>| run.end(EndCause::Destroyed));
            let _ = sender.send(runs.build(new_run, key).await.map(guarded));
        };
        tokio::spawn(build.in_current_span());
        receiver.await.map_err(anyhow::Error::from)?.map(ScopeGuard::into_inner)
    }

    async fn build(
        self: &Arc<Self>,
        NewRun { id, owner, mut spec, secret_values, snapshot, pooled, sharing_lock }: NewRun,
        key: Option<IdempotencyKey>,
    ) -> Result<Arc<Run>> {
        let name_lease = self.names.lease(&owner, &spec.name, &id)?;
        let shared = self.acquire_shared(&owner, &id, &mut spec)?;
        drop(sharing_lock);
        if let Some(dir) = &snapshot {
            self.prepare_snapshot(dir, |bytes| self.capacity.reserve_disk(bytes))?;
        }
        spec.broker_certificate = self.egress.prepare_secrets(&spec).await?;
        let reservation = self.capacity.reserve_run(&host_reservation(&spec), self.requester(&owner))?;
        let account = self.accounting.open(&id, &owner, &spec).await?;
        let (is_restored, host_names) = (
            snapshot.is_some(),
            snapshot.as_deref().map(snapshot_folder::read_host_names).transpose()?.unwrap_or_default(),
        );
        let is_warm = pooled.is_some();
        tracing::debug!(run = %id, is_warm, is_restored, "reserved the host's capacity for the Run");
        if !is_warm {
            self.shrink_pools();
        }
        let BuiltSandbox { sandbox, enforcement, sockets, start_time: create_time } = match pooled {
            Some(pooled) => pooled.into_built()?,
            None => self.backends.create(&id, &spec, snapshot, shared.volume_disks()).await?,
        };

        tracing::debug!(run = %id, "the sandbox is built");
        let prepared = check_agent(&spec, &enforcement).and_then(|()| Ok(sandbox.prepare_for_caller()?));
        if let Err(error) = prepared {
            sandbox.destroy().await?;
            return Err(error);
        }

        // A crash before the record is stored leaves a sandbox with no record, which the next daemon removes.
        let expire_time = create_time + spec.granted.ttl;
        // An agent that has `no_new_privs` itself, such as one from an old snapshot, cannot allow setuid.
        let allow_setuid = spec.allow_setuid && !enforcement.no_new_privs;
        let record = RunRecord {
            id,
            owner,
            spec: RunSpec { allow_setuid, ..spec },
            enforcement: Enforcement { no_new_privs: !allow_setuid, ..enforcement },
            create_time,
            expire_time,
            end: None,
            is_paused: false,
            // A restored sandbox may start out frozen. `finish` below thaws it.
            is_frozen_by_daemon: is_restored,
            is_being_destroyed: false,
            remaining_ttl: None,
        };
        let gateway = Arc::new(
            Gateway::new(&self.egress, &record.id, &record.spec, secret_values, account.clone())
                .with_known_names(host_names.clone())
                .with_members(shared.memberships.clone()),
        );
        // This may wait for space, so it comes before the record is stored and the Run appears in listings.
        let allocated = DiskWatch::allocate_reserved(self.backends.disks(), &record.id).await;
        let (opened, stored) = tokio::join!(
            connect_network(&gateway, &*sandbox, &record.spec, &shared, sockets),
            self.store.put_new_run(key.as_ref(), &record, &host_names)
        );
        gateway.persist_secrets();
        let disk = DiskWatch::new(self.backends.disks(), &record.id, false);
        let run = self.register_run(
            record,
            (sandbox, disk),
            gateway,
            RunResources { reservation, name_lease, account, shared },
            Vec::new(),
        );
        let finish = async {
            opened.and(stored)?;
            allocated?;
            let ports = &run.spec.granted.egress.host_ports;
            // The agent of a restored Run may still be listening on the host ports of the Run that was saved.
            if is_restored || !ports.is_empty() {
                run.send_host_ports(ports).await?;
            }
            if is_restored {
                let _guard = run.freezer_lock.lock().await;
                run.finish_freezer_change(run.is_paused()).await?;
            }
            Ok(())
        };
        if let Err(error) = finish.await {
            run.end(EndCause::Destroyed);
            if let Some(key) = &key {
                self.store.release_key(key).await?;
            }
            return run.destroy().await.and(Err(error));
        }
        tracing::info!(run = %run.id, owner = run.owner, profile = run.spec.profile, is_warm, "created");
        Ok(run)
    }

    fn requester<'a>(&'a self, name: &'a str) -> Requester<'a> {
        Requester { name, snapshots: &self.snapshots }
    }

    /// Adds a Run to the table of live Runs, and starts its supervisor task and the tasks that follow its
    /// calls.
    fn register_run(
        self: &Arc<Self>,
        record: RunRecord,
        sandbox: (Box<dyn Sandbox>, DiskWatch),
        gateway: Arc<Gateway>,
        RunResources { reservation, name_lease, account, shared }: RunResources,
        running_calls: Vec<CallRecord>,
    ) -> Arc<Run> {
        let run = Arc::new(Run::new(record, sandbox, gateway, self.store.clone(), account, shared));
        running_calls.into_iter().for_each(|call| Call::adopt(&run, call));
        lock(&self.live).insert(run.id.clone(), run.clone());
        if run.spec.pause_at_deadline {
            tokio::spawn(run.clone().pause_at_each_deadline());
        }
        let (runs, id) = (self.clone(), run.id.clone());
        tokio::spawn(run.clone().supervise(move || {
            // The name is released first, so that `check_name_is_free` finds every ending Run that holds one.
            drop(name_lease);
            lock(&runs.live).remove(&id);
            drop(reservation);
        }));
        run
    }

    /// Saves `run` as a snapshot. The save finishes even if this future is dropped.
    pub async fn snapshot(&self, owner: &str, run: Arc<Run>, draft: SnapshotDraft) -> Result<Arc<Snapshot>> {
        let disk_reservation =
            self.capacity.reserve_disk_for(snapshot_space_needed(&run.spec), Some(self.requester(owner)))?;
        let is_tenants_copy =
            |other: &Arc<Run>| other.spec.tenant == run.spec.tenant && !other.spec.snapshot.is_empty();
        let copies = self.all().into_iter().filter(is_tenants_copy);
        let copy_dirs = Vec::from_iter(copies.map(|copy| self.capacity.state.run(&copy.id)));
        let save = async move {
            let (saved, _disk_reservation) =
                (run.save(&draft.dir).await.and(run.ensure_disk_intact().await), disk_reservation);
            // The draft is moved into the blocking section, because dropping it also blocks.
            tokio::task::block_in_place(move || {
                Ok(saved.map(|()| draft)?.finish(
                    run.record().spec,
                    &run.gateway.known_names(),
                    &copy_dirs,
                )?)
            })
        };
        tokio::spawn(save).await.map_err(anyhow::Error::from)?
    }

    /// Fails if the snapshot in `dir` is damaged, and converts it to layers if it is a jail's whole disk.
    fn prepare_snapshot(&self, dir: &Path, reserve: impl Fn(u64) -> Result<Reservation>) -> Result<()> {
        let convert = |old: &Snapshot, spec: &RunSpec, new_dir: &Path| {
            // Part of the data passes through a scratch disk.
            let _reservation = reserve(2 * old.metadata.bytes)?;
            self.backends.convert_snapshot(spec, dir, new_dir)
        };
        Ok(tokio::task::block_in_place(|| self.snapshots.prepare(dir, convert))?)
    }

    /// Deletes a snapshot, and frees the layers that no other snapshot and no Run has. This function blocks.
    pub fn remove_snapshot(&self, snapshot: &Snapshot) -> anyhow::Result<()> {
        self.snapshots.remove(snapshot).map(|()| self.backends.release_deleted_snapshots())
    }

    /// Returns a function that checks whether the state disk has space for data that is not part of a Run,
    /// such as an image.
    pub fn disk_space_check(&self) -> SpaceCheck {
        let capacity = self.capacity.clone();
        Arc::new(move |bytes| capacity.reserve_disk(bytes).map(drop))
    }

    pub async fn remove_expired_snapshots(&self) {
        let snapshots = self.snapshots.clone();
        if let Ok(Err(error)) = tokio::task::spawn_blocking(move || snapshots.remove_expired()).await {
            tracing::warn!("cannot remove expired snapshots: {error:#}");
        }
        tokio::task::block_in_place(|| self.backends.release_deleted_snapshots());
    }

    pub fn get(&self, id: &RunId) -> Option<Arc<Run>> {
        lock(&self.live).get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<Run>> {
        lock(&self.live).values().cloned().collect()
    }

    /// Periodically deletes old records, expired snapshots, and unused templates and images. Never returns.
    pub async fn run_maintenance(&self) {
        loop {
            if let Err(error) =
                self.store.delete_runs_ended_before(SystemTime::now() - RECORD_RETENTION).await
            {
                tracing::warn!("cannot delete old records: {error:#}");
            }
            self.remove_expired_snapshots().await;
            self.backends.prune().await;
            tokio::time::sleep(RECORD_RETENTION / 144).await;
        }
    }

    pub async fn destroy_all(&self) -> Result<()> {
        let runs = self.all();
        futures_util::future::join_all(runs.iter().map(|run| run.destroy())).await.into_iter().collect()
    }

    /// Calls [`Account::flush_event_counts`] for every Run.
    pub fn flush_event_counts(&self) {
        lock(&self.live).values().for_each(|run| run.account.flush_event_counts());
    }

    /// Cleans up before the daemon exits. Live Runs are left running, for the next daemon to adopt.
    pub async fn close(&self) {
        let clean_up = async {
            self.empty_pools().await;
            self.backends.close().await;
        };
        if tokio::time::timeout(SHUTDOWN_TIMEOUT, clean_up).await.is_err() {
            tracing::warn!("some sandboxes are left for the next daemon to remove");
        }
    }
}

/// Fails if the Run has the agent of an old snapshot, which would ignore some of its settings.
fn check_agent(spec: &RunSpec, enforcement: &Enforcement) -> Result<()> {
    let SystemSettings { extra_hosts, ulimits, .. } = &spec.system;
    let needs_newer = !spec.networks.is_empty() || !extra_hosts.is_empty() || !ulimits.is_empty();
    if needs_newer && enforcement.protocol_version < sandboxd_proto::protocol_version::NETWORKS_AND_WATCHES {
        let problem =
            "an older sandboxd saved it, so its copies can have no networks, extra hosts or ulimits";
        return Err(Error::for_field(Reason::AgentTooOld, "snapshot", problem));
    }
    Ok(())
}

/// Makes the gateway serve the sandbox's network, and links the sandbox to its private networks.
async fn connect_network(
    gateway: &Arc<Gateway>,
    sandbox: &dyn Sandbox,
    spec: &RunSpec,
    shared: &Shared,
    sockets: Option<EgressSockets>,
) -> anyhow::Result<()> {
    gateway.serve(egress_sockets(sandbox, spec, sockets).await?);
    if spec.networks.is_empty() {
        return Ok(());
    }
    shared.memberships.connect(sandbox.netns_pidfd().try_clone_to_owned()?, spec.backend).await
}

/// Returns the gateway's sockets in the sandbox's network namespace. Opens them unless the backend already
/// has.
async fn egress_sockets(
    sandbox: &dyn Sandbox,
    spec: &RunSpec,
    opened: Option<EgressSockets>,
) -> anyhow::Result<EgressSockets> {
    match opened {
        Some(sockets) => Ok(sockets),
        None => {
            EgressSockets::open(sandbox.netns_pidfd().try_clone_to_owned()?, spec.network_addresses()).await
        }
    }
}
