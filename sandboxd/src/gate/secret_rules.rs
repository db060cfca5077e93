//! Decides which secrets a Run gets, and the variables that come with them.

use std::collections::BTreeMap;

use sandboxd_proto::{BROKER_CERTIFICATE, TRUSTED_CERTIFICATES};

use crate::config::{Profile, SecretConfig};
use crate::model::{Caller, Environment, Error, Reason, Result, Secret, SecretScope, limits};

/// Between them, these reach OpenSSL, curl, git, Go, Ruby, gRPC, pip, requests and httpx.
const BUNDLE_VARIABLES: [&str; 6] = [
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
];

#[derive(Clone, Debug)]
pub struct SecretRequest {
    pub name: String,
    /// Present if the caller gave the value.
    pub own_scope: Option<SecretScope>,
}

/// One that is requested replaces the profile's of the same name.
pub fn approve(
    requested: Vec<SecretRequest>,
    caller: &Caller,
    profile: &Profile,
    known: &BTreeMap<String, SecretConfig>,
) -> Result<Vec<Secret>> {
    let operators = |name: &String| {
        let brokered = known.get(name).filter(|secret| !secret.is_exposed)?;
        Some(Secret::new(name.clone(), brokered.scope.clone(), false))
    };
    let mut secrets = BTreeMap::new();
    for (index, SecretRequest { name, own_scope }) in requested.into_iter().enumerate() {
        let field = format!("secrets[{index}]");
        let secret = match own_scope {
            Some(scope) => Secret::new(name, scope, true),
            // Whether there is such a secret is no business of this caller's.
            None if !caller.is_admin && !profile.max_secrets.contains(&name) => {
                let problem =
                    format!("the profile does not grant {name}; ask the operator to add it to max.secrets");
                return Err(Error::about(Reason::AboveProfileMax, &field, problem));
            }
            None => operators(&name).ok_or_else(|| {
                Error::invalid(
                    &field,
                    format!(
                        "the config has no secret {name} with hosts; add it, or give a value and its hosts"
                    ),
                )
            })?,
        };
        if let Some(twin) = secrets.insert(secret.name.clone(), secret) {
            return Err(Error::invalid(&field, format!("two secrets are named {}; drop one", twin.name)));
        }
    }
    for secret in profile.secrets.iter().filter_map(operators) {
        secrets.entry(secret.name.clone()).or_insert(secret);
    }
    if secrets.len() > limits::SECRETS {
        return Err(Error::invalid("secrets", format!("a Run can have {}; drop some", limits::SECRETS)));
    }
    let secrets: Vec<_> = secrets.into_values().collect();
    keep_apart(&secrets).map(|()| secrets)
}

/// A caller could set its own value to a guess at the operator's, and see whether the mask finds it in an echo.
fn keep_apart(secrets: &[Secret]) -> Result<()> {
    let hosts = |is_callers| {
        let secrets = secrets.iter().filter(move |secret| secret.is_callers == is_callers);
        secrets.flat_map(|secret| secret.scope.hosts.iter().map(|host| (&secret.name, host)))
    };
    for (own, host) in hosts(true) {
        if let Some((other, _)) = hosts(false).find(|(_, other)| other.shares_a_host_with(host)) {
            let problem = format!(
                "{own} is for {host}, and so is the operator's {other}; one host cannot have both kinds"
            );
            return Err(Error::invalid("secrets", problem));
        }
    }
    Ok(())
}

pub fn add_variables(
    secrets: &[Secret],
    known: &BTreeMap<String, SecretConfig>,
    env: &mut Environment,
) -> Result<()> {
    for Secret { name, placeholder, is_callers, .. } in secrets {
        let name = known.get(name).filter(|_| !is_callers).map_or(name, |secret| &secret.variable);
        if env.insert(name.clone(), placeholder.clone()).is_some() {
            return Err(Error::invalid(
                "defaults.env",
                format!("{name} is a secret's name too; drop one of them"),
            ));
        }
    }
    let trust = BUNDLE_VARIABLES.map(|name| (name, TRUSTED_CERTIFICATES));
    for (name, path) in
        trust.into_iter().chain([("NODE_EXTRA_CA_CERTS", BROKER_CERTIFICATE)]).filter(|_| !secrets.is_empty())
    {
        env.entry(name.into()).or_insert(path.into());
    }
    Ok(())
}
