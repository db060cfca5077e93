//! The settings of the microVM backend. The `config` crate reads them, and the `backend` crate uses them.

use std::path::PathBuf;
use std::time::Duration;

/// The settings of the `[microvm]` table.
#[derive(Clone, Debug, PartialEq)]
pub struct MicrovmConfig {
    /// The path of the Firecracker program. If it is `None`, PATH is searched.
    pub firecracker: Option<PathBuf>,
    pub kernel: PathBuf,
    pub initramfs: Option<PathBuf>,
    pub kernel_args: String,
    pub boot_timeout: Duration,
    pub template_dir: PathBuf,
    pub max_templates: usize,
}
