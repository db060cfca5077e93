//! Holds the config that is in force. The parts of the daemon share one [`LiveConfig`], and a reload replaces
//! the whole config in one step.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use tokio::sync::watch;

use super::{Config, ConfigErrors, DEFAULT_FILE};
use sandboxd_model::lock;

/// Where a daemon's config comes from: a file, and the flags that override it.
#[derive(Clone, Default)]
pub struct ConfigSource {
    pub file: Option<PathBuf>,
    pub state_dir: Option<PathBuf>,
    pub socket: Option<PathBuf>,
    pub cgroup_root: Option<PathBuf>,
}

/// A handle to the current config. All clones see the same config.
#[derive(Clone)]
pub struct LiveConfig {
    source: Arc<Mutex<ConfigSource>>,
    current: watch::Sender<Arc<Config>>,
}

impl ConfigSource {
    fn load(&mut self) -> Result<Config> {
        // Remember that the default file was used. If it goes missing later, a reload must fail instead of
        // falling back to an empty config with no rules.
        self.file = self.file.take().or(Some(PathBuf::from(DEFAULT_FILE)).filter(|file| file.exists()));
        let config = Config::load(self.file.as_deref())?;
        Ok(Config {
            state_dir: self.state_dir.clone().unwrap_or(config.state_dir),
            socket: self.socket.clone().unwrap_or(config.socket),
            cgroup_root: self.cgroup_root.clone().or(config.cgroup_root),
            ..config
        })
    }
}

impl LiveConfig {
    pub fn load(mut source: ConfigSource) -> Result<Self> {
        Ok(Self { current: watch::Sender::new(source.load()?.into()), source: Arc::new(source.into()) })
    }

    /// Returns the current config. Call this once for each decision, so that a reload cannot change the
    /// settings halfway through.
    pub fn get(&self) -> Arc<Config> {
        self.current.borrow().clone()
    }

    /// Returns a receiver that is notified of each later reload.
    pub fn subscribe(&self) -> watch::Receiver<Arc<Config>> {
        self.current.subscribe()
    }

    /// Reads the config again without applying it; [`Self::set`] does that. Fails if a key has changed that
    /// needs a restart.
    pub fn read_again(&self) -> Result<Config> {
        let (old, new) = (self.get(), lock(&self.source).load()?);
        let listen = |config: &Config| config.remote.as_ref().map(|remote| remote.listen);
        let restart_only_keys = [
            ("node", old.node == new.node),
            ("socket", old.socket == new.socket),
            ("socket_group", old.socket_gid == new.socket_gid),
            ("state_dir", old.state_dir == new.state_dir),
            ("cgroup_root", old.cgroup_root == new.cgroup_root),
            ("image_dir", old.image_dir == new.image_dir),
            ("[microvm]", old.microvm == new.microvm),
            ("egress.ca_file", old.egress.ca_file == new.egress.ca_file),
            ("remote.listen", listen(&old) == listen(&new)),
            ("[monitoring]", old.monitoring == new.monitoring),
            ("audit.sync", old.sync_audit == new.sync_audit),
        ];
        let changed = restart_only_keys.into_iter().filter(|(_, is_same)| !is_same);
        let errors = Vec::from_iter(
            changed.map(|(key, _)| format!("{key} has changed, which needs a restart of the daemon")),
        );
        if errors.is_empty() { Ok(new) } else { Err(ConfigErrors(errors).into()) }
    }

    /// Removes the policy and the tenant limits, so that they cannot fail the checks of `sandboxd doctor`.
    pub fn without_policy_and_limits(self) -> Result<Self> {
        self.set(Config {
            policy: None,
            limits: Default::default(),
            tenants: Default::default(),
            ..lock(&self.source).load()?
        });
        Ok(self)
    }

    pub fn set(&self, config: Config) {
        self.current.send_replace(config.into());
    }
}
