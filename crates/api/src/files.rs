//! Implements `FileService`, which reads and writes files and archives in a Run, by calling the gate.

use std::collections::BTreeMap;
use std::future::ready;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use sandboxd_proto::agent::file_operation::Create;
use sandboxd_proto::v1::file_service_server::FileService;
use sandboxd_proto::v1::*;
use tonic::{Request, Response, Streaming};

use super::first_message::first_message;
use super::status::RpcError;
use super::{Api, Reply, Stream, from_wire};
use sandboxd_gate::{self as gate, AuditedUpload, Paging};
use sandboxd_model::{Error, Reason, Result, clip};
use sandboxd_run::{Download, Uploaded};

const MAX_ATTRIBUTE_BYTES: usize = 4 << 10;
const MAX_ATTRIBUTE_NAME_BYTES: usize = 255;

/// A message that follows `start` in the upload of a file or an archive.
pub enum Content {
    Data(Bytes),
    Finish,
    Other,
}

fn location(location: Option<Location>) -> Result<gate::Location> {
    let Location { run_id, path, user, root_permissions } = from_wire::required("location", location)?;
    Ok(gate::Location { run_id, path, user, root_permissions })
}

fn mode(requested: Option<i32>) -> Result<Option<u32>> {
    requested.map(|mode| from_wire::in_range("mode", mode, 0, 0o7777)).transpose()
}

fn attributes(requested: BTreeMap<String, Bytes>) -> Result<BTreeMap<String, Bytes>> {
    let is_valid = |name: &String| {
        name.strip_prefix("user.").is_some_and(|rest| !rest.is_empty() && !rest.contains('\0'))
            && name.len() <= MAX_ATTRIBUTE_NAME_BYTES
    };
    let bytes: usize = requested.iter().map(|(name, value)| name.len() + value.len()).sum();
    let problem = match requested.keys().find(|name| !is_valid(name)) {
        Some(name) => format!(
            "\"{}\" cannot be a name; give one like \"user.origin\", of up to \
             {MAX_ATTRIBUTE_NAME_BYTES} bytes",
            clip(name, 80)
        ),
        None if bytes > MAX_ATTRIBUTE_BYTES => {
            format!("they have {bytes} bytes, and the limit is {MAX_ATTRIBUTE_BYTES}")
        }
        None => return Ok(requested),
    };
    Err(Error::invalid("start.attributes", problem))
}

pub fn out_of_order() -> Error {
    Error::invalid("part", "send `start` once and first, then `data`, then `finish`")
}

pub fn unfinished() -> Error {
    Error::new(Reason::UploadIncomplete, "the upload ended without `finish`; send it again")
}

/// Turns a download into a stream. The first chunk is read before the stream is returned, so that a missing
/// file fails the RPC itself and not its stream.
async fn chunks(download: Download) -> Result<Stream<DownloadArchiveResponse>> {
    let Some((first, rest)) = next_chunk(Some(download)).await? else { return Ok(stream::empty().boxed()) };
    let rest = stream::try_unfold(rest, next_chunk).map_err(RpcError::from);
    Ok(stream::once(ready(Ok(first))).chain(rest.err_into()).boxed())
}

/// Returns a download's next message, and the download itself unless that message is the last.
async fn next_chunk(
    download: Option<Download>,
) -> Result<Option<(DownloadArchiveResponse, Option<Download>)>> {
    let Some(mut download) = download else { return Ok(None) };
    Ok(match download.next().await? {
        Some(data) => Some((DownloadArchiveResponse { data, skipped: None }, Some(download))),
        None => download
            .into_skipped()
            .map(|skipped| (DownloadArchiveResponse { data: Bytes::new(), skipped: Some(skipped) }, None)),
    })
}

/// Passes the remaining messages of an upload on to the Run, until `finish` arrives.
async fn receive<T>(
    mut upload: AuditedUpload,
    mut parts: Streaming<T>,
    content: fn(T) -> Content,
) -> Result<Uploaded, RpcError> {
    while let Some(part) = parts.message().await? {
        match content(part) {
            Content::Data(data) => upload = upload.send(data).await?,
            Content::Finish => return Ok(upload.finish().await?),
            Content::Other => return Err(out_of_order().into()),
        }
    }
    Err(unfinished().into())
}

#[tonic::async_trait]
impl FileService for Api {
    type ReadFileStream = Stream<ReadFileResponse>;
    type WatchDirectoryStream = Stream<WatchDirectoryResponse>;
    type DownloadArchiveStream = Stream<DownloadArchiveResponse>;

    async fn read_file(&self, request: Request<ReadFileRequest>) -> Reply<Self::ReadFileStream> {
        self.handle(request, |context, request| async move {
            let offset = from_wire::offset("offset", request.offset)?;
            let limit =
                request.limit_bytes.map(|limit| from_wire::offset("limit_bytes", limit)).transpose()?;
            let download = self
                .gate
                .read_file(&context, location(request.location)?, "read")
                .await?
                .read(offset, limit)
                .await?;
            Ok(Response::new(
                chunks(download).await?.map_ok(|chunk| ReadFileResponse { data: chunk.data }).boxed(),
            ))
        })
        .await
    }

    async fn write_file(&self, request: Request<Streaming<WriteFileRequest>>) -> Reply<WriteFileResponse> {
        use write_file_request::Part;
        self.handle(request, |context, mut parts| async move {
            let (start, is_sparse) = match first_message(&mut parts).await?.and_then(|first| first.part) {
                Some(Part::Start(start)) => (start, false),
                Some(Part::SparseStart(start)) => (start, true),
                _ => return Err(out_of_order().into()),
            };
            let options = Create {
                mode: mode(start.mode)?,
                sparse: is_sparse,
                modify_time: start.modify_time.map(|time| time.seconds),
                attributes: attributes(start.attributes)?,
            };
            let upload = self.gate.write_file(&context, location(start.location)?, options).await?;
            let content = |request: WriteFileRequest| match request.part {
                Some(Part::Data(data)) => Content::Data(data),
                Some(Part::Finish(_)) => Content::Finish,
                _ => Content::Other,
            };
            Ok(Response::new(WriteFileResponse { info: Some(receive(upload, parts, content).await?.info) }))
        })
        .await
    }

    async fn stat_file(&self, request: Request<StatFileRequest>) -> Reply<StatFileResponse> {
        self.handle(request, |context, request| async move {
            let info = self
                .gate
                .read_file(&context, location(request.location)?, "stat")
                .await?
                .stat(request.follow_symlink)
                .await?;
            Ok(Response::new(StatFileResponse { info: Some(info) }))
        })
        .await
    }

    async fn list_directory(&self, request: Request<ListDirectoryRequest>) -> Reply<ListDirectoryResponse> {
        self.handle(request, |context, request| async move {
            let paging = Paging { size: request.page_size, token: request.page_token };
            let (entries, next) = self
                .gate
                .read_file(&context, location(request.location)?, "list")
                .await?
                .list(&paging.decode_token()?, paging.size()?)
                .await?;
            Ok(Response::new(ListDirectoryResponse { entries, next_page_token: Paging::token_for(&next) }))
        })
        .await
    }

    async fn make_directory(&self, request: Request<MakeDirectoryRequest>) -> Reply<MakeDirectoryResponse> {
        self.handle(request, |context, request| async move {
            let info =
                self.gate.make_directory(&context, location(request.location)?, mode(request.mode)?).await?;
            Ok(Response::new(MakeDirectoryResponse { info: Some(info) }))
        })
        .await
    }

    async fn remove_file(&self, request: Request<RemoveFileRequest>) -> Reply<RemoveFileResponse> {
        self.handle(request, |context, request| async move {
            self.gate.remove_file(&context, location(request.location)?, request.recursive).await?;
            Ok(Response::new(RemoveFileResponse {}))
        })
        .await
    }

    async fn rename_file(&self, request: Request<RenameFileRequest>) -> Reply<RenameFileResponse> {
        self.handle(request, |context, request| async move {
            let info = self.gate.rename_file(&context, location(request.location)?, request.new_path).await?;
            Ok(Response::new(RenameFileResponse { info: Some(info) }))
        })
        .await
    }

    async fn watch_directory(
        &self,
        request: Request<WatchDirectoryRequest>,
    ) -> Reply<Self::WatchDirectoryStream> {
        self.handle(request, |context, request| async move {
            let target =
                self.gate.watch_directory(&context, location(request.location)?, request.recursive).await?;
            let changes =
                stream::try_unfold(target.watch(request.recursive).await?, |mut watch| async move {
                    Ok::<_, RpcError>(
                        watch.next().await?.map(|events| (WatchDirectoryResponse { events }, watch)),
                    )
                });
            let begun = stream::once(ready(Ok(WatchDirectoryResponse::default())));
            Ok(Response::new(begun.chain(changes.err_into()).boxed()))
        })
        .await
    }

    async fn upload_archive(
        &self,
        request: Request<Streaming<UploadArchiveRequest>>,
    ) -> Reply<UploadArchiveResponse> {
        use upload_archive_request::Part;
        self.handle(request, |context, mut parts| async move {
            let Some(Part::Start(start)) = first_message(&mut parts).await?.and_then(|first| first.part)
            else {
                return Err(out_of_order().into());
            };
            let upload = self.gate.unpack(&context, location(Some(start))?).await?;
            let content = |request: UploadArchiveRequest| match request.part {
                Some(Part::Data(data)) => Content::Data(data),
                Some(Part::Finish(_)) => Content::Finish,
                _ => Content::Other,
            };
            Ok(Response::new(UploadArchiveResponse {
                skipped: receive(upload, parts, content).await?.skipped,
            }))
        })
        .await
    }

    async fn download_archive(
        &self,
        request: Request<DownloadArchiveRequest>,
    ) -> Reply<Self::DownloadArchiveStream> {
        self.handle(request, |context, request| async move {
            let download =
                self.gate.read_file(&context, location(request.location)?, "pack").await?.pack().await?;
            Ok(Response::new(chunks(download).await?))
        })
        .await
    }
}
