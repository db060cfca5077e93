//! Collects the library's garbage by mark and sweep, and prunes it.
//!
//! A tree stays if it has a name or a step, or is held or kept. A layer stays if such a tree lists it, or if
//! it is kept. A sweep reads the whole library, so it runs once for each job, and not for each layer or step.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, anyhow};

use super::steps::Step;
use super::trees::{RecordVersion, record_version};
use super::{FLAT, LAYERS, Library, NAMES, NOTES, STEPS, TREES, file_bytes, if_found, json, sync};
use sandboxd_host::ignore_missing;
use sandboxd_model::{Digest, ImageLink, lock};

/// The contents of the library, which stays locked exclusively until this value is dropped.
pub struct Inventory<'a> {
    library: &'a Library,
    pub trees: HashMap<Digest, TreeStatus>,
    pub links: Vec<ImageLink>,
    /// The steps by their keys. Each has a tree.
    pub steps: HashMap<Digest, Step>,
    /// The layers and trees that work folders keep.
    pub kept: HashSet<Digest>,
    /// The size of all that has been discarded. That space returns after the lock is released.
    pub freed_bytes: u64,
    _lock: File,
}

#[derive(Default)]
pub struct TreeStatus {
    pub layers: Vec<Digest>,
    pub record_bytes: u64,
    pub flat_bytes: u64,
    /// The record's ctime, in seconds and nanoseconds.
    pub last_use: (i64, i64),
    is_held: bool,
    version: Option<RecordVersion>,
    /// Why the record cannot be read. Its layers are then unknown, so none may be deleted while the tree
    /// stays.
    problem: Option<String>,
}

/// Adds up the sizes of layers, and counts each layer only once.
#[derive(Default)]
pub struct Tally {
    pub layers: HashSet<Digest>,
    pub bytes: u64,
}

impl Tally {
    /// Returns the size of those `layers` that had not been counted yet.
    pub fn add<'a>(&mut self, library: &Library, layers: impl IntoIterator<Item = &'a Digest>) -> u64 {
        let new_layers = layers.into_iter().filter(|key| self.layers.insert(**key));
        let bytes = new_layers.map(|key| library.layer_bytes(*key)).sum();
        self.bytes += bytes;
        bytes
    }
}

impl Library {
    /// Deletes abandoned work folders, and the trees and layers that nothing needs. Returns the size of those
    /// trees and layers.
    pub fn collect_garbage(&self) -> Result<u64> {
        lock(&self.usage_by_tenant).clear();
        if self.dir.exists() { Ok(self.sweep(|_| Ok(()))?.1) } else { Ok(0) }
    }

    /// Removes the names that nothing holds and that `is_wanted` does not keep, all steps, and the flattened
    /// copies that are not in use. Returns those names, and how many bytes were freed.
    pub fn prune(&self, is_wanted: impl Fn(&ImageLink) -> bool) -> Result<(Vec<ImageLink>, u64)> {
        lock(&self.usage_by_tenant).clear();
        self.sweep(|inventory| {
            inventory.remove_steps(|_, _| true)?;
            for id in Vec::from_iter(inventory.trees.keys().copied()) {
                if inventory.trees[&id].flat_bytes > 0 && !inventory.is_in_use(id) {
                    inventory.discard_flat_copy(id)?;
                }
            }
            inventory.remove_links(|link| !is_wanted(link) && self.user_count(link.tree) == 0)
        })
    }

    /// Lets `change` remove things from the library, and then collects the garbage. Returns the result of
    /// `change`, and how many bytes were freed.
    pub(super) fn sweep<T>(&self, change: impl FnOnce(&mut Inventory) -> Result<T>) -> Result<(T, u64)> {
        self.remove_abandoned_work()?;
        let outcome = Inventory::take(self).and_then(|mut inventory| {
            let changed = change(&mut inventory);
            inventory.discard_garbage()?;
            Ok((changed?, inventory.freed_bytes))
        });
        let removed = self.remove_abandoned_work();
        self.mounts.evict_deleted();
        removed?;
        outcome
    }

    /// Returns the status of each tree. It reads only the records that are not in `known` or have changed.
    pub(super) fn read_trees(
        &self,
        mut known: HashMap<Digest, TreeStatus>,
    ) -> Result<HashMap<Digest, TreeStatus>> {
        let mut status = |id| {
            let Some(record) = if_found(self.record_path(id).metadata())? else {
                return Ok(TreeStatus::default());
            };
            let version = Some(record_version(&record));
            let content = match known.remove(&id) {
                Some(known) if known.version == version && known.problem.is_none() => Ok(known.layers),
                _ => self.read_tree(id).map(|tree| tree.unwrap_or_default().layers),
            };
            anyhow::Ok(TreeStatus {
                problem: content.as_ref().err().map(|error| format!("{error:#}")),
                // A record that has just vanished is read again, in case it comes back.
                version: version.filter(|_| content.as_ref().is_ok_and(|layers| !layers.is_empty())),
                layers: content.unwrap_or_default(),
                record_bytes: record.blocks() * 512,
                flat_bytes: file_bytes(&self.item(TREES, id).join(FLAT)),
                last_use: (record.ctime(), record.ctime_nsec()),
                is_held: record.nlink() > 1,
            })
        };
        self.ids(TREES)?.into_iter().map(|id| Ok((id, status(id)?))).collect()
    }
}

impl<'a> Inventory<'a> {
    pub fn take(library: &'a Library) -> Result<Self> {
        // No Run can start while the library is locked, so the records are parsed before that.
        let known = library.read_trees(HashMap::new())?;
        let lock = library.lock(File::lock)?;
        let (trees, links, kept) =
            (library.read_trees(known)?, library.links()?, library.kept_by_others(None)?);
        ignore_missing(fs::remove_file(library.dir.join(NAMES).join(json::UNFINISHED)))?;
        let mut steps = HashMap::new();
        for key in library.ids(STEPS)? {
            match library.read_step(key).filter(|step| trees.contains_key(&step.tree)) {
                Some(step) => _ = steps.insert(key, step),
                None => library.remove_step(key)?,
            }
        }
        Ok(Self { library, trees, links, steps, kept, freed_bytes: 0, _lock: lock })
    }

    /// Whether a tree is held, kept or leased.
    pub fn is_in_use(&self, id: Digest) -> bool {
        self.trees[&id].is_held || self.kept.contains(&id) || self.library.is_leased(id)
    }

    /// Returns the layers of a tree, which are none if a link refers to a tree that is missing.
    pub fn layers(&self, tree: Digest) -> &[Digest] {
        self.trees.get(&tree).map_or(&[], |tree| &tree.layers)
    }

    /// Removes the links that `is_unwanted` selects, and returns them.
    pub fn remove_links(&mut self, is_unwanted: impl Fn(&ImageLink) -> bool) -> Result<Vec<ImageLink>> {
        let (unwanted, rest): (Vec<_>, _) = self.links.iter().cloned().partition(is_unwanted);
        self.library.remove_links(&unwanted)?;
        self.links = rest;
        Ok(unwanted)
    }

    /// Removes the steps that `is_unwanted` selects, and returns their number.
    pub fn remove_steps(&mut self, is_unwanted: impl Fn(&Digest, &Step) -> bool) -> Result<usize> {
        let unwanted = Vec::from_iter(self.steps.extract_if(|key, step| is_unwanted(key, step)));
        unwanted.iter().try_for_each(|(key, _)| self.library.remove_step(*key))?;
        Ok(unwanted.len())
    }

    pub fn discard_flat_copy(&mut self, id: Digest) -> Result<()> {
        self.library.discard(&self.library.item(TREES, id).join(FLAT))?;
        self.freed_bytes += self.trees.get_mut(&id).map_or(0, |tree| std::mem::take(&mut tree.flat_bytes));
        Ok(())
    }

    /// Discards the trees and layers that nothing needs. Returns the size of all that stays.
    pub fn discard_garbage(&mut self) -> Result<u64> {
        let library = self.library;
        let named = self.links.iter().map(|link| link.tree).chain(self.steps.values().map(|step| step.tree));
        let needed: HashSet<_> = named.chain(self.kept.iter().copied()).collect();
        for id in Vec::from_iter(self.trees.keys().copied()) {
            if !needed.contains(&id) && !self.trees[&id].is_held {
                library.discard(&library.item(TREES, id))?;
                self.freed_bytes +=
                    self.trees.remove(&id).map_or(0, |tree| tree.record_bytes + tree.flat_bytes);
            }
        }

        let mut marked = Tally::default();
        marked.add(library, &self.kept);
        for tree in self.trees.values() {
            tree.problem.as_ref().map_or(Ok(()), |problem| Err(anyhow!("{problem}")))?;
            marked.add(library, &tree.layers);
            marked.bytes += tree.record_bytes + tree.flat_bytes;
        }
        let unmarked = |folder| {
            library
                .ids(folder)
                .map(|keys| Vec::from_iter(keys.into_iter().filter(|key| !marked.layers.contains(key))))
        };
        let garbage = unmarked(LAYERS)?;
        if !garbage.is_empty() {
            // Sync the folder, or a power cut could bring back a tree whose layers have been deleted.
            sync(&library.dir.join(TREES))?;
        }
        for key in garbage {
            self.freed_bytes += library.layer_bytes(key);
            library.discard(&library.item(LAYERS, key))?;
        }
        unmarked(NOTES)?.into_iter().try_for_each(|key| fs::remove_file(library.item(NOTES, key)))?;
        // A sweep must work on a full disk. An old total is too high, and at worst causes another sweep.
        let _ = library.write_total(marked.bytes);
        Ok(marked.bytes)
    }
}
