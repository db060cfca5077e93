//! A server's Run and its one call: what they are made from, and what has become of them.

use std::fmt::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use sandboxd_proto::BASE_PATH;

use super::package::{INSTALL_DIR, Package};
use super::server::End;
use super::shelf::Installation;
use super::{Host, Launch};
use crate::model::units::format_size;
use crate::model::{
    CallMode, CallSpec, Command, Denial, Ending, Environment, Error, Mount, Papers, Reason, Result,
    StartFailure, clip,
};
use crate::run::{Call, OwnedRun};

const KILL_GRACE: Duration = Duration::from_secs(1);

pub struct Sandbox {
    pub run: OwnedRun,
    pub call: Arc<Call>,
    /// Held, so that a later installation does not remove these files.
    installation: Option<Installation>,
}

impl Sandbox {
    pub async fn start(host: &Host, owner: &str, launch: &Launch) -> Result<Self> {
        let (mut spec, mut argv) = (launch.spec.clone(), launch.entry.command.clone());
        // In the call's environment and not the Run's, which is stored and shown.
        let mut env = launch.env.clone();
        env.extend(exposed_secrets(launch).await?);

        let package = Package::of(&launch.entry.command).ok();
        let installation = match &package {
            Some(package) => host.shelf.installation(launch, package).await?,
            None => None,
        };
        match (package, &installation) {
            (Some(package), Some(Installation { dir, program, .. })) => {
                let path =
                    env.get("PATH").or(spec.defaults.env.get("PATH")).map_or(BASE_PATH, String::as_str);
                let folder = Path::new(program).parent().unwrap_or(INSTALL_DIR.as_ref()).display();
                env.insert("PATH".into(), format!("{folder}:{path}"));
                argv = [vec![program.clone()], package.arguments].concat();
                spec.granted.mounts.insert(0, Mount::of_own(dir.clone(), INSTALL_DIR.into()));
            }
            (Some(package), None) => {
                for (name, value) in package.variables() {
                    spec.defaults.env.entry((*name).into()).or_insert((*value).into());
                }
            }
            (None, _) => {}
        }

        let run = host.runs.create_owned(owner.into(), spec).await?;
        let command = Command { argv, env, open_stdin: true, ..Command::default() };
        let call = Call::start(&run, streaming_call(command, None), Papers::default()).await?;
        Ok(Self { run, call, installation })
    }

    /// Moves the Run's deadline on, for as long as this is polled.
    pub async fn keep_alive(&self) {
        let ttl = self.run.spec.granted.ttl;
        loop {
            tokio::time::sleep(ttl / 4).await;
            // If it fails, the Run has ended or there are more tries to come.
            let _ = Arc::clone(&self.run).extend(ttl).await;
        }
    }

    /// `cause` is why it was told to stop, if it was.
    pub fn explain(&self, cause: Option<String>, launch: &Launch, stderr: &str) -> End {
        if let Some(cause) = cause {
            return End {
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
            if self.installation.is_none() && Package::of(&launch.entry.command).is_ok() {
                let _ = write!(why, ", and after `sandboxd mcp install {}` it starts offline", launch.name);
            }
        }
        if !stderr.is_empty() {
            let _ = write!(why, "; its stderr ends: {}", clip(stderr, usize::MAX));
        }
        End { why, is_failure: ending != Ending::Exited(0) }
    }
}

pub fn explain_denial(denial: &Denial) -> String {
    match &denial.missing_rule {
        Some(rule) => format!("{denial}; \"{rule}\" in `allow` would permit it"),
        None => denial.to_string(),
    }
}

/// One whose output is all read as it comes, and which leaves nothing in the background.
pub fn streaming_call(command: Command, timeout: Option<Duration>) -> CallSpec {
    let command = Command { kill_background: true, ..command };
    CallSpec { command, mode: CallMode::Streaming, timeout, kill_grace: KILL_GRACE, output: 1 }
}

async fn exposed_secrets(launch: &Launch) -> Result<Environment> {
    let entry = launch.entry.clone();
    let read = move || {
        let value = |(name, secret): (&String, &crate::config::SecretConfig)| match secret.source.read() {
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
