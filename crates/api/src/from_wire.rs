//! Converts protobuf messages to the request types of the gate. It rejects values that are malformed in
//! themselves, such as a negative size or an egress rule that does not parse. The gate does the rest of the
//! validation, including everything that depends on the caller or the profile.

use std::collections::BTreeMap;
use std::mem::take;
use std::time::Duration;

use prost::Message;
use sandboxd_proto::v1;

use super::run_settings;
use sandboxd_build::Recipe;
use sandboxd_gate::{
    BuildRequest, CallRequest, EgressChange, EgressRequest, RequestOptions, RunRequest, SecretRequest,
    command_fingerprint,
};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::{
    self as model, BackendKind, CallDefaults, Command, Digest, Error, Mount, Result, SecretScope,
    SecretValue, TerminalSize,
};

/// The most entries in each of a secret's lists of hosts, methods, paths and headers.
const MAX_SCOPE_ENTRIES: usize = 64;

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

/// The fields of a request that say how it is carried out. They are not part of its fingerprint.
#[derive(Default)]
pub struct WireOptions {
    /// The idempotency key. It is empty if the request has none.
    pub key: String,
    pub key_ttl: Option<prost_types::Duration>,
    pub dry_run: bool,
    pub wait_for_start: bool,
    pub no_default_timeout: bool,
}

fn options(
    WireOptions { key, key_ttl, dry_run, .. }: WireOptions,
    fingerprint: Digest,
) -> Result<RequestOptions> {
    Ok(RequestOptions { key, key_ttl: duration("key_ttl", key_ttl)?, dry_run, fingerprint })
}

/// Returns the options and the fingerprint of a `CreateRun` request. Fingerprints are stored with keys, so
/// the hashed bytes must be the same in every release. A field that a later release adds does not change
/// those bytes as long as it is unset.
pub fn run_options(request: &v1::CreateRunRequest) -> Result<RequestOptions> {
    let mut hashed = request.clone();
    let wire_options = WireOptions {
        key: take(&mut hashed.idempotency_key),
        key_ttl: hashed.key_ttl.take(),
        dry_run: take(&mut hashed.dry_run),
        ..Default::default()
    };
    (hashed.needs_hold, hashed.dry_run_call) = (false, None);
    // Secret values are left out, so that not even a hash of one is stored.
    hashed.secrets.iter_mut().filter_map(|secret| secret.value.as_mut()).for_each(String::clear);
    options(wire_options, Digest::sha256_parts(&[b"create_run", &hashed.encode_to_vec()]))
}

/// Returns the options and the fingerprint of a command. As in [`run_options`], the hashed bytes must never
/// change.
pub fn call_options(
    run_id: &str,
    encoded_command: &[u8],
    wire_options: WireOptions,
) -> Result<RequestOptions> {
    options(wire_options, command_fingerprint(run_id, encoded_command))
}

/// Converts a `CreateRun` request. The values of the caller's secrets are returned separately.
pub fn run_request(request: v1::CreateRunRequest) -> Result<(RunRequest, BTreeMap<String, SecretValue>)> {
    let system = run_settings::system(&request)?;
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
    let (secrets, secret_values) = secret_requests(&request.secrets)?;
    let request = RunRequest {
        name: request.name,
        profile: request.profile,
        backend,
        image: request.image,
        has_own_image: false,
        is_build_step: false,
        is_offline_step: false,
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
        egress: egress_request(request.egress.unwrap_or_default(), request.omit_profile_egress)?,
        secrets,
        networks: run_settings::networks(request.networks)?,
        volumes: run_settings::volumes(request.volumes)?,
        system,
        pause_at_deadline: request.pause_at_deadline,
    };
    Ok((request, secret_values))
}

pub fn build_request(start: v1::build_image_request::Start) -> Result<BuildRequest> {
    let v1::build_image_request::Start { profile, backend, caps, egress, secrets, .. } = start;
    let (run, secret_values) =
        run_request(v1::CreateRunRequest { profile, backend, caps, egress, secrets, ..Default::default() })?;
    Ok(BuildRequest {
        name: start.name,
        recipe: Recipe {
            dockerfile: start.dockerfile,
            build_args: start.build_args,
            target: start.target,
            skip_triggers: start.skip_triggers,
        },
        run,
        secret_values,
        step_timeout: duration("step_timeout", start.step_timeout)?,
        no_cache: start.no_cache,
        dry_run: start.dry_run,
    })
}

pub fn call_request(command: v1::Command) -> Result<CallRequest> {
    Ok(CallRequest {
        timeout: duration("command.timeout", command.timeout)?,
        kill_grace: duration("command.kill_grace", command.kill_grace)?,
        kept_output_bytes: amount("command.kept_output_bytes", command.kept_output_bytes, &limits::OUTPUT)?,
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
            wait_for_output: command.wait_for_output,
            labels: command.labels,
            ..Command::default()
        },
    })
}

/// Parses each entry of a repeated field that may have at most `max` entries.
pub fn parse_each<T>(
    field: &str,
    texts: &[String],
    max: usize,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Vec<T>> {
    limits::check_count(field, texts.len(), max)?;
    let parse = |(index, text): (usize, &String)| {
        parse(text).map_err(|problem| Error::invalid(&format!("{field}[{index}]"), problem))
    };
    texts.iter().enumerate().map(parse).collect()
}

fn ports(field: &str, numbers: &[i32]) -> Result<Vec<u16>> {
    numbers.iter().map(|number| in_range(field, *number, 1, u16::MAX.into())).collect()
}

fn egress_request(egress: v1::Egress, omit_defaults: bool) -> Result<EgressRequest> {
    Ok(EgressRequest {
        allow: parse_each("egress.allow", &egress.allow, limits::RULES, str::parse)?,
        host_ports: ports("egress.host_ports", &egress.host_ports)?,
        connections: amount("egress.max_connections", egress.max_connections, &limits::CONNECTIONS)?,
        transfer: amount("egress.max_transfer_bytes", egress.max_transfer_bytes, &limits::TRANSFER)?,
        omit_defaults,
    })
}

pub fn egress_change(request: &v1::UpdateEgressRequest) -> Result<EgressChange> {
    Ok(EgressChange {
        remove_all: request.remove_all,
        remove_rules: parse_each("remove_rules", &request.remove_rules, limits::RULES, str::parse)?,
        remove_host_ports: ports("remove_host_ports", &request.remove_host_ports)?,
        add_rules: parse_each("add_rules", &request.add_rules, limits::RULES, str::parse)?,
        add_host_ports: ports("add_host_ports", &request.add_host_ports)?,
    })
}

pub fn secret_value(field: &str, text: &str) -> Result<SecretValue> {
    SecretValue::new(text).map_err(|problem| Error::invalid(field, problem))
}

/// Converts the secrets of a request. Their values are returned separately, because everything else about a
/// secret is stored.
fn secret_requests(secrets: &[v1::Secret]) -> Result<(Vec<SecretRequest>, BTreeMap<String, SecretValue>)> {
    let (mut requests, mut values) = (Vec::new(), BTreeMap::new());
    for (index, secret) in secrets.iter().enumerate() {
        let field = |name| format!("secrets[{index}].{name}");
        let name = model::parse_secret_name(&secret.name)
            .map_err(|problem| Error::invalid(&field("name"), problem))?;
        let scope = SecretScope {
            hosts: parse_each(&field("hosts"), &secret.hosts, MAX_SCOPE_ENTRIES, model::parse_secret_host)?,
            methods: parse_each(&field("methods"), &secret.methods, MAX_SCOPE_ENTRIES, model::parse_method)?,
            paths: parse_each(&field("paths"), &secret.paths, MAX_SCOPE_ENTRIES, model::parse_path_pattern)?,
            headers: parse_each(
                &field("headers"),
                &secret.headers,
                MAX_SCOPE_ENTRIES,
                model::parse_secret_header,
            )?,
        };
        match &secret.value {
            Some(_) if scope.hosts.is_empty() => {
                return Err(Error::invalid(
                    &field("hosts"),
                    "it is empty; name the servers that may be sent the value",
                ));
            }
            Some(value) => {
                let value = SecretValue::new(value).and_then(SecretValue::check_for_broker);
                let invalid = |problem| Error::invalid(&field("value"), format!("for {name}, {problem}"));
                values.insert(name.clone(), value.map_err(invalid)?);
            }
            None if !scope.hosts.is_empty() || !scope.headers.is_empty() || scope.restricts_requests() => {
                return Err(Error::invalid(
                    &field("value"),
                    "it is missing; an operator's secret is given by its name alone",
                ));
            }
            None => {}
        }
        requests.push(SecretRequest { name, own_scope: secret.value.is_some().then_some(scope) });
    }
    Ok((requests, values))
}
