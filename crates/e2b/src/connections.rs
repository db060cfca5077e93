//! The limits on the connections of one key.

use std::sync::Arc;

use http::StatusCode;
pub use sandboxd_http_server::Connection;
use sandboxd_http_server::NoFreeSlot;
use tokio::sync::Semaphore;

use crate::error::Error;

const MAX_PER_KEY: usize = 4096;
const MAX_PUBLIC_PER_KEY: usize = 512;

/// The connections that one key may have.
pub struct Slots {
    pub authenticated: Arc<Semaphore>,
    /// The slots for requests without a token to the key's public ports.
    pub public: Arc<Semaphore>,
}

impl Default for Slots {
    fn default() -> Self {
        Self {
            authenticated: Semaphore::new(MAX_PER_KEY).into(),
            public: Semaphore::new(MAX_PUBLIC_PER_KEY).into(),
        }
    }
}

impl From<NoFreeSlot> for Error {
    fn from(_: NoFreeSlot) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, "the key has too many open connections")
    }
}
