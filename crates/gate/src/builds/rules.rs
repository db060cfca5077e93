//! Decides the caps and the timeout of a build's steps, which builds share cached steps, and how a failed
//! step is described. These are pure functions.

use std::time::Duration;

use serde_json::json;

use crate::fields::within_max;
use crate::run_rules::RunRequest;
use sandboxd_config::Policy;
use sandboxd_host::HostSize;
use sandboxd_model::units::{GIB, MIB, format_duration, format_size};
use sandboxd_model::{CallResult, Caller, Caps, Ending, Result, RunSpec, limits};

// A profile's defaults suit small commands, and are too low for package managers and compilers.
const MEMORY: u64 = 4 * GIB;
const DISK: u64 = 16 * GIB;
const PIDS: u64 = 4096;
const TIMEOUT: Duration = Duration::from_secs(3600);

/// Returns the time limit of each step. `spec` has the profile's default and maximum.
pub fn step_timeout(requested: Option<Duration>, caller: &Caller, spec: &RunSpec) -> Result<Duration> {
    let timeout = requested.unwrap_or(TIMEOUT.min(spec.max.timeout).max(spec.granted.timeout));
    within_max("step_timeout", timeout, &limits::TIMEOUT, spec.max.timeout, caller)
}

/// Returns the caps of a step. `least` has the caps that `request` names, and otherwise the profile's
/// defaults. Those defaults are raised as far as `has_room` allows.
pub fn step_caps(
    request: &RunRequest,
    (least, max): (Caps, Caps),
    host: HostSize,
    has_room: impl Fn(Caps) -> bool,
) -> Caps {
    let largest = |wanted: u64, least: u64, with_size: &dyn Fn(u64) -> Caps| {
        let sizes = std::iter::successors(Some(wanted), |size| Some(size / 2)).map(|size| size / MIB * MIB);
        // Twice the size must fit, so that a step leaves as much for others as it takes.
        sizes.take_while(|size| *size > least).find(|size| has_room(with_size(2 * size))).unwrap_or(least)
    };
    let memory = MEMORY.min(host.memory / 2).min(max.memory);
    let cpus = f64::from(host.cpus).min(limits::MICROVM_CPUS).min(max.cpus);
    Caps {
        cpus: request.cpus.unwrap_or(cpus.max(least.cpus)),
        memory: request
            .memory
            .unwrap_or_else(|| largest(memory, least.memory, &|memory| Caps { memory, ..least })),
        disk: request
            .disk
            .unwrap_or_else(|| largest(DISK.min(max.disk), least.disk, &|disk| Caps { disk, ..least })),
        pids: request.pids.unwrap_or(PIDS.min(max.pids).max(least.pids)),
    }
}

/// Describes what a step with this spec can reach, apart from its image.
pub fn access(spec: &RunSpec) -> String {
    let mut allow = Vec::from_iter(spec.granted.egress.allow.iter().map(ToString::to_string));
    allow.sort();
    let secrets =
        spec.secrets.iter().map(|secret| json!([secret.name, secret.scope, secret.is_caller_supplied]));
    let (host_ports, secrets) = (&spec.granted.egress.host_ports, Vec::from_iter(secrets));
    json!([spec.profile, spec.backend, spec.allow_32_bit, allow, host_ports, secrets]).to_string()
}

/// Returns a text that is equal for two builds of a tenant only if each may use the other's cached steps.
///
/// A cached step needs no secret and is not shown to the policy. So if either could give one caller a result
/// that another cannot get, the scope names the caller.
pub fn cache_scope(caller: &Caller, spec: &RunSpec, policy: Option<&Policy>) -> String {
    let is_personal = policy.is_some() || spec.secrets.iter().any(|secret| secret.is_caller_supplied);
    let identity = is_personal.then_some((&caller.name, &caller.scopes));
    json!([access(spec), caller.is_admin, identity, policy.map(|policy| policy.digest)]).to_string()
}

/// Says how a step's command failed, as a phrase that follows the instruction.
pub fn describe_failure(result: &CallResult, caps: &Caps, timeout: Duration) -> String {
    let mut text = match result.ending {
        Ending::Exited(status) => format!("exited with status {status}"),
        Ending::OutOfMemory => format!(
            "ran out of memory at its cap of {}; give a larger `--memory` (`caps.memory_bytes` in the API)",
            format_size(caps.memory)
        ),
        Ending::TimedOut if result.usage.wall_time >= timeout => format!(
            "timed out after {}; give a longer `--timeout` (`step_timeout` in the API)",
            format_duration(timeout)
        ),
        // The message of any other ending names its cause, and ends with the hint.
        _ => {
            let for_calls = r#"pass a shell line as ["sh", "-c", LINE]"#;
            let for_steps = "that the image has it; RUN's shell form needs a shell, and `scratch` has none";
            return format!("failed. {}", result.message.trim_end_matches('.').replace(for_calls, for_steps));
        }
    };
    if let Some(denial) = result.denials.listed.first() {
        text += &format!(". Meanwhile sandboxd {}", denial.with_advice());
    }
    if !result.hint.is_empty() {
        text += &format!(". {}", result.hint.trim_end_matches('.'));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEAST: Caps = Caps { cpus: 1.0, memory: 512 * MIB, disk: GIB, pids: 256 };
    const MAX: Caps = Caps { cpus: 16.0, memory: 16 * GIB, disk: 64 * GIB, pids: 4096 };
    const HOST: HostSize = HostSize { cpus: 4, memory: 32 * GIB };

    #[test]
    fn a_steps_caps_are_generous_within_the_profile_and_the_room_that_is_left() {
        let caps = |max, disk_room| {
            step_caps(&RunRequest::default(), (LEAST, max), HOST, |caps| caps.disk <= disk_room)
        };
        assert_eq!(caps(MAX, u64::MAX), Caps { cpus: 4.0, memory: MEMORY, disk: DISK, pids: PIDS });
        assert_eq!(caps(MAX, 9 * GIB), Caps { disk: 4 * GIB, ..caps(MAX, u64::MAX) });
        assert_eq!(caps(MAX, GIB).disk, LEAST.disk);
        assert_eq!(caps(LEAST, u64::MAX), LEAST);
    }

    #[test]
    fn a_cap_that_the_request_names_is_kept() {
        let request =
            RunRequest { memory: Some(LEAST.memory), pids: Some(LEAST.pids), ..RunRequest::default() };
        let caps = step_caps(&request, (LEAST, MAX), HOST, |_| true);
        assert_eq!((caps.memory, caps.pids), (LEAST.memory, LEAST.pids));
    }
}
