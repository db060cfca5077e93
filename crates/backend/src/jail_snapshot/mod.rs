//! The files of a jail's snapshot, which is a stack of layers on top of its image.
//!
//! ```text
//! layer-1, layer-2, ...  hard links to the layers of the snapshots that the Run descends from, oldest first
//! disk                   the layer with the Run's own changes
//! layers                 the size of each of those files, one on each line
//! ```
//!
//! So each snapshot's folder is complete in itself. The folder of a copy has hard links to all of its
//! snapshot's layers, as `layer-N`, and an empty disk of its own.
//!
//! `stack` has the functions on these files, `save` makes them from a live jail, and `whole_disk` handles the
//! format of release 0.1.0.

mod save;
mod stack;
mod whole_disk;

pub use self::save::{FrozenJail, SealRequest};
pub use self::stack::{check_sizes, has_layers, inherit, is_inherited_layer, release_inherited};
pub use self::whole_disk::{convert_whole_disk, save_whole_disk};
