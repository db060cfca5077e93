//! The gate's handler for `CreateRun`, which `api/src/runs.rs` calls. It implements the traits of `pipeline`
//! for a new Run.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::{Value, json};

use super::admission::Permit;
use super::keys::{KeyLock, RequestOptions, key_reused_error};
use super::linked_runs::LinkedRuns;
use super::operation::{Operation, implied_by_run, run_arguments};
use super::pipeline::{Attempt, Request, Work};
use super::run_rules::RunRequest;
use super::runs::FoundRun;
use super::{Gate, RequestContext, image_rules, snapshot_rules};
use sandboxd_model::{
    Action, Digest, Error, Image, ImageLease, KeyRecord, KeyedWork, Reason, Result, RunRecord, RunSpec,
    unusable_snapshot,
};
use sandboxd_run::{NewRun, Run, SecretValues};

/// The outcome of [`Gate::create_run`].
pub enum Created {
    New(RunRecord),
    /// The request repeats an earlier request. This holds the current record of that request's Run.
    Replay(RunRecord),
    /// The request is a repeat, but its Run's record has been deleted. This holds the Run as it was created.
    Gone(RunRecord),
    DryRun(RunSpec),
}

struct CreateRun {
    request: RunRequest,
    secret_values: SecretValues,
    needs_hold: bool,
    /// The tree from which a step of a build starts.
    step_image: Option<Image>,
}

struct ValidatedRun {
    new_run: NewRun,
    /// The variables that the caller gave, without those of the profile, the image or the snapshot.
    env: Value,
    has_own_image: bool,
    /// Whether the Run takes over processes from a snapshot that were allowed to use setuid programs.
    inherits_setuid: bool,
    /// It is present if the Run has a network or a volume.
    linked_runs: Option<LinkedRuns>,
    _image_lease: ImageLease,
}

impl Gate {
    /// Takes a request for a Run through the gate and creates the Run, unless it is a repeat or a dry run.
    pub async fn create_run(
        self: &Arc<Self>,
        context: &RequestContext,
        request: RunRequest,
        secret_values: SecretValues,
        options: RequestOptions,
        needs_hold: bool,
    ) -> Result<Created> {
        self.perform(context, CreateRun { request, secret_values, needs_hold, step_image: None }, options)
            .await
    }

    /// Takes the Run for a step of a build through the gate, and creates it from `image`.
    pub(super) async fn create_step_run(
        self: &Arc<Self>,
        context: &RequestContext,
        request: RunRequest,
        secret_values: SecretValues,
        image: Image,
    ) -> Result<Arc<Run>> {
        let options = RequestOptions { fingerprint: image.link.tree, ..RequestOptions::default() };
        let request = CreateRun { request, secret_values, needs_hold: false, step_image: Some(image) };
        let run = match self.perform(context, request, options).await? {
            Created::New(record) => self.runs.get(&record.id),
            _ => None,
        };
        run.ok_or_else(|| Error::new(Reason::RunEnded, "the step's Run ended before its command started"))
    }
}

#[async_trait]
impl Request for CreateRun {
    type Work = ValidatedRun;

    async fn replay(
        &mut self,
        gate: &Gate,
        context: &RequestContext,
        _: &KeyLock,
        stored: KeyRecord,
    ) -> Result<Option<Created>> {
        let KeyedWork::Run(original) = stored.work else { return Err(key_reused_error()) };
        context.update_audit_entry(|entry| entry.run = original.id.to_string());
        gate.record_replay(context, original.id.as_str());
        Ok(Some(match gate.look_up(&original.id).await? {
            Some(FoundRun::Live(run)) => {
                // The first request asked for `needs_hold` and the repeat does not. No hold will come for the
                // repeat, so the Run must live without one.
                if !self.needs_hold && run.spec.needs_hold {
                    run.clone().clear_needs_hold().await?;
                }
                Created::Replay(run.record())
            }
            Some(FoundRun::Ended(record)) => Created::Replay(*record),
            None => Created::Gone(*original),
        }))
    }

    async fn validate(self, attempt: &Attempt) -> Result<(ValidatedRun, Operation)> {
        let Attempt { gate, context, options, .. } = attempt;
        let CreateRun { request, secret_values, needs_hold, step_image } = self;
        gate.drain.check()?;
        context
            .routing()
            .check_group("networks", request.networks.iter().map(|network| &network.name[..]))?;
        context.routing().check_group("volumes", request.volumes.iter().map(|volume| &volume.name[..]))?;
        let env = json!(step_image.as_ref().map_or(&request.defaults, |image| &image.config.defaults).env);
        let fallback_user = request.fallback_user.clone();
        let snapshot = match &request.snapshot[..] {
            "" => None,
            name => Some(gate.runs.snapshots.get(&context.name, name)?),
        };
        let saved = snapshot
            .as_ref()
            .map(|snapshot| snapshot.spec.as_ref().map_err(unusable_snapshot))
            .transpose()?;
        let request = match saved {
            Some(saved) => snapshot_rules::inherit(request, saved, context)?,
            None => request,
        };
        let own_image = match step_image {
            None if saved.is_none() => gate.find_own_image(context, &request).await?,
            step_image => step_image,
        };
        let saved_tenant = saved.and_then(|saved| saved.stored_image.as_ref()?.tenant.as_ref());
        let has_own_image = own_image.is_some() || saved_tenant.is_some();
        let mut spec = gate.validate_run(context, RunRequest { has_own_image, ..request }).await?;
        spec.needs_hold = needs_hold;
        context.update_audit_entry(|entry| {
            entry.target = spec.profile.clone();
            if !spec.name.is_empty() {
                entry.detail.insert("name".into(), spec.name.clone().into());
            }
            let networks = Vec::from_iter(spec.networks.iter().map(|network| &network.name));
            let volumes = Vec::from_iter(spec.volumes.iter().map(|volume| &volume.name));
            let shared = [("networks", networks), ("volumes", volumes)].into_iter();
            entry.detail.extend(
                shared.filter(|(_, names)| !names.is_empty()).map(|(key, names)| (key.into(), json!(names))),
            );
        });
        // The name is checked this early so that a taken name costs no pull, approval or pooled sandbox.
        gate.check_name_is_available(context, &spec.name).await?;
        let own_tree = own_image.as_ref().map(|image| image.link.tree);
        let _image_lease = match saved {
            Some(saved) => snapshot_rules::match_saved_run(&mut spec, saved).map(|()| None)?,
            None if has_own_image => image_rules::apply_defaults(&mut spec, own_image, &fallback_user)?,
            None => gate.resolve_image(context, &mut spec, &fallback_user, options.dry_run).await?,
        };
        let inherits_setuid = saved.is_some_and(snapshot_rules::keeps_setuid_processes);
        let snapshot = snapshot.map(|snapshot| snapshot.dir.clone());
        let (id, owner) = (gate.runs.new_id(), context.name.clone());
        let (others, sharing_lock) = gate.runs.linked_runs(&owner, &id, &spec).await;
        let linked_runs =
            spec.has_shared_resources().then(|| LinkedRuns::new("networks", &spec, others)).transpose()?;
        let operation = Operation {
            implied: implied_by_run(&spec),
            linked_runs: linked_runs.iter().flat_map(LinkedRuns::as_created).collect(),
            labels: spec.labels.clone(),
            fingerprint: options.fingerprint,
            // An approval is bound to the snapshot's folder, which is unique. Otherwise it would also be
            // valid for a later snapshot with the same name. The same goes for the tree of a tenant's image.
            hidden_inputs_hash: snapshot
                .as_ref()
                .map(|dir| Digest::sha256(dir.as_os_str().as_encoded_bytes()))
                .or(own_tree)
                .unwrap_or_default(),
            allow_setuid: spec.allow_root,
            dry_run: options.dry_run,
            ..Operation::new(Action::CreateRun, &spec.tenant, &spec.profile)
        };
        let new_run = NewRun { id, owner, spec, secret_values, snapshot, pooled: None, sharing_lock };
        Ok((
            ValidatedRun { new_run, env, has_own_image, inherits_setuid, linked_runs, _image_lease },
            operation,
        ))
    }
}

#[async_trait]
impl Work for ValidatedRun {
    type Output = Created;
    type Error = Error;
    type Resources = ();

    fn arguments(&self) -> String {
        let spec = &self.new_run.spec;
        let arguments = run_arguments(spec, self.env.clone(), self.has_own_image);
        match &self.linked_runs {
            Some(linked_runs) => linked_runs.run_arguments(arguments, spec).to_string(),
            None => arguments.to_string(),
        }
    }

    /// Checks the quota without reserving it, because a request that may still be refused must hold none of
    /// it. The Run reserves its share when its account is opened. A dry run builds nothing, so the host's own
    /// checks are made here for it.
    async fn check(mut self, attempt: &Attempt, operation: &Operation) -> Result<(Self, ())> {
        if self.inherits_setuid && !operation.allow_setuid {
            let problem =
                "the policy withholds setuid, which the snapshot's processes can use; take a new snapshot";
            return Err(Error::for_field(Reason::PolicyDenied, "snapshot", problem));
        }
        self.new_run.spec.allow_setuid = operation.allow_setuid;
        let (gate, NewRun { owner, spec, snapshot, .. }) = (&attempt.gate, &self.new_run);
        gate.accounts.check_quota(spec)?;
        if operation.dry_run {
            gate.runs.check(owner, spec, snapshot.as_deref()).await?;
        }
        Ok((self, ()))
    }

    fn into_dry_run(self) -> Created {
        Created::DryRun(self.new_run.spec)
    }

    /// Takes a pooled sandbox. This comes after the policy, the approval and the limits, so that the requests
    /// which they refuse cannot empty a pool.
    async fn prepare(&mut self, attempt: &Attempt) {
        let NewRun { id, owner, spec, pooled, .. } = &mut self.new_run;
        *pooled = attempt
            .gate
            .runs
            .take_pooled_sandbox(owner, spec)
            .await
            .inspect(|pooled| *id = pooled.id.clone());
        attempt.context.update_audit_entry(|entry| entry.run = id.to_string());
    }

    async fn execute(self, _: (), attempt: &mut Attempt, permit: Permit) -> Result<Created> {
        let create = attempt.gate.runs.create(self.new_run, attempt.start_token(&permit));
        let created = attempt.gate.drain.unless_draining(create).await;
        let (permit, run) = permit.roll_back_on_error(created).await?;
        permit.record_result(Ok(Created::New(run.record())))
    }
}
