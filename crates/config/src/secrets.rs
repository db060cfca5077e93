//! The `[secrets.NAME]` tables. A table says where a secret's value is and where it may be sent, and never
//! holds the value. The credential broker and `mcp` read the value through [`SecretSource`].

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;

use super::values::{ConfigError, RawValue, read_list, read_optional};
use sandboxd_model::{self as model, MAX_SECRET_BYTES, SecretScope, SecretValue, parse_absolute_path};

/// The settings of one `[secrets.NAME]` table.
#[derive(Clone, Debug)]
pub struct SecretConfig {
    pub source: SecretSource,
    /// The requests that the secret may be sent in.
    pub scope: SecretScope,
    /// The name of the secret's environment variable in a Run.
    pub variable: String,
    /// Whether an MCP server gets the real value instead of a placeholder. An exposed secret has no scope.
    pub is_exposed: bool,
}

/// Where the value of a secret is read from.
#[derive(Clone, Debug)]
pub enum SecretSource {
    File(PathBuf),
    /// A systemd credential, by the name that `LoadCredential=` gives it.
    Credential(String),
}

impl SecretSource {
    pub fn path(&self) -> Result<PathBuf, String> {
        match (self, std::env::var_os("CREDENTIALS_DIRECTORY")) {
            (Self::File(path), _) => Ok(path.clone()),
            (Self::Credential(name), Some(dir)) => Ok(PathBuf::from(dir).join(name)),
            (Self::Credential(name), None) => {
                Err(format!("systemd gave the daemon no credentials; its unit needs LoadCredential={name}"))
            }
        }
    }

    pub fn read(&self) -> Result<SecretValue, String> {
        let (path, mut text) = (self.path()?, String::new());
        check_hidden_from_jails(&path)?;
        // Without O_NONBLOCK, a named pipe at this path would block the daemon.
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path);
        let read = file.and_then(|file| file.take(2 * MAX_SECRET_BYTES as u64).read_to_string(&mut text));
        read.map_err(|error| error.to_string())
            .and_then(|_| SecretValue::new(&text))
            .map_err(|problem| format!("{}: {problem}", path.display()))
    }
}

/// Fails if `path` is a world-readable file under /usr. The `host` image includes the host's /usr, so a jail
/// could read such a file without any mount.
pub fn check_hidden_from_jails(path: &Path) -> Result<(), String> {
    let is_open_to_all = path.metadata().is_ok_and(|file| file.mode() & libc::S_IROTH != 0);
    if is_open_to_all && path.canonicalize().is_ok_and(|real| real.starts_with("/usr")) {
        return Err(format!(
            "every jail can read {}, as part of /usr; move it, or `chmod 600` it",
            path.display()
        ));
    }
    Ok(())
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [secrets.NAME] table")]
pub struct SecretTable {
    file: Option<RawValue>,
    credential: Option<RawValue>,
    variable: Option<RawValue>,
    expose: bool,
    hosts: Vec<RawValue>,
    methods: Option<Vec<RawValue>>,
    paths: Option<Vec<RawValue>>,
    headers: Vec<RawValue>,
}

impl SecretTable {
    pub fn read(&self, name: &Spanned<String>) -> Result<(String, SecretConfig), ConfigError> {
        let refuse = |problem: &str| ConfigError::at(name, "secrets", problem);
        let name = model::parse_secret_name(name.get_ref()).map_err(|problem| refuse(&problem))?;
        let credential =
            |text: &str| match text.is_empty() || text.starts_with('.') || text.contains(['/', '\0']) {
                true => Err("give the name that the unit's LoadCredential= has, and no path".into()),
                false => Ok(SecretSource::Credential(text.into())),
            };
        let source = match (
            read_optional(&self.file, "file", parse_absolute_path)?,
            read_optional(&self.credential, "credential", credential)?,
        ) {
            (Some(path), None) => SecretSource::File(path),
            (None, Some(credential)) => credential,
            _ => return Err(refuse(&format!("{name} needs either `file` or `credential`"))),
        };
        let has_scope = !self.hosts.is_empty()
            || !self.headers.is_empty()
            || self.methods.is_some()
            || self.paths.is_some();
        if self.expose && has_scope {
            return Err(refuse(&format!(
                "{name} is exposed, so `hosts`, `headers`, `methods` and `paths` could not restrict it; drop them"
            )));
        } else if !self.expose && self.hosts.is_empty() {
            return Err(refuse(&format!("{name} needs `hosts`, the servers that it may be sent to")));
        } else if [&self.methods, &self.paths].into_iter().flatten().any(Vec::is_empty) {
            return Err(refuse(&format!(
                "{name} has empty `methods` or `paths`; list some, or leave the key out for any"
            )));
        }
        let scope = SecretScope {
            hosts: read_list(&self.hosts, "hosts", model::parse_secret_host)?,
            methods: read_list(self.methods.as_deref().unwrap_or_default(), "methods", model::parse_method)?,
            paths: read_list(self.paths.as_deref().unwrap_or_default(), "paths", model::parse_path_pattern)?,
            headers: read_list(&self.headers, "headers", model::parse_secret_header)?,
        };
        let variable =
            read_optional(&self.variable, "variable", model::parse_secret_name)?.unwrap_or(name.clone());
        Ok((name, SecretConfig { source, scope, variable, is_exposed: self.expose }))
    }
}
