//! The work that continues after `create` or `run --detach` has returned: forwarding the ports of `-p`, and
//! destroying the Run of `--rm`.
//!
//! Each job is a new process of this program, which runs the hidden command `background` with the user's own
//! rights. It exits when its Run ends, or when the daemon has been unreachable or has refused it for a minute.

use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result};
use clap::Subcommand;
use sandboxd_proto::v1;
use tonic::{Code, Status};

use super::client::Client;
use super::errors::{describe_error, error_reason};
use super::ports::BoundPort;
use super::requests::retry_if;
use super::{forward, print_notice};

const RETRY_DELAY: Duration = Duration::from_millis(500);

#[derive(Subcommand)]
pub enum Job {
    /// Forward the connections to the listening socket on stdin to a port of a Run, until the Run ends
    Publish { run: String, port: u16 },
    /// Destroy a Run once one of its calls has ended
    Remove { run: String, call: String },
}

/// Starts a process for each port, and tells the user where the port leads.
pub fn publish(run_id: &str, ports: Vec<BoundPort>) -> Result<()> {
    for port in ports {
        let description = port.describe(run_id)?;
        spawn(["publish", run_id, &port.in_run.to_string()], OwnedFd::from(port.listener).into())?;
        print_notice(&description);
    }
    Ok(())
}

/// Starts a process that destroys the Run once the call has ended.
pub fn remove_after(run_id: &str, call_id: &str) -> Result<()> {
    spawn(["remove", run_id, call_id], Stdio::null())
}

fn spawn(arguments: [&str; 3], stdin: Stdio) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    // The process must not keep the caller's pipes open, or receive the signals of the caller's terminal.
    // It closes the descriptors above 2 itself, with `close_inherited_descriptors`.
    command.stdin(stdin).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    command.arg("background").args(arguments).spawn().map(drop).context("start a background process")
}

/// Closes every descriptor above 2, so that a job does not keep its caller's locks and pipes until the Run
/// ends. This must be called before the process has opened a file or started a thread.
pub fn close_inherited_descriptors() {
    let entries = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<RawFd> = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for descriptor in open.into_iter().filter(|descriptor| *descriptor > 2) {
        // This fails for the descriptor of the listing itself, which is closed already.
        let _ = nix::unistd::close(descriptor);
    }
}

pub async fn run_job(job: Job) -> Result<()> {
    let connect =
        || async { Client::connect().await.map_err(|error| Status::unavailable(describe_error(&error))) };
    let client = &retry(connect).await?;
    match job {
        Job::Publish { run, port } => {
            let listener = io::stdin().as_fd().try_clone_to_owned()?.into();
            let _forwarding =
                forward::start(client, &run, vec![BoundPort { listener, in_run: port }], false)?;
            Err(wait_for_run(client, &run).await.into())
        }
        Job::Remove { run, call } => {
            wait_for_call(client, &run, &call).await?;
            let destroy = v1::DestroyRunRequest { run_id: run };
            retry(|| async { client.runs().destroy_run(destroy.clone()).await }).await?;
            Ok(())
        }
    }
}

/// Returns whether a request may succeed later. Nobody sees a job's errors, so a job also retries refusals,
/// such as those for a rate limit or for a token that is about to be renewed.
fn is_temporary(status: &Status) -> bool {
    match error_reason(status) {
        Some(reason) => status.code() != Code::NotFound && reason != "RUN_ENDED",
        None => true,
    }
}

async fn retry<T, F: Future<Output = Result<T, Status>>>(request: impl FnMut() -> F) -> Result<T, Status> {
    retry_if(is_temporary, RETRY_DELAY, request).await
}

/// Holds a Run until it has ended, or the retries have run out. Returns the error that says so.
async fn wait_for_run(client: &Client, run_id: &str) -> Status {
    loop {
        let open = || async { client.runs().hold_run(v1::HoldRunRequest { run_id: run_id.into() }).await };
        let mut stream = match retry(open).await {
            Ok(response) => response.into_inner(),
            Err(status) => return status,
        };
        // However the stream ends, the next request shows whether the Run has ended or the daemon has restarted.
        while let Ok(Some(_)) = stream.message().await {}
        // While the Run is being destroyed, each new stream ends at once.
        tokio::time::sleep(RETRY_DELAY).await;
    }
}

/// Waits until a call has ended, however often the daemon restarts meanwhile.
async fn wait_for_call(client: &Client, run_id: &str, call_id: &str) -> Result<()> {
    let (run_id, call_id) = (String::from(run_id), String::from(call_id));
    let get = v1::GetCallRequest { run_id: run_id.clone(), call_id: call_id.clone() };
    let wait = v1::WaitCallRequest { run_id, call_id, inline_output_bytes: Some(0) };
    while let Err(status) = client.calls().wait_call(wait.clone()).await {
        if !is_temporary(&status) {
            return Err(status.into());
        }
        tokio::time::sleep(RETRY_DELAY).await;
        // A short request shows that the daemon is back, so that each outage gets the whole time to reconnect.
        retry(|| async { client.calls().get_call(get.clone()).await }).await?;
    }
    Ok(())
}
