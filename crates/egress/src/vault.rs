//! Supplies the values of one Run's secrets to the broker. An operator's secret is read from the source that
//! the config names. A caller-supplied secret is held in memory, with a copy in the kernel keyring.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::keyring;
use sandboxd_config::{LiveConfig, SecretConfig, SecretSource};
use sandboxd_model::{Error, Host, Reason, Result, RunId, Secret, SecretScope, SecretValue, clip, lock};

/// The ports of a host to which a secret is bound.
#[derive(Clone, Copy, PartialEq)]
pub enum SecretPorts {
    None,
    Some,
    All,
}

pub struct Vault {
    run: RunId,
    secrets: Vec<Secret>,
    config: LiveConfig,
    /// The caller-supplied values, by name. It is `None` once the Run has ended.
    values: Mutex<Option<BTreeMap<String, SecretValue>>>,
}

impl Vault {
    pub fn new(
        run: &RunId,
        secrets: &[Secret],
        config: LiveConfig,
        values: BTreeMap<String, SecretValue>,
    ) -> Self {
        Self { run: run.clone(), secrets: secrets.into(), config, values: Mutex::new(Some(values)) }
    }

    /// Fails if any of the operator's secrets in `secrets` cannot be read.
    pub async fn check(secrets: &[Secret], config: &BTreeMap<String, SecretConfig>) -> Result<()> {
        let operator_secrets = secrets.iter().filter(|secret| !secret.is_caller_supplied);
        for (name, SecretConfig { source, .. }) in
            operator_secrets.filter_map(|secret| config.get_key_value(&secret.name))
        {
            let unavailable = |problem| format!("{name} is unavailable: {problem}; tell the operator");
            read(source).await.map_err(|problem| {
                Error::for_field(Reason::SecretUnavailable, "secrets", unavailable(problem))
            })?;
        }
        Ok(())
    }

    /// Returns the caller-supplied values that an earlier daemon stored in the keyring.
    pub fn load_persisted(run: &RunId, secrets: &[Secret]) -> BTreeMap<String, SecretValue> {
        caller_supplied_names(secrets)
            .filter_map(|name| Some((name.into(), keyring::get(run, name)?)))
            .collect()
    }

    /// Removes a Run's caller-supplied values from the keyring.
    pub fn forget<'a>(run: &RunId, secrets: impl IntoIterator<Item = &'a Secret>) {
        caller_supplied_names(secrets).for_each(|name| keyring::remove(run, name));
    }

    /// Stores the caller-supplied values in the keyring.
    pub fn persist(&self) {
        lock(&self.values).iter().flatten().for_each(|(name, value)| keyring::put(&self.run, name, value));
    }

    pub fn replace(&self, name: &str, value: SecretValue) -> Result<()> {
        if !caller_supplied_names(&self.secrets).any(|known| known == name) {
            let problem = format!(
                "the Run was not created with a value for \"{}\"; name one that it was",
                clip(name, 128)
            );
            return Err(Error::invalid("name", problem));
        }
        let value = value.check_for_broker().map_err(|problem| Error::invalid("value", problem))?;
        if let Some(values) = &mut *lock(&self.values) {
            values.insert(name.into(), value);
        }
        Ok(())
    }

    pub fn close(&self) {
        lock(&self.values).take();
        Self::forget(&self.run, &self.secrets);
    }

    pub fn has_secret_for(&self, host: &Host, port: u16) -> bool {
        !self.matching(|scope| scope.is_bound_to(host, port)).is_empty()
    }

    /// Returns the user besides root whose server on the host's loopback may receive the secret `name`.
    /// Returns `None` for a caller's own secret, which any server on its port may receive.
    pub fn server_uid(&self, name: &str) -> Option<u32> {
        let is_callers = caller_supplied_names(&self.secrets).any(|own| own == name);
        (!is_callers).then(|| self.config.get().secrets.get(name).map_or(0, |secret| secret.server_uid))
    }

    pub fn secret_ports(&self, host: &Host) -> SecretPorts {
        if self.matching(|scope| scope.hosts.iter().any(|rule| rule.matches_host(host))).is_empty() {
            return SecretPorts::None;
        }
        // No rule can name port 0, so only a rule for all ports matches it.
        if self.has_secret_for(host, 0) { SecretPorts::All } else { SecretPorts::Some }
    }

    /// Returns the secrets that are bound to a destination, with their current values. A secret's file is
    /// read each time, so that the operator can rotate it.
    pub async fn values_for(&self, host: &Host, port: u16) -> Vec<(Secret, Option<SecretValue>)> {
        let (bound, mut with_values) = (self.matching(|scope| scope.is_bound_to(host, port)), Vec::new());
        // The gate refuses a Run that binds both a caller's and an operator's secret to one host, but
        // the config may have changed since. In that case the caller's secret gets no value.
        let has_operator_secret = bound.iter().any(|(secret, _)| !secret.is_caller_supplied);
        for (secret, source) in bound {
            let value = match source {
                Some(source) => read(&source).await.ok(),
                None if has_operator_secret => None,
                None => lock(&self.values).as_ref().and_then(|values| values.get(&secret.name).cloned()),
            };
            with_values.push((secret, value));
        }
        with_values
    }

    /// Returns the secrets whose scope passes `is_match`, and the source of each operator's secret. An
    /// operator's secret follows the current config, so narrowing or removing it affects existing Runs too.
    fn matching(&self, is_match: impl Fn(&SecretScope) -> bool) -> Vec<(Secret, Option<SecretSource>)> {
        let config = self.config.get();
        let with_current_scope = |secret: &Secret| {
            let configured = config.secrets.get(&secret.name).filter(|_| !secret.is_caller_supplied);
            let scope = configured.map_or(&secret.scope, |configured| &configured.scope);
            is_match(scope).then(|| {
                (
                    Secret { scope: scope.clone(), ..secret.clone() },
                    configured.map(|configured| configured.source.clone()),
                )
            })
        };
        self.secrets.iter().filter_map(with_current_scope).collect()
    }
}

fn caller_supplied_names<'a>(secrets: impl IntoIterator<Item = &'a Secret>) -> impl Iterator<Item = &'a str> {
    secrets.into_iter().filter(|secret| secret.is_caller_supplied).map(|secret| &secret.name[..])
}

async fn read(source: &SecretSource) -> Result<SecretValue, String> {
    let source = source.clone();
    tokio::task::spawn_blocking(move || source.read()?.check_for_broker())
        .await
        .map_err(|error| error.to_string())?
}
