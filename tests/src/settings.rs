//! What the environment says to test.

use std::path::PathBuf;

use toml::Table;

use crate::ample;

/// Shared by all tests, or each would have to boot.
const TEMPLATES: &str = "/var/tmp/sandboxd-test-templates";

pub fn backend() -> String {
    std::env::var("SANDBOXD_TEST_BACKEND").unwrap_or("jail".into())
}

/// Each use of this in the contract suite or the corpus is a row of the table in docs/microvm.md.
pub fn on_microvm() -> bool {
    backend() == "microvm"
}

/// It has a compiler, Node, Java, tmux and Chromium, which the image `base` lacks.
pub fn tools_image() -> String {
    if on_microvm() { "tools" } else { "host" }.into()
}

pub fn guest_dir() -> PathBuf {
    std::env::var_os("SANDBOXD_TEST_GUEST").unwrap_or("/nonexistent".into()).into()
}

/// Points a config at the guest's parts, wherever it does not name others. Only the microVM suite gets a kernel,
/// so no other ever boots a guest.
pub fn complete_config(config: &str) -> String {
    let guest = guest_dir();
    let kernels = if on_microvm() { guest.clone() } else { "/nonexistent".into() };
    let (guest, kernels, patience) = (guest.display(), kernels.display(), ample(30).as_secs());
    let microvm = format!(
        "kernel = '{kernels}/vmlinux'\ninitramfs = '{kernels}/initramfs'\n\
         template_dir = '{TEMPLATES}'\nmax_templates = 100\nboot_timeout = {patience}"
    );
    let (mut config, mut microvm): (Table, Table) = (config.parse().unwrap(), microvm.parse().unwrap());
    microvm
        .extend(config.remove("microvm").map(|named| named.try_into::<Table>().unwrap()).unwrap_or_default());
    config.insert("microvm".into(), microvm.into());
    config.entry("image_dir").or_insert(format!("{guest}/images").into());
    config.to_string()
}
