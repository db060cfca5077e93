//! A channel that is bounded by bytes and not by items, because one message may be a million times as large
//! as another. It carries the messages to and from relayed clients, and those to a server's stdin.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use sandboxd_model::limits::MCP_MESSAGE_BYTES;

/// The bytes that each item counts for in addition to its size, so that small items also fill the queue.
const OVERHEAD_BYTES: usize = 1024;

pub struct Sender<T> {
    items: mpsc::UnboundedSender<(T, OwnedSemaphorePermit)>,
    capacity: Arc<Semaphore>,
}

pub struct Receiver<T>(mpsc::UnboundedReceiver<(T, OwnedSemaphorePermit)>);

pub fn new<T>() -> (Sender<T>, Receiver<T>) {
    let (items, receiver) = mpsc::unbounded_channel();
    (Sender { items, capacity: Arc::new(Semaphore::new(MCP_MESSAGE_BYTES)) }, Receiver(receiver))
}

impl<T> Sender<T> {
    /// Waits until there is space for `size` bytes, and sends the item. The item is dropped if the receiver
    /// has been dropped.
    pub async fn send(&self, size: usize, item: T) {
        if let Ok(permit) = self.capacity.clone().acquire_many_owned(cost(size)).await {
            let _ = self.items.send((item, permit));
        }
    }

    /// Waits until the queue has space, and every sender that was already waiting has sent its item.
    pub async fn wait_for_capacity(&self) {
        drop(self.capacity.acquire().await);
    }

    /// Sends the item if there is space at once, and otherwise drops it.
    pub fn try_send(&self, size: usize, item: T) {
        if let Ok(permit) = self.capacity.clone().try_acquire_many_owned(cost(size)) {
            let _ = self.items.send((item, permit));
        }
    }
}

impl<T> Receiver<T> {
    pub async fn next(&mut self) -> Option<T> {
        self.0.recv().await.map(|(item, _)| item)
    }
}

fn cost(size: usize) -> u32 {
    (size + OVERHEAD_BYTES).min(MCP_MESSAGE_BYTES) as u32
}
