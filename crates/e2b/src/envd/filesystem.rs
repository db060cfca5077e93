//! The RPCs of the service `filesystem.Filesystem` that describe, list, create, move and remove files.
//! `watch` has its other RPCs.

use std::sync::atomic::{AtomicUsize, Ordering};

use axum::Router;
use http::StatusCode;
use sandboxd_proto::v1::{
    FileInfo, FileType, ListDirectoryRequest, MakeDirectoryRequest, RemoveFileRequest, RenameFileRequest,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::connect::{Rpc, unary};
use super::files::{Entry, Files, native_path};
use crate::error::{Error, Result};
use crate::pages::{self, PAGE_SIZE};

/// The most memory that one listing may take. That is about 100,000 entries with ordinary paths.
const MAX_LISTING_BYTES: usize = 64 << 20;

pub fn router() -> Router {
    Router::new()
        .route("/filesystem.Filesystem/Stat", unary(stat))
        .route("/filesystem.Filesystem/ListDir", unary(list))
        .route("/filesystem.Filesystem/MakeDir", unary(make_directory))
        .route("/filesystem.Filesystem/Move", unary(rename))
        .route("/filesystem.Filesystem/Remove", unary(remove))
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PathRequest {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
struct MoveRequest {
    source: String,
    destination: String,
}

#[derive(Serialize)]
struct Listing {
    entries: Vec<Entry>,
}

fn entry_response(info: Option<FileInfo>) -> Value {
    json!({"entry": info.as_ref().map(Entry::from)})
}

async fn stat(rpc: Rpc, request: PathRequest) -> Result<Value> {
    match Files::new(rpc.sandbox, rpc.user).stat(&request.path).await {
        // Nothing exists beneath a regular file, so the SDKs' `exists` should say no.
        Err(error) if error.reason == "NOT_A_DIRECTORY" => Err(Error::not_found(error.message)),
        info => Ok(entry_response(Some(info?))),
    }
}

/// Lists a tree in depth-first order, without following the symlinks in it.
async fn list(rpc: Rpc, PathRequest { path, depth }: PathRequest) -> Result<Listing> {
    let files = Files::new(rpc.sandbox, rpc.user);
    let used_bytes = AtomicUsize::new(0);
    let mut entries = Vec::new();
    // These are the entries that are still to be listed, for each folder from `path` downwards.
    let mut levels = vec![children(&files, &path, &used_bytes).await?.into_iter()];
    while let Some(level) = levels.last_mut() {
        let Some(info) = level.next() else {
            levels.pop();
            continue;
        };
        entries.push(Entry::from(&info));
        if info.r#type() == FileType::Directory && levels.len() < depth as usize {
            match children(&files, &info.path, &used_bytes).await {
                // The folder has been removed since its parent was listed.
                Err(error) if error.reason == "FILE_NOT_FOUND" => {}
                children => levels.push(children?.into_iter()),
            }
        }
    }
    Ok(Listing { entries })
}

async fn children(files: &Files, path: &str, used_bytes: &AtomicUsize) -> Result<Vec<FileInfo>> {
    let children = pages::read_all(|page_token| async move {
        let location = files.location(path)?;
        let request = ListDirectoryRequest { location, page_size: PAGE_SIZE, page_token };
        let page = files.client().list_directory(request).await?.into_inner();
        let bytes = page.entries.iter().map(memory_bytes).sum();
        if used_bytes.fetch_add(bytes, Ordering::Relaxed) + bytes > MAX_LISTING_BYTES {
            return Err(Error::invalid("the listing is too large; ask for less depth or a smaller folder"));
        }
        Ok((page.entries, page.next_page_token))
    });
    children.await
}

/// Estimates the memory that an entry takes until it has been sent.
fn memory_bytes(info: &FileInfo) -> usize {
    let texts = [&info.name, &info.path, &info.symlink_target, &info.user, &info.group];
    let attributes = info.attributes.iter().map(|(name, value)| 64 + name.len() + value.len());
    let own: usize = texts.iter().map(|text| text.len()).chain(attributes).sum();
    512 + own + info.target.as_deref().map_or(0, memory_bytes)
}

async fn make_directory(rpc: Rpc, PathRequest { path, .. }: PathRequest) -> Result<Value> {
    let files = Files::new(rpc.sandbox, rpc.user);
    // The SDKs tell their caller whether the folder is new, and learn that from this error.
    match files.stat(&path).await {
        Ok(info) if info.target.as_deref().unwrap_or(&info).r#type() == FileType::Directory => {
            return Err(Error::new(StatusCode::CONFLICT, format!("the folder {:?} exists", info.path)));
        }
        Ok(info) => return Err(Error::invalid(format!("{:?} exists, and is not a folder", info.path))),
        Err(error) if error.reason == "FILE_NOT_FOUND" => {}
        Err(error) => return Err(error),
    }
    let request = MakeDirectoryRequest { location: files.location(&path)?, mode: None };
    Ok(entry_response(files.client().make_directory(request).await?.into_inner().info))
}

async fn rename(rpc: Rpc, MoveRequest { source, destination }: MoveRequest) -> Result<Value> {
    let files = Files::new(rpc.sandbox, rpc.user);
    let request =
        RenameFileRequest { location: files.location(&source)?, new_path: native_path(&destination)? };
    Ok(entry_response(files.client().rename_file(request).await?.into_inner().info))
}

async fn remove(rpc: Rpc, PathRequest { path, .. }: PathRequest) -> Result<Value> {
    // An empty path is more likely a mistake than a wish to remove the working directory.
    if path.is_empty() {
        return Err(Error::invalid("the path to remove is empty"));
    }
    let files = Files::new(rpc.sandbox, rpc.user);
    let request = RemoveFileRequest { location: files.location(&path)?, recursive: true };
    match files.client().remove_file(request).await.map_err(Error::from) {
        Err(error) if error.reason != "FILE_NOT_FOUND" => Err(error),
        _ => Ok(json!({})),
    }
}
