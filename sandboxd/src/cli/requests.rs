//! Helpers that send a request several times: until the daemon is reachable again, for each page of a
//! listing, or for each name on the command line.

use std::time::{Duration, Instant};

use anyhow::Result;
use tonic::Status;

use super::errors::{describe_status, is_interruption};
use super::print_notice;

/// How long to keep trying to reach the daemon. This equals the time for which the guest agent retains a
/// call's output after the daemon has died.
pub const RECONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// Retries an idempotent request for up to `RECONNECT_TIMEOUT` while the daemon cannot be reached.
pub async fn retry<T, F: Future<Output = Result<T, Status>>>(
    request: impl FnMut() -> F,
) -> Result<T, Status> {
    retry_if(is_interruption, Duration::from_millis(100), request).await
}

/// Retries an idempotent request for up to `RECONNECT_TIMEOUT` while its error is temporary, and waits for
/// `delay` between attempts.
pub async fn retry_if<T, F: Future<Output = Result<T, Status>>>(
    is_temporary: fn(&Status) -> bool,
    delay: Duration,
    mut request: impl FnMut() -> F,
) -> Result<T, Status> {
    let mut first_failure = None;
    loop {
        match request().await {
            Err(status)
                if is_temporary(&status)
                    && first_failure.get_or_insert_with(Instant::now).elapsed() < RECONNECT_TIMEOUT =>
            {
                tokio::time::sleep(delay).await;
            }
            outcome => return outcome,
        }
    }
}

/// Collects every page of a listing. `fetch` takes a page token, and returns that page's items and the next
/// page's token.
pub async fn all_pages<T, F: Future<Output = Result<(Vec<T>, String)>>>(
    fetch: impl Fn(String) -> F,
) -> Result<Vec<T>> {
    let (mut all, mut token) = fetch(String::new()).await?;
    while !token.is_empty() {
        let page;
        (page, token) = fetch(token).await?;
        all.extend(page);
    }
    Ok(all)
}

/// Calls `remove` for each name, and continues after a failure. Returns the exit status, which is 1 if any
/// removal failed.
pub async fn remove_each<T>(names: Vec<String>, remove: impl AsyncFn(String) -> Result<T, Status>) -> i32 {
    let mut exit_status = 0;
    for name in names {
        if let Err(status) = remove(name).await {
            print_notice(&describe_status(&status));
            exit_status = 1;
        }
    }
    exit_status
}
