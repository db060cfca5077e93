//! Stores this daemon's snapshots, each in its own folder, and enforces the tenants' snapshot quotas. The
//! gate reserves a [`SnapshotDraft`], and `Runs::snapshot` saves a Run into it.
//!
//! ```text
//! snapshots/ID/      a snapshot, whose files snapshot_folder.rs describes
//! snapshots/ID.new/  a snapshot that is being created, converted or deleted
//! ```

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use rustix::fs::{CWD, RenameFlags};

use super::snapshot_checksums::Checksums;
use super::snapshot_folder::{self, DISK_FORMAT, FileSizes, file_sizes, inherited_sizes};
use sandboxd_config::Limits;
use sandboxd_host::ignore_missing;
use sandboxd_host::state_dir::make_private_dir;
use sandboxd_model::units::format_size;
use sandboxd_model::{
    BackendKind, Error, NamePin, Reason, Result, RunSpec, Snapshot, SnapshotMetadata, clip, is_random_id,
    lock, random_id, unusable_snapshot,
};

const UNFINISHED_EXTENSION: &str = "new";

/// A snapshot's owner and name.
type SnapshotKey = (String, String);

/// The index of all snapshots.
pub struct Snapshots {
    dir: PathBuf,
    slots: Mutex<BTreeMap<SnapshotKey, Slot>>,
    checksums: Checksums,
    /// Held while a snapshot is converted to layers.
    converting: Mutex<()>,
}

enum Slot {
    /// The snapshot is being created. The string is its tenant.
    Reserved(String),
    Complete(Arc<Snapshot>, FileSizes),
}

/// A snapshot that is being created. It holds a name, a share of the quota and a folder, all of which are
/// released if it is dropped before it is finished.
pub struct SnapshotDraft {
    snapshots: Arc<Snapshots>,
    metadata: SnapshotMetadata,
    size_quota: u64,
    pub dir: PathBuf,
}

impl Snapshots {
    /// Loads the existing snapshots, and deletes those that were left unfinished.
    pub fn open(state_dir: &Path) -> anyhow::Result<Arc<Self>> {
        let (dir, mut slots) = (state_dir.join("snapshots"), BTreeMap::new());
        for entry in fs::read_dir(&dir).into_iter().flatten() {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == UNFINISHED_EXTENSION) {
                fs::remove_dir_all(&path)?;
            } else if path.file_name().is_some_and(|name| is_random_id(&name.to_string_lossy())) {
                match snapshot_folder::load(path)
                    .and_then(|snapshot| Ok((file_sizes(&snapshot.dir)?, snapshot)))
                {
                    Ok((files, snapshot)) => {
                        slots
                            .insert(snapshot_key(&snapshot.metadata), Slot::Complete(snapshot.into(), files));
                    }
                    Err(error) => tracing::error!("a snapshot is damaged, and is left as it is: {error:#}"),
                }
            }
        }
        Ok(Arc::new(Self {
            dir,
            slots: slots.into(),
            checksums: Checksums::default(),
            converting: Mutex::default(),
        }))
    }

    /// Finds a snapshot. Another caller's snapshot gives exactly the same error as one that does not exist.
    pub fn get(&self, owner: &str, name: &str) -> Result<Arc<Snapshot>> {
        let found = lock(&self.slots).get(&(owner.into(), name.into())).and_then(Slot::unexpired).cloned();
        found.ok_or_else(|| {
            Error::new(Reason::SnapshotNotFound, format!("there is no snapshot \"{}\"", clip(name, 80)))
        })
    }

    /// Fails if the snapshot in `dir` is damaged. If it is a jail's whole disk, `convert` is called with it
    /// and with a new folder, to write the same files there as layers. This function blocks.
    pub(super) fn prepare(
        &self,
        dir: &Path,
        convert: impl FnOnce(&Snapshot, &RunSpec, &Path) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let verify = || {
            let damaged =
                |problem| unusable_snapshot(format!("it is damaged: {problem}; restore it or remove it"));
            anyhow::Ok(self.checksums.verify(dir).map_err(damaged)?)
        };
        let find_old = || lock(&self.slots).values().find_map(|slot| slot.as_old_jail(dir));
        let _guard = find_old().map(|_| lock(&self.converting));
        verify()?;
        let Some(old) = find_old() else { return Ok(()) };
        let spec = old.spec.as_ref().map_err(unusable_snapshot)?;

        // The folders are exchanged in one step, and the next daemon deletes whichever has the temporary
        // name.
        let new_dir = self.make_unfinished_dir()?;
        let new_dir = scopeguard::guard(new_dir, |dir| discard(&dir));
        convert(&old, spec, &new_dir)?;
        snapshot_folder::link_description(dir, &new_dir)?;
        let metadata = snapshot_folder::complete(&new_dir, old.metadata.clone(), &self.checksums)?;
        let (files, mut slots) = (file_sizes(&new_dir)?, lock(&self.slots));
        // The exchange fails if the snapshot has been removed meanwhile.
        rustix::fs::renameat_with(CWD, &*new_dir, CWD, dir, RenameFlags::EXCHANGE)?;
        let snapshot = Snapshot { metadata, ..Snapshot::clone(&old) };
        slots.insert(snapshot_key(&old.metadata), Slot::Complete(snapshot.into(), files));
        drop(slots);
        Ok(File::open(&self.dir)?.sync_all()?)
    }

    /// Returns the space that the snapshots of each owner take. A shared file counts once.
    pub(super) fn bytes_by_owner(&self) -> Vec<(String, u64)> {
        let mut by_owner = BTreeMap::<String, FileSizes>::new();
        for ((owner, _), slot) in lock(&self.slots).iter() {
            if let Slot::Complete(_, files) = slot {
                by_owner.entry(owner.clone()).or_default().extend(files);
            }
        }
        by_owner.into_iter().map(|(owner, files)| (owner, files.values().sum())).collect()
    }

    /// Returns the snapshots that have not expired, sorted by owner and name.
    pub fn list(&self) -> Vec<Arc<Snapshot>> {
        lock(&self.slots).values().filter_map(Slot::unexpired).cloned().collect()
    }

    /// Checks that the name is free and that the tenant is within its quotas, and creates the folder for a
    /// new snapshot.
    pub fn reserve(self: &Arc<Self>, metadata: SnapshotMetadata, limits: &Limits) -> Result<SnapshotDraft> {
        let mut slots = lock(&self.slots);
        if slots.contains_key(&snapshot_key(&metadata)) {
            let problem =
                format!("there is a snapshot {} already; remove it, or choose another name", metadata.name);
            return Err(Error::for_field(Reason::SnapshotExists, "name", problem));
        }
        let (quota, (count, bytes)) = (limits.snapshots, usage(&slots, &metadata.tenant, FileSizes::new()));
        if count >= quota {
            return Err(quota_exceeded(
                "snapshots",
                format!("the tenant may have {quota} snapshots, and has {count}"),
            ));
        }
        let size_quota = limits.snapshot_size;
        check_size(bytes + 1, size_quota)?;
        let dir = self.make_unfinished_dir()?;
        slots.insert(snapshot_key(&metadata), Slot::Reserved(metadata.tenant.clone()));
        Ok(SnapshotDraft { snapshots: self.clone(), metadata, size_quota, dir })
    }

    fn make_unfinished_dir(&self) -> anyhow::Result<PathBuf> {
        let dir = self.dir.join(random_id()).with_extension(UNFINISHED_EXTENSION);
        make_private_dir(&dir).map(|()| dir)
    }

    /// Deletes a snapshot. Runs that were restored from it are not affected. This function blocks.
    pub(super) fn remove(&self, snapshot: &Snapshot) -> anyhow::Result<()> {
        let (key, trash_dir) =
            (snapshot_key(&snapshot.metadata), snapshot.dir.with_extension(UNFINISHED_EXTENSION));
        {
            let mut slots = lock(&self.slots);
            if matches!(slots.get(&key), Some(Slot::Complete(known, _)) if known.dir == snapshot.dir) {
                fs::rename(&snapshot.dir, &trash_dir)?;
                slots.remove(&key);
            }
        }
        File::open(&self.dir)?.sync_all()?;
        Ok(ignore_missing(fs::remove_dir_all(trash_dir))?)
    }

    /// Deletes the expired snapshots. This function blocks.
    pub fn remove_expired(&self) -> anyhow::Result<()> {
        let expired = |slot: &Slot| match slot {
            Slot::Complete(snapshot, _) if slot.unexpired().is_none() => Some(snapshot.clone()),
            _ => None,
        };
        let expired: Vec<_> = lock(&self.slots).values().filter_map(expired).collect();
        expired.iter().try_for_each(|snapshot| self.remove(snapshot))
    }
}

impl Slot {
    /// Returns the snapshot if it is in `dir`, and is a jail's whole disk.
    fn as_old_jail(&self, dir: &Path) -> Option<Arc<Snapshot>> {
        let Self::Complete(snapshot, _) = self else { return None };
        let is_jail = snapshot.spec.as_ref().is_ok_and(|spec| spec.backend == BackendKind::Jail);
        (is_jail && snapshot.metadata.format == DISK_FORMAT && snapshot.dir == dir).then(|| snapshot.clone())
    }

    /// Returns the snapshot if it is complete and has not expired.
    fn unexpired(&self) -> Option<&Arc<Snapshot>> {
        match self {
            Self::Complete(snapshot, _) if snapshot.metadata.expire_time > SystemTime::now() => {
                Some(snapshot)
            }
            _ => None,
        }
    }
}

impl SnapshotDraft {
    /// Writes the remaining files and publishes the snapshot. This function blocks until everything is synced
    /// to disk.
    ///
    /// `copy_dirs` are the folders of the tenant's copies of snapshots. Their layers count against the quota,
    /// because they stay on the disk after those snapshots have been removed.
    pub fn finish(
        self,
        spec: RunSpec,
        names: &[NamePin],
        copy_dirs: &[PathBuf],
    ) -> anyhow::Result<Arc<Snapshot>> {
        snapshot_folder::write_description(&self.dir, &spec, names)?;
        let metadata =
            snapshot_folder::complete(&self.dir, self.metadata.clone(), &self.snapshots.checksums)?;
        let files = file_sizes(&self.dir)?;
        let mut counted = files.clone();
        counted.extend(copy_dirs.iter().flat_map(|dir| inherited_sizes(dir)));
        let snapshot = Arc::new(Snapshot { metadata, spec: Ok(spec), dir: self.dir.with_extension("") });
        {
            let mut slots = lock(&self.snapshots.slots);
            check_size(usage(&slots, &self.metadata.tenant, counted).1, self.size_quota)?;
            fs::rename(&self.dir, &snapshot.dir)?;
            slots.insert(snapshot_key(&self.metadata), Slot::Complete(snapshot.clone(), files));
        }
        File::open(&self.snapshots.dir)?.sync_all()?;
        Ok(snapshot)
    }
}

impl Drop for SnapshotDraft {
    fn drop(&mut self) {
        if self.dir.exists() {
            discard(&self.dir);
            lock(&self.snapshots.slots).remove(&snapshot_key(&self.metadata));
        }
    }
}

/// Deletes the folder of a snapshot that is not in the index, and logs a failure.
fn discard(dir: &Path) {
    if let Err(error) = fs::remove_dir_all(dir) {
        tracing::warn!("cannot remove {}: {error}", dir.display());
    }
}

fn snapshot_key(metadata: &SnapshotMetadata) -> SnapshotKey {
    (metadata.owner.clone(), metadata.name.clone())
}

/// Returns how many snapshots a tenant has, and the bytes that they take together with `files`. A layer
/// counts once, for as long as any snapshot has it.
fn usage(slots: &BTreeMap<SnapshotKey, Slot>, tenant: &str, mut files: FileSizes) -> (u64, u64) {
    let mut count = 0;
    for slot in slots.values() {
        match slot {
            Slot::Reserved(slot_tenant) if slot_tenant == tenant => count += 1,
            Slot::Complete(snapshot, its_files) if snapshot.metadata.tenant == tenant => {
                count += 1;
                files.extend(its_files);
            }
            _ => {}
        }
    }
    (count, files.values().sum())
}

fn check_size(bytes: u64, quota: u64) -> Result<()> {
    let problem = || {
        format!(
            "the tenant's snapshots, with the removed ones that Runs still use, would take more than {}",
            format_size(quota)
        )
    };
    if bytes > quota { Err(quota_exceeded("snapshot_size", problem())) } else { Ok(()) }
}

fn quota_exceeded(limit: &str, problem: String) -> Error {
    Error::new(Reason::QuotaExceeded, format!("{problem}; remove one, or ask the operator"))
        .with("limit", limit)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails if a change to the types would make existing snapshots unreadable.
    #[test]
    fn a_snapshot_of_format_1_still_opens() {
        let state = tempfile::tempdir().unwrap();
        let dir = state.path().join("snapshots/0123456789abcdef");
        fs::create_dir_all(&dir).unwrap();
        for (name, content) in
            ["label", "spec", "names"].iter().zip(include_str!("snapshot_1_sample.jsonl").lines())
        {
            fs::write(dir.join(name), content).unwrap();
        }
        let snapshot = Snapshots::open(state.path()).unwrap().get("uid:0", "ready").unwrap();
        assert_eq!(snapshot.spec.as_ref().unwrap().secrets[0].name, "T");
        assert_eq!(snapshot_folder::read_host_names(&dir).unwrap()[0].name.as_str(), "api.example.com");
    }
}
