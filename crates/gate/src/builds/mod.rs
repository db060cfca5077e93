//! The gate's handler for `BuildImage`, which `api/src/images.rs` calls. The `build` crate follows the
//! Dockerfile, and comes back to `steps` for all that needs the caller's rights: base images, RUN steps and
//! downloads. `rules` has the pure decisions.

mod rules;
mod steps;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use futures_util::stream::BoxStream;
use serde_json::json;
use tokio::sync::mpsc;

use self::steps::Steps;
use super::image_slots::unless_stalled;
use super::images::record_image_result;
use super::operation::{Operation, run_arguments, write_of_any_file};
use super::run_rules::{self, RunRequest};
use super::{Gate, RequestContext, image_rules, run_cpu_bound};
use sandboxd_build::{Event, Recipe, about_image};
use sandboxd_model::{Action, Digest, Image, Reason, Result, RunSpec};
use sandboxd_run::SecretValues;

/// A request to build an image.
pub struct BuildRequest {
    pub name: String,
    pub recipe: Recipe,
    /// The profile, backend, caps, egress and secrets of the steps' Runs.
    pub run: RunRequest,
    pub secret_values: SecretValues,
    pub step_timeout: Option<Duration>,
    pub no_cache: bool,
    pub dry_run: bool,
}

/// The outcome of [`Gate::build_image`].
pub enum Build {
    /// The request has been admitted, and this future performs the build. Dropping it cancels the build.
    Admitted(BoxFuture<'static, Result<Image>>),
    /// The request was a dry run, and has passed every check. This holds the warnings about its Dockerfile.
    DryRun(Vec<String>),
}

impl Gate {
    /// Takes a request for a build through the gate. `files` is the build context, as a tar archive.
    pub async fn build_image(
        self: &Arc<Self>,
        context: &RequestContext,
        mut request: BuildRequest,
        files: BoxStream<'static, Result<Bytes>>,
        events: mpsc::Sender<Event>,
    ) -> Result<Build> {
        self.drain.check()?;
        let config = self.config.get();
        let (profile_name, profile) = run_rules::find_profile(&request.run.profile, context, &config)?;
        image_rules::check_may_build(context, &profile_name, profile)?;
        let name = self.parse_new_name(context, &request.name, Some(profile))?;
        request.run =
            RunRequest { image: name.to_string(), has_own_image: true, is_build_step: true, ..request.run };
        let spec = run_rules::validate(request.run.clone(), context, &config, self.host)?;
        rules::step_timeout(request.step_timeout, context, &spec)?;
        let recipe = &request.recipe;
        let checked = tokio::task::block_in_place(|| sandboxd_build::check(recipe))?;
        for (line, image) in &checked.images {
            self.validate_base_image(context, &request.run, image)
                .await
                .map_err(|error| tokio::task::block_in_place(|| about_image(recipe, *line, error)))?;
        }

        let arguments = policy_arguments(&request, &spec);
        // An approver is not shown the caps, but an approval is bound to them.
        let RunRequest { cpus, memory, disk, pids, egress, .. } = &request.run;
        let caps =
            json!([cpus, memory, disk, pids, egress.connections, egress.transfer, request.step_timeout]);
        let parts = [arguments.as_bytes(), &recipe.dockerfile];
        let operation = Operation {
            fingerprint: run_cpu_bound(arguments.len(), || Digest::sha256_parts(&parts)),
            hidden_inputs_hash: Digest::sha256(caps.to_string()),
            implied: vec![write_of_any_file()],
            ..Operation::new(Action::BuildImage, &spec.tenant, &spec.profile)
        };
        let authorized = self.admission.authorize(context, operation, || arguments)?;
        if request.dry_run {
            self.admission.finish_dry_run(context, authorized).await?;
            return Ok(Build::DryRun(checked.warnings));
        }
        let place = self.image_slots.place_for_build(&spec.tenant)?;
        let permit = self.admission.admit(context, authorized, async {}).await?;

        let BuildRequest { recipe, run, secret_values, step_timeout, no_cache, .. } = request;
        let steps = Steps::new(self, context, name.clone(), (run, secret_values), step_timeout, &spec);
        let build = sandboxd_build::BuildRequest {
            recipe,
            name,
            name_tenant: image_rules::own_tenant(context),
            scope: rules::cache_scope(context, &spec, config.policy.as_deref()),
            tenant: spec.tenant,
            no_cache,
            context: files,
            events: events.clone(),
        };
        let gate = self.clone();
        Ok(Build::Admitted(Box::pin(async move {
            let _slot = place.acquire().await?;
            match unless_stalled(&events, gate.builder.build(build, &steps)).await {
                // The caller will send the build again once its pull is approved, so it keeps its own
                // approval.
                Err(error) if error.reason == Reason::ApprovalRequired && !steps.has_acted.load(Relaxed) => {
                    Err(permit.roll_back(error).await)
                }
                built => record_image_result(permit, built),
            }
        })))
    }
}

/// Describes a build as JSON, for the policy and an approver.
fn policy_arguments(BuildRequest { recipe, no_cache, .. }: &BuildRequest, spec: &RunSpec) -> String {
    let mut arguments = json!({
        "name": spec.image,
        "dockerfile": String::from_utf8_lossy(&recipe.dockerfile),
        "build_args": recipe.build_args,
        "target": recipe.target,
        "no_cache": no_cache,
    });
    let mut of_run = run_arguments(spec, json!({}), true);
    for key in ["profile", "backend", "allow", "host_ports", "secrets", "own_secrets"] {
        arguments[key] = of_run[key].take();
    }
    arguments.to_string()
}
