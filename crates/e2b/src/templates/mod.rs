//! E2B's templates, which are stored as images and built with the daemon's image builds.
//!
//! `catalog` names and finds the images, and `defaults` chooses the image of the built-in templates. A build
//! goes through `uploads`, `dockerfile` and `context`, and is driven by `builds`. `progress` records it in
//! `build_log`. `tags` has the rest of the REST API, and `start` runs a template's start command.

mod build_log;
mod builds;
mod catalog;
mod context;
mod defaults;
mod dockerfile;
mod progress;
pub mod start;
mod tags;
pub mod uploads;

use axum::Router;
use axum::routing::{delete, get, post};
use sandboxd_proto::v1::{CallDefaults, CreateRunRequest};

pub use self::catalog::{REGISTRY, TemplateName};
use crate::control::create::Launch;
use crate::control::snapshots;
use crate::error::{Error, Result};
use crate::key::Key;

/// The user that programs written for E2B expect, and its home.
const USER: &str = "user";
const HOME: &str = "/home/user";

/// What the endpoint remembers about one key's templates.
#[derive(Default)]
pub struct State {
    builds: build_log::Builds,
    defaults: defaults::Cache,
    uploads: uploads::Uploads,
}

pub fn router() -> Router {
    Router::new()
        .route("/v3/templates", post(builds::register))
        .route("/templates/{name}/files/{hash}", get(uploads::link))
        .route("/v2/templates/{name}/builds/{build}", post(builds::start))
        .route("/templates/{name}/builds/{build}/status", get(builds::status))
        .route("/templates", get(tags::list_templates))
        .route("/v2/templates", get(tags::list_templates))
        .route("/v2/templates/{name}", get(tags::describe_template))
        .route("/templates/{name}", delete(tags::delete_template))
        .route("/templates/aliases/{name}", get(tags::find_alias))
        .route("/templates/tags", post(tags::assign).delete(tags::remove))
        .route("/templates/{name}/tags", get(tags::list))
}

/// Returns the name of the template or the snapshot that `text` refers to, and how to launch it.
pub async fn resolve(key: &Key, text: &str) -> Result<(String, Launch)> {
    let name = TemplateName::parse(text)?;
    let is_built_in = name.is_built_in();
    if (!is_built_in || defaults::is_replaced(key).await?)
        && let Some(version) = catalog::find(key, &name).await?
    {
        return Ok((name.name, catalog::launch(&version.image(key).await?)));
    }
    let request = if is_built_in {
        let call_defaults = CallDefaults { user: USER.into(), workdir: HOME.into(), ..Default::default() };
        let image = if defaults::has_image(key).await? { defaults::IMAGE.into() } else { String::new() };
        CreateRunRequest { image, defaults: Some(call_defaults), ..Default::default() }
    } else {
        let snapshot = snapshots::find(key, &name.name).await?.into_iter().next();
        let snapshot = snapshot.filter(|_| name.has_default_tag()).ok_or_else(|| not_found(&name))?;
        CreateRunRequest { snapshot, ..Default::default() }
    };
    Ok((name.name, Launch { request, ..Default::default() }))
}

/// Whether `name` is a built-in template or one that the key has built.
pub async fn exists(key: &Key, name: &str) -> Result<bool> {
    Ok(defaults::NAMES.contains(&name) || !catalog::versions_of(key, name).await?.is_empty())
}

fn not_found(name: &TemplateName) -> Error {
    Error::not_found(format!("template '{name}' not found"))
}
