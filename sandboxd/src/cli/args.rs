//! The clap definition of the command line: the list of commands, and the arguments of the simple ones.
//!
//! The other commands define their arguments in their own modules, and `flags` has the groups of flags that
//! several commands share. The doc comments on the clap variants and fields are the `--help` text, the man
//! pages and `docs/cli.md`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueHint};

use super::approvals::ApprovalsCommand;
use super::audit::AuditArgs;
use super::background::Job;
use super::build::BuildArgs;
use super::call::ExecArgs;
use super::code::CodeCommand;
use super::config::ConfigCommand;
use super::copy::CopyArgs;
use super::e2b::E2bCommand;
use super::files::{RenameArgs, WatchArgs};
use super::flags::ListingFlags;
use super::images::{ImageArgs, PullArgs};
use super::mcp::McpCommand;
use super::networks::NetworkCommand;
use super::one_shot::RunArgs;
use super::ports::{PortPair, parse_forwarded};
use super::private_daemon::PrivateDaemonFlags;
use super::runs::{CallsArgs, CreateArgs, ListArgs, UpdateArgs};
use super::snapshots::SnapshotCommand;
use super::top::TopArgs;
use sandboxd_model::units::parse_duration;

const EXAMPLES: &str = "\
Examples:
  sandboxd run -- python3 -c 'print(6*7)'
  sandboxd run --project=rw --memory 2G --timeout 10m -- make test
  sandboxd run --image node:24 -- node --version
  sandboxd build -t tools --allow example.com . && sandboxd run --image tools -- make
  sandboxd run --allow api.example.com --secret TOKEN@api.example.com -- python3 client.py
  sandboxd create --name dev && sandboxd exec -it dev -- bash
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

// With `defer`, a process builds the flags of only the command that it runs. A doc comment on a struct of flags
// would then replace its command's description, so those structs have plain comments.
#[derive(Subcommand)]
#[command(defer = true)]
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
    /// Run code on a Jupyter kernel in a Run, which keeps its variables
    ///
    /// The Run's image must have Python with ipykernel.
    #[command(subcommand)]
    Code(CodeCommand),
    /// Copy a file or a folder into or out of a Run
    ///
    /// As with `cp -r`, if the destination is an existing folder, the source is copied into it. Write
    /// `FOLDER/.` to copy a folder's contents instead of the folder. When a folder is copied out of a Run,
    /// symlinks that point outside it are skipped. A source that is a symlink is copied as a symlink, unless
    /// you pass -L or write `LINK/.`.
    Cp(CopyArgs),
    /// Rename or move a file or a folder within a Run
    ///
    /// A file or an empty folder at NEW_PATH is replaced, and missing parent folders are created.
    Rename(RenameArgs),
    /// Print the changes in a folder of a Run as they happen
    ///
    /// Each line has `created`, `written`, `removed`, `renamed` or `attributes_changed`, and a path within
    /// the folder. A rename is `renamed` for the old path and `created` for the new one. A line on stderr
    /// says when the watch has begun. The command ends when the folder is removed or moved.
    Watch(WatchArgs),
    /// List Runs
    #[command(visible_alias = "ps")]
    Ls(ListArgs),
    /// Show live Runs with their resource usage and caps
    #[command(visible_alias = "stats")]
    Top(TopArgs),
    /// List a Run's calls
    Calls(CallsArgs),
    /// List the private networks that Runs have joined with --network
    #[command(subcommand)]
    Network(NetworkCommand),
    /// Print a Run as JSON, including its usage, its confinement and its calls
    Inspect {
        /// The Run's name, its id, or the start of its id
        run: String,
    },
    /// Change a live Run's deadline, egress or secrets
    Update(UpdateArgs),
    /// Freeze every process of a Run until it is resumed
    ///
    /// The timeouts of the Run's calls keep counting down while it is paused. So does its deadline, unless
    /// you pass --stop-deadline.
    Pause {
        /// Do not count the pause against the Run's deadline. The Run is destroyed if it stays paused for
        /// longer than its profile's `max.pause`
        #[arg(long)]
        stop_deadline: bool,
        /// The Run's name, its id, or the start of its id
        run: String,
    },
    /// Resume a paused Run
    Resume {
        /// The Run's name, its id, or the start of its id
        run: String,
    },
    /// Create, list and remove snapshots, from which copies of a Run can be made
    #[command(subcommand)]
    Snapshot(SnapshotCommand),
    /// Destroy Runs
    Rm {
        /// Ignore the Runs that do not exist. A live Run is destroyed with or without this flag
        #[arg(short, long)]
        force: bool,
        /// Each Run's name, its id, or the start of its id
        #[arg(required = true, value_name = "RUN")]
        runs: Vec<String>,
    },
    /// Print a call's output
    Logs {
        /// Keep printing until the call ends
        #[arg(short, long)]
        follow: bool,
        /// The Run's name, its id, or the start of its id
        run: String,
        /// The call's id [default: the latest call]
        call: Option<String>,
    },
    /// Kill a call and all of its processes
    ///
    /// If the call has already ended, this kills the processes that it left running in the background.
    Cancel {
        /// The Run's name, its id, or the start of its id
        run: String,
        /// The call's id
        call: String,
    },
    /// Forward ports on this machine's loopback address into a Run
    Forward {
        /// The Run's name, its id, or the start of its id
        run: String,
        /// Each port in the Run, optionally preceded by a different local port. A local port of 0 picks a
        /// free one
        #[arg(required = true, value_name = "[LOCAL:]PORT", value_parser = parse_forwarded)]
        ports: Vec<PortPair>,
        /// Accept connections from every user of this machine [default: only from you and, under sudo, from
        /// the user who ran sudo]
        #[arg(long)]
        all_users: bool,
    },
    /// Pull, build, import, export, list and remove images
    Image(ImageArgs),
    /// List images, as `image ls` does
    Images {
        #[command(flatten)]
        args: ListingFlags,
        #[command(flatten)]
        daemon: PrivateDaemonFlags,
    },
    /// Download or update an image, as `image pull` does
    Pull {
        #[command(flatten)]
        args: PullArgs,
        #[command(flatten)]
        daemon: PrivateDaemonFlags,
    },
    /// Build an image from a Dockerfile, as `image build` does
    Build {
        #[command(flatten)]
        daemon: PrivateDaemonFlags,
        #[command(flatten)]
        args: Box<BuildArgs>,
    },
    /// Run and manage stdio MCP servers, each in its own Run
    #[command(subcommand)]
    Mcp(McpCommand),
    /// Serve E2B's protocol, so that programs written for E2B's SDKs can use Runs
    #[command(subcommand)]
    E2b(E2bCommand),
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
    /// Check, show or reload the config file
    #[command(subcommand)]
    Config(ConfigCommand),
    /// Print the versions of this program and of the daemon
    Version {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Print a completion script for a shell
    ///
    /// The script completes commands, flags and paths. If a daemon is running, it also completes the names of
    /// Runs, images and snapshots. To try it in Bash, run `source <(sandboxd completions bash)`.
    Completions {
        /// The shell to print the script for
        shell: clap_complete::Shell,
    },
    /// Serve a Run after the command that created it has returned
    #[command(subcommand, hide = true)]
    Background(Job),
    /// Write a man page for each command into a folder
    #[command(hide = true)]
    Manual {
        /// The folder to write the pages into
        folder: PathBuf,
    },
}

// The flags of `serve` and `doctor`, which select the config file and override some of its settings.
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
