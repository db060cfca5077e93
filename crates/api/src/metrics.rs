//! The monitoring server, which answers `GET /metrics` and `GET /ready`. It uses plain HTTP and serves anyone
//! who can reach its port.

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

use sandboxd_gate::Gate;

const MAX_CONNECTIONS: usize = 256;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
const OPEN_METRICS_CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Serves on `listener`, if there is one. Never returns.
pub async fn serve_metrics(gate: &Arc<Gate>, listener: Option<TcpListener>) {
    let Some(listener) = listener else { return pending().await };
    let (mut connections, scrape_lock) = (VecDeque::new(), Arc::new(Mutex::new(())));
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (gate, scrape_lock) = (gate.clone(), scrape_lock.clone());
        let service = service_fn(move |request| handle(gate.clone(), scrape_lock.clone(), request));
        let connection =
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
        connections.push_back(tokio::spawn(timeout(CONNECTION_TIMEOUT, connection)));
        connections.retain(|task| !task.is_finished());
        // The oldest connections are closed first, so that idle connections cannot lock out a health check.
        connections.drain(..connections.len().saturating_sub(MAX_CONNECTIONS)).for_each(|task| task.abort());
    }
}

async fn handle(
    gate: Arc<Gate>,
    scrape_lock: Arc<Mutex<()>>,
    request: Request<Incoming>,
) -> Result<Response<String>, Infallible> {
    let text_response = |status, text: String| {
        let mut response = Response::new(text + "\n");
        *response.status_mut() = status;
        Ok(response)
    };
    match (request.method(), request.uri().path()) {
        (&Method::GET, "/metrics") => {}
        (&Method::GET, "/ready") if gate.is_draining() => {
            return text_response(StatusCode::SERVICE_UNAVAILABLE, "draining".into());
        }
        (&Method::GET, "/ready") => return text_response(StatusCode::OK, "ready".into()),
        _ => {
            return text_response(StatusCode::NOT_FOUND, "there are only GET /metrics and GET /ready".into());
        }
    }
    // Scrapes run one at a time, because each reads the cgroup of every Run. The blocking task owns the lock,
    // so it stays held even if the scraper disconnects.
    let guard = scrape_lock.lock_owned().await;
    let render = move || {
        let (gauges, _guard) = (gate.runs.measure()?, guard);
        gauges.draining.set(gate.is_draining().into());
        anyhow::Ok(gauges.render()?)
    };
    match tokio::task::spawn_blocking(render).await.unwrap_or_else(|panic| Err(panic.into())) {
        Ok(text) => {
            let mut response = Response::new(text);
            response
                .headers_mut()
                .insert(CONTENT_TYPE, http::HeaderValue::from_static(OPEN_METRICS_CONTENT_TYPE));
            Ok(response)
        }
        Err(error) => text_response(StatusCode::INTERNAL_SERVER_ERROR, format!("{error:#}")),
    }
}
