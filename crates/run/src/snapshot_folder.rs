//! Reads and writes the files in one snapshot's folder, for `snapshots`.
//!
//! ```text
//! label      the SnapshotMetadata
//! spec       the Run's spec
//! names      the host names that the Run had looked up
//! checksums  see snapshot_checksums.rs
//! ...        the files that the backend saved
//! ```

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::snapshot_checksums::{CHECKSUMS_FILE, Checksums, FileId};
use sandboxd_backend::{has_layers, is_inherited_layer};
use sandboxd_host::state_dir::DISK;
use sandboxd_model::{NamePin, RunSpec, Snapshot, SnapshotMetadata};

/// The format of a snapshot with a copy of the Run's disk. MicroVMs use it, and jails did in release 0.1.0.
pub const DISK_FORMAT: u32 = 1;
/// The format of a snapshot that is a stack of layers. It is the newest that this release knows.
pub const LAYERS_FORMAT: u32 = 2;
const METADATA_FILE: &str = "label";
const SPEC_FILE: &str = "spec";
const NAMES_FILE: &str = "names";

/// The space that each of a snapshot's files takes on the host's disk.
pub type FileSizes = HashMap<FileId, u64>;

pub fn load(dir: PathBuf) -> Result<Snapshot> {
    let metadata: SnapshotMetadata = read(&dir.join(METADATA_FILE))?;
    let spec = match metadata.format {
        DISK_FORMAT | LAYERS_FORMAT => {
            read(&dir.join(SPEC_FILE)).map_err(|error| format!("it is damaged: {}", error.root_cause()))
        }
        other => Err(format!(
            "it has format {other}, and this sandboxd knows only up to {LAYERS_FORMAT}; upgrade sandboxd"
        )),
    };
    Ok(Snapshot { metadata, spec, dir })
}

/// Returns the host names that the saved Run had looked up, with the addresses that it got for them.
pub fn read_host_names(dir: &Path) -> Result<Vec<NamePin>> {
    read(&dir.join(NAMES_FILE))
}

pub fn write_description(dir: &Path, spec: &RunSpec, names: &[NamePin]) -> Result<()> {
    fs::write(dir.join(SPEC_FILE), serde_json::to_vec(spec)?)?;
    Ok(fs::write(dir.join(NAMES_FILE), serde_json::to_vec(names)?)?)
}

/// Links the files that do not depend on a snapshot's format from `old_dir` into `dir`.
pub fn link_description(old_dir: &Path, dir: &Path) -> io::Result<()> {
    for entry in fs::read_dir(old_dir)? {
        let name = entry?.file_name();
        if ![METADATA_FILE, CHECKSUMS_FILE, DISK].iter().any(|replaced| name == *replaced) {
            fs::hard_link(old_dir.join(&name), dir.join(&name))?;
        }
    }
    Ok(())
}

/// Writes the checksums and the label, and syncs everything. Returns `metadata` with the format and the size.
pub fn complete(dir: &Path, metadata: SnapshotMetadata, checksums: &Checksums) -> Result<SnapshotMetadata> {
    checksums.write(dir)?;
    let mut bytes = 0;
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        if !is_inherited_layer(&entry.file_name().to_string_lossy()) || entry.metadata()?.nlink() == 1 {
            let file = File::open(entry.path())?;
            file.sync_all()?;
            bytes += file.metadata()?.blocks() * 512;
        }
    }
    let format = if has_layers(dir) { LAYERS_FORMAT } else { DISK_FORMAT };
    let metadata = SnapshotMetadata { format, bytes, ..metadata };
    fs::write(dir.join(METADATA_FILE), serde_json::to_vec(&metadata)?)?;
    [&dir.join(METADATA_FILE), dir].iter().try_for_each(|path| File::open(path)?.sync_all())?;
    Ok(metadata)
}

pub fn file_sizes(dir: &Path) -> io::Result<FileSizes> {
    fs::read_dir(dir)?.map(|entry| entry?.metadata().map(id_and_size)).collect()
}

/// Returns the sizes of the layers that the Run in `run_dir` has from a snapshot. If the Run is being
/// removed, some may be missing.
pub fn inherited_sizes(run_dir: &Path) -> FileSizes {
    let entries = fs::read_dir(run_dir).into_iter().flatten().flatten();
    let layers = entries.filter(|entry| is_inherited_layer(&entry.file_name().to_string_lossy()));
    layers.filter_map(|entry| entry.metadata().ok()).map(id_and_size).collect()
}

fn id_and_size(file: fs::Metadata) -> (FileId, u64) {
    ((file.dev(), file.ino()), file.blocks() * 512)
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let parse = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
    parse().with_context(|| format!("read {}", path.display()))
}
