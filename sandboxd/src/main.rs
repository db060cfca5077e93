//! sandboxd gives each Run of an AI agent a disposable sandbox: a jail or a Firecracker microVM.
//!
//! This one binary is both the daemon (`sandboxd serve`) and its command-line client. The modules are layers,
//! and imports point one way:
//!
//! ```text
//! cli → daemon → api → gate → mcp → run → {backend → image, egress} → host
//! ```
//!
//! `store`, `audit`, `config`, `model` and `monitoring` are support modules that the layers share.
//! `docs/architecture.md` describes the design.

mod api;
mod audit;
mod backend;
mod cli;
mod config;
mod daemon;
mod egress;
mod gate;
mod host;
mod image;
mod mcp;
mod model;
mod monitoring;
mod run;
mod store;

fn main() {
    std::process::exit(cli::main());
}
