//! The one path through the gate for the requests that can have an idempotency key or be a dry run: commands,
//! new Runs and tool calls. [`Gate::perform`] fixes the order of the steps. Each kind of request supplies its
//! own part of them by implementing [`Request`] and [`Work`].

use std::sync::Arc;

use async_trait::async_trait;
use tracing::Instrument;

use super::admission::Permit;
use super::keys::{KeyClaim, KeyLock, RequestOptions};
use super::operation::Operation;
use super::{Gate, RequestContext};
use sandboxd_model::{Error, KeyRecord, Result};
use sandboxd_run::StartToken;

/// One attempt to do a request's work, which is made if no stored result answers the request.
pub struct Attempt {
    pub gate: Arc<Gate>,
    pub context: RequestContext,
    pub options: RequestOptions,
    /// The lock on the request's idempotency key. Repeats wait until it is dropped.
    pub key_lock: Option<KeyLock>,
}

/// A request as the caller sent it.
#[async_trait]
pub trait Request: Send + Sized + 'static {
    type Work: Work;

    /// Returns extra bytes to hash into the key's id. The round trips of one tool call share a key, and these
    /// bytes give each round trip its own stored record. Other requests return none.
    fn key_discriminator(&self) -> Vec<u8> {
        Vec::new()
    }

    /// Is called before the request waits for another request with the same key.
    fn before_waiting_for_key(&mut self) {}

    /// Answers a repeat from what is stored under its key. Returns `None` if the first request's work never
    /// started, so that this request must do it.
    async fn replay(
        &mut self,
        gate: &Gate,
        context: &RequestContext,
        key_lock: &KeyLock,
        stored: KeyRecord,
    ) -> Result<Option<<Self::Work as Work>::Output>>;

    /// Validates the request. Returns the work, and its description for the policy and the limits.
    async fn validate(self, attempt: &Attempt) -> Result<(Self::Work, Operation)>;
}

/// The work that a valid request asks for. The methods are in the order in which they are called.
#[async_trait]
pub trait Work: Send + Sized + 'static {
    type Output: Send + 'static;
    type Error: From<Error> + Send + 'static;
    /// What [`Work::check`] obtains for [`Work::execute`].
    type Resources: Send;

    /// Returns the JSON that the policy and an approver are shown.
    fn arguments(&self) -> String;

    /// Makes the checks that only this kind of work needs. They come after the policy, because they may be
    /// expensive, and before an approval is requested or a limit is charged.
    async fn check(
        self,
        attempt: &Attempt,
        operation: &Operation,
    ) -> Result<(Self, Self::Resources), Self::Error>;

    /// Returns the answer to a dry run that has passed every check. No later method is then called.
    fn into_dry_run(self) -> Self::Output;

    /// Acquires resources that only an admitted request may have, such as a pooled sandbox. This comes just
    /// before the start is audited.
    async fn prepare(&mut self, _attempt: &Attempt) {}

    /// Does the work. It must roll `permit` back if the work does not start.
    async fn execute(
        self,
        resources: Self::Resources,
        attempt: &mut Attempt,
        permit: Permit,
    ) -> Result<Self::Output, Self::Error>;
}

impl Gate {
    /// Takes a request through the gate and does its work, unless it is a repeat or a dry run.
    pub(super) async fn perform<W: Work>(
        self: &Arc<Self>,
        context: &RequestContext,
        mut request: impl Request<Work = W>,
        options: RequestOptions,
    ) -> Result<W::Output, W::Error> {
        let discriminator = request.key_discriminator();
        let claim = self.keys.claim(context, &options, &discriminator, || request.before_waiting_for_key());
        let claim = claim.await?;
        let key_lock = match claim {
            KeyClaim::Fresh(key_lock) => key_lock,
            KeyClaim::Replay(key_lock, stored) => {
                if let Some(output) = request.replay(self, context, &key_lock, *stored).await? {
                    return Ok(output);
                }
                Some(key_lock)
            }
        };
        let has_key = key_lock.is_some();
        tracing::debug!(has_key, dry_run = options.dry_run, "the request is not a repeat");
        let attempt = Attempt { gate: self.clone(), context: context.clone(), options, key_lock };
        spawn_if(has_key, attempt.run(request)).await
    }

    /// Audits a repeated request. `original_id` is the id of the first request's Run, call or tool call.
    pub(super) fn record_replay(&self, context: &RequestContext, original_id: &str) {
        tracing::debug!(of = original_id, "the request is a repeat");
        self.rate_limited_audit.add(context.audit_entry("replayed").with("of", original_id));
        context.stop_auditing_refusals();
    }
}

impl Attempt {
    async fn run<W: Work>(mut self, request: impl Request<Work = W>) -> Result<W::Output, W::Error> {
        let admission = self.gate.admission.clone();
        let (work, operation) = request.validate(&self).await?;
        let authorized = admission.authorize(&self.context, operation, || work.arguments())?;
        let (mut work, resources) = work.check(&self, authorized.operation()).await?;
        if authorized.operation().dry_run {
            admission.finish_dry_run(&self.context, authorized).await?;
            return Ok(work.into_dry_run());
        }
        // `prepare` only makes a future here. `admit` awaits it once the approval and the limits have passed.
        let permit = admission.admit(&self.context, authorized, work.prepare(&self)).await?;
        work.execute(resources, &mut self, permit).await
    }

    /// Returns the value that lets this request start a call or create a Run.
    pub fn start_token(&self, permit: &Permit) -> StartToken {
        self.gate
            .start_token_issuer
            .issue(permit, self.key_lock.as_ref().map(|key_lock| key_lock.key.clone()))
    }
}

/// Awaits `work`. If `spawn` is set, the work runs in a separate task, and so continues if the caller
/// disconnects. Work under an idempotency key needs this, because the caller will come back for the result.
pub async fn spawn_if<T: Send + 'static, E: From<Error> + Send + 'static>(
    spawn: bool,
    work: impl Future<Output = Result<T, E>> + Send + 'static,
) -> Result<T, E> {
    if spawn {
        tokio::spawn(work.in_current_span()).await.map_err(|panic| Error::from(anyhow::Error::from(panic)))?
    } else {
        work.await
    }
}
