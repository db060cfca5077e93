//! What a restore cannot change about a guest, and what that takes of the host. docs/microvm.md gives the sums.

use std::fmt;

use crate::backend::with_room_for_agent;
use crate::model::units::MIB;
use crate::model::{Allowance, Caps};

/// A guest's RAM is sized for this many running calls or for the most that it can have, so that caps on
/// processes do not each need a template.
const USUAL_CALLS: u64 = 256;
const MOST_CALLS: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Shape {
    pub vcpus: u32,
    /// The workload's cap.
    pub memory: u64,
    pub ram: u64,
    pub disk: u64,
}

impl Shape {
    pub fn of(caps: &Caps) -> Self {
        let pids = if caps.pids <= USUAL_CALLS { USUAL_CALLS } else { MOST_CALLS };
        let jail = with_room_for_agent(&Caps { pids, ..*caps }).memory;
        // The kernel's image, and its record of each page.
        let kernel = 64 * MIB + caps.memory / 32;
        Self {
            vcpus: caps.cpus.ceil() as u32,
            memory: caps.memory,
            ram: (jail + kernel).next_multiple_of(2 * MIB),
            disk: caps.disk,
        }
    }

    /// For the VMM and the guest together. They hold whatever becomes of the guest's kernel.
    pub fn host_caps(&self, cpus: f64) -> Caps {
        // The VMM's own copy and heap, a buffer for each connection, and the page tables of the guest's RAM.
        let vmm = 128 * MIB + self.ram / 128;
        Caps { cpus: cpus + 0.25, memory: self.ram + vmm, pids: u64::from(self.vcpus) + 16, disk: self.disk }
    }
}

/// A guest comes to use all its RAM for caches, and the copies of its mounts may take as much as its disk.
pub fn share_of_host(granted: &Allowance) -> Caps {
    let drives = if granted.mounts.is_empty() { 1 } else { 2 };
    Caps { memory: Shape::of(&granted.caps).ram, disk: granted.caps.disk * drives, ..granted.caps }
}

impl fmt::Display for Shape {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}cpu-{}of{}-disk{}", self.vcpus, self.memory, self.ram, self.disk)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DEFAULT: Caps = Caps { cpus: 1.0, memory: 512 * MIB, disk: 1024 * MIB, pids: 256 };

    #[test]
    fn the_default_profile_has_the_documented_overhead() {
        let shape = Shape::of(&DEFAULT);
        assert_eq!((shape.ram / MIB, shape.host_caps(1.0).memory / MIB), (912, 1047));
    }

    #[test]
    fn a_share_of_a_cpu_and_fewer_processes_need_no_other_template() {
        assert_eq!(Shape::of(&Caps { cpus: 0.1, pids: 3, ..DEFAULT }), Shape::of(&DEFAULT));
        assert_eq!(Shape::of(&Caps { cpus: 1.01, ..DEFAULT }).vcpus, 2);
    }
}
