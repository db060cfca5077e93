//! Tests of port forwarding, which carries a caller's connection into a Run.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::Stdio;

use futures_util::{StreamExt, stream};
use sandboxd_tests::*;
use tonic::{Code, Status};

/// Starts a server on port 8080 that sends back its input in reverse. It answers only after its client has
/// closed the sending side.
async fn serve_reversed(run: &TestRun) {
    let program = "import socket\nserver = socket.create_server(('127.0.0.1', 8080))\nprint('ready', flush=True)\n\
                   while True:\n    with server.accept()[0] as peer: peer.sendall(peer.makefile('rb').read()[::-1])";
    let id = run.start(argv(&["python3", "-c", program])).await;
    run.attach(&id, 0).await.read_until("ready").await;
}

/// Sends `data` to a port of the Run, closes the sending side, and returns the whole answer.
pub async fn exchange(run: &TestRun, port: i32, data: Vec<u8>) -> Result<Vec<u8>, Status> {
    use forward_request::{Open, Part};
    let parts = [
        Part::Open(Open { run_id: run.id.clone(), port }),
        Part::Data(data.into()),
        Part::HalfClose(HalfClose {}),
    ];
    let requests = stream::iter(parts).map(|part| ForwardRequest { part: Some(part) });
    let (mut responses, mut received) =
        (run.client.ports().forward(requests).await?.into_inner(), Vec::new());
    while let Some(response) = responses.message().await? {
        if let Some(forward_response::Part::Data(data)) = response.part {
            received.extend(data);
        }
    }
    Ok(received)
}

#[tokio::test]
async fn a_forwarded_connection_carries_bytes_and_a_half_close() {
    let daemon = Daemon::start();
    let (run, other) = (daemon.run().await, daemon.run().await);
    serve_reversed(&run).await;
    let data: Vec<u8> = (0..=250).cycle().take(3 << 20).collect();
    assert!(exchange(&run, 8080, data.clone()).await.unwrap().into_iter().eq(data.into_iter().rev()));
    assert_refused(exchange(&other, 8080, vec![]).await, Code::FailedPrecondition, "PORT_CLOSED");
}

#[tokio::test]
async fn the_cli_forwards_a_local_port() {
    isolate_network();
    let daemon = Daemon::start();
    let run = daemon.run().await;
    serve_reversed(&run).await;
    let mut forwarder = daemon.cli(&["forward", &run.id, "0:8080"]).stdout(Stdio::piped()).spawn().unwrap();
    let banner = BufReader::new(forwarder.stdout.take().unwrap()).lines().next().unwrap().unwrap();

    let mut connection = std::net::TcpStream::connect(banner.split(' ').next().unwrap()).unwrap();
    connection.write_all(b"abc").and_then(|()| connection.shutdown(std::net::Shutdown::Write)).unwrap();
    let mut answer = String::new();
    connection.read_to_string(&mut answer).unwrap();
    forwarder.kill().and_then(|()| forwarder.wait()).unwrap();
    assert_eq!(answer, "cba");
}
