//! What isolates a Run. A backend builds a box, connects to the agent in it, and destroys it. All else is
//! the agent's work, and so is the same on every backend.

pub mod jail;

use std::collections::HashMap;
use std::io;

use async_trait::async_trait;
use tokio::net::UnixStream;

use crate::model::{Enforcement, Result, RunId, RunSpec, RunUsage};

#[async_trait]
pub trait Backend: Send + Sync {
    /// Returns once the agent is confined and serving. A failure leaves nothing behind.
    async fn create(&self, id: &RunId, spec: &RunSpec) -> Result<(Box<dyn Sandbox>, Enforcement)>;

    /// Takes over those of `wanted` that are still alive, and removes all else that an earlier daemon left.
    async fn recover(&self, wanted: Vec<RunId>) -> Result<HashMap<RunId, Box<dyn Sandbox>>>;

    /// Gives back what is shared between Runs, unless some are left.
    fn close(&self);
}

/// Dropping one leaves it running, because Runs outlive the daemon.
#[async_trait]
pub trait Sandbox: Send + Sync {
    async fn connect(&self) -> io::Result<UnixStream>;

    /// Completes when the agent has gone, with whatever is known of why.
    async fn exited(&self) -> String;

    /// As the host measures it. The disk is left at zero.
    fn usage(&self) -> RunUsage;

    /// Checks the agent's word that it has killed everything in the cgroup `call-N`.
    fn call_is_gone(&self, cgroup: u64) -> bool;

    /// Returns once every process is dead and everything is removed. It may be tried again.
    async fn destroy(&self) -> anyhow::Result<()>;
}
