//! The microVM backend: a guest that runs in Firecracker, which is itself confined by Firecracker's jailer.
//! Inside the guest, the agent builds the same jail as it does on a host.
//!
//! A Run's guest is restored and never booted. The first Run that needs a given image and [`Shape`] causes a
//! guest to be booted and saved as a template. Each Run is then restored from that template, or from a
//! snapshot.
//!
//! This file has the sequence that creates a microVM. `artifacts` finds the installed files, `shape` sizes
//! the guest, `boot` makes a template with `kernel_arguments`, `templates` stores it, and `mount_copies`
//! builds the drive for mounts. `vmm` runs the Firecracker process (the VMM), `api` calls its API, `console`
//! reads its output, and `guest` talks to the programs in the guest. `sandbox` is a live microVM, and
//! `snapshot` saves one.

mod api;
mod artifacts;
mod boot;
mod console;
mod guest;
mod kernel_arguments;
mod mount_copies;
mod sandbox;
mod shape;
mod snapshot;
mod templates;
mod vmm;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, Result};
use sandboxd_proto::agent::{Assignment, JailMount};
use tokio::sync::Semaphore;

pub use self::artifacts::Artifacts;
pub use self::artifacts::describe_installation;
pub use self::sandbox::Microvm;
pub use self::shape::Shape;
pub use self::shape::host_reservation;
pub use self::snapshot::check_snapshot;
use self::templates::{SavedVm, Template, Templates};
use self::vmm::{Vmm, VmmFile};
use super::host_context::HostContext;
use super::{BuiltSandbox, agent_settings, blocking, enforcement, path_to_string};
use crate::image::MicrovmImage;
use sandboxd_host::installed::FileStamp;
use sandboxd_host::{disk, fingerprint, netns};
use sandboxd_model::MicrovmConfig;
use sandboxd_model::{Enforcement, Error, Reason, RunId, RunSpec, unusable_snapshot};

/// How many templates may boot at once. A boot uses whole CPUs, even if its Run asked for a fraction of one.
const MAX_BOOTS: usize = 2;

/// Creates microVMs, and the templates that they are restored from.
pub struct Microvms {
    host: Arc<HostContext>,
    pub config: Arc<MicrovmConfig>,
    templates: Arc<Templates>,
    boots: Semaphore,
}

/// Everything that is needed to build one microVM.
struct BuildInputs {
    id: RunId,
    spec: RunSpec,
    shape: Shape,
    artifacts: Artifacts,
    image: MicrovmImage,
    mount_sources: Vec<OwnedFd>,
    /// The folder of the snapshot to restore. If this is `None`, the microVM is restored from a template.
    snapshot: Option<PathBuf>,
}

impl Microvms {
    pub fn new(host: Arc<HostContext>, config: MicrovmConfig) -> Self {
        let templates = Arc::new(Templates::new(config.template_dir.clone(), config.max_templates));
        Self { host, config: Arc::new(config), templates, boots: Semaphore::new(MAX_BOOTS) }
    }

    /// Builds a microVM from `snapshot`, or else from a template, which is first made if it does not exist.
    pub async fn create(
        &self,
        id: &RunId,
        spec: &RunSpec,
        snapshot: Option<PathBuf>,
    ) -> Result<BuiltSandbox> {
        let (host, config, id, spec) = (self.host.clone(), self.config.clone(), id.clone(), spec.clone());
        let gather = move || {
            let artifacts = Artifacts::open(&config, &host)?;
            let mount_sources = if snapshot.is_some() { Vec::new() } else { host.open_mounts(&spec)? };
            // This comes last, because it may take long to flatten the image.
            let image = host.images.open_for_microvm(&spec)?;
            Ok(BuildInputs {
                id,
                shape: Shape::for_run(&spec),
                spec,
                artifacts,
                image,
                mount_sources,
                snapshot,
            })
        };
        let inputs = Arc::new(blocking(gather).await?);
        if let Some(dir) = &inputs.snapshot {
            return self.restore(&inputs, snapshot::open(dir)?).await?.map_err(|error| {
                match error.downcast::<Error>() {
                    Ok(typed) => typed.into(),
                    Err(error) => unusable_snapshot(format!("{error:#}")).into(),
                }
            });
        }

        let mut is_second_try = false;
        loop {
            let template = self.template_for(&inputs).await?;
            tracing::debug!(run = %inputs.id, %template, "chose a template");
            let error = match self.restore(&inputs, template.open()?).await? {
                Ok(built) => return Ok(built),
                Err(error) => error,
            };
            if is_second_try || template.is_new || error.is::<Error>() {
                return Err(error);
            }
            // The template may be damaged, or may not suit this host for a reason that its fingerprint does
            // not cover. Make it again, once.
            tracing::warn!(%template, "discarded: {error:#}");
            template.discard()?;
            is_second_try = true;
        }
    }

    /// Removes the templates that are no longer worth keeping.
    pub async fn prune(&self) {
        let templates = self.templates.clone();
        if let Err(error) = blocking(move || templates.prune()).await {
            tracing::warn!("cannot prune templates: {error:#}");
        }
    }

    async fn template_for(&self, inputs: &Arc<BuildInputs>) -> Result<Template> {
        // An image reference is not a valid file name. The fingerprint already tells stored images apart.
        let image = if inputs.spec.stored_image.is_some() { "stored" } else { &inputs.spec.image };
        // A guest has parts of the image's file in its memory. So a flattened copy that was evicted and made
        // again needs a new template, and gets one because its stamp differs.
        let stamp = FileStamp::from_metadata(inputs.image.file.metadata()?);
        let name =
            format!("{image}-{}-{}", inputs.shape, fingerprint((&inputs.artifacts.fingerprint, stamp)));
        let make = async |files| {
            let _permit = self.boots.acquire().await?;
            boot::make_template(&self.host, &self.config, inputs, files).await
        };
        let template = self.templates.get_or_make(&name, make).await?;
        if template.is_new {
            tracing::info!(%template, "made");
            self.prune().await;
        }
        Ok(template)
    }

    /// Starts a VMM and restores `saved` in it. The outer error means that the VMM could not be started. The
    /// inner error means that the restore failed, which may be the fault of the saved files.
    async fn restore(&self, inputs: &Arc<BuildInputs>, saved: SavedVm) -> Result<Result<BuiltSandbox>> {
        let vmm = self.start_vmm(inputs, saved).await?;
        tracing::debug!(run = %inputs.id, supervisor = %vmm.supervisor.pid, "started the VMM");
        Ok(match self.resume(inputs, &vmm).await {
            Ok((start_time, enforcement)) => Ok(BuiltSandbox {
                sandbox: Box::new(Microvm::new(vmm)),
                enforcement,
                sockets: None,
                start_time,
            }),
            Err(error) => Err(vmm.destroy_after_error(error).await),
        })
    }

    /// Makes the Run's folder, disk and drive of mounts, and starts a VMM that has no guest yet.
    async fn start_vmm(&self, inputs: &Arc<BuildInputs>, saved: SavedVm) -> Result<Vmm> {
        let (host, inputs) = (self.host.clone(), inputs.clone());
        let start = move || {
            host.build(&inputs.id, |resources, lease| {
                host.images.hold_for_microvm(&inputs.spec, &inputs.image, &resources.dir)?;
                let disk = disk::copy(&saved.disk, &host.state.disk(&inputs.id), inputs.shape.disk)
                    .context("make the disk")?;
                host.disks.allocate_ahead(&inputs.id);
                let (copies, caveats) = mount_copies::make_drive(&host, &inputs)?;
                let files = [
                    VmmFile::read_only(vmm::IMAGE, &inputs.image.file),
                    VmmFile::writable(vmm::DISK, &disk),
                    // Without mounts the guest never reads this drive, so any file of the right size will do.
                    VmmFile::read_only(vmm::COPIES, copies.as_ref().unwrap_or(&saved.disk)),
                    VmmFile::read_only(vmm::STATE, &saved.state),
                    VmmFile::read_only(vmm::MEMORY, &saved.memory),
                ];
                let caps = inputs.shape.host_caps(inputs.spec.granted.caps.cpus);
                let mut vmm = Vmm::start(&host, resources, lease, &inputs.artifacts.programs, &caps, &files)?;
                vmm.caveats.extend(caveats);
                Ok(vmm)
            })
        };
        blocking(start).await
    }

    /// Loads the saved guest and assigns it to the Run. Returns when the Run's ttl began, and what is
    /// enforced.
    async fn resume(&self, inputs: &BuildInputs, vmm: &Vmm) -> Result<(SystemTime, Enforcement)> {
        let restore = async { api::Api::connect(vmm).await?.restore().await };
        self.within_boot_timeout(restore).await.context("restore the microVM")?;
        tracing::debug!(run = %inputs.id, "restored the guest");

        let (granted, addresses) = (&inputs.spec.granted, inputs.spec.network_addresses());
        if !addresses.is_empty() {
            let add = || netns::within(vmm.supervisor.pidfd(), || sandboxd_net::add_to_vmm(&addresses));
            tokio::task::block_in_place(add)?;
        }
        let mounts = granted
            .mounts
            .iter()
            .filter(|_| inputs.snapshot.is_none())
            .map(|mount| JailMount { target: path_to_string(&mount.target), ..JailMount::default() });
        let mut settings = agent_settings(&inputs.id, &inputs.spec);
        settings.tmpfs.retain(|_| inputs.snapshot.is_none());
        let assignment = Assignment {
            settings: Some(settings),
            cpus: granted.caps.cpus,
            pids: granted.caps.pids,
            mounts: mounts.collect(),
            ..Assignment::default()
        };
        let (start_time, ready) =
            self.within_boot_timeout(guest::assign(vmm, assignment, inputs.snapshot.is_some())).await?;
        tracing::debug!(run = %inputs.id, "assigned the guest to the Run");
        let unfiltered = (!vmm.has_seccomp_filter()).then(|| {
            "this Firecracker has no seccomp filter of its own; install an official release".to_owned()
        });
        Ok((start_time, enforcement(ready, &vmm.resources, vmm.caveats.iter().cloned().chain(unfiltered))))
    }

    async fn within_boot_timeout<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        boot::with_timeout(self.config.boot_timeout, work).await
    }
}

/// Returns the error which says that this host cannot make microVMs. The daemon never falls back to a jail.
fn unavailable(problem: impl std::fmt::Display) -> anyhow::Error {
    Error::for_field(Reason::BackendUnavailable, "backend", problem).into()
}
