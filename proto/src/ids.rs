//! The uids and gids that exist in a Run, and their translation to the host's ids.
//!
//! The daemon builds a jail's [`IdMap`], and a microVM's init builds its guest's. The agent writes the map to
//! the Run's user namespace. Uids and gids use the same map.

use crate::agent::{IdMap, IdRange};

/// Every Run has the ids below this number.
pub const COMMON_IDS: u32 = 1 << 18;

/// Parses a uid or a gid. The highest number is not an id, because system calls take it to mean "no change".
pub fn parse_id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

impl IdMap {
    /// Parses the format of `/proc/PID/uid_map`.
    pub fn parse(text: &str) -> Self {
        let range = |line: &str| {
            let mut numbers = line.split_whitespace().map_while(|number| number.parse().ok());
            Some(IdRange { first: numbers.next()?, host_first: numbers.next()?, count: numbers.next()? })
        };
        Self { ranges: text.lines().filter_map(range).collect() }
    }

    /// Returns the map in the format of `/proc/PID/uid_map`.
    pub fn to_text(&self) -> String {
        let line = |IdRange { first, host_first, count }: &IdRange| format!("{first} {host_first} {count}\n");
        self.ranges.iter().map(line).collect()
    }

    /// Returns the host's id for an id in the Run, or `None` if the Run does not have that id.
    pub fn to_host(&self, id: u32) -> Option<u32> {
        self.ranges.iter().find_map(|range| {
            let offset = id.checked_sub(range.first).filter(|offset| *offset < range.count)?;
            Some(range.host_first + offset)
        })
    }

    /// Returns the Run's id for an id on the host, or `None` if the Run does not have that id.
    pub fn to_run(&self, id: u32) -> Option<u32> {
        self.ranges.iter().find_map(|range| {
            let offset = id.checked_sub(range.host_first).filter(|offset| *offset < range.count)?;
            Some(range.first + offset)
        })
    }
}
