//! Reads a call's output from the agent, which stores it. [`fetch`] gets excerpts of an ended call, and an
//! [`Attachment`] streams output to a client. The daemon holds only the output that is on its way to a
//! client, and the excerpts in `CallTracker::cached_excerpts`.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;
use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation as AgentRequest;
use sandboxd_proto::agent::{self, Empty};
use sandboxd_proto::frame::CHUNK_BYTES;
use sandboxd_proto::v1::{OutputChunk, Stream};

use super::agent::{AGENT_TIMEOUT, Connection, unexpected_reply};
use super::call::Call;
use super::lifecycle::Run;
use sandboxd_model::{CallRecord, Ending, Excerpt, Reason, Result};

/// Builds an [`Excerpt`] from chunks as they arrive.
#[derive(Default)]
struct ExcerptBuilder {
    data: Vec<u8>,
    /// The index in `data` at which the tail begins, if bytes are missing before it.
    cut_at: Option<usize>,
    next_offset: u64,
}

impl ExcerptBuilder {
    fn finish(self, total: u64) -> Excerpt {
        let cut_at = self.cut_at.or((self.next_offset < total).then_some(self.data.len()));
        Excerpt { data: self.data.into(), total, cut_at }
    }

    fn push(&mut self, chunk: &OutputChunk) {
        if chunk.offset as u64 != self.next_offset {
            self.data.truncate(*self.cut_at.get_or_insert(self.data.len()));
        }
        self.data.extend(&chunk.data);
        self.next_offset = (chunk.offset as u64).saturating_add(chunk.data.len() as u64);
    }
}

/// An item that an [`Attachment`] yields.
pub enum Event {
    Output(OutputChunk),
    Ended(Box<CallRecord>),
}

/// A reader of one call's output. A slow reader applies backpressure to the call.
pub struct Attachment {
    call: Arc<Call>,
    /// The chunks of the cached excerpts that have not been returned yet.
    fallback_chunks: VecDeque<OutputChunk>,
    /// The offsets up to which stdout and stderr have been read.
    offsets: [u64; 2],
    follow: bool,
    /// The reader's name. If it is not empty and the connection breaks, the agent preserves the unread output
    /// for a while, even if that blocks the call, so that a reader with this name can attach again and miss
    /// nothing.
    reader: String,
    /// Whether to continue with the call's cached excerpts once the agent has no more.
    has_fallback: bool,
    /// The save tracker's generation just before `connection` was opened.
    save_generation: u64,
    /// The connection to the agent, or `None` once the agent has no more output.
    connection: Option<Connection>,
    /// Whether [`Event::Ended`] still has to be returned.
    ending_due: bool,
}

/// Returns excerpts of an ended call's stdout and stderr in which every byte is marked as missing.
pub fn missing_output(call: &CallRecord) -> [Excerpt; 2] {
    let usage = call.result.as_ref().map(|result| result.usage).unwrap_or_default();
    // Output that is marked as truncated but has no byte counts was lost together with the Run.
    let is_lost = usage.truncated && usage.output_bytes == [0, 0];
    usage.output_bytes.map(|total| Excerpt {
        total,
        cut_at: (total > 0 || is_lost).then_some(0),
        ..Excerpt::default()
    })
}

/// Returns excerpts of the `streams` that came with a call's ending, if they hold all that is `missing`.
pub fn if_complete(streams: [Bytes; 2], missing: [Excerpt; 2], limit: u64) -> Option<[Excerpt; 2]> {
    let totals = missing.map(|excerpt| excerpt.total);
    // Totals of zero may also mean that the output was lost, which an excerpt must show.
    let is_complete = totals != [0, 0] && totals == streams.each_ref().map(|data| data.len() as u64);
    let excerpt = |data: Bytes| Excerpt { total: data.len() as u64, data, cut_at: None }.truncated_to(limit);
    is_complete.then(|| streams.map(excerpt))
}

/// Fetches up to `limit` bytes each of an ended call's stdout and stderr from the agent. Bytes that cannot be
/// fetched are marked as missing.
pub async fn fetch(run: Option<&Run>, call: &CallRecord, limit: u64) -> [Excerpt; 2] {
    let missing = missing_output(call);
    let totals = missing.each_ref().map(|excerpt| excerpt.total);
    let Some(run) = run.filter(|_| totals != [0, 0] && limit > 0) else { return missing };
    let _awake = run.suspender.keep_awake();
    loop {
        let generation = run.snapshotting.wait_until_done().await;
        let ([stdout, stderr], is_complete) = try_fetch(run, call, limit).await;
        // Saving a microVM breaks its connections, so a fetch that overlapped a save is retried.
        if is_complete || !run.snapshotting.has_changed_since(generation) {
            return [stdout.finish(totals[0]), stderr.finish(totals[1])];
        }
    }
}

/// Makes one attempt to fetch. Returns the output that arrived, and whether the fetch completed.
async fn try_fetch(run: &Run, call: &CallRecord, limit: u64) -> ([ExcerptBuilder; 2], bool) {
    let mut streams: [ExcerptBuilder; 2] = Default::default();
    let fetch = async {
        let request = AgentRequest::Excerpt(agent::Excerpt { call_id: call.id.clone(), limit_bytes: limit });
        let mut connection =
            run.snapshotting.timeout_unless_saving(AGENT_TIMEOUT, run.request(request)).await?.ok()?;
        // The timeout applies to each batch. A slow Run can therefore deliver all of its output, but a
        // stalled Run cannot block the response forever.
        while run
            .snapshotting
            .timeout_unless_saving(AGENT_TIMEOUT, receive_batch(&mut connection, &mut streams, limit))
            .await??
        {}
        Some(())
    };
    let is_complete = fetch.await.is_some();
    (streams, is_complete)
}

/// Receives about [`CHUNK_BYTES`] of output. Returns whether more may follow, or `None` if the agent failed.
async fn receive_batch(
    connection: &mut Connection,
    streams: &mut [ExcerptBuilder; 2],
    limit: u64,
) -> Option<bool> {
    let received = |streams: &[ExcerptBuilder; 2]| streams[0].data.len() + streams[1].data.len();
    let goal = received(streams) + CHUNK_BYTES;
    while received(streams) < goal {
        let Kind::Output(chunk) = connection.receive().await.ok()? else { return Some(false) };
        let stream = &mut streams[usize::from(chunk.stream() == Stream::Stderr)];
        ((stream.data.len() + chunk.data.len()) as u64 <= limit).then(|| stream.push(&chunk))?;
    }
    Some(true)
}

/// Splits the stdout and stderr excerpts into chunks, starting at `offsets`.
fn split_into_chunks(output: &[Excerpt; 2], offsets: [u64; 2]) -> VecDeque<OutputChunk> {
    let mut chunks = VecDeque::new();
    for ((stream, excerpt), from) in [Stream::Stdout, Stream::Stderr].into_iter().zip(output).zip(offsets) {
        for (start, part) in excerpt.parts() {
            let chunk = |at: usize| OutputChunk {
                stream: stream.into(),
                offset: (start + at as u64) as i64,
                data: part.slice(at..part.len().min(at + CHUNK_BYTES)),
            };
            chunks.extend((from.saturating_sub(start) as usize..part.len()).step_by(CHUNK_BYTES).map(chunk));
        }
    }
    chunks
}

impl Call {
    /// Returns up to `limit` bytes each of an ended call's stdout and stderr. Bytes that are no longer
    /// available are marked as missing.
    pub async fn excerpts(&self, limit: u64) -> [Excerpt; 2] {
        let record = self.record();
        let cached = self
            .tracker
            .cached_excerpts
            .get()
            .cloned()
            .unwrap_or_else(|| missing_output(&record))
            .map(|excerpt| excerpt.truncated_to(limit));
        if cached.iter().all(|excerpt| excerpt.data.len() as u64 >= excerpt.total.min(limit)) {
            return cached;
        }
        let fetched = fetch(self.run.as_deref(), &record, limit).await;
        std::cmp::max_by_key(cached, fetched, |[stdout, stderr]| stdout.data.len() + stderr.data.len())
    }

    /// Returns how many bytes of an ended call's output the daemon holds, and how many bytes
    /// [`Self::excerpts`] may return.
    pub fn excerpt_sizes(&self, limit: u64) -> (usize, usize) {
        let held =
            self.tracker.cached_excerpts.get().into_iter().flatten().map(|excerpt| excerpt.data.len()).sum();
        (held, missing_output(&self.record()).iter().map(|stream| stream.total.min(limit) as usize).sum())
    }

    /// Attaches for a request that has an idempotency key. It reads from the beginning, and falls back to the
    /// cached excerpts when the agent has no more.
    pub async fn attach_with_key(self: Arc<Self>, is_repeat: bool, reader: String) -> Result<Attachment> {
        let is_complete = is_repeat
            && self
                .tracker
                .cached_excerpts
                .get()
                .is_some_and(|cached| cached.iter().all(|excerpt| excerpt.cut_at.is_none()));
        let mut attachment = Attachment::new(self, [0, 0], true, reader);
        attachment.has_fallback = true;
        if !is_complete {
            attachment.connect().await?;
        }
        Ok(attachment)
    }

    /// Attaches at the given stdout and stderr offsets. With `follow`, it reads until the call ends.
    pub async fn attach(
        self: Arc<Self>,
        offsets: [u64; 2],
        follow: bool,
        reader: String,
    ) -> Result<Attachment> {
        let mut attachment = Attachment::new(self, offsets, follow, reader);
        attachment.connect().await.map(|()| attachment)
    }
}

impl Attachment {
    fn new(call: Arc<Call>, offsets: [u64; 2], follow: bool, reader: String) -> Self {
        // This is decided before any output is read. Without `follow`, the ending may be returned only if the
        // call had already ended, because only then is the output complete.
        let ending_due = follow || call.record().result.is_some();
        let (fallback_chunks, connection) = (VecDeque::new(), None);
        Self {
            call,
            fallback_chunks,
            offsets,
            follow,
            reader,
            has_fallback: false,
            save_generation: 0,
            connection,
            ending_due,
        }
    }

    async fn connect(&mut self) -> Result<()> {
        let Some(run) = &self.call.run else { return Ok(()) };
        let [stdout_offset, stderr_offset] = self.offsets;
        let (call_id, follow, reader) = (self.call.id(), self.follow, self.reader.clone());
        let attach = agent::Attach { call_id, stdout_offset, stderr_offset, follow, reader };
        self.save_generation = run.snapshotting.wait_until_done().await;
        self.connection = match run.request(AgentRequest::Attach(attach)).await {
            Err(error) if error.reason == Reason::RunEnded => None,
            connection => Some(connection?),
        };
        Ok(())
    }

    /// Receives the agent's next reply, or returns `None` if there is no connection. A reader that follows a
    /// running call must not keep a paused Run awake, so this may wait until the Run is resumed.
    async fn receive(&mut self) -> Option<Result<Kind>> {
        loop {
            let (connection, run) = (self.connection.as_mut()?, self.call.run.as_ref()?);
            let (call, follow) = (&self.call, self.follow);
            let wake_when_due = async {
                if follow {
                    call.ended().await;
                }
                let _awake = run.suspender.keep_awake();
                std::future::pending().await
            };
            let reply = tokio::select! {
                biased;
                reply = call.receive_while_running(connection) => reply,
                never = wake_when_due => never,
            };
            match reply {
                // Saving a microVM breaks its connections, so reconnect.
                Err(error)
                    if error.reason == Reason::RunUnresponsive
                        && run.snapshotting.has_changed_since(self.save_generation) =>
                {
                    if let Err(error) = self.connect().await {
                        return Some(Err(error));
                    }
                }
                reply => return Some(reply),
            }
        }
    }

    /// Returns the next chunk of output, then the call's ending if it is due, and then `None`.
    pub async fn next(&mut self) -> Result<Option<Event>> {
        if let Some(reply) = self.receive().await {
            if let Ok(Kind::Output(chunk)) = reply {
                self.offsets[usize::from(chunk.stream() == Stream::Stderr)] =
                    (chunk.offset as u64).saturating_add(chunk.data.len() as u64);
                return Ok(Some(Event::Output(chunk)));
            }
            self.connection = None;
            match reply {
                Ok(Kind::Done(_)) => {}
                Ok(_) => return Err(unexpected_reply()),
                Err(error) if error.reason == Reason::CallNotFound => {}
                // The broken connection is not an error if the cached excerpts can take over, or if the
                // ending shows that the Run went away. Ignoring it in any other case would hide lost output.
                Err(error) => {
                    let record = tokio::time::timeout(AGENT_TIMEOUT, self.call.ended()).await.ok();
                    let ending = record.and_then(|record| record.result).map(|result| result.ending);
                    let can_fall_back = self.has_fallback && ending.is_some();
                    if !can_fall_back
                        && !matches!(ending, Some(Ending::Lost | Ending::Canceled | Ending::TimedOut))
                    {
                        return Err(self.call.run.iter().fold(error, |error, run| run.explain_error(error)));
                    }
                }
            }
        }
        if std::mem::take(&mut self.has_fallback) {
            self.call.ended().await;
            self.fallback_chunks = self
                .call
                .tracker
                .cached_excerpts
                .get()
                .map(|cached| split_into_chunks(cached, self.offsets))
                .unwrap_or_default();
        }
        Ok(if let Some(chunk) = self.fallback_chunks.pop_front() {
            Some(Event::Output(chunk))
        } else if std::mem::take(&mut self.ending_due) {
            Some(Event::Ended(self.call.ended().await.into()))
        } else {
            None
        })
    }
}

impl Drop for Attachment {
    /// Sends `Detach`, unless this is a named reader that follows the call. Without that message, the agent
    /// expects the reader to return, and may block the call for a while to preserve the unread output.
    fn drop(&mut self) {
        let will_reattach = self.follow && !self.reader.is_empty();
        let Some(mut connection) = self.connection.take().filter(|_| !will_reattach) else { return };
        let detach = async move {
            connection.send_within(AGENT_TIMEOUT, AgentRequest::Detach(Empty {})).await.ok()?;
            // Wait for the agent to close first. Firecracker would drop the `Detach` message if it had output
            // to deliver to a closed socket.
            tokio::io::copy(&mut connection.stream, &mut tokio::io::sink()).await.ok()
        };
        tokio::spawn(tokio::time::timeout(AGENT_TIMEOUT, detach));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assemble(total: u64, chunks: &[(i64, &'static str)]) -> (String, Option<usize>) {
        let mut builder = ExcerptBuilder::default();
        for (offset, data) in chunks {
            builder.push(&OutputChunk { stream: 0, offset: *offset, data: (*data).into() });
        }
        let excerpt = builder.finish(total);
        (String::from_utf8(excerpt.data.into()).unwrap(), excerpt.cut_at)
    }

    #[test]
    fn whatever_is_missing_shows_as_one_cut() {
        assert_eq!(assemble(4, &[(0, "ab"), (2, "cd")]), ("abcd".into(), None));
        assert_eq!(assemble(9, &[(0, "ab"), (7, "hi")]), ("abhi".into(), Some(2)));
        assert_eq!(assemble(9, &[(0, "ab"), (4, "e"), (8, "i")]), ("abi".into(), Some(2)));
        assert_eq!(assemble(9, &[(0, "ab")]), ("ab".into(), Some(2)));
        assert_eq!(assemble(9, &[]), (String::new(), Some(0)));
    }
}
