//! Creates the Run of one server instance and the call that runs the server's command, and later explains why
//! that call ended. A [`Sandbox`] is the `Transport` of a stdio server.

use std::fmt::Write;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use sandboxd_proto::BASE_PATH;

use super::launch::Launch;
use super::package::{INSTALL_DIR, Package};
use super::position::Position;
use super::queue;
use super::server_store::{Installation, lock_shared_dir};
use super::shared_state::SharedState;
use super::stock_servers::StockServer;
use super::transport::{Connected, EndInfo, Transport};
use sandboxd_egress::DenialWatch;
use sandboxd_model::units::format_size;
use sandboxd_model::{
    CallMode, CallSpec, Command, Denial, Ending, Environment, Error, Mount, Reason, Result, RunId,
    StartFailure, clip,
};
use sandboxd_run::{Attachment, Call, Event, OwnedRun};

const KILL_GRACE: Duration = Duration::from_secs(1);

/// The name under which a session reads its server's output. The agent holds the output for a named reader
/// whose daemon has gone.
const READER_NAME: &str = "session";

/// The Run of one server instance, and the call in it that is the server's process.
pub struct Sandbox {
    run: OwnedRun,
    call: Arc<Call>,
    /// The lock on the installed package, if any. It keeps a later installation from removing the files.
    installation: Option<File>,
}

/// A server's Run from an earlier daemon, whose output nobody reads yet.
pub struct AdoptedSandbox(Sandbox);

impl AdoptedSandbox {
    /// Returns `None`, and so destroys the Run, if the server has ended.
    pub fn new(run: OwnedRun) -> Option<Self> {
        let call = run.active_calls().into_values().next()?;
        let files =
            run.spec.granted.mounts.iter().find(|mount| Path::new(&mount.target) == Path::new(INSTALL_DIR));
        let installation = files.map(|files| lock_shared_dir(&files.source)).transpose().ok()?;
        Some(Self(Sandbox { run, call, installation }))
    }

    pub fn handle(&self) -> String {
        self.0.handle()
    }

    pub fn detach(&self) {
        self.0.detach();
    }

    pub async fn connect(self, position: Position) -> Result<Connected> {
        Arc::clone(&self.0.run).extend(self.0.run.spec.granted.ttl).await?;
        self.0.connect([position.stdout, position.stderr]).await
    }
}

impl Sandbox {
    /// Starts the server in a new Run.
    pub async fn start(shared: &SharedState) -> Result<Connected> {
        let SharedState { services, launch, log, .. } = shared;
        let (mut spec, mut argv) = (launch.spec.clone(), launch.entry.command.clone());
        // These variables go in the call's environment, because the Run's environment is stored and shown.
        let mut env = launch.env.clone();
        env.extend(exposed_secrets(launch).await?);
        for (name, value) in StockServer::detect(&argv).into_iter().flat_map(StockServer::default_variables) {
            spec.defaults.env.entry((*name).into()).or_insert((*value).into());
        }

        let package = Package::parse(&launch.entry.command).ok();
        let installation = match &package {
            Some(package) => services.store.installation(launch, package).await?,
            None => None,
        };
        match (package, &installation) {
            (Some(package), Some(Installation { dir, program, .. })) => {
                let path =
                    env.get("PATH").or(spec.defaults.env.get("PATH")).map_or(BASE_PATH, String::as_str);
                let folder = Path::new(program).parent().unwrap_or(INSTALL_DIR.as_ref()).display();
                env.insert("PATH".into(), format!("{folder}:{path}"));
                argv = [vec![program.clone()], package.arguments].concat();
                spec.granted.mounts.insert(0, Mount::daemon_owned(dir.clone(), INSTALL_DIR.into()));
            }
            (Some(package), None) => {
                for (name, value) in package.variables_without_installation() {
                    spec.defaults.env.entry((*name).into()).or_insert((*value).into());
                }
            }
            (None, _) => {}
        }

        super::data_folder::prepare(shared, &mut spec, &argv, &env).await?;
        let run = services.runs.create_owned(log.owner.clone(), spec).await?;
        let command = Command { argv, env, open_stdin: true, ..Command::default() };
        let call = run.start_server_call(streaming_call(command, None)).await?;
        log.note(format_args!("started in Run {}", run.id));
        let installation = installation.map(|installation| installation.lock);
        Self { run, call, installation }.connect([0, 0]).await
    }

    /// Follows the server's stdout and stderr from these offsets.
    async fn connect(self, offsets: [u64; 2]) -> Result<Connected> {
        let attachment = self.call.clone().attach(offsets, true, READER_NAME.into()).await?;
        let output = stream::unfold(attachment, async |mut attachment| match attachment.next().await {
            Ok(Some(Event::Output(chunk))) => Some((chunk, attachment)),
            _ => None,
        });
        Ok(Connected { transport: Box::new(self), output: output.boxed() })
    }
}

#[async_trait]
impl Transport for Sandbox {
    fn id(&self) -> &RunId {
        &self.run.id
    }

    async fn write_input(&self, mut queued: queue::Receiver<Option<Bytes>>) -> Result<()> {
        let mut stdin = self.call.stream_stdin().await?;
        while let Some(Some(line)) = queued.next().await {
            stdin.write(line).await?;
        }
        stdin.close().await
    }

    /// Keeps extending the Run's deadline.
    async fn keep_alive(&self) {
        let ttl = self.run.spec.granted.ttl;
        loop {
            tokio::time::sleep(ttl / 4).await;
            // A failure is ignored: either the Run has ended, or there are more attempts before the deadline.
            let _ = Arc::clone(&self.run).extend(ttl).await;
        }
    }

    fn watch_denials(&self) -> DenialWatch {
        self.run.watch_denials()
    }

    fn denials_since(&self, start: std::time::Instant) -> Vec<Denial> {
        self.run.denials_since(start)
    }

    async fn terminate(&self) {
        let _ = self.call.cancel().await;
    }

    fn explain_end(&self, cause: Option<String>, launch: &Launch, stderr: &str) -> EndInfo {
        if let Some(cause) = cause {
            return EndInfo {
                why: format!("the server and all its processes were stopped, because {cause}"),
                is_failure: false,
            };
        }
        let result = self.call.record().result;
        let ending = result.as_ref().map_or(Ending::Lost, |result| result.ending);
        let mut why = String::from("the server ");
        let _ = match ending {
            Ending::Exited(status) => write!(why, "exited with status {status}"),
            Ending::Signaled => {
                write!(why, "was ended by signal {}", result.and_then(|result| result.signal).unwrap_or(0))
            }
            Ending::OutOfMemory => {
                write!(why, "ran out of memory at {}", format_size(self.run.spec.granted.caps.memory))
            }
            Ending::FailedToStart(StartFailure::NotFound) => write!(
                why,
                "could not start: its Run has no \"{}\", or lacks its interpreter; check `command` and `mounts`",
                clip(&self.call.record().argv.swap_remove(0), 100)
            ),
            Ending::Canceled if self.run.is_out_of_cpu() => {
                write!(why, "was killed, because a budget of CPU time is spent")
            }
            Ending::Canceled => write!(why, "was killed, because its Run was destroyed"),
            _ => write!(why, "was lost. {}", result.map(|result| result.message).unwrap_or_default()),
        };
        if let Some(denial) = self.run.denials().listed.last() {
            let _ = write!(why, "; sandboxd had {}", explain_denial(denial));
            if self.installation.is_none() && Package::parse(&launch.entry.command).is_ok() {
                let _ = write!(why, ", and after `sandboxd mcp install {}` it starts offline", launch.name);
            }
        }
        if !stderr.is_empty() {
            let _ = write!(why, "; its stderr ends: {}", clip(stderr, usize::MAX));
        }
        EndInfo { why, is_failure: ending != Ending::Exited(0) }
    }

    async fn destroy(&self) -> Result<()> {
        self.run.destroy().await
    }

    fn handle(&self) -> String {
        self.run.id.to_string()
    }

    fn detach(&self) {
        self.run.detach();
    }
}

pub fn explain_denial(denial: &Denial) -> String {
    match &denial.missing_rule {
        Some(rule) => format!("{denial}; \"{rule}\" in `allow` would permit it"),
        None => denial.to_string(),
    }
}

/// Returns the spec of a call whose output is all read as it arrives, and which leaves no background
/// processes.
pub fn streaming_call(command: Command, timeout: Option<Duration>) -> CallSpec {
    let command = Command { kill_background: true, ..command };
    // Nobody reads the output a second time, so the agent keeps only the minimum of one byte. The agent
    // still holds whatever the reader has yet to receive.
    CallSpec {
        command,
        mode: CallMode::Streaming,
        timeout,
        kill_grace: KILL_GRACE,
        kept_output_bytes: 1,
        allow_setuid: false,
    }
}

/// Attaches to a call's stdout and stderr from their first bytes, and follows them until the call ends.
pub async fn follow_output(call: &Arc<Call>) -> Result<Attachment> {
    // A reader needs a name only if a client will reconnect under it, and no client knows of this reader.
    let (offsets, follow, reader_name) = ([0, 0], true, String::new());
    call.clone().attach(offsets, follow, reader_name).await
}

/// Reads the values of the entry's exposed secrets, as environment variables.
async fn exposed_secrets(launch: &Launch) -> Result<Environment> {
    let entry = launch.entry.clone();
    let read = move || {
        let value = |(name, secret): (&String, &sandboxd_config::SecretConfig)| match secret.source.read() {
            Ok(value) => Ok((secret.variable.clone(), value.expose().to_owned())),
            Err(problem) => Err(Error::new(
                Reason::SecretUnavailable,
                format!("{name} is unavailable: {problem}; tell the operator"),
            )),
        };
        entry.exposed_secrets.iter().map(value).collect()
    };
    tokio::task::spawn_blocking(read).await.map_err(anyhow::Error::from)?
}
