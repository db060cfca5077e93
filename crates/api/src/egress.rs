//! Converts egress rules, secrets and denials between their protobuf messages and the domain types.

use std::collections::BTreeMap;

use sandboxd_proto::v1;

use super::from_wire::{amount, in_range};
use super::to_wire::int;
use sandboxd_gate::{EgressChange, EgressRequest, SecretRequest};
use sandboxd_model::{
    self as model, DenialReason, Denials, EgressRules, Error, Result, Secret, SecretScope, SecretValue,
    limits,
};

/// The most entries in each of a secret's lists of hosts, methods, paths and headers.
const MAX_SCOPE_ENTRIES: usize = 64;

/// Parses each entry of a repeated field that may have at most `max` entries.
fn parse_each<T>(
    field: &str,
    texts: &[String],
    max: usize,
    parse: fn(&str) -> Result<T, String>,
) -> Result<Vec<T>> {
    if texts.len() > max {
        return Err(Error::invalid(field, format!("it has {} entries, and the limit is {max}", texts.len())));
    }
    let parse = |(index, text): (usize, &String)| {
        parse(text).map_err(|problem| Error::invalid(&format!("{field}[{index}]"), problem))
    };
    texts.iter().enumerate().map(parse).collect()
}

fn ports(field: &str, numbers: &[i32]) -> Result<Vec<u16>> {
    numbers.iter().map(|number| in_range(field, *number, 1, u16::MAX.into())).collect()
}

pub fn request(egress: v1::Egress) -> Result<EgressRequest> {
    Ok(EgressRequest {
        allow: parse_each("egress.allow", &egress.allow, limits::RULES, str::parse)?,
        host_ports: ports("egress.host_ports", &egress.host_ports)?,
        connections: amount("egress.max_connections", egress.max_connections, &limits::CONNECTIONS)?,
        transfer: amount("egress.max_transfer_bytes", egress.max_transfer_bytes, &limits::TRANSFER)?,
    })
}

pub fn change(request: &v1::UpdateEgressRequest) -> Result<EgressChange> {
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
pub fn secret_requests(
    secrets: &[v1::Secret],
) -> Result<(Vec<SecretRequest>, BTreeMap<String, SecretValue>)> {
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
                values
                    .insert(name.clone(), value.map_err(|problem| Error::invalid(&field("value"), problem))?);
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

pub fn rules(rules: &EgressRules) -> Option<v1::Egress> {
    Some(v1::Egress {
        allow: rules.allow.iter().map(ToString::to_string).collect(),
        host_ports: rules.host_ports.iter().map(|port| i32::from(*port)).collect(),
        max_connections: Some(int(rules.connections)),
        max_transfer_bytes: Some(int(rules.transfer)),
    })
}

pub fn secret(Secret { name, scope, .. }: Secret) -> v1::Secret {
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
    let denial = |denial: &model::Denial| v1::Denial {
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
