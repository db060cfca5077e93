//! sandboxd gives each Run of an AI agent a disposable sandbox.
//!
//! Imports point one way: `cli → daemon → api → gate → mcp → run → {backend → image, egress} → host`. `store`, `audit`,
//! `config` and `model` are leaves.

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
