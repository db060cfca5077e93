//! The work of clients that do not behave.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use sandboxd_tests::*;
use tokio::time::timeout;

use super::round::{Round, create, destroy, exec, insist, token, wait};

/// Each request is dropped at some moment of its own, with its connection.
pub async fn vanish(round: Arc<Round>) {
    let soon = || Duration::from_micros(rand::random_range(0..60_000));
    // It may get a Run that nobody learns of, which has to go by itself.
    let brief =
        CreateRunRequest { profile: "warm".into(), ttl: wire(Duration::from_secs(1)), ..Default::default() };
    let _ = timeout(soon(), round.client().create(brief)).await;

    let run = create(&round.client(), Default::default()).await;
    let _ = timeout(soon(), run.through(round.client()).try_exec(argv(&["sleep", "100"]))).await;
    let parts = [
        write_file_request::Part::Start(write_file_request::Start { location: run.at("half"), mode: None }),
        write_file_request::Part::Data(vec![0; 1 << 20].into()),
    ];
    let requests =
        stream::iter(parts.map(|part| WriteFileRequest { part: Some(part) })).chain(stream::pending());
    let _ = timeout(soon(), round.client().files().write_file(requests)).await;
    assert_eq!(exec(&run, shell("test -e half || echo none")).await.success(), "none");
    destroy(run).await;
}

pub async fn never_read(round: Arc<Round>) {
    let run = create(&round.client(), Default::default()).await;
    let command = Command { timeout: wire(Duration::from_secs(1)), ..argv(&["yes"]) };
    let request = StreamExecRequest {
        run_id: run.id.clone(),
        command: Some(command),
        idempotency_key: token(),
        ..Default::default()
    };
    let deaf = round.client();
    let (call, _unread) = insist(|| async {
        let mut responses = deaf.calls().stream_exec(request.clone()).await?.into_inner();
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
