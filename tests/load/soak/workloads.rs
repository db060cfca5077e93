//! Starts the soak test's workers, and has the workloads of well-behaved clients. Each workload checks its
//! own results.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_util::TryStreamExt;
use sandboxd_tests::internet::{NET_PY, net_program, request_allowing};
use sandboxd_tests::mcp::{launch_by_name, result_text};
use sandboxd_tests::members::request_joining;
use sandboxd_tests::*;
use serde_json::json;
use tokio::task::JoinHandle;
use tonic::Status;

use super::payload::{self, PROBE, Payload};
use super::round::{Round, create, destroy, exec, random_token, retry_on_disconnect, start, wait};
use super::{misbehaving, programs};

/// Starts one named worker for each workload. A worker returns how many times it completed its workload.
pub fn start_all(round: &Arc<Round>, e2b_endpoint_pid: u32) -> Vec<(&'static str, JoinHandle<u64>)> {
    vec![
        ("short Runs", repeat(round, |round| short_run(round, "default"))),
        ("short Runs from a pool", repeat(round, |round| short_run(round, "warm"))),
        ("long calls", repeat(round, long_call)),
        ("floods", repeat(round, flood)),
        ("egress Runs", repeat(round, egress)),
        ("MCP sessions", repeat(round, mcp)),
        ("networks", repeat(round, network)),
        ("builds", repeat(round, programs::build)),
        ("E2B sandboxes", repeat(round, move |round| programs::e2b_sandbox(round, e2b_endpoint_pid))),
        ("clients that vanish", repeat(round, misbehaving::disconnect_mid_request)),
        ("clients that never read", repeat(round, misbehaving::never_read)),
    ]
}

pub fn repeat<F: Future<Output = ()> + Send + 'static>(
    round: &Arc<Round>,
    workload: impl Fn(Arc<Round>) -> F + Send + 'static,
) -> JoinHandle<u64> {
    let round = round.clone();
    tokio::spawn(async move {
        let mut count = 0;
        while !round.is_over() {
            workload(round.clone()).await;
            count += 1;
        }
        count
    })
}

/// Appends to a file in a new Run. An extra line would reveal a call that ran twice or a reused sandbox.
pub async fn short_run(round: Arc<Round>, profile: &str) {
    let run =
        create(&round.client(), CreateRunRequest { profile: profile.into(), ..Default::default() }).await;
    let token = random_token();
    assert_eq!(exec(&run, shell(&format!("echo {token} >>log"))).await.success(), "");
    assert_eq!(exec(&run, shell("cat log; hostname")).await.success(), format!("{token}\n{}", run.id));
    destroy(run).await;
}

/// Follows a call's output across restarts of the daemon, and checks that every byte arrives exactly once.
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
    assert_eq!(retry_on_disconnect(resume).await.unwrap(), Some(0));
    let expected = String::from_iter((1..=300_000).map(|number| format!("{number}\n")));
    assert!(*received.lock().unwrap() == expected.as_bytes(), "a byte was lost or repeated");
    destroy(run).await;
}

/// Runs a random payload from the corpus's `floods` folder, and checks its outcome.
async fn flood(round: Arc<Round>) {
    static FLOODS: LazyLock<Vec<Payload>> = LazyLock::new(|| {
        payload::load_all().into_iter().filter(|payload| payload.name.starts_with("floods::")).collect()
    });
    let Payload { name, source, header } = &FLOODS[rand::random_range(0..FLOODS.len())];
    let [memory_bytes, disk_bytes] =
        [header.memory_mib, header.disk_mib].map(|size| size.map(|size| size * MIB));
    let caps = Caps { cpus: header.cpus, memory_bytes, disk_bytes, pids: header.pids };
    let run = create(&round.client(), CreateRunRequest { caps: Some(caps), ..Default::default() }).await;
    retry_on_disconnect(|| run.write("probe.py", PROBE)).await.unwrap();
    let command = Command {
        env: [("SLOWDOWN".into(), "1".into())].into(),
        timeout: proto_duration(Duration::from_secs(header.timeout_seconds.unwrap_or(60))),
        ..argv(&["python3", "-Bc", source])
    };
    let response = wait(&run, &start(&run, command).await).await;
    let (stdout, result) = (response.stdout.unwrap().data, response.call.unwrap().result.unwrap());
    let ending = format!("ENDING_{}", header.ending.as_deref().unwrap_or("exited").to_uppercase());
    let printed = String::from_utf8_lossy(&stdout).replace("holding\n", "");
    assert_eq!(
        (result.ending().as_str_name(), printed.trim_end()),
        (&ending[..], &header.confined[..]),
        "{name}"
    );
    destroy(run).await;
}

async fn egress(round: Arc<Round>) {
    let run = create(&round.client(), request_allowing(&["open.test:7"])).await;
    retry_on_disconnect(|| run.write("net.py", NET_PY)).await.unwrap();
    let try_egress = |_| async {
        let token = random_token();
        let program = format!(
            "socket.setdefaulttimeout(20)\n\
             print(*{{tcp_exchange('open.test', data=b'{token}') for _ in range(20)}}, result_or_error(tcp_exchange, 'forbidden.test'))"
        );
        let outcome = exec(&run, net_program(&program)).await;
        (outcome.text() == format!("{token} no such name")).then_some(()).ok_or(format!("{outcome:?}"))
    };
    round.retry_if_killed(try_egress).await;
    destroy(run).await;
}

/// Sends a message between two members of a new private network.
async fn network(round: Arc<Round>) {
    let (client, token) = (round.client(), random_token());
    let server = create(&client, request_joining(&[&format!("n{token} server")])).await;
    let sender = create(&client, request_joining(&[&format!("n{token}")])).await;
    let listen = "import socket; print(socket.create_server(('', 7000)).accept()[0].makefile().read())";
    let call_id = start(&server, argv(&["python3", "-Sc", listen])).await;
    // The server may not be listening yet, and the network is down while the daemon is.
    let send = format!("until echo {token} >/dev/tcp/server/7000; do sleep 0.1; done");
    assert_eq!(exec(&sender, argv(&["bash", "-c", &send])).await.result.exit_code, Some(0));
    let received = wait(&server, &call_id).await.stdout.unwrap().data;
    assert_eq!(String::from_utf8_lossy(&received).trim(), token);
    destroy(sender).await;
    destroy(server).await;
}

async fn mcp(round: Arc<Round>) {
    let use_session = async |client: Client| {
        let session = client.start_session(launch_by_name("kit")).await?;
        for token in [(); 10].map(|()| random_token()) {
            let response = session.call("echo", json!({"text": token})).await?;
            assert_eq!(result_text(&serde_json::from_str(&response.json).unwrap()), token);
        }
        session.stop().await
    };
    round
        .retry_if_killed(|client| async { use_session(client).await.map_err(|status| status.to_string()) })
        .await;
}
