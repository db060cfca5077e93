//! Reads the environment variables that select the backend under test, and fills in the matching config keys.
//! The crate's comment lists the variables.

use std::path::PathBuf;

use toml::Table;

use crate::scaled_secs;

/// The folder of microVM templates. All tests share it, or each test would have to boot a guest.
const TEMPLATES: &str = "/var/tmp/sandboxd-test-templates";

/// Returns the name of the backend under test.
pub fn backend() -> String {
    std::env::var("SANDBOXD_TEST_BACKEND").unwrap_or("jail".into())
}

/// Returns whether the backend under test is the microVM. Every difference for which the contract suite or
/// the corpus calls this must be listed in the table in docs/microvm.md.
pub fn on_microvm() -> bool {
    backend() == "microvm"
}

/// Returns the name of an image with a compiler, Node, Java, tmux and Chromium, which the image `base` lacks.
pub fn tools_image() -> String {
    if on_microvm() { "tools" } else { "host" }.into()
}

/// Returns the folder with the guest kernel and the images.
pub fn guest_dir() -> PathBuf {
    std::env::var_os("SANDBOXD_TEST_GUEST").unwrap_or("/nonexistent".into()).into()
}

/// Adds the paths of the guest kernel, the images and the templates to `config`, unless it sets them itself.
/// The kernel's path exists only if the microVM backend is under test, so other suites never boot a guest.
pub fn complete_config(config: &str) -> String {
    let guest = guest_dir();
    let kernels = if on_microvm() { guest.clone() } else { "/nonexistent".into() };
    let (guest, kernels, timeout) = (guest.display(), kernels.display(), scaled_secs(30).as_secs());
    let microvm = format!(
        "kernel = '{kernels}/vmlinux'\ninitramfs = '{kernels}/initramfs'\n\
         template_dir = '{TEMPLATES}'\nmax_templates = 100\nboot_timeout = {timeout}"
    );
    let (mut config, mut microvm): (Table, Table) = (config.parse().unwrap(), microvm.parse().unwrap());
    microvm.extend(
        config.remove("microvm").map(|overrides| overrides.try_into::<Table>().unwrap()).unwrap_or_default(),
    );
    config.insert("microvm".into(), microvm.into());
    config.entry("image_dir").or_insert(format!("{guest}/images").into());
    config.to_string()
}
