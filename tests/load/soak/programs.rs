//! The soak test's workloads that go through other programs than the gRPC client: builds with the CLI, and
//! sandboxes of the E2B endpoint.

use std::fs;
use std::process::Stdio;
use std::sync::Arc;

use sandboxd_tests::images::request_for_image;
use sandboxd_tests::*;
use tokio::process::{self, Child};

use super::round::{Round, create, destroy, exec, random_token};

const E2B_KEY: &str = "e2b_0123456789abcdef0123456789abcdef01234567";

/// Starts the E2B endpoint in this thread's network namespace. Dropping the result kills it.
pub async fn start_e2b_endpoint(daemon: &Daemon) -> Child {
    let mut command = process::Command::from(daemon.cli(&["e2b", "serve"]));
    let log = fs::File::create(daemon.path("e2b.log")).unwrap();
    command.env("E2B_API_KEY", E2B_KEY).stdout(log.try_clone().unwrap()).stderr(log);
    let endpoint = command.kill_on_drop(true).spawn().unwrap();
    eventually("the E2B endpoint listens", async || std::net::TcpStream::connect("127.0.0.1:3980").is_ok())
        .await;
    endpoint
}

pub async fn e2b_sandbox(round: Arc<Round>, endpoint_pid: u32) {
    let use_sandbox = |_| {
        let mut client = process::Command::new("nsenter");
        client.arg(format!("--net=/proc/{endpoint_pid}/ns/net"));
        client.args(["python3", "-Ic", include_str!("e2b_client.py")]).env("E2B_API_KEY", E2B_KEY);
        succeed(client)
    };
    round.retry_if_killed(use_sandbox).await;
}

/// Builds an image with a step that is not cached, checks it in a Run, and removes it.
pub async fn build(round: Arc<Round>) {
    let (context, token) = (scratch_dir(), random_token());
    let dockerfile = format!(
        "FROM scratch\nCOPY busybox /\nRUN [\"/busybox\", \"sh\", \"-c\", \"echo {token} >>/log\"]\n"
    );
    fs::write(context.path().join("Dockerfile"), dockerfile).unwrap();
    fs::copy("/usr/bin/busybox", context.path().join("busybox")).unwrap();
    let arguments = ["build", "-t", "built", context.path().to_str().unwrap()];
    round.retry_if_killed(|_| succeed(round.cli(&arguments))).await;

    let run = create(&round.client(), request_for_image("built")).await;
    assert_eq!(exec(&run, argv(&["/busybox", "cat", "/log"])).await.success(), token);
    destroy(run).await;
    round.retry_if_killed(|_| succeed(round.cli(&["image", "prune", "--all"]))).await;
}

async fn succeed(mut command: process::Command) -> Result<(), String> {
    let output = command.stdin(Stdio::null()).output().await.unwrap();
    output.status.success().then_some(()).ok_or_else(|| String::from_utf8_lossy(&output.stderr).into())
}
