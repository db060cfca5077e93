//! The soak test's workloads for clients that misbehave: they disconnect in mid-request, or never read.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use sandboxd_tests::*;
use tokio::time::timeout;

use super::round::{Round, create, destroy, exec, random_token, retry_on_disconnect, wait};

/// Abandons several requests, each at a random moment, by dropping the request and its connection.
pub async fn disconnect_mid_request(round: Arc<Round>) {
    let random_delay = || Duration::from_micros(rand::random_range(0..60_000));
    // This request may create a Run whose id nobody learns, so a short TTL has to remove that Run.
    let short_lived = CreateRunRequest {
        profile: "warm".into(),
        ttl: proto_duration(Duration::from_secs(1)),
        ..Default::default()
    };
    let _ = timeout(random_delay(), round.client().create(short_lived)).await;

    let run = create(&round.client(), Default::default()).await;
    let _ = timeout(random_delay(), run.with_client(round.client()).try_exec(argv(&["sleep", "100"]))).await;
    let parts = [
        write_file_request::Part::Start(write_file_request::Start {
            location: run.location("half"),
            ..Default::default()
        }),
        write_file_request::Part::Data(vec![0; 1 << 20].into()),
    ];
    let requests =
        stream::iter(parts.map(|part| WriteFileRequest { part: Some(part) })).chain(stream::pending());
    let _ = timeout(random_delay(), round.client().files().write_file(requests)).await;
    assert_eq!(exec(&run, shell("test -e half || echo none")).await.success(), "none");
    destroy(run).await;
}

/// Streams a command with endless output and does not read it. The call must still time out.
pub async fn never_read(round: Arc<Round>) {
    let run = create(&round.client(), Default::default()).await;
    let command = Command { timeout: proto_duration(Duration::from_secs(1)), ..argv(&["yes"]) };
    let request = StreamExecRequest {
        run_id: run.id.clone(),
        command: Some(command),
        idempotency_key: random_token(),
        ..Default::default()
    };
    let stalled_client = round.client();
    let (call, _unread) = retry_on_disconnect(|| async {
        let mut responses = stalled_client.calls().stream_exec(request.clone()).await?.into_inner();
        match responses.message().await?.and_then(|response| response.event) {
            Some(stream_exec_response::Event::Started(call)) => Ok((call, responses)),
            other => panic!("it began with {other:?}"),
        }
    })
    .await
    .unwrap();
    assert_eq!(wait(&run, &call.id).await.call.unwrap().result.unwrap().ending(), Ending::TimedOut);
    destroy(run).await;
}
