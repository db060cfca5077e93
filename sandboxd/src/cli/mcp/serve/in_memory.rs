//! Serves the tools of `mcp serve` over channels in place of stdio, for `mcp gateway`.

use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sandboxd_mcp_gateway::Channels;
use sandboxd_proto::v1;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, duplex};
use tokio::sync::mpsc;

use super::{keep_alive, tool_handlers, tools};
use crate::cli::client::Client;
use crate::cli::errors::{describe_error, describe_status};
use crate::cli::hold::Hold;
use crate::cli::lifecycle::destroy_run;

const PIPE_BYTES: usize = 64 << 10;

/// Creates a Run for the tools. It is destroyed when the input is closed.
pub async fn start(client: Client, request: v1::CreateRunRequest, page_size: usize) -> Result<Channels> {
    let request = v1::CreateRunRequest { needs_hold: true, ..request };
    let run = client.runs().create_run(request).await?.into_inner().run.unwrap_or_default();
    let (input, mut lines) = mpsc::channel::<Bytes>(1);
    let ((mut stdin, server_stdin), (stdout, server_stdout)) = (duplex(PIPE_BYTES), duplex(PIPE_BYTES));

    let task = tokio::spawn(async move {
        let _hold = Hold::acquire(&client, &run.id);
        let serve = async {
            tools::serve(tool_handlers(&client, &run, page_size).await?, server_stdin, server_stdout).await
        };
        let write = async {
            while let Some(line) = lines.recv().await {
                _ = stdin.write_all(&line).await;
            }
        };
        let failure = tokio::select! {
            outcome = serve => outcome.err().map(|error| describe_error(&error)),
            status = keep_alive(&client, &run) => Some(describe_status(&status)),
            () = write => None,
        };
        // If this fails, the daemon destroys the Run because its hold has ended.
        _ = destroy_run(&client, &run.id).await;
        failure
    });

    let lines = stream::unfold(BufReader::new(stdout), async |mut stdout| {
        let mut line = Vec::new();
        stdout.read_until(b'\n', &mut line).await.ok().filter(|length| *length > 0)?;
        Some((Ok(Bytes::from(line)), stdout))
    });
    let failure = stream::once(task).filter_map(async |failure| failure.ok().flatten().map(Err));
    Ok(Channels { input, output: lines.chain(failure).boxed() })
}
