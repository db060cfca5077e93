//! Keeps an image's `ping` working without CAP_NET_RAW. `rootfs::enter` calls this after the pivot.
//!
//! Debian 12 and Ubuntu give `ping` the file capability `cap_net_raw=ep`. The kernel refuses to execute a
//! file whose effective capabilities are not all in the bounding set, and no Run has that one. `ping` does
//! not need it, because every user of a Run may open ping sockets.

use rustix::fs::{fgetxattr, fremovexattr};
use sandboxd_proto::marks;

use super::paths::{mark, open_regular_in_run};

const PATHS: [&str; 2] = ["/usr/bin/ping", "/bin/ping"];
const ATTRIBUTE: &str = "security.capability";
/// The bit in the attribute's first byte that makes the file's capabilities effective.
const EFFECTIVE: u8 = 1;

/// Removes the effective capabilities of the Run's `ping`. A failure is ignored, because it affects only that
/// program. It is expected for the host's /usr, which is read-only, and where capabilities have no effect.
pub fn make_executable() {
    for file in PATHS.iter().filter_map(|path| open_regular_in_run(path.as_ref()).ok()) {
        let mut value = [0; 24];
        if let Ok(length) = fgetxattr(&file, ATTRIBUTE, &mut value[..])
            && value[0] & EFFECTIVE != 0
            && fremovexattr(&file, ATTRIBUTE).is_ok()
        {
            mark(&file, marks::CAPABILITIES, marks::without_root_id(&value[..length]));
        }
    }
}
