//! The groups of flags that several commands share, and their conversion to API messages.
//!
//! The doc comments on the clap variants and fields are the `--help` text. `errors` maps the API's fields
//! back to these flags.

use std::path::{Component, PathBuf};
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, ValueEnum, ValueHint};
use sandboxd_proto::v1;

use super::egress::EgressFlags;
use sandboxd_model::Mount;
use sandboxd_model::units::{parse_duration, parse_size};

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
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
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
