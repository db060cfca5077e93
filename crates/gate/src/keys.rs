//! Idempotency keys. Requests with the same key take a lock in turn. The first request does the work, and the
//! later ones find its result in the store.
//!
//! `pipeline` calls [`Keys::claim`] before the policy is evaluated, so that a repeat gets its result even if a
//! rule or a budget has changed since the work was done.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::OwnedMutexGuard;

use super::fleet::{KeyRouting, away_from_home};
use super::{RequestContext, fields};
use sandboxd_config::LiveConfig;
use sandboxd_model::{Digest, Error, IdempotencyKey, KeyRecord, Reason, Result, limits, lock};
use sandboxd_store::Store;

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

/// The outcome of [`Keys::claim`].
pub enum KeyClaim {
    /// The request must be carried out. There is no lock if the request has no key or is a dry run.
    Fresh(Option<KeyLock>),
    /// The request repeats an earlier request, whose stored record this holds.
    Replay(KeyLock, Box<KeyRecord>),
}

/// Exclusive use of one idempotency key. Other requests with the key wait until this is dropped.
pub struct KeyLock {
    pub key: IdempotencyKey,
    /// The held mutex. A tool call leaves its complete answer inside for the requests that wait with the same
    /// key, because the store may omit an answer that is too large. Other requests leave it `None`.
    pub guard: OwnedMutexGuard<Option<Bytes>>,
    _active_key: Arc<ActiveKey>,
}

/// The keys that a request holds or waits for at the moment, by id.
#[derive(Clone, Default)]
struct ActiveKeys(Arc<Mutex<HashMap<Digest, Weak<ActiveKey>>>>);

/// An entry of [`ActiveKeys`]. It removes itself when the last request that uses it ends.
struct ActiveKey {
    active_keys: ActiveKeys,
    id: Digest,
    fingerprint: Digest,
    mutex: Arc<tokio::sync::Mutex<Option<Bytes>>>,
}

/// The idempotency keys of all callers.
pub struct Keys {
    config: LiveConfig,
    store: Store,
    /// Whether this is a private daemon, which would forget a key before a repeat could arrive.
    is_private: bool,
    active_keys: ActiveKeys,
}

impl Keys {
    pub fn new(config: LiveConfig, store: Store, is_private: bool) -> Self {
        Self { config, store, is_private, active_keys: ActiveKeys::default() }
    }

    /// Locks the request's idempotency key, and looks for an earlier request with that key.
    ///
    /// `discriminator` separates requests that legitimately share a key, such as the round trips of one tool
    /// call. `on_wait` is called if another request holds the lock.
    pub async fn claim(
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
                "a private daemon exits with its command and would forget the key; start a long-running \
                 daemon with `sandboxd serve`",
            ));
        }
        context.update_audit_entry(|entry| {
            // The audit entry's `arguments` field holds the request's fingerprint.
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
            // An automatic key is one that the SDK or `sandboxd mcp serve` generated for its own retries.
            // Both send `key_ttl` with it.
            is_automatic: ttl.is_some() && has_automatic_form(&options.key),
        };
        if matches!(context.routing().key, KeyRouting::AwayFromHome) && !key.is_automatic {
            return Err(away_from_home());
        }
        let key_lock =
            if options.dry_run { None } else { Some(self.active_keys.acquire(key.clone(), on_wait).await?) };
        match (self.store.key(key.id).await?, key_lock) {
            (Some(stored), _) if stored.fingerprint != key.fingerprint => Err(key_reused_error()),
            (Some(stored), Some(key_lock)) => Ok(KeyClaim::Replay(key_lock, Box::new(stored))),
            (_, key_lock) => Ok(KeyClaim::Fresh(key_lock)),
        }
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
        let guard = match active_key.mutex.clone().try_lock_owned() {
            Ok(guard) => guard,
            Err(_) => {
                tracing::debug!("waiting for another request with the same idempotency key");
                on_wait();
                active_key.mutex.clone().lock_owned().await
            }
        };
        Ok(KeyLock { key, guard, _active_key: active_key })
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

/// The error for a key that was first used with a different request.
pub fn key_reused_error() -> Error {
    Error::for_field(
        Reason::KeyReused,
        "idempotency_key",
        "it belongs to a different request; send that one, or use a new key",
    )
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;
    use crate::fixture::Fixture;
    use sandboxd_model::{Denials, StoredToolEnding, ToolRecord};

    const ALICE: u32 = 1001;

    fn keys(fixture: &Fixture) -> Keys {
        Keys::new(fixture.config.clone(), fixture.store.clone(), false)
    }

    /// Returns the options of a request with the key `k`. Different texts stand for different requests.
    fn options(request: &str) -> RequestOptions {
        RequestOptions { key: "k".into(), fingerprint: Digest::sha256(request), ..RequestOptions::default() }
    }

    async fn claim(
        keys: &Keys,
        context: &RequestContext,
        options: RequestOptions,
    ) -> Result<KeyClaim, Reason> {
        keys.claim(context, &options, &[], || ()).await.map_err(|error| error.reason)
    }

    fn fresh_lock(claim: Result<KeyClaim, Reason>) -> KeyLock {
        let Ok(KeyClaim::Fresh(Some(key_lock))) = claim else { panic!("the key is not fresh") };
        key_lock
    }

    async fn store_work(fixture: &Fixture, key_lock: KeyLock) {
        let work = ToolRecord {
            id: "first".into(),
            server: "server".into(),
            variables: Digest::default(),
            ending: StoredToolEnding::Unknown,
            denials: Denials::default(),
        };
        fixture.store.claim_tool_key(&key_lock.key, &work).await.unwrap();
    }

    #[tokio::test]
    async fn a_second_request_waits_for_the_first_and_then_is_a_repeat() {
        let fixture = Fixture::new("", None);
        let (keys, alice) = (keys(&fixture), fixture.request_from(ALICE));
        let first = fresh_lock(claim(&keys, &alice, options("a")).await);
        let (same, mut has_waited) = (options("a"), false);
        {
            let mut second = pin!(keys.claim(&alice, &same, &[], || has_waited = true));
            assert!(second.as_mut().now_or_never().is_none());
            store_work(&fixture, first).await;
            assert!(matches!(second.await, Ok(KeyClaim::Replay(..))));
        }
        assert!(has_waited && lock(&keys.active_keys.0).is_empty());
    }

    #[tokio::test]
    async fn a_key_is_bound_to_one_request_only_while_it_is_held_or_has_stored_work() {
        let fixture = Fixture::new("", None);
        let (keys, alice) = (keys(&fixture), fixture.request_from(ALICE));
        let refused = fresh_lock(claim(&keys, &alice, options("a")).await);
        assert_eq!(claim(&keys, &alice, options("b")).await.err(), Some(Reason::KeyReused));
        drop(refused);
        store_work(&fixture, fresh_lock(claim(&keys, &alice, options("b")).await)).await;
        assert_eq!(claim(&keys, &alice, options("a")).await.err(), Some(Reason::KeyReused));
        fresh_lock(claim(&keys, &fixture.request_from(ALICE + 1), options("a")).await);
    }

    #[tokio::test]
    async fn a_dry_run_takes_no_lock_and_is_never_a_repeat() {
        let fixture = Fixture::new("", None);
        let (keys, alice) = (keys(&fixture), fixture.request_from(ALICE));
        store_work(&fixture, fresh_lock(claim(&keys, &alice, options("a")).await)).await;
        let dry_run = |request| RequestOptions { dry_run: true, ..options(request) };
        assert!(matches!(claim(&keys, &alice, dry_run("a")).await, Ok(KeyClaim::Fresh(None))));
        assert_eq!(claim(&keys, &alice, dry_run("b")).await.err(), Some(Reason::KeyReused));
    }

    #[tokio::test]
    async fn away_from_home_only_an_automatic_key_is_accepted() {
        let fixture = Fixture::new("", None);
        let (keys, home) = (keys(&fixture), fixture.request_from(ALICE));
        let away = RequestContext::new(
            (*home).clone(),
            home.credentials(),
            home.audit_entry(""),
            crate::Routing { key: KeyRouting::AwayFromHome, group: None },
        );
        let (automatic, ttl) = (format!("sdk-{:032x}", 7), Some(Duration::from_secs(600)));
        let with_key = |key: &str, key_ttl| RequestOptions { key: key.into(), key_ttl, ..options("a") };
        for own in [with_key("sdk-order-7", ttl), with_key(&automatic, None)] {
            assert_eq!(claim(&keys, &away, own).await.err(), Some(Reason::KeyAwayFromHome));
        }
        assert!(fresh_lock(claim(&keys, &away, with_key(&automatic, ttl)).await).key.is_automatic);
    }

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
