//! A template's start command and ready command.
//!
//! E2B saves a machine in which the start command already runs. An image has no processes, so each new
//! sandbox runs the command, and is handed out once the ready command succeeds.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use prost_types::Duration;
use sandboxd_proto::v1::{
    Call, Command, ExecRequest, ExtendRunRequest, GetImageRequest, Image, Output, Run, StartCallRequest,
    WaitCallRequest,
};

use super::REGISTRY;
use super::build_log::without_controls;
use crate::advice;
use crate::error::{Error, Result};
use crate::key::Key;

/// The labels of an image that hold the commands, in base64.
pub const START_LABEL: &str = "e2b.start";
pub const READY_LABEL: &str = "e2b.ready";
/// A sandbox lives at least this long while it gets ready, however short its own timeout is.
const MIN_STARTUP_SECONDS: i64 = 300;
const QUOTED_OUTPUT_BYTES: Option<i64> = Some(2048);

#[derive(Clone, Default)]
pub struct Commands {
    start: Option<String>,
    ready: Option<String>,
}

impl Commands {
    pub fn of_image(image: &Image) -> Self {
        let read = |label| {
            let bytes = BASE64_STANDARD.decode(image.labels.get(label)?).ok()?;
            String::from_utf8(bytes).ok().filter(|command| !command.is_empty())
        };
        Self { start: read(START_LABEL), ready: read(READY_LABEL) }
    }

    pub async fn of_run(key: &Key, run: &Run) -> Result<Self> {
        if !run.image.starts_with(REGISTRY) {
            return Ok(Self::default());
        }
        let request = GetImageRequest { run_id: run.id.clone(), ..Default::default() };
        Ok(Self::of_image(
            &key.client.images().get_image(request).await?.into_inner().image.unwrap_or_default(),
        ))
    }

    /// Runs the commands in a new Run, which then has `ttl` to live.
    pub async fn run(self, key: &Key, id: &str, ttl: Duration) -> Result<()> {
        let mut call_id = None;
        if let Some(script) = &self.start {
            let command =
                Some(Command { argv: login_shell(script), merge_stderr: true, ..Default::default() });
            let request = StartCallRequest { run_id: id.into(), command, ..Default::default() };
            call_id = key.client.calls().start_call(request).await?.into_inner().call.map(|call| call.id);
        }
        let Some(ready) = self.ready else { return Ok(()) };
        let extend = async |ttl| {
            key.client.runs().extend_run(ExtendRunRequest { run_id: id.into(), ttl: Some(ttl) }).await
        };
        extend(Duration { seconds: ttl.seconds.max(MIN_STARTUP_SECONDS), nanos: 0 }).await?;
        let start_failure = async {
            if let Some(call_id) = call_id {
                let request =
                    WaitCallRequest { run_id: id.into(), call_id, inline_output_bytes: QUOTED_OUTPUT_BYTES };
                let response = key.client.calls().wait_call(request).await?.into_inner();
                check("start", response.call, response.stdout)?;
            }
            std::future::pending().await
        };
        tokio::select! {
            failure = start_failure => return failure,
            outcome = wait_until_ready(key, id, ready) => outcome?,
        }
        extend(ttl).await?;
        Ok(())
    }
}

/// Repeats the ready command until it succeeds, or until the profile's timeout for a call.
async fn wait_until_ready(key: &Key, id: &str, ready: String) -> Result<()> {
    let argv = login_shell(&format!("until (\n{ready}\n); do sleep 0.1; done"));
    let command = Some(Command { argv, merge_stderr: true, ..Default::default() });
    let request = ExecRequest {
        run_id: id.into(),
        command,
        inline_output_bytes: QUOTED_OUTPUT_BYTES,
        ..Default::default()
    };
    let response = key.client.calls().exec(request).await?.into_inner();
    check("ready", response.call, response.stdout)
}

fn check(which: &str, call: Option<Call>, output: Option<Output>) -> Result<()> {
    let result = call.and_then(|call| call.result).unwrap_or_default();
    if result.exit_code == Some(0) {
        return Ok(());
    }
    let output = output.unwrap_or_default().data;
    let (cause, output) =
        (advice::reword(&result.message), without_controls(&String::from_utf8_lossy(&output)));
    Err(Error::invalid(format!("the template's {which} command failed: {cause}\n{output}")))
}

/// Returns the arguments that run `script` in a login shell, as E2B does. Debian's /etc/profile replaces
/// `PATH`, so the folders that the template has set are put back in front.
pub fn login_shell(script: &str) -> Vec<String> {
    let wrapper = r#"exec /bin/bash -l -c 'PATH=$1:$PATH; shift; '"$0" bash "$PATH""#;
    ["/bin/bash", "-c", wrapper, script].map(Into::into).into()
}
