//! Decides which secrets a Run gets, and the variables that come with them.

use std::collections::BTreeMap;

use sandboxd_proto::{BROKER_CERTIFICATE, TRUSTED_CERTIFICATES};

use crate::config::{Profile, SecretConfig};
use crate::model::{Caller, Environment, Error, Reason, Result, Secret, SecretScope, limits};

/// Between them, these reach OpenSSL, curl, git, Go, Ruby, pip, requests and httpx.
const BUNDLE_VARIABLES: [&str; 5] =
    ["SSL_CERT_FILE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "REQUESTS_CA_BUNDLE"];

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
    let operators = |name: &String| Some(Secret::new(name.clone(), known.get(name)?.scope.clone(), false));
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
                    format!("the config has no secret {name}; add it, or give a value and its hosts"),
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
    match secrets.len() <= limits::SECRETS {
        true => Ok(secrets.into_values().collect()),
        false => Err(Error::invalid("secrets", format!("a Run can have {}; drop some", limits::SECRETS))),
    }
}

pub fn add_variables(secrets: &[Secret], env: &mut Environment) -> Result<()> {
    for Secret { name, placeholder, .. } in secrets {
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
