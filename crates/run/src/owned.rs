//! The entry point for the Runs that host or install an MCP server, and for the calls in them. The daemon
//! starts this work by itself, on behalf of a session or an installation that the gate has already admitted.
//! No caller can act in such a Run.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use super::{Call, NewRun, Run, Runs, SecretValues, StartToken};
use sandboxd_model::{CallSpec, EndCause, Result, RunSpec};

/// An MCP server's Run, which is destroyed when this handle is dropped, unless it has been detached.
pub struct OwnedRun {
    run: Arc<Run>,
    is_detached: AtomicBool,
}

impl Runs {
    /// Creates a Run for an MCP server. It fails unless `spec.server` is set.
    pub async fn create_owned(self: &Arc<Self>, owner: String, spec: RunSpec) -> Result<OwnedRun> {
        let (id, secret_values) = (self.new_id(), SecretValues::new());
        let new_run =
            NewRun { id, owner, spec, secret_values, snapshot: None, pooled: None, sharing_lock: None };
        self.create(new_run, StartToken::for_mcp_server()).await.map(OwnedRun::new)
    }

    /// Returns the Runs of MCP servers that this daemon has adopted. Call it once, before any session begins.
    pub fn adopted_server_runs(&self) -> Vec<OwnedRun> {
        self.all().into_iter().filter(|run| run.spec.server.is_some()).map(OwnedRun::new).collect()
    }
}

impl OwnedRun {
    fn new(run: Arc<Run>) -> Self {
        Self { run, is_detached: false.into() }
    }

    /// Leaves the Run running when this handle is dropped, for the next daemon to adopt.
    pub fn detach(&self) {
        self.is_detached.store(true, SeqCst);
    }

    /// Starts the server or its installer. The call has no audit entry and no idempotency key.
    pub async fn start_server_call(&self, spec: CallSpec) -> Result<Arc<Call>> {
        Call::start(&self.run, spec, StartToken::for_mcp_server()).await
    }
}

impl Deref for OwnedRun {
    type Target = Arc<Run>;

    fn deref(&self) -> &Arc<Run> {
        &self.run
    }
}

impl Drop for OwnedRun {
    fn drop(&mut self) {
        if !self.is_detached.load(SeqCst) {
            self.run.end(EndCause::Destroyed);
        }
    }
}
