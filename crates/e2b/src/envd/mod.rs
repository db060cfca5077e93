//! Serves the API of `envd`, the program that E2B runs in each sandbox for its processes and files.
//!
//! Nothing of E2B's runs in a Run. Each request becomes a request to the daemon's `CallService` or
//! `FileService`. [`connect`] has the RPC protocol, [`process`] and [`filesystem`] have the two services, and
//! [`transfer`] has the plain HTTP requests for a file's contents.

mod connect;
mod files;
mod filesystem;
mod process;
mod process_events;
mod transfer;
mod watch;

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::routing::get;
use axum::{Json, Router};
use http::StatusCode;
use sandboxd_proto::v1::RunState;
use serde_json::{Value, json};

pub use self::connect::with_keepalives;
use crate::error::{Error, Result};
use crate::metrics::measure;
use crate::sandbox::Sandbox;

pub fn router() -> Router {
    Router::new()
        .route("/health", get(health))
        .route("/envs", get(envs))
        .route("/metrics", get(metrics))
        .merge(process::router())
        .merge(filesystem::router())
        .merge(watch::router())
        .merge(transfer::router())
}

/// Succeeds only if the sandbox is running. The SDKs' `is_running` relies on the status 502 otherwise.
pub async fn health(sandbox: Sandbox) -> Result<StatusCode> {
    match sandbox.run().await.map_err(Error::inside_sandbox)?.state() {
        RunState::Running => Ok(StatusCode::NO_CONTENT),
        _ => Err(Error::no_sandbox().inside_sandbox()),
    }
}

async fn envs(sandbox: Sandbox) -> Result<Json<BTreeMap<String, String>>> {
    Ok(Json(sandbox.run().await.map_err(Error::inside_sandbox)?.defaults.unwrap_or_default().env))
}

async fn metrics(sandbox: Sandbox) -> Result<Json<Value>> {
    let metrics = measure(&sandbox.client, &sandbox.id).await.map_err(Error::inside_sandbox)?;
    Ok(Json(json!({
        "ts": SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs(),
        "cpu_count": metrics.cpu_count,
        "cpu_used_pct": metrics.cpu_used_percent,
        "mem_total": metrics.memory_total,
        "mem_used": metrics.memory_used,
        "mem_total_mib": metrics.memory_total >> 20,
        "mem_used_mib": metrics.memory_used >> 20,
        "disk_total": metrics.disk_total,
        "disk_used": metrics.disk_used,
    })))
}
