//! The command-line interface. Commands reach Runs only through the public gRPC API.
//!
//! `args` defines the command line, and [`main`] parses it and calls the module for that command. Most
//! modules are named after their command. `one_shot` has `run`; `call` has `exec`, `logs` and `cancel`;
//! `runs` has `create`, `ls`, `calls`, `inspect`, `update` and `rm`; and `files` has `rename` and `watch`.
//! `images` has `image`, with the help of `build` and `image_export`, and `code_output` prints for `code`.
//! The other modules are shared:
//! - `flags`, `egress` and `network_flags` have the flags that several commands take. `mount_flags`,
//!   `project`, `env_file` and `ports` interpret some of them, and `credentials` guesses which variables hold
//!   a credential.
//! - `client`, `environment` and `private_daemon` connect to a daemon, or start a private one.
//! - `requests` repeats requests, and `errors` explains their failures.
//! - `docker_words` explains the commands and flags of Docker that sandboxd lacks.
//! - `lifecycle` and `hold` create, hold and destroy a Run, and `run_lookup` finds one by its name.
//! - `background` serves a Run after the command has returned, and `renamed_files` reports on its mounts.
//! - `follow`, `stdin`, `interrupts` and `terminal` connect a call to this process's stdio and signals.
//! - `output_filter`, `table`, `json` and `progress` prepare output, and `stdio` writes it.
//! - `upload_stream`, `download` and `git_filter` transfer files.
//!
//! `reference_tests` generates `docs/cli.md`.

mod approvals;
mod args;
mod audit;
mod background;
mod build;
mod call;
mod client;
mod code;
mod code_output;
mod completion;
mod config;
mod copy;
mod credentials;
mod docker_words;
mod doctor;
mod download;
mod drain;
mod e2b;
mod egress;
mod env_file;
mod environment;
mod errors;
mod files;
mod flags;
mod fleet;
mod follow;
mod forward;
mod git_filter;
mod hold;
mod image_export;
mod images;
mod interrupts;
mod json;
mod lifecycle;
mod mcp;
mod mount_flags;
mod network_flags;
mod networks;
mod one_shot;
mod output_filter;
mod peer_user;
mod ports;
mod private_daemon;
mod progress;
mod project;
#[cfg(test)]
mod reference_tests;
mod renamed_files;
mod requests;
mod run_lookup;
mod runs;
mod snapshots;
mod stdin;
mod stdio;
mod table;
mod terminal;
mod top;
mod upload_stream;
mod version;

use std::io::{self, IsTerminal, Write};

use anyhow::Result;
use clap::{CommandFactory, Parser};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::filter::LevelFilter;

use self::args::{Cli, Command, DaemonFlags};
use self::client::Client;
use self::errors::describe_error;
use self::images::ImageCommand;
use self::output_filter::OutputFilter;
use crate::daemon;
use sandboxd_config::{ConfigErrors, ConfigSource, LiveConfig};
use sandboxd_mcp::checker;
use sandboxd_model::Escaped;

/// The exit status of `run`, `exec`, `code run`, `mcp run` and `mcp serve` when sandboxd itself refuses or
/// fails, as opposed to the command in the Run.
const SANDBOXD_FAILED: i32 = 125;
const BROKEN_PIPE: i32 = 128 + libc::SIGPIPE;
/// A service has one thread for each CPU. Starting that many would delay a short command on a large host.
const CLIENT_THREADS: usize = 2;

/// Runs the command on this process's command line, and returns the exit status.
pub fn main() -> i32 {
    let first_args: Vec<_> = std::env::args_os().skip(1).take(2).collect();
    // The daemon runs this binary with a hidden argument as a helper process that checks tool arguments.
    if first_args == [checker::COMMAND] {
        return checker::serve().map_or(1, |()| 0);
    }
    // Another hidden argument makes it a worker, which handles the files of an image.
    if let [command, job] = &first_args[..]
        && command == sandboxd_worker::COMMAND
    {
        return sandboxd_worker::serve(&job.to_string_lossy()).map_or(1, |()| 0);
    }
    // A third makes it the helper that talks to a remote MCP server.
    if let [command, memory] = &first_args[..]
        && command == sandboxd_mcp_remote::COMMAND
    {
        return sandboxd_mcp_remote::serve(&memory.to_string_lossy()).map_or(1, |()| 0);
    }
    completion::answer_if_asked();
    let forwards_exit_status = first_args == ["mcp", "run"]
        || first_args == ["mcp", "serve"]
        || first_args == ["code", "run"]
        || first_args.first().is_some_and(|name| name == "run" || name == "exec");
    let failure_status = if forwards_exit_status { SANDBOXD_FAILED } else { 1 };
    let command = match Cli::try_parse() {
        Ok(cli) => cli.command,
        Err(error) => {
            match docker_words::explain(&error, first_args.first()) {
                Some(message) => print_notice(&message),
                None => _ = error.print(),
            }
            return if forwards_exit_status && error.use_stderr() {
                SANDBOXD_FAILED
            } else {
                error.exit_code()
            };
        }
    };
    if matches!(command, Command::Background(_)) {
        background::close_inherited_descriptors();
    }
    let is_service =
        matches!(command, Command::Serve(_) | Command::E2b(_) | Command::Mcp(mcp::McpCommand::Gateway(_)));
    start_logging(if is_service { "info,rmcp=warn" } else { "off" });

    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if !is_service {
        runtime.worker_threads(CLIENT_THREADS);
    }
    let outcome = runtime.enable_all().build().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(command));
        // Leak the runtime. In the daemon, dropping its tasks would look as if every caller had disconnected,
        // which would cancel calls that must keep running.
        std::mem::forget(runtime);
        outcome
    });
    match outcome {
        Ok(status) => status,
        Err(error) if stdio::is_output_closed(&error) => BROKEN_PIPE,
        Err(error) => {
            match error.downcast_ref() {
                Some(ConfigErrors(errors)) => errors.iter().for_each(|error| print_notice(error)),
                None => print_notice(&describe_error(&error)),
            }
            failure_status
        }
    }
}

async fn dispatch(command: Command) -> Result<i32> {
    let client = Client::connect;
    match command {
        Command::Run(args) => return one_shot::run(args).await,
        Command::Exec(args) => return call::exec(&client().await?, args).await,
        Command::Doctor(flags) => return doctor::check_host(load_config(flags)).await,
        Command::Rm { runs, force } => return Ok(runs::remove(&client().await?, runs, force).await),
        Command::Snapshot(command) => return snapshots::dispatch(&client().await?, command).await,
        Command::Code(command) => return code::dispatch(&client().await?, command).await,
        Command::Network(command) => networks::dispatch(&client().await?, command).await?,
        Command::Rename(args) => files::rename(&client().await?, args).await?,
        Command::Watch(args) => files::watch(&client().await?, args).await?,
        Command::Calls(args) => runs::print_calls(&client().await?, args).await?,
        Command::Pause { run, stop_deadline } => runs::pause(&client().await?, run, stop_deadline).await?,
        Command::Resume { run } => runs::resume(&client().await?, run).await?,
        Command::Image(args) => return images::dispatch(args.command, args.daemon).await,
        Command::Images { args, daemon } => return images::dispatch(ImageCommand::Ls(args), daemon).await,
        Command::Pull { args, daemon } => return images::dispatch(ImageCommand::Pull(args), daemon).await,
        Command::Build { args, daemon } => return images::dispatch(ImageCommand::Build(args), daemon).await,
        Command::Mcp(command) => return mcp::dispatch(command).await,
        Command::Approvals { command } => approvals::dispatch(&client().await?, command).await?,
        Command::E2b(command) => e2b::dispatch(command).await?,
        Command::Audit(args) => audit::dispatch(args).await?,
        Command::Serve(flags) => daemon::serve(load_config(flags)?).await?,
        Command::Create(args) => runs::create(&client().await?, args).await?,
        Command::Ls(args) => runs::list(&client().await?, args).await?,
        Command::Top(args) => top::show(&client().await?, args).await?,
        Command::Drain { wait, notice, undo } => {
            drain::set_draining(&client().await?, !undo, wait, notice).await?
        }
        Command::Manual { folder } => clap_mangen::generate_to(Cli::command(), folder)?,
        Command::Inspect { run } => runs::inspect(&client().await?, run).await?,
        Command::Update(args) => runs::update(&client().await?, args).await?,
        Command::Logs { follow, run, call } => call::logs(&client().await?, run, call, follow).await?,
        Command::Cancel { run, call } => call::cancel(&client().await?, run, call).await?,
        Command::Cp(args) => return copy::copy(&client().await?, args).await,
        Command::Forward { run, ports, all_users } => {
            forward::listen(&client().await?, &run, &ports, all_users).await?
        }
        Command::Config(command) => config::dispatch(command).await?,
        Command::Completions { shell } => completion::print_script(shell)?,
        Command::Version { json } => version::show(json).await?,
        Command::Background(job) => background::run_job(job).await?,
    }
    Ok(0)
}

fn load_config(DaemonFlags { config, state_dir, socket, cgroup_root }: DaemonFlags) -> Result<LiveConfig> {
    LiveConfig::load(ConfigSource { file: config, state_dir, socket, cgroup_root })
}

fn start_logging(default_level: &str) {
    let setting = std::env::var("SANDBOXD_LOG").unwrap_or(default_level.into());
    // A bare `debug` or `trace` applies only to sandboxd's own crates. The libraries would log every HTTP/2
    // frame.
    let directives = match setting.parse() {
        Ok(level @ (LevelFilter::DEBUG | LevelFilter::TRACE)) => format!("info,sandboxd={level}"),
        _ => setting,
    };
    let filter = EnvFilter::try_new(directives).unwrap_or_else(|_| EnvFilter::new(default_level));
    let log = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).with_writer(io::stderr);
    match std::env::var("SANDBOXD_LOG_FORMAT").unwrap_or_default().as_str() {
        "json" => return log.json().flatten_event(true).init(),
        "" | "text" => {}
        other => print_notice(&format!("SANDBOXD_LOG_FORMAT is {other:?}, and not text or json; using text")),
    }
    log.with_ansi(io::stderr().is_terminal()).init();
}

/// Prints a line to stdout. Unlike `println!`, this does not panic on a closed pipe.
///
/// The line goes through an [`OutputFilter`], because it may contain text from a Run. That applies to JSON
/// too, because JSON encoding does not escape C1 control characters.
fn print_line(line: impl std::fmt::Display) -> io::Result<()> {
    stdio::write_stdout(&OutputFilter::for_stream(&io::stdout()).filter(format!("{line}\n").as_bytes()))
}

/// Prints an error, warning or progress message to stderr, with the prefix `sandboxd:`.
fn print_notice(message: &str) {
    // Reset the text style first. A Run's output is not filtered with `-t` or when it is piped through `tee`,
    // so it may have switched the terminal to invisible text.
    let has_colours =
        io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
    let reset = if has_colours { output_filter::RESET } else { "" };
    progress::hide_during(&|| _ = writeln!(io::stderr(), "{reset}sandboxd: {}", Escaped(message)));
}
