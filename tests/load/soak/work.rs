//! The work of clients that behave. Each piece checks its own result.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::TryStreamExt;
use sandboxd_tests::internet::{NET_PY, allowing, net_program};
use sandboxd_tests::mcp::{named, text_of};
use sandboxd_tests::*;
use serde_json::json;
use tokio::task::JoinHandle;
use tonic::Status;

use super::careless;
use super::payload::{self, PROBE, Payload};
use super::round::{Round, create, destroy, exec, insist, start, token, wait};

/// Each gives how many pieces it has done.
pub fn start_all(round: &Arc<Round>) -> Vec<(&'static str, JoinHandle<u64>)> {
    vec![
        ("short Runs", repeat(round, |round| short_run(round, "default"))),
        ("short Runs from a pool", repeat(round, |round| short_run(round, "warm"))),
        ("long calls", repeat(round, long_call)),
        ("floods", repeat(round, flood)),
        ("egress Runs", repeat(round, egress)),
        ("MCP sessions", repeat(round, mcp)),
        ("clients that vanish", repeat(round, careless::vanish)),
        ("clients that never read", repeat(round, careless::never_read)),
    ]
}

fn repeat<F: Future<Output = ()> + Send + 'static>(
    round: &Arc<Round>,
    piece: fn(Arc<Round>) -> F,
) -> JoinHandle<u64> {
    let round = round.clone();
    tokio::spawn(async move {
        let mut count = 0;
        while !round.is_over() {
            piece(round.clone()).await;
            count += 1;
        }
        count
    })
}

/// The file would show a call that ran twice, and a sandbox that was used twice.
async fn short_run(round: Arc<Round>, profile: &str) {
    let run =
        create(&round.client(), CreateRunRequest { profile: profile.into(), ..Default::default() }).await;
    let token = token();
    assert_eq!(exec(&run, shell(&format!("echo {token} >>log"))).await.success(), "");
    assert_eq!(exec(&run, shell("cat log; hostname")).await.success(), format!("{token}\n{}", run.id));
    destroy(run).await;
}

async fn long_call(round: Arc<Round>) {
    let run = create(&round.client(), Default::default()).await;
    let call_id = start(
        &run,
        shell("for i in $(seq 0 29); do seq $((i * 10000 + 1)) $((i * 10000 + 10000)); sleep 0.1; done"),
    )
    .await;
    let received = std::sync::Mutex::new(Vec::new());
    let resume = || async {
        let stdout_offset = received.lock().unwrap().len() as i64;
        let request = AttachCallRequest {
            run_id: run.id.clone(),
            call_id: call_id.clone(),
            stdout_offset,
            ..Default::default()
        };
        let mut responses = run.client.calls().attach_call(request).await?.into_inner();
        while let Some(response) = responses.try_next().await? {
            match response.event.unwrap() {
                attach_call_response::Event::Output(chunk) => received.lock().unwrap().extend(chunk.data),
                attach_call_response::Event::Ended(call) => return Ok(call.result.unwrap().exit_code),
            }
        }
        Err(Status::unavailable("it was cut off"))
    };
    assert_eq!(insist(resume).await.unwrap(), Some(0));
    let expected = String::from_iter((1..=300_000).map(|number| format!("{number}\n")));
    assert!(*received.lock().unwrap() == expected.as_bytes(), "a byte was lost or repeated");
    destroy(run).await;
}

async fn flood(round: Arc<Round>) {
    static FLOODS: LazyLock<Vec<Payload>> = LazyLock::new(|| {
        payload::load_all().into_iter().filter(|payload| payload.name.starts_with("floods::")).collect()
    });
    let Payload { name, source, header } = &FLOODS[rand::random_range(0..FLOODS.len())];
    let [memory_bytes, disk_bytes] =
        [header.memory_mib, header.disk_mib].map(|size| size.map(|size| size * MIB));
    let caps = Caps { cpus: header.cpus, memory_bytes, disk_bytes, pids: header.pids };
    let run = create(&round.client(), CreateRunRequest { caps: Some(caps), ..Default::default() }).await;
    insist(|| run.write("probe.py", PROBE)).await.unwrap();
    let command = Command {
        env: [("SLOWDOWN".into(), "1".into())].into(),
        timeout: wire(Duration::from_secs(header.timeout_seconds.unwrap_or(60))),
        ..argv(&["python3", "-Bc", source])
    };
    let response = wait(&run, &start(&run, command).await).await;
    let (stdout, result) = (response.stdout.unwrap().data, response.call.unwrap().result.unwrap());
    let ending = format!("ENDING_{}", header.ending.as_deref().unwrap_or("exited").to_uppercase());
    let said = String::from_utf8_lossy(&stdout).replace("holding\n", "");
    assert_eq!(
        (result.ending().as_str_name(), said.trim_end()),
        (&ending[..], &header.confined[..]),
        "{name}"
    );
    destroy(run).await;
}

async fn egress(round: Arc<Round>) {
    let run = create(&round.client(), allowing(&["open.test:7"])).await;
    insist(|| run.write("net.py", NET_PY)).await.unwrap();
    let reach = |_| async {
        let token = token();
        let program = format!(
            "socket.setdefaulttimeout(20)\n\
             print(*{{talk('open.test', data=b'{token}') for _ in range(20)}}, tried(talk, 'forbidden.test'))"
        );
        let outcome = exec(&run, net_program(&program)).await;
        (outcome.text() == format!("{token} no such name")).then_some(()).ok_or(format!("{outcome:?}"))
    };
    round.unless_killed(reach).await;
    destroy(run).await;
}

async fn mcp(round: Arc<Round>) {
    let converse = async |client: Client| {
        let session = client.start_session(named("kit")).await?;
        for token in [(); 10].map(|()| token()) {
            let response = session.call("echo", json!({"text": token})).await?;
            assert_eq!(text_of(&serde_json::from_str(&response.json).unwrap()), token);
        }
        session.stop().await
    };
    round.unless_killed(|client| async { converse(client).await.map_err(|status| status.to_string()) }).await;
}
