//! Saves sandboxes as snapshots, and forks them.
//!
//! The daemon's name for a snapshot is `e2b.KEY.NAME.RANDOM`. The random part lets a new snapshot be complete
//! before it replaces an older one with the same name.

use std::cmp::Reverse;
use std::collections::HashSet;

use axum::Json;
use axum::extract::Path;
use axum::response::Response;
use futures_util::future::join_all;
use http::StatusCode;
use sandboxd_model::random_id;
use sandboxd_proto::v1::{
    Backend, CreateRunRequest, CreateSnapshotRequest, DeleteSnapshotRequest, ListSnapshotsRequest, Snapshot,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::create::{DEFAULT_TIMEOUT_SECONDS, Launch};
use super::info::with_tokens;
use super::request::{JsonBody, OtherFields, Paging, Params, RequestContext, time_order, ttl};
use crate::error::{Error, Result};
use crate::key::Key;
use crate::pages::{self, PAGE_SIZE};
use crate::templates::{self, TemplateName};

const MAX_FORKS: usize = 20;
/// The daemon removes the temporary snapshot of a fork after this long, if the endpoint has not.
const FORK_SNAPSHOT_SECONDS: u32 = 600;

#[derive(Deserialize)]
pub struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    other: OtherFields,
}

#[derive(Deserialize)]
pub struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

#[derive(Deserialize)]
pub struct Fork {
    timeout: Option<u32>,
    count: Option<usize>,
    #[serde(flatten)]
    other: OtherFields,
}

/// Returns the key's snapshots with the names that it gave them, newest first.
async fn all(key: &Key) -> Result<Vec<(String, Snapshot)>> {
    let prefix = format!("e2b.{}.", key.name);
    let listed = pages::read_all(|page_token| async move {
        let request = ListSnapshotsRequest { page_size: PAGE_SIZE, page_token };
        let page = key.client.snapshots().list_snapshots(request).await?.into_inner();
        Ok((page.snapshots, page.next_page_token))
    });
    let own = listed.await?.into_iter().filter(|snapshot| snapshot.owner == key.caller);
    let mut snapshots = Vec::from_iter(own.filter_map(|snapshot| {
        let (name, _) = snapshot.name.strip_prefix(&prefix)?.rsplit_once('.')?;
        Some((name.to_owned(), snapshot))
    }));
    snapshots.sort_by_key(|(_, snapshot)| Reverse(time_order(snapshot.create_time)));
    Ok(snapshots)
}

/// Returns the daemon's names for the snapshots that the key calls `name`, newest first.
pub async fn find(key: &Key, name: &str) -> Result<Vec<String>> {
    Ok(all(key)
        .await?
        .into_iter()
        .filter(|(own, _)| own == name)
        .map(|(_, snapshot)| snapshot.name)
        .collect())
}

pub async fn delete(key: &Key, stored_name: String) -> Result<()> {
    let request = DeleteSnapshotRequest { name: stored_name, ..Default::default() };
    key.client.snapshots().delete_snapshot(request).await?;
    Ok(())
}

pub async fn create(
    RequestContext { key, .. }: RequestContext,
    Path(id): Path<String>,
    JsonBody(body): JsonBody<NewSnapshot>,
) -> Result<(StatusCode, Json<Value>)> {
    body.other.refuse()?;
    let has_memory = key.run(&id).await?.backend() == Backend::Microvm;
    match body.memory {
        Some(true) if !has_memory => return Err(Error::unsupported("saving the memory of a jail")),
        Some(false) if has_memory => return Err(Error::unsupported("saving a microVM without its memory")),
        _ => {}
    }
    let name = TemplateName::parse(&body.name.unwrap_or_else(random_id))?;
    if !name.has_default_tag() {
        return Err(Error::unsupported("tags on a snapshot"));
    }
    let name = name.name;
    if templates::exists(&key, &name).await? {
        return Err(Error::new(StatusCode::CONFLICT, format!("{name} is the name of a template")));
    }
    let stored_name = format!("e2b.{}.{name}.{}", key.name, random_id());
    key.client
        .snapshots()
        .create_snapshot(CreateSnapshotRequest { run_id: id, name: stored_name, ttl: None })
        .await?;
    for replaced in find(&key, &name).await?.into_iter().skip(1) {
        // If this fails, the older snapshot stays hidden until it expires.
        _ = delete(&key, replaced).await;
    }
    Ok((StatusCode::CREATED, Json(to_json(&name))))
}

pub async fn list(
    context: RequestContext,
    Params(filter): Params<Filter>,
    Params(page): Params<Paging>,
) -> Result<Response> {
    let wanted_name = filter.name.as_deref().map(TemplateName::parse).transpose()?;
    let mut seen = HashSet::new();
    let snapshots = all(&context.key).await?.into_iter().filter(|(name, snapshot)| {
        seen.insert(name.clone())
            && filter.sandbox.as_ref().is_none_or(|id| *id == snapshot.run_id)
            && wanted_name.as_ref().is_none_or(|wanted| wanted.name == *name && wanted.has_default_tag())
    });
    Ok(page.respond(snapshots.map(|(name, snapshot)| (snapshot.create_time, snapshot.name, to_json(&name)))))
}

fn to_json(name: &str) -> Value {
    json!({"snapshotID": name, "names": [name]})
}

/// Makes copies of a sandbox, which have its settings and its egress rules. Each copy can fail by itself.
pub async fn fork(
    context: RequestContext,
    Path(id): Path<String>,
    JsonBody(body): JsonBody<Fork>,
) -> Result<(StatusCode, Json<Vec<Value>>)> {
    body.other.refuse()?;
    let count = body.count.unwrap_or(1);
    if !(1..=MAX_FORKS).contains(&count) {
        return Err(Error::invalid(format!("count must be from 1 to {MAX_FORKS}")));
    }
    let key = &context.key;
    let run = key.run(&id).await?;
    let snapshot = format!("e2b-fork.{}", random_id());
    let save =
        CreateSnapshotRequest { run_id: id, name: snapshot.clone(), ttl: Some(ttl(FORK_SNAPSHOT_SECONDS)) };
    key.client.snapshots().create_snapshot(save).await?;
    let request = CreateRunRequest {
        snapshot: snapshot.clone(),
        ttl: Some(ttl(body.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS))),
        egress: run.egress,
        omit_profile_egress: true,
        pause_at_deadline: run.pause_at_deadline,
        ..Default::default()
    };
    let launch = Launch { request, ..Default::default() };
    let copies = join_all((0..count).map(|_| launch.clone().start(key))).await;
    _ = delete(key, snapshot).await;
    let to_result = |copy: Result<_>| match copy {
        Ok(run) => json!({"sandbox": with_tokens(&context, &run)}),
        Err(error) => json!({"error": {"code": error.status.as_u16(), "message": error.message}}),
    };
    Ok((StatusCode::CREATED, Json(copies.into_iter().map(to_result).collect())))
}
