//! `GET /metrics` and `GET /ready`, in plain HTTP and for anyone who can reach the port.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use http::header::CONTENT_TYPE;
use http::{Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use crate::gate::Gate;

const MAX_CONNECTIONS: usize = 256;
const PATIENCE: Duration = Duration::from_secs(10);
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Never returns.
pub async fn serve_metrics(gate: &Arc<Gate>, listener: Option<TcpListener>) {
    let Some(listener) = listener else { return pending().await };
    let (mut open, turn) = (VecDeque::new(), Arc::new(Mutex::new(())));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (gate, turn) = (gate.clone(), turn.clone());
        let service = service_fn(move |request| answer(gate.clone(), turn.clone(), request));
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        open.push_back(tokio::spawn(timeout(PATIENCE, connection)));
        open.retain(|task| !task.is_finished());
        // The oldest, so that idle connections cannot keep a health check out.
        open.drain(..open.len().saturating_sub(MAX_CONNECTIONS)).for_each(|task| task.abort());
    }
}

async fn answer(
    gate: Arc<Gate>,
    turn: Arc<Mutex<()>>,
    request: Request<Incoming>,
) -> Result<Response<String>, Infallible> {
    let say = |status, text: String| {
        let mut response = Response::new(text + "\n");
        *response.status_mut() = status;
        Ok(response)
    };
    match (request.method(), request.uri().path()) {
        (&Method::GET, "/metrics") => {}
        (&Method::GET, "/ready") if gate.is_draining() => {
            return say(StatusCode::SERVICE_UNAVAILABLE, "draining".into());
        }
        (&Method::GET, "/ready") => return say(StatusCode::OK, "ready".into()),
        _ => return say(StatusCode::NOT_FOUND, "there are only GET /metrics and GET /ready".into()),
    }
    // One at a time, because a scrape reads the cgroup of every Run. The turn outlasts a scraper that hangs up.
    let turn = turn.lock_owned().await;
    let render = move || {
        let (gauges, _turn) = (gate.runs.measure()?, turn);
        gauges.draining.set(gate.is_draining().into());
        anyhow::Ok(gauges.render()?)
    };
    match tokio::task::spawn_blocking(render).await.unwrap_or_else(|panic| Err(panic.into())) {
        Ok(text) => {
            let mut response = Response::new(text);
            response.headers_mut().insert(CONTENT_TYPE, http::HeaderValue::from_static(OPEN_METRICS));
            Ok(response)
        }
        Err(error) => say(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")),
    }
}
