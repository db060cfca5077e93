//! Finds, lists, adds and removes the names of stored images. A name is shared, or belongs to one tenant.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::{Library, NAMES, TREES, json, sync};
use sandboxd_model::{Digest, Error, Image, ImageLink, Reason, Reference};

impl Library {
    /// Returns the image that `tenant` has under `name`, or else the shared one, with a lease.
    pub fn find(&self, name: &Reference, tenant: Option<&str>) -> Result<Option<Image>> {
        let _guard = self.lock(File::lock_shared)?;
        let owners = || tenant.map(Some).into_iter().chain([None]);
        let exact = owners().find_map(|owner| json::read(&self.name_path(name, owner)).transpose());
        let mut link: Option<ImageLink> = exact.transpose()?;
        if link.is_none() && name.digest.is_some() {
            let links = self.links()?;
            link = owners().find_map(|owner| links.iter().find(|link| refers_to(name, owner, link))).cloned();
        }
        link.map(|link| self.load_with_lease(link)).transpose()
    }

    /// Returns the shared images and those of all tenants, sorted by name and then by tenant.
    pub fn list(&self) -> Result<Vec<Image>> {
        let _guard = self.lock(File::lock_shared)?;
        let load = |id| json::read(&self.item(NAMES, id))?.map(|link| self.load_image(link)).transpose();
        let readable =
            |id| load(id).inspect_err(|error| tracing::warn!("an image is not listed: {error:#}")).ok()?;
        let mut images: Vec<_> = self.ids(NAMES)?.into_iter().filter_map(readable).collect();
        images.sort_by_cached_key(|image| (image.link.name.to_string(), image.link.tenant.clone()));
        Ok(images)
    }

    /// Stores a link, and returns its image with a lease. Returns `None` if the tree does not exist.
    pub fn link(&self, link: &ImageLink) -> Result<Option<Image>> {
        let _guard = self.lock(File::lock)?;
        if !self.record_path(link.tree).exists() {
            return Ok(None);
        }
        let id = name_id(&link.name, link.tenant.as_deref());
        if let Some(tenant) = &link.tenant
            && let Ok(Some(replaced)) = json::read::<ImageLink>(&self.item(NAMES, id))
            && self.user_count(replaced.tree) > 0
        {
            // As a step, the old image counts against the tenant's limit for as long as its Runs hold it.
            let key = Digest::sha256_parts(&[b"replaced", &id.0, &replaced.tree.0]);
            self.write_step(key, replaced.tree, Some(tenant))?;
        }
        sync(&self.dir.join(TREES))?;
        json::write(&self.dir.join(NAMES), &id.to_string(), link)?;
        self.mark_as_used(link.tree);
        self.load_with_lease(link.clone()).map(Some)
    }

    /// Removes a name of `tenant`, or a shared one. A reference by digest removes every such name in its
    /// repository that has that digest. The trees stay until [`Self::collect_garbage`] runs.
    pub fn remove(&self, name: &Reference, tenant: Option<&str>) -> Result<()> {
        let _guard = self.lock(File::lock)?;
        if json::read::<ImageLink>(&self.name_path(name, tenant)).is_err() {
            // The link's file is damaged, and removing it here is the only way to repair that.
            return Ok(fs::remove_file(self.name_path(name, tenant))?);
        }
        let links: Vec<_> = self.links()?.into_iter().filter(|link| refers_to(name, tenant, link)).collect();
        ensure!(!links.is_empty(), not_found(name));
        if let Some(runs) = links.iter().map(|link| self.user_count(link.tree)).find(|runs| *runs > 0) {
            let problem = format!(
                "{name} is in use by {runs} of the Runs, warm sandboxes and snapshots; remove them first"
            );
            return Err(Error::for_field(Reason::ImageInUse, "name", problem).into());
        }
        self.remove_links(&links)
    }

    /// Returns the image that `link` refers to, with its config, its size and its number of users.
    pub fn load_image(&self, link: ImageLink) -> Result<Image> {
        let tree = self.read_tree(link.tree)?;
        let tree = tree.with_context(|| format!("the files of {} are missing; remove it", link.name))?;
        let layers: HashSet<_> = tree.layers.into_iter().collect();
        let bytes = layers.into_iter().map(|key| self.layer_bytes(key)).sum();
        Ok(Image { users: self.user_count(link.tree), link, config: tree.config, bytes, lease: None })
    }

    pub(super) fn links(&self) -> Result<Vec<ImageLink>> {
        self.ids(NAMES)?.into_iter().filter_map(|id| json::read(&self.item(NAMES, id)).transpose()).collect()
    }

    pub(super) fn remove_links(&self, links: &[ImageLink]) -> Result<()> {
        for link in links {
            fs::remove_file(self.name_path(&link.name, link.tenant.as_deref()))?;
        }
        // Sync the folder, or a power cut could bring back a name whose tree has been deleted.
        Ok(sync(&self.dir.join(NAMES))?)
    }

    fn load_with_lease(&self, link: ImageLink) -> Result<Image> {
        let image = self.load_image(link)?;
        Ok(Image { lease: self.lease(image.link.tree)?, ..image })
    }

    fn name_path(&self, name: &Reference, tenant: Option<&str>) -> PathBuf {
        self.item(NAMES, name_id(name, tenant))
    }
}

pub fn not_found(name: &Reference) -> Error {
    Error::new(Reason::ImageNotFound, format!("there is no image {name}; `sandboxd image ls` lists them"))
}

/// Whether this name of `tenant` refers to `link`: by its digest if it has one, and otherwise by its tag.
fn refers_to(name: &Reference, tenant: Option<&str>, link: &ImageLink) -> bool {
    link.tenant.as_deref() == tenant
        && link.name.has_same_repository(name)
        && name.digest.map_or(link.name.tag == name.tag, |own| own == link.digest)
}

fn name_id(name: &Reference, tenant: Option<&str>) -> Digest {
    let name = name.canonical().to_string();
    match tenant {
        Some(tenant) => Digest::sha256_parts(&[tenant.as_bytes(), name.as_bytes()]),
        None => Digest::sha256(name),
    }
}
