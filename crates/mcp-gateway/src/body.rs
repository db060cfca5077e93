//! Reads the one JSON-RPC message in the body of a POST request, with limits on its size and its time.

use std::sync::Arc;
use std::time::Duration;

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use sandboxd_model::units::{format_duration, format_size};
use sandboxd_parsers::jsonrpc::{Id, Line, Message};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::refusal::{Refusal, Result};
use crate::response::JSON;

const TIMEOUT: Duration = Duration::from_secs(30);

/// Returns the message, and a permit for its bytes from `budget`. `id` is set if the message is a request,
/// even one that is refused.
pub async fn read_message(
    headers: &HeaderMap,
    body: Incoming,
    max_bytes: usize,
    budget: &Arc<Semaphore>,
    id: &mut Option<Id>,
) -> Result<(Message, OwnedSemaphorePermit)> {
    let media_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()?.split(';').next());
    if !media_type.is_some_and(|name| name.trim().eq_ignore_ascii_case(JSON))
        || headers.get(CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity")
    {
        let message = "the body must be application/json, with no compression";
        return Err(Refusal::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
    }
    let (bytes, permit) =
        tokio::time::timeout(TIMEOUT, read(body, max_bytes, budget)).await.map_err(|_| {
            let message = format!("the body did not arrive within {}", format_duration(TIMEOUT));
            Refusal::new(StatusCode::REQUEST_TIMEOUT, message)
        })??;
    match Message::parse(&Line::Whole(bytes)) {
        Ok(message) => {
            *id = message.id().filter(|_| !message.method.is_empty()).cloned();
            Ok((message, permit))
        }
        Err(invalid) => {
            *id = <[Id; 1]>::try_from(invalid.requests).ok().map(|[id]| id);
            Err(Refusal::invalid(format!("the message was refused: {}", invalid.why)).with_code(invalid.code))
        }
    }
}

async fn read(
    mut body: Incoming,
    max_bytes: usize,
    budget: &Arc<Semaphore>,
) -> Result<(Vec<u8>, OwnedSemaphorePermit)> {
    let too_large = || {
        let message = format!("the body is larger than {}", format_size(max_bytes as u64));
        Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    let expected = body.size_hint().exact().unwrap_or(max_bytes as u64);
    if expected > max_bytes as u64 {
        return Err(too_large());
    }
    let permit = budget.clone().acquire_many_owned(expected as u32).await.map_err(|_| too_large())?;
    let mut bytes = Vec::new();
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Refusal::invalid(format!("the body is incomplete: {error}")))?;
        let data = frame.into_data().unwrap_or_default();
        if bytes.len() + data.len() > max_bytes {
            return Err(too_large());
        }
        bytes.extend(data);
    }
    Ok((bytes, permit))
}
