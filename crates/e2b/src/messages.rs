//! Reads the JSON messages that are sent to a sandbox, within limits on their size, their time to arrive and
//! the memory that one key's messages take together.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use futures_util::TryStreamExt;
use http::StatusCode;
use sandboxd_model::clip;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};
use tokio_util::io::StreamReader;

use crate::error::{Error, Result};

const MAX_MIB_PER_KEY: usize = 128;
/// A message is read in chunks of this size. The first is not counted against the budget, so that a command
/// can still be started or killed while the budget is used up.
const CHUNK_BYTES: usize = 16 << 10;
/// A message has this long to arrive, and [`TIME_PER_MIB`] more for each MiB that has arrived.
const BASE_TIME: Duration = Duration::from_secs(10);
const TIME_PER_MIB: Duration = Duration::from_secs(4);

/// The memory that one key's messages may take, with one permit for each byte.
#[derive(Clone)]
pub struct Budget(Arc<Semaphore>);

/// A message's share of the budget. Keep it for as long as the message's contents.
#[derive(Default)]
pub struct Reservation(Vec<OwnedSemaphorePermit>);

impl Default for Budget {
    fn default() -> Self {
        Self(Semaphore::new(MAX_MIB_PER_KEY << 20).into())
    }
}

impl Budget {
    /// Reads and parses a message that is a request's whole body.
    pub async fn read_body<T: DeserializeOwned>(
        &self,
        body: Body,
        max_mib: usize,
    ) -> Result<(T, Reservation)> {
        let max_bytes = max_mib << 20;
        let (message, reservation) =
            self.read(reader(body).take(max_bytes as u64 + 1), Instant::now()).await?;
        if message.len() > max_bytes {
            return Err(too_large(max_mib));
        }
        Ok((parse(&message)?, reservation))
    }

    /// Reads and parses a message that follows its length in four bytes.
    pub async fn read_with_length<T: DeserializeOwned>(
        &self,
        reader: &mut (impl AsyncRead + Unpin),
        max_mib: usize,
    ) -> Result<(T, Reservation)> {
        let start = Instant::now();
        let length = in_time(start, 0, reader.read_u32()).await?;
        if length as usize > max_mib << 20 {
            return Err(too_large(max_mib));
        }
        let (message, reservation) = self.read(reader.take(length.into()), start).await?;
        if message.len() < length as usize {
            return Err(Error::invalid("the request ends in the middle of a message"));
        }
        Ok((parse(&message)?, reservation))
    }

    async fn read(
        &self,
        mut reader: impl AsyncRead + Unpin,
        start: Instant,
    ) -> Result<(Vec<u8>, Reservation)> {
        // The buffer grows as the bytes arrive, so that a length alone takes no memory.
        let (mut message, mut reservation) = (Vec::new(), Reservation::default());
        loop {
            let (arrived, mut chunk) = (message.len(), (&mut reader).take(CHUNK_BYTES as u64));
            let count = in_time(start, arrived, chunk.read_to_end(&mut message)).await?;
            if arrived > 0 {
                let permit = self.0.clone().try_acquire_many_owned(count as u32);
                reservation.0.push(permit.map_err(|_| over_budget())?);
            }
            if count < CHUNK_BYTES {
                return Ok((message, reservation));
            }
        }
    }
}

pub fn reader(body: Body) -> impl AsyncRead + Send + Unpin {
    StreamReader::new(body.into_data_stream().map_err(io::Error::other))
}

pub fn unreadable(error: io::Error) -> Error {
    Error::invalid(format!("cannot read the request: {error}"))
}

/// Waits for a part of a message that began at `start`, and of which `arrived` bytes have been read.
async fn in_time<T>(start: Instant, arrived: usize, read: impl Future<Output = io::Result<T>>) -> Result<T> {
    let deadline = start + BASE_TIME + TIME_PER_MIB.mul_f64(arrived as f64 / f64::from(1 << 20));
    let too_slow = |_| Error::new(StatusCode::REQUEST_TIMEOUT, "the message arrived too slowly");
    timeout_at(deadline, read).await.map_err(too_slow)?.map_err(unreadable)
}

fn parse<T: DeserializeOwned>(message: &[u8]) -> Result<T> {
    serde_json::from_slice(message)
        .map_err(|error| Error::invalid(format!("the message is wrong: {}", clip(&error.to_string(), 300))))
}

fn too_large(max_mib: usize) -> Error {
    Error::new(StatusCode::PAYLOAD_TOO_LARGE, format!("a message may have up to {max_mib} MiB"))
}

fn over_budget() -> Error {
    let problem =
        format!("the key's unfinished messages take over {MAX_MIB_PER_KEY} MiB; send fewer at a time");
    Error::new(StatusCode::TOO_MANY_REQUESTS, problem)
}
