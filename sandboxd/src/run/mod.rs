//! The Runs of this daemon: creating them, finding them, and taking them over after a restart.

mod agent;
mod call;
mod capacity;
mod ending;
mod files;
mod live;
mod output;
mod port;
mod room;
mod watchdog;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use tokio::sync::oneshot;

pub use self::call::{Call, CancelOnDrop};
pub use self::capacity::Ledger;
use self::capacity::Reservation;
pub use self::files::{Download, FileTarget, Upload};
pub use self::live::{Run, has_ended};
pub use self::output::{Attachment, Event, Excerpt};
pub use self::port::{PortReader, PortWriter};
use crate::backend::{Backends, Built, Sandbox, share_of_host};
use crate::model::{CallRecord, EndCause, Result, RunEnd, RunId, RunRecord, RunSpec};
use crate::store::Store;

/// How long the record of an expired or lost Run is kept.
const RECORD_RETENTION: Duration = Duration::from_secs(24 * 3600);

/// Nothing here leaves its data half-changed, so a panic elsewhere need not spread.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub struct Runs {
    node: String,
    backends: Backends,
    ledger: Arc<Ledger>,
    store: Store,
    live: Mutex<HashMap<RunId, Arc<Run>>>,
}

impl Runs {
    /// Adopts the Runs that are on record and alive, marks the dead ones, and sweeps everything else.
    pub async fn recover(
        node: String,
        backends: Backends,
        ledger: Ledger,
        store: Store,
    ) -> Result<Arc<Self>> {
        let runs = Arc::new(Self { node, backends, ledger: Arc::new(ledger), store, live: Mutex::default() });
        let records = runs.store.running_runs().await?;
        let mut sandboxes = runs
            .backends
            .recover(records.iter().map(|record| (record.id.clone(), record.spec.backend)).collect())
            .await?;
        for record in records {
            let calls = runs.store.running_calls(&record.id).await?;
            match sandboxes.remove(&record.id) {
                Some(sandbox) => {
                    tracing::info!(run = %record.id, calls = calls.len(), "adopted");
                    let reservation = runs.ledger.count(&share_of_host(&record.spec));
                    runs.enlist(record, sandbox, reservation, calls);
                }
                None => runs.record_death(record, calls).await?,
            }
        }
        Ok(runs)
    }

    async fn record_death(&self, mut record: RunRecord, calls: Vec<CallRecord>) -> Result<()> {
        let now = SystemTime::now();
        let end = match record.expire_time <= now {
            true => RunEnd { time: record.expire_time, cause: EndCause::Expired },
            false => RunEnd { time: now, cause: EndCause::Lost("it died while the daemon was down".into()) },
        };
        tracing::info!(run = %record.id, cause = %end.cause, "ended");
        for mut call in calls {
            call.result = Some(ending::lost("the Run ended while the daemon was down", &call));
            self.store.end_call(&call).await?;
        }
        record.end = Some(end);
        Ok(self.store.put_run(&record).await?)
    }

    pub async fn create(self: &Arc<Self>, owner: String, spec: RunSpec) -> Result<Arc<Run>> {
        // In a task of its own, so that a caller who leaves cannot stop it halfway.
        let (runs, (sender, receiver)) = (self.clone(), oneshot::channel());
        tokio::spawn(async move {
            if let Err(Ok(unwanted)) = sender.send(runs.build(owner, spec).await) {
                unwanted.end(EndCause::Destroyed);
            }
        });
        receiver.await.map_err(anyhow::Error::from)?
    }

    async fn build(self: &Arc<Self>, owner: String, spec: RunSpec) -> Result<Arc<Run>> {
        let reservation = self.ledger.admit(&share_of_host(&spec))?;
        let id = RunId::generate(&self.node);
        let Built { sandbox, enforcement, start_time: create_time } =
            self.backends.create(&id, &spec).await?;

        // A crash before this line leaves a sandbox with no record, which the next daemon sweeps.
        let expire_time = create_time + spec.granted.ttl;
        let record = RunRecord { id, owner, spec, enforcement, create_time, expire_time, end: None };
        if let Err(error) = self.store.put_run(&record).await {
            sandbox.destroy().await?;
            return Err(error.into());
        }
        tracing::info!(run = %record.id, owner = record.owner, profile = record.spec.profile, "created");
        Ok(self.enlist(record, sandbox, reservation, Vec::new()))
    }

    fn enlist(
        self: &Arc<Self>,
        record: RunRecord,
        sandbox: Box<dyn Sandbox>,
        reservation: Reservation,
        running_calls: Vec<CallRecord>,
    ) -> Arc<Run> {
        let run = Arc::new(Run::new(record, sandbox, self.store.clone()));
        running_calls.into_iter().for_each(|call| Call::adopt(&run, call));
        lock(&self.live).insert(run.id.clone(), run.clone());
        let (runs, id) = (self.clone(), run.id.clone());
        tokio::spawn(run.clone().live(move || {
            lock(&runs.live).remove(&id);
            drop(reservation);
        }));
        run
    }

    pub fn get(&self, id: &RunId) -> Option<Arc<Run>> {
        lock(&self.live).get(id).cloned()
    }

    /// Deletes old records and unused templates. Never returns.
    pub async fn keep_tidy(&self) {
        loop {
            if let Err(error) =
                self.store.delete_runs_ended_before(SystemTime::now() - RECORD_RETENTION).await
            {
                tracing::warn!("cannot delete old records: {error:#}");
            }
            self.backends.prune().await;
            tokio::time::sleep(RECORD_RETENTION / 144).await;
        }
    }

    pub async fn destroy_all(&self) -> Result<()> {
        let runs: Vec<_> = lock(&self.live).values().cloned().collect();
        futures_util::future::join_all(runs.iter().map(|run| run.destroy())).await.into_iter().collect()
    }

    /// Leaves live Runs as they are, for the next daemon.
    pub fn close(&self) {
        self.backends.close();
    }
}
