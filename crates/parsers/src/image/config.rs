//! Converts between the settings in an OCI or Docker image config and an [`ImageConfig`].
//!
//! Any field of a config may be missing or null.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::bad_image;
use sandboxd_model::{CallDefaults, Digest, Healthcheck, ImageConfig, Result, parse_absolute_path};

pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
/// The limit on the total size of an image's environment, user, working directory, entrypoint and command.
/// The first three are copied into each Run's record.
const MAX_PROCESS_BYTES: usize = 128 << 10;
/// The limit on the total size of all the other settings, such as labels.
const MAX_OTHER_BYTES: usize = 1 << 20;

/// The object `config` in an image's config.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Settings {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
    labels: Option<BTreeMap<String, Option<String>>>,
    exposed_ports: Option<BTreeMap<String, IgnoredAny>>,
    volumes: Option<BTreeMap<String, IgnoredAny>>,
    stop_signal: Option<String>,
    healthcheck: Option<HealthcheckSettings>,
    shell: Option<Vec<String>>,
    on_build: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct HealthcheckSettings {
    test: Option<Vec<String>>,
    interval: Option<i64>,
    timeout: Option<i64>,
    start_period: Option<i64>,
    start_interval: Option<i64>,
    retries: Option<i64>,
}

impl Settings {
    /// Checks that a process can be started with these settings, and that they are within the limits.
    pub fn check(self, author: String) -> Result<ImageConfig> {
        let [env, entrypoint, cmd, shell, on_build] =
            [self.env, self.entrypoint, self.cmd, self.shell, self.on_build].map(Option::unwrap_or_default);
        let [user, workdir, stop_signal] =
            [self.user, self.working_dir, self.stop_signal].map(Option::unwrap_or_default);
        let [exposed_ports, volumes] = [self.exposed_ports, self.volumes]
            .map(|set| BTreeSet::from_iter(set.unwrap_or_default().into_keys()));
        let labels = self.labels.into_iter().flatten().map(|(name, value)| (name, value.unwrap_or_default()));
        let (labels, healthcheck) = (BTreeMap::from_iter(labels), self.healthcheck.map(Healthcheck::from));

        let of_process = || env.iter().chain(&entrypoint).chain(&cmd).chain([&user, &workdir]);
        let others = (labels.keys().chain(labels.values()).chain([&author, &stop_signal]))
            .chain(exposed_ports.iter().chain(&volumes).chain(&shell).chain(&on_build))
            .chain(healthcheck.iter().flat_map(|healthcheck| &healthcheck.test));
        if total_bytes(of_process()) > MAX_PROCESS_BYTES {
            return Err(bad_image("its environment and command are over 128KiB"));
        } else if total_bytes(others) > MAX_OTHER_BYTES {
            return Err(bad_image("its labels, volumes and other settings are over 1MiB"));
        } else if of_process().chain(&volumes).chain(&shell).any(|text| text.contains('\0')) {
            return Err(bad_image("its config has a NUL in it"));
        }
        let workdir = match &workdir[..] {
            "" => String::new(),
            given => parse_absolute_path(&format!("/{given}"))
                .map_err(|problem| bad_image(format!("its working directory {problem}")))?
                .to_string_lossy()
                .into(),
        };
        let pairs = env.iter().filter_map(|pair| pair.split_once('=')).filter(|(name, _)| !name.is_empty());
        let env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Ok(ImageConfig {
            defaults: CallDefaults { env, user, workdir },
            entrypoint,
            cmd,
            author,
            labels,
            exposed_ports,
            volumes,
            stop_signal,
            healthcheck,
            shell,
            on_build,
        })
    }
}

/// Returns the size of `texts`, with what a pointer and a final NUL add to each.
fn total_bytes<'a>(texts: impl Iterator<Item = &'a String>) -> usize {
    texts.map(|text| text.len() + 9).sum()
}

impl From<HealthcheckSettings> for Healthcheck {
    fn from(given: HealthcheckSettings) -> Self {
        let [interval, timeout, start_period, start_interval, retries] =
            [given.interval, given.timeout, given.start_period, given.start_interval, given.retries]
                .map(|number| number.unwrap_or(0).max(0) as u64);
        let (test, retries) = (given.test.unwrap_or_default(), retries.try_into().unwrap_or(u32::MAX));
        Self { test, interval, timeout, start_period, start_interval, retries }
    }
}

/// Returns the OCI config of an image for this host, with these settings and one layer.
pub fn to_oci(config: &ImageConfig, diff_id: Digest) -> Value {
    let set = |names: &BTreeSet<String>| Value::from_iter(names.iter().map(|name| (name.clone(), json!({}))));
    let CallDefaults { env, user, workdir } = &config.defaults;
    without_empty_fields(json!({
        "architecture": ARCHITECTURE,
        "os": "linux",
        "author": config.author,
        "config": without_empty_fields(json!({
            "Env": Vec::from_iter(env.iter().map(|(name, value)| format!("{name}={value}"))),
            "User": user,
            "WorkingDir": workdir,
            "Entrypoint": config.entrypoint,
            "Cmd": config.cmd,
            "Labels": config.labels,
            "ExposedPorts": set(&config.exposed_ports),
            "Volumes": set(&config.volumes),
            "StopSignal": config.stop_signal,
            "Healthcheck": without_empty_fields(json!(config.healthcheck)),
            "Shell": config.shell,
            "OnBuild": config.on_build,
        })),
        "rootfs": { "type": "layers", "diff_ids": [diff_id.to_oci_string()] },
        "history": [{ "created_by": "sandboxd image export" }],
    }))
}

/// Removes those fields of an object that Docker would leave out.
fn without_empty_fields(mut value: Value) -> Value {
    let empty = [Value::Null, json!(0), json!(""), json!([]), json!({})];
    if let Some(object) = value.as_object_mut() {
        object.retain(|name, field| name == "config" || !empty.contains(field));
    }
    value
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(settings: Value) -> Result<Value> {
        let config = Settings::deserialize(settings).unwrap().check(String::new())?;
        Ok(to_oci(&config, Digest::default())["config"].take())
    }

    #[test]
    fn every_setting_is_written_as_it_was_read() {
        let settings = json!({
            "Env": ["A=1=2", "B="], "User": "app", "WorkingDir": "/app", "Entrypoint": ["a"], "Cmd": ["b"],
            "Labels": {"c": "d"}, "ExposedPorts": {"80/tcp": {}}, "Volumes": {"/data": {}}, "StopSignal": "9",
            "Healthcheck": {"Test": ["CMD", "e"], "Interval": 5, "Retries": 3}, "Shell": ["f"], "OnBuild": ["RUN g"],
        });
        assert_eq!(round_trip(settings.clone()).unwrap(), settings);
    }

    #[test]
    fn null_counts_as_empty_and_large_labels_are_refused() {
        let nulls =
            json!({"Env": null, "Labels": {"a": null}, "Volumes": null, "Healthcheck": {"Test": null}});
        assert_eq!(round_trip(nulls).unwrap(), json!({"Labels": {"a": ""}}));
        assert!(round_trip(json!({"Labels": {"a": "b".repeat(MAX_OTHER_BYTES)}})).is_err());
    }
}
