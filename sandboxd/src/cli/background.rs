//! The work that continues after `create` or `run --detach` has returned: forwarding the ports of `-p`, and
//! destroying the Run of `--rm`.
//!
//! Each job is a new process of this program, which runs the hidden command `background` with the user's own
//! rights. It exits when its Run ends, or when the daemon has been unreachable for a minute.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use clap::Subcommand;
use sandboxd_proto::v1;

use super::client::Client;
use super::errors::is_interruption;
use super::lifecycle::destroy_run;
use super::ports::BoundPort;
use super::requests::retry;
use super::{forward, hold, print_notice};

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
    command.stdin(stdin).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
    command.arg("background").args(arguments).spawn().map(drop).context("start a background process")
}

pub async fn work(client: &Client, job: Job) -> Result<()> {
    match job {
        Job::Publish { run, port } => {
            let listener = io::stdin().as_fd().try_clone_to_owned()?.into();
            let _forwarding =
                forward::start(client, &run, vec![BoundPort { listener, in_run: port }], false)?;
            Err(hold::wait_until_ended(client, &run).await.into())
        }
        Job::Remove { run, call } => {
            wait_for_call(client, &run, &call).await?;
            Ok(destroy_run(client, &run).await?)
        }
    }
}

/// Waits until a call has ended, however often the daemon restarts meanwhile.
async fn wait_for_call(client: &Client, run_id: &str, call_id: &str) -> Result<()> {
    let (run_id, call_id) = (String::from(run_id), String::from(call_id));
    let get = v1::GetCallRequest { run_id: run_id.clone(), call_id: call_id.clone() };
    let wait = v1::WaitCallRequest { run_id, call_id, inline_output_bytes: Some(0) };
    while let Err(status) = client.calls().wait_call(wait.clone()).await {
        if !is_interruption(&status) {
            return Err(status.into());
        }
        // A short request shows that the daemon is back, so that each outage gets the whole time to reconnect.
        retry(|| async { client.calls().get_call(get.clone()).await }).await?;
    }
    Ok(())
}
