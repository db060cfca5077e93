//! What the daemon tells the backends. This crate does not read the config file itself, because that would
//! make it depend on the TLS and policy libraries.

use std::path::PathBuf;
use std::sync::Arc;

use sandboxd_model::MicrovmConfig;

/// The settings that stay the same for as long as the daemon runs.
pub struct BackendSettings {
    /// The executable of the guest agent.
    pub agent: &'static [u8],
    /// This daemon's node name, which begins each Run's id.
    pub node: String,
    /// The configured state directory, which holds the image library. A private daemon shares that library,
    /// although it keeps its Runs elsewhere.
    pub state_dir: PathBuf,
    pub image_dir: PathBuf,
    pub cgroup_root: Option<PathBuf>,
    pub microvm: MicrovmConfig,
    /// Whether each Run dies when this process does.
    pub exit_with_parent: bool,
    pub live: Arc<dyn LiveSettings>,
}

/// The settings that a reload of the config can change. The backends ask for them each time they need them.
pub trait LiveSettings: Send + Sync {
    /// Whether the operator lets Runs' disk files stay sparse.
    fn overcommits_disk(&self) -> bool;

    /// Returns the bytes that a Run must leave free on the filesystem behind a writable mount.
    fn mount_reserve(&self) -> u64;

    /// Returns the most bytes that all the stored images may take together.
    fn max_image_bytes(&self) -> u64;

    /// Returns the files that no Run may be able to write.
    fn access_control_files(&self) -> Vec<PathBuf>;

    /// Returns the files that no Run may be able to read.
    fn secret_files(&self) -> Vec<PathBuf>;
}
