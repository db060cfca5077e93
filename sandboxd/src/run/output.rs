//! Reading a call's output, which the agent keeps. The daemon holds only what is on its way to a client.

use std::sync::Arc;

use sandboxd_proto::agent::reply::Kind;
use sandboxd_proto::agent::request::Operation;
use sandboxd_proto::agent::{self, Empty};
use sandboxd_proto::v1::{OutputChunk, Stream};

use super::agent::{Connection, PATIENCE, unexpected};
use super::call::Call;
use crate::model::{CallRecord, Ending, Reason, Result};

/// One stream, whole or with its middle missing.
#[derive(Debug, Default)]
pub struct Excerpt {
    pub data: Vec<u8>,
    pub total: u64,
    /// Where in `data` the tail begins, if something before it is missing.
    cut_at: Option<usize>,
    next_offset: u64,
}

impl Excerpt {
    /// The length of the head, if anything is missing.
    pub fn cut(&self) -> Option<usize> {
        self.cut_at.or((self.next_offset < self.total).then_some(self.data.len()))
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
    /// Absent once the output is exhausted.
    connection: Option<Connection>,
    /// Whether the ending is still to be given.
    ending_due: bool,
}

impl Call {
    /// Up to `limit` bytes each of an ended call's stdout and stderr. What cannot be had shows as missing.
    pub async fn excerpts(&self, limit: u64) -> [Excerpt; 2] {
        let usage = self.record().result.map(|result| result.usage).unwrap_or_default();
        let totals = usage.output_bytes;
        // Truncated with nothing counted: the output was lost with the Run.
        let cut_at = (usage.truncated && totals == [0, 0]).then_some(0);
        let mut excerpts = totals.map(|total| Excerpt { total, cut_at, ..Excerpt::default() });
        let Some(run) = self.run.as_ref().filter(|_| totals != [0, 0] && limit > 0) else { return excerpts };
        let fetch = async {
            let request = Operation::Excerpt(agent::Excerpt { call_id: self.id(), limit_bytes: limit });
            let mut connection = run.request(request).await.ok()?;
            while let Kind::Output(chunk) = connection.receive().await.ok()? {
                let excerpt = &mut excerpts[usize::from(chunk.stream() == Stream::Stderr)];
                ((excerpt.data.len() + chunk.data.len()) as u64 <= limit).then(|| excerpt.push(&chunk))?;
            }
            Some(())
        };
        let _ = tokio::time::timeout(PATIENCE, fetch).await;
        excerpts
    }

    pub async fn attach(
        self: Arc<Self>,
        [stdout_offset, stderr_offset]: [u64; 2],
        follow: bool,
    ) -> Result<Attachment> {
        // Decided first: without `follow`, an ending may come only after all of the output.
        let ending_due = follow || self.record().result.is_some();
        let request =
            Operation::Attach(agent::Attach { call_id: self.id(), stdout_offset, stderr_offset, follow });
        let connection = match &self.run {
            Some(run) => match run.request(request).await {
                Err(error) if error.reason == Reason::RunEnded => None,
                connection => Some(connection?),
            },
            None => None,
        };
        Ok(Attachment { call: self, connection, ending_due })
    }
}

impl Attachment {
    pub async fn next(&mut self) -> Result<Option<Event>> {
        if let Some(connection) = &mut self.connection {
            let reply = self.call.receive_while_running(connection).await;
            if let Ok(Kind::Output(chunk)) = reply {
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
                    if !matches!(ending, Some(Ending::Lost | Ending::Canceled | Ending::TimedOut)) {
                        return Err(self.call.run.iter().fold(error, |error, run| run.explain(error)));
                    }
                }
            }
        }
        Ok(if std::mem::take(&mut self.ending_due) {
            Some(Event::Ended(self.call.ended().await.into()))
        } else {
            None
        })
    }
}

impl Drop for Attachment {
    /// Without this word the agent takes the daemon for dead, and holds the call up for its return.
    fn drop(&mut self) {
        let Some(mut connection) = self.connection.take() else { return };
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
        let mut excerpt = Excerpt { total, ..Excerpt::default() };
        for (offset, data) in chunks {
            excerpt.push(&OutputChunk { stream: 0, offset: *offset, data: (*data).into() });
        }
        (String::from_utf8(excerpt.data.clone()).unwrap(), excerpt.cut())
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
