//! Names, lists, checks and links the layer files in the folder of a snapshot or of its copy.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::check_size;
use sandboxd_host::state_dir::DISK;
use sandboxd_layers::LayerMounts;
use sandboxd_model::unusable_snapshot;

const SIZES_FILE: &str = "layers";
const INHERITED_PREFIX: &str = "layer-";

/// Returns whether the snapshot in `dir` is a stack of layers, as opposed to a whole disk.
pub fn has_layers(dir: &Path) -> bool {
    dir.join(SIZES_FILE).exists()
}

/// Returns whether a snapshot's file with this name came from an earlier snapshot.
pub fn is_inherited_layer(name: &str) -> bool {
    name.starts_with(INHERITED_PREFIX)
}

/// Returns the name of the inherited layer that has `index` others beneath it.
pub fn inherited_name(index: usize) -> String {
    format!("{INHERITED_PREFIX}{}", index + 1)
}

/// Returns the paths of the inherited layers in `dir`, lowest first.
pub fn inherited_paths(dir: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    while dir.join(inherited_name(paths.len())).try_exists()? {
        paths.push(dir.join(inherited_name(paths.len())));
    }
    Ok(paths)
}

/// Records the sizes of the layers in `dir`, which makes it a snapshot of layers.
pub fn write_sizes(dir: &Path) -> io::Result<()> {
    let paths = inherited_paths(dir)?.into_iter().chain([dir.join(DISK)]);
    let lines = paths.map(|path| Ok(format!("{}\n", path.metadata()?.len())));
    fs::write(dir.join(SIZES_FILE), lines.collect::<io::Result<String>>()?)
}

/// Returns the name and the size of each of a snapshot's layers, lowest first.
fn read_sizes(dir: &Path) -> Result<Vec<(String, u64)>> {
    let text = fs::read_to_string(dir.join(SIZES_FILE)).unwrap_or_default();
    let sizes = text.lines().map(str::parse).collect::<Result<Vec<u64>, _>>().ok();
    let sizes = sizes.filter(|sizes| !sizes.is_empty()).ok_or_else(|| {
        unusable_snapshot("it is damaged: its list of layers cannot be read; restore it or remove it")
    })?;
    Ok((0..sizes.len() - 1).map(inherited_name).chain([DISK.into()]).zip(sizes).collect())
}

/// Refuses a snapshot if one of its layers is missing or truncated.
pub fn check_sizes(dir: &Path) -> Result<()> {
    read_sizes(dir)?.iter().try_for_each(|(name, size)| check_size(dir, name, *size))
}

/// Links the layers of `snapshot` into the folder of its copy, and returns a mount of each, lowest first.
pub fn inherit(snapshot: &Path, run_dir: &Path, mounts: &LayerMounts) -> Result<Vec<OwnedFd>> {
    let link_and_mount = |(index, (name, _)): (usize, (String, u64))| {
        let link = run_dir.join(inherited_name(index));
        fs::hard_link(snapshot.join(&name), &link).with_context(|| format!("link the snapshot's {name}"))?;
        mounts.mount(File::open(link)?).with_context(|| format!("mount the snapshot's {name}"))
    };
    read_sizes(snapshot)?.into_iter().enumerate().map(link_and_mount).collect()
}

/// Removes a dead copy's links, and frees the layers that only it had. The removal of the Run's folder deals
/// with any link that is left.
pub fn release_inherited(run_dir: &Path, mounts: &LayerMounts) {
    let paths = inherited_paths(run_dir).unwrap_or_default();
    if paths.iter().filter(|path| fs::remove_file(path).is_ok()).count() > 0 {
        mounts.evict_deleted();
    }
}
