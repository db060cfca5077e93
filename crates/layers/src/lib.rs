//! Makes, mounts and stacks read-only layers. Images, jails' snapshots and build steps are stacks of them.
//!
//! A layer is one read-only ext4 file, just large enough for its content. Its root folder holds an overlayfs
//! layer, with whiteouts, opaque folders and redirects. Stacks are ordered lowest first.
//!
//! - `mounts` keeps layers mounted, and `overlay` stacks them.
//! - `scratch` is a writable overlay, whose changes become a new layer.
//! - `seal` makes a layer from a folder. It uses `measure` and `copy`, which both `walk` the folder.
//! - `index` and `metacopy` deal with what is missing from the upper folder of a copy of a snapshot.
//!
//! Every function blocks. Every mount is detached, so nothing appears in the daemon's mount namespace.

mod attributes;
mod copy;
mod index;
mod measure;
mod metacopy;
mod mounts;
mod overlay;
mod scratch;
mod seal;
mod walk;

pub use self::copy::copy_into_overlay;
pub use self::index::copy_up_hard_links;
pub use self::metacopy::{Fill, has_metacopy};
pub use self::mounts::LayerMounts;
pub use self::overlay::{UPPER, merged_view};
pub use self::scratch::{Changes, Scratch};
pub use self::seal::{EditLayer, SealOptions, seal, seal_with};
pub use self::walk::{FileId, Step, file_id, is_out_of_space, open_folder, walk, was_changing};
