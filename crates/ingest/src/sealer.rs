//! Stores a job's new layers in the background, so that the next layer can be unpacked in the meantime.

use std::collections::{HashMap, VecDeque};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::thread::{self, Scope, ScopedJoinHandle};

use anyhow::{Context, anyhow};

use super::job::Job;
use sandboxd_backend::image::WorkDir;
use sandboxd_layers::{Changes, Scratch};
use sandboxd_model::{Digest, Result};

/// The most layers that a job stores at once. Each has a thread and two loop devices.
const MAX_UNFINISHED: usize = 3;
/// A layer is stored in the background only if there is room for this many times its size.
const ROOM_FACTOR: u64 = 4;

pub struct Sealer<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    job: &'env Job,
    work: &'env WorkDir,
    /// The layers whose outcome is not known yet, oldest first.
    unfinished: VecDeque<Unfinished<'scope>>,
    /// The stored layers on which another has been unpacked.
    mounts: HashMap<Digest, OwnedFd>,
}

struct Unfinished<'scope> {
    key: Digest,
    /// The changes are freed when the thread has stored them, and no scratch overlay is using them.
    changes: Weak<Changes>,
    thread: ScopedJoinHandle<'scope, Result<()>>,
}

impl<'scope, 'env> Sealer<'scope, 'env> {
    pub fn new(scope: &'scope Scope<'scope, 'env>, job: &'env Job, work: &'env WorkDir) -> Self {
        Self { scope, job, work, unfinished: VecDeque::new(), mounts: HashMap::new() }
    }

    /// Calls `change` with a scratch overlay on `layers`, which may include some that are not stored yet.
    pub fn with_scratch<T>(
        &mut self,
        layers: &[Digest],
        change: impl FnOnce(&Scratch) -> Result<T>,
    ) -> Result<(T, Changes)> {
        let in_use: HashMap<_, _> =
            self.unfinished.iter().filter_map(|layer| Some((layer.key, layer.changes.upgrade()?))).collect();
        // The others are stored by now, unless that has failed.
        let (busy, ended): (_, VecDeque<_>) =
            self.unfinished.drain(..).partition(|layer| in_use.contains_key(&layer.key));
        self.unfinished = busy;
        ended.into_iter().try_for_each(Unfinished::wait)?;

        let mount = |key: &Digest| match in_use.get(key) {
            Some(changes) => changes.mount(),
            None => self.mount_stored(*key),
        };
        let lower = layers.iter().map(mount).collect::<anyhow::Result<Vec<_>>>()?;
        let scratch = self.job.scratch(self.work, &lower)?;
        Ok((change(&scratch)?, scratch.into_changes()))
    }

    /// Starts to store `changes` as the layer `key`. If that succeeds, `then` is called.
    pub fn store(
        &mut self,
        key: Digest,
        changes: Changes,
        then: impl FnOnce() -> Result<()> + Send + 'scope,
    ) -> Result<()> {
        // Working on several layers at once takes more of the disk, which is no reason to evict or to fail.
        let has_room = self.job.images.library.has_room(ROOM_FACTOR * changes.bytes()?);
        self.wait_until_at_most(if has_room { MAX_UNFINISHED - 1 } else { 0 })?;
        let (job, work, owned) = (self.job, self.work, Arc::new(changes));
        let changes = Arc::downgrade(&owned);
        let store = move || job.store_changes(work, key, &owned).and_then(|()| then());
        let thread = thread::Builder::new().spawn_scoped(self.scope, store).context("store a layer")?;
        self.unfinished.push_back(Unfinished { key, changes, thread });
        if has_room { Ok(()) } else { self.wait() }
    }

    /// Waits until every layer is stored.
    pub fn wait(&mut self) -> Result<()> {
        self.wait_until_at_most(0)
    }

    fn wait_until_at_most(&mut self, count: usize) -> Result<()> {
        self.unfinished.drain(..self.unfinished.len().saturating_sub(count)).try_for_each(Unfinished::wait)
    }

    fn mount_stored(&mut self, key: Digest) -> anyhow::Result<OwnedFd> {
        if !self.mounts.contains_key(&key) {
            self.mounts.insert(key, self.job.images.library.mount_layers(&[key])?.remove(0));
        }
        Ok(self.mounts[&key].try_clone()?)
    }
}

impl Unfinished<'_> {
    fn wait(self) -> Result<()> {
        self.thread.join().map_err(|_| anyhow!("a thread panicked"))?
    }
}
