//! The gate's handlers for stored images, which `api/src/images.rs` calls. An admin manages the shared names,
//! and can reach those of any tenant. A caller that may build manages only its tenant's names.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use tokio::sync::watch;

use super::admission::Permit;
use super::{Gate, Paging, RequestContext, fields, image_hints, image_rules, require_admin};
use sandboxd_backend::image::Images;
use sandboxd_config::{DEFAULT_PROFILE, Profile};
use sandboxd_ingest::{Progress, PullArgs};
use sandboxd_model::{
    AuditEntry, Caller, Error, Image, ImageLink, ImageName, Reason, Reference, RegistryLogin, Result,
};

/// The reason why only an admin may manage the shared images.
const ADMIN_ONLY_REASON: &str = "stored images are shared by every caller";

impl Gate {
    /// Admits an admin's request to pull an image, and returns the future that performs the pull.
    pub async fn pull_image(
        self: &Arc<Self>,
        context: &RequestContext,
        name: &str,
        login: Option<RegistryLogin>,
        progress: watch::Sender<Progress>,
    ) -> Result<impl Future<Output = Result<Image>> + use<>> {
        require_admin(context, ADMIN_ONLY_REASON)?;
        let pull = PullArgs { name: parse_target(context, name)?, login, for_tenant: None, progress };
        let (permit, gate) = (self.admission.admit_admin_operation(context).await?, self.clone());
        Ok(async move { record_image_result(permit, gate.ingester.pull(pull).await) })
    }

    pub async fn import_image(
        self: &Arc<Self>,
        context: &RequestContext,
        name: &str,
        archive: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<Image> {
        require_admin(context, ADMIN_ONLY_REASON)?;
        let name = self.parse_new_name(context, name, None)?;
        let permit = self.admission.admit_admin_operation(context).await?;
        record_image_result(permit, self.ingester.import(name, archive).await)
    }

    /// Returns an image that the caller manages. `tenant` is empty unless an admin asks for a tenant's image.
    pub async fn get_image(&self, context: &RequestContext, name: &str, tenant: &str) -> Result<Image> {
        let (tenant, name) = (self.namespace(context, tenant)?, parse_target(context, name)?);
        self.with_images(move |images| {
            let found =
                images.library.find(&name, tenant.as_deref())?.filter(|image| image.link.tenant == tenant);
            Ok(found.ok_or_else(|| image_hints::not_stored(images, &name, tenant.as_deref()))?)
        })
        .await
    }

    pub async fn image_of_run(&self, context: &RequestContext, run_id: &str) -> Result<Image> {
        let run = self.find_live_run(context, run_id).await?;
        let problem = format!("the image {} is built in, or a file in image_dir", run.spec.image);
        let link = run.spec.stored_image.clone().ok_or_else(|| Error::new(Reason::ImageNotFound, problem))?;
        // The caller must not learn how many other Runs use the image.
        Ok(Image { users: 0, ..self.with_images(move |images| images.library.load_image(link)).await? })
    }

    /// Returns one page of the images that the caller may see, and the token of the next page.
    pub async fn list_images(
        &self,
        context: &RequestContext,
        paging: Paging,
    ) -> Result<(Vec<Image>, String)> {
        let tenant = self.namespace(context, "")?;
        let position = |ImageLink { name, tenant, .. }: &ImageLink| {
            format!("{name}\0{}", tenant.as_deref().unwrap_or_default())
        };
        let (after, size) = (paging.decode_token()?, paging.size()?);
        let mut page = self.with_images(|images| images.library.list()).await?;
        page.retain(|Image { link, .. }| {
            (context.is_admin || link.tenant == tenant) && position(link).as_bytes() > &after[..]
        });
        let token = (page.len() > size).then(|| Paging::token_for(position(&page[size - 1].link).as_bytes()));
        page.truncate(size);
        Ok((page, token.unwrap_or_default()))
    }

    /// Deletes a stored image. Like destroying a Run, this works even if the disk is full.
    pub async fn delete_image(&self, context: &RequestContext, name: &str, tenant: &str) -> Result<()> {
        let (tenant, name) = (self.namespace(context, tenant)?, parse_target(context, name)?);
        self.with_images(move |images| {
            match images.library.remove(&name, tenant.as_deref()).map_err(Error::from) {
                Ok(()) => images.library.collect_garbage(),
                Err(error) if error.reason == Reason::ImageNotFound => {
                    Err(image_hints::not_stored(images, &name, tenant.as_deref()).into())
                }
                Err(error) => Err(error.into()),
            }
        })
        .await?;
        self.audit.enqueue(context.audit_entry("succeeded"));
        Ok(())
    }

    /// Removes unused images. Returns the removed images, and the number of bytes that were freed.
    pub async fn prune_images(
        &self,
        context: &RequestContext,
        imported_too: bool,
    ) -> Result<(Vec<ImageLink>, u64)> {
        require_admin(context, ADMIN_ONLY_REASON)?;
        let should_keep = move |link: &ImageLink| !link.was_pulled && !imported_too;
        let (links, freed) = self.with_images(move |images| images.library.prune(should_keep)).await?;
        for link in &links {
            let tenant = link.tenant.clone().unwrap_or(context.tenant.clone());
            self.audit.enqueue(AuditEntry {
                target: link.name.to_string(),
                tenant,
                ..context.audit_entry("succeeded")
            });
        }
        Ok((links, freed))
    }

    /// Returns the tenant among whose names a request looks, or `None` for the shared names.
    fn namespace(&self, context: &RequestContext, requested: &str) -> Result<Option<String>> {
        fields::name("tenant", requested)?;
        if !["", &context.tenant].contains(&requested) {
            require_admin(context, "this is about another tenant's images")?;
            // The audit entry gets that tenant, so that it sees what an admin does with its images.
            context.update_audit_entry(|entry| entry.tenant = requested.into());
        } else if self.build_profile(context).is_none() {
            require_admin(context, ADMIN_ONLY_REASON)?;
        }
        Ok(image_rules::own_tenant(context).or((!requested.is_empty()).then(|| requested.into())))
    }

    /// Returns the name of a profile with which the caller may build. The default profile comes first.
    pub(super) fn build_profile(&self, caller: &Caller) -> Option<String> {
        let config = self.config.get();
        let mut profiles = config.profiles.get_key_value(DEFAULT_PROFILE).into_iter().chain(&config.profiles);
        let found = profiles.find(|(name, profile)| {
            config.may_use(profile, caller) && image_rules::check_may_build(caller, name, profile).is_ok()
        });
        found.map(|(name, _)| name.clone())
    }

    /// Parses the name for a new image, and refuses one under which the image could not be found. `profile`
    /// is the profile with which the image is made, if any.
    pub(super) fn parse_new_name(
        &self,
        context: &RequestContext,
        text: &str,
        profile: Option<&Profile>,
    ) -> Result<Reference> {
        let name = parse_target(context, text)?;
        let problem = if name.digest.is_some() {
            "an image gets its digest from its content; leave that out".into()
        } else if self.is_installed(text) {
            format!("{text} is built in, or a file in image_dir; choose another")
        } else if !context.is_admin && profile.is_some_and(|profile| image_rules::is_reserved(&name, profile))
        {
            format!("{name} is the profile's own image, or the profile pins it; choose another")
        } else {
            return Ok(name);
        };
        Err(Error::invalid("name", problem))
    }

    /// Whether `name` is a single word that names a built-in or installed image.
    pub(super) fn is_installed(&self, name: &str) -> bool {
        matches!(name.parse(), Ok(ImageName::Local(word)) if self.images.is_installed(&word))
    }

    pub(super) async fn with_images<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Images) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let images = self.images.clone();
        Ok(tokio::task::spawn_blocking(move || work(&images)).await.map_err(anyhow::Error::from)??)
    }
}

/// Parses an image's name, and makes it the target of the audit entry.
fn parse_target(context: &RequestContext, name: &str) -> Result<Reference> {
    let name: Reference = name.parse().map_err(|problem| Error::invalid("name", problem))?;
    context.update_audit_entry(|entry| entry.target = name.to_string());
    Ok(name)
}

/// Audits the result of a request that stores an image, including the image's digest.
pub fn record_image_result(permit: Permit, outcome: Result<Image>) -> Result<Image> {
    let Ok(image) = &outcome else { return permit.record_result(outcome) };
    permit.finish_with(|entry| {
        AuditEntry { result: Some(image.link.digest), ..entry }.with_outcome("succeeded")
    });
    outcome
}
