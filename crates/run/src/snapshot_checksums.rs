//! Writes and verifies the checksums of a snapshot's files, for `snapshots`. This detects files that have
//! changed since they were saved, for example through a restore from a bad backup. A damaged disk would
//! otherwise still mount, and return wrong contents.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use sandboxd_host::disk;
use sandboxd_model::lock;

/// The file in a snapshot's folder that holds a [`Checksum`] for each file that existed when it was written.
pub const CHECKSUMS_FILE: &str = "checksums";
/// The most files whose checksums are remembered. A removed snapshot's files are not forgotten, because its
/// copies may pass them on to new snapshots.
const MAX_REMEMBERED: usize = 32_768;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Checksum {
    bytes: u64,
    crc32: u32,
}

/// A file's device and inode number. Snapshots share files through hard links.
pub type FileId = (u64, u64);

/// A file's size, modification time and creation time. The last shows whether its inode has been reused.
type Stamp = (u64, SystemTime, Option<SystemTime>);

/// The last checksum that was computed for a file, and the file's stamp at that time.
type Computed = Arc<Mutex<Option<(Stamp, Checksum)>>>;

/// Writes and verifies checksums. It remembers each one that it computes, so that a file is read only once,
/// however many snapshots share it and however often they are restored.
#[derive(Default)]
pub struct Checksums(Mutex<HashMap<FileId, Computed>>);

impl Checksums {
    /// Writes the checksums of all files in the folder `snapshot`. This function blocks.
    pub fn write(&self, snapshot: &Path) -> anyhow::Result<()> {
        let mut checksums = BTreeMap::new();
        for entry in fs::read_dir(snapshot)? {
            let entry = entry?;
            checksums.insert(entry.file_name().to_string_lossy().into_owned(), self.of_file(&entry.path())?);
        }
        Ok(fs::write(snapshot.join(CHECKSUMS_FILE), serde_json::to_vec(&checksums)?)?)
    }

    /// Compares a snapshot's files with their checksums. The error is a clause about the snapshot. This
    /// function blocks.
    pub fn verify(&self, snapshot: &Path) -> Result<(), String> {
        let checksums = match fs::read(snapshot.join(CHECKSUMS_FILE)) {
            // Release 0.1.0 wrote no checksums.
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            bytes => {
                bytes.and_then(|bytes| Ok(serde_json::from_slice::<BTreeMap<String, Checksum>>(&bytes)?))
            }
        };
        for (name, expected) in checksums.map_err(|error| format!("its checksums cannot be read: {error}"))? {
            let found = self.of_file(&snapshot.join(&name));
            if found.map_err(|error| format!("its {name} cannot be read: {error}"))? != expected {
                return Err(format!("its {name} has changed since it was saved"));
            }
        }
        Ok(())
    }

    fn slot_for(&self, file: FileId) -> Computed {
        let mut known = lock(&self.0);
        if known.len() >= MAX_REMEMBERED {
            known.clear();
        }
        known.entry(file).or_default().clone()
    }

    fn of_file(&self, path: &Path) -> io::Result<Checksum> {
        let file = File::open(path)?;
        let metadata = file.metadata()?;
        let stamp = (metadata.len(), metadata.modified()?, metadata.created().ok());
        let computed = self.slot_for((metadata.dev(), metadata.ino()));
        // The lock is held while the file is read, so that concurrent restores wait for a single read.
        let mut computed = lock(&computed);
        if let Some((_, checksum)) = computed.filter(|(known, _)| *known == stamp) {
            return Ok(checksum);
        }
        let checksum = Checksum { bytes: metadata.len(), crc32: disk::checksum(&file)? };
        *computed = Some((stamp, checksum));
        Ok(checksum)
    }
}
