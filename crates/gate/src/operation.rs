//! Describes what a request would do, in the form that the policy, the limits and the audit log share. Each
//! handler that is subject to the policy builds an [`Operation`] and passes it to `admission`.
//!
//! The JSON that this file builds is shown to the policy and to approvers. It is also hashed into stored
//! approvals, so changing it invalidates them.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use sandboxd_mcp::FilterMatches;
use sandboxd_model::{Action, CallMode, CallSpec, Digest, Labels, Marks, Mount, RunSpec, SideEffect};
use sandboxd_run::Run;

/// What the policy sees as the `image` of a Run whose image the caller has made. No image can have this name,
/// so the caller cannot choose a name that a rule trusts.
const OWN_IMAGE: &str = "(own)";

/// One action that a caller asks for.
#[derive(Clone)]
pub struct Operation {
    pub action: Action,
    /// The tenant whose limits the operation counts against.
    pub tenant: String,
    pub profile: String,
    pub labels: Labels,
    /// The id of the Run or MCP session in which the operation happens. It is empty if there is none.
    pub run_or_session_id: String,
    /// The name of the MCP server that the operation concerns. It is empty if there is none.
    pub server: String,
    pub tool: Option<String>,
    pub side_effect: SideEffect,
    /// The SHA-256 of the parts of the request that say what it does. For a command, those are the Run's id
    /// and the `Command`.
    pub fingerprint: Digest,
    /// The SHA-256 of further inputs that an approval is bound to but that the approver is not shown, such as
    /// the values of an MCP server's variables.
    pub hidden_inputs_hash: Digest,
    /// Whether the caller can send the identical request again after an approval. This is false for an
    /// upload.
    pub can_await_approval: bool,
    /// Whether the new Run or the command may use setuid programs. A handler sets this if the profile or the
    /// Run allows them, and `admission` clears it if the policy does not.
    pub allow_setuid: bool,
    /// Whether a build makes the request, for one of its steps. `admission` sets this for the policy.
    pub in_build: bool,
    /// Other requests whose effect this operation has, each with its arguments. The policy decides them too.
    pub implied: Vec<(Action, Value)>,
    /// The Runs that gain access through this operation, because they share a network or a volume with its
    /// Run. The policy must permit the action for each of them too.
    pub linked_runs: Vec<LinkedRun>,
    /// The marks of the tool that is called.
    pub marks: Marks,
    /// The marks that the caller's step has used before this call.
    pub step_marks: Marks,
    /// The matches of the content filters that ask for an approval, whatever the policy decides.
    pub filter_matches: Option<FilterMatches>,
    /// The JSON that an approver sees in place of the arguments, if a content filter has matched those.
    pub shown_arguments: Option<String>,
    pub dry_run: bool,
}

/// An operation as it would look if it were made for another Run.
#[derive(Clone)]
pub struct LinkedRun {
    pub profile: String,
    pub labels: Labels,
    pub arguments: Value,
}

impl Operation {
    pub fn new(action: Action, tenant: &str, profile: &str) -> Self {
        Self {
            action,
            tenant: tenant.into(),
            profile: profile.into(),
            labels: Labels::new(),
            run_or_session_id: String::new(),
            server: String::new(),
            tool: None,
            side_effect: if action == Action::ReadFile {
                SideEffect::ReadOnly
            } else {
                SideEffect::NonIdempotentWrite
            },
            fingerprint: Digest::default(),
            hidden_inputs_hash: Digest::default(),
            can_await_approval: true,
            allow_setuid: false,
            in_build: false,
            implied: Vec::new(),
            linked_runs: Vec::new(),
            marks: Marks::new(),
            step_marks: Marks::new(),
            filter_matches: None,
            shown_arguments: None,
            dry_run: false,
        }
    }

    /// Returns an operation in `run`, with the Run's tenant, profile and labels.
    pub fn in_run(action: Action, run: &Run) -> Self {
        Self {
            labels: run.spec.labels.clone(),
            run_or_session_id: run.id.to_string(),
            ..Self::new(action, &run.spec.tenant, &run.spec.profile)
        }
    }
}

/// Describes the Run that would be created, for the policy and an approver. `env` holds only the variables
/// that the caller gave. `has_own_image` says that the image is a tenant's or a build's.
pub fn run_arguments(spec: &RunSpec, env: Value, has_own_image: bool) -> Value {
    let (granted, egress) = (&spec.granted, &spec.granted.egress);
    let callers_secrets = spec
        .secrets
        .iter()
        .filter(|secret| secret.is_caller_supplied)
        .map(|secret| (&secret.name, json!(secret.scope)));
    let mut arguments = json!({
        "profile": spec.profile,
        "backend": spec.backend,
        "image": spec.image,
        "snapshot": spec.snapshot,
        "cpus": granted.caps.cpus,
        "memory": granted.caps.memory,
        "disk": granted.caps.disk + spec.volumes.iter().map(|volume| spec.volume_size(volume)).sum::<u64>(),
        "pids": granted.caps.pids,
        "ttl": granted.ttl.as_secs(),
        "mounts": granted.mounts.iter().map(mount_argument).collect::<Value>(),
        "allow": egress.allow,
        "host_ports": egress.host_ports,
        "connections": egress.connections,
        "transfer": egress.transfer,
        "secrets": spec.secrets.iter().map(|secret| &secret.name[..]).collect::<Value>(),
        "own_secrets": callers_secrets.collect::<Value>(),
        "labels": spec.labels,
        "env": env,
        "user": shown_user("", spec),
        "workdir": spec.defaults.workdir,
    });
    // A stored approval is bound to the exact JSON text. A field that is newer than some stored approvals is
    // therefore added only to the requests that use it.
    add_commit_mounts(&mut arguments, &granted.mounts);
    if !spec.name.is_empty() {
        arguments["name"] = spec.name.clone().into();
    }
    if spec.pause_at_deadline {
        arguments["pause_at_deadline"] = true.into();
    }
    if has_own_image {
        (arguments["image"], arguments["own_image"]) = (OWN_IMAGE.into(), spec.image.clone().into());
    }
    arguments
}

pub fn mount_argument(mount: &Mount) -> Value {
    json!({"source": mount.source, "target": mount.target, "writable": mount.writable})
}

/// Lists the mounts that allow commits, if there are any. They are listed separately instead of having one more
/// field, because a policy can only compare a mount as a whole.
pub fn add_commit_mounts(arguments: &mut Value, mounts: &[Mount]) {
    if mounts.iter().any(|mount| mount.allow_commits) {
        arguments["commit_mounts"] =
            mounts.iter().filter(|mount| mount.allow_commits).map(mount_argument).collect();
    }
}

/// Describes the requests that have the same effect as some of a new Run's settings.
pub fn implied_by_run(spec: &RunSpec) -> Vec<(Action, Value)> {
    // A tmpfs or a volume replaces a folder of the image with one that the caller can fill.
    let targets = spec
        .system
        .tmpfs
        .iter()
        .map(|tmpfs| &tmpfs.target)
        .chain(spec.volumes.iter().map(|volume| &volume.target));
    let writes =
        targets.map(|path| (Action::WriteFile, json!({"operation": "unpack", "path": path, "user": "root"})));
    writes.chain(spec.pause_at_deadline.then(|| extension(spec.max_pause))).collect()
}

/// Describes the request with which a caller could keep a Run for `ttl` from now.
pub fn extension(ttl: Duration) -> (Action, Value) {
    (Action::ExtendRun, json!({"ttl": ttl.as_secs()}))
}

/// Returns the user as the policy sees it. An empty `user` means the Run's default. A step without USER runs
/// as uid 0, because its image may have no `/etc/passwd`, but a rule about the user `root` must apply to it.
fn shown_user<'a>(user: &'a str, run: &'a RunSpec) -> &'a str {
    let user = if user.is_empty() { &run.defaults.user } else { user };
    if run.is_build_step && user == "0" { "root" } else { user }
}

/// Describes the request with which a caller could read every file of a Run.
pub fn read_of_all_files() -> (Action, Value) {
    (Action::ReadFile, json!({"operation": "pack", "path": "/", "user": "root"}))
}

/// Describes the request with which a caller could write any file of a Run.
pub fn write_of_any_file() -> (Action, Value) {
    (Action::WriteFile, json!({"operation": "unpack", "path": "/", "user": "root"}))
}

/// Describes a command with its Run's defaults applied, for the policy and an approver. A `workdir` that the
/// caller gave is shown as written, and may be relative. A session's saved directory and variables are not
/// included.
pub fn command_arguments(CallSpec { command, mode, timeout, .. }: &CallSpec, run: &RunSpec) -> Value {
    let is_placeholder = |value: &String| run.secrets.iter().any(|secret| secret.placeholder == *value);
    let env = run.defaults.env.iter().filter(|(_, value)| !is_placeholder(value)).chain(&command.env);
    let mut arguments = json!({
        "program": command.argv.first(),
        "argv": command.argv,
        // Cedar has only unordered sets, so a rule about the order of the arguments needs this string.
        "line": command.argv.join(" "),
        "env": BTreeMap::from_iter(env),
        "user": shown_user(&command.user, run),
        "workdir": if command.workdir.is_empty() { &run.defaults.workdir } else { &command.workdir },
        "session": command.session,
        "stdin": String::from_utf8_lossy(&command.stdin),
        "open_stdin": command.open_stdin,
        "terminal": command.terminal.is_some(),
        "detached": *mode == CallMode::Detached,
        "timeout": timeout.map(|timeout| timeout.as_millis() as f64 / 1000.0),
    });
    if str::from_utf8(&command.stdin).is_err() {
        arguments["stdin_base64"] = BASE64_STANDARD.encode(&command.stdin).into();
    }
    arguments
}
