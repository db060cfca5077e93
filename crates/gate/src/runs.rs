//! The gate's handlers for existing Runs, which `api/src/runs.rs` calls. This file also finds a Run and
//! checks that the caller may see it, which the other handlers need too.

use std::sync::Arc;
use std::time::Duration;

use serde_json::json;

use super::egress_rules::{self, EgressChange};
use super::linked_runs::LinkedRuns;
use super::operation::{Operation, extension};
use super::run_lookup::run_not_found;
use super::{Gate, Paging, RequestContext, fields};
use sandboxd_model::{
    Action, Caller, EgressUsage, Error, Labels, Page, Reason, Result, RunId, RunRecord, RunUsage,
    SecretValue, limits,
};
use sandboxd_run::{self as run, PortReader, PortWriter, Run};
use sandboxd_store::RunFilter;

/// A Run that the caller may see.
pub(super) enum FoundRun {
    Live(Arc<Run>),
    Ended(Box<RunRecord>),
}

impl Gate {
    pub async fn get_run(
        &self,
        context: &RequestContext,
        run_id: &str,
    ) -> Result<(RunRecord, Option<(RunUsage, EgressUsage)>)> {
        let found = match self.find_run(context, run_id).await? {
            FoundRun::Live(run) if run.wait_if_ending().await => self.find_run(context, run_id).await?,
            found => found,
        };
        Ok(match found {
            FoundRun::Live(run) => (run.record(), Some(run.usage().await)),
            FoundRun::Ended(record) => (*record, None),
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
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: &str,
        ttl: Option<Duration>,
    ) -> Result<RunRecord> {
        let run = self.find_live_run(context, run_id).await?;
        let ttl = ttl.ok_or_else(|| {
            Error::invalid("ttl", "it is missing; say how long the Run should live from now")
        })?;
        let ttl = fields::within_max("ttl", ttl, &limits::TTL, run.spec.max.ttl, context)?;
        let permit = self
            .admission
            .authorize_and_admit(
                context,
                Operation::in_run(Action::ExtendRun, &run),
                json!({"ttl": ttl.as_secs()}),
            )
            .await?;
        permit.record_result(run.clone().extend(ttl).await).map(|()| run.record())
    }

    pub async fn pause_run(
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: &str,
        stop_deadline: bool,
    ) -> Result<RunRecord> {
        let run = self.find_live_run(context, run_id).await?;
        let implied = Vec::from_iter(stop_deadline.then(|| extension(run.spec.max_pause)));
        let operation = Operation { implied, ..Operation::in_run(Action::PauseRun, &run) };
        let arguments = if stop_deadline { json!({"stop_deadline": true}) } else { json!({}) };
        let permit = self.admission.authorize_and_admit(context, operation, arguments).await?;
        permit.record_result(run.clone().pause(stop_deadline).await).map(|()| run.record())
    }

    pub async fn resume_run(self: &Arc<Self>, context: &RequestContext, run_id: &str) -> Result<RunRecord> {
        let run = self.find_live_run(context, run_id).await?;
        // A Run that is paused at its deadline gets more time. That may also happen while this request waits.
        let ttl = run.record().remaining_ttl.unwrap_or(run.spec.granted.ttl);
        let implied = Vec::from_iter(run.spec.pause_at_deadline.then(|| extension(ttl)));
        let operation = Operation { implied, ..Operation::in_run(Action::ResumeRun, &run) };
        let permit = self.admission.authorize_and_admit(context, operation, json!({})).await?;
        permit.record_result(run.clone().resume().await).map(|()| run.record())
    }

    pub async fn update_egress(
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: &str,
        change: EgressChange,
    ) -> Result<RunRecord> {
        let run = self.find_live_run(context, run_id).await?;
        let (caller, max, mut arguments) =
            (Caller::clone(context), run.spec.max.egress.clone(), json!(change));
        let adds_nothing = change.add_rules.is_empty() && change.add_host_ports.is_empty();
        let decide = move |rules| egress_rules::validate_change(change, &caller, rules, &max);
        // The rules are read under this lock, so that the policy sees the result of every earlier addition.
        let egress_lock =
            if adds_nothing { None } else { Some(self.runs.lock_egress_additions(&run.id).await) };
        let rules = run.record().spec.granted.egress;
        let new_rules = decide.clone()(rules.clone())?;
        let is_change = new_rules != rules;
        // A change that only removes access skips admission, so that no policy or limit can prevent it.
        if adds_nothing && is_change {
            run.clone().change_egress(decide, None).await?;
            self.audit.enqueue(context.audit_entry("revoked"));
        } else if !adds_nothing {
            let mut spec = run.record().spec;
            spec.granted.egress = new_rules;
            let (others, sharing_lock) = self.runs.linked_runs(&run.owner, &run.id, &spec).await;
            let mut operation = Operation::in_run(Action::UpdateEgress, &run);
            if spec.has_shared_resources() || !spec.secrets.is_empty() {
                let linked_runs = LinkedRuns::new("add_rules", &spec, others)?;
                operation.linked_runs = linked_runs.as_changed(&arguments);
                arguments = linked_runs.egress_arguments(arguments, &spec);
            }
            let permit = self.admission.authorize_and_admit(context, operation, arguments).await?;
            let locks = egress_lock.map(|egress_lock| egress_lock.and(sharing_lock));
            permit.record_result(run.clone().change_egress(decide, locks).await)?;
        }
        Ok(run.record())
    }

    pub async fn update_secret(
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: &str,
        name: &str,
        value: SecretValue,
    ) -> Result<()> {
        let run = self.find_live_run(context, run_id).await?;
        // An unknown name is neither audited nor shown to the policy, because it may be a secret's value that
        // the caller put in the wrong field.
        let known_name = run
            .spec
            .secrets
            .iter()
            .map(|secret| &secret.name[..])
            .find(|known_name| *known_name == name)
            .unwrap_or_default();
        context.update_audit_entry(|entry| entry.target = known_name.into());
        let permit = self
            .admission
            .authorize_and_admit(
                context,
                Operation::in_run(Action::UpdateSecret, &run),
                json!({"name": known_name}),
            )
            .await?;
        permit.record_result(run.set_secret(name, value))
    }

    pub async fn connect_port(
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: &str,
        port: u16,
    ) -> Result<(PortReader, PortWriter)> {
        let run = self.find_live_run(context, run_id).await?;
        context.update_audit_entry(|entry| entry.target = port.to_string());
        let permit = self
            .admission
            .authorize_and_admit(context, Operation::in_run(Action::Forward, &run), json!({"port": port}))
            .await?;
        permit.record_result(run.connect_port(port).await)
    }

    /// Destroys a Run, or deletes the record of an ended Run. No policy, limit or full disk can prevent this.
    pub async fn destroy_run(&self, context: &RequestContext, run_id: &str) -> Result<()> {
        let found = self.find_run(context, run_id).await?;
        self.audit.enqueue(context.audit_entry("requested"));
        context.stop_auditing_refusals();
        match found {
            FoundRun::Live(run) => run.destroy().await,
            FoundRun::Ended(record) => Ok(self.store.delete_run(&record.id).await?),
        }
    }

    /// Finds a live Run in which the caller may act. Fails if the Run has ended or is sealed.
    pub(super) async fn find_live_run(&self, context: &RequestContext, run_id: &str) -> Result<Arc<Run>> {
        match self.find_run(context, run_id).await? {
            FoundRun::Live(run) => refuse_if_sealed(context, &run).map(|()| run),
            FoundRun::Ended(record) => Err(record
                .end
                .map_or_else(|| run_not_found(run_id), |end| run::run_ended_error(&record.id, &end.cause))),
        }
    }

    /// Finds a live or ended Run by its id, its name or a prefix of its id. A Run that the caller may not see
    /// gives exactly the same error as a Run that never existed.
    pub(super) async fn find_run(&self, context: &RequestContext, run_id: &str) -> Result<FoundRun> {
        let id = self.resolve_run_id(context, run_id).await?;
        context.update_audit_entry(|entry| entry.run = id.to_string());
        let found = self.look_up(&id).await?.ok_or_else(|| run_not_found(run_id))?;
        let (owner, spec) = match &found {
            FoundRun::Live(run) => (&run.owner, &run.spec),
            FoundRun::Ended(record) => (&record.owner, &record.spec),
        };
        if !context.may_see(owner) {
            return Err(run_not_found(run_id));
        }
        // The audit entry gets the Run's tenant, so that a tenant sees what an admin does in its Runs.
        context.update_audit_entry(|entry| entry.tenant = spec.tenant.clone());
        Ok(found)
    }

    pub(super) async fn look_up(&self, id: &RunId) -> Result<Option<FoundRun>> {
        Ok(match self.runs.get(id) {
            Some(run) => Some(FoundRun::Live(run)),
            None => self
                .store
                .run(id)
                .await?
                .filter(|record| record.end.is_some())
                .map(Box::new)
                .map(FoundRun::Ended),
        })
    }
}

impl FoundRun {
    pub fn into_parts(self) -> (RunId, Option<Arc<Run>>) {
        match self {
            Self::Live(run) => (run.id.clone(), Some(run)),
            Self::Ended(record) => (record.id, None),
        }
    }
}

/// Refuses access to an MCP server's Run. A caller who could act in that Run could use the server's mounts,
/// egress and secrets for any command. It also refuses access to a build's Run from outside the build,
/// because the cached result of a step must come from its instruction alone.
pub(super) fn refuse_if_sealed(context: &RequestContext, run: &Run) -> Result<()> {
    if run.spec.is_build_step && !context.is_in_build() {
        return Err(Error::for_field(Reason::RunSealed, "run_id", "it executes a step of a build"));
    }
    let Some(server) = &run.spec.server else { return Ok(()) };
    let problem =
        format!("it belongs to the MCP server {0}; `sandboxd mcp logs {0}` shows its log", server.name);
    Err(Error::for_field(Reason::RunSealed, "run_id", problem))
}
