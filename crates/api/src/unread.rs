//! Limits the daemon memory that a caller can tie up by not reading its responses.
//!
//! The handlers of `Exec` and `WaitCall` reserve space before they fetch a command's output from its Run, so
//! a caller that asks for a lot of output at once simply waits. The middleware counts every response from
//! when it is encoded until it has been sent. A caller with too many unread bytes gets an error instead of
//! more data.

use std::collections::HashMap;
use std::pin::{Pin, pin};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex, Weak};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use hyper::body::{Body as _, Frame};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tonic::Status;
use tonic::body::Body;

use crate::status::to_status;
use sandboxd_model::units::format_size;
use sandboxd_model::{Error, Reason, Result, lock};

/// How much output is fetched for one caller at a time. A larger response is fetched alone.
const FETCH_BYTES: usize = 16 << 20;
const MAX_UNREAD_BYTES: usize = 256 << 20;
/// A response up to this size is always sent, so that a caller with a full backlog can still cancel calls and
/// destroy Runs.
pub const SMALL_BYTES: usize = 16 << 10;
/// How long a reservation waits for space while the caller reads none of its earlier output.
const STALL_TIMEOUT: Duration = Duration::from_secs(30);

/// The backlog of each caller, by the caller's name.
static BACKLOGS: LazyLock<Mutex<HashMap<String, Weak<Backlog>>>> = LazyLock::new(Mutex::default);

/// Tracks the responses that one caller has not read yet.
pub struct Backlog {
    bytes: AtomicUsize,
    /// One permit for each byte of output that may be fetched at a time.
    fetches: Arc<Semaphore>,
    /// The number of reservations that have been released. An increase shows that the caller is reading.
    finished_fetches: AtomicUsize,
}

/// Space that is reserved for fetched output. If it is put in a response's extensions, it is held until that
/// response has been sent.
#[derive(Clone)]
pub struct Reservation {
    _space: Arc<ReservedSpace>,
}

struct ReservedSpace {
    backlog: Arc<Backlog>,
    permit: OwnedSemaphorePermit,
}

/// A number of bytes that count as unread until this value is dropped.
pub struct Charge {
    backlog: Arc<Backlog>,
    bytes: usize,
}

impl Backlog {
    pub fn for_caller(caller: &str) -> Arc<Self> {
        let mut backlogs = lock(&BACKLOGS);
        backlogs.get(caller).and_then(Weak::upgrade).unwrap_or_else(|| {
            let fetches = Semaphore::new(FETCH_BYTES).into();
            let backlog = Arc::new(Self { bytes: 0.into(), fetches, finished_fetches: 0.into() });
            backlogs.retain(|_, other| other.strong_count() > 0);
            backlogs.insert(caller.into(), Arc::downgrade(&backlog));
            backlog
        })
    }

    /// Waits until there is space for `bytes` of output, and reserves it. Fails if the caller stops reading.
    pub async fn reserve(self: &Arc<Self>, bytes: usize) -> Result<Reservation> {
        let permits = if bytes <= SMALL_BYTES { 0 } else { bytes.min(FETCH_BYTES) };
        let mut acquire = pin!(self.fetches.clone().acquire_many_owned(permits as u32));
        loop {
            let finished = self.finished_fetches.load(Relaxed);
            if let Ok(permit) = tokio::time::timeout(STALL_TIMEOUT, &mut acquire).await {
                let space =
                    ReservedSpace { backlog: self.clone(), permit: permit.map_err(anyhow::Error::from)? };
                return Ok(Reservation { _space: space.into() });
            } else if self.finished_fetches.load(Relaxed) == finished {
                return Err(too_much_unread(FETCH_BYTES));
            }
        }
    }

    /// Counts `bytes` as unread. Fails if that puts the caller over its limit.
    pub fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge> {
        let charge = self.charge_unchecked(bytes);
        if self.bytes.load(Relaxed) > MAX_UNREAD_BYTES {
            Err(too_much_unread(MAX_UNREAD_BYTES))
        } else {
            Ok(charge)
        }
    }

    fn charge_unchecked(self: &Arc<Self>, bytes: usize) -> Charge {
        self.bytes.fetch_add(bytes, Relaxed);
        Charge { backlog: self.clone(), bytes }
    }

    /// Counts a response's body as unread for as long as the daemon holds it.
    pub fn track_response(self: Arc<Self>, mut response: http::Response<Body>) -> http::Response<Body> {
        let reservation = response.extensions_mut().remove();
        response.map(|inner| {
            if inner.is_end_stream() {
                return inner;
            }
            let mut body = CountedBody { inner, backlog: self, reservation, sent_bytes: 0, first: None };
            // A unary response is encoded when it is first polled, and the client's flow control could delay
            // that poll. Polling here makes the response count from the start.
            if let Poll::Ready(first) = body.poll_counted(&mut Context::from_waker(Waker::noop())) {
                body.first = first;
            }
            Body::new(body)
        })
    }
}

impl Drop for ReservedSpace {
    fn drop(&mut self) {
        self.backlog.finished_fetches.fetch_add(self.permit.num_permits().min(1), Relaxed);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.backlog.bytes.fetch_sub(self.bytes, Relaxed);
    }
}

fn too_much_unread(limit: usize) -> Error {
    let problem = format!(
        "you have {} of responses that you have not read; read or cancel those first",
        format_size(limit as u64)
    );
    Error::new(Reason::QuotaExceeded, problem)
        .with("limit", "unread_responses")
        .retry_after(Duration::from_secs(1))
}

type NextFrame = Option<Result<Frame<Bytes>, Status>>;

/// A response body that charges each data frame to the caller's backlog.
struct CountedBody {
    inner: Body,
    backlog: Arc<Backlog>,
    reservation: Option<Reservation>,
    sent_bytes: usize,
    /// The frame that [`Backlog::track_response`] polled in advance.
    first: NextFrame,
}

/// The bytes of a data frame, with their charge. The HTTP/2 connection drops this value once it has written
/// the last byte.
struct CountedData {
    data: Bytes,
    _guards: (Charge, Option<Reservation>),
}

impl AsRef<[u8]> for CountedData {
    fn as_ref(&self) -> &[u8] {
        &self.data
    }
}

impl CountedBody {
    fn poll_counted(&mut self, context: &mut Context) -> Poll<NextFrame> {
        let next = ready!(Pin::new(&mut self.inner).poll_frame(context));
        Poll::Ready(next.map(|frame| frame?.into_data().map_or_else(Ok, |data| self.charge_frame(data))))
    }

    /// Returns `data` as a charged frame. If the caller is over its limit, this ends the body and returns
    /// trailers with an error instead.
    fn charge_frame(&mut self, data: Bytes) -> Result<Frame<Bytes>, Status> {
        self.sent_bytes = self.sent_bytes.saturating_add(data.len());
        let charge = match self.sent_bytes <= SMALL_BYTES {
            true => Ok(self.backlog.charge_unchecked(data.len())),
            false => self.backlog.charge(data.len()),
        };
        match charge {
            Ok(charge) => Ok(Frame::data(Bytes::from_owner(CountedData {
                data,
                _guards: (charge, self.reservation.take()),
            }))),
            Err(error) => {
                let message = format!(
                    "the request was carried out and its response was dropped, because {}",
                    error.message
                );
                let error = Error { message, retry_after: None, ..error };
                let mut trailers = http::HeaderMap::new();
                self.inner = Body::empty();
                to_status(error).add_header(&mut trailers).map(|()| Frame::trailers(trailers))
            }
        }
    }
}

impl hyper::body::Body for CountedBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<NextFrame> {
        match self.first.take() {
            None => self.poll_counted(context),
            first => Poll::Ready(first),
        }
    }
}
