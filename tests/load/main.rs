//! Tests of the daemon under load, on the jail backend. Each uses the whole machine, so they run one at a
//! time.

mod bounds;
mod file_locks;
mod soak;
