//! Ends a request that is still open when its caller's credentials expire or are revoked. The middleware
//! wraps the bodies of both the request and the response with [`guard`].

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker};

use bytes::Bytes;
use futures_util::future::{BoxFuture, Shared};
use http::HeaderMap;
use hyper::body::{Body as HttpBody, Frame};
use tokio_util::task::AbortOnDropHandle;
use tonic::Status;
use tonic::body::Body;

use crate::status::to_status;
use sandboxd_model::{Error, lock};

/// A future that resolves, with the reason, when the credentials of a request are no longer valid.
pub type Expiry = Shared<BoxFuture<'static, Error>>;

#[derive(Clone, Copy)]
pub enum Direction {
    Request,
    Response,
}

struct GuardedBody {
    state: Arc<Mutex<State>>,
    direction: Direction,
    _watcher: AbortOnDropHandle<()>,
}

enum State {
    Open(Body, Option<Waker>),
    /// The body has been dropped. The error becomes `None` once it has been delivered.
    Expired(Option<Error>),
}

/// Forwards `body` until `expiry` resolves, and then ends it with that error.
///
/// A separate task drops the inner body. A body is not polled while its reader is stalled, but the resources
/// that it holds, such as a running command or a forwarded connection, must be released even then.
pub fn guard(body: Body, direction: Direction, expiry: Expiry) -> Body {
    let state = Arc::new(Mutex::new(State::Open(body, None)));
    let watched = Arc::downgrade(&state);
    let watcher = tokio::spawn(async move {
        let error = expiry.await;
        let Some(state) = watched.upgrade() else { return };
        // The body is dropped under the lock, so its resources are released before the client sees the error.
        let mut state = lock(&state);
        if let State::Open(body, waker) = std::mem::replace(&mut *state, State::Expired(Some(error))) {
            drop(body);
            waker.into_iter().for_each(Waker::wake);
        }
    });
    Body::new(GuardedBody { state, direction, _watcher: AbortOnDropHandle::new(watcher) })
}

impl HttpBody for GuardedBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let status = match &mut *lock(&self.state) {
            State::Open(body, waker) => {
                *waker = Some(context.waker().clone());
                return Pin::new(body).poll_frame(context);
            }
            State::Expired(error) => error.take().map(to_status),
        };
        Poll::Ready(status.map(|status| match self.direction {
            // The request ends with an error, so that a service cannot mistake a partial upload for a
            // complete one.
            Direction::Request => Err(status),
            Direction::Response => {
                let mut trailers = HeaderMap::new();
                status.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
            }
        }))
    }

    fn is_end_stream(&self) -> bool {
        match &*lock(&self.state) {
            State::Open(body, _) => body.is_end_stream(),
            State::Expired(error) => error.is_none(),
        }
    }
}
