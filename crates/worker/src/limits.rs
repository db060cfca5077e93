//! The limits of an image, and the errors for exceeding them. Both the worker and the daemon apply them.

use std::cell::Cell;
use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use sandboxd_host::image_ids::MAX_RECORDED_IDS;
use sandboxd_model::units::format_size;
use sandboxd_model::{Error, Reason, Result};
use sandboxd_parsers::image::bad_image;
use sandboxd_proto::ids::COMMON_IDS;

pub const SIZE_KEY: &str = "images.max_size";
pub const ENTRIES_KEY: &str = "images.max_entries";

/// The limits of a whole image, and how much of them it has used so far.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Limits {
    pub max_bytes: u64,
    pub max_entries: u64,
    pub used_bytes: u64,
    pub used_entries: u64,
}

/// Counts what one job adds to an image.
pub struct Meter {
    limits: Limits,
    pub bytes: Cell<u64>,
    pub entries: Cell<u64>,
}

impl Limits {
    pub fn new(max_bytes: u64, max_entries: u64) -> Self {
        Self { max_bytes, max_entries, used_bytes: 0, used_entries: 0 }
    }

    /// Returns the limits with this much more used. Fails if that exceeds them.
    pub fn spend(self, bytes: u64, entries: u64) -> Result<Self> {
        let used_bytes = self.used_bytes.saturating_add(bytes);
        let used_entries = self.used_entries.saturating_add(entries);
        if used_bytes > self.max_bytes {
            Err(too_large(SIZE_KEY, format_size(self.max_bytes)))
        } else if used_entries > self.max_entries {
            Err(too_large(ENTRIES_KEY, self.max_entries.to_string()))
        } else {
            Ok(Self { used_bytes, used_entries, ..self })
        }
    }
}

impl Meter {
    pub fn new(limits: Limits) -> Self {
        Self { limits, bytes: Cell::new(0), entries: Cell::new(0) }
    }

    pub fn count(&self, bytes: u64, entries: u64) -> Result<()> {
        self.bytes.set(self.bytes.get().saturating_add(bytes));
        self.entries.set(self.entries.get() + entries);
        self.limits.spend(self.bytes.get(), self.entries.get()).map(drop)
    }
}

/// Adds those of `ids` that not every Run has to `high_ids`. Fails if a jail could not map so many.
pub fn add_high_ids(high_ids: &mut BTreeSet<u32>, ids: impl IntoIterator<Item = u32>) -> Result<()> {
    high_ids.extend(ids.into_iter().filter(|id| (COMMON_IDS..u32::MAX).contains(id)));
    if high_ids.len() > MAX_RECORDED_IDS {
        return Err(bad_image(format!(
            "its files and its user have more than {MAX_RECORDED_IDS} different uids and gids above {}; \
             build it with fewer owners, for example with `tar --no-same-owner`",
            COMMON_IDS - 1
        )));
    }
    Ok(())
}

fn too_large(key: &'static str, limit: String) -> Error {
    let problem = format!("the image is over {key}, which is {limit}; the operator can raise that");
    Error::new(Reason::ImageTooLarge, problem).with("limit", key)
}
