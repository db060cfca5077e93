//! Builds the drive that holds a microVM's mounts.
//!
//! A guest cannot share folders with the host, so it gets copies of the mounts' sources on a read-only drive,
//! which has the same size as the Run's disk. `Microvms` calls this before it starts the VMM.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;

use anyhow::{Context, Result};
use rustix::io::Errno;

use super::BuildInputs;
use crate::host_context::HostContext;
use sandboxd_host::loop_mount::MountedDisk;
use sandboxd_host::state_dir::COPIES;
use sandboxd_host::tree_copy;
use sandboxd_model::units::format_size;
use sandboxd_model::{Error, clip};

/// Returns the drive, or `None` if the Run has no mounts, and a caveat for each copy that is incomplete.
pub fn make_drive(host: &HostContext, inputs: &BuildInputs) -> Result<(Option<File>, Vec<String>)> {
    if inputs.spec.granted.mounts.is_empty() {
        return Ok((None, Vec::new()));
    } else if let Some(snapshot) = &inputs.snapshot {
        // The saved guest already has the snapshot's drive mounted, so it must get the same drive again.
        fs::hard_link(snapshot.join(COPIES), host.state.copies(&inputs.id))?;
        return Ok((Some(File::open(host.state.copies(&inputs.id))?), Vec::new()));
    }
    let file = host
        .formatter
        .create(&host.state.copies(&inputs.id), inputs.shape.disk)
        .context("make a drive for mounts")?;
    // It is safe for the host to mount this drive, because no guest has seen it yet and none will ever write
    // to it.
    let drive = MountedDisk::new(&file)?;
    let mut caveats = Vec::new();
    for (index, (source, mount)) in inputs.mount_sources.iter().zip(&inputs.spec.granted.mounts).enumerate() {
        let skipped = tree_copy::copy_as_owner(source, &drive.mount, &index.to_string()).map_err(|error| {
            drive.discard_writes();
            let problem = match Errno::from_io_error(&error) {
                Some(Errno::NOSPC | Errno::FBIG) => format!(
                    "a microVM gets copies, and they do not fit in its disk cap of {}; raise that or mount less",
                    format_size(inputs.shape.disk)
                ),
                _ => format!("the source {:?} cannot be copied: {}", mount.source, clip(&error.to_string(), 300)),
            };
            Error::invalid("mounts", problem)
        })?;
        if skipped > 0 {
            let target = clip(&mount.target.to_string_lossy(), 200);
            let why = "are special files, or that its owner cannot read";
            caveats.push(format!("the copy at {target} lacks {skipped} entries that {why}"));
        }
    }
    drive.finish().context("write the copies of the mounts")?;
    file.set_permissions(Permissions::from_mode(0o444))?;
    Ok((Some(file), caveats))
}
