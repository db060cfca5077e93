//! Receives the archives for a template's COPY steps, which the SDKs upload before they start the build.
//!
//! The SDKs send no key with an upload, so its URL is signed. An archive is a temporary file without a name,
//! which disappears when the endpoint drops it or ends.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use axum::Json;
use axum::body::Body;
use axum::extract::Path;
use futures_util::StreamExt;
use http::{StatusCode, Uri};
use sandboxd_model::{is_safe_name, lock, unix_seconds};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::control::RequestContext;
use crate::error::{Error, Result};
use crate::key::{Key, find_key};

const MAX_BYTES_PER_KEY: usize = 4 << 30;
/// Each archive counts as at least this much, which bounds the number of open files.
const MIN_ARCHIVE_BYTES: u32 = 1 << 20;
/// How long a URL is valid, and how long an archive waits for its build.
const LIFETIME: Duration = Duration::from_secs(3600);

pub struct Uploads {
    by_hash: Mutex<HashMap<String, (Instant, Arc<Archive>)>>,
    /// One permit for each byte that the key may still upload.
    space: Arc<Semaphore>,
}

pub struct Archive {
    pub file: File,
    _space: OwnedSemaphorePermit,
}

impl Default for Uploads {
    fn default() -> Self {
        Self { by_hash: Mutex::default(), space: Semaphore::new(MAX_BYTES_PER_KEY).into() }
    }
}

impl Uploads {
    /// Returns an archive, and keeps it for another [`LIFETIME`].
    pub fn get(&self, hash: &str) -> Option<Arc<Archive>> {
        let mut by_hash = lock(&self.by_hash);
        let (last_use, archive) = by_hash.get_mut(hash)?;
        *last_use = Instant::now();
        Some(archive.clone())
    }

    /// Deletes an archive once it has been unused for [`LIFETIME`].
    async fn expire(&self, hash: &str) {
        loop {
            tokio::time::sleep(LIFETIME).await;
            let mut by_hash = lock(&self.by_hash);
            if by_hash.get(hash).is_none_or(|(last_use, _)| last_use.elapsed() >= LIFETIME) {
                by_hash.remove(hash);
                return;
            }
        }
    }

    /// Takes space for an upload. If there is none, the archives that were used longest ago are deleted.
    fn reserve(&self, bytes: u32) -> Result<OwnedSemaphorePermit> {
        loop {
            if let Ok(space) = self.space.clone().try_acquire_many_owned(bytes) {
                return Ok(space);
            }
            let mut by_hash = lock(&self.by_hash);
            let oldest = by_hash.iter().min_by_key(|(_, (last_use, _))| *last_use).map(|it| it.0.clone());
            let full =
                || Error::new(StatusCode::PAYLOAD_TOO_LARGE, "a key's uploads can have 4 GiB together");
            by_hash.remove(&oldest.ok_or_else(full)?);
        }
    }
}

/// The parts of the path `/uploads/HASH/EXPIRY/SIGNATURE`.
pub struct UploadUrl {
    hash: String,
    expiry: i64,
    signature: String,
}

impl UploadUrl {
    pub fn of(uri: &Uri) -> Option<Self> {
        let [hash, expiry, signature] = Vec::from_iter(uri.path().strip_prefix("/uploads/")?.split('/'))[..]
        else {
            return None;
        };
        Some(Self { hash: hash.into(), expiry: expiry.parse().ok()?, signature: signature.into() })
    }

    pub fn signer<'a>(&self, keys: &'a [Arc<Key>]) -> Result<&'a Arc<Key>> {
        find_key(keys, &self.signature, |key| key.sign(&unsigned_path(&self.hash, self.expiry)))
            .filter(|_| self.expiry >= unix_seconds(SystemTime::now()))
            .ok_or_else(|| Error::unauthenticated("the upload's URL is invalid or has expired"))
    }
}

fn unsigned_path(hash: &str, expiry: i64) -> String {
    format!("/uploads/{hash}/{expiry}")
}

pub async fn link(
    context: RequestContext,
    Path((_, hash)): Path<(String, String)>,
) -> Result<(StatusCode, Json<Value>)> {
    super::builds::check_may_build(&context.key).await?;
    if !is_safe_name(&hash, 128) {
        return Err(Error::invalid("the hash of the files is malformed"));
    }
    let path = unsigned_path(&hash, unix_seconds(SystemTime::now() + LIFETIME));
    let url = format!("{}{path}/{}", context.base_url, context.key.sign(&path));
    let is_present = context.key.templates.uploads.get(&hash).is_some();
    Ok((StatusCode::CREATED, Json(json!({"present": is_present, "url": url}))))
}

pub async fn receive(key: &Arc<Key>, UploadUrl { hash, .. }: UploadUrl, body: Body) -> Result<()> {
    let uploads = &key.templates.uploads;
    let mut space = uploads.reserve(MIN_ARCHIVE_BYTES)?;
    let mut file = tokio::fs::File::from_std(tempfile::tempfile()?);
    let mut chunks = body.into_data_stream();
    while let Some(chunk) = chunks.next().await {
        let chunk = chunk.map_err(|error| Error::invalid(format!("the upload broke off: {error}")))?;
        space.merge(uploads.reserve(chunk.len() as u32)?);
        file.write_all(&chunk).await?;
    }
    file.flush().await?;
    let archive = Archive { file: file.into_std().await, _space: space };
    if lock(&uploads.by_hash).insert(hash.clone(), (Instant::now(), archive.into())).is_none() {
        let key = key.clone();
        tokio::spawn(async move { key.templates.uploads.expire(&hash).await });
    }
    Ok(())
}
