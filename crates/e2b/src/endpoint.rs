//! The state that all connections share, and the searches for a sandbox whose key a request does not reveal.

use std::sync::Arc;

use axum::Router;
use tokio::sync::Mutex;

use crate::error::{Error, Result};
use crate::host::Domain;
use crate::key::Key;
use crate::settings::Access;
use crate::signature::SignedUrl;
use crate::{control, envd, interpreter};

pub struct Endpoint {
    pub keys: Vec<Arc<Key>>,
    pub domain: Domain,
    pub has_tls: bool,
    pub control: Router,
    pub envd: Router,
    pub interpreter: Router,
    /// A stranger can cause a search, so only one runs at a time. That bounds the load on the daemon.
    search: Mutex<()>,
}

impl Endpoint {
    pub fn new(keys: Vec<Key>, domain: Domain, has_tls: bool) -> Self {
        Self {
            keys: keys.into_iter().map(Arc::new).collect(),
            domain,
            has_tls,
            control: control::router(),
            envd: envd::router(),
            interpreter: interpreter::router(),
            search: Mutex::default(),
        }
    }

    /// Returns the key that owns a sandbox, and the sandbox's settings for its ports.
    pub async fn find_owner(&self, id: &str) -> Result<(&Arc<Key>, Access)> {
        if let Some(found) = self.keys.iter().find_map(|key| Some((key, key.cached(id)?.1))) {
            return Ok(found);
        }
        let _searching = self.search.lock().await;
        for key in &self.keys {
            // One key's failure, such as an expired token, must not affect the other keys.
            if let Ok((_, access)) = key.sandbox(id).await {
                return Ok((key, access));
            }
        }
        Err(Error::no_sandbox())
    }

    /// Returns the key and the id of the sandbox for which a URL was signed. With `E2B_SANDBOX_URL`, the SDKs
    /// make URLs that do not name their sandbox.
    pub async fn find_signer(&self, url: &SignedUrl) -> Option<(&Arc<Key>, String)> {
        let _searching = self.search.lock().await;
        for key in &self.keys {
            let runs = key.runs().await.unwrap_or_default();
            if let Some(run) = runs.into_iter().find(|run| url.is_for(key, &run.id)) {
                return Some((key, run.id));
            }
        }
        None
    }
}
