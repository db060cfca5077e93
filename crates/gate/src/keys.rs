//! Idempotency keys. Requests with the same key take a lock in turn. The first request does the work, and the
//! later ones find its result in the store.
//!
//! `runs`, `calls` and `tool_calls` call [`Gate::claim_key`] before the policy is evaluated, so that a repeat
//! gets its result even if a rule or a budget has changed since the work was done.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::OwnedMutexGuard;

use super::{Gate, RequestContext, fields};
use sandboxd_model::{Digest, Error, IdempotencyKey, KeyRecord, Reason, Result, limits, lock};

/// The options that say how a request is carried out, as opposed to what it does.
#[derive(Default)]
pub struct RequestOptions {
    /// The idempotency key. It is empty if the request has none.
    pub key: String,
    /// The longest time for which the caller needs the key to be remembered.
    pub key_ttl: Option<Duration>,
    pub dry_run: bool,
    /// The SHA-256 of all the parts of the request that must be identical in a repeat.
    pub fingerprint: Digest,
}

/// The outcome of [`Gate::claim_key`].
pub enum KeyClaim {
    /// The request must be carried out. There is no lock if the request has no key or is a dry run.
    Fresh(Option<KeyLock>),
    /// The request repeats an earlier request, whose stored record this holds.
    Repeat(KeyLock, Box<KeyRecord>),
}

/// Exclusive use of one idempotency key. Other requests with the key wait until this is dropped.
pub struct KeyLock {
    pub key: IdempotencyKey,
    /// A tool's complete answer, for the requests that are waiting for the lock. The store may omit an answer
    /// that is too large.
    pub answer: OwnedMutexGuard<Option<Bytes>>,
    _active_key: Arc<ActiveKey>,
}

/// The keys that a request holds or waits for at the moment, by id.
#[derive(Clone, Default)]
pub struct ActiveKeys(Arc<Mutex<HashMap<Digest, Weak<ActiveKey>>>>);

/// An entry of [`ActiveKeys`]. It removes itself when the last request that uses it ends.
struct ActiveKey {
    active_keys: ActiveKeys,
    id: Digest,
    fingerprint: Digest,
    mutex: Arc<tokio::sync::Mutex<Option<Bytes>>>,
}

impl Gate {
    /// Locks the request's idempotency key, and looks for an earlier request with that key.
    ///
    /// `discriminator` separates requests that legitimately share a key, such as the round trips of one tool
    /// call. `on_wait` is called if another request holds the lock.
    pub(super) async fn claim_key(
        &self,
        context: &RequestContext,
        options: &RequestOptions,
        discriminator: &[u8],
        on_wait: impl FnOnce(),
    ) -> Result<KeyClaim> {
        if options.key.is_empty() {
            return Ok(KeyClaim::Fresh(None));
        }
        fields::name("idempotency_key", &options.key)?;
        let ttl = options.key_ttl.map(|ttl| limits::TTL.check(ttl)).transpose();
        let ttl = ttl.map_err(|problem| Error::invalid("key_ttl", problem))?;
        if self.is_private {
            return Err(Error::invalid(
                "idempotency_key",
                "a private daemon would forget it; start one with `sandboxd serve`",
            ));
        }
        context.update_audit_entry(|entry| {
            entry.arguments = Some(options.fingerprint);
            entry.detail.insert("key".into(), options.key.clone().into());
        });
        let config = &self.config.get().keys;
        let key = IdempotencyKey {
            id: Digest::sha256_parts(&[context.name.as_bytes(), options.key.as_bytes(), discriminator]),
            fingerprint: options.fingerprint,
            tenant: context.tenant.clone(),
            retention: ttl.map_or(config.retention, |ttl| ttl.min(config.retention)),
            max_output: config.output,
            max_tenant_output: config.output_per_tenant,
            is_automatic: ttl.is_some() && has_automatic_form(&options.key),
        };
        if context.is_away_from_home() && !key.is_automatic {
            return Err(away_from_home());
        }
        let key_lock =
            if options.dry_run { None } else { Some(self.active_keys.acquire(key.clone(), on_wait).await?) };
        match (self.store.key(key.id).await?, key_lock) {
            (Some(stored), _) if stored.fingerprint != key.fingerprint => Err(key_reused_error()),
            (Some(stored), Some(key_lock)) => Ok(KeyClaim::Repeat(key_lock, Box::new(stored))),
            (_, key_lock) => Ok(KeyClaim::Fresh(key_lock)),
        }
    }

    /// Audits a repeated request. `original_id` is the id of the Run or call that the first request created.
    pub(super) fn record_replay(&self, context: &RequestContext, original_id: &str) {
        self.rate_limited_audit.add(context.audit_entry("replayed").with("of", original_id));
        context.mark_admitted();
    }
}

impl ActiveKeys {
    async fn acquire(&self, key: IdempotencyKey, on_wait: impl FnOnce()) -> Result<KeyLock> {
        let active_key = {
            let mut active_keys = lock(&self.0);
            active_keys.get(&key.id).and_then(Weak::upgrade).unwrap_or_else(|| {
                let active_key = Arc::new(ActiveKey {
                    active_keys: self.clone(),
                    id: key.id,
                    fingerprint: key.fingerprint,
                    mutex: Arc::default(),
                });
                active_keys.insert(key.id, Arc::downgrade(&active_key));
                active_key
            })
        };
        if active_key.fingerprint != key.fingerprint {
            return Err(key_reused_error());
        }
        let answer = match active_key.mutex.clone().try_lock_owned() {
            Ok(answer) => answer,
            Err(_) => {
                on_wait();
                active_key.mutex.clone().lock_owned().await
            }
        };
        Ok(KeyLock { key, answer, _active_key: active_key })
    }
}

impl Drop for ActiveKey {
    fn drop(&mut self) {
        let mut active_keys = lock(&self.active_keys.0);
        // A new entry for the same key may already have replaced this entry.
        if active_keys.get(&self.id).is_some_and(|active_key| active_key.strong_count() == 0) {
            active_keys.remove(&self.id);
        }
    }
}

/// Whether `key` looks like a key that the SDK generates: `sdk-` and 32 lowercase hex digits. The fleet's proxy
/// (`deploy/fleet/haproxy.cfg.tpl`) uses the same pattern, and the two must agree.
fn has_automatic_form(key: &str) -> bool {
    key.strip_prefix("sdk-").is_some_and(|digits| {
        digits.len() == 32 && digits.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
    })
}

/// The error for a key that a fleet's proxy did not route to its home node. Another node may already have the
/// key, so accepting it here could do the work twice.
fn away_from_home() -> Error {
    let problem = "the fleet's proxy could not send this request to the home of its key. Keep a CreateRun under \
                   60 KiB. For tool calls, start the session with `own_keys=True` or `mcp run --own-keys`";
    Error::for_field(Reason::KeyAwayFromHome, "idempotency_key", problem)
}

/// The error for a key that was first used with a different request.
pub fn key_reused_error() -> Error {
    Error::for_field(
        Reason::KeyReused,
        "idempotency_key",
        "it belongs to a different request; send that one, or use a new key",
    )
}

/// Awaits `work`. If `detach` is set, the work runs in a separate task, and so continues if the caller
/// disconnects. Work under an idempotency key needs this, because the caller will come back for the result.
pub async fn detach_if<T: Send + 'static, E: From<Error> + Send + 'static>(
    detach: bool,
    work: impl Future<Output = Result<T, E>> + Send + 'static,
) -> Result<T, E> {
    if detach {
        tokio::spawn(work).await.map_err(|panic| Error::from(anyhow::Error::from(panic)))?
    } else {
        work.await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exact_form_of_the_sdk_is_automatic() {
        let digits = "0123456789abcdef".repeat(2);
        assert!(has_automatic_form(&format!("sdk-{digits}")));
        for rest in ["order-7", "", &digits[1..], &format!("{digits}0"), &digits.to_uppercase()] {
            assert!(!has_automatic_form(&format!("sdk-{rest}")), "{rest}");
        }
        assert!(!has_automatic_form(&digits));
    }
}
