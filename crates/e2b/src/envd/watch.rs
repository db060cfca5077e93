//! The RPCs that watch a folder. `WatchDir` streams the changes. The synchronous Python SDK instead creates a
//! watcher and polls it, so the endpoint has to hold a watcher's changes in between.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::Router;
use futures_util::{StreamExt, TryStreamExt, stream};
use http::StatusCode;
use sandboxd_model::lock;
use sandboxd_proto::v1::{FileEvent, FileEventType, WatchDirectoryRequest};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::connect::{Messages, Rpc, server_stream, unary};
use super::files::{Entry, Files};
use crate::error::{Error, Result};

const MAX_WATCHERS_PER_SANDBOX: usize = 32;
/// The most JSON that a watcher holds between two polls. That is about 20,000 changes with short names.
const MAX_HELD_BYTES: usize = 1 << 20;
/// How long a poll waits if there are no changes. One that the client has just made may still be on its way.
const POLL_WAIT: Duration = Duration::from_millis(100);
/// How long a watcher that has ended is kept, so that its client can learn why it ended.
const ENDED_RETENTION: Duration = Duration::from_secs(600);

pub fn router() -> Router {
    let [creating, polling, removing] = std::array::repeat(Watchers::default());
    Router::new()
        .route(
            "/filesystem.Filesystem/WatchDir",
            server_stream(stream_changes, json!({"keepalive": {}}), Duration::ZERO),
        )
        .route(
            "/filesystem.Filesystem/CreateWatcher",
            unary(move |rpc, request| creating.clone().create(rpc, request)),
        )
        .route(
            "/filesystem.Filesystem/GetWatcherEvents",
            unary(move |rpc, request| polling.clone().poll(rpc, request)),
        )
        .route(
            "/filesystem.Filesystem/RemoveWatcher",
            unary(move |rpc, request| removing.clone().remove(rpc, request)),
        )
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WatchRequest {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WatcherRequest {
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

async fn stream_changes(rpc: Rpc, request: WatchRequest) -> Result<Messages> {
    let changes = begin(rpc, request)
        .await?
        .map_ok(|events| stream::iter(events.into_iter().map(|event| Ok(json!({"filesystem": event})))));
    Ok(stream::iter([Ok(json!({"start": {}}))]).chain(changes.try_flatten()).boxed())
}

/// Returns once the folder is being watched. Each item of the stream has the changes that arrived together.
async fn begin(rpc: Rpc, request: WatchRequest) -> Result<Messages<Vec<Value>>> {
    let files = Files::new(rpc.sandbox, rpc.user);
    let folder = if request.include_entry { Some(files.stat(&request.path).await?.path) } else { None };
    let watch =
        WatchDirectoryRequest { location: files.location(&request.path)?, recursive: request.recursive };
    let mut responses = files.client().watch_directory(watch).await?.into_inner();
    // The first message only says that the watch has begun.
    responses.message().await?;
    let changes = responses.err_into().and_then(move |response| {
        let (files, folder) = (files.clone(), folder.clone());
        async move {
            let mut events = Vec::new();
            for event in &response.events {
                events.push(describe(event, &files, folder.as_deref()).await);
            }
            Ok(events)
        }
    });
    Ok(changes.boxed())
}

/// Describes a change. If `folder` is given, the description includes the file as it is now, if it exists.
async fn describe(event: &FileEvent, files: &Files, folder: Option<&str>) -> Value {
    let (kind, may_exist) = match event.r#type() {
        FileEventType::Created => ("EVENT_TYPE_CREATE", true),
        FileEventType::Written => ("EVENT_TYPE_WRITE", true),
        FileEventType::AttributesChanged => ("EVENT_TYPE_CHMOD", true),
        FileEventType::Removed => ("EVENT_TYPE_REMOVE", false),
        FileEventType::Renamed => ("EVENT_TYPE_RENAME", false),
        FileEventType::Unspecified => ("EVENT_TYPE_UNSPECIFIED", false),
    };
    let mut description = json!({"name": event.path, "type": kind});
    if let Some(folder) = folder.filter(|_| may_exist)
        && let Ok(info) = files.stat(&format!("{folder}/{}", event.path)).await
    {
        description["entry"] = json!(Entry::from(&info));
    }
    description
}

/// The watchers that are polled, by the sandbox's id and then by their own.
#[derive(Clone, Default)]
struct Watchers(Arc<Mutex<HashMap<String, HashMap<String, Watcher>>>>);

struct Watcher {
    held: watch::Sender<Held>,
    /// Stops the watcher's task when the watcher is removed.
    _stop: DropGuard,
}

/// What has happened since a watcher was last polled.
#[derive(Default)]
struct Held {
    events: Vec<Value>,
    bytes: usize,
    /// Why the watcher has ended, if it has.
    ended: Option<Error>,
}

impl Watchers {
    async fn create(self, rpc: Rpc, request: WatchRequest) -> Result<Value> {
        let (sandbox_id, id) = (rpc.sandbox.id.clone(), format!("{:032x}", rand::random::<u128>()));
        let changes = begin(rpc, request).await?;
        let (held, stop) = (watch::Sender::new(Held::default()), CancellationToken::new());
        let watcher = Watcher { held: held.clone(), _stop: stop.clone().drop_guard() };
        self.insert(&sandbox_id, &id, watcher)?;
        let response = json!({"watcherId": id});
        tokio::spawn(stop.run_until_cancelled_owned(async move {
            let error = hold_changes(changes, &held).await;
            held.send_modify(|held| held.ended = Some(error));
            tokio::time::sleep(ENDED_RETENTION).await;
            self.take(&sandbox_id, &id);
        }));
        Ok(response)
    }

    async fn poll(self, rpc: Rpc, WatcherRequest { watcher_id }: WatcherRequest) -> Result<Value> {
        let held =
            lock(&self.0).get(&rpc.sandbox.id).and_then(|all| Some(all.get(&watcher_id)?.held.clone()));
        let held = held.ok_or_else(no_watcher)?;
        let mut updates = held.subscribe();
        let news = updates.wait_for(|held| !held.events.is_empty() || held.ended.is_some());
        let _ = tokio::time::timeout(POLL_WAIT, news).await;
        let (mut events, mut ended) = (Vec::new(), None);
        held.send_modify(|held| {
            (events, ended, held.bytes) = (std::mem::take(&mut held.events), held.ended.clone(), 0);
        });
        match ended {
            Some(error) if events.is_empty() => Err(error),
            _ => Ok(json!({"events": events})),
        }
    }

    async fn remove(self, rpc: Rpc, WatcherRequest { watcher_id }: WatcherRequest) -> Result<Value> {
        self.take(&rpc.sandbox.id, &watcher_id).map(|_| json!({})).ok_or_else(no_watcher)
    }

    fn insert(&self, sandbox_id: &str, id: &str, watcher: Watcher) -> Result<()> {
        let mut sandboxes = lock(&self.0);
        let watchers = sandboxes.entry(sandbox_id.into()).or_default();
        if watchers.len() >= MAX_WATCHERS_PER_SANDBOX {
            let problem = format!("the sandbox has {MAX_WATCHERS_PER_SANDBOX} watchers; stop one first");
            return Err(Error::new(StatusCode::TOO_MANY_REQUESTS, problem));
        }
        watchers.insert(id.into(), watcher);
        Ok(())
    }

    fn take(&self, sandbox_id: &str, id: &str) -> Option<Watcher> {
        let mut sandboxes = lock(&self.0);
        let watchers = sandboxes.get_mut(sandbox_id)?;
        let watcher = watchers.remove(id);
        if watchers.is_empty() {
            sandboxes.remove(sandbox_id);
        }
        watcher
    }
}

/// Adds changes to `held` for as long as it can, and returns the error that says why it stopped.
async fn hold_changes(mut changes: Messages<Vec<Value>>, held: &watch::Sender<Held>) -> Error {
    loop {
        let events = match changes.next().await {
            Some(Ok(events)) => events,
            Some(Err(error)) => return error,
            None => return Error::not_found("the watched folder was removed or moved"),
        };
        if held.borrow().bytes > MAX_HELD_BYTES {
            let problem = "the watcher has stopped, because too many changes happened between two polls";
            return Error::new(StatusCode::INTERNAL_SERVER_ERROR, problem);
        }
        held.send_modify(|held| {
            held.bytes += events.iter().map(|event| event.to_string().len()).sum::<usize>();
            held.events.extend(events);
        });
    }
}

fn no_watcher() -> Error {
    Error::not_found("the watcher has been stopped, or was lost when the endpoint restarted; watch again")
}
