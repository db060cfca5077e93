//! `sandboxd mcp run`: connects this process's stdin and stdout to a `RelayMcp` stream to the daemon.
//!
//! This module only copies bytes. The daemon parses the MCP messages and makes every decision.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::{Receiver, sync_channel};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use sandboxd_proto::v1::{
    McpLaunch, RelayMcpRequest, RelayMcpResponse, relay_mcp_request, relay_mcp_response,
};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use crate::cli::client::Client;
use crate::cli::output_filter::OutputFilter;
use crate::cli::stdio;

/// How many chunks of the server's log may be queued for stderr before further chunks are dropped. Some
/// clients never read stderr, and that must not block the MCP messages.
const LOG_BACKLOG: usize = 16;
/// How long to wait at exit for the queued log chunks to be written.
const LOG_FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

pub async fn run(client: &Client, launch: McpLaunch, own_keys: bool) -> Result<()> {
    let (requests, outgoing) = mpsc::channel(2);
    let mut stream = tonic::Request::new(ReceiverStream::new(outgoing));
    if own_keys {
        stream.metadata_mut().insert("sandboxd-mcp-home", launch.server.parse()?);
    }
    requests.send(RelayMcpRequest { part: Some(relay_mcp_request::Part::Launch(launch)) }).await?;
    let responses = client.mcp().relay_mcp(stream).await?.into_inner();
    // Use blocking threads, because stdin and stdout may be any kind of file and must stay in blocking mode.
    thread::spawn(move || send_stdin(&requests));
    spawn_blocking(move || print_responses(responses)).await?
}

fn send_stdin(requests: &mpsc::Sender<RelayMcpRequest>) -> Result<()> {
    let mut buffer = vec![0; 256 << 10];
    while let length @ 1.. = io::stdin().read(&mut buffer)? {
        let data = Bytes::copy_from_slice(&buffer[..length]);
        requests.blocking_send(RelayMcpRequest { part: Some(relay_mcp_request::Part::Data(data)) })?;
    }
    Ok(())
}

/// Writes the server's messages to stdout and its log to stderr, until the stream ends.
fn print_responses(mut responses: Streaming<RelayMcpResponse>) -> Result<()> {
    let (log, backlog) = sync_channel(LOG_BACKLOG);
    let (done_sender, log_done) = sync_channel::<()>(0);
    thread::spawn(move || (print_log(backlog), drop(done_sender)));
    let mut stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut output_filter = OutputFilter::for_stream(&stdout);
    let mut print_all = || -> Result<()> {
        while let Some(response) = Handle::current().block_on(responses.message())? {
            match response.part {
                Some(relay_mcp_response::Part::Data(data)) => {
                    stdout.write_all(&output_filter.filter(&data)).map_err(stdio::mark_output_error)?
                }
                Some(relay_mcp_response::Part::Log(text)) => _ = log.try_send(text),
                None => {}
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
