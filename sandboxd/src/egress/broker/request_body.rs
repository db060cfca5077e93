//! A request's body, which waits if its client said `Expect: 100-continue`. The first read tells the client to go on,
//! and that is for the server to say.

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

/// For a server that ignores the header.
const PATIENCE: Duration = Duration::from_secs(1);

pub struct RequestBody {
    body: Incoming,
    go_ahead: Option<BoxFuture<'static, ()>>,
}

pub fn await_server(request: Request<Incoming>) -> Request<RequestBody> {
    let mut request = request.map(|body| RequestBody { body, go_ahead: None });
    if request.version() == Version::HTTP_11 && request.headers().contains_key(EXPECT) {
        let told = Arc::new(Notify::new());
        let heard = told.clone().notified_owned();
        request.body_mut().go_ahead = Some(tokio::time::timeout(PATIENCE, heard).map(drop).boxed());
        hyper::ext::on_informational(&mut request, move |response| {
            if response.status() == StatusCode::CONTINUE {
                told.notify_one();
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
        if let Some(go_ahead) = &mut self.go_ahead {
            ready!(go_ahead.poll_unpin(context));
            self.go_ahead = None;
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
