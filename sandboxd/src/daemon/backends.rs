//! Creates the backends from the config, and gives them the guest agent that this program embeds.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use sandboxd_backend::{BackendSettings, Backends, LiveSettings};
use sandboxd_config::LiveConfig;
use sandboxd_host::state_dir::StateDir;

/// The static executable that `build.rs` builds.
const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest-agent"));

/// If `exit_with_parent` is set, each Run dies when this process does.
pub fn open(state: Arc<StateDir>, live: &LiveConfig, exit_with_parent: bool) -> Result<Backends> {
    let config = live.get();
    let settings = BackendSettings {
        agent: AGENT,
        node: config.node.clone(),
        state_dir: config.state_dir.clone(),
        image_dir: config.image_dir.clone(),
        cgroup_root: config.cgroup_root.clone(),
        microvm: config.microvm.clone(),
        exit_with_parent,
        live: Arc::new(FromConfig(live.clone())),
    };
    Backends::new(state, settings)
}

struct FromConfig(LiveConfig);

impl LiveSettings for FromConfig {
    fn overcommits_disk(&self) -> bool {
        self.0.get().capacity.disk_overcommit > 1.0
    }

    fn mount_reserve(&self) -> u64 {
        self.0.get().capacity.mount_reserve
    }

    fn max_image_bytes(&self) -> u64 {
        self.0.get().images.max_total
    }

    fn access_control_files(&self) -> Vec<PathBuf> {
        self.0.get().access_control_files()
    }

    fn secret_files(&self) -> Vec<PathBuf> {
        self.0.get().secret_files()
    }
}
