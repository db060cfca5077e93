//! Decides where a Run may connect, by checking the requested egress rules against the profile's maximum.
//! These are pure functions, which `run_rules` applies to a new Run and `runs` applies to a change.

use super::fields::within_max;
use sandboxd_model::{Caller, EgressRules, Error, Reason, Result, Rule, limits};

/// The egress that a request asks for. Its rules and ports are added to the profile's defaults.
#[derive(Clone, Debug, Default)]
pub struct EgressRequest {
    pub allow: Vec<Rule>,
    pub host_ports: Vec<u16>,
    pub connections: Option<u64>,
    pub transfer: Option<u64>,
    /// Whether the Run gets none of the profile's default rules and host ports.
    pub omit_defaults: bool,
}

/// A change to a live Run's egress. The fields are applied in order. Approvals are bound to this type's JSON,
/// so the names of the fields must not change.
#[derive(Clone, Debug, serde::Serialize)]
pub struct EgressChange {
    pub remove_all: bool,
    pub remove_rules: Vec<Rule>,
    pub remove_host_ports: Vec<u16>,
    pub add_rules: Vec<Rule>,
    pub add_host_ports: Vec<u16>,
}

/// Returns the egress rules of a new Run.
pub fn validate(
    request: EgressRequest,
    caller: &Caller,
    defaults: &EgressRules,
    max: &EgressRules,
) -> Result<EgressRules> {
    let (connections, transfer) =
        (request.connections.unwrap_or(defaults.connections), request.transfer.unwrap_or(defaults.transfer));
    let mut rules = EgressRules {
        connections: within_max(
            "egress.max_connections",
            connections,
            &limits::CONNECTIONS,
            max.connections,
            caller,
        )?,
        transfer: within_max("egress.max_transfer_bytes", transfer, &limits::TRANSFER, max.transfer, caller)?,
        ..defaults.clone()
    };
    if request.omit_defaults {
        remove_all(&mut rules);
    }
    add_rules("egress.allow", request.allow, &mut rules, caller, max)?;
    add_host_ports("egress.host_ports", request.host_ports, &mut rules, caller, max)?;
    Ok(rules)
}

/// Returns `rules` with the change applied.
pub fn validate_change(
    change: EgressChange,
    caller: &Caller,
    mut rules: EgressRules,
    max: &EgressRules,
) -> Result<EgressRules> {
    // Removing something that is absent is an error. Otherwise a typo would leave a destination open that the
    // caller believes to be closed.
    if let Some(absent) = change.remove_rules.iter().find(|rule| !rules.allow.contains(rule)) {
        return Err(Error::invalid(
            "remove_rules",
            format!("the Run has no rule \"{absent}\"; name one as the Run shows it"),
        ));
    } else if let Some(absent) = change.remove_host_ports.iter().find(|port| !rules.host_ports.contains(port))
    {
        return Err(Error::invalid("remove_host_ports", format!("the Run has no host port {absent}")));
    }
    rules.allow.retain(|rule| !change.remove_all && !change.remove_rules.contains(rule));
    rules.host_ports.retain(|port| !change.remove_all && !change.remove_host_ports.contains(port));
    add_rules("add_rules", change.add_rules, &mut rules, caller, max)?;
    add_host_ports("add_host_ports", change.add_host_ports, &mut rules, caller, max)?;
    Ok(rules)
}

/// Leaves `rules` with no destination.
pub fn remove_all(rules: &mut EgressRules) {
    rules.allow.clear();
    rules.host_ports.clear();
}

fn add_rules(
    field: &str,
    new: Vec<Rule>,
    rules: &mut EgressRules,
    caller: &Caller,
    max: &EgressRules,
) -> Result<()> {
    for (index, rule) in new.into_iter().enumerate() {
        if !caller.is_admin && !rule.is_within(&max.allow) {
            let problem =
                format!("the profile does not grant \"{rule}\"; ask the operator to add it to max.allow");
            return Err(Error::for_field(Reason::AboveProfileMax, &format!("{field}[{index}]"), problem));
        }
        rules.add(rule);
        if rules.allow.len() > limits::RULES {
            return Err(Error::invalid(
                field,
                format!("a Run can have {} rules; use wildcards or ranges", limits::RULES),
            ));
        }
    }
    Ok(())
}

fn add_host_ports(
    field: &str,
    new: Vec<u16>,
    rules: &mut EgressRules,
    caller: &Caller,
    max: &EgressRules,
) -> Result<()> {
    if let Some(port) = new.iter().find(|port| !caller.is_admin && !max.host_ports.contains(port)) {
        let problem =
            format!("the profile does not grant port {port}; ask the operator to add it to max.host_ports");
        return Err(Error::for_field(Reason::AboveProfileMax, field, problem));
    }
    rules.host_ports.extend(new);
    match rules.host_ports.len() <= limits::HOST_PORTS {
        true => Ok(()),
        false => Err(Error::invalid(field, format!("a Run can have {}; drop some", limits::HOST_PORTS))),
    }
}
