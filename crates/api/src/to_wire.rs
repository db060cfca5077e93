//! Converts the domain types of Runs, calls, profiles and egress to the protobuf messages that the services
//! return.

use std::time::Duration;

use sandboxd_proto::{protocol_version, v1};

use sandboxd_config::Profile;
use sandboxd_gate::Paging;
use sandboxd_gate::login_name;
use sandboxd_model::{
    Allowance, BackendKind, CallDefaults, CallRecord, CallResult, Caps, Denial, DenialReason, Denials,
    EgressRules, EgressUsage, EndCause, Ending, Excerpt, Mount, RunRecord, RunSpec, RunUsage, Secret,
    StartFailure,
};

const OLDER_GUARDS_CAVEAT: &str = "an older sandboxd built this sandbox, so it lacks the guards that were added since; \
                            replace it with a new Run to get them (CHANGELOG.md lists them)";

/// Converts to a protobuf integer, and saturates. Some of these numbers come from an untrusted agent, so they
/// can have any value.
pub fn int(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

pub fn duration(value: Duration) -> Option<prost_types::Duration> {
    value.try_into().ok()
}

pub fn page_token(next: Option<i64>) -> String {
    next.map(|position| Paging::token_for(&position.to_be_bytes())).unwrap_or_default()
}

fn backend(kind: BackendKind) -> i32 {
    match kind {
        BackendKind::Jail => v1::Backend::Jail.into(),
        BackendKind::Microvm => v1::Backend::Microvm.into(),
    }
}

fn caps(caps: &Caps) -> Option<v1::Caps> {
    let [memory_bytes, disk_bytes, pids] = [caps.memory, caps.disk, caps.pids].map(|value| Some(int(value)));
    Some(v1::Caps { cpus: Some(caps.cpus), memory_bytes, disk_bytes, pids })
}

fn mounts(mounts: &[Mount]) -> Vec<v1::Mount> {
    let mount = |mount: &Mount| v1::Mount {
        source: mount.source.to_string_lossy().into(),
        target: mount.target.to_string_lossy().into(),
        writable: mount.writable,
        allow_commits: mount.allow_commits,
    };
    mounts.iter().map(mount).collect()
}

pub fn call_defaults(CallDefaults { env, user, workdir }: CallDefaults) -> Option<v1::CallDefaults> {
    Some(v1::CallDefaults { env, user, workdir })
}

pub fn profile(name: &str, profile: &Profile) -> v1::Profile {
    let allowance = |allowance: &Allowance, secrets: &[String]| v1::Allowance {
        caps: caps(&allowance.caps),
        ttl: duration(allowance.ttl),
        timeout: duration(allowance.timeout),
        kept_output_bytes: int(allowance.output),
        mounts: mounts(&allowance.mounts),
        egress: egress_rules(&allowance.egress),
        secrets: secrets.into(),
    };
    v1::Profile {
        name: name.into(),
        backend: backend(profile.backend),
        image: profile.image_for(profile.backend).to_string(),
        images: profile.max_images.iter().flatten().map(ToString::to_string).collect(),
        local_images_allowed: profile.max_images.is_none(),
        root_allowed: profile.allow_root,
        allow_32_bit: profile.allow_32_bit,
        allow_build: profile.allow_build,
        defaults: Some(allowance(&profile.defaults, &profile.secrets)),
        max: Some(allowance(&profile.max, &profile.max_secrets)),
    }
}

/// Fills in the fields of a Run that are known before it is built.
pub fn spec(spec: RunSpec) -> v1::Run {
    let settings = super::run_settings::to_wire(&spec);
    v1::Run {
        name: spec.name,
        tenant: spec.tenant,
        profile: spec.profile,
        backend: backend(spec.backend),
        image: spec.image,
        snapshot: spec.snapshot,
        image_digest: spec.stored_image.map(|image| image.digest.to_oci_string()).unwrap_or_default(),
        caps: caps(&spec.granted.caps),
        mounts: mounts(&spec.granted.mounts),
        egress: egress_rules(&spec.granted.egress),
        secrets: spec.secrets.into_iter().map(secret).collect(),
        labels: spec.labels,
        mcp_server: spec.server.unwrap_or_default().name,
        defaults: call_defaults(spec.defaults),
        ..settings
    }
}

pub fn run(record: RunRecord, usage: Option<(RunUsage, EgressUsage)>) -> v1::Run {
    let RunRecord {
        id,
        owner,
        spec,
        enforcement,
        create_time,
        expire_time,
        end,
        is_paused,
        remaining_ttl,
        ..
    } = record;
    let state = match end.as_ref().map(|end| &end.cause) {
        None if is_paused => v1::RunState::Paused,
        None => v1::RunState::Running,
        Some(EndCause::Expired) => v1::RunState::Expired,
        Some(_) => v1::RunState::Lost,
    };
    let end_cause = match end.as_ref().map(|end| &end.cause) {
        None => v1::EndCause::Unspecified,
        Some(EndCause::Expired) => v1::EndCause::Expired,
        Some(EndCause::MountFull(_)) => v1::EndCause::MountFull,
        Some(EndCause::Lost(_) | EndCause::Destroyed) => v1::EndCause::Lost,
        Some(EndCause::StateDiskFull) => v1::EndCause::StateDiskFull,
        Some(EndCause::TooManyFileLocks) => v1::EndCause::TooManyFileLocks,
    };
    let has_older_guards = sandboxd_run::has_older_guards(&enforcement);
    // A microVM keeps the agent of its snapshot, which may not know the setting.
    let allow_32_bit = spec.allow_32_bit && enforcement.protocol_version >= protocol_version::DOCKER_PARITY;
    let (server, root_allowed) = (spec.server.clone().unwrap_or_default(), spec.allow_root);
    v1::Run {
        id: id.to_string(),
        owner_login: login_name(&owner),
        owner,
        state: state.into(),
        create_time: Some(create_time.into()),
        expire_time: Some(expire_time.into()),
        remaining_ttl: remaining_ttl.filter(|_| end.is_none()).and_then(duration),
        end_time: end.as_ref().map(|end| end.time.into()),
        end_cause: end_cause.into(),
        end_reason: end.map(|end| end.cause.to_string()).unwrap_or_default(),
        enforcement: Some(v1::Enforcement {
            namespaces: enforcement.namespaces,
            landlock_abi: enforcement.landlock_abi,
            seccomp: enforcement.seccomp,
            no_new_privs: enforcement.no_new_privs,
            root_capabilities: enforcement.root_capabilities,
            root_allowed,
            cgroups: enforcement.cgroups,
            host_uid_base: enforcement.host_uid_base.into(),
            caveats: enforcement
                .caveats
                .into_iter()
                .chain(has_older_guards.then(|| OLDER_GUARDS_CAVEAT.into()))
                .collect(),
            guest_kernel: enforcement.guest_kernel,
            read_only_root: server.read_only_root,
            exposed_secrets: server.exposed_secrets,
            allow_32_bit,
        }),
        usage: usage.map(|(usage, network)| v1::RunUsage {
            cpu_time: duration(usage.cpu_time),
            memory_bytes: int(usage.memory),
            disk_bytes: int(usage.disk),
            pids: int(usage.pids),
            oom_kills: int(usage.oom_kills),
            refused_processes: int(usage.refused_processes),
            disk_was_full: usage.disk_was_full,
            connections: int(network.connections),
            transferred_bytes: int(network.transferred),
            denials: denials(&network.denials),
        }),
        ..self::spec(spec)
    }
}

pub fn call(record: CallRecord) -> v1::Call {
    v1::Call {
        id: record.id,
        run_id: record.run_id.to_string(),
        argv: record.argv,
        start_time: Some(record.start_time.into()),
        timeout: record.timeout.and_then(duration),
        terminal: record.terminal,
        no_new_privs: !record.allow_setuid,
        pid: record.pid.unwrap_or_default(),
        labels: record.labels,
        result: record.result.map(result),
    }
}

fn result(
    CallResult { ending, signal, message, usage, end_time, denials, hint }: CallResult,
) -> v1::CallResult {
    let (wire_ending, exit_code, failure) = match ending {
        Ending::Exited(code) => (v1::Ending::Exited, Some(code), None),
        Ending::Signaled => (v1::Ending::Signaled, None, None),
        Ending::TimedOut => (v1::Ending::TimedOut, None, None),
        Ending::OutOfMemory => (v1::Ending::OutOfMemory, None, None),
        Ending::Canceled => (v1::Ending::Canceled, None, None),
        Ending::FailedToStart(failure) => (v1::Ending::FailedToStart, None, Some(failure)),
        Ending::Lost => (v1::Ending::Lost, None, None),
    };
    let start_failure = match failure {
        None => v1::StartFailure::Unspecified,
        Some(StartFailure::NotFound) => v1::StartFailure::NotFound,
        Some(StartFailure::NotExecutable) => v1::StartFailure::NotExecutable,
        Some(StartFailure::BadWorkdir) => v1::StartFailure::BadWorkdir,
        Some(StartFailure::SessionOutdated) => v1::StartFailure::SessionOutdated,
        Some(StartFailure::UnknownUser) => v1::StartFailure::UnknownUser,
        Some(StartFailure::RootForbidden) => v1::StartFailure::RootForbidden,
        Some(StartFailure::NoResources) => v1::StartFailure::NoResources,
        Some(StartFailure::Other) => v1::StartFailure::Other,
    };
    v1::CallResult {
        ending: wire_ending.into(),
        exit_code,
        signal,
        start_failure: start_failure.into(),
        message,
        usage: Some(v1::CallUsage {
            wall_time: duration(usage.wall_time),
            cpu_time: duration(usage.cpu_time),
            max_rss_bytes: int(usage.max_rss),
        }),
        background_processes: usage.background_processes.try_into().unwrap_or(i32::MAX),
        stdout_bytes: int(usage.output_bytes[0]),
        stderr_bytes: int(usage.output_bytes[1]),
        truncated: usage.truncated,
        end_time: Some(end_time.into()),
        denials: self::denials(&denials),
        unlisted_denials: int(denials.unlisted),
        hint,
    }
}

pub fn output(excerpt: Excerpt) -> Option<v1::Output> {
    let cut_at = excerpt.cut_at;
    Some(v1::Output {
        total_bytes: int(excerpt.total),
        truncated: cut_at.is_some(),
        head_bytes: cut_at.unwrap_or(0) as i64,
        data: excerpt.data,
    })
}

fn egress_rules(rules: &EgressRules) -> Option<v1::Egress> {
    Some(v1::Egress {
        allow: rules.allow.iter().map(ToString::to_string).collect(),
        host_ports: rules.host_ports.iter().map(|port| i32::from(*port)).collect(),
        max_connections: Some(int(rules.connections)),
        max_transfer_bytes: Some(int(rules.transfer)),
    })
}

fn secret(Secret { name, scope, .. }: Secret) -> v1::Secret {
    let hosts = scope.hosts.iter().map(ToString::to_string).collect();
    v1::Secret {
        name,
        value: None,
        hosts,
        methods: scope.methods,
        paths: scope.paths,
        headers: scope.headers,
    }
}

pub fn denials(denials: &Denials) -> Vec<v1::Denial> {
    let denial = |denial: &Denial| v1::Denial {
        host: denial.host.to_string(),
        port: denial.port.unwrap_or(0).into(),
        reason: match denial.reason {
            DenialReason::NotAllowed => v1::DenialReason::NotAllowed,
            DenialReason::InternalAddress => v1::DenialReason::InternalAddress,
            DenialReason::NameMismatch => v1::DenialReason::NameMismatch,
            DenialReason::Malformed => v1::DenialReason::Malformed,
            DenialReason::Limit => v1::DenialReason::Limit,
            DenialReason::Unreachable => v1::DenialReason::Unreachable,
            DenialReason::SecretRefused => v1::DenialReason::SecretRefused,
        }
        .into(),
        message: denial.to_string(),
        missing_rule: denial.missing_rule.clone().map(String::from).unwrap_or_default(),
        count: int(denial.count),
    };
    denials.listed.iter().map(denial).collect()
}
