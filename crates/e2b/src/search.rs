//! Finds a sandbox for a request that does not reveal its key, such as one for a signed URL or a public port.
//!
//! A stranger can cause a search. So one task lists the sandboxes of all keys, with a pause after each time,
//! and all the requests that are waiting share the result.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use http::StatusCode;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::error::{Error, Result};
use crate::key::Key;
use crate::signature::SignedUrl;

/// The pause after a listing is as long as the listing took, within these bounds.
const MIN_PAUSE: Duration = Duration::from_millis(100);
const MAX_PAUSE: Duration = Duration::from_millis(500);
/// A search waits for up to two listings and a pause, and a connection has 10 s to be admitted.
const LISTING_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Search {
    keys: Vec<Arc<Key>>,
    wanted: Arc<Notify>,
    latest: watch::Receiver<Arc<Listing>>,
}

/// The live sandboxes of all keys.
#[derive(Default)]
struct Listing {
    start_time: Option<Instant>,
    /// The key of each sandbox, by the sandbox's id.
    owners: HashMap<String, Arc<Key>>,
    has_timed_out: bool,
}

impl Search {
    pub fn start(keys: Vec<Arc<Key>>) -> Self {
        let (wanted, (sender, latest)) = (Arc::new(Notify::new()), watch::channel(Arc::default()));
        tokio::spawn(list_on_demand(keys.clone(), wanted.clone(), sender));
        Self { keys, wanted, latest }
    }

    /// Returns the key that owns a sandbox.
    pub async fn find_owner(&self, id: &str) -> Result<Option<Arc<Key>>> {
        if let Some(key) = self.keys.iter().find(|key| key.cached(id).is_some()) {
            return Ok(Some(key.clone()));
        }
        let listing = self.new_listing().await?;
        listing.conclude(listing.owners.get(id).cloned())
    }

    /// Returns the key and the id of the sandbox for which a URL was signed. With `E2B_SANDBOX_URL`, the SDKs
    /// make URLs that do not name their sandbox.
    pub async fn find_signer(&self, url: &SignedUrl) -> Result<Option<(Arc<Key>, String)>> {
        let is_for = url.matcher();
        for key in &self.keys {
            if let Some(id) = key.cached_ids().into_iter().find(|id| is_for(key, id)) {
                return Ok(Some((key.clone(), id)));
            }
        }
        let listing = self.new_listing().await?;
        let found = listing.owners.iter().find(|(id, key)| is_for(key, id));
        listing.conclude(found.map(|(id, key)| (key.clone(), id.clone())))
    }

    /// Waits for a listing that starts after this call, and so has every sandbox that exists now.
    async fn new_listing(&self) -> Result<Arc<Listing>> {
        let (now, mut latest) = (Some(Instant::now()), self.latest.clone());
        self.wanted.notify_one();
        let listing = latest.wait_for(|listing| listing.start_time >= now).await;
        listing.map(|listing| Arc::clone(&listing)).map_err(|_| unavailable())
    }
}

impl Listing {
    /// Fails if nothing was found in a listing that is incomplete.
    fn conclude<T>(&self, found: Option<T>) -> Result<Option<T>> {
        if found.is_none() && self.has_timed_out { Err(unavailable()) } else { Ok(found) }
    }
}

async fn list_on_demand(keys: Vec<Arc<Key>>, wanted: Arc<Notify>, latest: watch::Sender<Arc<Listing>>) {
    loop {
        wanted.notified().await;
        let start_time = Instant::now();
        let outcomes = join_all(keys.iter().map(|key| timeout(LISTING_TIMEOUT, key.runs()))).await;
        let mut listing = Listing { start_time: Some(start_time), ..Default::default() };
        for (key, outcome) in keys.iter().zip(outcomes) {
            listing.has_timed_out |= outcome.is_err();
            // One key's failure, such as an expired token, must not affect the other keys.
            if let Ok(Ok(runs)) = outcome {
                listing.owners.extend(runs.into_iter().map(|run| (run.id, key.clone())));
                // Later searches then spend no time on sandboxes that have ended.
                key.retain_cached(|id| listing.owners.contains_key(id));
            }
        }
        latest.send_replace(listing.into());
        sleep(start_time.elapsed().clamp(MIN_PAUSE, MAX_PAUSE)).await;
    }
}

fn unavailable() -> Error {
    Error::new(StatusCode::SERVICE_UNAVAILABLE, "the daemon did not list the sandboxes in time; try again")
}
