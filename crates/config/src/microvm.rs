//! The `[microvm]` table of the config file, and its defaults.

use std::time::Duration;

use serde::Deserialize;

use super::values::{ConfigError, RawValue, duration, number, read_optional};
use sandboxd_model::MicrovmConfig;
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::parse_absolute_path;

const KERNEL: &str = "/usr/local/share/sandboxd/vmlinux";
const INITRAMFS: &str = "/usr/local/share/sandboxd/initramfs";
const TEMPLATE_DIR: &str = "/var/cache/sandboxd/templates";
const TEMPLATES: Bounds<usize> = Bounds { min: 1, max: 1000, show: |count| count.to_string() };
/// Half of the kernel's limit on its command line. The rest is for sandboxd's and Firecracker's arguments.
const MAX_KERNEL_ARGS_BYTES: usize = 1024;

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [microvm] table")]
pub struct MicrovmTable {
    firecracker: Option<RawValue>,
    kernel: Option<RawValue>,
    initramfs: Option<RawValue>,
    kernel_args: Option<RawValue>,
    boot_timeout: Option<RawValue>,
    template_dir: Option<RawValue>,
    max_templates: Option<RawValue>,
}

impl MicrovmTable {
    pub fn read(&self) -> Result<MicrovmConfig, ConfigError> {
        let path = |raw, key| read_optional(raw, key, parse_absolute_path);
        let kernel = path(&self.kernel, "kernel")?.unwrap_or(KERNEL.into());
        Ok(MicrovmConfig {
            firecracker: path(&self.firecracker, "firecracker")?,
            // The default initramfs holds kernel modules, which only work with the default kernel.
            initramfs: path(&self.initramfs, "initramfs")?.or((kernel == *KERNEL).then(|| INITRAMFS.into())),
            kernel,
            kernel_args: read_optional(&self.kernel_args, "kernel_args", kernel_args)?.unwrap_or_default(),
            boot_timeout: read_optional(&self.boot_timeout, "boot_timeout", |text| {
                duration(text, &limits::TTL)
            })?
            .unwrap_or(Duration::from_secs(30)),
            template_dir: path(&self.template_dir, "template_dir")?.unwrap_or(TEMPLATE_DIR.into()),
            max_templates: read_optional(&self.max_templates, "max_templates", |text| {
                number(text, &TEMPLATES)
            })?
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
