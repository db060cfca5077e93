//! The two files that hold API keys: a team's key file, and the file with a generated key.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use sandboxd_http_server::secret_file::{read_or_create, read_private};
use sandboxd_model::clip;
use serde::Deserialize;

use crate::key::{KEY_PREFIX, hex};

const MAX_NAME_BYTES: usize = 32;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KeyFile {
    keys: BTreeMap<String, KeyEntry>,
}

/// One API key, with the caller and the profile that it stands for.
#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyEntry {
    /// The name of the key's table in the key file. A key from elsewhere has none.
    #[serde(skip)]
    pub name: Option<String>,
    pub key: String,
    pub profile: Option<String>,
    pub token_file: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub private_key: Option<PathBuf>,
}

pub fn read_key_file(path: &Path) -> Result<Vec<KeyEntry>> {
    let folder = path.parent().unwrap_or(path);
    parse(&read_private(path)?, folder).with_context(|| format!("the key file {}", path.display()))
}

fn parse(text: &str, folder: &Path) -> Result<Vec<KeyEntry>> {
    // The library's own message would quote the faulty line, which may hold a key.
    let file: KeyFile = toml::from_str(text).map_err(|error| {
        let offset = error.span().unwrap_or_default().start;
        let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
        let has_key = error.message().contains(KEY_PREFIX);
        anyhow!(
            "line {line}: {}",
            if has_key { "a key belongs in [keys.NAME] as `key`" } else { error.message() }
        )
    })?;
    ensure!(!file.keys.is_empty(), "it has no [keys.NAME] table");
    let mut names_by_key = HashMap::new();
    let check = |(name, mut entry): (String, KeyEntry)| {
        let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_valid = name.split('-').all(|part| !part.is_empty() && part.chars().all(is_plain));
        ensure!(
            is_valid && name.len() <= MAX_NAME_BYTES,
            "\"{}\" cannot be a name; use up to {MAX_NAME_BYTES} lower-case letters, digits and hyphens",
            clip(&name, 12)
        );
        if let Some(other) = names_by_key.insert(entry.key.clone(), name.clone()) {
            bail!("{other} and {name} have the same key");
        }
        ensure!(
            entry.certificate.is_some() == entry.private_key.is_some(),
            "{name} needs both `certificate` and `private_key`, or neither"
        );
        let paths = [&mut entry.token_file, &mut entry.certificate, &mut entry.private_key];
        paths.into_iter().flatten().for_each(|path| *path = folder.join(&path));
        Ok(KeyEntry { name: Some(name), ..entry })
    };
    file.keys.into_iter().map(check).collect()
}

/// Returns the key in the file at `path`, which is first created with a random key if it does not exist.
pub fn read_or_generate_key(path: &Path) -> Result<String> {
    let new_key = format!("{KEY_PREFIX}{}", hex(&rand::random::<[u8; 20]>()));
    read_or_create(path, &new_key).context("E2B_API_KEY is not set, so the endpoint needs a key of its own")
}
