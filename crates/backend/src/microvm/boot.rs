//! Boots a guest and saves it as a template. `Microvms` calls this when no template fits a new Run.
//!
//! The guest never holds any data of a Run, so Runs of every tenant can be restored from the template.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};

use super::api::Api;
use super::kernel_arguments::kernel_arguments;
use super::templates::{Destination, SavedVm};
use super::vmm::{self, Vmm, VmmFile};
use super::{BuildInputs, guest, unavailable};
use crate::blocking;
use crate::host_context::HostContext;
use sandboxd_host::disk;
use sandboxd_model::MicrovmConfig;
use sandboxd_model::units::{GIB, format_duration};
use sandboxd_model::{Error, RunId};

/// Kernel arguments that zero memory when it is freed, so that a snapshot holds no data from a deleted file
/// or an exited process.
const ZERO_FREED_MEMORY: &str = "init_on_free=1 init_on_alloc=0";
/// The largest memory cap for which freed memory is zeroed. With that setting the kernel also writes to all
/// of its RAM as it boots, and for a larger guest the host may not have the memory or the time for that.
const MAX_ZEROED_MEMORY: u64 = 2 * GIB;

/// Boots a guest of the requested shape, warms it up, and saves it to the files at `destination`.
pub async fn make_template(
    host: &Arc<HostContext>,
    config: &MicrovmConfig,
    inputs: &Arc<BuildInputs>,
    destination: Destination,
) -> Result<SavedVm> {
    let (host, thread_inputs) = (host.clone(), inputs.clone());
    let (vmm, saved, started) = blocking(move || start(&host, &thread_inputs, &destination)).await?;
    let boot_and_save = async {
        let mut api = Api::connect(&vmm).await?;
        let zeroing = if inputs.shape.memory <= MAX_ZEROED_MEMORY { ZERO_FREED_MEMORY } else { "" };
        api.boot(&inputs.shape, &format!("{zeroing} {}", kernel_arguments(config))).await?;
        let init = guest::prepare(&vmm, &inputs.shape).await?;
        tracing::info!(shape = %inputs.shape, millis = started.elapsed().as_millis(), "booted");
        guest::warm_up(&vmm, init).await?;
        api.save_template().await
    };
    match with_timeout(config.boot_timeout, boot_and_save).await {
        Ok(()) => {
            vmm.destroy().await?;
            // Firecracker has also written out the free memory that the guest zeroed at boot. Make it holes.
            blocking(move || Ok(disk::punch_zeros(&saved.memory).map(|()| saved)?)).await
        }
        Err(error) => Err(match vmm.destroy_after_error(error).await {
            error if error.is::<Error>() => error,
            error => unavailable(format!(
                "no guest could be booted, so KVM or the guest's kernel is unusable: {error:#}"
            )),
        }),
    }
}

/// Runs `work`, and fails if it takes longer than `boot_timeout`.
pub async fn with_timeout<T>(boot_timeout: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    let timed_out =
        |_| anyhow!("it did not answer within microvm.boot_timeout, {}", format_duration(boot_timeout));
    tokio::time::timeout(boot_timeout, work).await.map_err(timed_out)?
}

/// Creates the template's files and starts a VMM. Also returns the time at which the VMM was started.
///
/// The VMM gets a Run's id and folder but no record, so the next daemon removes it if this daemon is killed.
fn start(
    host: &HostContext,
    inputs: &BuildInputs,
    destination: &Destination,
) -> Result<(Vmm, SavedVm, Instant)> {
    let (shape, artifacts) = (&inputs.shape, &inputs.artifacts);
    artifacts.programs.check_version()?;
    let saved = SavedVm {
        state: create(&destination.state)?,
        memory: create(&destination.memory)?,
        disk: host.formatter.create(&destination.disk, shape.disk).context("make the disk")?,
    };
    let (vmm, started) = host.build(&RunId::generate(&host.node), |resources, lease| {
        let initramfs = create(&resources.dir.join("initramfs"))?;
        write_initramfs(&initramfs, artifacts.initramfs.as_ref(), host.agent_program.agent)
            .context("write the initramfs")?;
        let no_copies = create(&resources.dir.join("copies"))?;
        no_copies.set_len(shape.disk)?;
        let files = [
            VmmFile::read_only(vmm::KERNEL, &artifacts.kernel),
            VmmFile::read_only(vmm::INITRAMFS, &initramfs),
            VmmFile::read_only(vmm::IMAGE, &inputs.image.file),
            VmmFile::writable(vmm::DISK, &saved.disk),
            VmmFile::read_only(vmm::COPIES, &no_copies),
            VmmFile::writable(vmm::STATE, &saved.state),
            VmmFile::writable(vmm::MEMORY, &saved.memory),
        ];
        let (caps, started) = (shape.host_caps(shape.vcpus.into()), Instant::now());
        Ok((Vmm::start(host, resources, lease, &artifacts.programs, &caps, &files)?, started))
    })?;
    Ok((vmm, saved, started))
}

fn create(path: &Path) -> Result<File> {
    let file = File::options().read(true).write(true).create_new(true).mode(0o644).open(path);
    file.with_context(|| format!("make {}", path.display()))
}

/// Writes an initramfs that holds the operator's `modules` archive, if any, followed by the agent as `/init`.
/// The kernel unpacks the archives in order, and a later file replaces an earlier one of the same name.
fn write_initramfs(mut to: &File, modules: Option<&File>, agent: &[u8]) -> io::Result<()> {
    if let Some(mut modules) = modules {
        modules.rewind()?;
        let length = io::copy(&mut modules, &mut to)?;
        to.write_all(&[0; 4][..(length.next_multiple_of(4) - length) as usize])?;
    }
    // The agent is not readable, so that the workload cannot trace it. `AgentProgram::new` does the same on
    // the host.
    let mut init = cpio::NewcBuilder::new("init").mode(libc::S_IFREG | 0o111).write(to, agent.len() as u32);
    init.write_all(agent)?;
    cpio::newc::trailer(init.finish()?).map(drop)
}
