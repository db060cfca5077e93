//! Tests that responses which a caller does not read take a bounded amount of the daemon's memory.

use futures_util::future::join_all;
use hyper_util::rt::{TokioExecutor, TokioIo};
use sandboxd_tests::*;
use tokio::net::UnixStream;

/// Sends a request many times on a connection whose HTTP/2 stream window is zero, so that it receives the
/// headers of responses but none of their data. The requests stay open until the returned value is dropped.
async fn request_without_reading(
    daemon: &Daemon,
    request: WaitCallRequest,
    times: usize,
) -> impl Sized + use<> {
    let socket = TokioIo::new(UnixStream::connect(daemon.path("socket")).await.unwrap());
    let mut builder = hyper::client::conn::http2::Builder::new(TokioExecutor::new());
    let (mut sender, connection) = builder.initial_stream_window_size(0).handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let message = prost::Message::encode_to_vec(&request);
    let body = bytes::Bytes::from([&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat());
    let mut requests = tokio::task::JoinSet::new();
    for _ in 0..times {
        let request = http::Request::post("http://localhost/sandboxd.v1.CallService/WaitCall")
            .header("content-type", "application/grpc")
            .body(http_body_util::Full::new(body.clone()));
        sender.ready().await.unwrap();
        requests.spawn(sender.send_request(request.unwrap()));
    }
    let first = requests.join_next().await.unwrap().unwrap().unwrap();
    (sender, requests, first)
}

#[tokio::test]
async fn unread_output_waits_in_its_run_and_delays_no_other_caller() {
    let daemon = Daemon::start();
    let (run, other_run) =
        (daemon.run().await, daemon.client_as(1001).create(Default::default()).await.unwrap());
    let large = || shell("head -c 1900000 /dev/zero");
    let call_id = run.exec(large()).await.call_id;
    let before = daemon.anonymous_memory_bytes();

    let request = WaitCallRequest { run_id: run.id.clone(), call_id: call_id.clone(), ..Default::default() };
    let unread = request_without_reading(&daemon, request, 100).await;
    for _ in 0..5 {
        assert_eq!(other_run.exec(large()).await.stdout.len(), 1_900_000);
        assert_eq!(run.sh("echo small").await, "small");
    }
    let growth = daemon.anonymous_memory_bytes() - before;
    assert!(growth < 80 * MIB, "{} MiB", growth / MIB);

    drop(unread);
    let read = join_all((0..20).map(|_| run.wait(&call_id))).await;
    assert!(read.iter().all(|outcome| outcome.stdout.len() == 1_900_000));
}
