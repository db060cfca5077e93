//! The parts of the daemon that all MCP sessions use. `Servers` owns them, and shares them with each session.

use std::sync::Arc;

use super::remote::OAuthExchanges;
use super::server_store::ServerStore;
use sandboxd_config::LiveConfig;
use sandboxd_egress::Egress;
use sandboxd_run::Runs;
use sandboxd_store::Store;

/// What is needed to start or reach a server, to find its pin and its installed package, and to store a
/// session.
pub struct Services {
    pub runs: Arc<Runs>,
    pub store: ServerStore,
    pub database: Store,
    pub egress: Arc<Egress>,
    pub config: LiveConfig,
    pub oauth_exchanges: OAuthExchanges,
}
