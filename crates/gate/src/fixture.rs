//! The config, the store and the callers that the gate's unit tests share. None of them needs root.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use super::RequestContext;
use super::fleet::Routing;
use super::identity::{Credentials, identify};
use sandboxd_config::{Config, ConfigSource, LiveConfig, Policy};
use sandboxd_model::{AuditEntry, random_id};
use sandboxd_store::Store;

pub struct Fixture {
    /// A temporary folder, which is removed together with the fixture.
    pub dir: PathBuf,
    pub config: LiveConfig,
    pub store: Store,
}

impl Fixture {
    /// Creates an empty store, and a config from the TOML `settings` and the Cedar `rules`.
    pub fn new(settings: &str, rules: Option<&str>) -> Self {
        let dir = std::env::temp_dir().join(format!("sandboxd-gate-{}", random_id()));
        fs::create_dir(&dir).unwrap();
        let file = dir.join("sandboxd.toml");
        fs::write(&file, "").unwrap();
        let config = LiveConfig::load(ConfigSource { file: Some(file), ..ConfigSource::default() }).unwrap();
        let mut parsed = Config::parse(settings.as_bytes()).unwrap();
        parsed.policy =
            rules.map(|rules| Arc::new(Policy::parse(rules.as_bytes(), &Default::default()).unwrap()));
        config.set(parsed);
        Self { store: Store::open(&dir.join("sandboxd.db")).unwrap(), dir, config }
    }

    /// Returns the context of a new request from a local user.
    pub fn request_from(&self, uid: u32) -> RequestContext {
        let credentials = Credentials::Local(Some(uid));
        let caller = identify(&credentials, &self.config.get()).unwrap();
        RequestContext::new(
            caller,
            credentials,
            AuditEntry { id: random_id(), ..AuditEntry::default() },
            Routing::default(),
        )
    }
}

impl Drop for Fixture {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.dir);
    }
}
