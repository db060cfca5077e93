//! What the workers of one round share, and how they get through a kill of the daemon.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use sandboxd_tests::*;
use tonic::{Code, Status};
use tonic_types::StatusExt;

pub struct Round {
    socket: PathBuf,
    end: Instant,
    /// Goes up before a kill and after the restart, so it is odd while the daemon is down.
    epoch: AtomicU64,
}

pub fn token() -> String {
    rand::random::<u128>().to_string()
}

impl Round {
    pub fn new(daemon: &Daemon, length: Duration) -> Self {
        Self { socket: daemon.path("socket"), end: Instant::now() + length, epoch: 0.into() }
    }

    pub fn is_over(&self) -> bool {
        self.end <= Instant::now()
    }

    /// On a connection of its own.
    pub fn client(&self) -> Client {
        Client::new(&self.socket, 0)
    }

    pub fn while_down(&self, restart: impl FnOnce()) {
        self.epoch.fetch_add(1, SeqCst);
        restart();
        self.epoch.fetch_add(1, SeqCst);
    }

    /// For work that a restart is known to break. It is done again, on a new connection, only if there was one.
    pub async fn unless_killed<F: Future<Output = Result<(), String>>>(&self, work: impl Fn(Client) -> F) {
        loop {
            let before = self.epoch.load(SeqCst);
            let Err(problem) = work(self.client()).await else { return };
            assert!(before % 2 == 1 || self.epoch.load(SeqCst) != before, "with no kill: {problem}");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

/// Repeats a request for as long as it is the connection that fails.
pub async fn insist<T, F: Future<Output = Result<T, Status>>>(request: impl Fn() -> F) -> Result<T, Status> {
    loop {
        match request().await {
            Err(status) if status.get_details_error_info().is_none() => {
                tokio::time::sleep(Duration::from_millis(10)).await
            }
            outcome => return outcome,
        }
    }
}

pub async fn create(client: &Client, request: CreateRunRequest) -> TestRun {
    let request = CreateRunRequest { idempotency_key: token(), ..request };
    insist(|| client.create(request.clone())).await.unwrap()
}

pub async fn exec(run: &TestRun, command: Command) -> Outcome {
    let key = token();
    insist(|| run.exec_once(&key, command.clone())).await.unwrap().0
}

/// Returns the id of a detached call.
pub async fn start(run: &TestRun, command: Command) -> String {
    let request = StartCallRequest {
        run_id: run.id.clone(),
        command: Some(command),
        idempotency_key: token(),
        ..Default::default()
    };
    let started = insist(|| async { run.client.calls().start_call(request.clone()).await }).await;
    started.unwrap().into_inner().call.unwrap().id
}

pub async fn wait(run: &TestRun, call_id: &str) -> WaitCallResponse {
    let request = WaitCallRequest { run_id: run.id.clone(), call_id: call_id.into(), ..Default::default() };
    insist(|| async { run.client.calls().wait_call(request.clone()).await }).await.unwrap().into_inner()
}

/// It is not found if an earlier try has destroyed it.
pub async fn destroy(run: TestRun) {
    let outcome = insist(|| run.destroy()).await;
    assert!(outcome.as_ref().err().is_none_or(|status| status.code() == Code::NotFound), "{outcome:?}");
}
