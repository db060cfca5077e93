//! The gate's handlers for the requests that change an MCP server for every caller: installing, pinning,
//! unpinning and purging it. Only an admin may send them.

use std::sync::Arc;

use sandboxd_proto::v1::OutputChunk;
use tokio::sync::mpsc;

use super::server_rules::{self, LaunchRequest};
use super::servers::assign_to_caller;
use super::{Gate, RequestContext, require_admin};
use sandboxd_config::table_name;
use sandboxd_mcp::{PinOutcome, PurgeOutcome};
use sandboxd_model::{Error, Result};

const ADMIN_ONLY_REASON: &str = "this changes a server for every caller";

impl Gate {
    /// Admits an admin's request to install a server, and returns the future that performs the installation.
    pub async fn install_server(
        self: &Arc<Self>,
        context: &RequestContext,
        server: String,
        progress: mpsc::Sender<OutputChunk>,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        require_admin(context, ADMIN_ONLY_REASON)?;
        let (config, request) = (self.config.get(), LaunchRequest { server, ..LaunchRequest::default() });
        let (name, entry) = server_rules::choose(&request, context, &config)?;
        let launch =
            assign_to_caller(context, server_rules::launch_from_config(name, entry, &config, self.host)?);
        let mut spec = server_rules::install_spec(&launch, &config, self.host)?;
        self.resolve_image(context, &mut spec, "", false).await?;
        let (permit, servers, owner) = (
            self.admission.admit_admin_operation(context).await?,
            self.servers.clone(),
            context.name.clone(),
        );
        Ok(async move {
            tokio::select! {
                outcome = servers.install(&owner, &launch, spec, &progress) => permit.record_result(outcome),
                () = progress.closed() => Ok(()),
            }
        })
    }

    pub async fn pin_server(
        self: &Arc<Self>,
        context: &RequestContext,
        request: LaunchRequest,
        accept_digest: &str,
    ) -> Result<PinOutcome> {
        require_admin(context, ADMIN_ONLY_REASON)?;
        let mut launch = assign_to_caller(
            context,
            server_rules::validate(request, context, &self.config.get(), self.host)?,
        );
        self.resolve_image(context, &mut launch.spec, "", false).await?;
        let permit = self.admission.admit_admin_operation(context).await?;
        permit.record_result(self.servers.pin(&context.name, launch, accept_digest).await)
    }

    /// Removes a server's pin. Returns whether it had one.
    pub async fn unpin_server(self: &Arc<Self>, context: &RequestContext, server: String) -> Result<bool> {
        require_admin(context, ADMIN_ONLY_REASON)?;
        table_name(&server).map_err(|problem| Error::invalid("server", problem))?;
        let (config, request) = (self.config.get(), LaunchRequest { server, ..LaunchRequest::default() });
        let (name, _) = server_rules::choose(&request, context, &config)?;
        context.update_audit_entry(|entry| entry.target = name.clone());
        let permit = self.admission.admit_admin_operation(context).await?;
        permit.record_result(self.servers.unpin(name).await)
    }

    /// Deletes what is stored for a server that has no entry.
    pub async fn purge_server(
        self: &Arc<Self>,
        context: &RequestContext,
        server: String,
        delete_data: bool,
    ) -> Result<PurgeOutcome> {
        require_admin(context, ADMIN_ONLY_REASON)?;
        // The name becomes part of a path.
        table_name(&server).map_err(|problem| Error::invalid("server", problem))?;
        context.update_audit_entry(|entry| entry.target = server.clone());
        // A reload must not add the entry while its files are being removed.
        let _no_reload = self.reloading.lock().await;
        if self.config.get().mcp.contains_key(&server) {
            let problem = format!("the daemon's config still has [mcp.{server}]; use `sandboxd mcp rm`");
            return Err(Error::invalid("server", problem));
        }
        let permit = self.admission.admit_admin_operation(context).await?;
        permit.record_result(self.servers.purge(&server, delete_data).await)
    }
}
