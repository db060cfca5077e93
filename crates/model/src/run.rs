//! The types that describe a Run, which is one sandbox with an owner, caps and a deadline. The gate turns a
//! request into a [`RunSpec`], and the `run` crate builds the Run and stores its [`RunRecord`].

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::{
    CallDefaults, EgressRules, IdPrefix, ImageLink, NetworkMembership, Secret, SystemSettings, VolumeMount,
    clip, is_random_id, is_safe_name, random_id,
};

pub type Labels = BTreeMap<String, String>;

/// A Run's id, of the form `NODE-RANDOM`. It is safe as a file name, a cgroup name and a hostname.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunId(String);

impl RunId {
    pub fn generate(node: &str) -> Self {
        Self(format!("{node}-{}", random_id()))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let (node, random) = text.rsplit_once('-')?;
        (is_node_name(node) && is_random_id(random)).then(|| Self(text.into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// The longest name of a Run. No id is longer than this either.
pub const MAX_RUN_NAME_BYTES: usize = 63;

/// Validates the name of a new Run on the node `node`. A name has the characters that Docker allows.
///
/// A name that could be mistaken for an id is refused. Otherwise a request for a Run that is gone could reach
/// a different Run.
pub fn check_run_name(name: &str, node: &str) -> Result<(), String> {
    let advice = if !is_safe_name(name, MAX_RUN_NAME_BYTES) || name.starts_with(['-', '_']) {
        format!("use 1 to {MAX_RUN_NAME_BYTES} letters, digits and `-_.`, with a letter or a digit first")
    } else if RunId::parse(name).is_some() {
        "it has the form of a Run's id, which ends in a hyphen and 16 characters".into()
    } else if format!("{node}-").starts_with(name) {
        "every Run's id starts with it".into()
    } else if IdPrefix::parse(name, node).is_some_and(|prefix| prefix.is_short())
        && name.rsplit_once('-').is_some_and(|(start, _)| start == node)
    {
        format!("it could be taken for the start of a Run's id, because every id starts with \"{node}-\"")
    } else {
        return Ok(());
    };
    Err(format!("\"{}\" cannot be a Run's name; {advice}", clip(name, 80)))
}

pub fn is_node_name(text: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    (1..=40).contains(&text.len()) && !text.starts_with('-') && text.bytes().all(allowed)
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    Jail,
    Microvm,
}

/// The name of the built-in image, which consists of the host's own programs.
pub const HOST_IMAGE: &str = "host";
/// The most layers that an image may have.
pub const MAX_LAYERS: usize = 256;
/// The name of the small Debian image that `make microvm` installs.
pub const BASE_IMAGE: &str = "base";

impl BackendKind {
    pub fn default_image(self) -> &'static str {
        match self {
            Self::Jail => HOST_IMAGE,
            Self::Microvm => BASE_IMAGE,
        }
    }
}

/// A Run's resource limits. `memory` and `disk` are in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caps {
    pub cpus: f64,
    pub memory: u64,
    pub disk: u64,
    pub pids: u64,
}

/// The settings for which a profile has both a default and a maximum.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allowance {
    pub caps: Caps,
    /// How long the Run lives.
    pub ttl: Duration,
    /// The timeout of a call.
    pub timeout: Duration,
    /// How many bytes the agent keeps of each output stream of a call.
    pub output: u64,
    pub mounts: Vec<Mount>,
    #[serde(default)]
    pub egress: EgressRules,
}

/// A file or folder of the host that is mounted into a Run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub writable: bool,
    /// Whether git may write in the git directories of a writable mount.
    #[serde(default)]
    pub allow_commits: bool,
    /// The folder in the profile's `max.mounts` that contains `source` and so allows this mount. Absent if
    /// the mount needs no grant, because an admin, the config or the daemon asked for it.
    #[serde(rename = "within")]
    pub granted_dir: Option<PathBuf>,
    /// Whether the daemon added the mount itself. Only then may `source` be in the state directory.
    #[serde(default, rename = "is_own")]
    pub is_daemon_owned: bool,
}

impl Mount {
    /// Validates a mount. An empty `target` means the same path as `source`.
    pub fn new(source: &str, target: &str, writable: bool, allow_commits: bool) -> Result<Self, String> {
        let source = parse_absolute_path(source).map_err(|problem| format!("the source {problem}"))?;
        let target = match target {
            "" => source.clone(),
            _ => parse_absolute_path(target).map_err(|problem| format!("the target {problem}"))?,
        };
        check_mount_target(&target)?;
        if allow_commits && !writable {
            return Err("only a writable mount can allow commits; set `writable` too".into());
        }
        Ok(Self { source, target, writable, allow_commits, granted_dir: None, is_daemon_owned: false })
    }

    /// Creates a read-only mount of a folder in the daemon's state directory.
    pub fn daemon_owned(source: PathBuf, target: PathBuf) -> Self {
        Self {
            source,
            target,
            writable: false,
            allow_commits: false,
            granted_dir: None,
            is_daemon_owned: true,
        }
    }

    /// Splits `SRC[:DST][:ro|rw|rw,commit]` into the arguments of [`Mount::new`].
    pub fn split(text: &str) -> Result<(&str, &str, bool, bool), String> {
        let (source, target, mode) = match text.split(':').collect::<Vec<_>>()[..] {
            [source] => (source, "", "ro"),
            [source, mode @ ("ro" | "rw" | "rw,commit")] => (source, "", mode),
            [source, target] => (source, target, "ro"),
            [source, target, mode @ ("ro" | "rw" | "rw,commit")] => (source, target, mode),
            _ => return Err(format!("{text:?} is not a mount; write SRC[:DST][:ro|rw|rw,commit]")),
        };
        Ok((source, target, mode != "ro", mode == "rw,commit"))
    }
}

impl FromStr for Mount {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (source, target, writable, allow_commits) = Self::split(text)?;
        Self::new(source, target, writable, allow_commits)
    }
}

pub fn check_mount_target(target: &Path) -> Result<(), String> {
    if target == Path::new("/")
        || ["/dev", "/proc", "/sys"].iter().any(|reserved| target.starts_with(reserved))
    {
        return Err(format!("nothing can be mounted at {target:?}; choose another target"));
    }
    Ok(())
}

/// If `path` is `~` or starts with `~/`, returns what follows the `~`.
pub fn strip_home_prefix(path: &str) -> Option<&str> {
    path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Parses an absolute path and rejects `..`, so that a prefix comparison really shows that one path is inside
/// another.
pub fn parse_absolute_path(text: &str) -> Result<PathBuf, String> {
    let path = Path::new(text);
    if text.len() >= libc::PATH_MAX as usize {
        Err(format!("is longer than {} bytes", libc::PATH_MAX - 1))
    } else if text.contains('\0') {
        Err("has a NUL in it; remove that".into())
    } else if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
        Err(format!("\"{}\" must be an absolute path with no `..`", super::clip(text, 200)))
    } else {
        Ok(path.components().collect())
    }
}

/// A Run as the gate has validated it. It has a copy of everything that it needs from its profile, because the
/// profile may be changed or removed while the Run lives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunSpec {
    /// The name that the owner gave the Run, or empty.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub name: String,
    pub tenant: String,
    pub profile: String,
    pub backend: BackendKind,
    pub image: String,
    /// The image that `image` resolved to, if that is a pulled or imported image.
    #[serde(default)]
    pub stored_image: Option<ImageLink>,
    /// The name of the snapshot that the Run was restored from, or empty.
    #[serde(default)]
    pub snapshot: String,
    pub allow_root: bool,
    /// Whether calls may gain privileges through setuid programs and file capabilities. The gate grants this
    /// once it has asked the policy, and never to an MCP server.
    #[serde(default)]
    pub allow_setuid: bool,
    /// Whether programs may make i386 system calls.
    #[serde(default)]
    pub allow_32_bit: bool,
    /// Whether the Run executes a step of a build. It then gets no user or folder that its image lacks.
    #[serde(default)]
    pub is_build_step: bool,
    /// The values that are in effect for this Run.
    pub granted: Allowance,
    /// The profile's maximums, which limit later requests such as calls and changes to the egress rules.
    pub max: Allowance,
    pub labels: Labels,
    pub defaults: CallDefaults,
    #[serde(default)]
    pub secrets: Vec<Secret>,
    /// Present if the Run hosts or installs an MCP server. No caller can act in such a Run. It ends when the
    /// daemon does, unless its session can be resumed.
    #[serde(default)]
    pub server: Option<ServerRun>,
    /// Whether the Run is destroyed once it has had no open `HoldRun` stream for a grace period.
    #[serde(default)]
    pub needs_hold: bool,
    /// The credential broker's CA certificate in PEM, which the Run must trust for its secrets to work. It is
    /// needed only to build the sandbox, so it is not stored.
    #[serde(skip)]
    pub broker_certificate: Option<String>,
    /// The image's own values of the variables that lead to its trust stores. In a Run with secrets,
    /// `defaults.env` overrides some of them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub image_trust_variables: BTreeMap<String, String>,
    #[serde(default)]
    pub networks: Vec<NetworkMembership>,
    #[serde(default)]
    pub volumes: Vec<VolumeMount>,
    #[serde(default)]
    pub system: SystemSettings,
    /// Whether the Run is paused at its deadline, instead of being destroyed.
    #[serde(default)]
    pub pause_at_deadline: bool,
    /// How long the Run may stay paused with its deadline stopped.
    #[serde(default = "default_max_pause")]
    pub max_pause: Duration,
}

pub fn default_max_pause() -> Duration {
    Duration::from_secs(24 * 3600)
}

impl RunSpec {
    /// Returns how long after its deadline the Run is destroyed.
    pub fn time_after_deadline(&self) -> Duration {
        if self.pause_at_deadline { self.max_pause } else { Duration::ZERO }
    }
}

/// The settings of a Run that hosts an MCP server.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ServerRun {
    pub name: String,
    pub read_only_root: bool,
    /// The names of the secrets whose real values the server gets, instead of placeholders.
    pub exposed_secrets: Vec<String>,
    /// The server's data folder. Its source is the folder in the state directory that holds the disk.
    #[serde(default)]
    pub data_folder: Option<Mount>,
    /// The id of the MCP session. It is empty for the Run that installs the server.
    #[serde(default)]
    pub session_id: String,
}

/// A Run as it is stored in the database.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunRecord {
    pub id: RunId,
    pub owner: String,
    pub spec: RunSpec,
    pub enforcement: Enforcement,
    pub create_time: SystemTime,
    pub expire_time: SystemTime,
    /// Absent while the Run is alive. It is set only if the Run ended by itself, because the record of a
    /// destroyed Run is deleted.
    pub end: Option<RunEnd>,
    #[serde(default)]
    pub is_paused: bool,
    /// Set while the daemon may have the workload frozen for a task of its own, such as saving a snapshot. If
    /// the daemon dies in that time, the next daemon must thaw the workload, unless the Run is paused.
    #[serde(default, rename = "is_held")]
    pub is_frozen_by_daemon: bool,
    /// Set once the daemon has begun to destroy the Run. If the daemon dies then, the next daemon finishes
    /// the job.
    #[serde(default)]
    pub is_being_destroyed: bool,
    /// Set while the Run is paused with its deadline stopped, to the time that it has left once it is resumed.
    /// `expire_time` is then the end of the longest pause.
    #[serde(default)]
    pub remaining_ttl: Option<Duration>,
}

impl RunRecord {
    /// Returns the time at which the agent ends the Run, even if no daemon is running.
    pub fn destroy_time(&self) -> SystemTime {
        self.expire_time + self.remaining_ttl.map_or(self.spec.time_after_deadline(), |_| Duration::ZERO)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunEnd {
    pub time: SystemTime,
    pub cause: EndCause,
}

/// Why a Run ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EndCause {
    Destroyed,
    Expired,
    /// The sandbox died or stopped working. The string says how.
    Lost(String),
    /// The Run was filling the host's filesystem behind the writable mount with this target.
    MountFull(PathBuf),
    /// Writes to the Run's disk were lost, so its files can no longer be trusted.
    StateDiskFull,
    TooManyFileLocks,
}

impl EndCause {
    /// Returns the cause's name in the API. Clients match on these names, so none may ever change.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Destroyed => "DESTROYED",
            Self::Expired => "EXPIRED",
            Self::Lost(_) => "LOST",
            Self::MountFull(_) => "MOUNT_FULL",
            Self::StateDiskFull => "STATE_DISK_FULL",
            Self::TooManyFileLocks => "TOO_MANY_FILE_LOCKS",
        }
    }
}

impl fmt::Display for EndCause {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Destroyed => "it was destroyed",
            Self::Expired => "it reached its deadline",
            Self::Lost(reason) => reason,
            Self::MountFull(target) => {
                return write!(formatter, "it was filling the host's filesystem behind the mount {target:?}");
            }
            Self::TooManyFileLocks => {
                return write!(formatter, "it held more than {} file locks", super::limits::FILE_LOCKS);
            }
            Self::StateDiskFull => {
                "the host's state disk was full or faulty, and writes to its disk were lost"
            }
        })
    }
}

/// The isolation mechanisms that are really in effect for a Run, as reported when its sandbox was built.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Enforcement {
    pub namespaces: Vec<String>,
    pub landlock_abi: i32,
    pub seccomp: bool,
    pub no_new_privs: bool,
    pub root_capabilities: Vec<String>,
    pub cgroups: String,
    pub host_uid_base: u32,
    pub caveats: Vec<String>,
    #[serde(default)]
    pub guest_kernel: String,
    /// The `GUARDS_VERSION` of the release that built the sandbox. Release 0.1.0 stored none.
    #[serde(default)]
    pub guards_version: u32,
    /// The version of the private protocol that the sandbox's agent speaks. Release 0.1.0 stored none.
    #[serde(default)]
    pub protocol_version: u32,
}

/// The resources that a Run is using or has used.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunUsage {
    pub cpu_time: Duration,
    pub memory: u64,
    pub disk: u64,
    pub pids: u64,
    pub oom_kills: u64,
    pub refused_processes: u64,
    pub disk_was_full: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_could_have_been_generated_is_an_id() {
        let id = RunId::generate("node-7");
        assert_eq!(RunId::parse(id.as_str()), Some(id));
        for text in
            ["", "local-", "local-short", "../x-0123456789abcdef", "-0123456789abcdef", "experiment-1"]
        {
            assert_eq!(RunId::parse(text), None, "{text}");
        }
    }

    #[test]
    fn a_mount_is_read_only_and_at_its_own_path_unless_it_says_otherwise() {
        let parts = |text: &str| text.parse::<Mount>().map(|mount| (mount.target, mount.writable));
        assert_eq!(parts("/a//b/"), Ok(("/a/b".into(), false)));
        assert_eq!(parts("/a:rw"), Ok(("/a".into(), true)));
        assert_eq!(parts("/a:/b"), Ok(("/b".into(), false)));
        assert_eq!(parts("/a:/b:rw"), Ok(("/b".into(), true)));
        for text in ["", "a", "/a/../b", "/a:b", "/a:/b:wr", "/a:/", "/a:/proc/self", "/dev/sda"] {
            assert!(parts(text).is_err(), "{text}");
        }
    }
}
