//! Creates, lists, restarts and removes code contexts.
//!
//! The SDKs send only the traffic token with these requests. Its holder cannot send code, but each context
//! starts a kernel, so their number is limited.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use axum::body::Body;
use axum::extract::{Path, State};
use axum::routing::{delete, get, post};
use axum::{Json, Router};
use http::StatusCode;
use sandboxd_model::lock;
use sandboxd_proto::v1::{
    CodeContext, CreateCodeContextRequest, DeleteCodeContextRequest, ListCodeContextsRequest,
    RestartCodeContextRequest,
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{MAX_REQUEST_MIB, to_error};
use crate::error::{Error, Result};
use crate::sandbox::Sandbox;

const MAX_PER_SANDBOX: usize = 32;

pub fn router() -> Router {
    Router::new()
        .route("/contexts", get(list).post(create))
        .route("/contexts/{id}", delete(remove))
        .route("/contexts/{id}/restart", post(restart))
        .with_state(CreationLocks::default())
}

#[derive(Deserialize)]
struct NewContext {
    cwd: Option<String>,
    language: Option<String>,
}

/// A lock for each sandbox in which a context is being created. It makes the limit exact.
#[derive(Clone, Default)]
struct CreationLocks(Arc<Mutex<HashMap<String, Weak<CreationLock>>>>);

type CreationLock = tokio::sync::Mutex<()>;

impl CreationLocks {
    fn get(&self, sandbox_id: &str) -> Arc<CreationLock> {
        let mut locks = lock(&self.0);
        locks.retain(|_, entry| entry.strong_count() > 0);
        let found = locks.get(sandbox_id).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(sandbox_id.into(), Arc::downgrade(&found));
        found
    }
}

async fn create(State(locks): State<CreationLocks>, sandbox: Sandbox, body: Body) -> Result<Json<Value>> {
    let (NewContext { cwd, language }, _reservation) =
        sandbox.budget.read_body(body, MAX_REQUEST_MIB).await?;
    let guard = locks.get(&sandbox.id).lock_owned().await;
    if all(&sandbox).await?.len() >= MAX_PER_SANDBOX {
        let problem = format!("the sandbox has {MAX_PER_SANDBOX} code contexts; remove one first");
        return Err(Error::new(StatusCode::TOO_MANY_REQUESTS, problem));
    }
    let request = CreateCodeContextRequest {
        run_id: sandbox.id,
        language: language.unwrap_or_default(),
        workdir: cwd.unwrap_or_default(),
    };
    // The work is a task of its own, so that a client cannot release the lock early by disconnecting.
    let creating = tokio::spawn(async move {
        let _guard = guard;
        sandbox.client.code().create_code_context(request).await.map_err(to_error)
    });
    let response = creating.await.map_err(std::io::Error::from)??;
    Ok(Json(describe(response.into_inner().context.unwrap_or_default())))
}

async fn list(sandbox: Sandbox) -> Result<Json<Value>> {
    Ok(Json(all(&sandbox).await?.into_iter().map(describe).collect()))
}

async fn restart(sandbox: Sandbox, Path(context_id): Path<String>) -> Result<Json<()>> {
    let request = RestartCodeContextRequest { run_id: sandbox.id, context_id };
    sandbox.client.code().restart_code_context(request).await.map_err(to_error)?;
    Ok(Json(()))
}

async fn remove(sandbox: Sandbox, Path(context_id): Path<String>) -> Result<Json<()>> {
    let request = DeleteCodeContextRequest { run_id: sandbox.id, context_id };
    sandbox.client.code().delete_code_context(request).await.map_err(to_error)?;
    Ok(Json(()))
}

async fn all(sandbox: &Sandbox) -> Result<Vec<CodeContext>> {
    let request = ListCodeContextsRequest { run_id: sandbox.id.clone() };
    Ok(sandbox.client.code().list_code_contexts(request).await.map_err(to_error)?.into_inner().contexts)
}

fn describe(context: CodeContext) -> Value {
    json!({"id": context.id, "language": context.language, "cwd": context.workdir})
}
