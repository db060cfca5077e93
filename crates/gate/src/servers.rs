//! The gate's handlers for MCP servers: listing, installing and pinning them, and starting and stopping
//! sessions. `api/src/mcp.rs` calls them, and they act through `sandboxd_mcp::Servers`. Tool calls are in
//! `tool_calls`.

use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use sandboxd_proto::v1::OutputChunk;
use serde_json::json;
use tokio::sync::mpsc;

use super::admission::Permit;
use super::operation::Operation;
use super::relay_gate::RelayGate;
use super::server_rules::{self, LaunchRequest};
use super::{Gate, Paging, RequestContext, require_admin};
use sandboxd_config::McpEntry;
use sandboxd_mcp::{Client, Launch, PinOutcome, Relay, SessionLog};
use sandboxd_model::{Action, Caller, Error, Reason, Result, clip, variant_name};

/// The reason why only an admin may install or pin a server.
const ADMIN_ONLY_REASON: &str = "this changes a server for every caller";

pub struct ServerListing {
    pub name: String,
    pub entry: Arc<McpEntry>,
    pub needs_install: bool,
    pub is_pinned: bool,
}

/// Selects a session's log, either by the session's id or by the name of its server.
pub enum LogSource {
    Session(String),
    Server(String),
}

impl Gate {
    /// Returns one page of the servers that the caller may use, and whether there are more.
    pub async fn list_servers(&self, caller: &Caller, paging: Paging) -> Result<(Vec<ServerListing>, bool)> {
        let config = self.config.get();
        let after = String::from_utf8_lossy(&paging.decode_token()?).into_owned();
        let rest = config.mcp.range((Bound::Excluded(after), Bound::Unbounded));
        let usable: Vec<_> = rest.filter(|(_, entry)| config.may_use(&entry.profile, caller)).collect();
        let (mut entries, mut page) = (usable.into_iter(), Vec::new());
        for (name, entry) in entries.by_ref().take(paging.size()?) {
            // An error is ignored, so that a server that cannot start does not hide the others. Launching
            // that server reports the error.
            let readiness = async {
                self.servers
                    .readiness(&server_rules::launch_from_config(name, entry, &config, self.host)?)
                    .await
            };
            let (needs_install, is_pinned) = readiness.await.unwrap_or_default();
            page.push(ServerListing { name: name.clone(), entry: entry.clone(), needs_install, is_pinned });
        }
        Ok((page, entries.next().is_some()))
    }

    /// Starts a relayed session, in which the client speaks MCP itself and `input` carries its messages.
    pub async fn relay(
        self: &Arc<Self>,
        context: &RequestContext,
        request: LaunchRequest,
        input: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<Relay> {
        let (launch, permit) = self.admit_launch(context, request).await?;
        let relay_gate = Arc::new(RelayGate { gate: self.clone(), session_context: context.clone() });
        let started =
            self.drain.unless_draining(self.servers.relay(&context.name, launch, relay_gate, input)).await;
        permit.record_result(started)
    }

    /// Starts a session for the typed RPCs, in which the daemon is the MCP client.
    pub async fn start_session(
        self: &Arc<Self>,
        context: &RequestContext,
        request: LaunchRequest,
    ) -> Result<Arc<Client>> {
        let (launch, permit) = self.admit_launch(context, request).await?;
        let started = self.drain.unless_draining(self.servers.start(&context.name, launch)).await;
        // A server that fails its handshake has already run, so its approval stays used.
        permit.record_result(started)
    }

    async fn admit_launch(
        self: &Arc<Self>,
        context: &RequestContext,
        request: LaunchRequest,
    ) -> Result<(Launch, Permit)> {
        context.update_audit_entry(|entry| entry.action = variant_name(Action::StartServer));
        self.drain.check()?;
        let mut launch = assign_to_caller(
            context,
            server_rules::validate(request, context, &self.config.get(), self.host)?,
        );
        self.resolve_image(context, &mut launch.spec, "", false).await?;
        launch.session_id = self.runs.new_id().to_string();
        context.update_audit_entry(|entry| entry.session = launch.session_id.clone());
        let operation = Operation {
            server: launch.name.clone(),
            hidden_inputs_hash: server_rules::variables_digest(&launch),
            ..Operation::new(Action::StartServer, &launch.spec.tenant, &launch.spec.profile)
        };
        self.accounts.check_quota(&launch.spec)?;
        let permit = self
            .admission
            .authorize_and_admit(context, operation, json!({"variables": Vec::from_iter(launch.env.keys())}))
            .await?;
        Ok((launch, permit))
    }

    pub fn get_session(&self, caller: &Caller, session_id: &str) -> Result<Arc<Client>> {
        // Finding the session's log checks that the caller may see the session.
        self.read_log(caller, &LogSource::Session(session_id.into()))?;
        self.servers.client(session_id).ok_or_else(|| session_not_found(session_id))
    }

    pub async fn stop_session(&self, caller: &Caller, session_id: &str) -> Result<()> {
        self.read_log(caller, &LogSource::Session(session_id.into()))?;
        let was_open = self.servers.stop(session_id).await;
        // The answers that are stored under automatic keys can be erased, because a caller retries nothing in
        // a session that it has stopped.
        self.store.erase_output_from(session_id).await?;
        was_open.then_some(()).ok_or_else(|| session_not_found(session_id))
    }

    /// Finds a session's log. Another caller's session gives exactly the same error as a session that never
    /// existed.
    pub fn read_log(&self, caller: &Caller, source: &LogSource) -> Result<Arc<SessionLog>> {
        let is_wanted = |log: &SessionLog| match source {
            LogSource::Session(id) => log.session_id == *id,
            LogSource::Server(name) => log.server == *name,
        };
        let config = self.config.get();
        let may_read = |log: &SessionLog| {
            caller.may_see(&log.owner)
                && config.mcp.get(&log.server).is_none_or(|entry| config.may_use(&entry.profile, caller))
        };
        self.servers.log(|log| is_wanted(log) && may_read(log)).ok_or_else(|| match source {
            LogSource::Session(id) => session_not_found(id),
            LogSource::Server(name) => Error::new(
                Reason::SessionNotFound,
                format!("this daemon knows no session of yours with a server \"{}\"", clip(name, 80)),
            ),
        })
    }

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
}

/// Assigns the launch to the request's caller and tenant, and makes the server the target of the audit entry.
fn assign_to_caller(context: &RequestContext, mut launch: Launch) -> Launch {
    context.update_audit_entry(|entry| entry.target = launch.name.clone());
    launch.spec.tenant = context.tenant.clone();
    launch.caller = Caller::clone(context);
    launch
}

fn session_not_found(id: &str) -> Error {
    Error::for_field(
        Reason::SessionNotFound,
        "session_id",
        format!("there is no session \"{}\"; start a new one", clip(id, 80)),
    )
}
