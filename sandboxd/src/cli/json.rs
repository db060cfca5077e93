//! Converts API messages to the JSON that `--json` and the `inspect` commands print.
//!
//! Programs parse this output, so keys may be added but never renamed or removed.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use sandboxd_proto::v1;
use serde_json::{Value, json};

/// Converts a protobuf enum value's name for output. For example, `ENDING_TIMED_OUT` becomes `timed_out`.
pub fn enum_name(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_lowercase()
}

pub fn time(timestamp: Option<prost_types::Timestamp>) -> Option<String> {
    Some(humantime::format_rfc3339_millis(SystemTime::try_from(timestamp?).ok()?).to_string())
}

fn seconds(duration: Option<prost_types::Duration>) -> Option<f64> {
    Some(Duration::try_from(duration?).ok()?.as_secs_f64())
}

fn denials(denials: &[v1::Denial]) -> Value {
    let denial = |denial: &v1::Denial| {
        json!({
            "host": denial.host,
            "port": Some(denial.port).filter(|port| *port != 0),
            "reason": enum_name(denial.reason().as_str_name(), "DENIAL_REASON_"),
            "message": denial.message,
            "missing_rule": Some(&denial.missing_rule).filter(|rule| !rule.is_empty()),
            "count": denial.count,
        })
    };
    denials.iter().map(denial).collect()
}

pub fn call(call: &v1::Call) -> Value {
    let result = call.result.as_ref();
    let usage = result.and_then(|result| result.usage);
    let start_failure =
        result.map(v1::CallResult::start_failure).filter(|failure| *failure != v1::StartFailure::Unspecified);
    json!({
        "run_id": call.run_id,
        "call_id": call.id,
        "argv": call.argv,
        "pid": Some(call.pid).filter(|pid| *pid != 0),
        "labels": call.labels,
        "no_new_privs": call.no_new_privs,
        "start_time": time(call.start_time),
        "ending": result.map(|result| enum_name(result.ending().as_str_name(), "ENDING_")),
        "exit_code": result.and_then(|result| result.exit_code),
        "signal": result.and_then(|result| result.signal),
        "start_failure": start_failure.map(|failure| enum_name(failure.as_str_name(), "START_FAILURE_")),
        "message": result.map(|result| &result.message),
        "hint": result.map(|result| &result.hint).filter(|hint| !hint.is_empty()),
        "background_processes": result.map(|result| result.background_processes),
        "stdout_bytes": result.map(|result| result.stdout_bytes),
        "stderr_bytes": result.map(|result| result.stderr_bytes),
        "denials": result.map(|result| denials(&result.denials)),
        "unlisted_denials": result.map(|result| result.unlisted_denials),
        "usage": usage.map(|usage| json!({
            "wall_seconds": seconds(usage.wall_time),
            "cpu_seconds": seconds(usage.cpu_time),
            "max_rss_bytes": usage.max_rss_bytes,
        })),
    })
}

/// Converts a call together with its stdout and stderr.
pub fn call_with_output(response: &v1::WaitCallResponse) -> Value {
    let mut object = call(&response.call.clone().unwrap_or_default());
    let mut truncated = false;
    for (name, output) in [("stdout", &response.stdout), ("stderr", &response.stderr)] {
        let output = output.clone().unwrap_or_default();
        truncated |= output.truncated;
        object[name] = String::from_utf8_lossy(&output.data).into();
        // A JSON string holds only valid Unicode, so other output is also given in base64 to lose no bytes.
        if str::from_utf8(&output.data).is_err() {
            object[format!("{name}_base64")] = BASE64_STANDARD.encode(&output.data).into();
        }
    }
    object["truncated"] = truncated.into();
    object
}

pub fn image(image: &v1::Image) -> Value {
    let defaults = image.defaults.clone().unwrap_or_default();
    json!({
        "name": image.name,
        "digest": image.digest,
        "size_bytes": image.size_bytes,
        "create_time": time(image.create_time),
        "pulled": image.pulled,
        "users": image.users,
        "env": defaults.env,
        "user": defaults.user,
        "workdir": defaults.workdir,
        "entrypoint": image.entrypoint,
        "cmd": image.cmd,
        "tenant": image.tenant,
        "labels": image.labels,
        "exposed_ports": image.exposed_ports,
        "volumes": image.volumes,
        "healthcheck": image.healthcheck.as_ref().map(|check| json!({
            "test": check.test,
            "interval_seconds": seconds(check.interval),
            "timeout_seconds": seconds(check.timeout),
            "start_period_seconds": seconds(check.start_period),
            "start_interval_seconds": seconds(check.start_interval),
            "retries": check.retries,
        })),
    })
}

pub fn snapshot(snapshot: &v1::Snapshot) -> Value {
    json!({
        "name": snapshot.name,
        "owner": snapshot.owner,
        "owner_login": snapshot.owner_login,
        "run_id": snapshot.run_id,
        "profile": snapshot.profile,
        "backend": enum_name(snapshot.backend().as_str_name(), "BACKEND_"),
        "image": snapshot.image,
        "caps": snapshot.caps.map(caps),
        "size_bytes": snapshot.size_bytes,
        "create_time": time(snapshot.create_time),
        "expire_time": time(snapshot.expire_time),
    })
}

pub fn mcp_server(server: &v1::McpServer) -> Value {
    json!({
        "name": server.name,
        "command": server.command,
        "pass_env": server.pass_env,
        "require_env": server.require_env,
        "needs_install": server.needs_install,
        "pinned": server.pinned,
        "url": Some(&server.url).filter(|url| !url.is_empty()),
        "login": match server.login_state() {
            v1::McpLoginState::Unspecified => None,
            v1::McpLoginState::Required => Some("required"),
            v1::McpLoginState::LoggedIn => Some("logged_in"),
            v1::McpLoginState::NeedsScopes => Some("needs_scopes"),
        },
    })
}

fn caps(caps: v1::Caps) -> Value {
    json!({
        "cpus": caps.cpus,
        "memory_bytes": caps.memory_bytes,
        "disk_bytes": caps.disk_bytes,
        "pids": caps.pids,
    })
}

fn tmpfs(tmpfs: &v1::Tmpfs) -> Value {
    json!({"target": tmpfs.target, "size_bytes": tmpfs.size_bytes, "mode": tmpfs.mode})
}

fn volume(v1::Volume { name, target, read_only, size_bytes }: &v1::Volume) -> Value {
    json!({"name": name, "target": target, "read_only": read_only, "size_bytes": size_bytes})
}

fn ulimit(ulimit: &v1::Ulimit) -> Value {
    json!({"name": ulimit.name, "soft": ulimit.soft, "hard": ulimit.hard})
}

fn network(network: &v1::NetworkMembership) -> Value {
    json!({"name": network.name, "aliases": network.aliases, "address": network.address})
}

fn enforcement(enforcement: &v1::Enforcement) -> Value {
    json!({
        "namespaces": enforcement.namespaces,
        "landlock_abi": enforcement.landlock_abi,
        "seccomp": enforcement.seccomp,
        "no_new_privs": enforcement.no_new_privs,
        "root_allowed": enforcement.root_allowed,
        "root_capabilities": enforcement.root_capabilities,
        "cgroups": enforcement.cgroups,
        "host_uid_base": enforcement.host_uid_base,
        "caveats": enforcement.caveats,
        "guest_kernel": enforcement.guest_kernel,
        "read_only_root": enforcement.read_only_root,
        "exposed_secrets": enforcement.exposed_secrets,
        "allow_32_bit": enforcement.allow_32_bit,
    })
}

pub fn run(run: &v1::Run) -> Value {
    let mount = |mount: &v1::Mount| {
        json!({
            "source": mount.source,
            "target": mount.target,
            "writable": mount.writable,
            "allow_commits": mount.allow_commits,
        })
    };
    json!({
        "id": run.id,
        "name": run.name,
        "owner": run.owner,
        "owner_login": run.owner_login,
        "tenant": run.tenant,
        "state": enum_name(run.state().as_str_name(), "RUN_STATE_"),
        "profile": run.profile,
        "backend": enum_name(run.backend().as_str_name(), "BACKEND_"),
        "image": run.image,
        "image_digest": run.image_digest,
        "snapshot": run.snapshot,
        "labels": run.labels,
        "mcp_server": run.mcp_server,
        "create_time": time(run.create_time),
        "expire_time": time(run.expire_time),
        "pause_at_deadline": run.pause_at_deadline,
        "remaining_ttl_seconds": seconds(run.remaining_ttl),
        "end_time": time(run.end_time),
        "end_cause": run.end_time.map(|_| enum_name(run.end_cause().as_str_name(), "END_CAUSE_")),
        "end_reason": run.end_time.map(|_| &run.end_reason),
        "caps": run.caps.map(caps),
        "usage": run.usage.as_ref().map(|usage| json!({
            "cpu_seconds": seconds(usage.cpu_time),
            "memory_bytes": usage.memory_bytes,
            "disk_bytes": usage.disk_bytes,
            "pids": usage.pids,
            "oom_kills": usage.oom_kills,
            "refused_processes": usage.refused_processes,
            "disk_was_full": usage.disk_was_full,
            "connections": usage.connections,
            "transferred_bytes": usage.transferred_bytes,
            "denials": denials(&usage.denials),
        })),
        "mounts": run.mounts.iter().map(mount).collect::<Value>(),
        "tmpfs": run.tmpfs.iter().map(tmpfs).collect::<Value>(),
        "volumes": run.volumes.iter().map(volume).collect::<Value>(),
        "ulimits": run.ulimits.iter().map(ulimit).collect::<Value>(),
        "networks": run.networks.iter().map(network).collect::<Value>(),
        "hostname": run.hostname,
        "extra_hosts": run.extra_hosts,
        "egress": run.egress.as_ref().map(|egress| json!({
            "allow": egress.allow,
            "host_ports": egress.host_ports,
            "max_connections": egress.max_connections,
            "max_transfer_bytes": egress.max_transfer_bytes,
        })),
        "secrets": run.secrets.iter().map(|secret| json!({
            "name": secret.name,
            "hosts": secret.hosts,
            "methods": secret.methods,
            "paths": secret.paths,
            "headers": secret.headers,
        })).collect::<Value>(),
        "defaults": run.defaults.as_ref().map(|defaults| json!({
            "env": defaults.env,
            "user": defaults.user,
            "workdir": defaults.workdir,
        })),
        "enforcement": run.enforcement.as_ref().map(enforcement),
    })
}
