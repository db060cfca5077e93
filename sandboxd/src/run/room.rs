//! Shares out the connections of a sandbox that can have only so many.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::agent::{PATIENCE, busy};
use crate::model::Result;

/// Kept for requests that are answered at once, such as a cancel. Those take no permit.
const RESERVED: usize = 8;

pub struct Room {
    permits: Arc<Semaphore>,
    granted: AtomicU64,
    max_calls: usize,
}

impl Room {
    pub fn new(max_connections: usize) -> Self {
        let permits = max_connections - RESERVED;
        // Each call takes one for its ending and one for its output, and some must be left for stdin and files.
        let max_calls = (permits - RESERVED) / 2;
        Self { permits: Arc::new(Semaphore::new(permits)), granted: AtomicU64::new(0), max_calls }
    }

    /// Waits its turn for as long as the queue moves.
    pub async fn enter(&self) -> Result<OwnedSemaphorePermit> {
        let mut turn = pin!(self.permits.clone().acquire_owned());
        loop {
            let granted = self.granted.load(Ordering::Relaxed);
            if let Ok(Ok(permit)) = timeout(PATIENCE, &mut turn).await {
                self.granted.fetch_add(1, Ordering::Relaxed);
                return Ok(permit);
            }
            if self.granted.load(Ordering::Relaxed) == granted {
                return Err(busy(
                    "the Run has all the streams, transfers and forwarded connections that it can".into(),
                ));
            }
        }
    }

    /// `running` counts the new one.
    pub fn admit_call(&self, running: usize) -> Result<()> {
        match running <= self.max_calls {
            true => Ok(()),
            false => Err(busy(format!("{} calls are running in it already", self.max_calls))),
        }
    }
}
