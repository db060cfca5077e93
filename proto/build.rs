//! Generates the Rust code for the protos, and the descriptor set for gRPC reflection. It uses the pure-Rust
//! compiler `protox`, so that a build needs no `protoc`.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;

const PUBLIC: &[&str] = &[
    "sandboxd/v1/approval.proto",
    "sandboxd/v1/audit.proto",
    "sandboxd/v1/call.proto",
    "sandboxd/v1/code.proto",
    "sandboxd/v1/egress.proto",
    "sandboxd/v1/file.proto",
    "sandboxd/v1/host.proto",
    "sandboxd/v1/image.proto",
    "sandboxd/v1/mcp.proto",
    "sandboxd/v1/port.proto",
    "sandboxd/v1/run.proto",
    "sandboxd/v1/snapshot.proto",
];
const PRIVATE: &[&str] = &["sandboxd/agent/v1/agent.proto", "sandboxd/agent/v1/boot.proto"];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=sandboxd");
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("public.binpb"), protox::compile(PUBLIC, ["."])?.encode_to_vec())?;

    let mut config = prost_build::Config::new();
    config.bytes(["."]).btree_map(["."]);
    #[cfg(feature = "grpc")]
    config.service_generator(tonic_prost_build::configure().service_generator());
    config.compile_fds(protox::compile([PUBLIC, PRIVATE].concat(), ["."])?)?;
    Ok(())
}
