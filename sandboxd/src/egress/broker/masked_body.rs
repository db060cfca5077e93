//! A response's body, on its way through the mask.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::timeout;

use super::mask::Mask;

/// After this long a silence in the middle of a line, the server may be waiting for the Run to see what it has sent.
/// It is longer than the network's own pauses, which a Run could line up with a guess.
const PAUSE: Duration = Duration::from_millis(300);

pub type ResponseBody = UnsyncBoxBody<Bytes, hyper::Error>;
type Frames = Vec<hyper::Result<Frame<Bytes>>>;

pub struct MaskedBody {
    pub body: Incoming,
    pub mask: Mask,
    /// Whether its request had a secret in it.
    pub may_echo: bool,
    pub _slot: Arc<OwnedSemaphorePermit>,
}

impl MaskedBody {
    pub fn boxed(self) -> ResponseBody {
        let batches = stream::unfold(Some(self), |state| async { Some(state?.step().await) });
        let is_empty = |frame: &Frame<Bytes>| frame.data_ref().is_some_and(Bytes::is_empty);
        let frames = batches.flat_map(move |frames| {
            stream::iter(frames.into_iter().filter(move |frame| !frame.as_ref().is_ok_and(is_empty)))
        });
        StreamBody::new(frames).boxed_unsync()
    }

    /// Returns itself too, unless the body has ended.
    async fn step(mut self) -> (Frames, Option<Self>) {
        // One whose length is known is no stream.
        let may_pause = self.mask.awaits_pause() && self.body.size_hint().exact().is_none();
        let next =
            if may_pause { timeout(PAUSE, self.body.frame()).await } else { Ok(self.body.frame().await) };
        let released = match next {
            Err(_) if self.may_echo => self.mask.on_pause(),
            Err(_) => self.mask.on_end(),
            Ok(None) => return (vec![Ok(Frame::data(self.mask.on_end()))], None),
            // What is held may be the start of a secret, and is dropped.
            Ok(Some(Err(error))) => return (vec![Err(error)], None),
            Ok(Some(Ok(frame))) => match frame.into_data() {
                Ok(data) => self.mask.on_data(&data),
                Err(frame) => {
                    let mut trailers = frame.into_trailers().unwrap_or_default();
                    self.mask.hide_in_headers(&mut trailers);
                    return (vec![Ok(Frame::data(self.mask.on_end())), Ok(Frame::trailers(trailers))], None);
                }
            },
        };
        (vec![Ok(Frame::data(released))], Some(self))
    }
}
