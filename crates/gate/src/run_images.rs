//! Finds or pulls the image of a new Run, or the base image of a build. A tenant's own images come first, and
//! then the installed and the shared images.

use std::sync::Arc;

use serde_json::json;

use super::images::record_image_result;
use super::operation::Operation;
use super::run_rules::{self, RunRequest};
use super::{Gate, RequestContext, image_rules};
use sandboxd_ingest::PullArgs;
use sandboxd_model::{
    Action, Caller, Error, HOST_IMAGE, Image, ImageLease, ImageName, Reason, Reference, Result, RunSpec,
};

enum ImageLookup {
    /// The name needs no pull. This holds the stored image, or `None` for a built-in or installed image.
    Local(Option<Box<Image>>),
    /// The name is a single word, which is never pulled, and no image has it.
    Unknown,
    /// The image must be pulled from a registry.
    NeedsPull(Reference),
}

impl Gate {
    /// Returns the image of the caller's tenant that the request names, if there is one.
    pub(super) async fn find_own_image(
        &self,
        caller: &Caller,
        request: &RunRequest,
    ) -> Result<Option<Image>> {
        let (Some(tenant), Ok(name)) = (image_rules::own_tenant(caller), request.image.parse::<Reference>())
        else {
            return Ok(None);
        };
        let config = self.config.get();
        let (_, profile) = run_rules::find_profile(&request.profile, caller, &config)?;
        if self.is_installed(&request.image) || image_rules::is_reserved(&name, profile) {
            return Ok(None);
        }
        let found = self.with_images(move |images| images.library.find(&name, Some(&tenant))).await?;
        Ok(found.filter(|image| image.link.tenant.is_some()))
    }

    /// Validates a request for a Run. If its image is refused, the error lists those that the caller could
    /// use.
    pub(super) async fn validate_run(&self, caller: &Caller, request: RunRequest) -> Result<RunSpec> {
        let (image, profile, backend) = (request.image.clone(), request.profile.clone(), request.backend);
        let (is_copy, is_for_build) = (!request.snapshot.is_empty(), request.is_build_step);
        let validated = run_rules::validate(request, caller, &self.config.get(), self.host);
        match validated {
            Err(error) if error.field.as_deref() == Some("image") && !is_copy => {
                Err(self.add_usable_images(error, caller, &image, &profile, backend, is_for_build).await)
            }
            validated => validated,
        }
    }

    /// Returns what `name` means in a Dockerfile, if the tenant has no such image. As in Docker, a single
    /// word means `WORD:latest` and can be pulled, unless the host has that image and the profile grants the
    /// word.
    pub(super) async fn name_in_dockerfile(
        &self,
        caller: &Caller,
        request: &RunRequest,
        name: &ImageName,
    ) -> Result<String> {
        let text = name.to_string();
        let (ImageName::Local(_), Ok(reference)) = (name, text.parse::<Reference>()) else { return Ok(text) };
        let config = self.config.get();
        let (_, profile) = run_rules::find_profile(&request.profile, caller, &config)?;
        let backend = request.backend.unwrap_or(profile.backend);
        let is_local = self.is_installed(&text)
            || image_rules::validate(&text, backend, caller, profile).is_ok()
                && matches!(self.find_image(&text).await?, ImageLookup::Local(_));
        Ok(if is_local { text } else { reference.to_string() })
    }

    /// Completes a Run's spec from its installed or shared image, and pulls the image first if necessary. A
    /// dry run pulls nothing. If the image cannot be had, the error lists those that the caller could use
    /// instead.
    pub(super) async fn resolve_image(
        self: &Arc<Self>,
        context: &RequestContext,
        spec: &mut RunSpec,
        fallback_user: &str,
        dry_run: bool,
    ) -> Result<ImageLease> {
        let image = match self.find_image(&spec.image).await? {
            ImageLookup::Local(image) => Ok(image.map(|image| *image)),
            ImageLookup::Unknown => Err(unknown_word(&spec.image)),
            ImageLookup::NeedsPull(name) if dry_run => Err(not_pulled(&name, "a dry run")),
            ImageLookup::NeedsPull(name) => self.pull_for_run(context, name, spec).await.map(Some),
        };
        match image {
            Err(error) if may_be_a_typo(&error) => Err(self
                .add_usable_images(
                    error,
                    context,
                    &spec.image,
                    &spec.profile,
                    Some(spec.backend),
                    spec.is_build_step,
                )
                .await),
            image => image_rules::apply_defaults(spec, image?, fallback_user),
        }
    }

    /// Like [`Gate::resolve_image`], but never pulls. It is for warm pools, which have no caller on whose
    /// behalf to pull.
    pub(super) async fn resolve_stored_image(&self, spec: &mut RunSpec) -> Result<ImageLease> {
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
