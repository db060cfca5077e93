//! E2B's REST API, through which a key manages its sandboxes, snapshots and templates.

pub mod create;
mod info;
mod lifecycle;
mod network;
pub mod request;
pub mod snapshots;

use axum::Router;
use axum::routing::{get, post, put};
use http::{Method, Uri};
use sandboxd_model::clip;

pub use self::request::RequestContext;
use crate::error::Error;
use crate::templates;

pub fn router() -> Router {
    Router::new()
        .route("/sandboxes", post(create::create).get(info::list_running))
        .route("/v2/sandboxes", post(create::create).get(info::list))
        .route("/sandboxes/{id}", get(info::describe).delete(lifecycle::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/resume", post(lifecycle::connect))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/metrics", get(info::metrics))
        .route("/sandboxes/{id}/network", put(network::update))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/sandboxes/{id}/fork", post(snapshots::fork))
        .route("/snapshots", get(snapshots::list))
        .merge(templates::router())
        .method_not_allowed_fallback(unsupported)
        .fallback(unsupported)
}

async fn unsupported(method: Method, uri: Uri) -> Error {
    Error::unsupported(format!("{method} {}", clip(uri.path(), 200)))
}
