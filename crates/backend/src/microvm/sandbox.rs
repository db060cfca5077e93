//! Implements [`Sandbox`] for a live microVM, by delegating to `vmm`, `guest` and `snapshot`.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use async_trait::async_trait;
use sandboxd_proto::FREEZE_TIMEOUT;
use sandboxd_proto::agent::{Measures, VsockPort};
use tokio::net::UnixStream;

use super::shape::Shape;
use super::vmm::Vmm;
use super::{guest, snapshot};
use crate::resources::RunResources;
use crate::{Sandbox, WriteStatus};
use sandboxd_model::{Caps, RunUsage};

/// A live microVM.
pub struct Microvm(Vmm);

impl Microvm {
    pub(super) fn new(vmm: Vmm) -> Self {
        Self(vmm)
    }

    /// Takes over a microVM that an earlier daemon built. Returns `None` if it is no longer alive.
    pub(crate) fn adopt(resources: &RunResources) -> io::Result<Option<Self>> {
        Ok(Vmm::adopt(resources)?.map(Self))
    }
}

#[async_trait]
impl Sandbox for Microvm {
    async fn connect(&self) -> io::Result<UnixStream> {
        guest::connect(&self.0, VsockPort::Agent).await
    }

    fn netns_pidfd(&self) -> BorrowedFd<'_> {
        self.0.supervisor.pidfd()
    }

    fn max_connections(&self) -> Option<usize> {
        Some(guest::MAX_CONNECTIONS)
    }

    async fn exited(&self) -> &'static str {
        self.0.exited().await;
        "its microVM stopped"
    }

    fn last_output(&self) -> Option<String> {
        self.0.last_output()
    }

    fn usage(&self, reported: &Measures) -> RunUsage {
        RunUsage {
            cpu_time: self.cpu_time(),
            memory: reported.memory_bytes,
            pids: reported.pids,
            oom_kills: reported.oom_kills,
            ..RunUsage::default()
        }
    }

    fn cpu_time(&self) -> Duration {
        self.0.resources.cgroup.cpu_time()
    }

    fn host_memory(&self) -> u64 {
        self.0.resources.cgroup.usage().memory
    }

    /// The host cannot see the guest's cgroups, so it accepts the agent's report.
    fn call_cgroup_is_empty(&self, _: u64) -> bool {
        true
    }

    async fn set_frozen(&self, is_frozen: bool) -> anyhow::Result<()> {
        let answered = tokio::time::timeout(2 * FREEZE_TIMEOUT, guest::set_frozen(&self.0, is_frozen)).await;
        answered.context("its guest did not answer")?
    }

    /// Uses the host's cgroup freezer. Firecracker's own pause would break vsock, and would rely on an
    /// untrusted VMM.
    fn set_vmm_frozen(&self, is_frozen: bool) -> io::Result<()> {
        self.0.resources.cgroup.child("vmm").set_frozen(is_frozen)
    }

    /// Never reports success, because the console lags and keeps only its last lines, so it can miss a
    /// failure.
    async fn check_writes(&self) -> WriteStatus {
        if self.0.has_logged_failed_write() { WriteStatus::Failed } else { WriteStatus::Unknown }
    }

    async fn save(&self, caps: &Caps, protocol_version: u32, dir: &Path) -> anyhow::Result<()> {
        snapshot::save(&self.0, Shape::for_caps(caps), protocol_version, dir).await
    }

    async fn recover_interrupted_save(&self, caps: &Caps) -> anyhow::Result<()> {
        snapshot::recover(&self.0, Shape::for_caps(caps)).await
    }

    async fn pack_root(&self) -> anyhow::Result<UnixStream> {
        let asked = tokio::time::timeout(2 * FREEZE_TIMEOUT, guest::pack_root(&self.0)).await;
        asked.context("its guest did not answer")?
    }

    async fn destroy(&self) -> anyhow::Result<()> {
        let supervisor = self.0.supervisor.clone();
        let after_kill = move || supervisor.wait_briefly_for_exit();
        let supervisor = self.0.supervisor.clone();
        self.0.resources.destroy(after_kill, move || supervisor.kill_and_reap()).await
    }
}
