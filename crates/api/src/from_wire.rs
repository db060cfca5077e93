//! Converts protobuf messages to the request types of the gate. It rejects only the values that those types
//! cannot represent, such as a negative size. The gate does the rest of the validation.

use std::collections::BTreeMap;
use std::mem::take;
use std::time::Duration;

use prost::Message;
use sandboxd_proto::v1;

use super::egress;
use sandboxd_gate::{CallRequest, RequestOptions, RunRequest};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::{
    BackendKind, CallDefaults, Command, Digest, Error, Mount, Result, SecretValue, TerminalSize,
};

pub fn required<T>(field: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Error::invalid(field, "it is missing; set it"))
}

pub fn in_range<T: TryFrom<i64>>(field: &str, value: impl Into<i64>, min: i64, max: i64) -> Result<T> {
    let value = value.into();
    let converted = T::try_from(value).ok().filter(|_| (min..=max).contains(&value));
    converted.ok_or_else(|| Error::invalid(field, format!("{value} is out of range; give {min} to {max}")))
}

pub fn offset(field: &str, value: i64) -> Result<u64> {
    value.try_into().map_err(|_| Error::invalid(field, format!("{value} is negative; give 0 or more")))
}

/// Converts an optional count or size, and rejects a negative one. `bounds` is used only for the error
/// message.
pub fn amount(field: &str, value: Option<i64>, bounds: &Bounds<u64>) -> Result<Option<u64>> {
    value
        .map(|value| value.try_into().map_err(|_| Error::invalid(field, bounds.out_of_range_message(value))))
        .transpose()
}

pub fn duration(field: &str, value: Option<prost_types::Duration>) -> Result<Option<Duration>> {
    let negative = |_| Error::invalid(field, "it is negative; give a positive duration");
    value.map(|value| value.try_into().map_err(negative)).transpose()
}

pub fn terminal_size(field: &str, size: v1::TerminalSize) -> Result<TerminalSize> {
    let side = |name, value| in_range(&format!("{field}.{name}"), value, 1, u16::MAX.into());
    Ok(TerminalSize { rows: side("rows", size.rows)?, columns: side("columns", size.columns)? })
}

/// A request's idempotency key, the TTL of that key, and whether the request is a dry run.
pub type WireOptions = (String, Option<prost_types::Duration>, bool);

fn options((key, key_ttl, dry_run): WireOptions, fingerprint: Digest) -> Result<RequestOptions> {
    Ok(RequestOptions { key, key_ttl: duration("key_ttl", key_ttl)?, dry_run, fingerprint })
}

/// Returns the options and the fingerprint of a `CreateRun` request. Fingerprints are stored with keys, so
/// the hashed bytes must be the same in every release. A field that a later release adds does not change
/// those bytes as long as it is unset.
pub fn run_options(request: &v1::CreateRunRequest) -> Result<RequestOptions> {
    let mut hashed = request.clone();
    let wire_options = (take(&mut hashed.idempotency_key), hashed.key_ttl.take(), take(&mut hashed.dry_run));
    (hashed.needs_hold, hashed.dry_run_call) = (false, None);
    // Secret values are left out, so that not even a hash of one is stored.
    hashed.secrets.iter_mut().filter_map(|secret| secret.value.as_mut()).for_each(String::clear);
    options(wire_options, Digest::sha256_parts(&[b"create_run", &hashed.encode_to_vec()]))
}

/// Returns the options and the fingerprint of a command. As in [`run_options`], the hashed bytes must never
/// change.
pub fn call_options(
    run_id: &str,
    command: &v1::Command,
    wire_options: WireOptions,
) -> Result<RequestOptions> {
    options(wire_options, Digest::sha256_parts(&[b"exec", run_id.as_bytes(), &command.encode_to_vec()]))
}

/// Converts a `CreateRun` request. The values of the caller's secrets are returned separately.
pub fn run_request(request: v1::CreateRunRequest) -> Result<(RunRequest, BTreeMap<String, SecretValue>)> {
    let backend = match v1::Backend::try_from(request.backend) {
        Ok(v1::Backend::Unspecified) => None,
        Ok(v1::Backend::Jail) => Some(BackendKind::Jail),
        Ok(v1::Backend::Microvm) => Some(BackendKind::Microvm),
        Err(_) => {
            return Err(Error::invalid(
                "backend",
                format!("this daemon knows no backend {}", request.backend),
            ));
        }
    };
    let mount = |(index, mount): (usize, &v1::Mount)| {
        Mount::new(&mount.source, &mount.target, mount.writable, mount.allow_commits)
            .map_err(|problem| Error::invalid(&format!("mounts[{index}]"), problem))
    };
    let (caps, defaults) = (request.caps.unwrap_or_default(), request.defaults.unwrap_or_default());
    let (secrets, secret_values) = egress::secret_requests(&request.secrets)?;
    let request = RunRequest {
        profile: request.profile,
        backend,
        image: request.image,
        snapshot: request.snapshot,
        cpus: caps.cpus,
        memory: amount("caps.memory_bytes", caps.memory_bytes, &limits::MEMORY)?,
        disk: amount("caps.disk_bytes", caps.disk_bytes, &limits::DISK)?,
        pids: amount("caps.pids", caps.pids, &limits::PIDS)?,
        ttl: duration("ttl", request.ttl)?,
        mounts: request.mounts.iter().enumerate().map(mount).collect::<Result<_>>()?,
        labels: request.labels,
        defaults: CallDefaults { env: defaults.env, user: defaults.user, workdir: defaults.workdir },
        fallback_user: request.fallback_user,
        egress: egress::request(request.egress.unwrap_or_default())?,
        secrets,
    };
    Ok((request, secret_values))
}

pub fn call_request(command: v1::Command) -> Result<CallRequest> {
    Ok(CallRequest {
        timeout: duration("command.timeout", command.timeout)?,
        kill_grace: duration("command.kill_grace", command.kill_grace)?,
        output: amount("command.kept_output_bytes", command.kept_output_bytes, &limits::OUTPUT)?,
        command: Command {
            argv: command.argv,
            env: command.env,
            user: command.user,
            workdir: command.workdir,
            session: command.session,
            stdin: command.stdin,
            open_stdin: command.open_stdin,
            merge_stderr: command.merge_stderr,
            terminal: command.terminal.map(|size| terminal_size("command.terminal", size)).transpose()?,
            kill_background: command.kill_background,
        },
    })
}
