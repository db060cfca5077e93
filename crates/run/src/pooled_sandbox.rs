//! A pooled sandbox: a sandbox that is fully built and confined, but has never belonged to a Run. `pool`
//! builds these in advance, and [`Runs::create`] turns one into a Run.

use std::time::{Duration, Instant, SystemTime};

use futures_util::FutureExt;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation as AgentRequest;
use sandboxd_proto::agent::{Identity, Start};
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::agent::{AGENT_TIMEOUT, Connection, agent_timed_out, unexpected_reply};
use super::capacity::Reservation;
use super::{Runs, egress_sockets};
use sandboxd_backend::{BuiltSandbox, Sandbox};
use sandboxd_host::sockets::EgressSockets;
use sandboxd_model::{BackendKind, Enforcement, Result, RunId, RunSpec, random_id};

/// A pooled sandbox is replaced at this age, so that a guest's clock cannot drift far.
const MAX_AGE: Duration = Duration::from_secs(15 * 60);
/// The agent ends a pooled sandbox after this time, in case no daemon is left to do so.
const TTL: Duration = Duration::from_secs(20 * 60);
/// How long the agent has to confirm its new deadline when the sandbox is taken from its pool. After that, a
/// new sandbox is built for the caller.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(10);

/// A sandbox that is waiting in a warm pool. Dropping it destroys the sandbox.
pub struct PooledSandbox {
    /// The id that its Run will have.
    pub id: RunId,
    /// A fingerprint of the image, mount sources and other host files that the sandbox was built from.
    pub(super) fingerprint: String,
    sandbox: DestroyOnDrop,
    enforcement: Enforcement,
    sockets: EgressSockets,
    created_at: Instant,
    start_time: SystemTime,
    _loan: Reservation,
}

/// Owns a sandbox, and destroys it in the background when dropped unless the sandbox was taken out.
struct DestroyOnDrop {
    sandbox: Option<Box<dyn Sandbox>>,
    tasks: TaskTracker,
}

impl PooledSandbox {
    pub(super) async fn build(runs: &Runs, spec: &RunSpec, _loan: Reservation) -> Result<Self> {
        let (id, created_at, mut spec) = (runs.new_id(), Instant::now(), spec.clone());
        spec.granted.ttl = TTL;
        spec.broker_certificate = runs.egress.prepare_secrets(&spec).await?;
        // The fingerprint is taken first, so that a change during the build makes the sandbox stale.
        let fingerprint = runs.backends.check_and_fingerprint(&spec).await?;
        let BuiltSandbox { sandbox, enforcement, sockets, start_time } =
            runs.backends.create(&id, &spec, None, Vec::new()).await?;
        let prepared = async {
            // A microVM's warm-up runs code from the image, so it comes before the egress sockets are opened.
            // Otherwise that code could start a connection that would wait, and later be served under the
            // Run's allowlist.
            warm_up(&*sandbox, spec.backend).await?;
            Result::<_>::Ok(egress_sockets(&*sandbox, &spec, sockets).await?)
        };
        let sockets = prepared.await;
        let sandbox = DestroyOnDrop { sandbox: Some(sandbox), tasks: runs.pools.destroying.clone() };
        Ok(Self { id, fingerprint, sandbox, enforcement, sockets: sockets?, created_at, start_time, _loan })
    }

    pub(super) fn is_too_old(&self) -> bool {
        self.created_at.elapsed() > MAX_AGE
    }

    pub(super) fn is_alive(&self) -> bool {
        self.sandbox.sandbox.as_ref().is_some_and(|sandbox| sandbox.exited().now_or_never().is_none())
    }

    /// Sets the agent's deadline to `ttl` from now. Success also shows that the agent is alive.
    pub(super) async fn set_ttl(&mut self, ttl: Duration) -> Result<()> {
        self.start_time = SystemTime::now();
        let sandbox = self.sandbox.sandbox.as_deref().ok_or_else(unexpected_reply)?;
        let request = async {
            let operation = AgentRequest::SetTtlMillis(ttl.as_millis() as u64);
            Connection::open(sandbox.connect().await, None, operation).await?.receive().await
        };
        match timeout(HAND_OVER_TIMEOUT, request).await.map_err(|_| agent_timed_out())?? {
            Kind::Done(_) => Ok(()),
            _ => Err(unexpected_reply()),
        }
    }

    /// Takes the sandbox out, so that it can become a Run.
    pub(super) fn into_built(mut self) -> Result<BuiltSandbox> {
        let sandbox = self.sandbox.sandbox.take().ok_or_else(unexpected_reply)?;
        Ok(BuiltSandbox {
            sandbox,
            enforcement: self.enforcement,
            sockets: Some(self.sockets),
            start_time: self.start_time,
        })
    }
}

impl Drop for DestroyOnDrop {
    fn drop(&mut self) {
        let Some(sandbox) = self.sandbox.take() else { return };
        self.tasks.spawn(async move {
            while let Err(error) = sandbox.destroy().await {
                tracing::error!("cannot destroy a sandbox of a pool: {error:#}");
                sleep(Duration::from_secs(60)).await;
            }
        });
    }
}

/// Makes one call that belongs to no caller, so that the Run's first call is fast. The first call in a
/// sandbox has to create a cgroup, and in a microVM it faults on every page that it touches.
async fn warm_up(sandbox: &dyn Sandbox, backend: BackendKind) -> Result<()> {
    let program = match backend {
        // This is the agent's own program, which exits at once. No code from an image may run on the host's
        // kernel unless a caller asks for it.
        BackendKind::Jail => "/proc/self/exe",
        // The microVM's template has already run programs from the image, so this one may too.
        BackendKind::Microvm => "/bin/true",
    };
    let start = Start {
        call_id: random_id(),
        argv: vec![program.into()],
        identity: Some(Identity { user: "65534".into(), default_workdir: "/".into(), ..Identity::default() }),
        timeout_millis: Some(AGENT_TIMEOUT.as_millis() as u64 / 2),
        kept_output_bytes: 1,
        kill_background: true,
        ..Start::default()
    };
    let call = async {
        let mut connection =
            Connection::open(sandbox.connect().await, None, AgentRequest::Start(start)).await?;
        while let Kind::Done(_) = connection.receive().await? {}
        Ok(())
    };
    timeout(AGENT_TIMEOUT, call).await.map_err(|_| agent_timed_out())?
}
