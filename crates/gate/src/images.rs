//! The gate's handlers for stored images, which `api/src/images.rs` calls. This file also finds or pulls the
//! image of a new Run.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use serde_json::json;
use tokio::sync::watch;

use super::admission::Permit;
use super::operation::Operation;
use super::{Gate, Paging, RequestContext, image_hints, image_rules, require_admin};
use sandboxd_backend::image::Images;
use sandboxd_ingest::{Progress, PullArgs};
use sandboxd_model::{
    Action, AuditEntry, Error, HOST_IMAGE, Image, ImageLink, ImageName, Reason, Reference, RegistryLogin,
    Result, RunSpec,
};

/// The reason why only an admin may manage stored images.
const ADMIN_ONLY_REASON: &str = "stored images are shared by every caller";

enum ImageLookup {
    /// The name needs no pull. This holds the stored image, or `None` for a built-in or installed image.
    Local(Option<Box<Image>>),
    /// The name is a single word, which is never pulled, and no image has it.
    Unknown,
    /// The image must be pulled from a registry.
    NeedsPull(Reference),
}

impl Gate {
    /// Completes a Run's spec from its image, and pulls the image first if necessary. A dry run pulls
    /// nothing. If the image cannot be had, the error lists those that the caller could use instead.
    pub(super) async fn resolve_image(
        self: &Arc<Self>,
        context: &RequestContext,
        spec: &mut RunSpec,
        fallback_user: &str,
        dry_run: bool,
    ) -> Result<()> {
        let image = match self.find_image(&spec.image).await? {
            ImageLookup::Local(image) => Ok(image.map(|image| *image)),
            ImageLookup::Unknown => Err(unknown_word(&spec.image)),
            ImageLookup::NeedsPull(name) if dry_run => Err(not_pulled(&name, "a dry run")),
            ImageLookup::NeedsPull(name) => self.pull_for_run(context, name, spec).await.map(Some),
        };
        match image {
            Err(error) if may_be_a_typo(&error) => Err(self
                .add_usable_images(error, context, &spec.image, &spec.profile, Some(spec.backend))
                .await),
            image => image_rules::apply_defaults(spec, image?, fallback_user),
        }
    }

    /// Like [`Gate::resolve_image`], but never pulls. It is for warm pools, which have no caller on whose
    /// behalf to pull.
    pub(super) async fn resolve_stored_image(&self, spec: &mut RunSpec) -> Result<()> {
        match self.find_image(&spec.image).await? {
            ImageLookup::Local(image) => image_rules::apply_defaults(spec, image.map(|image| *image), ""),
            ImageLookup::Unknown => Err(unknown_word(&spec.image)),
            ImageLookup::NeedsPull(name) => Err(not_pulled(&name, "a pool")),
        }
    }

    async fn find_image(&self, name: &str) -> Result<ImageLookup> {
        let find = async |name| {
            self.with_images(move |images| Ok(images.library.find(&name, None)?.map(Box::new))).await
        };
        Ok(match name.parse().map_err(|problem| Error::invalid("image", problem))? {
            ImageName::Local(name) if self.images.is_installed(&name) => ImageLookup::Local(None),
            ImageName::Local(name) => match name.parse() {
                Ok(name) => {
                    find(name).await?.map_or(ImageLookup::Unknown, |image| ImageLookup::Local(Some(image)))
                }
                Err(_) => ImageLookup::Unknown,
            },
            ImageName::Reference(name) => match find(name.clone()).await? {
                None => ImageLookup::NeedsPull(name),
                image => ImageLookup::Local(image),
            },
        })
    }

    /// Pulls the image that a new Run needs. The pull is a separate operation, which the policy decides on.
    async fn pull_for_run(
        self: &Arc<Self>,
        context: &RequestContext,
        name: Reference,
        spec: &RunSpec,
    ) -> Result<Image> {
        self.accounts.check_quota(spec)?;
        let (pull_context, operation) =
            (context.for_prerequisite(), Operation::new(Action::PullImage, &spec.tenant, &spec.profile));
        pull_context.update_audit_entry(|entry| entry.target = spec.image.clone());
        let permit = self
            .admission
            .authorize_and_admit(&pull_context, operation, json!({"image": spec.image}))
            .await?;
        let pull = PullArgs {
            name,
            login: None,
            for_tenant: Some(spec.tenant.clone()),
            progress: Default::default(),
        };
        record_image_result(permit, self.ingester.pull(pull).await)
    }

    /// Admits an admin's request to pull an image, and returns the future that performs the pull.
    pub async fn pull_image(
        self: &Arc<Self>,
        context: &RequestContext,
        name: &str,
        login: Option<RegistryLogin>,
        progress: watch::Sender<Progress>,
    ) -> Result<impl Future<Output = Result<Image>> + use<>> {
        let pull = PullArgs { name: parse_admin_target(context, name)?, login, for_tenant: None, progress };
        let (permit, gate) = (self.admission.admit_admin_operation(context).await?, self.clone());
        Ok(async move { record_image_result(permit, gate.ingester.pull(pull).await) })
    }

    pub async fn import_image(
        self: &Arc<Self>,
        context: &RequestContext,
        text: &str,
        archive: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<Image> {
        let name = parse_admin_target(context, text)?;
        if name.digest.is_some() {
            return Err(Error::invalid("name", "an image gets its digest from its content; leave that out"));
        } else if matches!(text.parse(), Ok(ImageName::Local(local)) if self.images.is_installed(&local)) {
            return Err(Error::invalid(
                "name",
                format!("{text} is built in, or a file in image_dir; choose another"),
            ));
        }
        let permit = self.admission.admit_admin_operation(context).await?;
        record_image_result(permit, self.ingester.import(name, archive).await)
    }

    pub async fn get_image(&self, context: &RequestContext, name: &str) -> Result<Image> {
        let name = parse_admin_target(context, name)?;
        self.with_images(move |images| {
            Ok(images.library.find(&name, None)?.ok_or_else(|| image_hints::not_stored(images, &name))?)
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

    /// Returns one page of the stored images, and whether there are more.
    pub async fn list_images(&self, context: &RequestContext, paging: Paging) -> Result<(Vec<Image>, bool)> {
        require_admin(context, ADMIN_ONLY_REASON)?;
        let (after, size) = (paging.decode_token()?, paging.size()?);
        let mut page = self.with_images(|images| images.library.list()).await?;
        page.retain(|image| image.link.name.to_string().as_bytes() > &after[..]);
        let has_more = page.len() > size;
        page.truncate(size);
        Ok((page, has_more))
    }

    /// Deletes a stored image. Like destroying a Run, this works even if the disk is full.
    pub async fn delete_image(&self, context: &RequestContext, name: &str) -> Result<()> {
        let name = parse_admin_target(context, name)?;
        self.with_images(move |images| match images.library.remove(&name, None).map_err(Error::from) {
            Ok(()) => images.collect_garbage(),
            Err(error) if error.reason == Reason::ImageNotFound => {
                Err(image_hints::not_stored(images, &name).into())
            }
            Err(error) => Err(error.into()),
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
            self.audit
                .enqueue(AuditEntry { target: link.name.to_string(), ..context.audit_entry("succeeded") });
        }
        Ok((links, freed))
    }

    async fn with_images<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Images) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T> {
        let images = self.images.clone();
        Ok(tokio::task::spawn_blocking(move || work(&images)).await.map_err(anyhow::Error::from)??)
    }
}

/// Whether a mistyped name is a likely cause of this failure to find or pull an image.
fn may_be_a_typo(error: &Error) -> bool {
    use Reason::*;
    matches!(error.reason, InvalidField | ImageNotFound | RegistryDenied | RegistryUnavailable | PolicyDenied)
}

/// Returns the error for a single word that names no image. It suggests a reference only if that is valid.
fn unknown_word(word: &str) -> Error {
    let advice = match word.to_ascii_lowercase().parse::<Reference>() {
        Ok(_) if word.eq_ignore_ascii_case(HOST_IMAGE) => {
            format!("; the built-in image is {HOST_IMAGE:?}, in lower case")
        }
        Ok(reference) => format!("; to pull one, give its tag, as in {reference}"),
        Err(_) => String::new(),
    };
    Error::invalid("image", format!("there is no image {word:?}{advice}"))
}

fn not_pulled(name: &Reference, requester: &str) -> Error {
    Error::for_field(
        Reason::ImageNotFound,
        "image",
        format!("{name} has not been pulled yet, and {requester} pulls nothing"),
    )
}

/// Checks that the caller is an admin, parses the image's name, and makes it the target of the audit entry.
fn parse_admin_target(context: &RequestContext, name: &str) -> Result<Reference> {
    require_admin(context, ADMIN_ONLY_REASON)?;
    let name: Reference = name.parse().map_err(|problem| Error::invalid("name", problem))?;
    context.update_audit_entry(|entry| entry.target = name.to_string());
    Ok(name)
}

/// Audits the result of a pull or an import, including the image's digest.
fn record_image_result(permit: Permit, outcome: Result<Image>) -> Result<Image> {
    let Ok(image) = &outcome else { return permit.record_result(outcome) };
    permit.finish_with(|entry| {
        AuditEntry { result: Some(image.link.digest), ..entry }.with_outcome("succeeded")
    });
    outcome
}
