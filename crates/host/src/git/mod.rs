//! Keeps a Run from using a writable mount to make the host's git execute something, such as a planted hook.
//!
//! Before the Run starts, [`GitScan`] finds the repositories that its mounts touch. It decides which paths
//! the agent must make read-only, and which folders it must keep from being renamed. A Run can still make new
//! repositories, and in a mount that allows commits it can add files to existing ones. So once the Run is
//! dead, [`Baseline::quarantine`] renames whatever git would execute that was not there before.
//!
//! The `backend` crate calls both steps, which are in `scan` and `quarantine`. `tree` walks a mount safely,
//! `host_files` reads files by their host paths, `config` and `index` parse git's files, and `names`
//! recognizes the spellings of `.git`.

pub mod config;
mod host_files;
pub mod index;
pub mod names;
mod quarantine;
mod scan;
mod tree;

pub use self::quarantine::Baseline;
pub use self::scan::{GitScan, Protection};
pub use self::tree::MountTree;
