//! sandboxd gives each Run of an AI agent a disposable sandbox: a jail or a Firecracker microVM.
//!
//! This one binary is both the daemon (`sandboxd serve`) and its command-line client. `cli` has the commands,
//! and `daemon` puts the daemon together from the layers in `crates/`. `docs/architecture.md` describes the
//! design.

mod cli;
mod daemon;

fn main() {
    std::process::exit(cli::main());
}
