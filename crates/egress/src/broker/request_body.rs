//! Supports `Expect: 100-continue` in the requests that `exchange.rs` forwards. hyper sends `100 Continue` to
//! the client when the body is first read, so that read is delayed until the real server has sent its own.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::EXPECT;
use http::{Request, StatusCode, Version};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::sync::Notify;

/// How long to wait for `100 Continue`, since a server may ignore the `Expect` header.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct RequestBody {
    body: Incoming,
    continue_signal: Option<BoxFuture<'static, ()>>,
}

/// Wraps the body so that, if the request has an `Expect` header, it is not read before the server agrees.
pub fn wait_for_continue(request: Request<Incoming>) -> Request<RequestBody> {
    let mut request = request.map(|body| RequestBody { body, continue_signal: None });
    if request.version() == Version::HTTP_11 && request.headers().contains_key(EXPECT) {
        let notify = Arc::new(Notify::new());
        let notified = notify.clone().notified_owned();
        request.body_mut().continue_signal =
            Some(tokio::time::timeout(CONTINUE_TIMEOUT, notified).map(drop).boxed());
        hyper::ext::on_informational(&mut request, move |response| {
            if response.status() == StatusCode::CONTINUE {
                notify.notify_one();
            }
        });
    }
    request
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if let Some(continue_signal) = &mut self.continue_signal {
            ready!(continue_signal.poll_unpin(context));
            self.continue_signal = None;
        }
        Pin::new(&mut self.body).poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
