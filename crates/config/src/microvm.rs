//! The `[microvm]` table of the config file, and its defaults.

use std::time::Duration;

use super::table::Table;
use super::values::{duration, number};
use sandboxd_model::MicrovmConfig;
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::parse_absolute_path;

const KERNEL: &str = "/usr/local/share/sandboxd/vmlinux";
const INITRAMFS: &str = "/usr/local/share/sandboxd/initramfs";
const TEMPLATE_DIR: &str = "/var/cache/sandboxd/templates";
const TEMPLATES: Bounds<usize> = Bounds { min: 1, max: 1000, show: |count| count.to_string() };
/// Half of the kernel's limit on its command line. The rest is for sandboxd's and Firecracker's arguments.
const MAX_KERNEL_ARGS_BYTES: usize = 1024;

const KEYS: &[&str] =
    &["firecracker", "kernel", "initramfs", "kernel_args", "boot_timeout", "template_dir", "max_templates"];

pub fn read(root: &Table) -> MicrovmConfig {
    let table = root.table("microvm", KEYS);
    let kernel = table.get_or("kernel", &parse_absolute_path, KERNEL);
    MicrovmConfig {
        firecracker: table.get("firecracker", &parse_absolute_path),
        // The default initramfs holds kernel modules, which only work with the default kernel.
        initramfs: match kernel == *KERNEL {
            true => Some(table.get_or("initramfs", &parse_absolute_path, INITRAMFS)),
            false => table.get("initramfs", &parse_absolute_path),
        },
        kernel,
        kernel_args: table.get_or("kernel_args", &kernel_args, ""),
        boot_timeout: table.quantity_or("boot_timeout", duration, &limits::TTL, Duration::from_secs(30)),
        template_dir: table.get_or("template_dir", &parse_absolute_path, TEMPLATE_DIR),
        max_templates: table.quantity_or("max_templates", number, &TEMPLATES, 16),
    }
}

fn kernel_args(text: &str) -> Result<String, String> {
    match text.len() <= MAX_KERNEL_ARGS_BYTES && text.bytes().all(|byte| (b' '..=b'~').contains(&byte)) {
        true => Ok(text.into()),
        false => Err(format!("give one line of ASCII, of up to {MAX_KERNEL_ARGS_BYTES} characters")),
    }
}
