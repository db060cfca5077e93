//! Limits the connections to the agent of a sandbox that supports only a fixed number of them, as a microVM
//! does. A long-lived request waits here for a permit before it connects.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::agent::{AGENT_TIMEOUT, run_busy};
use sandboxd_model::Result;

/// How many connections are left for requests that are answered at once, such as a cancel. Those requests
/// take no permit.
const RESERVED_CONNECTIONS: usize = 8;
/// How many permits are left for stdin and file operations.
const RESERVED_PERMITS: usize = 8;

pub struct ConnectionLimit {
    permits: Arc<Semaphore>,
    /// How many permits have been granted so far. A waiter uses this to see whether the queue is moving.
    granted: AtomicU64,
    max_calls: usize,
}

impl ConnectionLimit {
    pub fn new(max_connections: usize) -> Self {
        let permits = max_connections - RESERVED_CONNECTIONS;
        // Each call takes one connection to wait for its ending and one for its output.
        let max_calls = (permits - RESERVED_PERMITS) / 2;
        Self { permits: Arc::new(Semaphore::new(permits)), granted: AtomicU64::new(0), max_calls }
    }

    /// Waits for a permit. Fails if nobody at all is granted a permit within [`AGENT_TIMEOUT`].
    pub async fn acquire(&self) -> Result<OwnedSemaphorePermit> {
        let mut next_permit = pin!(self.permits.clone().acquire_owned());
        loop {
            let granted = self.granted.load(Ordering::Relaxed);
            if let Ok(Ok(permit)) = timeout(AGENT_TIMEOUT, &mut next_permit).await {
                self.granted.fetch_add(1, Ordering::Relaxed);
                return Ok(permit);
            }
            if self.granted.load(Ordering::Relaxed) == granted {
                return Err(run_busy(
                    "the Run is at its limit of streams, transfers and forwarded connections".into(),
                ));
            }
        }
    }

    /// Fails if there are too many calls. `running` includes the new call.
    pub fn check_call_count(&self, running: usize) -> Result<()> {
        match running <= self.max_calls {
            true => Ok(()),
            false => Err(run_busy(format!("{} calls are already running in the Run", self.max_calls))),
        }
    }
}
