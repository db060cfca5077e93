//! What a gateway needs of the gate: to put its decisions on record, and to count its bytes.

use async_trait::async_trait;

use super::Refusal;
use crate::model::{Denial, DenialReason, Error, HostName, Result};

/// What the rules allow, and is about to happen. A destination is `HOST:PORT`.
pub enum Passage<'a> {
    Lookup(&'a HostName),
    Connection(String),
    Secret { name: &'a str, destination: String },
}

#[async_trait]
pub trait Witness: Send + Sync {
    /// It must not happen unless this succeeds.
    async fn permit(&self, passage: Passage<'_>) -> Result<()>;

    fn denied(&self, denial: &Denial);

    /// Comes before the bytes are passed on.
    fn charge(&self, bytes: u64) -> Result<()>;
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { is_passing: error.retry_after.is_some(), ..Self::new(DenialReason::Limit, error.message) }
    }
}
