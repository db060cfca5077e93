//! Implements `ImageService`, which pulls, imports, lists and deletes images, by calling the gate.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use sandboxd_proto::v1::image_service_server::ImageService;
use sandboxd_proto::v1::*;
use tokio::sync::watch;
use tonic::{Request, Response, Streaming};

use super::files::{out_of_order, unfinished};
use super::first_message::first_message;
use super::status::RpcError;
use super::to_wire::{self, int};
use super::{Api, Reply, Stream, from_wire};
use sandboxd_gate::Paging;
use sandboxd_ingest::Progress;
use sandboxd_model::{self as model, ImageConfig, RegistryLogin};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

fn summary(image: &model::Image) -> Image {
    Image {
        name: image.link.name.to_string(),
        digest: image.link.digest.to_oci_string(),
        size_bytes: int(image.bytes),
        create_time: Some(image.link.create_time.into()),
        pulled: image.link.was_pulled,
        users: image.users as i32,
        ..Default::default()
    }
}

fn with_config(image: model::Image) -> Option<Image> {
    let (summary, ImageConfig { defaults, entrypoint, cmd, .. }) = (summary(&image), image.config);
    Some(Image { defaults: to_wire::call_defaults(defaults), entrypoint, cmd, ..summary })
}

#[tonic::async_trait]
impl ImageService for Api {
    type PullImageStream = Stream<PullImageResponse>;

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
            // The pull runs in its own task, so that a caller that reads its progress slowly does not delay other
            // callers that wait for the same image.
            let pull = tokio_util::task::AbortOnDropHandle::new(tokio::spawn(pull));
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
                        Ok(ended) => (report(pulled_image(ended)?), None),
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
            let next = async |mut parts: Streaming<ImportImageRequest>| match parts
                .message()
                .await
                .ok()
                .flatten()
                .ok_or_else(unfinished)?
                .part
            {
                Some(Part::Data(data)) => Ok(Some((data, parts))),
                Some(Part::Finish(_)) => Ok(None),
                _ => Err(out_of_order()),
            };
            let image =
                self.gate.import_image(&context, &start.name, stream::try_unfold(parts, next)).await?;
            Ok(Response::new(ImportImageResponse { image: with_config(image) }))
        })
        .await
    }

    async fn get_image(&self, request: Request<GetImageRequest>) -> Reply<GetImageResponse> {
        self.handle(request, |context, request| async move {
            let image = match request.name.is_empty() && !request.run_id.is_empty() {
                true => self.gate.image_of_run(&context, &request.run_id).await?,
                false => self.gate.get_image(&context, &request.name).await?,
            };
            Ok(Response::new(GetImageResponse { image: with_config(image) }))
        })
        .await
    }

    async fn list_images(&self, request: Request<ListImagesRequest>) -> Reply<ListImagesResponse> {
        self.handle(request, |context, request| async move {
            let paging = Paging { size: request.page_size, token: request.page_token };
            let (page, has_more) = self.gate.list_images(&context, paging).await?;
            let images: Vec<_> = page.iter().map(summary).collect();
            let last = images.last().filter(|_| has_more);
            let next_page_token =
                last.map(|last| Paging::token_for(last.name.as_bytes())).unwrap_or_default();
            Ok(Response::new(ListImagesResponse { images, next_page_token }))
        })
        .await
    }

    async fn delete_image(&self, request: Request<DeleteImageRequest>) -> Reply<DeleteImageResponse> {
        self.handle(request, |context, request| async move {
            self.gate.delete_image(&context, &request.name).await?;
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

fn pulled_image(
    ended: Result<model::Result<model::Image>, tokio::task::JoinError>,
) -> model::Result<Option<Image>> {
    Ok(with_config(ended.map_err(anyhow::Error::from)??))
}
