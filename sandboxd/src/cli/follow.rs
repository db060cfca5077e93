//! Follows a running call: prints its output, and forwards stdin, signals and terminal resizes to it.
//!
//! `exec`, `run`, `logs` and `mcp serve` use this module. If the daemon restarts, the follower reattaches and
//! continues from the last output that it received.

use std::future::pending;
use std::io;

use anyhow::{Context, Result, bail};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use sandboxd_proto::v1::attach_call_response::Event;
use sandboxd_proto::v1::{self, stream_exec_response};
use tokio::signal::unix::{SignalKind, signal};
use tonic::Status;

use super::client::Client;
use super::errors::is_interruption;
use super::interrupts::Interrupts;
use super::output_filter::OutputFilter;
use super::requests::retry;
use super::stdin::StdinForwarder;
use super::{print_notice, stdio, terminal};

/// Identifies a call, and has a client with which to make requests about it.
#[derive(Clone)]
struct CallHandle {
    client: Client,
    run_id: String,
    call_id: String,
}

/// A call that has ended.
pub struct EndedCall {
    pub call: v1::Call,
    /// The call's stdout and stderr if they were collected, or empty if they were printed.
    pub collected: [Vec<u8>; 2],
}

/// Where a [`Follower`] puts a call's output.
#[derive(Clone, Copy, PartialEq)]
pub enum Destination {
    /// The output is printed to this process's stdout and stderr.
    Stdio,
    /// The first `max_bytes` of each stream are collected, and the rest is discarded.
    Memory { max_bytes: usize },
}

/// Receives the output of one call, and prints or collects it. Each two-element array in it has stdout at
/// index 0 and stderr at index 1.
pub struct Follower {
    handle: CallHandle,
    events: BoxStream<'static, Result<Option<Event>, Status>>,
    /// The offset of the next expected byte of each stream.
    offsets: [i64; 2],
    destination: Destination,
    /// The output that has been collected so far.
    collected: [Vec<u8>; 2],
    /// The filters that printed output passes through.
    filters: [OutputFilter; 2],
    /// Whether to wait for the call to end, instead of stopping after the output that it has produced so far.
    follow: bool,
    /// Whether the idempotency key matched an earlier request, so that this is that request's call.
    pub is_replayed: bool,
}

impl Follower {
    /// Starts a call, and returns once the daemon has confirmed that.
    pub async fn start(
        client: &Client,
        request: v1::StreamExecRequest,
        destination: Destination,
    ) -> Result<Self, Status> {
        let has_terminal = request.command.as_ref().is_some_and(|command| command.terminal.is_some());
        let mut stream = client.calls().stream_exec(request).await?.into_inner();
        let first = stream.message().await?.unwrap_or_default();
        let Some(stream_exec_response::Event::Started(call)) = first.event else {
            return Err(Status::unknown("the daemon did not say that the call had started"));
        };
        let events = stream.map_ok(|response| match response.event? {
            stream_exec_response::Event::Output(chunk) => Some(Event::Output(chunk)),
            stream_exec_response::Event::Ended(call) => Some(Event::Ended(call)),
            stream_exec_response::Event::Started(_) => None,
        });
        // The request may have given the Run's name, which another Run can take. The call has the whole id.
        let handle = CallHandle { client: client.clone(), run_id: call.run_id, call_id: call.id };
        Ok(Self {
            handle,
            events: events.boxed(),
            offsets: [0, 0],
            destination,
            collected: Default::default(),
            filters: if has_terminal {
                [OutputFilter::unfiltered(), OutputFilter::unfiltered()]
            } else {
                stdio_filters()
            },
            follow: true,
            is_replayed: first.replayed,
        })
    }

    /// Attaches to an existing call, to print its output from the beginning.
    pub async fn attach(client: &Client, run_id: String, call_id: String, follow: bool) -> Result<Self> {
        let handle = CallHandle { client: client.clone(), run_id, call_id };
        let events = handle.attach([0, 0], follow).await?;
        Ok(Self {
            handle,
            events,
            offsets: [0, 0],
            destination: Destination::Stdio,
            collected: Default::default(),
            filters: stdio_filters(),
            follow,
            is_replayed: false,
        })
    }

    pub fn call_id(&self) -> &str {
        &self.handle.call_id
    }

    pub fn input(&self) -> StdinForwarder {
        let (run_id, call_id) = self.handle.ids();
        StdinForwarder::new(&self.handle.client, run_id, call_id)
    }

    /// Handles the call's output, and forwards stdin and signals to it, until it has ended.
    pub async fn interact(
        self,
        stdin: Option<&mut StdinForwarder>,
        has_terminal: bool,
        interrupts: &mut Interrupts,
    ) -> Result<EndedCall> {
        let handle = self.handle.clone();
        let input = async {
            if let Some(stdin) = stdin {
                stdin.forward().await.context("pass on stdin")?;
            }
            pending().await
        };
        // Output gets its own task, because printing blocks if nobody reads it, and signals must still be
        // forwarded then.
        let output = tokio::spawn(self.finish());
        tokio::select! {
            ended = output => ended??.context("the daemon did not say how the call ended"),
            failed = input => failed,
            failed = handle.forward_signals(has_terminal, interrupts) => failed,
        }
    }

    /// Prints or collects the rest of the output, and returns the ended call. Returns `None` if `follow` is
    /// off and the call is still running.
    pub async fn finish(mut self) -> Result<Option<EndedCall>> {
        loop {
            match self.events.try_next().await {
                Ok(None) if !self.follow => return Ok(None),
                Ok(Some(None)) => {}
                Ok(Some(Some(Event::Output(chunk)))) => self.write_chunk(&chunk)?,
                Ok(Some(Some(Event::Ended(call)))) => {
                    let totals = call
                        .result
                        .as_ref()
                        .map_or([0, 0], |result| [result.stdout_bytes, result.stderr_bytes]);
                    (0..2).for_each(|stream| self.report_gap(stream, totals[stream]));
                    return Ok(Some(EndedCall { call, collected: self.collected }));
                }
                Err(status) if !is_interruption(&status) => return Err(status.into()),
                Ok(None) | Err(_) => {
                    self.events = retry(|| self.handle.attach(self.offsets, self.follow)).await?
                }
            }
        }
    }

    fn write_chunk(&mut self, chunk: &v1::OutputChunk) -> io::Result<()> {
        let stream = usize::from(chunk.stream() == v1::Stream::Stderr);
        self.report_gap(stream, chunk.offset);
        self.offsets[stream] = chunk.offset.saturating_add(chunk.data.len() as i64);
        if let Destination::Memory { max_bytes } = self.destination {
            let space_left = max_bytes - self.collected[stream].len();
            self.collected[stream].extend(&chunk.data[..chunk.data.len().min(space_left)]);
            return Ok(());
        }
        let data = self.filters[stream].filter(&chunk.data);
        tokio::task::block_in_place(|| match stream {
            0 => stdio::write_stdout(&data),
            _ => stdio::write_stderr(&data),
        })
    }

    /// Tells the user if output before `offset` is missing because the Run did not keep it.
    fn report_gap(&self, stream: usize, offset: i64) {
        if self.destination == Destination::Stdio && offset > self.offsets[stream] {
            print_notice(&format!(
                "{} bytes of {} were not kept",
                offset - self.offsets[stream],
                ["stdout", "stderr"][stream]
            ));
        }
    }
}

impl CallHandle {
    fn ids(&self) -> (String, String) {
        (self.run_id.clone(), self.call_id.clone())
    }

    async fn attach(
        &self,
        offsets: [i64; 2],
        follow: bool,
    ) -> Result<BoxStream<'static, Result<Option<Event>, Status>>, Status> {
        let ((run_id, call_id), [stdout_offset, stderr_offset]) = (self.ids(), offsets);
        let request = v1::AttachCallRequest {
            run_id,
            call_id,
            stdout_offset,
            stderr_offset,
            no_follow: !follow,
            ..Default::default()
        };
        Ok(self
            .client
            .calls()
            .attach_call(request)
            .await?
            .into_inner()
            .map_ok(|response| response.event)
            .boxed())
    }

    /// Forwards terminal resizes and signals to the call.
    ///
    /// The first Ctrl-C is sent to the command as SIGINT. A second Ctrl-C, or any other signal, cancels the
    /// call. If yet another signal arrives after that, this function returns an error. It never returns `Ok`.
    async fn forward_signals<T>(&self, has_terminal: bool, interrupts: &mut Interrupts) -> Result<T> {
        let mut resizes = signal(SignalKind::window_change())?;
        let mut canceled = false;
        loop {
            let ((run_id, call_id), mut calls, is_first) =
                (self.ids(), self.client.calls(), interrupts.last_signal().is_none());
            // The responses are ignored, because the effect of each request shows in the call's output and
            // result.
            tokio::select! {
                _ = resizes.recv(), if has_terminal => {
                    let request = v1::ResizeTerminalRequest { run_id, call_id, size: Some(terminal::size()) };
                    let _ = calls.resize_terminal(request).await;
                }
                signal = interrupts.next() => {
                    if canceled {
                        bail!("stopped waiting for the call to end");
                    } else if is_first && signal == libc::SIGINT {
                        tokio::spawn(async move { calls.signal_call(v1::SignalCallRequest { run_id, call_id, signal }).await });
                    } else {
                        canceled = true;
                        tokio::spawn(async move { calls.cancel_call(v1::CancelCallRequest { run_id, call_id }).await });
                    }
                }
            }
        }
    }
}

fn stdio_filters() -> [OutputFilter; 2] {
    [OutputFilter::for_stream(&io::stdout()), OutputFilter::for_stream(&io::stderr())]
}
