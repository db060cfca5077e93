//! The contract suite, which checks what a client can rely on, through gRPC and the CLI against a real
//! daemon.
//!
//! Each module covers one feature, and uses the test harness in `tests/src`. Each test starts its own daemon.
//! When that `Daemon` is dropped, it asserts that nothing is left on the host. `make test-contract` runs the
//! suite, and `SANDBOXD_TEST_BACKEND` selects the backend. Hostile payloads are in `tests/corpus` instead.

mod access;
mod bad_input;
mod bounds;
mod builds;
mod calls;
mod cli;
mod code;
mod egress;
mod endings;
mod files;
mod forks;
mod gate;
mod host_ports;
mod images;
mod kernel_pools;
mod machine;
mod mcp;
mod mounts;
mod networks;
mod packages;
mod pause;
mod pools;
mod ports;
mod programs;
mod recovery;
mod release_state;
mod restarts;
mod reuse;
mod rlimits;
mod runs;
mod secrets;
mod sessions;
mod settings;
mod snapshot_files;
mod snapshots;
mod stopped_deadlines;
mod streams;
mod transfers;
mod unread;
mod volumes;
