//! The groups of flags that several commands share, and their conversion to API messages.
//!
//! The doc comments on the clap variants and fields are the `--help` text. `errors` maps the API's fields
//! back to these flags.

use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum, ValueHint};
use sandboxd_proto::v1;

use super::egress::EgressFlags;
use super::env_file::EnvFile;
use super::mount_flags::{Volume, parse_mount, parse_tmpfs, parse_volume};
use super::network_flags::NetworkFlags;
use super::ports::{PortPair, parse_published};
use super::print_notice;
use super::project::{Project, ProjectMode};
use sandboxd_model::units::{parse_duration, parse_size};

#[derive(Clone, Copy, ValueEnum)]
pub enum Backend {
    /// Linux namespaces, seccomp and Landlock, on the host's kernel
    Jail,
    /// A Firecracker microVM with its own kernel
    Microvm,
}

// The flags that describe a new Run, shared by `run`, `create` and `mcp serve`.
#[derive(Args, Default)]
#[command(next_help_heading = "The Run (defaults come from its profile)")]
pub struct RunFlags {
    /// A name that other commands accept in place of the Run's id. No other live Run of yours may have it
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub name: Option<String>,
    /// The profile in the operator's config that supplies the Run's defaults and limits [default: default]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub profile: Option<String>,
    /// The kind of sandbox that isolates the Run
    #[arg(long)]
    pub backend: Option<Backend>,
    /// The Run's root filesystem: `host` for this host's programs, the name of a local image, or a registry
    /// reference such as debian:13
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub image: Option<String>,
    /// Create the Run as a copy of one of your snapshots. The snapshot's caps and mounts become the defaults
    #[arg(long, value_name = "NAME", conflicts_with = "image", value_parser = NonEmptyStringValueParser::new())]
    pub snapshot: Option<String>,
    #[command(flatten)]
    pub caps: CapFlags,
    /// How long the Run lives before it is destroyed, such as 10m
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    pub ttl: Option<Duration>,
    /// When --ttl ends, pause the Run as `pause --stop-deadline` does, instead of destroying it
    #[arg(long)]
    pub pause_at_deadline: bool,
    /// Limit each process of the Run, such as nofile=1024:2048; repeatable. -1 means no limit
    #[arg(long, value_name = "NAME=SOFT[:HARD]", value_parser = parse_ulimit)]
    pub ulimit: Vec<v1::Ulimit>,
    /// Mount a host folder in the Run; repeatable. The mount is read-only unless it is marked `rw`. Git
    /// directories in it stay read-only unless it is marked `rw,commit`
    #[arg(long, value_name = "SRC[:DST][:ro|rw|rw,commit]", value_parser = parse_mount, value_hint = ValueHint::AnyPath)]
    pub mount: Vec<v1::Mount>,
    /// Mount a host folder or a named volume with Docker's syntax; repeatable. Unlike in Docker, a host
    /// folder is read-only unless it is marked `rw`, and a volume is deleted when the last Run that uses it
    /// ends
    #[arg(short, long, value_name = "SRC:DST[:OPTIONS]", value_parser = parse_volume, value_hint = ValueHint::AnyPath)]
    pub volume: Vec<Volume>,
    /// Keep a folder in memory, where its files count against --memory; repeatable
    #[arg(long, value_name = "DST[:size=SIZE,mode=MODE]", value_parser = parse_tmpfs)]
    pub tmpfs: Vec<v1::Tmpfs>,
    /// Mount the git checkout that you are in, or else the current folder, and start commands in the current
    /// folder. Git also works in a worktree or a submodule. Without `=MODE`, the project is read-only
    #[arg(long, value_name = "MODE", num_args = 0..=1, require_equals = true, default_missing_value = "ro")]
    pub project: Option<ProjectMode>,
    #[command(flatten)]
    pub egress: EgressFlags,
    #[command(flatten)]
    pub networks: NetworkFlags,
    /// Add a label to the Run; repeatable
    #[arg(long, value_name = "K=V", value_parser = parse_pair)]
    pub label: Vec<(String, String)>,
}

// The flags that set a Run's caps, shared by [`RunFlags`] and `image build`.
#[derive(Args, Default)]
pub struct CapFlags {
    /// The CPU cap, in cores, such as 0.5
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    cpus: Option<f64>,
    /// The memory cap, such as 256M
    #[arg(short, long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    memory: Option<u64>,
    /// The disk cap, such as 1G
    #[arg(long, value_name = "SIZE", value_parser = parse_size, allow_hyphen_values = true)]
    disk: Option<u64>,
    /// The cap on the number of processes and threads
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pids: Option<i64>,
}

// The flag that `run` and `create` have for forwarding ports into the new Run.
#[derive(Args)]
pub struct PublishFlags {
    /// Forward a port on this machine's loopback address into the Run until the Run ends; repeatable. Without
    /// LOCAL, a free port is picked. Only you can connect to it; see `forward --all-users`
    #[arg(short, long, value_name = "[LOCAL:]PORT", value_parser = parse_published, conflicts_with = "key")]
    pub publish: Vec<PortPair>,
}

// The flags that choose the output of a listing of images or snapshots.
#[derive(Args)]
pub struct ListingFlags {
    /// Print only the names
    #[arg(short, long)]
    pub quiet: bool,
    /// Print one JSON object per line
    #[arg(long, conflicts_with = "quiet")]
    pub json: bool,
}

// The flags that control whether a request is really executed: its idempotency key, and dry runs.
#[derive(Args, Clone, Default)]
pub struct RequestFlags {
    /// An idempotency key. Repeating the request with the same key returns the first result instead of doing
    /// the work again
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    pub key: Option<String>,
    /// Check whether the request would be accepted, without carrying it out
    #[arg(long)]
    pub dry_run: bool,
}

// The flags that set a command's execution context: its environment, user and working directory.
#[derive(Args, Clone)]
pub struct ContextFlags {
    /// Set an environment variable. Without `=V`, the value comes from your own environment; repeatable
    #[arg(short, long, value_name = "K[=V]", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Read environment variables from a file with one K=V or K on each line, as Docker does; repeatable.
    /// Quotes are part of a value. A bare K is copied from your environment, and is refused if it looks like
    /// a credential. A later file overrides an earlier one, and --env overrides every file
    #[arg(long, value_name = "FILE", value_parser = EnvFile::read, value_hint = ValueHint::FilePath)]
    env_file: Vec<EnvFile>,
    /// The user to run as: NAME, UID, NAME:GROUP or UID:GID [default: the image's user, or sandbox]
    #[arg(short, long)]
    pub user: Option<String>,
    /// The working directory [default: the current folder with --project, or the image's working
    /// directory, or /workspace]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<String>,
}

// The flags that describe a call, shared by `run` and `exec`.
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
    /// The call's labels. Only `exec` has a flag for them, because `run --label` labels the Run.
    #[arg(skip)]
    pub labels: Vec<(String, String)>,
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

/// Parses `NAME=SOFT[:HARD]`. The daemon knows which names and values are valid.
fn parse_ulimit(text: &str) -> Result<v1::Ulimit, String> {
    let (name, limits) = text.split_once('=').ok_or("write NAME=LIMIT or NAME=SOFT:HARD")?;
    let (soft, hard) = limits.split_once(':').unwrap_or((limits, limits));
    let parse = |limit: &str| limit.parse().map_err(|_| format!("{limit:?} is not a whole number or -1"));
    Ok(v1::Ulimit { name: name.into(), soft: parse(soft)?, hard: parse(hard)? })
}

impl ContextFlags {
    /// Returns the variables of every `--env-file` and `--env`, in increasing order of precedence.
    pub fn variables(&self) -> Vec<(String, String)> {
        self.env_file.iter().flat_map(|file| &file.variables).chain(&self.env).cloned().collect()
    }

    /// Prints the notes about every `--env-file`. Each command that has these flags calls this once.
    pub fn print_notes(&self) {
        for note in self.env_file.iter().flat_map(|file| &file.notes) {
            print_notice(&format!("note: {note}"));
        }
    }
}

impl From<ContextFlags> for v1::CallDefaults {
    fn from(flags: ContextFlags) -> Self {
        Self {
            env: flags.variables().into_iter().collect(),
            user: flags.user.unwrap_or_default(),
            workdir: flags.workdir.unwrap_or_default(),
        }
    }
}

impl From<CapFlags> for v1::Caps {
    fn from(CapFlags { cpus, memory, disk, pids }: CapFlags) -> Self {
        let [memory_bytes, disk_bytes] = [memory, disk].map(|size| size.map(|bytes| bytes as i64));
        Self { cpus, memory_bytes, disk_bytes, pids }
    }
}

impl RunFlags {
    pub fn into_request(self, mut defaults: v1::CallDefaults) -> anyhow::Result<v1::CreateRunRequest> {
        let mut mounts = Vec::new();
        if let Some(mode) = self.project {
            let project = Project::find(mode)?;
            mounts = project.mounts;
            if defaults.workdir.is_empty() {
                defaults.workdir = project.workdir;
            }
        }
        mounts.extend(self.mount);
        let mut volumes = Vec::new();
        for volume in self.volume {
            if let Some(note) = volume.note() {
                print_notice(&format!("note: {note}"));
            }
            match volume {
                Volume::Host { mount, .. } => mounts.push(mount),
                Volume::Named(volume) => volumes.push(volume),
            }
        }
        let (egress, secrets) = self.egress.into_proto()?;
        let mut request = v1::CreateRunRequest {
            name: self.name.unwrap_or_default(),
            profile: self.profile.unwrap_or_default(),
            backend: to_proto_backend(self.backend).into(),
            image: self.image.unwrap_or_default(),
            snapshot: self.snapshot.unwrap_or_default(),
            caps: Some(self.caps.into()),
            ttl: self.ttl.map(to_proto_duration),
            mounts,
            defaults: Some(defaults),
            labels: self.label.into_iter().collect(),
            egress: Some(egress),
            secrets,
            tmpfs: self.tmpfs,
            volumes,
            ulimits: self.ulimit,
            pause_at_deadline: self.pause_at_deadline,
            ..Default::default()
        };
        self.networks.add_to(&mut request)?;
        Ok(request)
    }
}

pub fn to_proto_backend(backend: Option<Backend>) -> v1::Backend {
    match backend {
        None => v1::Backend::Unspecified,
        Some(Backend::Jail) => v1::Backend::Jail,
        Some(Backend::Microvm) => v1::Backend::Microvm,
    }
}

/// Converts a duration for the API. A duration that protobuf cannot represent becomes the largest one that it
/// can, so that the daemon refuses it as too long.
pub fn to_proto_duration(duration: Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}
