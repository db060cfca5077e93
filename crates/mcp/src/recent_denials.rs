//! Explains a tool call's timeout by the hosts that its server was denied. `request` calls this module.
//!
//! Many servers retry a refused connection until the call times out, and never report it. Others try to
//! connect when they start, and make each call wait for that.

use std::time::{Duration, Instant};

use super::sandbox::explain_denial;
use super::transport::Transport;

/// How long before a call a denial may have happened, and still be reported with the call's timeout.
const LOOK_BACK: Duration = Duration::from_secs(60);
const MAX_NAMED: usize = 3;

/// Adds the recent denials to `why`, which explains a timeout after `limit` and may name one of them already.
pub fn add_to_timeout(why: String, transport: &dyn Transport, limit: Duration) -> String {
    let start = Instant::now().checked_sub(limit + LOOK_BACK);
    let denials = start.map(|start| transport.denials_since(start)).unwrap_or_default();
    let mut named = Vec::from_iter(denials.iter().take(MAX_NAMED).map(explain_denial));
    named.retain(|denial| !why.contains(denial));
    if named.is_empty() { why } else { format!("sandboxd had {}; then {why}", named.join(", and ")) }
}
