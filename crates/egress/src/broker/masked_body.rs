//! Streams a response body through the mask, and then trims it to the requested range if there is one.
//! `exchange.rs` wraps each body that it forwards in a [`MaskedBody`].

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::grpc_framing::GrpcFraming;
use super::mask::Mask;
use super::range::Trim;

/// If a stream is silent for this long in the middle of a word, the server may be waiting for the Run to see
/// what it has sent. Ordinary network delays are shorter than this.
const PAUSE_TIMEOUT: Duration = Duration::from_millis(300);

pub type ResponseBody = UnsyncBoxBody<Bytes, hyper::Error>;
type Frames = Vec<hyper::Result<Frame<Bytes>>>;

pub struct MaskedBody {
    pub body: Incoming,
    pub mask: Mask,
    /// Present if the body is a stream of length-prefixed messages. The mask is flushed when one ends.
    pub framing: Option<GrpcFraming>,
    pub trim: Option<Trim>,
    /// Keeps the request counted against the Run's limit until the body is dropped.
    pub _slot: Arc<OwnedSemaphorePermit>,
}

impl MaskedBody {
    pub fn boxed(self) -> ResponseBody {
        let batches = stream::unfold(Some(self), |state| async { Some(state?.next_frames().await) });
        let is_empty = |frame: &Frame<Bytes>| frame.data_ref().is_some_and(Bytes::is_empty);
        let frames = batches.flat_map(move |frames| {
            stream::iter(frames.into_iter().filter(move |frame| !frame.as_ref().is_ok_and(is_empty)))
        });
        StreamBody::new(frames).boxed_unsync()
    }

    /// Reads from the server once. Returns the frames to send, and `self` unless the body has ended.
    async fn next_frames(mut self) -> (Frames, Option<Self>) {
        // A body of known length is not an interactive stream, so a pause in it releases nothing.
        let may_pause = self.mask.holds_short_word() && self.body.size_hint().exact().is_none();
        let next = if may_pause {
            timeout(PAUSE_TIMEOUT, self.body.frame()).await
        } else {
            Ok(self.body.frame().await)
        };
        let released = match next {
            Err(_) => self.mask.flush(),
            Ok(None) => return (vec![Ok(self.last_frame())], None),
            // The held bytes are dropped, because they may be the start of a secret.
            Ok(Some(Err(error))) => return (vec![Err(error)], None),
            Ok(Some(Ok(frame))) => match frame.into_data() {
                Ok(data) if self.framing.as_mut().is_some_and(|framing| framing.advance(&data)) => {
                    [self.mask.on_data(&data), self.mask.flush()].concat().into()
                }
                Ok(data) => self.mask.on_data(&data),
                Err(frame) => {
                    let mut trailers = frame.into_trailers().unwrap_or_default();
                    self.mask.hide_in_headers(&mut trailers);
                    return (vec![Ok(self.last_frame()), Ok(Frame::trailers(trailers))], None);
                }
            },
        };
        (vec![Ok(self.frame(released, false))], Some(self))
    }

    fn last_frame(&mut self) -> Frame<Bytes> {
        let released = self.mask.flush();
        self.frame(released, true)
    }

    fn frame(&mut self, masked: Bytes, is_last: bool) -> Frame<Bytes> {
        Frame::data(match &mut self.trim {
            Some(trim) => trim.apply(masked, is_last),
            None => masked,
        })
    }
}
