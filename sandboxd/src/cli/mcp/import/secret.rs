//! Decides, from the flags or by asking the user, how to handle a variable that looks like a credential, and
//! builds its `[secrets.NAME]` table. `convert` calls this for each such variable.

use std::path::{Path, PathBuf};

use toml::{Table, Value};

use super::ImportArgs;
use crate::cli::credentials;
use crate::cli::mcp::ask;
use sandboxd_config::Config;
use sandboxd_model::SecretValue;

/// How a server gets to use a secret.
pub enum Handling {
    /// The server gets a placeholder, which the daemon replaces with the real value in requests to these
    /// hosts.
    Broker(Vec<String>),
    /// The server gets the real value.
    Expose,
}

/// A secret to add to sandboxd's config.
pub struct Secret {
    /// The secret's name in the config.
    pub name: String,
    /// The environment variable from which the server reads the secret.
    pub variable: String,
    /// The file in which the value will be stored.
    pub file: PathBuf,
    /// The value, or `None` if only the client knows it.
    pub value: Option<String>,
    pub handling: Handling,
}

/// Decides how to handle a variable that looks like a credential. Returns `None` if the user says that it is
/// not a secret. The error is a clause that completes "not converted, because ...".
pub fn choose_handling(
    args: &ImportArgs,
    server: &str,
    variable: &str,
    value: &str,
) -> Result<Option<Handling>, String> {
    let can_broker = credentials::can_be_brokered(value);
    let answer = if let Some((_, hosts)) = args.hosts.iter().rfind(|(name, _)| name == variable) {
        hosts.clone()
    } else if args.expose.iter().any(|name| name == variable) {
        "expose".into()
    } else if args.plain.iter().any(|name| name == variable) {
        "plain".into()
    } else {
        let question = match can_broker {
            true => format!("which hosts may be sent {variable}? Name them, or say"),
            false => format!("no placeholder can stand in for {variable}. Say"),
        };
        ask(&format!(
            "{server}: {question} `expose` to hand it over as it is, or `plain` if it is no secret:"
        ))
        .map_err(|error| error.to_string())?
    };
    let words: Vec<_> = answer.split([',', ' ']).filter(|word| !word.is_empty()).collect();
    let other_flags = format!("--expose {variable} or --plain {variable}");
    match words[..] {
        ["plain"] => Ok(None),
        ["expose"] => Ok(Some(Handling::Expose)),
        _ if !can_broker => Err(format!(
            "{variable} is not a bare token, so no placeholder can stand in for it; give {other_flags}"
        )),
        [] => {
            Err(format!("the hosts for {variable} are unknown; give --hosts {variable}=HOST, {other_flags}"))
        }
        _ => Ok(Some(Handling::Broker(words.into_iter().map(Into::into).collect()))),
    }
}

impl Secret {
    /// Creates a secret with a name that is not yet used in `config` or in the secrets `folder`.
    pub fn new(
        server: &str,
        variable: String,
        value: Option<String>,
        handling: Handling,
        (config, folder): (&Config, &Path),
    ) -> Result<Self, String> {
        value
            .as_deref()
            .map(SecretValue::new)
            .transpose()
            .map_err(|problem| format!("the value of {variable} is not usable: {problem}"))?;
        // Two servers may use the same variable for different tokens, so fall back to a name that includes
        // the server.
        let qualified_name = format!("{variable}_{}", server.replace(['-', '.'], "_"));
        let is_free = |name: &String| {
            !config.secrets.contains_key(name) && folder.join(name).symlink_metadata().is_err()
        };
        let name = [variable.clone(), qualified_name]
            .into_iter()
            .find(is_free)
            .ok_or(format!("there are secrets for {variable} already"))?;
        Ok(Self { file: folder.join(&name), name, variable, value, handling })
    }

    pub fn hosts(&self) -> &[String] {
        match &self.handling {
            Handling::Broker(hosts) => hosts,
            Handling::Expose => &[],
        }
    }

    pub fn to_table(&self) -> Table {
        let file = ("file", Value::from(self.file.to_string_lossy().into_owned()));
        let variable = (self.name != self.variable).then(|| ("variable", Value::from(&self.variable[..])));
        let handling = match &self.handling {
            Handling::Broker(hosts) => ("hosts", hosts.clone().into()),
            Handling::Expose => ("expose", true.into()),
        };
        [file, handling].into_iter().chain(variable).map(|(key, value)| (key.into(), value)).collect()
    }

    /// Returns a message that tells the user where the value is stored, and what is left to do.
    pub fn note(&self) -> String {
        let (variable, file) = (&self.variable, self.file.display());
        match (&self.value, &self.handling) {
            (None, _) => {
                format!("only its client knows {variable}; put the value in {file} before you start it")
            }
            (Some(value), Handling::Broker(_)) => {
                match SecretValue::new(value).and_then(SecretValue::check_for_broker) {
                    Ok(_) => format!("{variable} is now in {file}"),
                    Err(problem) => {
                        format!("{variable} is now in {file}, but the server cannot start with it: {problem}")
                    }
                }
            }
            (_, Handling::Expose) => {
                format!("{variable} is now in {file}; add where it is used to `allow` or `host_ports`")
            }
        }
    }
}
