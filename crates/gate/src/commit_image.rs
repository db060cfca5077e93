//! The gate's handler for `CommitImage`, which saves a Run's files as an image. `api/src/images.rs` calls it.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Context;
use serde_json::json;

use super::images::record_image_result;
use super::operation::{Operation, read_of_all_files};
use super::{Gate, RequestContext, image_rules, run_rules};
use sandboxd_model::{Action, Digest, Image, ImageLink, Reference, Result, limits};
use sandboxd_run::Run;

impl Gate {
    pub async fn commit_image(
        self: &Arc<Self>,
        context: &RequestContext,
        run_id: &str,
        name: &str,
    ) -> Result<Image> {
        let run = self.find_live_run(context, run_id).await?;
        let name = self.check_commit(context, &run, name)?;
        // An image keeps the Run's files as a snapshot would that never expires.
        let snapshot = json!({"name": name, "ttl": limits::TTL.max.as_secs()});
        let operation = Operation {
            implied: vec![read_of_all_files(), (Action::CreateSnapshot, snapshot)],
            ..Operation::in_run(Action::CommitImage, &run)
        };
        let permit = self.admission.authorize_and_admit(context, operation, json!({"name": name})).await?;
        let _slot = self.image_slots.acquire(&context.tenant).await?;
        // What a failed or canceled commit has stored is garbage, and so may be the name's earlier image.
        let _collect = scopeguard::guard(self.images.clone(), |images| {
            tokio::task::spawn_blocking(move || {
                images
                    .library
                    .collect_garbage()
                    .inspect_err(|error| tracing::warn!("cannot free unused images: {error:#}"))
            });
        });
        record_image_result(permit, self.store_commit(context, &run, name).await)
    }

    /// Checks that the caller may commit the Run, and returns the image's name.
    fn check_commit(&self, context: &RequestContext, run: &Run, name: &str) -> Result<Reference> {
        image_rules::check_allows_root(run.spec.allow_root)?;
        if context.is_admin {
            return self.parse_new_name(context, name, None);
        }
        let config = self.config.get();
        let (_, profile) = run_rules::find_profile(&run.spec.profile, context, &config)?;
        image_rules::check_may_build(context, &run.spec.profile, profile)?;
        self.parse_new_name(context, name, Some(profile))
    }

    async fn store_commit(&self, context: &RequestContext, run: &Arc<Run>, name: Reference) -> Result<Image> {
        let id = Digest(rand::random());
        let work = Arc::new(sandboxd_ingest::claim(&self.images, id).await?);
        let tree = self.runs.commit(run, work.clone()).await?;
        // A reload may have withdrawn the caller's right meanwhile.
        self.check_rights_unchanged(context)?;
        self.check_commit(context, run, &name.to_string())?;
        let (tenant, config) = (image_rules::own_tenant(context), self.config.get());
        self.with_images(move |images| {
            if let Some(tenant) = &tenant {
                images.library.make_room_for_tenant(tenant, &tree, config.limits(tenant).image_size)?;
            }
            images.library.add_tree(&work, id, &tree)?;
            let (digest, create_time) = (tree.id(), SystemTime::now());
            let link = ImageLink { name, tenant, digest, tree: id, was_pulled: false, create_time };
            images.library.link(&link)?.context("the committed tree is missing")
        })
        .await
    }
}
