//! The operations on MCP servers.

use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::Stream;
use sandboxd_proto::v1::OutputChunk;
use tokio::sync::mpsc;

use super::server_rules::{self, LaunchRequest};
use super::{Gate, Paging};
use crate::config::McpEntry;
use crate::mcp::{Client, Log, PinOutcome, Relay, ToolEnding};
use crate::model::limits::{self, Bounds};
use crate::model::{Caller, Denials, Error, Reason, Result, clip};

pub struct ServerListing {
    pub name: String,
    pub entry: Arc<McpEntry>,
    pub needs_install: bool,
    pub is_pinned: bool,
}

pub enum LogSource {
    Session(String),
    Server(String),
}

impl Gate {
    /// Also says whether there are more.
    pub async fn list_servers(&self, paging: Paging) -> Result<(Vec<ServerListing>, bool)> {
        let after = String::from_utf8_lossy(&paging.bytes()?).into_owned();
        let (mut entries, mut page) =
            (self.config.mcp.range((Bound::Excluded(after), Bound::Unbounded)), Vec::new());
        for (name, entry) in entries.by_ref().take(paging.size()?) {
            // One that cannot start says why when it is launched, and must not hide the others.
            let readiness = async {
                self.servers.readiness(&server_rules::as_listed(name, entry, &self.config, self.host)?).await
            };
            let (needs_install, is_pinned) = readiness.await.unwrap_or_default();
            page.push(ServerListing { name: name.clone(), entry: entry.clone(), needs_install, is_pinned });
        }
        Ok((page, entries.next().is_some()))
    }

    pub async fn relay(
        &self,
        caller: &Caller,
        request: LaunchRequest,
        input: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<Relay> {
        self.servers
            .relay(&caller.name, server_rules::approve(request, &self.config, self.host)?, input)
            .await
    }

    pub async fn start_session(&self, caller: &Caller, request: LaunchRequest) -> Result<Arc<Client>> {
        self.servers.start(&caller.name, server_rules::approve(request, &self.config, self.host)?).await
    }

    pub fn session(&self, caller: &Caller, session_id: &str) -> Result<Arc<Client>> {
        self.read_log(caller, &LogSource::Session(session_id.into()))?;
        self.servers.client(session_id).ok_or_else(|| no_session(session_id))
    }

    pub async fn call_tool(
        &self,
        session: &Client,
        tool: &str,
        arguments: &str,
        timeout: Option<Duration>,
    ) -> Result<(ToolEnding, Denials)> {
        let bounds = Bounds { max: session.timeout(), ..limits::TIMEOUT };
        let timeout = bounds
            .check(timeout.unwrap_or(bounds.max))
            .map_err(|problem| Error::invalid("timeout", problem))?;
        session.call_tool(tool, if arguments.is_empty() { "{}" } else { arguments }, timeout).await
    }

    pub async fn stop_session(&self, caller: &Caller, session_id: &str) -> Result<()> {
        self.read_log(caller, &LogSource::Session(session_id.into()))?;
        self.servers.stop(session_id).await.then_some(()).ok_or_else(|| no_session(session_id))
    }

    /// Another caller's session gives exactly the error of one that never existed.
    pub fn read_log(&self, caller: &Caller, source: &LogSource) -> Result<Arc<Log>> {
        let is_wanted = |log: &Log| match source {
            LogSource::Session(id) => log.session_id == *id,
            LogSource::Server(name) => log.server == *name,
        };
        self.servers.log(|log| is_wanted(log) && caller.may_see(&log.owner)).ok_or_else(|| match source {
            LogSource::Session(id) => no_session(id),
            LogSource::Server(name) => Error::new(
                Reason::SessionNotFound,
                format!("this daemon knows no session of yours with a server \"{}\"", clip(name, 80)),
            ),
        })
    }

    pub async fn install_server(
        &self,
        caller: &Caller,
        server: String,
        progress: &mpsc::Sender<OutputChunk>,
    ) -> Result<()> {
        require_admin(caller)?;
        let (name, entry) =
            server_rules::choose(&LaunchRequest { server, ..LaunchRequest::default() }, &self.config)?;
        let launch = server_rules::as_listed(name, entry, &self.config, self.host)?;
        let spec = server_rules::for_install(&launch, &self.config, self.host)?;
        self.servers.install(&caller.name, &launch, spec, progress).await
    }

    pub async fn pin_server(
        &self,
        caller: &Caller,
        request: LaunchRequest,
        accept_digest: &str,
    ) -> Result<PinOutcome> {
        require_admin(caller)?;
        self.servers
            .pin(&caller.name, server_rules::approve(request, &self.config, self.host)?, accept_digest)
            .await
    }
}

fn require_admin(caller: &Caller) -> Result<()> {
    let problem = "this changes a server for every caller, so it needs root or an admin; use sudo";
    caller.is_admin.then_some(()).ok_or_else(|| Error::new(Reason::AdminOnly, problem))
}

fn no_session(id: &str) -> Error {
    Error::about(
        Reason::SessionNotFound,
        "session_id",
        format!("there is no session \"{}\"; start a new one", clip(id, 80)),
    )
}
