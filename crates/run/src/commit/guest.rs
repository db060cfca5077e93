//! Receives the archive of a microVM's root filesystem from its init, and has the worker unpack it. The guest
//! is not trusted, so each frame has a limit and a timeout, and the worker enforces the limits of an image.

use std::io::{self, Read};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use sandboxd_proto::agent::BootEvent;
use sandboxd_proto::agent::boot_event::Kind;
use sandboxd_proto::frame;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::agent::{agent_timed_out, unexpected_reply};
use sandboxd_ingest::Job;
use sandboxd_model::{Error, Reason, Result, clip};
use sandboxd_worker::Unpack;

/// How long the guest may send nothing. Init shares the Run's cap on CPU, which may be very low.
const FRAME_TIMEOUT: Duration = Duration::from_secs(120);

/// Unpacks what `init` sends into `root`. This blocks.
pub fn unpack(job: &Job, init: UnixStream, root: BorrowedFd) -> Result<()> {
    let mut archive = job.reader(stream::try_unfold(init, next_chunk));
    let how = Unpack { is_layer: false, limits: job.worker_limits() };
    sandboxd_worker::unpack(root, &mut archive, how, &|| job.check())?;
    // An archive can look complete although init has failed, which only its last event shows.
    match archive.read(&mut [0]).map_err(io::Error::downcast::<Error>) {
        Ok(0) => Ok(()),
        Err(Ok(error)) => Err(error),
        _ => Err(unexpected_reply()),
    }
}

async fn next_chunk(mut init: UnixStream) -> Result<Option<(Bytes, UnixStream)>> {
    let event = timeout(FRAME_TIMEOUT, frame::read::<BootEvent>(&mut init, frame::MAX_REPLY_BYTES)).await;
    let broken =
        |error| Error::new(Reason::RunUnresponsive, format!("the guest stopped sending its files: {error}"));
    match event.map_err(|_| agent_timed_out())?.map_err(broken)?.kind {
        Some(Kind::Data(data)) if !data.is_empty() => Ok(Some((data, init))),
        Some(Kind::Ready(_)) => Ok(None),
        Some(Kind::Failed(failure)) => {
            let problem = format!("the guest cannot pack its files: {}", clip(&failure.message, 400));
            Err(Error::new(Reason::BadImage, problem))
        }
        _ => Err(unexpected_reply()),
    }
}
