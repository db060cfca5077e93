//! The gate's handlers for MCP servers: listing them, and starting and stopping
//! sessions. `api/src/mcp.rs` calls them, and they act through `sandboxd_mcp::Servers`. Tool calls are in
//! `tool_calls`.

use std::ops::Bound;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use serde_json::json;

use super::admission::Permit;
use super::operation::Operation;
use super::relay_gate::RelayGate;
use super::server_rules::{self, LaunchRequest};
use super::{Gate, Paging, RequestContext};
use sandboxd_config::McpEntry;
use sandboxd_mcp::{Client, Launch, LoginState, Relay, ResumeRequest, SessionLog, Suspended};
use sandboxd_model::{Action, Caller, Error, Reason, Result, clip, variant_name};

pub struct ServerListing {
    pub name: String,
    pub entry: Arc<McpEntry>,
    pub needs_install: bool,
    pub is_pinned: bool,
    pub login_state: LoginState,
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
                let launch = server_rules::launch_from_config(name, entry, &config, self.host)?;
                let launch = Launch { caller: caller.clone(), ..launch };
                Ok::<_, Error>((
                    self.servers.readiness(&launch).await?,
                    self.servers.login_state(&launch).await?,
                ))
            };
            let ((needs_install, is_pinned), login_state) = readiness.await.unwrap_or_default();
            let (name, entry) = (name.clone(), entry.clone());
            page.push(ServerListing { name, entry, needs_install, is_pinned, login_state });
        }
        Ok((page, entries.next().is_some()))
    }

    /// Starts a relayed session, in which the client speaks MCP itself and `input` carries its messages. With
    /// `resume`, the session is a resumable one, and is new only if `resume` names none.
    pub async fn relay(
        self: &Arc<Self>,
        context: &RequestContext,
        request: LaunchRequest,
        resume: Option<ResumeRequest>,
        input: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<Relay> {
        let relay_gate = Arc::new(RelayGate { gate: self.clone(), session_context: context.clone() });
        let is_resumable = resume.is_some() && !self.is_private;
        if let Some(resume) = resume.filter(|resume| !resume.session_id.is_empty()) {
            let (suspended, launch, permit) = self.admit_resume(context, request, &resume.session_id).await?;
            let resumed = self.servers.resume(suspended, launch, resume, relay_gate, input).await;
            return match permit {
                Some(permit) => permit.record_result(resumed),
                None => resumed.inspect(|_| self.audit.enqueue(context.audit_entry("resumed"))),
            };
        }
        let (launch, permit) = self.admit_launch(context, request).await?;
        let start = self.servers.relay(&context.name, launch, is_resumable, relay_gate, input);
        permit.record_result(self.drain.unless_draining(start).await)
    }

    /// Finds the session that a caller wants to resume. The caller must still be allowed to use the server.
    /// The policy has admitted the session already, so it is asked again only if the server's entry has
    /// changed.
    async fn admit_resume(
        self: &Arc<Self>,
        context: &RequestContext,
        request: LaunchRequest,
        session_id: &str,
    ) -> Result<(Suspended, Launch, Option<Permit>)> {
        context.update_audit_entry(|entry| entry.action = variant_name(Action::StartServer));
        let launch =
            Launch { session_id: session_id.into(), ..self.validate_launch(context, request).await? };
        let suspended = self.servers.take_suspended(&context.name, &launch).await?;
        context.update_audit_entry(|entry| entry.session = launch.session_id.clone());
        let permit = match suspended.has_other_settings_than(&launch) {
            true => Some(self.authorize_launch(context, &launch).await?),
            false => None,
        };
        Ok((suspended, launch, permit))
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
        let session_id = self.runs.new_id().to_string();
        let launch = Launch { session_id, ..self.validate_launch(context, request).await? };
        context.update_audit_entry(|entry| entry.session = launch.session_id.clone());
        self.accounts.check_quota(&launch.spec)?;
        let permit = self.authorize_launch(context, &launch).await?;
        Ok((launch, permit))
    }

    /// Checks a request against the config, and finds the server's image.
    pub(super) async fn validate_launch(
        self: &Arc<Self>,
        context: &RequestContext,
        request: LaunchRequest,
    ) -> Result<Launch> {
        let launch = server_rules::validate(request, context, &self.config.get(), self.host)?;
        let mut launch = assign_to_caller(context, launch);
        if launch.entry.remote.is_none() {
            self.resolve_image(context, &mut launch.spec, "", false).await?;
        }
        Ok(launch)
    }

    async fn authorize_launch(&self, context: &RequestContext, launch: &Launch) -> Result<Permit> {
        let operation = Operation {
            server: launch.name.clone(),
            hidden_inputs_hash: server_rules::variables_digest(launch),
            ..Operation::new(Action::StartServer, &launch.spec.tenant, &launch.spec.profile)
        };
        let arguments = json!({"variables": Vec::from_iter(launch.env.keys())});
        self.admission.authorize_and_admit(context, operation, arguments).await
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
}

/// Assigns the launch to the request's caller and tenant, and makes the server the target of the audit entry.
pub(super) fn assign_to_caller(context: &RequestContext, mut launch: Launch) -> Launch {
    context.update_audit_entry(|entry| entry.target = launch.name.clone());
    launch.spec.tenant = context.tenant.clone();
    launch.caller = Caller::clone(context);
    if !launch.subject.is_empty() {
        context.update_audit_entry(|entry| {
            _ = entry.detail.insert("subject".into(), launch.subject.clone().into())
        });
    }
    launch
}

fn session_not_found(id: &str) -> Error {
    Error::for_field(
        Reason::SessionNotFound,
        "session_id",
        format!("there is no session \"{}\"; start a new one", clip(id, 80)),
    )
}
