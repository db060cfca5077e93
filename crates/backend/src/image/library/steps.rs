//! The build cache, which maps the key of a build step to the tree that the step made.
//!
//! A step is a symlink whose text is the tree's id, followed by a hash of the tenant if it has one. It is
//! never synced, because a step that is torn or whose tree has gone is only a miss.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;

use anyhow::Result;

use super::trees::Tree;
use super::work::WorkDir;
use super::{Library, STEPS};
use sandboxd_host::ignore_missing;
use sandboxd_model::Digest;

/// One entry of the build cache.
pub struct Step {
    pub tree: Digest,
    tenant_hash: Option<Digest>,
}

impl Step {
    pub fn belongs_to(&self, tenant: &str) -> bool {
        self.tenant_hash == Some(Digest::sha256(tenant))
    }
}

impl Library {
    /// Records that the build step `key` makes `tree`, and replaces any earlier result. The step counts
    /// against the limit of `tenant`.
    pub fn cache(&self, key: Digest, tree: Digest, tenant: Option<&str>) -> Result<()> {
        let _guard = self.lock(File::lock)?;
        Ok(self.write_step(key, tree, tenant)?)
    }

    /// Returns the result of the build step `key` with its id, and makes `work` keep it.
    pub fn cached(&self, work: &WorkDir, key: Digest) -> Result<Option<(Digest, Tree)>> {
        let step = self.lock(File::lock_shared).map(|_guard| self.read_step(key))?;
        let Some(Step { tree: id, .. }) = step else { return Ok(None) };
        Ok(self.keep_tree(work, id)?.map(|tree| (id, tree)))
    }

    pub(super) fn read_step(&self, key: Digest) -> Option<Step> {
        let text = fs::read_link(self.item(STEPS, key)).ok()?;
        let mut digests = text.to_str()?.split(':').map(Digest::parse);
        Some(Step { tree: digests.next()??, tenant_hash: digests.next().flatten() })
    }

    pub(super) fn write_step(&self, key: Digest, tree: Digest, tenant: Option<&str>) -> io::Result<()> {
        let owner = tenant.map(|tenant| format!(":{}", Digest::sha256(tenant))).unwrap_or_default();
        self.remove_step(key)?;
        symlink(format!("{tree}{owner}"), self.item(STEPS, key))
    }

    pub(super) fn remove_step(&self, key: Digest) -> io::Result<()> {
        ignore_missing(fs::remove_file(self.item(STEPS, key)))
    }
}
