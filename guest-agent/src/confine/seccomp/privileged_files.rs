//! The rules that keep setuid files, setgid files and device nodes out of writable mounts.
//!
//! Files in a writable mount belong to the folder's owner and end up on the host, where the mount's `nosuid`
//! and `nodev` do not apply. A filter cannot see paths, so these rules apply to every file of a Run that has
//! a writable mount.

use super::rule::{Rule, has_bits, masked_is};

/// Matches the system calls that ask for a setuid or setgid bit, which [`crate::setid`] emulates. `mkdir`
/// needs no rule, because the kernel ignores both bits in its mode.
pub fn privileged_modes() -> Vec<Rule> {
    let mut rules = Vec::new();
    for bit in [libc::S_ISUID, libc::S_ISGID] {
        let mode_arguments = [
            ("chmod", 1),
            ("fchmod", 1),
            ("fchmodat", 2),
            ("fchmodat2", 2),
            ("creat", 1),
            ("mknod", 1),
            ("mknodat", 2),
        ];
        rules.extend(mode_arguments.map(|(name, mode)| (name, vec![has_bits(mode, bit)])));
        // The mode argument of `open` is meaningful only when a file is created. Otherwise that register may
        // hold any value.
        for creates in [libc::O_CREAT, libc::O_TMPFILE] {
            let open = |name, flags| (name, vec![has_bits(flags, creates as u32), has_bits(flags + 1, bit)]);
            rules.extend([open("open", 1), open("openat", 2)]);
        }
    }
    rules
}

/// Matches the creation of device nodes, which is refused.
pub fn device_nodes() -> Vec<Rule> {
    // A whiteout is a character device that can be created without any capability. Block devices get no rule,
    // because creating one needs CAP_MKNOD, which no process in a Run has.
    let character_device = |mode| masked_is(mode, libc::S_IFMT, libc::S_IFCHR);
    vec![
        ("mknod", vec![character_device(1)]),
        ("mknodat", vec![character_device(2)]),
        ("renameat2", vec![has_bits(4, libc::RENAME_WHITEOUT)]),
    ]
}
