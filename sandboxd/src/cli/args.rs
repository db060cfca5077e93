//! The clap definition of the command line, and the conversion of its flags to API messages.
//!
//! The doc comments on the clap variants and fields are the `--help` text and the man pages. Commands that
//! have subcommands, such as `image` and `mcp`, define those in their own modules.

use std::path::{Component, PathBuf};
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};
use sandboxd_proto::v1;

use super::approvals::ApprovalsCommand;
use super::audit::AuditArgs;
use super::egress::{DestinationFlags, EgressFlags};
use super::images::ImageArgs;
use super::mcp::McpCommand;
use super::snapshots::SnapshotCommand;
use sandboxd_model::Mount;
use sandboxd_model::units::{parse_duration, parse_size};

const EXAMPLES: &str = "\
Examples:
  sandboxd run -- python3 -c 'print(6*7)'
  sandboxd run --mount .:/workspace:rw --memory 2G --timeout 10m -- make test
  sandboxd run --image node:24 -- node --version
  sandboxd run --allow api.example.com --secret TOKEN@api.example.com -- python3 client.py
  run=$(sandboxd create) && sandboxd exec -it $run -- bash
  sandboxd mcp run notes

Environment:
  SANDBOXD_ADDRESS     The daemon's socket, or https://HOST:PORT [default: /run/sandboxd/sandboxd.sock]
  SANDBOXD_CA_FILE     The CA certificates that verify a remote daemon [default: this host's trusted roots]
  SANDBOXD_CERT_FILE   Your client certificate for a remote daemon
  SANDBOXD_KEY_FILE    The private key of your client certificate
  SANDBOXD_TOKEN       Your bearer token for a remote daemon
  SANDBOXD_TOKEN_FILE  A file that holds the token, read for each request; overrides SANDBOXD_TOKEN
  SANDBOXD_STEP        The step name to record with your requests in the audit log
  TRACEPARENT          The W3C trace context to send with your requests
  SANDBOXD_LOG         The log level or filter, such as `debug`
  SANDBOXD_LOG_FORMAT  `text`, or `json` for one object per line [default: text]";

const EXIT_STATUS: &str = "\
Exits with the command's status; 124 on a timeout, 125 if sandboxd refused or failed, 126 or 127 if the \
command could not start, and 128+N on signal N.";

/// Disposable sandboxes, called Runs, for the commands of AI agents
#[derive(Parser)]
#[command(name = "sandboxd", version, after_help = EXAMPLES, max_term_width = 110)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run one command in a new Run, and destroy the Run afterwards
    ///
    /// If no daemon is running and SANDBOXD_ADDRESS is not set, this starts a private daemon for the duration
    /// of the command, which requires root.
    #[command(after_help = EXIT_STATUS)]
    Run(RunArgs),
    /// Create a Run and print its id
    Create(CreateArgs),
    /// Run a command in an existing Run
    #[command(after_help = EXIT_STATUS)]
    Exec(ExecArgs),
    /// Copy a file or a folder into or out of a Run
    ///
    /// As with `cp -r`, if the destination is an existing folder, the source is copied into it. Write
    /// `FOLDER/.` to copy a folder's contents instead of the folder. When a folder is copied out of a Run,
    /// symlinks that point outside it are skipped.
    Cp(CopyArgs),
    /// List Runs
    Ls(ListArgs),
    /// Show live Runs with their resource usage and caps
    Top {
        /// Print one table and exit. This is the default if stdout is not a terminal
        #[arg(long)]
        once: bool,
    },
    /// Print a Run as JSON, including its usage, its confinement and its calls
    Inspect {
        /// The Run's id
        run: String,
    },
    /// Change a live Run's deadline, egress or secrets
    Update(UpdateArgs),
    /// Freeze every process of a Run until it is resumed
    ///
    /// The Run's deadline and the timeouts of its calls keep counting down while it is paused.
    Pause {
        /// The Run's id
        run: String,
    },
    /// Resume a paused Run
    Resume {
        /// The Run's id
        run: String,
    },
    /// Create, list and remove snapshots, from which copies of a Run can be made
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Destroy Runs
    Rm {
        /// The ids of the Runs
        #[arg(required = true, value_name = "RUN")]
        runs: Vec<String>,
    },
    /// Print a call's output
    Logs {
        /// Keep printing until the call ends
        #[arg(short, long)]
        follow: bool,
        /// The Run's id
        run: String,
        /// The call's id [default: the latest call]
        call: Option<String>,
    },
    /// Kill a call and all of its processes
    ///
    /// If the call has already ended, this kills the processes that it left running in the background.
    Cancel {
        /// The Run's id
        run: String,
        /// The call's id
        call: String,
    },
    /// Forward a port on this machine's loopback address into a Run
    Forward {
        /// The Run's id
        run: String,
        /// The port in the Run, optionally preceded by a different local port. A local port of 0 picks a free
        /// one
        #[arg(value_name = "[LOCAL:]PORT", value_parser = parse_ports)]
        ports: (u16, u16),
        /// Accept connections from every user of this machine [default: only from you and, under sudo, from
        /// the user who ran sudo]
        #[arg(long)]
        all_users: bool,
    },
    /// Pull, import, list and remove images
    Image(ImageArgs),
    /// Run and manage stdio MCP servers, each in its own Run
    #[command(subcommand)]
    Mcp(McpCommand),
    /// List, watch and decide the requests that are waiting for approval
    Approvals {
        #[command(subcommand)]
        command: Option<ApprovalsCommand>,
    },
    /// Read or verify the audit log
    Audit(AuditArgs),
    /// Run the daemon
    Serve(DaemonFlags),
    /// Refuse new Runs, and let the existing Runs finish
    ///
    /// The daemon keeps draining across restarts and reboots, until you run `drain --undo`.
    Drain {
        /// Wait until no Run is left
        #[arg(long)]
        wait: bool,
        /// Fail health checks for this long before refusing new Runs, so that a load balancer can stop
        /// sending them first. At most 60s
        #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
        notice: Option<Duration>,
        /// Stop draining, and accept new Runs again
        #[arg(long, conflicts_with_all = ["wait", "notice"])]
        undo: bool,
    },
    /// Check what this host can enforce, and say how to fix what is missing
    Doctor(DaemonFlags),
    /// Check or reload the config file
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Print a completion script for a shell
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
    /// Write a man page for each command into a folder
    #[command(hide = true)]
    Manual {
        /// The folder to write the pages into
        folder: PathBuf,
    },
}

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Check a config file without starting anything
    Check {
        /// The config file to check [default: /etc/sandboxd/sandboxd.toml]
        file: Option<PathBuf>,
        /// Another way to give FILE
        #[arg(long, value_name = "FILE", conflicts_with = "file")]
        config: Option<PathBuf>,
    },
    /// Make the daemon reload its config and policy, as SIGHUP does
    ///
    /// If either is invalid, the daemon keeps its current config and policy.
    Reload,
}

/// The flags of `serve` and `doctor`, which select the config file and override some of its settings.
#[derive(Args)]
pub struct DaemonFlags {
    /// The config file [default: /etc/sandboxd/sandboxd.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The directory for the Runs' disks and the daemon's records [default: /var/lib/sandboxd]
    #[arg(long, value_name = "DIR", value_hint = ValueHint::DirPath)]
    pub state_dir: Option<PathBuf>,
    /// The daemon's socket [default: /run/sandboxd/sandboxd.sock]
    #[arg(long, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// The parent cgroup of all Runs, as a path within the cgroup tree [default: the daemon's own cgroup]
    #[arg(long, value_name = "PATH", value_parser = sandboxd_model::parse_absolute_path)]
    pub cgroup_root: Option<PathBuf>,
}

#[derive(Args)]
pub struct RunArgs {
    /// The config file for the private daemon that is started if no daemon is running
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    pub call: CallFlags,
}

#[derive(Args)]
pub struct CreateArgs {
    #[command(flatten)]
    pub run: RunFlags,
    #[command(flatten)]
    pub request_flags: RequestFlags,
    #[command(flatten, next_help_heading = "Defaults for the Run's calls")]
    pub context: ContextFlags,
}

#[derive(Args)]
pub struct ExecArgs {
    /// The Run's id
    pub run: String,
    #[command(flatten)]
    pub call: CallFlags,
}

#[derive(Args)]
pub struct UpdateArgs {
    /// The Run's id
    pub run: String,
    /// Set the Run's deadline to this long from now, such as 10m
    #[arg(long, value_parser = parse_duration, value_name = "DURATION")]
    pub ttl: Option<Duration>,
    #[command(flatten)]
    pub add: DestinationFlags,
    /// Remove an egress rule, and close the connections that are no longer allowed; repeatable
    #[arg(long, value_name = "HOST[:PORT]")]
    pub revoke: Vec<String>,
    /// Remove a host port; repeatable
    #[arg(long, value_name = "PORT")]
    pub revoke_host_port: Vec<i32>,
    /// Remove all egress rules and host ports, except those added by this command
    #[arg(long)]
    pub revoke_all: bool,
    /// Update a secret that you gave as `--secret NAME@HOST` to the current value of your environment
    /// variable NAME; repeatable
    #[arg(long, value_name = "NAME")]
    pub secret: Vec<String>,
}

#[derive(Args)]
pub struct CopyArgs {
    /// The user in the Run whose permissions apply to the copy [default: the Run's user]
    #[arg(short, long)]
    pub user: Option<String>,
    /// The most data that a copy out of a Run may write. A hole in a sparse file counts as 1/16 of its length
    /// [default: the Run's disk cap plus 1G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub max_size: Option<u64>,
    /// The source: a local path, or RUN:PATH
    #[arg(value_name = "SRC", value_hint = ValueHint::AnyPath)]
    pub source: String,
    /// The destination: RUN:PATH, or a local path
    #[arg(value_name = "DST", value_hint = ValueHint::AnyPath)]
    pub destination: String,
}

#[derive(Args)]
pub struct ListArgs {
    /// Print only the Run ids
    #[arg(short, long)]
    pub quiet: bool,
    /// Also list the Runs that expired or were lost in the last 24 hours
    #[arg(short, long)]
    pub all: bool,
    /// List only the Runs that have this label; repeatable
    #[arg(long, value_name = "K=V", value_parser = parse_pair)]
    pub label: Vec<(String, String)>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Backend {
    /// Linux namespaces, seccomp and Landlock, on the host's kernel
    Jail,
    /// A Firecracker microVM with its own kernel
    Microvm,
}

/// The flags that describe a new Run, shared by `run`, `create` and `mcp serve`.
#[derive(Args, Default)]
#[command(next_help_heading = "The Run (defaults come from its profile)")]
pub struct RunFlags {
    /// The profile in the operator's config that supplies the Run's defaults and limits [default: default]
    #[arg(long, value_name = "NAME")]
    pub profile: Option<String>,
    /// The kind of sandbox that isolates the Run
    #[arg(long)]
    pub backend: Option<Backend>,
    /// The Run's root filesystem: `host` for this host's programs, the name of a local image, or a registry
    /// reference such as debian:13
    #[arg(long, value_name = "NAME")]
    pub image: Option<String>,
    /// Create the Run as a copy of one of your snapshots. The snapshot's caps and mounts become the defaults
    #[arg(long, value_name = "NAME", conflicts_with = "image", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub snapshot: Option<String>,
    /// The CPU cap, in cores, such as 0.5
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub cpus: Option<f64>,
    /// The memory cap, such as 256M
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    pub memory: Option<u64>,
    /// The disk cap, such as 1G
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    pub disk: Option<u64>,
    /// The cap on the number of processes and threads
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub pids: Option<i64>,
    /// How long the Run lives before it is destroyed, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    pub ttl: Option<Duration>,
    /// Mount a host folder in the Run; repeatable. The mount is read-only unless it is marked `rw`. Git
    /// directories in it stay read-only unless it is marked `rw,commit`
    #[arg(long, value_name = "SRC[:DST][:ro|rw|rw,commit]", value_parser = parse_mount, value_hint = ValueHint::AnyPath)]
    pub mount: Vec<v1::Mount>,
    #[command(flatten)]
    pub egress: EgressFlags,
    /// Add a label to the Run; repeatable
    #[arg(long, value_name = "K=V", value_parser = parse_pair)]
    pub label: Vec<(String, String)>,
}

/// The flags that control whether a request is really executed: its idempotency key, and dry runs.
#[derive(Args, Clone, Default)]
pub struct RequestFlags {
    /// An idempotency key. Repeating the request with the same key returns the first result instead of doing
    /// the work again
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub key: Option<String>,
    /// Check whether the request would be accepted, without carrying it out
    #[arg(long)]
    pub dry_run: bool,
}

/// The flags that set a command's execution context: its environment, user and working directory.
#[derive(Args, Clone)]
pub struct ContextFlags {
    /// Set an environment variable. Without `=V`, the value comes from your own environment; repeatable
    #[arg(short, long, value_name = "K[=V]", value_parser = parse_variable)]
    pub env: Vec<(String, String)>,
    /// The user to run as: NAME, UID, NAME:GROUP or UID:GID [default: the image's user, or sandbox]
    #[arg(short, long)]
    pub user: Option<String>,
    /// The working directory [default: the image's working directory, or /workspace]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<String>,
}

/// The flags that describe a call, shared by `run` and `exec`.
#[derive(Args, Clone)]
#[command(next_help_heading = "The call")]
pub struct CallFlags {
    /// Kill the command and all of its processes after this long [default: the profile's timeout, or no
    /// timeout with -t or --detach]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub context: ContextFlags,
    /// Run in a named shell session. The command starts with the working directory and exported variables
    /// that the session's last `sh -c` command left
    #[arg(long, value_name = "NAME")]
    pub session: Option<String>,
    /// Forward your stdin to the command
    #[arg(short, long)]
    pub interactive: bool,
    /// Give the command a terminal, and pass its output to your terminal unfiltered. Without this flag, your
    /// terminal receives only text and colours, and no other escape sequences
    #[arg(short, long)]
    pub tty: bool,
    /// Start the command in the background, and print the call's id. `run` prints the Run's id first
    #[arg(short, long, conflicts_with = "interactive")]
    pub detach: bool,
    /// Print one JSON object with the command's result and output
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub request_flags: RequestFlags,
    /// The program and its arguments, which are not interpreted by a shell
    #[arg(required = true, num_args = 1.., trailing_var_arg = true, value_name = "COMMAND", help_heading = None)]
    pub argv: Vec<String>,
}

pub fn parse_pair(text: &str) -> Result<(String, String), String> {
    text.split_once('=').map(|(key, value)| (key.into(), value.into())).ok_or("write KEY=VALUE".into())
}

/// Parses `KEY=VALUE`, or a bare `KEY` whose value is taken from this process's environment.
pub fn parse_variable(text: &str) -> Result<(String, String), String> {
    let from_environment = |_| std::env::var(text).map(|value| (text.into(), value));
    parse_pair(text)
        .or_else(from_environment)
        .map_err(|_| format!("{text} is not set here; write {text}=VALUE"))
}

/// Parses `[LOCAL:]PORT` into the local port and the port in the Run.
fn parse_ports(text: &str) -> Result<(u16, u16), String> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let ports = local.parse().ok().zip(remote.parse().ok().filter(|port| *port != 0));
    ports.ok_or("write PORT or LOCAL:PORT, with ports up to 65535".into())
}

/// Parses a `--mount` value and makes its source absolute, because the daemon accepts only absolute paths and
/// does not know this process's working directory.
fn parse_mount(text: &str) -> Result<v1::Mount, String> {
    let (source, target, writable, allow_commits) = Mount::split(text)?;
    let mut absolute = PathBuf::new();
    // Resolve `..` lexically and do not canonicalize, because the daemon decides whether to follow a symlink.
    for part in std::path::absolute(source).map_err(|error| format!("{source:?}: {error}"))?.components() {
        match part {
            Component::ParentDir => _ = absolute.pop(),
            part => absolute.push(part),
        }
    }
    let source = absolute.to_string_lossy().into();
    Ok(v1::Mount { source, target: target.into(), writable, allow_commits })
}

impl From<ContextFlags> for v1::CallDefaults {
    fn from(ContextFlags { env, user, workdir }: ContextFlags) -> Self {
        Self {
            env: env.into_iter().collect(),
            user: user.unwrap_or_default(),
            workdir: workdir.unwrap_or_default(),
        }
    }
}

impl RunFlags {
    pub fn into_request(self) -> anyhow::Result<v1::CreateRunRequest> {
        let backend = match self.backend {
            None => v1::Backend::Unspecified,
            Some(Backend::Jail) => v1::Backend::Jail,
            Some(Backend::Microvm) => v1::Backend::Microvm,
        };
        let [memory_bytes, disk_bytes] = [self.memory, self.disk].map(|size| size.map(|bytes| bytes as i64));
        let (egress, secrets) = self.egress.into_proto()?;
        Ok(v1::CreateRunRequest {
            profile: self.profile.unwrap_or_default(),
            backend: backend.into(),
            image: self.image.unwrap_or_default(),
            snapshot: self.snapshot.unwrap_or_default(),
            caps: Some(v1::Caps { cpus: self.cpus, memory_bytes, disk_bytes, pids: self.pids }),
            ttl: self.ttl.map(to_proto_duration),
            mounts: self.mount,
            labels: self.label.into_iter().collect(),
            egress: Some(egress),
            secrets,
            ..Default::default()
        })
    }
}

/// Converts a duration for the API. A duration that protobuf cannot represent becomes the largest one that it
/// can, so that the daemon refuses it as too long.
pub fn to_proto_duration(duration: Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}
