//! The Landlock domain of a Run.
//!
//! The mount namespace already hides the host. Landlock holds where that does not: for a descriptor that
//! leads outside, for a host socket inside a mount, and against any change to the mounts.

use std::os::fd::BorrowedFd;
use std::os::unix::fs::MetadataExt;

use anyhow::{Result, bail};
use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, LandlockStatus, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreatedAttr, RulesetStatus, Scope,
};

/// Below this, Landlock forbids every rename into another folder.
const FLOOR: ABI = ABI::V2;
/// The newest that this code was written for. What a kernel has between the two is used, and reported.
const NEWEST: ABI = ABI::V9;
/// From here on, a Unix socket whose server is outside the domain can be refused.
pub const SOCKET_ABI: i32 = 9;

const OWN_PROGRAM: &str = "/proc/self/exe";

/// Returns the ABI version in force.
pub fn restrict<'a>(cgroup_dirs: impl Iterator<Item = BorrowedFd<'a>>) -> Result<i32> {
    let granted_nowhere = AccessFs::MakeChar | AccessFs::MakeBlock | AccessFs::ResolveUnix;
    let on_devices = AccessFs::from_all(NEWEST) & !granted_nowhere;
    let on_files = on_devices & !AccessFs::IoctlDev;

    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_all(FLOOR))?
        .set_compatibility(CompatLevel::BestEffort)
        .handle_access(AccessFs::from_all(NEWEST))?
        .scope(Scope::from_all(NEWEST))?
        .create()?
        .add_rule(PathBeneath::new(PathFd::new("/")?, on_files))?
        .add_rule(PathBeneath::new(PathFd::new("/dev")?, on_devices))?;
    for dir in cgroup_dirs {
        ruleset = ruleset.add_rule(PathBeneath::new(dir, on_files))?;
    }
    // File helpers run the agent's own program. A memory file needs no rule, and can have none.
    if std::fs::metadata(OWN_PROGRAM)?.nlink() > 0 {
        ruleset = ruleset
            .add_rule(PathBeneath::new(PathFd::new(OWN_PROGRAM)?, AccessFs::Execute | AccessFs::ReadFile))?;
    }
    let status = ruleset.restrict_self()?;
    match status.landlock {
        LandlockStatus::Available { effective_abi, .. } if status.ruleset != RulesetStatus::NotEnforced => {
            Ok(effective_abi.min(NEWEST) as i32)
        }
        other => bail!("the kernel did not enforce it ({other:?})"),
    }
}
