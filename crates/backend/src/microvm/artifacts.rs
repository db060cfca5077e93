//! Finds and checks what the operator has installed for microVMs: KVM, Firecracker and the guest kernel.
//!
//! Each build calls this, and so does `sandboxd doctor`. The errors say what is missing and how to install
//! it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result};

use super::kernel_arguments::kernel_arguments;
use super::unavailable;
use crate::host_context::HostContext;
use sandboxd_host::installed::{self, FileStamp};
use sandboxd_host::{find_program, fingerprint};
use sandboxd_model::{MicrovmConfig, clip};

const MIN_FIRECRACKER_VERSION: (u32, u32) = (1, 16);
const INSTALL_HINT: &str = "`make microvm` installs it";

/// The installed files that a microVM is made from. The kernel and the initramfs are opened only once, so
/// that a file which is replaced later cannot be mistaken for the one that was fingerprinted.
pub struct Artifacts {
    pub programs: Programs,
    pub kernel: File,
    pub initramfs: Option<File>,
    /// Changes with anything but the image that would make a template stale.
    pub fingerprint: String,
}

/// The real paths of Firecracker and its jailer.
pub struct Programs {
    pub firecracker: PathBuf,
    pub jailer: PathBuf,
}

impl Artifacts {
    pub fn open(config: &MicrovmConfig, host: &HostContext) -> Result<Self> {
        static HOST_DESCRIPTION: LazyLock<String> = LazyLock::new(|| fingerprint(describe_host()));
        check_kvm()?;
        let programs = Programs::find(config)?;
        let (kernel, initramfs) = open_kernel(config)?;

        let files = [&kernel].into_iter().chain(&initramfs).map(File::metadata);
        let stamps = files
            .chain([programs.firecracker.metadata()])
            .map(|metadata| metadata.map(FileStamp::from_metadata));
        let stamps = stamps.collect::<Result<Vec<_>, _>>()?;
        let fingerprint = fingerprint((
            host.agent_program.agent_fingerprint(),
            &*HOST_DESCRIPTION,
            stamps,
            kernel_arguments(config),
        ));
        Ok(Self { programs, kernel, initramfs, fingerprint })
    }
}

impl Programs {
    fn find(config: &MicrovmConfig) -> Result<Self> {
        let missing = || unavailable(format!("Firecracker is not on the daemon's PATH; {INSTALL_HINT}"));
        let named = config.firecracker.clone().or_else(|| find_program("firecracker")).ok_or_else(missing)?;
        let resolve = |path: &Path| {
            path.canonicalize()
                .map_err(|error| unavailable(format!("{}: {error}; {INSTALL_HINT}", path.display())))
        };
        // Both programs must come from the same release, so the jailer is taken from Firecracker's folder.
        Ok(Self { firecracker: resolve(&named)?, jailer: resolve(&named.with_file_name("jailer"))? })
    }

    /// Returns Firecracker's version, or an error if that version is too old.
    pub fn check_version(&self) -> Result<String> {
        let path = self.firecracker.display();
        let output =
            Command::new(&self.firecracker).arg("--version").env_clear().stdin(Stdio::null()).output();
        let output = output.map_err(|error| unavailable(format!("cannot run {path}: {error}")))?;
        let line = clip(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default(), 80);
        let mut numbers =
            line.strip_prefix("Firecracker v").unwrap_or_default().split('.').map_while(|n| n.parse().ok());
        if numbers.next().zip(numbers.next()) < Some(MIN_FIRECRACKER_VERSION) {
            let (major, minor) = MIN_FIRECRACKER_VERSION;
            return Err(unavailable(format!(
                "{path} says \"{line}\"; install Firecracker {major}.{minor} or later"
            )));
        }
        Ok(line)
    }
}

/// Describes the installed Firecracker and kernel, or fails with what is missing. It does not boot a guest,
/// so it does not prove that they work.
pub fn describe_installation(config: &MicrovmConfig) -> Result<String> {
    let version = Programs::find(config)?.check_version()?;
    open_kernel(config)?;
    Ok(format!("{version}, with {}", config.kernel.display()))
}

fn check_kvm() -> Result<()> {
    let advice = "turn on hardware virtualization, which a virtual machine needs nested, and load kvm_intel or kvm_amd";
    let device = File::options().read(true).write(true).open("/dev/kvm").and_then(|device| device.metadata());
    match device {
        Ok(device) if device.rdev() == rustix::fs::makedev(10, 232) => Ok(()),
        Ok(_) => Err(unavailable("/dev/kvm is not the KVM device; give this container the host's")),
        Err(error) => Err(unavailable(format!("this host has no KVM (/dev/kvm: {error}); {advice}"))),
    }
}

fn open_kernel(config: &MicrovmConfig) -> Result<(File, Option<File>)> {
    let open = |what: &str, path: &Path| {
        let file = File::open(path)
            .with_context(|| format!("cannot be opened ({INSTALL_HINT})"))
            .and_then(installed::check);
        file.map_err(|error| unavailable(format!("the guest's {what} {} {error:#}", path.display())))
    };
    let kernel = open("kernel", &config.kernel)?;
    Ok((kernel, config.initramfs.as_deref().map(|path| open("initramfs", path)).transpose()?))
}

/// Describes the host's CPU model and features. A saved guest can be restored only on a CPU that matches.
pub fn describe_cpu() -> String {
    cpu_lines(&["vendor_id", "cpu family", "model", "flags"]).join("\n")
}

/// Describes the host for a template's fingerprint. A template is cheap to make again, so this is stricter
/// than [`describe_cpu`] and also covers the microcode and the host's kernel.
fn describe_host() -> Vec<String> {
    let rest = [describe_cpu(), fs::read_to_string("/proc/version").unwrap_or_default()];
    cpu_lines(&["stepping", "microcode"]).into_iter().chain(rest).collect()
}

/// Returns the lines of /proc/cpuinfo, for the first CPU, that start with one of `fields`.
fn cpu_lines(fields: &[&str]) -> Vec<String> {
    let lines = File::open("/proc/cpuinfo")
        .into_iter()
        .flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    let first_cpu = lines.take_while(|line| !line.is_empty());
    first_cpu.filter(|line| fields.iter().any(|field| line.starts_with(field))).collect()
}
