//! A microVM's mounts: copies of their sources, on a drive of the size of the Run's disk.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use rustix::io::Errno;

use super::Order;
use crate::backend::site::Site;
use crate::host::loop_mount::MountedDisk;
use crate::host::state_dir::COPIES;
use crate::host::tree_copy;
use crate::model::units::format_size;
use crate::model::{Error, clip};

/// Returns the drive, unless there are no mounts, and caveats for the Run.
pub fn make(site: &Site, order: &Order) -> Result<(Option<File>, Vec<String>)> {
    if order.spec.granted.mounts.is_empty() {
        return Ok((None, Vec::new()));
    } else if let Some(snapshot) = &order.snapshot {
        // The guest has them mounted already.
        fs::hard_link(snapshot.join(COPIES), site.state.copies(&order.id))?;
        return Ok((Some(File::open(site.state.copies(&order.id))?), Vec::new()));
    }
    let file = site
        .formatter
        .create(&site.state.copies(&order.id), order.shape.disk)
        .context("make a drive for mounts")?;
    // The host may mount it: no guest has seen it yet, and none will ever write to it.
    let drive = MountedDisk::new(&file)?;
    let mut caveats = Vec::new();
    for (index, (source, mount)) in order.mount_sources.iter().zip(&order.spec.granted.mounts).enumerate() {
        let left_out = tree_copy::copy_as_owner(source, &drive.mount, &index.to_string()).map_err(|error| {
            drive.discard_writes();
            let problem = match Errno::from_io_error(&error) {
                Some(Errno::NOSPC | Errno::FBIG) => format!(
                    "a microVM gets copies, and they do not fit in its disk cap of {}; raise that or mount less",
                    format_size(order.shape.disk)
                ),
                _ => format!("the source {:?} cannot be copied: {}", mount.source, clip(&error.to_string(), 300)),
            };
            Error::invalid("mounts", problem)
        })?;
        if left_out > 0 {
            let (target, why) =
                (clip(&mount.target.to_string_lossy(), 200), "are special, or closed to its owner");
            caveats.push(format!("the copy at {target} lacks {left_out} entries that {why}"));
        }
    }
    drive.finish().context("write the copies of the mounts")?;
    file.set_permissions(Permissions::from_mode(0o444))?;
    Ok((Some(file), caveats))
}
