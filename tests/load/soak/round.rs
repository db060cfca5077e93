//! The state that the workers of one soak round share, and requests that survive a kill of the daemon.

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use sandboxd_tests::*;
use tonic::{Code, Status};
use tonic_types::StatusExt;

pub struct Round {
    socket: PathBuf,
    start: Instant,
    length: Mutex<Duration>,
    /// Incremented before each kill and after each restart, so it is odd while the daemon is down.
    epoch: AtomicU64,
}

pub fn random_token() -> String {
    rand::random::<u128>().to_string()
}

impl Round {
    pub fn new(daemon: &Daemon, length: Duration) -> Self {
        Self { socket: daemon.path("socket"), start: Instant::now(), length: length.into(), epoch: 0.into() }
    }

    pub fn is_over(&self) -> bool {
        self.start.elapsed() >= *self.length.lock().unwrap()
    }

    /// Ends the round now.
    pub fn end(&self) {
        *self.length.lock().unwrap() = Duration::ZERO;
    }

    pub fn cli(&self, arguments: &[&str]) -> tokio::process::Command {
        let mut command = tokio::process::Command::new(sandboxd());
        command.args(arguments).env("SANDBOXD_ADDRESS", &self.socket);
        command
    }

    /// Returns a client with a new connection.
    pub fn client(&self) -> Client {
        Client::new(&self.socket, 0)
    }

    /// Marks the daemon as down while `restart` kills it and starts it again.
    pub fn while_down(&self, restart: impl FnOnce()) {
        self.epoch.fetch_add(1, SeqCst);
        restart();
        self.epoch.fetch_add(1, SeqCst);
    }

    /// Runs work that a restart of the daemon is known to break. If it fails during a restart, it is retried
    /// on a new connection. Any other failure fails the test.
    pub async fn retry_if_killed<F: Future<Output = Result<(), String>>>(&self, work: impl Fn(Client) -> F) {
        loop {
            let before = self.epoch.load(SeqCst);
            let Err(problem) = work(self.client()).await else { return };
            assert!(before % 2 == 1 || self.epoch.load(SeqCst) != before, "with no kill: {problem}");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

/// Retries a request for as long as it fails with a connection error. The daemon's own errors have details.
pub async fn retry_on_disconnect<T, F: Future<Output = Result<T, Status>>>(
    request: impl Fn() -> F,
) -> Result<T, Status> {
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
    let request = CreateRunRequest { idempotency_key: random_token(), ..request };
    retry_on_disconnect(|| client.create(request.clone())).await.unwrap()
}

pub async fn exec(run: &TestRun, command: Command) -> Outcome {
    let key = random_token();
    retry_on_disconnect(|| run.exec_with_key(&key, command.clone())).await.unwrap().0
}

/// Starts a detached call, and returns its id.
pub async fn start(run: &TestRun, command: Command) -> String {
    let request = StartCallRequest {
        run_id: run.id.clone(),
        command: Some(command),
        idempotency_key: random_token(),
        ..Default::default()
    };
    let started =
        retry_on_disconnect(|| async { run.client.calls().start_call(request.clone()).await }).await;
    started.unwrap().into_inner().call.unwrap().id
}

pub async fn wait(run: &TestRun, call_id: &str) -> WaitCallResponse {
    let request = WaitCallRequest { run_id: run.id.clone(), call_id: call_id.into(), ..Default::default() };
    retry_on_disconnect(|| async { run.client.calls().wait_call(request.clone()).await })
        .await
        .unwrap()
        .into_inner()
}

/// Destroys a Run. `NotFound` is accepted, because an attempt whose response was lost may have succeeded.
pub async fn destroy(run: TestRun) {
    let outcome = retry_on_disconnect(|| run.destroy()).await;
    assert!(outcome.as_ref().err().is_none_or(|status| status.code() == Code::NotFound), "{outcome:?}");
}
