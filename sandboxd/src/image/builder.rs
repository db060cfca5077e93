//! Makes one ext4 file of an image's layers. Each is unpacked as it comes, and all count only if every digest is right.

use std::fs::Permissions;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Context;

use super::blob::{Hashed, Watched};
use super::compression::{BUFFER_BYTES, decompress};
use super::job::{Job, Meter, Metered, Progress};
use super::oci::{Layer, Source};
use super::tree::Tree;
use super::unreadable;
use crate::host::disk::{BYTES_PER_INODE, Formatter};
use crate::host::loop_mount::MountedDisk;
use crate::model::units::MIB;
use crate::model::{Reason, Result};

pub fn build(job: &Job, source: &impl Source, layers: &[Layer], path: &Path) -> anyhow::Result<()> {
    let total_bytes = layers.iter().fold(0, |sum, layer| layer.size.saturating_add(sum));
    job.check_size(total_bytes)?;
    job.progress.send_replace(Progress { done_bytes: 0, total_bytes });

    // It is sparse, so it can have room for the most that the limits allow.
    let room = job.limits.max_size * 17 / 16 + job.limits.max_entries * BYTES_PER_INODE * 2 + 64 * MIB;
    let file =
        Formatter::default().create(path, room.next_multiple_of(MIB)).context("make the image's disk")?;
    let (disk, meter) = (MountedDisk::thrifty(&file)?, job.meter());
    let mut tree = Tree::new(disk.open_root()?, &meter)?;
    let added =
        layers.iter().try_for_each(|layer| add(job, &meter, source.open(&layer.place)?, layer, &mut tree));
    added.inspect_err(|_| disk.discard_writes())?;
    disk.seal().context("write the image's disk")?;
    // Every VMM reads it. The folder keeps everyone else out.
    file.set_permissions(Permissions::from_mode(0o444))?;
    Ok(file.sync_all()?)
}

fn add(job: &Job, meter: &Meter, source: impl Read, layer: &Layer, tree: &mut Tree) -> Result<()> {
    // A decompressor would pass off a broken connection as damage.
    let mut fault = None;
    let watch = |outcome: io::Result<usize>| {
        let count = job.check_wanted().and(outcome.map_err(unreadable));
        let count = count.map_err(|error| io::Error::other(fault.insert(error).clone()))?;
        job.progress.send_modify(|progress| progress.done_bytes += count as u64);
        Ok(count)
    };
    let mut packed = Hashed::new(Watched(source.take(layer.size), watch));
    let unpacked = decompress(&mut packed).map_err(unreadable).and_then(|stream| {
        let mut stream = Hashed::new(Metered(stream, meter));
        tree.add_layer(BufReader::with_capacity(BUFFER_BYTES, &mut stream))?;
        stream.finish("an unpacked layer", layer.diff_id).map(drop)
    });
    let outcome = match unpacked {
        Err(error) if error.reason != Reason::BadImage || layer.place.digest().is_none() => Err(error),
        // If it was changed on its way, that is the cause to name.
        unpacked => packed.finish("a layer", layer.place.digest()).and(unpacked),
    };
    fault.map_or(outcome, Err)
}
