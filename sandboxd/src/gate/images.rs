//! The operations on stored images, and finding the one for a Run.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::Stream;
use serde_json::json;
use tokio::sync::watch;

use super::admission::Pass;
use super::deed::Deed;
use super::{Gate, Paging, Visit, image_rules, require_admin};
use crate::image::{Images, Progress, Pull, not_found};
use crate::model::{
    Action, Entry, Error, Image, ImageLink, ImageName, Login, Reason, Reference, Result, RunSpec,
};

const SHARED: &str = "stored images are shared by every caller";

enum Lookup {
    /// With the stored image, unless the name is not the library's.
    Here(Option<Box<Image>>),
    Elsewhere(Reference),
}

impl Gate {
    /// Completes a Run's spec from its image, which is pulled if need be. A dry run pulls nothing.
    pub(super) async fn settle_image(
        self: &Arc<Self>,
        visit: &Visit,
        spec: &mut RunSpec,
        fallback_user: &str,
        dry_run: bool,
    ) -> Result<()> {
        let image = match self.find_image(&spec.image).await? {
            Lookup::Here(image) => image.map(|image| *image),
            Lookup::Elsewhere(name) if dry_run => return Err(not_pulled(&name, "a dry run")),
            Lookup::Elsewhere(name) => Some(self.pull_for(visit, name, spec).await?),
        };
        image_rules::settle(spec, image, fallback_user)
    }

    /// The same for a pool, which has no caller to pull for.
    pub(super) async fn settle_stored_image(&self, spec: &mut RunSpec) -> Result<()> {
        match self.find_image(&spec.image).await? {
            Lookup::Here(image) => image_rules::settle(spec, image.map(|image| *image), ""),
            Lookup::Elsewhere(name) => Err(not_pulled(&name, "a pool")),
        }
    }

    async fn find_image(&self, name: &str) -> Result<Lookup> {
        let find =
            async |name| self.with_images(move |images| Ok(images.library.find(&name)?.map(Box::new))).await;
        Ok(match name.parse().map_err(|problem| Error::invalid("image", problem))? {
            ImageName::Local(name) if self.images.is_installed(&name) => Lookup::Here(None),
            ImageName::Local(name) => Lookup::Here(match name.parse() {
                Ok(name) => find(name).await?,
                Err(_) => None,
            }),
            ImageName::Reference(name) => match find(name.clone()).await? {
                None => Lookup::Elsewhere(name),
                image => Lookup::Here(image),
            },
        })
    }

    async fn pull_for(self: &Arc<Self>, visit: &Visit, name: Reference, spec: &RunSpec) -> Result<Image> {
        self.accounts.check_quota(spec)?;
        let (errand, deed) = (visit.errand(), Deed::new(Action::PullImage, &spec.tenant, &spec.profile));
        errand.describe(|entry| entry.target = spec.image.clone());
        let pass = self.let_through(&errand, deed, json!({"image": spec.image})).await?;
        let pull =
            Pull { name, login: None, for_tenant: Some(spec.tenant.clone()), progress: Default::default() };
        conclude(pass, self.intake.pull(pull).await)
    }

    /// Refuses at once, or gives the work to be done.
    pub async fn pull_image(
        self: &Arc<Self>,
        visit: &Visit,
        name: &str,
        login: Option<Login>,
        progress: watch::Sender<Progress>,
    ) -> Result<impl Future<Output = Result<Image>> + use<>> {
        let pull = Pull { name: named(visit, name)?, login, for_tenant: None, progress };
        let (pass, gate) = (self.record_start(visit).await?, self.clone());
        Ok(async move { conclude(pass, gate.intake.pull(pull).await) })
    }

    pub async fn import_image(
        self: &Arc<Self>,
        visit: &Visit,
        text: &str,
        archive: impl Stream<Item = Result<Bytes>> + Send + 'static,
    ) -> Result<Image> {
        let name = named(visit, text)?;
        if name.digest.is_some() {
            return Err(Error::invalid("name", "an image gets its digest from its content; leave that out"));
        } else if matches!(text.parse(), Ok(ImageName::Local(local)) if self.images.is_installed(&local)) {
            return Err(Error::invalid(
                "name",
                format!("{text} is built in, or a file in image_dir; choose another"),
            ));
        }
        let pass = self.record_start(visit).await?;
        conclude(pass, self.intake.import(name, archive).await)
    }

    pub async fn get_image(&self, visit: &Visit, name: &str) -> Result<Image> {
        let name = named(visit, name)?;
        self.with_images(move |images| Ok(images.library.find(&name)?.ok_or_else(|| not_found(&name))?)).await
    }

    pub async fn image_of_run(&self, visit: &Visit, run_id: &str) -> Result<Image> {
        let run = self.live(visit, run_id).await?;
        let problem = format!("the image {} is built in, or a file in image_dir", run.spec.image);
        let link = run.spec.stored_image.clone().ok_or_else(|| Error::new(Reason::ImageNotFound, problem))?;
        // How many others use it is not this caller's to know.
        Ok(Image { users: 0, ..self.with_images(move |images| images.library.describe(link)).await? })
    }

    /// Also says whether there are more.
    pub async fn list_images(&self, visit: &Visit, paging: Paging) -> Result<(Vec<Image>, bool)> {
        require_admin(visit, SHARED)?;
        let (after, size) = (paging.bytes()?, paging.size()?);
        let mut page = self.with_images(|images| images.library.list()).await?;
        page.retain(|image| image.link.name.to_string().as_bytes() > &after[..]);
        let has_more = page.len() > size;
        page.truncate(size);
        Ok((page, has_more))
    }

    /// As with a Run, a full disk does not stand in the way.
    pub async fn delete_image(&self, visit: &Visit, name: &str) -> Result<()> {
        let name = named(visit, name)?;
        self.with_images(move |images| images.library.remove(&name).and_then(|()| images.collect())).await?;
        self.audit.note(visit.entry("succeeded"));
        Ok(())
    }

    /// Returns what has gone, and the bytes that were freed.
    pub async fn prune_images(&self, visit: &Visit, imported_too: bool) -> Result<(Vec<ImageLink>, u64)> {
        require_admin(visit, SHARED)?;
        let is_wanted = move |link: &ImageLink| !link.was_pulled && !imported_too;
        let (links, freed) =
            self.with_images(move |images| Ok((images.library.prune(is_wanted)?, images.collect()?))).await?;
        for link in &links {
            self.audit.note(Entry { target: link.name.to_string(), ..visit.entry("succeeded") });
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

fn not_pulled(name: &Reference, asker: &str) -> Error {
    Error::about(
        Reason::ImageNotFound,
        "image",
        format!("{name} has not been pulled yet, and {asker} pulls nothing"),
    )
}

/// The image that an admin's request is about.
fn named(visit: &Visit, name: &str) -> Result<Reference> {
    require_admin(visit, SHARED)?;
    let name: Reference = name.parse().map_err(|problem| Error::invalid("name", problem))?;
    visit.describe(|entry| entry.target = name.to_string());
    Ok(name)
}

fn conclude(pass: Pass, outcome: Result<Image>) -> Result<Image> {
    let Ok(image) = &outcome else { return pass.conclude(outcome) };
    pass.end(|entry| Entry { result: Some(image.link.digest), ..entry }.with_outcome("succeeded"));
    outcome
}
