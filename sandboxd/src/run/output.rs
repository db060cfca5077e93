//! Reading a call's output, which the agent keeps. The daemon holds only what is on its way to a client.

use std::collections::VecDeque;
use std::sync::Arc;

use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::agent::{self, Empty};
use sandboxd_proto::frame::CHUNK_BYTES;
use sandboxd_proto::v1::{OutputChunk, Stream};

use super::agent::{Connection, PATIENCE, unexpected};
use super::call::Call;
use super::live::Run;
use crate::model::{CallRecord, Ending, Excerpt, Reason, Result};

/// An excerpt as its chunks come in.
#[derive(Default)]
struct Assembly {
    data: Vec<u8>,
    /// Where in `data` the tail begins, if something before it is missing.
    cut_at: Option<usize>,
    next_offset: u64,
}

impl Assembly {
    fn finish(self, total: u64) -> Excerpt {
        let cut = self.cut_at.or((self.next_offset < total).then_some(self.data.len()));
        Excerpt { data: self.data.into(), total, cut }
    }

    fn push(&mut self, chunk: &OutputChunk) {
        if chunk.offset as u64 != self.next_offset {
            self.data.truncate(*self.cut_at.get_or_insert(self.data.len()));
        }
        self.data.extend(&chunk.data);
        self.next_offset = (chunk.offset as u64).saturating_add(chunk.data.len() as u64);
    }
}

pub enum Event {
    Output(OutputChunk),
    Ended(Box<CallRecord>),
}

/// A reader of one call's output. The call waits for it.
pub struct Attachment {
    call: Arc<Call>,
    held: VecDeque<OutputChunk>,
    /// How far each stream has been read.
    reached: [u64; 2],
    follow: bool,
    /// If it is not empty, the call waits for a reader of this name after a break.
    reader: String,
    /// Whether the rest is still to be taken from what was kept.
    has_fallback: bool,
    /// From before `connection` was opened.
    saves_mark: u64,
    /// Absent once the output is exhausted.
    connection: Option<Connection>,
    /// Whether the ending is still to be given.
    ending_due: bool,
}

/// An ended call's output, with all of it missing.
pub fn nothing_of(call: &CallRecord) -> [Excerpt; 2] {
    let usage = call.result.as_ref().map(|result| result.usage).unwrap_or_default();
    // Truncated with nothing counted: the output was lost with the Run.
    let is_lost = usage.truncated && usage.output_bytes == [0, 0];
    usage.output_bytes.map(|total| Excerpt {
        total,
        cut: (total > 0 || is_lost).then_some(0),
        ..Excerpt::default()
    })
}

/// From the agent. What cannot be had shows as missing.
pub async fn fetch(run: Option<&Run>, call: &CallRecord, limit: u64) -> [Excerpt; 2] {
    let nothing = nothing_of(call);
    let totals = nothing.each_ref().map(|excerpt| excerpt.total);
    let Some(run) = run.filter(|_| totals != [0, 0] && limit > 0) else { return nothing };
    let _awake = run.sleep.wake();
    loop {
        let mark = run.saves.none_under_way().await;
        let ([stdout, stderr], is_whole) = try_fetch(run, call, limit).await;
        // Saving a microVM breaks its connections.
        if is_whole || !run.saves.any_since(mark) {
            return [stdout.finish(totals[0]), stderr.finish(totals[1])];
        }
    }
}

/// Returns what arrived, and whether that is all.
async fn try_fetch(run: &Run, call: &CallRecord, limit: u64) -> ([Assembly; 2], bool) {
    let mut streams: [Assembly; 2] = Default::default();
    let fetch = async {
        let request = Operation::Excerpt(agent::Excerpt { call_id: call.id.clone(), limit_bytes: limit });
        let mut connection = run.saves.timeout(PATIENCE, run.request(request)).await?.ok()?;
        // The timeout is for each batch, so a slow Run still gives all of its output, and a stalled one cannot hold
        // up the response for good.
        while run.saves.timeout(PATIENCE, receive_batch(&mut connection, &mut streams, limit)).await?? {}
        Some(())
    };
    let is_whole = fetch.await.is_some();
    (streams, is_whole)
}

/// Receives about [`CHUNK_BYTES`] of output. Returns whether more may follow, or `None` if the agent failed.
async fn receive_batch(connection: &mut Connection, streams: &mut [Assembly; 2], limit: u64) -> Option<bool> {
    let held = |streams: &[Assembly; 2]| streams[0].data.len() + streams[1].data.len();
    let goal = held(streams) + CHUNK_BYTES;
    while held(streams) < goal {
        let Kind::Output(chunk) = connection.receive().await.ok()? else { return Some(false) };
        let stream = &mut streams[usize::from(chunk.stream() == Stream::Stderr)];
        ((stream.data.len() + chunk.data.len()) as u64 <= limit).then(|| stream.push(&chunk))?;
    }
    Some(true)
}

/// What there is from `offsets` on.
fn chunks_of(output: &[Excerpt; 2], offsets: [u64; 2]) -> VecDeque<OutputChunk> {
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
    /// Up to `limit` bytes each of an ended call's stdout and stderr. What cannot be had shows as missing.
    pub async fn excerpts(&self, limit: u64) -> [Excerpt; 2] {
        let record = self.record();
        let kept =
            self.kept.get().cloned().unwrap_or_else(|| nothing_of(&record)).map(|kept| kept.within(limit));
        if kept.iter().all(|kept| kept.data.len() as u64 >= kept.total.min(limit)) {
            return kept;
        }
        let fetched = fetch(self.run.as_deref(), &record, limit).await;
        std::cmp::max_by_key(kept, fetched, |[stdout, stderr]| stdout.data.len() + stderr.data.len())
    }

    /// Returns how many bytes of an ended call's output the daemon holds, and how many [`Self::excerpts`] may give.
    pub fn excerpt_sizes(&self, limit: u64) -> (usize, usize) {
        let held = self.kept.get().into_iter().flatten().map(|kept| kept.data.len()).sum();
        (held, nothing_of(&self.record()).iter().map(|stream| stream.total.min(limit) as usize).sum())
    }

    /// For a request with a key: from the beginning, with what was kept wherever the agent has nothing.
    pub async fn attach_under_key(self: Arc<Self>, is_repeat: bool, reader: String) -> Result<Attachment> {
        let is_whole =
            is_repeat && self.kept.get().is_some_and(|kept| kept.iter().all(|kept| kept.cut.is_none()));
        let mut attachment = Attachment::new(self, [0, 0], true, reader);
        attachment.has_fallback = true;
        if !is_whole {
            attachment.connect().await?;
        }
        Ok(attachment)
    }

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
    fn new(call: Arc<Call>, reached: [u64; 2], follow: bool, reader: String) -> Self {
        // Decided first: without `follow`, an ending may come only after all of the output.
        let ending_due = follow || call.record().result.is_some();
        let (held, connection) = (VecDeque::new(), None);
        Self {
            call,
            held,
            reached,
            follow,
            reader,
            has_fallback: false,
            saves_mark: 0,
            connection,
            ending_due,
        }
    }

    async fn connect(&mut self) -> Result<()> {
        let Some(run) = &self.call.run else { return Ok(()) };
        let [stdout_offset, stderr_offset] = self.reached;
        let (call_id, follow, reader) = (self.call.id(), self.follow, self.reader.clone());
        let attach = agent::Attach { call_id, stdout_offset, stderr_offset, follow, reader };
        self.saves_mark = run.saves.none_under_way().await;
        self.connection = match run.request(Operation::Attach(attach)).await {
            Err(error) if error.reason == Reason::RunEnded => None,
            connection => Some(connection?),
        };
        Ok(())
    }

    /// A reader that follows a running call must not keep a paused Run awake, so it may wait until that is resumed.
    async fn receive(&mut self) -> Option<Result<Kind>> {
        loop {
            let (connection, run) = (self.connection.as_mut()?, self.call.run.as_ref()?);
            let (call, follow) = (&self.call, self.follow);
            let wake_when_due = async {
                if follow {
                    call.ended().await;
                }
                let _awake = run.sleep.wake();
                std::future::pending().await
            };
            let reply = tokio::select! {
                biased;
                reply = call.receive_while_running(connection) => reply,
                never = wake_when_due => never,
            };
            match reply {
                // Saving a microVM breaks its connections.
                Err(error)
                    if error.reason == Reason::RunUnresponsive && run.saves.any_since(self.saves_mark) =>
                {
                    if let Err(error) = self.connect().await {
                        return Some(Err(error));
                    }
                }
                reply => return Some(reply),
            }
        }
    }

    pub async fn next(&mut self) -> Result<Option<Event>> {
        if let Some(reply) = self.receive().await {
            if let Ok(Kind::Output(chunk)) = reply {
                self.reached[usize::from(chunk.stream() == Stream::Stderr)] =
                    (chunk.offset as u64).saturating_add(chunk.data.len() as u64);
                return Ok(Some(Event::Output(chunk)));
            }
            self.connection = None;
            match reply {
                Ok(Kind::Done(_)) => {}
                Ok(_) => return Err(unexpected()),
                Err(error) if error.reason == Reason::CallNotFound => {}
                // An ending that says the Run went away explains the break. Any other would hide lost output.
                Err(error) => {
                    let record = tokio::time::timeout(PATIENCE, self.call.ended()).await.ok();
                    let ending = record.and_then(|record| record.result).map(|result| result.ending);
                    let is_covered = self.has_fallback && ending.is_some();
                    if !is_covered
                        && !matches!(ending, Some(Ending::Lost | Ending::Canceled | Ending::TimedOut))
                    {
                        return Err(self.call.run.iter().fold(error, |error, run| run.explain(error)));
                    }
                }
            }
        }
        if std::mem::take(&mut self.has_fallback) {
            self.call.ended().await;
            self.held = self.call.kept.get().map(|kept| chunks_of(kept, self.reached)).unwrap_or_default();
        }
        Ok(if let Some(chunk) = self.held.pop_front() {
            Some(Event::Output(chunk))
        } else if std::mem::take(&mut self.ending_due) {
            Some(Event::Ended(self.call.ended().await.into()))
        } else {
            None
        })
    }
}

impl Drop for Attachment {
    /// Without this word the agent holds the call up for the reader's return.
    fn drop(&mut self) {
        let is_expected_back = self.follow && !self.reader.is_empty();
        let Some(mut connection) = self.connection.take().filter(|_| !is_expected_back) else { return };
        let detach = async move {
            connection.send_within(PATIENCE, Operation::Detach(Empty {})).await.ok()?;
            // The agent hangs up first. Firecracker would drop the word if it had output for a closed socket.
            tokio::io::copy(&mut connection.stream, &mut tokio::io::sink()).await.ok()
        };
        tokio::spawn(tokio::time::timeout(PATIENCE, detach));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn assemble(total: u64, chunks: &[(i64, &'static str)]) -> (String, Option<usize>) {
        let mut assembly = Assembly::default();
        for (offset, data) in chunks {
            assembly.push(&OutputChunk { stream: 0, offset: *offset, data: (*data).into() });
        }
        let excerpt = assembly.finish(total);
        (String::from_utf8(excerpt.data.into()).unwrap(), excerpt.cut)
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
