//! Classifies the daemon's errors, and turns errors into messages for the user.
//!
//! The daemon's messages name fields of the API. The user has typed flags, so the messages are changed to
//! name those.

use std::error::Error;
use std::iter;

use anyhow::anyhow;
use tonic::{Code, Status};
use tonic_types::StatusExt;

/// Maps the API fields that the daemon's errors can name to the flags, arguments and environment variables
/// that set them. The fields are written without subscripts, so `secrets.hosts` covers `secrets[0].hosts[1]`.
pub const FLAG_FOR_FIELD: &[(&str, &str)] = &[
    ("action", "--action"),
    ("add_host_ports", "--host-port"),
    ("add_rules", "--allow"),
    ("after", "--after"),
    ("after_seq", "--after-seq"),
    ("approval_id", "ID"),
    ("backend", "--backend"),
    ("build_args", "--build-arg"),
    ("call_id", "CALL"),
    ("caller", "--caller"),
    ("caps.cpus", "--cpus"),
    ("caps.disk_bytes", "--disk"),
    ("caps.memory_bytes", "--memory"),
    ("caps.pids", "--pids"),
    ("code", "the code"),
    ("command.argv", "COMMAND"),
    ("command.env", "--env"),
    ("command.labels", "--label"),
    ("command.open_stdin", "--interactive"),
    ("command.session", "--session"),
    ("command.terminal", "--tty"),
    ("command.terminal.columns", "--tty"),
    ("command.terminal.rows", "--tty"),
    ("command.timeout", "--timeout"),
    ("command.user", "--user"),
    ("command.workdir", "--workdir"),
    ("comment", "--comment"),
    ("context_id", "CONTEXT"),
    ("defaults.env", "--env"),
    ("defaults.user", "--user"),
    ("defaults.workdir", "--workdir"),
    ("egress.allow", "--allow"),
    ("egress.host_ports", "--host-port"),
    ("egress.max_connections", "--connections"),
    ("egress.max_transfer_bytes", "--transfer"),
    ("env", "--env"),
    ("extra_hosts", "--add-host"),
    ("head", "--head"),
    ("hostname", "--hostname"),
    ("idempotency_key", "--key"),
    ("image", "--image"),
    ("labels", "--label"),
    ("language", "--language"),
    ("launch.command", "COMMAND"),
    ("launch.env", "--env"),
    ("launch.server", "NAME"),
    ("location.path", "path"),
    ("location.root_permissions", "--root-permissions"),
    ("location.user", "--user"),
    ("mounts", "--mount"),
    ("name", "NAME"),
    ("networks", "--network"),
    ("networks.aliases", "--alias"),
    ("networks.name", "--network"),
    ("new_path", "NEW_PATH"),
    ("notice", "--notice"),
    ("outcome", "--outcome"),
    ("owner", "--owner"),
    ("pause_at_deadline", "--pause-at-deadline"),
    ("profile", "--profile"),
    ("remove_host_ports", "--revoke-host-port"),
    ("remove_rules", "--revoke"),
    ("run_id", "RUN"),
    ("secrets", "--secret"),
    ("secrets.headers", "--secret-header"),
    ("secrets.hosts", "--secret"),
    ("secrets.name", "--secret"),
    ("secrets.value", "--secret"),
    ("server", "NAME"),
    ("since_time", "--since"),
    ("snapshot", "--snapshot"),
    ("step", "SANDBOXD_STEP"),
    ("step_timeout", "--timeout"),
    ("stop_deadline", "--stop-deadline"),
    ("target", "--target"),
    ("tenant", "--tenant"),
    ("timeout", "--timeout"),
    ("tmpfs", "--tmpfs"),
    ("tmpfs.mode", "--tmpfs"),
    ("tmpfs.size_bytes", "--tmpfs"),
    ("tmpfs.target", "--tmpfs"),
    ("trace_id", "--trace"),
    ("ttl", "--ttl"),
    ("ulimits", "--ulimit"),
    ("ulimits.hard", "--ulimit"),
    ("ulimits.name", "--ulimit"),
    ("ulimits.soft", "--ulimit"),
    ("volumes", "--volume"),
    ("volumes.name", "--volume"),
    ("volumes.size_bytes", "--volume"),
    ("volumes.target", "--volume"),
    ("workdir", "--workdir"),
];

/// Returns the stable reason code of an error from the daemon, such as `RUN_NOT_FOUND`. An error without a
/// reason code comes from the connection and not from the daemon.
pub fn error_reason(status: &Status) -> Option<String> {
    status.get_details_error_info().map(|info| info.reason)
}

/// Returns whether the connection broke, or the daemon ended an open request because the caller's credentials
/// were no longer valid. A retry may succeed in both cases, because each request reads the token file again.
pub fn is_interruption(status: &Status) -> bool {
    status.get_details_error_info().is_none_or(|info| info.metadata.contains_key("interrupted"))
}

/// Returns the API field that an error from the daemon is about, and what is wrong with that field.
fn field_and_problem(status: &Status) -> Option<(String, &str)> {
    let field = status.get_details_bad_request()?.field_violations.into_iter().next()?.field;
    let problem = status.message().strip_prefix(field.as_str())?.strip_prefix(": ")?;
    Some((field, problem))
}

/// Names `flag` in an error that is about one of `fields`. This is for the fields that `FLAG_FOR_FIELD`
/// cannot map, because other requests have fields with the same names that `flag` does not set.
pub fn with_flag(status: Status, fields: &[&str], flag: &str) -> anyhow::Error {
    let about_flag = field_and_problem(&status).filter(|(field, _)| fields.contains(&field.as_str()));
    about_flag.map(|(_, problem)| anyhow!("{flag}: {problem}")).unwrap_or_else(|| status.into())
}

/// Returns the flag that sets `field`. For a key of a map, the flag is followed by that key.
fn flag_for(field: &str) -> Option<String> {
    let find = |path: &str| FLAG_FOR_FIELD.iter().find(|(known, _)| *known == path).map(|(_, flag)| *flag);
    // A map's key is the user's own text, which may contain brackets.
    if let Some((map, key)) = field.strip_suffix(']').and_then(|rest| rest.split_once('['))
        && let Some(flag @ ("--env" | "--label" | "--build-arg" | "--add-host")) = find(map)
    {
        return Some(format!("{flag} {key}"));
    }
    find(&field.split(['[', ']']).step_by(2).collect::<String>()).map(String::from)
}

/// Formats an error from the daemon for the user. If the message starts with an API field that has a flag,
/// the flag's name replaces the field's. A message that says what was not found needs neither name.
pub fn describe_status(status: &Status) -> String {
    if iter::successors(status.source(), |error| (*error).source())
        .any(|error| error.downcast_ref().is_some_and(hyper::Error::is_timeout))
    {
        return "the daemon has stopped answering; check its log, or restart it".into();
    } else if error_reason(status).is_none() {
        return format!("the connection to the daemon failed: {}", status.message());
    }
    match field_and_problem(status) {
        Some((_, problem)) if status.code() == Code::NotFound => problem.into(),
        Some((field, problem)) => format!("{}: {problem}", flag_for(&field).unwrap_or(field)),
        None => status.message().into(),
    }
}

/// Formats an error and its causes as one line for the user.
pub fn describe_error(error: &anyhow::Error) -> String {
    let mut parts = Vec::new();
    for cause in error.chain() {
        if let Some(status) = cause.downcast_ref::<Status>() {
            parts.push(describe_status(status));
            break;
        }
        parts.push(cause.to_string());
    }
    parts.join(": ")
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use tonic_types::ErrorDetails;

    use super::*;

    fn field_error(code: Code, field: &str, problem: &str) -> Status {
        let message = format!("{field}: {problem}");
        let mut details =
            ErrorDetails::with_error_info("SOME_REASON", "sandboxd", HashMap::<String, String>::new());
        details.add_bad_request_violation(field, &message);
        Status::with_error_details(code, message, details)
    }

    #[test]
    fn a_message_names_the_flag_that_set_its_field() {
        for (field, expected) in [
            ("caps.cpus", "--cpus"),
            ("mounts[2]", "--mount"),
            ("secrets[0]", "--secret"),
            ("secrets[0].hosts[10]", "--secret"),
            ("secrets[1].headers[0]", "--secret-header"),
            ("command.env[A]", "--env A"),
            ("labels[a]: [b]", "--label a]: [b"),
            ("run_id", "RUN"),
            ("page_token", "page_token"),
        ] {
            let status = field_error(Code::InvalidArgument, field, "it is wrong: very");
            assert_eq!(describe_status(&status), format!("{expected}: it is wrong: very"));
        }
    }

    #[test]
    fn a_message_about_something_missing_has_no_prefix() {
        let status = field_error(Code::NotFound, "run_id", "there is no Run \"x\"");
        assert_eq!(describe_status(&status), "there is no Run \"x\"");
    }
}
