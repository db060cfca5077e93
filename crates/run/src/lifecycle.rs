//! [`Run`] and its life cycle. Other files in this crate add methods to `Run`, and they reach the agent
//! through [`Run::request`] and [`Run::query_agent`].
//!
//! A `Run` exists from the moment that its sandbox can take calls. Any code can ask for its end with
//! [`Run::end`]. From there one task, [`Run::supervise`], moves it through the remaining phases:
//!
//! ```text
//! Running    takes requests; it may be paused (see pause.rs)
//!    │  Run::end is called, the deadline passes, or the agent exits or stops answering
//!    ▼
//! Ending     refuses requests while the sandbox is destroyed
//!    │  all processes are gone
//!    ▼
//! Dead       the remaining calls get their results
//!    │  the results and the Run's end are stored
//!    ▼
//! Closed     the Run has left the table of live Runs, and its capacity is free
//! ```
//!
//! If the sandbox cannot be destroyed, the Run still goes on to `Closed`, with the error. It then keeps its
//! entry in the table and its capacity until a retry succeeds.

use std::collections::HashMap;
use std::mem::{ManuallyDrop, take};
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use futures_util::future::OptionFuture;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation as AgentRequest;
use sandboxd_proto::agent::{Empty, HostPorts, Identity, Measures};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{sleep, timeout};

use super::accounting::Account;
use super::agent::{AGENT_TIMEOUT, Connection};
use super::call_state::CallTracker;
use super::connection_limit::ConnectionLimit;
use super::disk_watch::DiskWatch;
use super::listing_cache::ListingCache;
use super::save_tracker::SaveTracker;
use super::sharing::Shared;
use super::suspend::Suspender;
use sandboxd_backend::Sandbox;
use sandboxd_egress::Gateway;
use sandboxd_model::{
    BackendKind, EgressUsage, EndCause, Error, Reason, Result, RunEnd, RunId, RunRecord, RunSpec, RunUsage,
    lock,
};
use sandboxd_store::Store;

/// At a Run's deadline, the agent ends the Run and reports the results of its calls. This is how long the
/// daemon waits for that.
const EXPIRY_GRACE: Duration = Duration::from_secs(5);

/// How long a request to destroy a Run waits for disk space for the Run's last records, before it fails with
/// `StateDiskFull`.
const DISK_SPACE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a request for the state of an ending Run waits for that end.
const ENDING_TIMEOUT: Duration = Duration::from_secs(5);

/// The most calls that the agent may have been sent but not yet acknowledged. Without this limit, a request
/// could queue behind hundreds of starts and time out, although the agent is only busy.
const MAX_PENDING_STARTS: usize = 16;

#[derive(Clone)]
enum Phase {
    Running,
    Ending(EndCause),
    Dead(EndCause),
    /// The result is an error if the sandbox could not be destroyed or the Run's end could not be stored.
    Closed(EndCause, Result<()>),
}

/// A live Run: a sandbox together with its record, its calls and its network gateway.
pub struct Run {
    pub id: RunId,
    pub owner: String,
    /// The spec as it was when this daemon created or adopted the Run. The current egress rules and
    /// `needs_hold` are in `record`.
    pub spec: RunSpec,
    pub(super) gateway: Arc<Gateway>,
    pub(super) sandbox: Arc<dyn Sandbox>,
    pub(super) disk: DiskWatch,
    pub(super) suspender: Arc<Suspender>,
    pub(super) snapshotting: SaveTracker,
    /// The host ports that were last sent to the agent. The lock is held while an update is being sent.
    pub(super) sent_host_ports: tokio::sync::Mutex<HostPorts>,
    pub(super) listings: ListingCache,
    pub(super) store: Store,
    pub(super) account: Arc<dyn Account>,
    /// Whether the Run's processes have been killed because a CPU budget is used up.
    pub(super) is_out_of_cpu: AtomicBool,
    pub(super) has_had_keyed_call: AtomicBool,
    /// The calls whose results are not in the store yet, by id.
    pub(super) calls: watch::Sender<HashMap<String, Arc<CallTracker>>>,
    /// Limits the long-lived connections to the agent, if the sandbox supports only a fixed number.
    pub(super) connection_limit: Option<ConnectionLimit>,
    /// Enforces [`MAX_PENDING_STARTS`].
    pub(super) start_slots: Arc<Semaphore>,
    pub(super) record: Mutex<RunRecord>,
    /// Held while the record is changed and stored, so that the store sees the changes in order.
    pub(super) record_lock: tokio::sync::Mutex<()>,
    /// Held while the Run is being paused, resumed or saved, or is frozen to count its file locks.
    pub(super) freezer_lock: tokio::sync::Mutex<()>,
    /// The Run's networks and volumes, until it has ended. They are not released when the daemon exits, because
    /// the Run lives on.
    pub(super) shared: Mutex<ManuallyDrop<Shared>>,
    /// The time at which the agent ends the Run. `deadline` changes it.
    pub(super) destroy_time: watch::Sender<SystemTime>,
    phase: watch::Sender<Phase>,
}

/// Returns the error for a request to a Run that has ended.
pub fn run_ended_error(id: &RunId, cause: &EndCause) -> Error {
    Error::new(Reason::RunEnded, format!("Run {id} has ended, because {cause}; create a new Run"))
        .with("cause", cause.name())
}

impl Run {
    pub(super) fn new(
        record: RunRecord,
        (sandbox, disk): (Box<dyn Sandbox>, DiskWatch),
        gateway: Arc<Gateway>,
        store: Store,
        account: Arc<dyn Account>,
        shared: Shared,
    ) -> Self {
        let sandbox = Arc::<dyn Sandbox>::from(sandbox);
        Self {
            suspender: Suspender::new(sandbox.clone(), &record),
            snapshotting: SaveTracker::default(),
            sent_host_ports: tokio::sync::Mutex::default(),
            listings: ListingCache::default(),
            id: record.id.clone(),
            owner: record.owner.clone(),
            spec: record.spec.clone(),
            connection_limit: sandbox.max_connections().map(ConnectionLimit::new),
            sandbox,
            disk,
            gateway,
            store,
            account,
            is_out_of_cpu: AtomicBool::new(false),
            has_had_keyed_call: AtomicBool::new(false),
            start_slots: Arc::new(Semaphore::new(MAX_PENDING_STARTS)),
            calls: watch::Sender::default(),
            shared: Mutex::new(ManuallyDrop::new(shared)),
            destroy_time: watch::Sender::new(record.destroy_time()),
            record: Mutex::new(record),
            record_lock: tokio::sync::Mutex::default(),
            freezer_lock: tokio::sync::Mutex::default(),
            phase: watch::Sender::new(Phase::Running),
        }
    }

    pub fn record(&self) -> RunRecord {
        lock(&self.record).clone()
    }

    /// Returns the Run's resource usage. Figures that only the agent can measure are zero if the agent is
    /// slow to answer or is suspended.
    pub async fn usage(&self) -> (RunUsage, EgressUsage) {
        let measure = timeout(Duration::from_secs(2), self.query_agent(AgentRequest::GetUsage(Empty {})));
        let is_suspended = self.spec.backend == BackendKind::Microvm && self.is_paused();
        let reported = match OptionFuture::from((!is_suspended).then_some(measure)).await {
            Some(Ok(Ok(Kind::Usage(usage)))) => usage,
            _ => Measures::default(),
        };
        let disk = reported.disk_used_bytes.min(self.spec.granted.caps.disk);
        let (refused_processes, disk_was_full) = (reported.refused_forks, reported.disk_was_full);
        (
            RunUsage { disk, refused_processes, disk_was_full, ..self.sandbox.usage(&reported) },
            self.gateway.usage(),
        )
    }

    /// Destroys the Run. Returns once its processes and its record are gone.
    pub async fn destroy(&self) -> Result<()> {
        self.end(EndCause::Destroyed);
        let closed = |phase: &Phase| match phase {
            Phase::Closed(cause, outcome) => Some((cause.clone(), outcome.clone())),
            _ => None,
        };
        let stalled = async {
            self.wait_until_dead().await;
            sleep(DISK_SPACE_TIMEOUT).await;
            self.store.wait_for_stalled_write().await;
        };
        let (cause, outcome) = tokio::select! {
            closed = self.wait_for_phase(closed) => closed,
            () = stalled => return Err(Error::state_disk_full()),
        };
        outcome?;
        if cause != EndCause::Destroyed {
            self.store.delete_run(&self.id).await?;
        }
        Ok(())
    }

    /// Asks the supervisor task to end the Run. If the Run is already ending, the first cause is kept.
    pub fn end(&self, cause: EndCause) {
        self.phase.send_if_modified(|phase| {
            let is_first = matches!(phase, Phase::Running);
            if is_first {
                *phase = Phase::Ending(cause);
            }
            is_first
        });
    }

    /// Fails if the Run has begun to end or is past its deadline. A paused Run counts as running.
    pub fn ensure_not_ended(&self) -> Result<()> {
        let cause = self.end_cause().or_else(|| self.is_past_deadline().then_some(EndCause::Expired));
        cause.map_or(Ok(()), |cause| Err(run_ended_error(&self.id, &cause)))
    }

    /// Returns `None` until the Run has begun to end.
    pub(super) fn end_cause(&self) -> Option<EndCause> {
        match &*self.phase.borrow() {
            Phase::Running => None,
            Phase::Ending(cause) | Phase::Dead(cause) | Phase::Closed(cause, _) => Some(cause.clone()),
        }
    }

    /// Completes once the Run's processes are gone, and returns why the Run ended.
    pub async fn wait_until_dead(&self) -> EndCause {
        self.wait_for_phase(|phase| match phase {
            Phase::Dead(cause) | Phase::Closed(cause, _) => Some(cause.clone()),
            _ => None,
        })
        .await
    }

    /// Completes once the Run has reached its last phase.
    pub(super) async fn wait_until_closed(&self) {
        self.wait_for_phase(|phase| matches!(phase, Phase::Closed(..)).then_some(())).await
    }

    /// If the Run has begun to end, waits a while for its last phase, and returns true. Until that phase, its
    /// record still says that it is running.
    pub async fn wait_if_ending(&self) -> bool {
        let is_ending = self.end_cause().is_some();
        if is_ending {
            let _ = timeout(ENDING_TIMEOUT, self.wait_until_closed()).await;
        }
        is_ending
    }

    /// Returns the user and the Run's default working directory, for a request to the agent. An empty `user`
    /// means the Run's default user.
    pub(super) fn identity(&self, user: String) -> Identity {
        let defaults = &self.spec.defaults;
        Identity {
            user: if user.is_empty() { defaults.user.clone() } else { user },
            default_workdir: defaults.workdir.clone(),
            root_permissions: false,
        }
    }

    /// Opens a connection to the agent and sends one request on it. Returns the connection, from which to
    /// read the replies. The connection may be long-lived, so it counts against the sandbox's connection
    /// limit, if there is one.
    pub(super) async fn request(&self, operation: AgentRequest) -> Result<Connection> {
        // First tell the agent which host ports have a listener. The caller may have just started a server on
        // the host, and the command could connect to it before the next poll.
        if matches!(operation, AgentRequest::Start(_) | AgentRequest::WriteStdin(_)) {
            self.refresh_host_ports().await;
        }
        let Some(connection_limit) = &self.connection_limit else { return self.open(None, operation).await };
        self.open(Some(connection_limit.acquire().await?), operation).await
    }

    /// Connects to the agent and sends `operation`. A microVM's agent cannot answer during a snapshot or
    /// while it is suspended, so this first waits for any snapshot and wakes the agent.
    async fn open(
        &self,
        permit: Option<OwnedSemaphorePermit>,
        operation: AgentRequest,
    ) -> Result<Connection> {
        self.snapshotting.wait_until_done().await;
        let _awake = self.suspender.keep_awake();
        let open = async { Connection::open(self.sandbox.connect().await, permit, operation).await };
        let opened = self
            .snapshotting
            .timeout_unless_saving(AGENT_TIMEOUT, open)
            .await
            .unwrap_or_else(|| Err(super::agent::agent_timed_out()));
        opened.map_err(|error| self.explain_error(error))
    }

    /// Sends a request that the agent answers soon with a single reply, and returns that reply. It does not
    /// wait for the connection limit, so that a cancel gets through to a busy Run.
    pub(super) async fn query_agent(&self, operation: AgentRequest) -> Result<Kind> {
        let _awake = self.suspender.keep_awake();
        self.open(None, operation)
            .await?
            .receive_within(AGENT_TIMEOUT)
            .await
            .map_err(|error| self.explain_error(error))
    }

    /// Replaces a connection error with the "Run has ended" error if the Run has ended, which is the most
    /// common cause of a broken connection.
    pub(super) fn explain_error(&self, error: Error) -> Error {
        match error.reason {
            Reason::RunUnresponsive => self.ensure_not_ended().err().unwrap_or(error),
            _ => error,
        }
    }

    /// Waits until the Run has to end, and then takes it through the remaining phases. `unregister` removes
    /// the Run from the table of live Runs and releases its capacity and its name.
    pub(super) async fn supervise(self: Arc<Self>, unregister: impl FnOnce()) {
        let requested =
            |phase: &Phase| if let Phase::Ending(cause) = phase { Some(cause.clone()) } else { None };
        let mut cause = tokio::select! {
            biased;
            cause = self.wait_for_phase(requested) => cause,
            why = self.sandbox.exited() => self.cause_of_exit(why),
            () = self.wait_until_unresponsive() => EndCause::Lost("its agent stopped answering".into()),
            () = self.wait_until_overdue() => EndCause::Expired,
        };
        if let EndCause::Lost(reason) = &mut cause
            && let Some(output) = self.sandbox.last_output()
        {
            *reason = format!("{reason}; {output}");
        }
        self.phase.send_replace(Phase::Ending(cause.clone()));

        if cause == EndCause::Destroyed {
            self.record_destruction().await;
        }
        self.count_cpu();
        let destroyed = self.disk.release_after(self.sandbox.destroy()).await.map_err(Error::from);
        if let Err(error) = &destroyed {
            // The calls must not be reported as canceled or timed out, because their processes might still be
            // running.
            cause = EndCause::Lost(format!("it could not be destroyed: {error}"));
        }
        self.phase.send_replace(Phase::Dead(cause.clone()));
        let _ = self.calls.subscribe().wait_for(HashMap::is_empty).await;
        self.gateway.close().await;
        self.account.close(&cause).await;
        let recorded =
            self.record_end(&cause).await.inspect_err(|error| tracing::error!(run = %self.id, %error));
        tracing::info!(run = %self.id, %cause, "ended");

        if destroyed.is_err() {
            self.phase.send_replace(Phase::Closed(cause.clone(), destroyed));
            // The Run keeps its share of the host's capacity until the sandbox is really gone.
            while let Err(error) = self.sandbox.destroy().await {
                tracing::error!(run = %self.id, "still cannot destroy: {error:#}");
                sleep(Duration::from_secs(60)).await;
            }
        }
        drop(take(&mut **lock(&self.shared)));
        unregister();
        self.phase.send_replace(Phase::Closed(cause, recorded));
    }

    /// Records that the Run is being destroyed. This comes before the kill, so that after a crash the next
    /// daemon does not report the Run as lost. It does not wait for `record_lock`, which a request to a stuck
    /// agent may be holding.
    async fn record_destruction(&self) {
        lock(&self.record).is_being_destroyed = true;
        if let Err(error) = self.store.mark_run_as_being_destroyed(&self.id).await {
            // The Run must be destroyed even if the disk is full, because destroying it frees space.
            tracing::warn!(run = %self.id, "cannot record that it is being destroyed: {error:#}");
        }
    }

    /// Works out why the agent exited by itself. `why` is the backend's description of the exit.
    fn cause_of_exit(&self, why: &str) -> EndCause {
        match self.sandbox.full_mount_index().and_then(|position| self.spec.granted.mounts.get(position)) {
            Some(mount) => EndCause::MountFull(mount.target.clone()),
            None if self.may_have_expired() => EndCause::Expired,
            None => EndCause::Lost(why.into()),
        }
    }

    async fn record_end(&self, cause: &EndCause) -> Result<()> {
        let _guard = self.record_lock.lock().await;
        if *cause == EndCause::Destroyed {
            return Ok(self.store.retry_while_disk_full(|| self.store.delete_run(&self.id)).await?);
        }
        lock(&self.record).end = Some(RunEnd { time: SystemTime::now(), cause: cause.clone() });
        let record = self.record();
        Ok(self.store.retry_while_disk_full(|| self.store.put_run(&record)).await?)
    }

    fn is_past_deadline(&self) -> bool {
        *self.destroy_time.borrow() <= SystemTime::now()
    }

    /// Returns whether the agent may consider the deadline to have passed. A guest's clock can run ahead by
    /// as much as NTP slows the host's clock, which is one part in 2,000.
    fn may_have_expired(&self) -> bool {
        let drift = lock(&self.record).create_time.elapsed().unwrap_or_default() / 2000;
        *self.destroy_time.borrow() <= SystemTime::now() + drift
    }

    /// Completes when the deadline and the agent's grace period have both passed.
    async fn wait_until_overdue(&self) {
        let mut destroy_time = self.destroy_time.subscribe();
        loop {
            let (deadline, now) = (*destroy_time.borrow_and_update(), SystemTime::now());
            // A suspended agent is woken at the deadline, so that it can use the grace period too.
            let awake = (deadline <= now).then(|| self.suspender.keep_awake());
            let limit = if awake.is_some() { deadline + EXPIRY_GRACE } else { deadline };
            let Ok(left) = limit.duration_since(now) else { return };
            let _ = timeout(left, destroy_time.changed()).await;
        }
    }

    /// Waits until `wanted` returns a value for the current phase, and returns that value.
    async fn wait_for_phase<T>(&self, wanted: impl Fn(&Phase) -> Option<T>) -> T {
        let mut phase = self.phase.subscribe();
        loop {
            if let Some(value) = wanted(&phase.borrow_and_update()) {
                return value;
            }
            // The sender is part of `self`, so the channel cannot be closed.
            let _ = phase.changed().await;
        }
    }
}
