//! `sandboxd image build` and `build`: sends a Dockerfile and its context to the daemon, and shows progress.
//!
//! `context` reads and packs the local files. The doc comments on the clap fields are the `--help` text.

mod context;

use std::future::ready;
use std::io;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueHint};
use futures_util::{StreamExt, stream};
use sandboxd_proto::v1;
use sandboxd_proto::v1::build_image_request::{Part, Start};
use sandboxd_proto::v1::build_image_response::Event;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic_types::StatusExt;

use super::client::Client;
use super::egress::EgressFlags;
use super::errors::{describe_status, error_reason, with_flag};
use super::flags::{Backend, CapFlags, parse_variable, to_proto_backend, to_proto_duration};
use super::output_filter::OutputFilter;
use super::upload_stream::{finish_upload, stream_from_writer};
use super::{print_notice, stdio};
use sandboxd_model::Escaped;
use sandboxd_model::units::parse_duration;

/// With `--quiet`, this much of the end of a failed step's output is shown.
const MAX_HELD_BYTES: usize = 64 << 10;

#[derive(Args)]
pub struct BuildArgs {
    /// The name to give the image, such as tools or tools:1.2. It replaces an image of the same name
    #[arg(short, long, value_name = "NAME")]
    tag: String,
    /// The Dockerfile, or - for stdin [default: Dockerfile or Containerfile in CONTEXT]
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    file: Option<PathBuf>,
    /// Give a value to an ARG; repeatable. Without `=V`, the value comes from your own environment. Do not
    /// pass a credential here; use --secret
    #[arg(long, value_name = "K[=V]")]
    build_arg: Vec<String>,
    /// The stage to build [default: the last stage]
    #[arg(long, value_name = "STAGE", value_parser = NonEmptyStringValueParser::new())]
    target: Option<String>,
    /// Run every step again, even if its result is cached
    #[arg(long)]
    no_cache: bool,
    /// Check the Dockerfile and whether the request would be accepted, without building anything
    #[arg(long)]
    dry_run: bool,
    /// Print no progress, and a step's output only if the step fails
    #[arg(short, long)]
    quiet: bool,
    /// The folder whose files COPY and ADD can use, except those that its .dockerignore lists
    #[arg(value_hint = ValueHint::DirPath)]
    context: PathBuf,
    #[command(flatten)]
    step: StepFlags,
}

// The flags that describe the Run of each RUN step.
#[derive(Args)]
#[command(next_help_heading = "Each RUN step")]
struct StepFlags {
    /// The profile in the operator's config that supplies the steps' limits and network access [default:
    /// default]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    profile: Option<String>,
    /// The kind of sandbox that isolates a step
    #[arg(long)]
    backend: Option<Backend>,
    #[command(flatten)]
    caps: CapFlags,
    /// Fail the build if a step takes longer than this [default: 1h, or less if the profile requires it]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    timeout: Option<Duration>,
    #[command(flatten)]
    egress: EgressFlags,
}

/// Builds the image. A dry run returns `None`.
pub async fn build(client: &Client, args: BuildArgs) -> Result<Option<v1::Image>> {
    let BuildArgs { step, dry_run, file, context: folder, .. } = args;
    let (egress, secrets) = step.egress.into_proto()?;
    // Reading stdin or a pipe may block, and a signal must still end the command.
    let source = folder.clone();
    let (dockerfile, context) = spawn_blocking(move || context::open(&source, file)).await??;
    let start = Start {
        name: args.tag,
        dockerfile: dockerfile.content.into(),
        build_args: args.build_arg.iter().filter_map(|flag| resolve_build_arg(flag)).collect(),
        target: args.target.unwrap_or_default(),
        profile: step.profile.unwrap_or_default(),
        backend: to_proto_backend(step.backend).into(),
        caps: Some(step.caps.into()),
        egress: Some(egress),
        secrets,
        step_timeout: step.timeout.map(to_proto_duration),
        no_cache: args.no_cache,
        dry_run,
        skip_triggers: false,
    };
    let (content, producer) = stream_from_writer(move |out| if dry_run { Ok(()) } else { context.pack(out) });
    // The connection's own task sends the parts. Dropping this future must stop it, to cancel the build.
    let dropped = CancellationToken::new();
    let _stop_sending = dropped.clone().drop_guard();
    let requests = stream::once(ready(Part::Start(start)))
        .chain(content.map(|data| data.map_or(Part::Finish(v1::Finish {}), Part::Data)))
        .map(|part| v1::BuildImageRequest { part: Some(part) })
        .take_until(dropped.cancelled_owned());

    let mut progress = Progress::new(args.quiet);
    let mut responses = client.images().build_image(requests).await.map(tonic::Response::into_inner);
    let status = loop {
        let response = match &mut responses {
            Ok(responses) => responses.message().await,
            Err(status) => break status.clone(),
        };
        match response.map(|response| response.map(|response| response.event)) {
            Ok(Some(Some(Event::Image(image)))) => return progress.end_line().await.map(|()| Some(image)),
            Ok(Some(event)) => progress.show(event).await?,
            Ok(None) => return dry_run.then_some(None).context("the daemon ended the build with no image"),
            Err(status) => break status,
        }
    };
    progress.show_failure(&status).await?;
    finish_upload(Err(status), producer, &folder).await.map_err(|error| match error.downcast::<Status>() {
        Ok(status) if responses.is_ok() && error_reason(&status).is_none() => anyhow!(
            "the daemon stopped during the build, or the connection to it broke; you can repeat the build"
        ),
        Ok(status) => explain(status, &dockerfile.label),
        Err(error) => error,
    })
}

/// Returns the name and the value of a `--build-arg`. As in Docker, a bare name that is not set is left out.
fn resolve_build_arg(flag: &str) -> Option<(String, String)> {
    let note =
        |_: &String| print_notice(&format!("note: --build-arg: {flag} is not set here, so it is left out"));
    parse_variable(flag).inspect_err(note).ok()
}

/// Makes an error name the flag, or the Dockerfile's path and line, that it is about.
fn explain(status: Status, dockerfile: &str) -> anyhow::Error {
    let line = status.get_details_error_info().and_then(|mut info| info.metadata.remove("line"));
    let Some(line) = line else {
        let is_about_file = status.message().starts_with("dockerfile: ");
        let (field, name) = if is_about_file { ("dockerfile", dockerfile) } else { ("name", "--tag") };
        return with_flag(status, &[field], name);
    };
    let message = describe_status(&status);
    let problem = message.strip_prefix(&format!("line {line} of the Dockerfile: ")).unwrap_or(&message);
    // A failed step's message goes on with the end of its output, which has been shown already.
    let problem = problem.split_once("\n  | ").map_or(problem, |(problem, _)| problem);
    anyhow!("{dockerfile}:{line}: {problem}")
}

/// Writes a build's steps, their output and the warnings to stderr.
struct Progress {
    filter: OutputFilter,
    /// With `--quiet`, the end of the current step's output.
    held: Option<Vec<u8>>,
    /// Whether the output so far ends in the middle of a line.
    is_mid_line: bool,
}

impl Progress {
    fn new(is_quiet: bool) -> Self {
        let filter = OutputFilter::for_stream(&io::stderr());
        Self { filter, held: is_quiet.then(Vec::new), is_mid_line: false }
    }

    async fn show(&mut self, event: Option<Event>) -> Result<()> {
        match (event, &mut self.held) {
            (Some(Event::Step(_)), Some(held)) => held.clear(),
            (Some(Event::Output(output)), Some(held)) => {
                held.extend(output);
                held.drain(..held.len().saturating_sub(MAX_HELD_BYTES));
            }
            (Some(Event::Step(v1::BuildStep { number, total, instruction, cached, .. })), None) => {
                self.end_line().await?;
                // A new filter forgets the colours that the previous step has left set.
                self.filter = OutputFilter::for_stream(&io::stderr());
                let note = if cached { " (cached)" } else { "" };
                self.write(format!("[{number}/{total}] {}{note}\n", Escaped(&instruction)).as_bytes())
                    .await?;
            }
            (Some(Event::Output(output)), None) => self.write(&output).await?,
            (Some(Event::Warning(warning)), _) => {
                self.end_line().await?;
                spawn_blocking(move || print_notice(&format!("warning: {warning}"))).await?;
            }
            (Some(Event::Image(_)) | None, _) => {}
        }
        Ok(())
    }

    /// Prepares stderr for the message about `status`.
    async fn show_failure(&mut self, status: &Status) -> Result<()> {
        if error_reason(status).as_deref() == Some("BUILD_STEP_FAILED") {
            let held = self.held.take().unwrap_or_default();
            self.write(&held).await?;
        }
        self.end_line().await
    }

    async fn end_line(&mut self) -> Result<()> {
        if self.is_mid_line { self.write(b"\n").await } else { Ok(()) }
    }

    /// Writes on another thread, so that a signal still ends the command while nothing reads stderr.
    async fn write(&mut self, data: &[u8]) -> Result<()> {
        let Some(last) = data.last() else { return Ok(()) };
        self.is_mid_line = *last != b'\n';
        let filtered = self.filter.filter(data).into_owned();
        Ok(spawn_blocking(move || stdio::write_stderr(&filtered)).await??)
    }
}
