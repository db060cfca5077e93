//! Keeps the library within `images.max_total` and the state disk, by evicting what can be made again.
//!
//! That is flattened copies, build steps and pulled images, of which the least recently used go first. Each
//! addition raises the number in the file `total`, and each sweep corrects it. So while there is room, adding
//! something reads nothing else.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, ensure};

use super::Library;
use super::sweep::{Inventory, Tally};
use super::work::WorkDir;
use sandboxd_host::state_dir::free_and_total_bytes;
use sandboxd_model::units::{MIB, format_size};
use sandboxd_model::{Digest, Error, Reason};

const TOTAL: &str = "total";
/// The free space that images must leave on the disk. It is twice what is reserved for the store, because
/// unpacked data may not have reached the disk yet.
const DISK_RESERVE: u64 = 512 * MIB;
/// An eviction may free this fraction of the library beyond what is needed, so that the next layer of the
/// same job needs no further sweep.
const SLACK_DIVISOR: u64 = 100;
/// How often other jobs may take the room that an addition has made, before it gives up.
const MAX_ATTEMPTS: usize = 16;

/// A tree or its flattened copy, as something to evict.
struct Candidate {
    tree: Digest,
    is_flat_copy: bool,
    /// The bytes that evicting this and all older candidates frees.
    freed_bytes: u64,
}

impl Library {
    /// Evicts until `bytes` more fit in `max_total` and on the disk. If they cannot fit, it evicts nothing.
    pub fn make_room(&self, bytes: u64, max_total: u64) -> Result<()> {
        let fits = |total: u64| total.saturating_add(bytes) <= max_total;
        ensure!(fits(self.read_total()) || self.evict_until(|total, _| fits(total))?, too_large(max_total));
        self.make_disk_room(bytes)
    }

    /// Evicts until `bytes` more fit on the disk.
    pub fn make_disk_room(&self, bytes: u64) -> Result<()> {
        self.make_folders()?;
        let problem =
            "the disk with the daemon's state has no room for this image; prune some, or destroy a Run";
        let has_room = self.free_disk_space(|freed| self.fits_on_disk(bytes, freed))?;
        ensure!(has_room, Error::new(Reason::StateDiskFull, problem));
        Ok(())
    }

    /// Evicts until `is_enough(0)` is true, and returns whether that was possible. `is_enough` must measure
    /// the disk, and say whether it would have enough space if the given number of bytes were freed.
    pub fn free_disk_space(&self, is_enough: impl Fn(u64) -> bool) -> Result<bool> {
        if is_enough(0) {
            return Ok(true);
        }
        // A layer that another process has deleted may still be mounted here.
        self.mounts.evict_deleted();
        self.remove_abandoned_work()?;
        if !is_enough(self.most_to_free()) || !self.evict_until(|_, freed| is_enough(freed))? {
            return Ok(false);
        }
        // The kernel releases the file of an unmounted layer in the background.
        for _ in 0..200 {
            if is_enough(0) {
                return Ok(true);
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(false)
    }

    /// Whether [`Self::free_disk_space`] could evict enough. This evicts nothing.
    pub fn could_free_disk_space(&self, is_enough: impl Fn(u64) -> bool) -> Result<bool> {
        if !is_enough(self.most_to_free()) {
            return Ok(false);
        }
        let candidates = self.candidates(&Inventory::take(self)?);
        Ok(is_enough(candidates.last().map_or(0, |last| last.freed_bytes)))
    }

    /// Returns an upper bound of what eviction can free, to which other sizes can be added without overflow.
    fn most_to_free(&self) -> u64 {
        self.read_total().min(u64::MAX >> 8)
    }

    /// Makes room on the disk for `write` to write `bytes`, and keeps this process's other jobs from taking
    /// it.
    pub fn with_disk_room<T>(&self, bytes: u64, write: impl FnOnce() -> Result<T>) -> Result<T> {
        self.promised_bytes.fetch_add(bytes, Ordering::Relaxed);
        let written = self.make_disk_room(0).and_then(|()| write());
        self.promised_bytes.fetch_sub(bytes, Ordering::Relaxed);
        written
    }

    /// Returns the room that is promised to the calls of [`Self::with_disk_room`] that have not ended.
    pub fn promised_bytes(&self) -> u64 {
        self.promised_bytes.load(Ordering::Relaxed)
    }

    /// Whether `bytes` more fit without evicting anything.
    pub fn has_room(&self, bytes: u64) -> bool {
        self.read_total().saturating_add(bytes) <= (self.max_total)() && self.fits_on_disk(bytes, 0)
    }

    fn fits_on_disk(&self, bytes: u64, freed_bytes: u64) -> bool {
        let free = free_and_total_bytes(&self.dir).map_or(0, |(free, _)| free);
        free + freed_bytes >= bytes.saturating_add(DISK_RESERVE + self.promised_bytes())
    }

    /// Renames `from`, which takes `bytes`, to `to`, unless that exists. `work` then keeps the item `id`.
    pub(super) fn admit(&self, work: &WorkDir, id: Digest, from: &Path, to: &Path, bytes: u64) -> Result<()> {
        let max_total = (self.max_total)();
        for _ in 0..MAX_ATTEMPTS {
            let guard = self.lock(File::lock)?;
            let total = self.read_total().saturating_add(bytes);
            if to.exists() {
                return Ok(work.keep(id)?);
            } else if total <= max_total {
                work.keep(id)?;
                self.write_total(total)?;
                return Ok(fs::rename(from, to)?);
            }
            drop(guard);
            if !self.evict_until(|total, _| total + bytes <= max_total)? {
                break;
            }
        }
        Err(too_large(max_total).into())
    }

    /// Returns an upper bound of the library's size, which is `u64::MAX` if no sweep has measured it.
    fn read_total(&self) -> u64 {
        let bytes = fs::read(self.dir.join(TOTAL)).unwrap_or_default();
        bytes.try_into().map_or(u64::MAX, u64::from_le_bytes)
    }

    /// Writes the total in place. It is not synced, because a daemon sweeps when it starts.
    pub(super) fn write_total(&self, bytes: u64) -> io::Result<()> {
        let file = File::options().write(true).create(true).truncate(false).open(self.dir.join(TOTAL))?;
        file.write_all_at(&bytes.to_le_bytes(), 0)
    }

    /// Evicts until `is_enough` accepts the library's size and the bytes that were freed. If evicting
    /// everything would not be enough, it evicts nothing and returns false.
    fn evict_until(&self, is_enough: impl Fn(u64, u64) -> bool) -> Result<bool> {
        let choose_and_evict = |inventory: &mut Inventory| {
            let (total, garbage) = (inventory.discard_garbage()?, inventory.freed_bytes);
            let suffices = |freed| is_enough(total.saturating_sub(freed), garbage + freed);
            if suffices(0) {
                return Ok(true);
            }
            let mut candidates = self.candidates(inventory);
            let last_needed = candidates.partition_point(|candidate| !suffices(candidate.freed_bytes));
            let Some(needed) = candidates.get(last_needed).map(|last| last.freed_bytes) else {
                return Ok(false);
            };
            let slack = candidates[last_needed..].iter().rposition(|candidate| {
                (needed + 1..=needed + total / SLACK_DIVISOR).contains(&candidate.freed_bytes)
            });
            candidates.truncate(last_needed + slack.unwrap_or(0) + 1);
            evict(inventory, &candidates).map(|()| true)
        };
        Ok(self.sweep(choose_and_evict)?.0)
    }

    /// Returns all that may be evicted, with the least recently used first.
    fn candidates(&self, inventory: &Inventory) -> Vec<Candidate> {
        let irreplaceable: HashSet<_> =
            inventory.links.iter().filter(|link| !link.was_pulled).map(|link| link.tree).collect();
        let mut staying = Tally { layers: inventory.kept.clone(), bytes: 0 };
        let mut idle = Vec::new();
        for (&id, tree) in &inventory.trees {
            let is_in_use = inventory.is_in_use(id);
            if is_in_use || irreplaceable.contains(&id) {
                staying.layers.extend(&tree.layers);
            }
            if !is_in_use {
                idle.push((id, tree));
            }
        }
        // Evicting a tree gains nothing if all of its layers stay. That covers the irreplaceable ones.
        let is_evictable = |layers: &[Digest]| layers.iter().any(|key| !staying.layers.contains(key));
        let mut idle =
            Vec::from_iter(idle.into_iter().map(|(id, tree)| (id, tree, is_evictable(&tree.layers))));
        idle.sort_by_key(|(_, tree, _)| tree.last_use);

        // A layer is freed with the most recently used tree that lists it, so the newest are counted first.
        let mut candidates = Vec::new();
        for (id, tree, is_evictable) in idle.into_iter().rev() {
            if is_evictable {
                let freed_bytes = staying.add(self, &tree.layers);
                candidates.push(Candidate { tree: id, is_flat_copy: false, freed_bytes });
            }
            if tree.flat_bytes > 0 {
                candidates.push(Candidate { tree: id, is_flat_copy: true, freed_bytes: tree.flat_bytes });
            }
        }
        candidates.reverse();
        let mut sum = 0;
        for candidate in &mut candidates {
            sum += candidate.freed_bytes;
            candidate.freed_bytes = sum;
        }
        candidates
    }
}

fn evict(inventory: &mut Inventory, victims: &[Candidate]) -> Result<()> {
    let (copies, trees): (Vec<&Candidate>, Vec<_>) = victims.iter().partition(|victim| victim.is_flat_copy);
    let mut trees: HashSet<_> = trees.iter().map(|victim| victim.tree).collect();
    // An old image is spared if newer ones have all of its layers.
    let others = inventory.trees.iter().filter(|(id, _)| !trees.contains(id));
    let staying: HashSet<_> = others.flat_map(|(_, tree)| &tree.layers).collect();
    trees.retain(|id| inventory.layers(*id).iter().any(|key| !staying.contains(key)));
    copies.iter().try_for_each(|victim| inventory.discard_flat_copy(victim.tree))?;
    let steps = inventory.remove_steps(|_, step| trees.contains(&step.tree))?;
    let links = inventory.remove_links(|link| trees.contains(&link.tree))?;
    let images = Vec::from_iter(links.iter().map(|link| link.name.to_string()));
    let bytes = victims.last().map_or(0, |last| last.freed_bytes);
    tracing::info!(?images, steps, flattened_copies = copies.len(), bytes, "evicted, to make room");
    Ok(())
}

fn too_large(max_total: u64) -> Error {
    let problem = format!(
        "the stored images would exceed images.max_total, which is {}, even without those that can be evicted; \
         remove some",
        format_size(max_total)
    );
    Error::new(Reason::ImageTooLarge, problem).with("limit", "images.max_total")
}
