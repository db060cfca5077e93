//! Builds a template. The SDK registers a build, uploads its files, starts it, and polls its status.
//!
//! The image gets the template's tags only after a sandbox has started from it, so a failed build changes
//! nothing.

use std::collections::BTreeSet;
use std::io::BufWriter;
use std::sync::Arc;

use axum::Json;
use axum::extract::Path;
use futures_util::{FutureExt, StreamExt, stream};
use http::StatusCode;
use sandboxd_model::{ImageName, clip, lock};
use sandboxd_proto::v1::build_image_request::{Part, Start};
use sandboxd_proto::v1::build_image_response::Event;
use sandboxd_proto::v1::{BuildImageRequest, DestroyRunRequest, Finish, GetImageRequest, Image};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, SyncIoBridge};

use super::build_log::{Build, Log};
use super::catalog::{self, DEFAULT_TAG, REGISTRY, TemplateName, UNVERIFIED_TAG, Version};
use super::context::{self, Source};
use super::dockerfile::{self, Dockerfile, FINAL_STEP, Step};
use super::progress::Progress;
use super::{defaults, not_found, tags};
use crate::control::create::DEFAULT_TIMEOUT_SECONDS;
use crate::control::request::{JsonBody, OtherFields, Params, ttl};
use crate::control::{RequestContext, snapshots};
use crate::error::{Error, Result};
use crate::key::{Key, hex};

/// The image from which the SDKs build if a program names none.
const E2B_BASE_IMAGE: &str = "e2bdev/base:latest";
const CHUNK_BYTES: usize = 256 << 10;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NewBuild {
    name: Option<String>,
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Definition {
    from_image: Option<String>,
    from_template: Option<String>,
    force: Option<bool>,
    #[serde(default)]
    steps: Vec<Step>,
    start_cmd: Option<String>,
    ready_cmd: Option<String>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LogPosition {
    #[serde(default)]
    logs_offset: usize,
}

pub async fn check_may_build(key: &Key) -> Result<()> {
    let problem = || format!("a build needs `allow_build` and `allow_root` in the profile {}", key.profile);
    defaults::may_build(key).await?.then_some(()).ok_or_else(|| Error::forbidden(problem()))
}

pub async fn register(
    RequestContext { key, .. }: RequestContext,
    JsonBody(body): JsonBody<NewBuild>,
) -> Result<(StatusCode, Json<Value>)> {
    body.other.refuse()?;
    check_may_build(&key).await?;
    let TemplateName { name, tag } = TemplateName::parse(&body.name.or(body.alias).unwrap_or_default())?;
    if !snapshots::find(&key, &name).await?.is_empty() {
        return Err(Error::new(StatusCode::CONFLICT, format!("{name} is the name of a snapshot")));
    }
    let mut tags = tags::parse(body.tags.iter().flatten().chain(&tag))?;
    if tags.is_empty() {
        tags = BTreeSet::from([DEFAULT_TAG.into()]);
    }
    // The SDKs parse a build's id as a UUID.
    let digits = hex(&rand::random::<[u8; 16]>());
    let id = [0..8, 8..12, 12..16, 16..20, 20..32].map(|range| &digits[range]).join("-");
    let response = json!({
        "templateID": name,
        "buildID": id,
        "public": false,
        "names": [name],
        "aliases": [name],
        "tags": tags,
    });
    let (tags, cpu_count, memory_mb) = (tags.into_iter().collect(), body.cpu_count, body.memory_mb);
    key.templates.builds.add(Build { id, name, tags, cpu_count, memory_mb, log: Default::default() });
    Ok((StatusCode::ACCEPTED, Json(response)))
}

pub async fn start(
    RequestContext { key, .. }: RequestContext,
    Path((_, id)): Path<(String, String)>,
    JsonBody(definition): JsonBody<Definition>,
) -> Result<StatusCode> {
    let build = key.templates.builds.get(&id).ok_or_else(unknown_build)?;
    definition.other.refuse()?;
    key.templates.builds.begin(&build)?;
    tokio::spawn(async move {
        let base = definition.from_template.as_ref().or(definition.from_image.as_ref());
        let base = clip(base.map_or(E2B_BASE_IMAGE, String::as_str), 200);
        let outcome = run(&key, &build, definition).await.map_err(|error| match error.is_about_image {
            true => Error::invalid(format!("cannot build on {base}: {error}")),
            false => error,
        });
        lock(&build.log).end(outcome);
    });
    Ok(StatusCode::ACCEPTED)
}

pub async fn status(
    RequestContext { key, .. }: RequestContext,
    Path((name, id)): Path<(String, String)>,
    Params(position): Params<LogPosition>,
) -> Result<Json<Value>> {
    if let Some(build) = key.templates.builds.get(&id) {
        return Ok(Json(lock(&build.log).to_json(&build.name, &id, position.logs_offset)));
    }
    catalog::versions_of(&key, &name).await?.iter().find(|it| it.build == id).ok_or_else(unknown_build)?;
    let mut log = Log::default();
    log.end(Ok(()));
    Ok(Json(log.to_json(&name, &id, 0)))
}

fn unknown_build() -> Error {
    Error::not_found("the build was not found; a restart of the endpoint cancels its builds")
}

async fn run(key: &Arc<Key>, build: &Arc<Build>, definition: Definition) -> Result<()> {
    let file = base(key, &definition).await?;
    let no_cache =
        definition.force == Some(true) || definition.steps.iter().any(|step| step.force == Some(true));
    let descriptions = Vec::from_iter(definition.steps.iter().map(dockerfile::describe));
    let (own_key, own_build) = (key.clone(), build.clone());
    let translate = move || translate(&own_key, &own_build, file, definition);
    let file = tokio::task::spawn_blocking(translate).await.map_err(std::io::Error::from)??;

    let (name, tag) = (build.name.clone(), UNVERIFIED_TAG.into());
    let unverified = Version { name, build: build.id.clone(), tag, create_time: None };
    let start = Start {
        name: unverified.image_name(key),
        dockerfile: file.text().into(),
        no_cache,
        ..Default::default()
    };
    let mut progress = Progress::new(&build.log, file.steps(), descriptions);
    let image = build_image(key, start, file.sources, |event| progress.record(event)).await;
    let image = image.map_err(|error| progress.explain(error))?;

    lock(&build.log).step = Some(FINAL_STEP.into());
    lock(&build.log).add("info", "Starting a sandbox to check the template".into());
    let outcome = async {
        verify(key, &image).await?;
        tags::add(key, &unverified, &build.tags).await
    };
    let outcome = outcome.await;
    // If this fails, the next change of a tag deletes the image.
    _ = unverified.delete(key).await;
    outcome
}

/// Starts the Dockerfile with the image or the template that the definition is based on.
async fn base(key: &Key, definition: &Definition) -> Result<Dockerfile> {
    if let Some(template) = &definition.from_template {
        let name = TemplateName::parse(template)?;
        if let Some(version) = catalog::find(key, &name).await? {
            let image = version.image(key).await?;
            return Ok(Dockerfile::from_template(&image.name, image.defaults.unwrap_or_default()));
        } else if !name.is_built_in() {
            return Err(not_found(&name));
        } else if !defaults::is_image_usable(key).await? {
            return Err(Error::invalid(format!(
                "to build on the template {name}, first build the image {}; see the manual's page e2b.md",
                defaults::IMAGE
            )));
        }
        return Ok(Dockerfile::from_image(defaults::IMAGE));
    }
    let image = definition.from_image.as_deref().unwrap_or(E2B_BASE_IMAGE);
    let image = image.parse::<ImageName>().map_err(Error::invalid)?.to_string();
    if image.starts_with(REGISTRY) {
        return Err(Error::forbidden(format!("{REGISTRY} holds templates; name one with from_template")));
    }
    if image == E2B_BASE_IMAGE && defaults::is_image_usable(key).await? {
        return Ok(Dockerfile::from_image(defaults::IMAGE));
    } else if is_tenant_image(key, &image).await? {
        return Err(Error::unusable_image());
    }
    Ok(Dockerfile::from_image(&image))
}

/// Whether the caller's tenant has an image of this name. The daemon would build on it, but it is not the
/// key's, and may hold the files of any of the tenant's Runs.
async fn is_tenant_image(key: &Key, name: &str) -> Result<bool> {
    let request = GetImageRequest { name: name.into(), ..Default::default() };
    match key.client.images().get_image(request).await.map_err(Error::from) {
        Ok(response) => Ok(response.into_inner().image.is_some_and(|image| !image.tenant.is_empty())),
        // A name that is not a valid reference cannot be that of a tenant's image.
        Err(error) if ["IMAGE_NOT_FOUND", "INVALID_FIELD"].contains(&error.reason.as_str()) => Ok(false),
        Err(error) => Err(error),
    }
}

fn translate(key: &Key, build: &Build, mut file: Dockerfile, definition: Definition) -> Result<Dockerfile> {
    for (number, step) in (1..).zip(&definition.steps) {
        file.add_step(number, step, &key.templates.uploads).map_err(|error| {
            lock(&build.log).step = Some(number.to_string());
            Error::invalid(format!("step {number} ({}): {error}", dockerfile::describe(step)))
        })?;
    }
    file.finish(build.cpu_count, build.memory_mb, definition.start_cmd, definition.ready_cmd);
    Ok(file)
}

/// Builds an image with the key's profile, and passes the build's progress to `report`.
pub async fn build_image(
    key: &Key,
    start: Start,
    sources: Vec<Source>,
    mut report: impl FnMut(Event),
) -> Result<Image> {
    let (writer, reader) = tokio::io::duplex(CHUNK_BYTES);
    let writer = BufWriter::with_capacity(CHUNK_BYTES, SyncIoBridge::new(writer));
    let (finish, finished) = tokio::sync::oneshot::channel();
    let writing = tokio::task::spawn_blocking(move || {
        context::write(&sources, writer).map(|()| _ = finish.send(Part::Finish(Finish {})))
    });
    // Without `finish`, the daemon refuses the context as incomplete.
    let data =
        ReaderStream::with_capacity(reader, CHUNK_BYTES).filter_map(async |data| data.ok().map(Part::Data));
    // A trigger could copy from an image of the caller that is not this key's.
    let start = Start { profile: key.profile.clone(), skip_triggers: true, ..start };
    let parts = stream::iter([Part::Start(start)])
        .chain(data)
        .chain(stream::once(finished).filter_map(async |part| part.ok()));
    let requests = parts.map(|part| BuildImageRequest { part: Some(part) });
    let building = async {
        // Without the box, the compiler cannot prove that a future with a request stream is `Send`.
        let responses = key.client.images().build_image(requests).boxed().await;
        let mut responses = responses.map_err(Error::after_pull)?.into_inner();
        while let Some(response) = responses.message().await.map_err(Error::after_pull)? {
            match response.event {
                Some(Event::Image(image)) => return Ok(image),
                event => event.into_iter().for_each(&mut report),
            }
        }
        Err(Error::new(StatusCode::BAD_GATEWAY, "the daemon ended the build without an image"))
    };
    match building.await {
        Err(error) if error.reason == "UPLOAD_INCOMPLETE" => match writing.await {
            Ok(Err(cause)) => Err(Error::invalid(format!("cannot read the files of a COPY step: {cause}"))),
            _ => Err(error),
        },
        outcome => outcome,
    }
}

/// Starts a sandbox from the image, which checks its caps, its start command and its ready command.
async fn verify(key: &Arc<Key>, image: &Image) -> Result<()> {
    let mut launch = catalog::launch(image);
    launch.request.ttl = Some(ttl(DEFAULT_TIMEOUT_SECONDS));
    let run = launch.start(key).await?;
    key.client.runs().destroy_run(DestroyRunRequest { run_id: run.id }).await?;
    Ok(())
}
