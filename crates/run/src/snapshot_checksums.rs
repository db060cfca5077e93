//! Writes and verifies the checksums of a snapshot's files, for `snapshots`. This detects files that have
//! changed since they were saved, for example through a restore from a bad backup. A damaged disk would
//! otherwise still mount, and return wrong contents.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use sandboxd_host::disk;
use sandboxd_model::lock;

/// The file in a snapshot's folder that holds a [`Checksum`] for each file that existed when it was written.
const CHECKSUMS_FILE: &str = "checksums";

#[derive(PartialEq, Serialize, Deserialize)]
struct Checksum {
    bytes: u64,
    crc32: u32,
}

impl Checksum {
    fn compute(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        Ok(Self { bytes: file.metadata()?.len(), crc32: disk::checksum(&file)? })
    }
}

/// Writes the checksums of all files in the folder `snapshot`. This function blocks.
pub fn write(snapshot: &Path) -> anyhow::Result<()> {
    let mut checksums = BTreeMap::new();
    for entry in fs::read_dir(snapshot)? {
        let entry = entry?;
        checksums.insert(entry.file_name().to_string_lossy().into_owned(), Checksum::compute(&entry.path())?);
    }
    Ok(fs::write(snapshot.join(CHECKSUMS_FILE), serde_json::to_vec(&checksums)?)?)
}

/// Verifies snapshots. It remembers the size and modification time that each file had when it was last found
/// intact, so that restoring a snapshot many times reads its files only once.
#[derive(Default)]
pub struct Verifier(Mutex<HashMap<PathBuf, Arc<Mutex<Option<Stamp>>>>>);

/// A file's size and modification time.
type Stamp = (u64, SystemTime);

impl Verifier {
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
            let is_intact = self.is_intact(snapshot.join(&name), &expected);
            if !is_intact.map_err(|error| format!("its {name} cannot be read: {error}"))? {
                return Err(format!("its {name} has changed since it was saved"));
            }
        }
        Ok(())
    }

    pub fn forget(&self, snapshot: &Path) {
        lock(&self.0).retain(|path, _| !path.starts_with(snapshot));
    }

    fn is_intact(&self, path: PathBuf, expected: &Checksum) -> io::Result<bool> {
        let verified = lock(&self.0).entry(path.clone()).or_default().clone();
        // The lock is held while the file is read, so that concurrent restores wait for a single read.
        let mut verified = lock(&verified);
        let metadata = path.metadata()?;
        let stamp = Some((metadata.len(), metadata.modified()?));
        if *verified != stamp && Checksum::compute(&path)? == *expected {
            *verified = stamp;
        }
        Ok(*verified == stamp)
    }
}
