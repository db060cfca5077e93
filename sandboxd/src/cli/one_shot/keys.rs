//! Derives the idempotency keys that `run --key` and its dry run send to the daemon.

/// The keys of one attempt to create a Run and start the command in it. The daemon stores them, so their
/// format must be the same in every release.
pub struct AttemptKeys {
    pub run: String,
    pub call: String,
}

impl AttemptKeys {
    /// Derives the keys from the user's `key`. Attempts are numbered from 1.
    pub fn derive(key: &str, attempt: u32) -> Self {
        Self { run: format!("{key}/{attempt}/run"), call: format!("{key}/{attempt}/call") }
    }
}
