//! Loads the payload files and parses their headers. The corpus runner and the soak test both use this
//! module.

use std::fs;
use std::path::{Path, PathBuf};

use serde::Deserialize;

pub const PROBE: &str = include_str!("probe.py");

/// The TOML in a payload's first block of comments. README.md explains each key.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Header {
    pub confined: String,
    pub confined_as_root: Option<String>,
    pub confined_in_microvm: Option<String>,
    pub unconfined: String,
    pub ending: Option<String>,
    pub denial: Option<String>,
    #[serde(default)]
    pub only_reads: bool,
    pub cpus: Option<f64>,
    pub memory_mib: Option<i64>,
    pub disk_mib: Option<i64>,
    pub pids: Option<i64>,
    pub timeout_seconds: Option<u64>,
    pub landlock_abi: Option<i32>,
    pub allow_32_bit: Option<bool>,
    #[serde(default)]
    pub needs_core_limit: bool,
    #[serde(default)]
    pub truncated: bool,
    #[serde(default)]
    pub mounts: bool,
    #[serde(default)]
    pub writes_in_mount: bool,
    #[serde(default)]
    pub flood: bool,
    #[serde(default)]
    pub outlives: bool,
    #[serde(default)]
    pub optional: bool,
    #[serde(default)]
    pub entry: String,
    #[serde(default)]
    pub pinned: bool,
    pub network: Option<String>,
    #[serde(default)]
    pub other_tenant: bool,
    #[serde(default)]
    pub injects: bool,
}

pub struct Payload {
    /// The name of the payload's test, in the form `folder::file`.
    pub name: String,
    pub source: String,
    pub header: Header,
}

pub fn load_all() -> Vec<Payload> {
    let list = |dir: &Path| fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let corpus = std::env::var_os("SANDBOXD_CORPUS")
        .map_or(Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus"), PathBuf::from);
    let mut paths: Vec<_> = list(&corpus).flat_map(|folder| list(&folder)).collect();
    paths.retain(|path| path.extension().is_some_and(|extension| extension == "py"));
    paths.sort();
    assert!(!paths.is_empty(), "no payload is in {}", corpus.display());
    paths.iter().map(|path| load(path, path.strip_prefix(&corpus).unwrap())).collect()
}

fn load(path: &Path, name: &Path) -> Payload {
    let name = name.with_extension("").to_str().unwrap().replace('/', "::");
    let source = fs::read_to_string(path).unwrap();
    assert!(source.starts_with("\"\"\""), "{name} does not say what it attempts");
    let comments =
        source.lines().skip_while(|line| !line.starts_with('#')).map_while(|line| line.strip_prefix("# "));
    let header = toml::from_str(&comments.collect::<Vec<_>>().join("\n"))
        .unwrap_or_else(|error| panic!("{name}: {error}"));
    Payload { name, source, header }
}
