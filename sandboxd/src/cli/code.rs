//! `sandboxd code`: runs code on a Jupyter kernel in a Run, and manages those kernels.
//!
//! `code_output` prints what the code produces. The doc comments on the clap variants and fields are the
//! `--help` text.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, bail};
use clap::{Args, Subcommand, ValueHint};
use sandboxd_proto::v1::{self, run_code_response::Event};
use serde_json::json;

use super::client::Client;
use super::code_output::CodePrinter;
use super::errors::with_flag;
use super::flags::{ListingFlags, parse_variable, to_proto_duration};
use super::{print_line, table};
use sandboxd_model::units::parse_duration;

const EXIT_STATUS: &str = "\
Exits with 0; 1 if the code raised an exception or its kernel died, 124 on a timeout, and 125 if sandboxd \
refused or failed.";

#[derive(Subcommand)]
pub enum CodeCommand {
    /// Run code, and print its output and its results
    ///
    /// The variables stay for the next code in the same context. Ctrl-C interrupts the code.
    #[command(after_help = EXIT_STATUS)]
    Run(RunCodeArgs),
    /// Start a context, which is a kernel with its own variables, and print its id
    Create {
        /// The kernel's language [default: python]
        #[arg(long, value_name = "NAME")]
        language: Option<String>,
        /// The directory in which the kernel starts [default: the Run's working directory]
        #[arg(short, long, value_name = "DIR")]
        workdir: Option<String>,
        /// The Run's name, its id, or the start of its id
        run: String,
    },
    /// List a Run's contexts
    Ls {
        #[command(flatten)]
        flags: ListingFlags,
        /// The Run's name, its id, or the start of its id
        run: String,
    },
    /// Replace a context's kernel with a new one, which has no variables
    Restart(ContextArgs),
    /// Kill a context's kernel, and the processes that it started
    Rm(ContextArgs),
}

#[derive(Args)]
pub struct ContextArgs {
    /// The Run's name, its id, or the start of its id
    run: String,
    /// The context's id
    context: String,
}

#[derive(Args)]
pub struct RunCodeArgs {
    /// The code itself, instead of FILE
    #[arg(short, long, conflicts_with = "file", allow_hyphen_values = true)]
    code: Option<String>,
    /// The context to run in [default: the Run's default context for the language]
    #[arg(long, value_name = "ID")]
    context: Option<String>,
    /// The code's language, whose kernel must be in the image [default: python]
    #[arg(long, value_name = "NAME", conflicts_with = "context")]
    language: Option<String>,
    /// Set an environment variable while the code runs. Without `=V`, the value comes from your own
    /// environment; repeatable
    #[arg(short, long, value_name = "K[=V]", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Stop the code after this long [default: the profile's timeout]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    timeout: Option<Duration>,
    /// Save images, tables and other rich results in this folder, as result-1.png and so on. No file is
    /// replaced
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    save: Option<PathBuf>,
    /// Print one JSON object for each piece of output, each result, an exception, and the end
    #[arg(long, conflicts_with = "save")]
    json: bool,
    /// The Run's name, its id, or the start of its id
    run: String,
    /// A local file with the code, or - for stdin
    #[arg(required_unless_present = "code", value_hint = ValueHint::FilePath)]
    file: Option<PathBuf>,
}

/// Runs a `code` command, and returns the exit status.
pub async fn dispatch(client: &Client, command: CodeCommand) -> Result<i32> {
    match command {
        CodeCommand::Run(args) => return run(client, args).await,
        CodeCommand::Create { language, workdir, run } => {
            let (language, workdir) = (language.unwrap_or_default(), workdir.unwrap_or_default());
            let request = v1::CreateCodeContextRequest { run_id: run, language, workdir };
            let created = client.code().create_code_context(request).await?.into_inner();
            print_line(created.context.unwrap_or_default().id)?
        }
        CodeCommand::Ls { flags, run } => list(client, run, flags).await?,
        CodeCommand::Restart(ContextArgs { run, context }) => {
            let request = v1::RestartCodeContextRequest { run_id: run, context_id: context };
            client.code().restart_code_context(request).await?;
        }
        CodeCommand::Rm(ContextArgs { run, context }) => {
            let request = v1::DeleteCodeContextRequest { run_id: run, context_id: context };
            client.code().delete_code_context(request).await?;
        }
    }
    Ok(0)
}

async fn run(client: &Client, args: RunCodeArgs) -> Result<i32> {
    let request = v1::RunCodeRequest {
        run_id: args.run,
        code: args.file.as_deref().map(read_code).transpose()?.or(args.code).unwrap_or_default(),
        context_id: args.context.unwrap_or_default(),
        language: args.language.unwrap_or_default(),
        env: args.env.into_iter().collect(),
        timeout: args.timeout.map(to_proto_duration),
        no_default_timeout: false,
    };
    let mut printer = CodePrinter::new(args.json, args.save)?;
    let started = client.code().run_code(request).await;
    let mut stream = started.map_err(|status| with_flag(status, &["context_id"], "--context"))?.into_inner();
    let mut has_raised = false;
    while let Some(response) = stream.message().await? {
        let Some(event) = response.event else { continue };
        printer.print(&event)?;
        match event {
            Event::Error(_) => has_raised = true,
            Event::Finished(finished) if finished.timed_out => return Ok(124),
            Event::Finished(finished) => return Ok((has_raised || finished.state_lost).into()),
            _ => {}
        }
    }
    bail!("the daemon did not say how the code ended")
}

/// Reads the code from a file or from stdin, without a byte order mark and with Unix line endings.
fn read_code(path: &Path) -> Result<String> {
    let text =
        if path == Path::new("-") { io::read_to_string(io::stdin()) } else { fs::read_to_string(path) };
    let text =
        text.with_context(|| format!("read the code from the file {path:?} (use -c for the code itself)"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n"))
}

async fn list(client: &Client, run_id: String, flags: ListingFlags) -> Result<()> {
    let listed = client.code().list_code_contexts(v1::ListCodeContextsRequest { run_id }).await?;
    let mut contexts = listed.into_inner().contexts.into_iter();
    if flags.quiet {
        contexts.try_for_each(|context| print_line(context.id))?;
    } else if flags.json {
        for v1::CodeContext { id, language, workdir } in contexts {
            print_line(json!({"id": id, "language": language, "workdir": workdir}))?;
        }
    } else {
        let rows = contexts.map(|context| [context.id, context.language, context.workdir]);
        table::print(["CONTEXT", "LANGUAGE", "WORKDIR"], rows)?;
    }
    Ok(())
}
