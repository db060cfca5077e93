//! An example client that creates a Run, runs one command in it, and destroys it.
//!
//! Start it with `cargo run --package rust-client`.

use std::error::Error;

use sandboxd_proto::v1::call_service_client::CallServiceClient;
use sandboxd_proto::v1::run_service_client::RunServiceClient;
use sandboxd_proto::v1::{Command, CreateRunRequest, DestroyRunRequest, ExecRequest};
use tonic::transport::Endpoint;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let socket = std::env::var("SANDBOXD_ADDRESS").unwrap_or("/run/sandboxd/sandboxd.sock".into());
    let channel = Endpoint::from_shared(format!("unix://{socket}"))?.connect().await?;
    let (mut runs, mut calls) = (RunServiceClient::new(channel.clone()), CallServiceClient::new(channel));

    let run = runs.create_run(CreateRunRequest::default()).await?.into_inner().run.unwrap_or_default();
    let command =
        Command { argv: ["python3", "-c", "print(6*7)"].map(Into::into).into(), ..Default::default() };
    let request = ExecRequest { run_id: run.id.clone(), command: Some(command), ..Default::default() };
    let outcome = calls.exec(request).await;
    runs.destroy_run(DestroyRunRequest { run_id: run.id }).await?;

    // A command that fails still gives a response. An error means that the daemon refused the request.
    let response = outcome?.into_inner();
    print!("{}", String::from_utf8_lossy(&response.stdout.unwrap_or_default().data));
    println!("{}", response.call.and_then(|call| call.result).unwrap_or_default().message);
    Ok(())
}
