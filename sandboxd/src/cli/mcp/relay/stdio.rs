//! `sandboxd mcp run`: connects this process's stdin and stdout to a [`Relay`].

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use sandboxd_proto::v1::McpLaunch;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;

use super::{CHUNK_BYTES, Relay, RelayEvent};
use crate::cli::client::Client;
use crate::cli::output_filter::OutputFilter;
use crate::cli::stdio;
use sandboxd_model::limits::MCP_MESSAGE_BYTES;

/// How many chunks of the server's log may be queued for stderr before further chunks are dropped. Some
/// clients never read stderr, and that must not block the MCP messages.
const LOG_BACKLOG: usize = 16;
/// How long to wait at exit for the queued log chunks to be written.
const LOG_FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

pub async fn run(client: &Client, launch: McpLaunch, own_keys: bool) -> Result<()> {
    let (lines, events) = Relay::start(client, launch, own_keys, None).await?;
    // Use blocking threads, because stdin and stdout may be any kind of file and must stay in blocking mode.
    thread::spawn(move || send_stdin(&lines));
    spawn_blocking(move || print_events(events)).await?
}

/// Sends the lines of stdin. A line that is too long is sent in pieces, and the daemon then refuses it.
fn send_stdin(lines: &mpsc::Sender<Bytes>) -> Result<()> {
    let mut stdin = BufReader::with_capacity(CHUNK_BYTES, io::stdin());
    loop {
        let mut line = Vec::new();
        if stdin.by_ref().take(MCP_MESSAGE_BYTES as u64 + 1).read_until(b'\n', &mut line)? == 0 {
            return Ok(());
        }
        lines.blocking_send(line.into())?;
    }
}

/// Writes the server's messages to stdout and its log to stderr, until the session ends.
fn print_events(mut events: mpsc::Receiver<Result<RelayEvent>>) -> Result<()> {
    let (log, backlog) = sync_channel(LOG_BACKLOG);
    let (done_sender, log_done) = sync_channel::<()>(0);
    thread::spawn(move || (print_log(backlog), drop(done_sender)));
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut output_filter = OutputFilter::for_stream(&stdout);
    let mut print_all = || -> Result<()> {
        while let Some(event) = events.blocking_recv() {
            match event? {
                RelayEvent::Line(line) => {
                    stdout.write_all(&output_filter.filter(&line)).map_err(stdio::mark_output_error)?
                }
                RelayEvent::Log(text) => _ = log.try_send(text),
            }
        }
        Ok(())
    };
    let outcome = print_all();
    drop(log);
    let _ = log_done.recv_timeout(LOG_FLUSH_TIMEOUT);
    outcome
}

fn print_log(backlog: Receiver<String>) -> io::Result<()> {
    // Write to a duplicate of the descriptor, because `io::stderr()` would hold its global lock while a write
    // is blocked.
    let mut stderr = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    let mut output_filter = OutputFilter::for_stream(&stderr);
    backlog.into_iter().try_for_each(|text| stderr.write_all(&output_filter.filter(text.as_bytes())))
}
