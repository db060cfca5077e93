//! Implements `ImageService`, which pulls, builds, lists and deletes images, among other things, by calling
//! the gate.

use std::future::ready;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use sandboxd_proto::v1::image_service_server::ImageService;
use sandboxd_proto::v1::*;
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Request, Response, Streaming};

use super::files::{Content, out_of_order, unfinished};
use super::first_message::first_message;
use super::status::{RpcError, to_status};
use super::to_wire::{self, int};
use super::{Api, Reply, Stream, from_wire};
use sandboxd_build::{Event, Step};
use sandboxd_gate::{Build, Paging};
use sandboxd_ingest::Progress;
use sandboxd_model::{self as model, ImageConfig, RegistryLogin};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);
/// How many events of a build may wait for its caller. The build waits while there are that many.
const QUEUED_EVENTS: usize = 8;

fn summary(image: &model::Image) -> Image {
    Image {
        name: image.link.name.to_string(),
        digest: image.link.digest.to_oci_string(),
        size_bytes: int(image.bytes),
        create_time: Some(image.link.create_time.into()),
        pulled: image.link.was_pulled,
        users: image.users as i32,
        tenant: image.link.tenant.clone().unwrap_or_default(),
        ..Default::default()
    }
}

fn with_config(image: model::Image) -> Option<Image> {
    let summary = summary(&image);
    let ImageConfig { defaults, entrypoint, cmd, labels, exposed_ports, volumes, healthcheck, .. } =
        image.config;
    let [exposed_ports, volumes] = [exposed_ports, volumes].map(Vec::from_iter);
    let defaults = to_wire::call_defaults(defaults);
    let healthcheck = healthcheck.map(wire_healthcheck);
    Some(Image { defaults, entrypoint, cmd, labels, exposed_ports, volumes, healthcheck, ..summary })
}

fn wire_healthcheck(check: model::Healthcheck) -> Healthcheck {
    let duration = |nanos| (nanos > 0).then(|| to_wire::duration(std::time::Duration::from_nanos(nanos)))?;
    Healthcheck {
        test: check.test,
        interval: duration(check.interval),
        timeout: duration(check.timeout),
        start_period: duration(check.start_period),
        start_interval: duration(check.start_interval),
        retries: check.retries.try_into().unwrap_or(i32::MAX),
    }
}

fn build_event(event: Event) -> build_image_response::Event {
    use build_image_response::Event as Wire;
    match event {
        Event::Step(Step { number, total, line, instruction, cached }) => {
            let [number, total, line] = [number, total, line].map(|count| count as i32);
            Wire::Step(BuildStep { number, total, line, instruction, cached })
        }
        Event::Output(data) => Wire::Output(data),
        Event::Warning(text) => Wire::Warning(text),
    }
}

/// Returns the data of an upload whose `start` has been read. It fails unless the upload ends with `finish`.
fn uploaded_data<T: Send + 'static>(
    parts: Streaming<T>,
    content: fn(T) -> Content,
) -> BoxStream<'static, model::Result<Bytes>> {
    let next = move |mut parts: Streaming<T>| async move {
        let part = content(parts.message().await.ok().flatten().ok_or_else(unfinished)?);
        match part {
            Content::Data(data) => Ok(Some((data, parts))),
            Content::Finish => Ok(None),
            Content::Other => Err(out_of_order()),
        }
    };
    stream::try_unfold(parts, next).boxed()
}

#[tonic::async_trait]
impl ImageService for Api {
    type PullImageStream = Stream<PullImageResponse>;
    type BuildImageStream = Stream<BuildImageResponse>;
    type ExportImageStream = Stream<ExportImageResponse>;

    async fn pull_image(&self, request: Request<PullImageRequest>) -> Reply<Self::PullImageStream> {
        self.handle(request, |context, PullImageRequest { name, username, password }| async move {
            let login = match username.is_empty() && password.is_empty() {
                true => None,
                false => Some(RegistryLogin {
                    username,
                    password: from_wire::secret_value("password", &password)?,
                }),
            };
            let (sender, progress) = watch::channel(Progress::default());
            let pull = self.gate.pull_image(&context, &name, login, sender).await?;
            // The pull runs in its own task, so that a caller that reads its progress slowly does not delay
            // other callers that wait for the same image.
            let pull = AbortOnDropHandle::new(tokio::spawn(pull));
            let report = move |image| {
                let Progress { done_bytes, total_bytes } = *progress.borrow();
                PullImageResponse { done_bytes: int(done_bytes), total_bytes: int(total_bytes), image }
            };
            let next = move |pull: Option<_>| {
                let report = report.clone();
                async move {
                    let Some(mut pull) = pull else { return Ok(None) };
                    Ok::<_, RpcError>(Some(match tokio::time::timeout(PROGRESS_INTERVAL, &mut pull).await {
                        Err(_) => (report(None), Some(pull)),
                        Ok(ended) => (report(stored_image(ended)?), None),
                    }))
                }
                .boxed()
            };
            Ok(Response::new(stream::try_unfold(Some(pull), next).err_into().boxed()))
        })
        .await
    }

    async fn import_image(
        &self,
        request: Request<Streaming<ImportImageRequest>>,
    ) -> Reply<ImportImageResponse> {
        use import_image_request::Part;
        self.handle(request, |context, mut parts| async move {
            let Some(Part::Start(start)) = first_message(&mut parts).await?.and_then(|first| first.part)
            else {
                return Err(out_of_order().into());
            };
            let content = |request: ImportImageRequest| match request.part {
                Some(Part::Data(data)) => Content::Data(data),
                Some(Part::Finish(_)) => Content::Finish,
                _ => Content::Other,
            };
            let image = self.gate.import_image(&context, &start.name, uploaded_data(parts, content)).await?;
            Ok(Response::new(ImportImageResponse { image: with_config(image) }))
        })
        .await
    }

    async fn build_image(
        &self,
        request: Request<Streaming<BuildImageRequest>>,
    ) -> Reply<Self::BuildImageStream> {
        use build_image_request::Part;
        use build_image_response::Event as Wire;
        self.handle(request, |context, mut parts| async move {
            let Some(Part::Start(start)) = first_message(&mut parts).await?.and_then(|first| first.part)
            else {
                return Err(out_of_order().into());
            };
            let content = |request: BuildImageRequest| match request.part {
                Some(Part::Data(data)) => Content::Data(data),
                Some(Part::Finish(_)) => Content::Finish,
                _ => Content::Other,
            };
            let (request, files) = (from_wire::build_request(start)?, uploaded_data(parts, content));
            let (sender, events) = mpsc::channel(QUEUED_EVENTS);
            let respond = |event| Ok(BuildImageResponse { event: Some(event) });
            let build = match self.gate.build_image(&context, request, files, sender).await? {
                Build::Admitted(build) => build,
                Build::DryRun(warnings) => {
                    return Ok(Response::new(stream::iter(warnings).map(Wire::Warning).map(respond).boxed()));
                }
            };
            // The build has its own task, so that its time limits apply even while the caller reads nothing.
            let image = AbortOnDropHandle::new(tokio::spawn(build)).map(|ended| match stored_image(ended) {
                Ok(image) => Ok(BuildImageResponse { event: image.map(Wire::Image) }),
                Err(error) => Err(to_status(error)),
            });
            let events = ReceiverStream::new(events).map(build_event).map(respond);
            Ok(Response::new(events.chain(stream::once(image)).boxed()))
        })
        .await
    }

    async fn commit_image(&self, request: Request<CommitImageRequest>) -> Reply<CommitImageResponse> {
        self.handle(request, |context, request| async move {
            let image = self.gate.commit_image(&context, &request.run_id, &request.name).await?;
            Ok(Response::new(CommitImageResponse { image: with_config(image) }))
        })
        .await
    }

    async fn export_image(&self, request: Request<ExportImageRequest>) -> Reply<Self::ExportImageStream> {
        self.handle(request, |context, request| async move {
            let (sender, pieces) = mpsc::channel(1);
            let export = self.gate.export_image(&context, &request.name, &request.tenant, sender).await?;
            let error = stream::once(AbortOnDropHandle::new(tokio::spawn(export))).filter_map(|ended| {
                let ended = ended.unwrap_or_else(|panic| Err(anyhow::Error::from(panic).into()));
                ready(ended.err().map(|error| Err(to_status(error))))
            });
            let pieces = ReceiverStream::new(pieces).map(|data| Ok(ExportImageResponse { data }));
            Ok(Response::new(pieces.chain(error).boxed()))
        })
        .await
    }

    async fn get_image(&self, request: Request<GetImageRequest>) -> Reply<GetImageResponse> {
        self.handle(request, |context, request| async move {
            let image = match request.name.is_empty() && !request.run_id.is_empty() {
                true => self.gate.image_of_run(&context, &request.run_id).await?,
                false => self.gate.get_image(&context, &request.name, &request.tenant).await?,
            };
            Ok(Response::new(GetImageResponse { image: with_config(image) }))
        })
        .await
    }

    async fn list_images(&self, request: Request<ListImagesRequest>) -> Reply<ListImagesResponse> {
        self.handle(request, |context, request| async move {
            let paging = Paging { size: request.page_size, token: request.page_token };
            let (page, next_page_token) = self.gate.list_images(&context, paging).await?;
            let images = page.iter().map(summary).collect();
            Ok(Response::new(ListImagesResponse { images, next_page_token }))
        })
        .await
    }

    async fn delete_image(&self, request: Request<DeleteImageRequest>) -> Reply<DeleteImageResponse> {
        self.handle(request, |context, request| async move {
            self.gate.delete_image(&context, &request.name, &request.tenant).await?;
            Ok(Response::new(DeleteImageResponse {}))
        })
        .await
    }

    async fn prune_images(&self, request: Request<PruneImagesRequest>) -> Reply<PruneImagesResponse> {
        self.handle(request, |context, request| async move {
            let (links, freed) = self.gate.prune_images(&context, request.imported).await?;
            let names = links.iter().map(|link| link.name.to_string()).collect();
            Ok(Response::new(PruneImagesResponse { names, freed_bytes: int(freed) }))
        })
        .await
    }
}

fn stored_image(
    ended: Result<model::Result<model::Image>, tokio::task::JoinError>,
) -> model::Result<Option<Image>> {
    Ok(with_config(ended.map_err(anyhow::Error::from)??))
}
