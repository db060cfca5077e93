//! Reads and writes the library's links and records, which are JSON objects with the version of their format.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{if_found, sync};

const FORMAT: u32 = 2;
/// The name of a file while it is being written.
pub const UNFINISHED: &str = "next.new";

#[derive(Deserialize)]
struct Header {
    format: u32,
}

#[derive(Serialize)]
struct Versioned<T> {
    format: u32,
    #[serde(flatten)]
    content: T,
}

/// Reads a file whose content is the same in every format.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    read_with(path, |_, json| Ok(serde_json::from_slice(json)?))
}

/// Reads a file, and calls `parse` with its format and its bytes. Returns `None` if the file does not exist.
pub fn read_with<T>(path: &Path, parse: impl FnOnce(u32, &[u8]) -> Result<T>) -> Result<Option<T>> {
    let attempt = || {
        let Some(json) = if_found(fs::read(path))? else { return Ok(None) };
        let Header { format } = serde_json::from_slice(&json)?;
        ensure!(
            format <= FORMAT,
            "it has format {format}, and this sandboxd knows only {FORMAT}; upgrade it"
        );
        parse(format, &json).map(Some)
    };
    attempt().with_context(|| format!("read {}", path.display()))
}

/// Writes `content` to the file `name` in `dir`, atomically and durably. Nobody else may write in `dir`.
pub fn write(dir: &Path, name: &str, content: &impl Serialize) -> Result<()> {
    let unfinished = dir.join(UNFINISHED);
    let mut file = File::create(&unfinished)?;
    file.write_all(&serde_json::to_vec(&Versioned { format: FORMAT, content })?)?;
    file.sync_all()?;
    fs::rename(unfinished, dir.join(name))?;
    Ok(sync(dir)?)
}
