//! A channel that is bounded by bytes, because one message may be a million times as large as another.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::model::limits::MCP_MESSAGE_BYTES;

/// What each item counts for beside its own size.
const OVERHEAD_BYTES: usize = 1024;

pub struct Sender<T> {
    items: mpsc::UnboundedSender<(T, OwnedSemaphorePermit)>,
    room: Arc<Semaphore>,
}

pub struct Receiver<T>(mpsc::UnboundedReceiver<(T, OwnedSemaphorePermit)>);

pub fn new<T>() -> (Sender<T>, Receiver<T>) {
    let (items, receiver) = mpsc::unbounded_channel();
    (Sender { items, room: Arc::new(Semaphore::new(MCP_MESSAGE_BYTES)) }, Receiver(receiver))
}

impl<T> Sender<T> {
    /// Waits for room. The item is dropped if the receiver has gone.
    pub async fn send(&self, size: usize, item: T) {
        if let Ok(room) = self.room.clone().acquire_many_owned(cost(size)).await {
            let _ = self.items.send((item, room));
        }
    }

    /// Waits behind every sender that is waiting for room.
    pub async fn ready(&self) {
        drop(self.room.acquire().await);
    }

    pub fn send_if_room(&self, size: usize, item: T) {
        if let Ok(room) = self.room.clone().try_acquire_many_owned(cost(size)) {
            let _ = self.items.send((item, room));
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
