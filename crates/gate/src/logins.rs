//! The gate's handlers for logins to remote MCP servers. A login belongs to its caller, and needs the same
//! right to the server's entry as a session does. `api/src/mcp_login.rs` calls them.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::server_rules::{self, LaunchRequest};
use super::servers::assign_to_caller;
use super::{Gate, RequestContext};
use sandboxd_mcp::{Launch, LoginRequest, LoginStep};
use sandboxd_model::Result;

impl Gate {
    /// Admits a login, and returns the future that performs it. That sends `steps` the page for a person,
    /// awaits `redirect`, and returns what was granted.
    pub async fn log_in<R: Future<Output = Result<String>>>(
        self: &Arc<Self>,
        context: &RequestContext,
        (server, subject): (String, String),
        request: LoginRequest,
        steps: mpsc::Sender<LoginStep>,
        redirect: R,
    ) -> Result<impl Future<Output = Result<LoginStep>> + use<R>> {
        self.drain.check()?;
        let launch = self.launch_for_login(context, server, subject)?;
        request.check(&launch)?;
        let (gate, permit) = (self.clone(), self.admission.admit_admin_operation(context).await?);
        Ok(async move {
            let result = gate.servers.log_in(&launch, &request, &steps, redirect).await;
            permit.finish_with(|entry| match &result {
                Ok(step) => {
                    let entry = entry.with_outcome("succeeded").with("issuer", step.issuer.clone());
                    entry.with("scopes", Vec::from_iter(step.scopes.clone()))
                }
                Err(error) => entry.with_outcome("failed").with_error(error),
            });
            result
        })
    }

    /// Deletes the caller's tokens for a server. Returns whether there were any.
    pub async fn log_out(
        self: &Arc<Self>,
        context: &RequestContext,
        server: String,
        subject: String,
    ) -> Result<bool> {
        let launch = self.launch_for_login(context, server, subject)?;
        let permit = self.admission.admit_admin_operation(context).await?;
        permit.record_result(self.servers.log_out(&launch).await)
    }

    fn launch_for_login(&self, context: &RequestContext, server: String, subject: String) -> Result<Launch> {
        server_rules::check_subject("subject", &subject)?;
        let (config, request) = (self.config.get(), LaunchRequest { server, ..LaunchRequest::default() });
        let (name, entry) = server_rules::choose(&request, context, &config)?;
        let launch = server_rules::launch_from_config(name, entry, &config, self.host)?;
        Ok(assign_to_caller(context, Launch { subject, ..launch }))
    }
}
