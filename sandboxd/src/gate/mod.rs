//! The one path of every operation: identify the caller, find what is theirs, validate, then act.
//!
//! Nothing outside this module can reach a Run. The decisions are pure functions, in the modules beside it.

mod call_rules;
mod egress_rules;
mod fields;
mod run_rules;
mod secret_rules;
mod server_rules;
mod servers;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

pub use self::call_rules::CallRequest;
pub use self::egress_rules::{EgressChange, EgressRequest};
pub use self::fields::Paging;
pub use self::run_rules::RunRequest;
pub use self::secret_rules::SecretRequest;
pub use self::server_rules::LaunchRequest;
pub use self::servers::{LogSource, ServerListing};
use crate::config::Config;
use crate::host::{HostSize, uids};
use crate::mcp::Servers;
use crate::model::{
    CallMode, CallRecord, Caller, EgressUsage, Error, Labels, Page, Reason, Result, RunId, RunRecord,
    RunUsage, SecretValue, clip, limits,
};
use crate::run::{self, Call, FileTarget, PortReader, PortWriter, Run, Runs};
use crate::store::{RunFilter, Store};

pub struct Gate {
    pub config: Config,
    host: HostSize,
    runs: Arc<Runs>,
    servers: Arc<Servers>,
    store: Store,
}

/// A Run that the caller may see.
enum Found {
    Live(Arc<Run>),
    Ended(Box<RunRecord>),
}

impl Gate {
    pub fn new(config: Config, host: HostSize, runs: Arc<Runs>, servers: Arc<Servers>, store: Store) -> Self {
        Self { config, host, runs, servers, store }
    }

    /// Takes the uid that the kernel gives for the other end of the socket.
    pub fn identify(&self, peer_uid: Option<u32>) -> Result<Caller> {
        match peer_uid {
            None => Err(Error::new(Reason::UnknownCaller, "the connection has no peer credentials")),
            // A Run could reach the socket through a mount, on a kernel whose Landlock cannot stop it.
            Some(uid) if uids::belongs_to_a_run(uid) => {
                Err(Error::new(Reason::UnknownCaller, "a Run cannot be a caller"))
            }
            Some(uid) => Ok(Caller {
                name: format!("uid:{uid}"),
                is_admin: uid == 0 || self.config.admin_uids.contains(&uid),
            }),
        }
    }

    pub async fn create_run(
        &self,
        caller: &Caller,
        request: RunRequest,
        secret_values: BTreeMap<String, SecretValue>,
    ) -> Result<RunRecord> {
        let spec = run_rules::approve(request, caller, &self.config, self.host)?;
        Ok(self.runs.create(caller.name.clone(), spec, secret_values).await?.record())
    }

    pub async fn get_run(
        &self,
        caller: &Caller,
        run_id: &str,
    ) -> Result<(RunRecord, Option<(RunUsage, EgressUsage)>)> {
        Ok(match self.find(caller, run_id).await? {
            Found::Live(run) => (run.record(), Some(run.usage().await)),
            Found::Ended(record) => (*record, None),
        })
    }

    pub async fn list_runs(
        &self,
        caller: &Caller,
        labels: Labels,
        show_ended: bool,
        paging: Paging,
    ) -> Result<Page<RunRecord>> {
        let filter = RunFilter { owner: (!caller.is_admin).then(|| caller.name.clone()), labels, show_ended };
        Ok(self.store.list_runs(filter, paging.position()?, paging.size()?).await?)
    }

    pub async fn extend_run(
        &self,
        caller: &Caller,
        run_id: &str,
        ttl: Option<Duration>,
    ) -> Result<RunRecord> {
        let run = self.live(caller, run_id).await?;
        let ttl = ttl.ok_or_else(|| {
            Error::invalid("ttl", "it is missing; say how long the Run should live from now")
        })?;
        run.clone().extend(fields::within_max("ttl", ttl, &limits::TTL, run.spec.max.ttl, caller)?).await?;
        Ok(run.record())
    }

    pub async fn update_egress(
        &self,
        caller: &Caller,
        run_id: &str,
        change: EgressChange,
    ) -> Result<RunRecord> {
        let run = self.live(caller, run_id).await?;
        let (caller, max) = (caller.clone(), run.spec.max.egress.clone());
        run.clone()
            .change_egress(move |rules| egress_rules::approve_change(change, &caller, rules, &max))
            .await?;
        Ok(run.record())
    }

    pub async fn update_secret(
        &self,
        caller: &Caller,
        run_id: &str,
        name: &str,
        value: SecretValue,
    ) -> Result<()> {
        self.live(caller, run_id).await?.set_secret(name, value)
    }

    pub async fn destroy_run(&self, caller: &Caller, run_id: &str) -> Result<()> {
        match self.find(caller, run_id).await? {
            Found::Live(run) => run.destroy().await,
            Found::Ended(record) => Ok(self.store.delete_run(&record.id).await?),
        }
    }

    pub async fn start_call(
        &self,
        caller: &Caller,
        run_id: &str,
        request: CallRequest,
        mode: CallMode,
    ) -> Result<Arc<Call>> {
        let run = self.live(caller, run_id).await?;
        Call::start(&run, call_rules::approve(request, mode, caller, &run.spec)?).await
    }

    pub async fn call(&self, caller: &Caller, run_id: &str, call_id: &str) -> Result<Arc<Call>> {
        let (id, run) = self.find(caller, run_id).await?.into_parts();
        run.as_deref().map(refuse_if_sealed).transpose()?;
        // In this order, because a call leaves the Run only after its result is in the store.
        if let Some(call) = run.as_ref().and_then(|run| run.unsettled_call(call_id)) {
            return Ok(call);
        }
        match self.store.call(&id, call_id).await? {
            Some(record) if record.result.is_some() => Ok(Call::from_record(run, record)),
            _ => Err(Error::about(
                Reason::CallNotFound,
                "call_id",
                format!("Run {id} has no call \"{}\"", clip(call_id, 80)),
            )),
        }
    }

    pub async fn list_calls(
        &self,
        caller: &Caller,
        run_id: &str,
        paging: Paging,
    ) -> Result<Page<CallRecord>> {
        let (id, run) = self.find(caller, run_id).await?.into_parts();
        // Taken first: a result that a client has seen is in one of these, or else in the store by now.
        let unsettled = run.map(|run| run.unsettled_calls()).unwrap_or_default();
        let mut page = self.store.list_calls(&id, paging.position()?, paging.size()?).await?;
        for record in page.items.iter_mut().filter(|record| record.result.is_none()) {
            record.result = unsettled.get(&record.id).and_then(|call| call.record().result);
        }
        Ok(page)
    }

    pub async fn file(
        &self,
        caller: &Caller,
        run_id: &str,
        path: String,
        user: String,
    ) -> Result<FileTarget> {
        let run = self.live(caller, run_id).await?;
        if path.is_empty() {
            return Err(Error::invalid("location.path", "it is empty; give \".\" for the working directory"));
        }
        fields::path("location.path", &path)?;
        fields::name("location.user", &user)?;
        Ok(FileTarget { run, path, user })
    }

    pub async fn connect_port(
        &self,
        caller: &Caller,
        run_id: &str,
        port: u16,
    ) -> Result<(PortReader, PortWriter)> {
        self.live(caller, run_id).await?.connect_port(port).await
    }

    async fn live(&self, caller: &Caller, run_id: &str) -> Result<Arc<Run>> {
        match self.find(caller, run_id).await? {
            Found::Live(run) => refuse_if_sealed(&run).map(|()| run),
            Found::Ended(record) => Err(record
                .end
                .map_or_else(|| not_found(run_id), |end| run::has_ended(&record.id, &end.cause))),
        }
    }

    /// Another caller's Run gives exactly the error of one that never existed.
    async fn find(&self, caller: &Caller, run_id: &str) -> Result<Found> {
        if run_id.is_empty() {
            return Err(Error::invalid("run_id", "it is missing; give the id that CreateRun returned"));
        }
        let id = RunId::parse(run_id).ok_or_else(|| not_found(run_id))?;
        let found = match self.runs.get(&id) {
            Some(run) => caller.may_see(&run.owner).then_some(Found::Live(run)),
            None => {
                let record = self.store.run(&id).await?;
                record
                    .filter(|record| record.end.is_some() && caller.may_see(&record.owner))
                    .map(Box::new)
                    .map(Found::Ended)
            }
        };
        found.ok_or_else(|| not_found(run_id))
    }
}

impl Found {
    fn into_parts(self) -> (RunId, Option<Arc<Run>>) {
        match self {
            Self::Live(run) => (run.id.clone(), Some(run)),
            Self::Ended(record) => (record.id, None),
        }
    }
}

/// Whoever could act in a server's Run would have its mounts, its egress and its secrets for any command.
fn refuse_if_sealed(run: &Run) -> Result<()> {
    let Some(server) = &run.spec.server else { return Ok(()) };
    let problem =
        format!("it is the MCP server {0}'s alone; `sandboxd mcp logs {0}` shows its log", server.name);
    Err(Error::about(Reason::RunSealed, "run_id", problem))
}

fn not_found(run_id: &str) -> Error {
    Error::about(Reason::RunNotFound, "run_id", format!("there is no Run \"{}\"", clip(run_id, 80)))
}
