//! The `[microvm]` table of the config file, and its defaults.

use std::time::Duration;

use serde::Deserialize;

use super::MicrovmConfig;
use super::values::{Problem, Raw, duration, number, optional};
use crate::model::limits::{self, Bounds};
use crate::model::plain_absolute_path;

const KERNEL: &str = "/usr/local/share/sandboxd/vmlinux";
const INITRAMFS: &str = "/usr/local/share/sandboxd/initramfs";
const TEMPLATE_DIR: &str = "/var/cache/sandboxd/templates";
const TEMPLATES: Bounds<usize> = Bounds { min: 1, max: 1000, show: |count| count.to_string() };
/// Half of what the kernel takes. The rest is for our own arguments and Firecracker's.
const MAX_KERNEL_ARGS_BYTES: usize = 1024;

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [microvm] table")]
pub struct MicrovmTable {
    firecracker: Option<Raw>,
    kernel: Option<Raw>,
    initramfs: Option<Raw>,
    kernel_args: Option<Raw>,
    boot_timeout: Option<Raw>,
    template_dir: Option<Raw>,
    max_templates: Option<Raw>,
}

impl MicrovmTable {
    pub fn read(&self) -> Result<MicrovmConfig, Problem> {
        let path = |raw, key| optional(raw, key, plain_absolute_path);
        let kernel = path(&self.kernel, "kernel")?.unwrap_or(KERNEL.into());
        Ok(MicrovmConfig {
            firecracker: path(&self.firecracker, "firecracker")?,
            // Modules fit only their own kernel.
            initramfs: path(&self.initramfs, "initramfs")?.or((kernel == *KERNEL).then(|| INITRAMFS.into())),
            kernel,
            kernel_args: optional(&self.kernel_args, "kernel_args", kernel_args)?.unwrap_or_default(),
            boot_timeout: optional(&self.boot_timeout, "boot_timeout", |text| duration(text, &limits::TTL))?
                .unwrap_or(Duration::from_secs(30)),
            template_dir: path(&self.template_dir, "template_dir")?.unwrap_or(TEMPLATE_DIR.into()),
            max_templates: optional(&self.max_templates, "max_templates", |text| number(text, &TEMPLATES))?
                .unwrap_or(16),
        })
    }
}

fn kernel_args(text: &str) -> Result<String, String> {
    match text.len() <= MAX_KERNEL_ARGS_BYTES && text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        true => Ok(text.into()),
        false => Err(format!("give one line of ASCII, of up to {MAX_KERNEL_ARGS_BYTES} characters")),
    }
}
