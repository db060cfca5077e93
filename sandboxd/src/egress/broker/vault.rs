//! The values of one Run's secrets.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::keyring;
use crate::config::{SecretConfig, SecretSource};
use crate::model::{Error, Host, Reason, Result, RunId, Secret, SecretValue, clip, lock};

pub struct Vault {
    run: RunId,
    /// With the source of each that is the operator's, unless the config no longer has it.
    secrets: Vec<(Secret, Option<SecretSource>)>,
    /// The caller's. Absent once the Run has ended.
    values: Mutex<Option<BTreeMap<String, SecretValue>>>,
}

impl Vault {
    /// An operator's secret goes by the config as it is now, so that narrowing or removing it reaches older Runs.
    pub fn new(
        run: &RunId,
        secrets: &[Secret],
        config: &BTreeMap<String, SecretConfig>,
        values: BTreeMap<String, SecretValue>,
    ) -> Self {
        let with_source = |secret: &Secret| match config.get(&secret.name).filter(|_| !secret.is_callers) {
            Some(now) => (Secret { scope: now.scope.clone(), ..secret.clone() }, Some(now.source.clone())),
            None => (secret.clone(), None),
        };
        Self {
            run: run.clone(),
            secrets: secrets.iter().map(with_source).collect(),
            values: Mutex::new(Some(values)),
        }
    }

    /// Fails if one of the operator's cannot be read.
    pub async fn check(secrets: &[Secret], config: &BTreeMap<String, SecretConfig>) -> Result<()> {
        let operators = secrets.iter().filter(|secret| !secret.is_callers);
        for (name, SecretConfig { source, .. }) in
            operators.filter_map(|secret| config.get_key_value(&secret.name))
        {
            let unavailable = |problem| format!("{name} is unavailable: {problem}; tell the operator");
            read(source).await.map_err(|problem| {
                Error::about(Reason::SecretUnavailable, "secrets", unavailable(problem))
            })?;
        }
        Ok(())
    }

    /// The caller's values that an earlier daemon kept.
    pub fn recall(run: &RunId, secrets: &[Secret]) -> BTreeMap<String, SecretValue> {
        callers(secrets).filter_map(|name| Some((name.into(), keyring::get(run, name)?))).collect()
    }

    pub fn forget<'a>(run: &RunId, secrets: impl IntoIterator<Item = &'a Secret>) {
        callers(secrets).for_each(|name| keyring::remove(run, name));
    }

    pub fn keep(&self) {
        lock(&self.values).iter().flatten().for_each(|(name, value)| keyring::put(&self.run, name, value));
    }

    pub fn replace(&self, name: &str, value: SecretValue) -> Result<()> {
        if !callers(self.all()).any(|own| own == name) {
            let problem = format!(
                "the Run was not created with a value for \"{}\"; name one that it was",
                clip(name, 128)
            );
            return Err(Error::invalid("name", problem));
        }
        if let Some(values) = &mut *lock(&self.values) {
            values.insert(name.into(), value);
        }
        Ok(())
    }

    pub fn close(&self) {
        lock(&self.values).take();
        Self::forget(&self.run, self.all());
    }

    pub fn binds(&self, host: &Host, port: u16) -> bool {
        self.all().any(|secret| secret.scope.binds(host, port))
    }

    /// With their values as they are now. A file is read each time, so that it can be rotated.
    pub async fn bound_to(&self, host: &Host, port: u16) -> Vec<(&Secret, Option<SecretValue>)> {
        let mut bound = Vec::new();
        // The gate refuses this, but the config may have changed since.
        let has_operators = self.all().any(|secret| !secret.is_callers && secret.scope.binds(host, port));
        for (secret, source) in &self.secrets {
            let value = match source {
                _ if !secret.scope.binds(host, port) => continue,
                Some(source) => read(source).await.ok(),
                None if has_operators => None,
                None => lock(&self.values).as_ref().and_then(|values| values.get(&secret.name).cloned()),
            };
            bound.push((secret, value));
        }
        bound
    }

    fn all(&self) -> impl Iterator<Item = &Secret> {
        self.secrets.iter().map(|(secret, _)| secret)
    }
}

fn callers<'a>(secrets: impl IntoIterator<Item = &'a Secret>) -> impl Iterator<Item = &'a str> {
    secrets.into_iter().filter(|secret| secret.is_callers).map(|secret| &secret.name[..])
}

async fn read(source: &SecretSource) -> Result<SecretValue, String> {
    let source = source.clone();
    tokio::task::spawn_blocking(move || source.read()).await.map_err(|error| error.to_string())?
}
