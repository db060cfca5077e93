//! The parts of the daemon that all MCP sessions use. `Servers` owns them, and shares them with each session.

use std::sync::Arc;

use super::server_store::ServerStore;
use sandboxd_run::Runs;

/// What is needed to create a server's Run, and to find its pin and its installed package.
pub struct Services {
    pub runs: Arc<Runs>,
    pub store: ServerStore,
}
