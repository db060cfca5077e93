//! The worker: a process without the daemon's privileges that unpacks, copies and packs the files of images.
//!
//! Each public function starts a worker for one job, and blocks until that process is gone. A job's file has
//! both its sides: the function that the daemon calls, and `work`, which runs in the worker.
//!
//! - The jobs: `decompress`, `unpack`, `index`, `pack`, `volumes` and `copy`.
//! - The process: `process` is the daemon's side, and `serve` is the worker's main function, which calls
//!   `confine`. `protocol` has what passes between them.
//! - Changing a root filesystem: `tree`, with `folder`, `metadata`, `normalize` and `limits`.

mod confine;
mod copy;
mod decompress;
mod folder;
mod index;
mod limits;
mod metadata;
mod normalize;
mod pack;
mod process;
mod protocol;
mod serve;
mod sys;
mod tree;
mod unpack;
mod volumes;

pub use self::confine::confine_to_sockets;
pub use self::copy::{Copied, CopySource, CopySpec, copy, hash_sources, make_folders};
pub use self::decompress::{Decompressed, decompress};
pub use self::index::{Part, index};
pub use self::limits::{Limits, add_high_ids};
pub use self::normalize::normalize;
pub use self::pack::pack;
pub use self::process::Check;
pub use self::protocol::COMMAND;
pub use self::serve::serve;
pub use self::sys::close_inherited_descriptors;
pub use self::unpack::{Unpack, Unpacked, unpack};
pub use self::volumes::make_volumes;
