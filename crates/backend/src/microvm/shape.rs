//! Computes the size of a guest from a Run's caps, and what such a guest takes from the host.
//!
//! docs/microvm.md explains the formulas.

use std::fmt;

use crate::with_room_for_agent;
use sandboxd_model::units::MIB;
use sandboxd_model::{Allowance, Caps, RunSpec};

/// A guest's RAM is sized for one of two numbers of running calls: this one, or [`MAX_CALLS`] if the Run's
/// cap on processes is higher. With only two sizes, each different cap does not need its own template.
const TYPICAL_CALLS: u64 = 256;
const MAX_CALLS: u64 = 512;

/// The properties of a guest that a restore cannot change. Each shape needs its own template.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub vcpus: u32,
    /// The workload's memory cap, in bytes.
    pub memory: u64,
    /// The guest's RAM in bytes, which is `memory` plus room for the agent and the guest's kernel.
    pub ram: u64,
    /// The size of the Run's disk, in bytes.
    pub disk: u64,
    /// Whether the guest's seccomp filters and its root filesystem are built for 32-bit programs.
    pub allow_32_bit: bool,
}

impl Shape {
    pub fn for_run(spec: &RunSpec) -> Self {
        Self { allow_32_bit: spec.allow_32_bit, ..Self::for_caps(&spec.granted.caps) }
    }

    /// Returns the shape of a guest without 32-bit programs. That setting affects none of the sizes.
    pub fn for_caps(caps: &Caps) -> Self {
        let pids = if caps.pids <= TYPICAL_CALLS { TYPICAL_CALLS } else { MAX_CALLS };
        let jail = with_room_for_agent(&Caps { pids, ..*caps }).memory;
        // This covers the kernel's image and its bookkeeping for each page.
        let kernel = 64 * MIB + caps.memory / 32;
        Self {
            vcpus: caps.cpus.ceil() as u32,
            memory: caps.memory,
            ram: (jail + kernel).next_multiple_of(2 * MIB),
            disk: caps.disk,
            allow_32_bit: false,
        }
    }

    /// Returns the caps of the host cgroup that holds the VMM and its guest. The host enforces them even if
    /// the guest's kernel is compromised.
    pub fn host_caps(&self, cpus: f64) -> Caps {
        // This covers the VMM's executable and heap, a buffer for each connection, and the page tables for
        // the RAM.
        let vmm = 128 * MIB + self.ram / 128;
        Caps { cpus: cpus + 0.25, memory: self.ram + vmm, pids: u64::from(self.vcpus) + 16, disk: self.disk }
    }
}

/// Returns what a microVM counts for against the host's capacity. A guest eventually fills all of its RAM
/// with caches, and the drive with the copies of its mounts may take as much space as its disk.
pub fn host_reservation(granted: &Allowance) -> Caps {
    let drives = if granted.mounts.is_empty() { 1 } else { 2 };
    Caps { memory: Shape::for_caps(&granted.caps).ram, disk: granted.caps.disk * drives, ..granted.caps }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let suffix = if self.allow_32_bit { "-32bit" } else { "" };
        write!(formatter, "{}cpu-{}of{}-disk{}{suffix}", self.vcpus, self.memory, self.ram, self.disk)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEFAULT: Caps = Caps { cpus: 1.0, memory: 512 * MIB, disk: 1024 * MIB, pids: 256 };

    #[test]
    fn the_default_profile_has_the_documented_overhead() {
        let shape = Shape::for_caps(&DEFAULT);
        assert_eq!((shape.ram / MIB, shape.host_caps(1.0).memory / MIB), (912, 1047));
    }

    #[test]
    fn a_share_of_a_cpu_and_fewer_processes_need_no_other_template() {
        assert_eq!(Shape::for_caps(&Caps { cpus: 0.1, pids: 3, ..DEFAULT }), Shape::for_caps(&DEFAULT));
        assert_eq!(Shape::for_caps(&Caps { cpus: 1.01, ..DEFAULT }).vcpus, 2);
    }
}
