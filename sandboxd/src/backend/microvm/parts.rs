//! Finds what the operator has installed for microVMs, or says what is missing.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result};

use super::unavailable;
use crate::backend::launch::AGENT;
use crate::config::MicrovmConfig;
use crate::host::installed::{self, Stamp};
use crate::host::{find_program, fingerprint};
use crate::image::Images;
use crate::model::{RunSpec, clip};

const OLDEST_FIRECRACKER: (u32, u32) = (1, 16);
const INSTALL: &str = "`make microvm` installs it";

/// Opened once, so that a file that is replaced meanwhile cannot be taken for the one that was fingerprinted.
pub struct Parts {
    pub programs: Programs,
    pub kernel: File,
    pub initramfs: Option<File>,
    pub image: File,
    /// Changes with anything that would make a template stale.
    pub fingerprint: String,
}

pub struct Programs {
    pub firecracker: PathBuf,
    pub jailer: PathBuf,
}

impl Parts {
    pub fn open(config: &MicrovmConfig, images: &Images, spec: &RunSpec) -> Result<Self> {
        static AGENT_AND_HOST: LazyLock<String> = LazyLock::new(|| fingerprint((AGENT, describe_host())));
        check_kvm()?;
        let programs = Programs::find(config)?;
        let (kernel, initramfs) = open_kernel(config)?;
        let image = images.open_file(spec)?;

        let files = [&kernel, &image].into_iter().chain(&initramfs).map(File::metadata);
        let stamps = files.chain([programs.firecracker.metadata()]).map(|metadata| metadata.map(Stamp::of));
        let stamps = stamps.collect::<Result<Vec<_>, _>>()?;
        let fingerprint = fingerprint((&*AGENT_AND_HOST, stamps, super::boot::kernel_arguments(config)));
        Ok(Self { programs, kernel, initramfs, image, fingerprint })
    }
}

impl Programs {
    fn find(config: &MicrovmConfig) -> Result<Self> {
        let missing = || unavailable(format!("Firecracker is not on the daemon's PATH; {INSTALL}"));
        let named = config.firecracker.clone().or_else(|| find_program("firecracker")).ok_or_else(missing)?;
        let resolve = |path: &Path| {
            path.canonicalize()
                .map_err(|error| unavailable(format!("{}: {error}; {INSTALL}", path.display())))
        };
        // The two must be of one release.
        Ok(Self { firecracker: resolve(&named)?, jailer: resolve(&named.with_file_name("jailer"))? })
    }

    /// Returns Firecracker's version, unless it is too old.
    pub fn check_version(&self) -> Result<String> {
        let path = self.firecracker.display();
        let output =
            Command::new(&self.firecracker).arg("--version").env_clear().stdin(Stdio::null()).output();
        let output = output.map_err(|error| unavailable(format!("cannot run {path}: {error}")))?;
        let line = clip(String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default(), 80);
        let mut numbers =
            line.strip_prefix("Firecracker v").unwrap_or_default().split('.').map_while(|n| n.parse().ok());
        if numbers.next().zip(numbers.next()) < Some(OLDEST_FIRECRACKER) {
            let (major, minor) = OLDEST_FIRECRACKER;
            return Err(unavailable(format!(
                "{path} says \"{line}\"; install Firecracker {major}.{minor} or later"
            )));
        }
        Ok(line)
    }
}

/// Says what is installed, or what is not. Only a guest that boots shows that it works.
pub fn describe_installation(config: &MicrovmConfig) -> Result<String> {
    let version = Programs::find(config)?.check_version()?;
    open_kernel(config)?;
    Ok(format!("{version}, with {}", config.kernel.display()))
}

fn check_kvm() -> Result<()> {
    let mend = "turn on hardware virtualization, which a virtual machine needs nested, and load kvm_intel or kvm_amd";
    let device = File::options().read(true).write(true).open("/dev/kvm").and_then(|device| device.metadata());
    match device {
        Ok(device) if device.rdev() == rustix::fs::makedev(10, 232) => Ok(()),
        Ok(_) => Err(unavailable("/dev/kvm is not the KVM device; give this container the host's")),
        Err(error) => Err(unavailable(format!("this host has no KVM (/dev/kvm: {error}); {mend}"))),
    }
}

fn open_kernel(config: &MicrovmConfig) -> Result<(File, Option<File>)> {
    let open = |what: &str, path: &Path| {
        let file = File::open(path)
            .with_context(|| format!("cannot be opened ({INSTALL})"))
            .and_then(installed::check);
        file.map_err(|error| unavailable(format!("the guest's {what} {} {error:#}", path.display())))
    };
    let kernel = open("kernel", &config.kernel)?;
    Ok((kernel, config.initramfs.as_deref().map(|path| open("initramfs", path)).transpose()?))
}

/// A saved guest holds the state of one model of CPU.
pub fn describe_cpu() -> String {
    cpu_lines(&["vendor_id", "cpu family", "model", "flags"]).join("\n")
}

/// A template is cheap to make again, so it goes by the microcode and the host's kernel too.
fn describe_host() -> Vec<String> {
    let rest = [describe_cpu(), fs::read_to_string("/proc/version").unwrap_or_default()];
    cpu_lines(&["stepping", "microcode"]).into_iter().chain(rest).collect()
}

fn cpu_lines(fields: &[&str]) -> Vec<String> {
    let lines = File::open("/proc/cpuinfo")
        .into_iter()
        .flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    let first_cpu = lines.take_while(|line| !line.is_empty());
    first_cpu.filter(|line| fields.iter().any(|field| line.starts_with(field))).collect()
}
