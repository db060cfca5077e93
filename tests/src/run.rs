//! Shortcuts for the requests that tests make on a Run: calls, streams, files and its lifecycle. Methods that
//! do not return a `Result` panic if the request fails.

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use sandboxd_proto::v1::attach_call_response::Event;
use sandboxd_proto::v1::*;
use tonic::Status;

use crate::{Client, proto_duration, scaled_secs};

pub fn argv(argv: &[&str]) -> Command {
    Command { argv: argv.iter().map(|argument| argument.to_string()).collect(), ..Default::default() }
}

pub fn shell(script: &str) -> Command {
    argv(&["sh", "-c", script])
}

/// A Run's id, together with the client that makes the requests on it.
#[derive(Clone)]
pub struct TestRun {
    pub client: Client,
    pub id: String,
}

impl Client {
    /// Creates a Run on the backend under test, unless the request names a backend.
    pub async fn create(&self, mut request: CreateRunRequest) -> Result<TestRun, Status> {
        if request.backend() == Backend::Unspecified {
            let name = format!("BACKEND_{}", crate::settings::backend().to_uppercase());
            request
                .set_backend(Backend::from_str_name(&name).expect("SANDBOXD_TEST_BACKEND names no backend"));
        }
        let run = self.runs().create_run(request).await?.into_inner().run.unwrap();
        Ok(TestRun { client: self.clone(), id: run.id })
    }
}

/// A call's result and output.
#[derive(Debug, Default)]
pub struct Outcome {
    pub call_id: String,
    pub result: CallResult,
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
}

impl Outcome {
    fn new(call: Option<Call>, stdout: Option<Output>, stderr: Option<Output>) -> Self {
        let (call, [stdout, stderr]) =
            (call.unwrap(), [stdout, stderr].map(|output| output.unwrap().data.into()));
        Self { call_id: call.id, result: call.result.unwrap(), stdout, stderr }
    }

    /// Returns stdout without trailing whitespace.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.stdout).trim_end().into()
    }

    /// Asserts that the command succeeded, and returns its stdout.
    #[track_caller]
    pub fn success(&self) -> String {
        let stderr = String::from_utf8_lossy(&self.stderr);
        assert_eq!(self.result.exit_code, Some(0), "{}\n{}\n{stderr}", self.result.message, self.text());
        self.text()
    }
}

/// A call's event stream. Reading from it asserts that no byte of output is skipped or repeated.
pub struct CallEvents {
    stream: BoxStream<'static, Result<Event, Status>>,
    /// The offsets in stdout and stderr at which the stream starts.
    first_offsets: [i64; 2],
    /// The output that has arrived so far, and the result once the call has ended.
    pub received: Outcome,
}

impl CallEvents {
    /// Reads one event, and returns whether more will follow.
    pub async fn advance(&mut self) -> Result<bool, Status> {
        match self.stream.try_next().await?.expect("the stream stopped with no ending") {
            Event::Output(chunk) => {
                let stream = usize::from(chunk.stream() == Stream::Stderr);
                let data = if stream == 0 { &mut self.received.stdout } else { &mut self.received.stderr };
                assert_eq!(chunk.offset, self.first_offsets[stream] + data.len() as i64);
                data.extend(chunk.data);
                Ok(true)
            }
            Event::Ended(call) => {
                self.received.result = call.result.unwrap();
                assert!(self.stream.next().await.is_none(), "something came after the ending");
                Ok(false)
            }
        }
    }

    /// Reads events until stdout contains `text`, and panics if the call ends first.
    pub async fn read_until(&mut self, text: &str) {
        while !self.received.text().contains(text) {
            assert!(
                self.advance().await.unwrap(),
                "it ended before {text:?}: {:?} {}",
                self.received.result,
                self.received.text()
            );
        }
    }

    /// Reads events until the call ends.
    pub async fn finish(mut self) -> Outcome {
        while self.advance().await.unwrap() {}
        self.received
    }
}

impl TestRun {
    pub async fn try_exec(&self, mut command: Command) -> Result<Outcome, Status> {
        command.timeout = command.timeout.or(proto_duration(scaled_secs(120)));
        let request = ExecRequest { run_id: self.id.clone(), command: Some(command), ..Default::default() };
        let response = self.client.calls().exec(request).await?.into_inner();
        Ok(Outcome::new(response.call, response.stdout, response.stderr))
    }

    pub async fn exec(&self, command: Command) -> Outcome {
        self.try_exec(command).await.unwrap()
    }

    /// Runs a command with an idempotency key. Also returns whether the result was replayed.
    pub async fn exec_with_key(&self, key: &str, command: Command) -> Result<(Outcome, bool), Status> {
        let command = Some(Command { timeout: proto_duration(scaled_secs(120)), ..command });
        let request = ExecRequest {
            run_id: self.id.clone(),
            command,
            idempotency_key: key.into(),
            ..Default::default()
        };
        let response = self.client.calls().exec(request).await?.into_inner();
        Ok((Outcome::new(response.call, response.stdout, response.stderr), response.replayed))
    }

    /// Runs a script that must succeed, and returns its stdout.
    pub async fn sh(&self, script: &str) -> String {
        self.exec(shell(script)).await.success()
    }

    pub async fn sh_as(&self, user: &str, script: &str) -> String {
        self.exec(Command { user: user.into(), ..shell(script) }).await.success()
    }

    pub async fn python(&self, program: &str) -> String {
        self.exec(argv(&["python3", "-c", program])).await.success()
    }

    /// Starts a detached call, and returns its id.
    pub async fn start(&self, command: Command) -> String {
        let request =
            StartCallRequest { run_id: self.id.clone(), command: Some(command), ..Default::default() };
        self.client.calls().start_call(request).await.unwrap().into_inner().call.unwrap().id
    }

    pub async fn wait(&self, call_id: &str) -> Outcome {
        let request =
            WaitCallRequest { run_id: self.id.clone(), call_id: call_id.into(), ..Default::default() };
        let response = self.client.calls().wait_call(request).await.unwrap().into_inner();
        Outcome::new(response.call, response.stdout, response.stderr)
    }

    /// Starts a call with `StreamExec`, and returns its event stream once the call has started.
    pub async fn stream(&self, mut command: Command) -> CallEvents {
        use stream_exec_response::Event as StreamEvent;
        command.timeout = command.timeout.or(proto_duration(scaled_secs(300)));
        let request =
            StreamExecRequest { run_id: self.id.clone(), command: Some(command), ..Default::default() };
        let mut stream = self.client.calls().stream_exec(request).await.unwrap().into_inner();
        let Some(StreamEvent::Started(call)) = stream.message().await.unwrap().unwrap().event else {
            panic!("no start")
        };
        let events = stream.map_ok(|response| match response.event.unwrap() {
            StreamEvent::Output(chunk) => Event::Output(chunk),
            StreamEvent::Ended(call) => Event::Ended(call),
            StreamEvent::Started(_) => panic!("it started twice"),
        });
        CallEvents {
            stream: events.boxed(),
            first_offsets: [0, 0],
            received: Outcome { call_id: call.id, ..Outcome::default() },
        }
    }

    pub async fn attach(&self, call_id: &str, stdout_offset: i64) -> CallEvents {
        let request = AttachCallRequest {
            run_id: self.id.clone(),
            call_id: call_id.into(),
            stdout_offset,
            ..Default::default()
        };
        let stream = self.client.calls().attach_call(request).await.unwrap().into_inner();
        let stream = stream.map_ok(|response| response.event.unwrap()).boxed();
        CallEvents {
            stream,
            first_offsets: [stdout_offset, 0],
            received: Outcome { call_id: call_id.into(), ..Outcome::default() },
        }
    }

    pub async fn write_stdin(
        &self,
        call_id: &str,
        data: &str,
        offset: Option<i64>,
        close: bool,
    ) -> Result<i64, Status> {
        let (run_id, call_id, data) = (self.id.clone(), call_id.into(), data.to_owned().into());
        let request = WriteStdinRequest { run_id, call_id, data, offset, close, ..Default::default() };
        Ok(self.client.calls().write_stdin(request).await?.into_inner().offset)
    }

    pub async fn cancel(&self, call_id: &str) -> CallResult {
        let request = CancelCallRequest { run_id: self.id.clone(), call_id: call_id.into() };
        self.client.calls().cancel_call(request).await.unwrap().into_inner().call.unwrap().result.unwrap()
    }

    pub async fn calls(&self) -> Vec<Call> {
        let request = ListCallsRequest { run_id: self.id.clone(), page_size: 1000, ..Default::default() };
        self.client.calls().list_calls(request).await.unwrap().into_inner().calls
    }

    pub async fn get(&self) -> Result<Run, Status> {
        Ok(self
            .client
            .runs()
            .get_run(GetRunRequest { run_id: self.id.clone() })
            .await?
            .into_inner()
            .run
            .unwrap())
    }

    pub async fn extend(&self, ttl: std::time::Duration) -> Result<Run, Status> {
        let request = ExtendRunRequest { run_id: self.id.clone(), ttl: proto_duration(ttl) };
        Ok(self.client.runs().extend_run(request).await?.into_inner().run.unwrap())
    }

    pub async fn update_egress(&self, change: UpdateEgressRequest) -> Result<Run, Status> {
        let request = UpdateEgressRequest { run_id: self.id.clone(), ..change };
        Ok(self.client.runs().update_egress(request).await?.into_inner().run.unwrap())
    }

    pub async fn set_paused(&self, is_paused: bool) -> Result<Run, Status> {
        let (mut runs, run_id) = (self.client.runs(), self.id.clone());
        Ok(match is_paused {
            true => runs
                .pause_run(PauseRunRequest { run_id, stop_deadline: false })
                .await?
                .into_inner()
                .run
                .unwrap(),
            false => runs.resume_run(ResumeRunRequest { run_id }).await?.into_inner().run.unwrap(),
        })
    }

    pub async fn snapshot(&self, name: &str) -> Result<Snapshot, Status> {
        let request = CreateSnapshotRequest { run_id: self.id.clone(), name: name.into(), ttl: None };
        Ok(self.client.snapshots().create_snapshot(request).await?.into_inner().snapshot.unwrap())
    }

    pub async fn destroy(&self) -> Result<(), Status> {
        self.client.runs().destroy_run(DestroyRunRequest { run_id: self.id.clone() }).await.map(drop)
    }

    /// Returns the `location` field of a file request for `path` in this Run.
    pub fn location(&self, path: &str) -> Option<Location> {
        Some(Location { run_id: self.id.clone(), path: path.into(), ..Default::default() })
    }

    pub async fn write(&self, path: &str, content: impl Into<Bytes>) -> Result<FileInfo, Status> {
        self.write_parts(self.location(path), content.into(), true).await
    }

    /// Uploads `content` in chunks. If `finish` is false, the stream ends without its `Finish` message.
    pub async fn write_parts(
        &self,
        location: Option<Location>,
        content: Bytes,
        finish: bool,
    ) -> Result<FileInfo, Status> {
        use write_file_request::{Part, Start};
        let mut parts = vec![Part::Start(Start { location, ..Default::default() })];
        parts.extend(content.chunks(1 << 20).map(|chunk| Part::Data(content.slice_ref(chunk))));
        parts.extend(finish.then_some(Part::Finish(Finish {})));
        let requests = stream::iter(parts).map(|part| WriteFileRequest { part: Some(part) });
        Ok(self.client.files().write_file(requests).await?.into_inner().info.unwrap())
    }

    pub async fn read(&self, path: &str) -> Result<Vec<u8>, Status> {
        let request = ReadFileRequest { location: self.location(path), ..Default::default() };
        self.client
            .files()
            .read_file(request)
            .await?
            .into_inner()
            .map_ok(|chunk| chunk.data.to_vec())
            .try_concat()
            .await
    }

    /// Returns the same Run with another client, such as one for another user or after a restart.
    pub fn with_client(&self, client: Client) -> Self {
        Self { client, id: self.id.clone() }
    }
}
