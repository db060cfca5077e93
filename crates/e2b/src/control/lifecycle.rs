//! Connects to a sandbox, moves its deadline, pauses it and kills it.

use std::time::{Duration, SystemTime};

use axum::Json;
use axum::extract::Path;
use http::StatusCode;
use sandboxd_proto::v1::{DestroyRunRequest, ExtendRunRequest, PauseRunRequest, ResumeRunRequest, RunState};
use serde::Deserialize;
use serde_json::Value;

use super::create::DEFAULT_TIMEOUT_SECONDS;
use super::info::with_tokens;
use super::request::{JsonBody, OtherFields, RequestContext, time_order, ttl};
use crate::error::{Error, Result};
use crate::key::Key;

#[derive(Deserialize)]
pub struct Connect {
    timeout: Option<u32>,
    memory: Option<bool>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Deserialize)]
pub struct Timeout {
    timeout: u32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Pause {
    memory: Option<bool>,
    /// The daemon always refuses to pause a Run that does not respond.
    #[serde(rename = "requireHealthyGuest")]
    _require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    other: OtherFields,
}

/// Resumes the sandbox if it is paused. A running sandbox never loses time by this.
pub async fn connect(
    context: RequestContext,
    Path(id): Path<String>,
    JsonBody(body): JsonBody<Connect>,
) -> Result<(StatusCode, Json<Value>)> {
    body.other.refuse()?;
    let run = context.key.run(&id).await?;
    let is_paused = run.state() == RunState::Paused;
    if is_paused && body.memory == Some(false) {
        return Err(Error::unsupported("rebooting a paused sandbox"));
    }
    let seconds = body.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    let deadline = SystemTime::now() + Duration::from_secs(seconds.into());
    if is_paused || time_order(Some(deadline.into())) > time_order(run.expire_time) {
        extend(&context.key, &id, seconds).await?;
    }
    if is_paused {
        context.key.client.runs().resume_run(ResumeRunRequest { run_id: id }).await?;
    }
    Ok((if is_paused { StatusCode::CREATED } else { StatusCode::OK }, Json(with_tokens(&context, &run))))
}

pub async fn set_timeout(
    RequestContext { key, .. }: RequestContext,
    Path(id): Path<String>,
    JsonBody(body): JsonBody<Timeout>,
) -> Result<StatusCode> {
    key.sandbox(&id).await?;
    extend(&key, &id, body.timeout).await.map(|()| StatusCode::NO_CONTENT)
}

async fn extend(key: &Key, id: &str, seconds: u32) -> Result<()> {
    key.client.runs().extend_run(ExtendRunRequest { run_id: id.into(), ttl: Some(ttl(seconds)) }).await?;
    Ok(())
}

pub async fn pause(
    RequestContext { key, .. }: RequestContext,
    Path(id): Path<String>,
    JsonBody(body): JsonBody<Pause>,
) -> Result<StatusCode> {
    body.other.refuse()?;
    if body.memory == Some(false) {
        return Err(Error::unsupported("a pause that drops the sandbox's memory"));
    }
    // A Run that was paused by other means still has a running deadline.
    if key.run(&id).await?.remaining_ttl.is_some() {
        return Err(Error::new(StatusCode::CONFLICT, "the sandbox is already paused"));
    }
    key.client.runs().pause_run(PauseRunRequest { run_id: id, stop_deadline: true }).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn kill(RequestContext { key, .. }: RequestContext, Path(id): Path<String>) -> Result<StatusCode> {
    key.run(&id).await?;
    key.client.runs().destroy_run(DestroyRunRequest { run_id: id }).await?;
    Ok(StatusCode::NO_CONTENT)
}
