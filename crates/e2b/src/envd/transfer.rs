//! Serves `/files`, through which a file's contents are downloaded and uploaded. Both directions are
//! streamed, so a file's size does not affect the endpoint's memory.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::extract::multipart::MultipartError;
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Query, Request};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use bytes::Bytes;
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use http::HeaderMap;
use http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use sandboxd_proto::v1::write_file_request::{Part, Start};
use sandboxd_proto::v1::{Finish, ReadFileRequest, WriteFileRequest};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tower_http::decompression::RequestDecompressionLayer;

use super::connect::media_type;
use super::files::{Entry, Files, METADATA_PREFIX};
use crate::error::{Error, Result};
use crate::sandbox::Sandbox;

const OCTET_STREAM: &str = "application/octet-stream";
const METADATA_HEADER_PREFIX: &str = "x-metadata-";
const MAX_FILES_IN_FORM: usize = 10_000;
/// How much of a form may be read without yielding any of a file's contents.
const MAX_FORM_OVERHEAD_BYTES: usize = 2 << 20;
const UPLOAD_CHUNK_BYTES: usize = 1 << 20;
/// How long the rest of a failed upload is read and discarded.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(10);

pub fn router() -> Router {
    let download = |sandbox, query| async { download(sandbox, query).await.map_err(Error::inside_sandbox) };
    let upload = |sandbox, query, request| async {
        upload(sandbox, query, request).await.map_err(Error::inside_sandbox)
    };
    Router::new()
        .route("/files", get(download).post(upload))
        .layer(RequestDecompressionLayer::new())
        .layer(DefaultBodyLimit::disable())
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Target {
    path: String,
    username: String,
}

async fn download(sandbox: Sandbox, Query(Target { path, username }): Query<Target>) -> Result<Response> {
    let files = Files::new(sandbox, username);
    let request = ReadFileRequest { location: files.location(&path)?, ..Default::default() };
    let chunks = files.client().read_file(request).await?.into_inner().map_ok(|chunk| chunk.data);
    // The sandbox controls the contents, so a browser must save them, and never show them as a page.
    let name = Path::new(&path).file_name().unwrap_or_default().to_string_lossy();
    let disposition =
        format!("attachment; filename*=UTF-8''{}", utf8_percent_encode(&name, NON_ALPHANUMERIC));
    let headers = [(CONTENT_TYPE, OCTET_STREAM.into()), (CONTENT_DISPOSITION, disposition)];
    Ok((headers, Body::from_stream(chunks)).into_response())
}

async fn upload(
    sandbox: Sandbox,
    Query(target): Query<Target>,
    request: Request,
) -> Result<Json<Vec<Value>>> {
    let request = request.map(discard_rest_on_drop);
    let upload =
        Upload { attributes: attributes(request.headers()), files: Files::new(sandbox, target.username) };
    match media_type(request.headers()).as_str() {
        "multipart/form-data" => upload.write_form(&target.path, request).await.map(Json),
        OCTET_STREAM if target.path.is_empty() => Err(Error::invalid("the query has no `path`")),
        OCTET_STREAM => {
            let broken = |error| Error::invalid(format!("cannot read the upload: {error}"));
            let contents = request.into_body().into_data_stream().map_err(broken);
            Ok(Json(vec![upload.write(&target.path, contents).await?]))
        }
        other => Err(Error::invalid(format!(
            "the content type is {other:?}; send multipart/form-data or {OCTET_STREAM}"
        ))),
    }
}

struct Upload {
    files: Files,
    /// The extended attributes that each of the upload's files gets.
    attributes: BTreeMap<String, Bytes>,
}

impl Upload {
    /// Writes each file of a form under its own name. If the query has a path, which a signature may have
    /// fixed, the form may have only one file, and that file gets this path.
    async fn write_form(&self, query_path: &str, request: Request) -> Result<Vec<Value>> {
        let overhead = Arc::new(AtomicUsize::new(0));
        let request = request.map(|body| limit_overhead(body, overhead.clone()));
        let mut form =
            Multipart::from_request(request, &()).await.map_err(|error| Error::invalid(error.body_text()))?;
        let (mut written, mut paths) = (Vec::new(), HashSet::new());
        while let Some(field) = form.next_field().await.map_err(bad_form)? {
            if field.name() != Some("file") {
                continue;
            }
            let path = match (query_path, field.file_name()) {
                ("", None | Some("")) => return Err(Error::invalid("a file in the form has no name")),
                ("", Some(name)) => name.replace(r"\\", r"\"),
                (path, _) => path.into(),
            };
            if !paths.insert(path.clone()) {
                return Err(Error::invalid(format!("the upload has two files for {path:?}")));
            } else if paths.len() > MAX_FILES_IN_FORM {
                return Err(Error::invalid(format!("one upload may have up to {MAX_FILES_IN_FORM} files")));
            }
            overhead.store(0, Ordering::Relaxed);
            let contents = field.map_err(bad_form).inspect_ok(|_| overhead.store(0, Ordering::Relaxed));
            written.push(self.write(&path, contents).await?);
        }
        Ok(written)
    }

    /// Writes one file. If `contents` fails, the daemon gets no `finish`, and leaves the old file as it was.
    async fn write(&self, path: &str, contents: impl Stream<Item = Result<Bytes>>) -> Result<Value> {
        let location = self.files.location(path)?;
        let start = Start { location, attributes: self.attributes.clone(), ..Default::default() };
        let (sender, receiver) = mpsc::channel(2);
        let sending = async move {
            // A send fails only if the RPC has ended, and the RPC then reports why.
            let _ = sender.send(Part::Start(start)).await;
            let mut contents = pin!(contents);
            while let Some(mut data) = contents.try_next().await? {
                while !data.is_empty() {
                    let _ = sender.send(Part::Data(data.split_to(data.len().min(UPLOAD_CHUNK_BYTES)))).await;
                }
            }
            let _ = sender.send(Part::Finish(Finish {})).await;
            Ok(())
        };
        let parts = ReceiverStream::new(receiver).map(|part| WriteFileRequest { part: Some(part) });
        let writing = async { self.files.client().write_file(parts).await.map_err(Error::from) };
        let ((), response) = tokio::try_join!(sending, writing)?;
        let Entry { name, path, metadata, .. } = Entry::from(&response.into_inner().info.unwrap_or_default());
        let mut entry = json!({"name": name, "path": path, "type": "file"});
        if !metadata.is_empty() {
            entry["metadata"] = json!(metadata);
        }
        Ok(entry)
    }
}

fn attributes(headers: &HeaderMap) -> BTreeMap<String, Bytes> {
    let attributes = headers.iter().filter_map(|(name, value)| {
        let key = name.as_str().strip_prefix(METADATA_HEADER_PREFIX)?;
        Some((format!("{METADATA_PREFIX}{key}"), Bytes::copy_from_slice(value.as_bytes())))
    });
    attributes.collect()
}

fn bad_form(error: MultipartError) -> Error {
    Error::invalid(format!("cannot read the form: {:#}", anyhow::Error::new(error)))
}

/// Keeps the form's parser from holding much of the body. The parser buffers all that is ready to be read,
/// and all of a header, however long. `overhead` counts the bytes that it has taken since it last gave any.
fn limit_overhead(body: Body, overhead: Arc<AtomicUsize>) -> Body {
    let start = (body.into_data_stream(), overhead);
    Body::from_stream(stream::try_unfold(start, |(mut chunks, overhead)| async {
        // The end of the body is delayed like each chunk, because the parser refuses a form if it gets the
        // first bytes and the end in one read.
        tokio::task::yield_now().await;
        let Some(chunk) = chunks.try_next().await? else { return Ok(None) };
        if overhead.fetch_add(chunk.len(), Ordering::Relaxed) > MAX_FORM_OVERHEAD_BYTES {
            return Err(axum::Error::new("it has over 2 MiB of headers or of fields other than `file`"));
        }
        Ok(Some((chunk, (chunks, overhead))))
    }))
}

/// Returns a body whose rest is still read for a while after it has been dropped. Otherwise the connection
/// would be reset under a client that is still sending, and the client would not see why its upload failed.
fn discard_rest_on_drop(body: Body) -> Body {
    let (sender, receiver) = mpsc::channel(1);
    tokio::spawn(async move {
        let mut chunks = body.into_data_stream();
        loop {
            match chunks.next().await {
                Some(Ok(chunk)) if !sender.is_closed() => drop(sender.send(Ok(chunk)).await),
                Some(Ok(_)) => break,
                Some(Err(error)) => return drop(sender.send(Err(error)).await),
                None => return,
            }
        }
        let discard = chunks.try_for_each(|_| tokio::task::yield_now().map(Ok));
        let _ = tokio::time::timeout(DISCARD_TIMEOUT, discard).await;
    });
    Body::from_stream(ReceiverStream::new(receiver))
}
