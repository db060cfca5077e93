//! Decides, from the flags or by asking the user, how to handle a value that looks like a credential, and
//! builds its `[secrets.NAME]` table.

use std::path::PathBuf;

use toml::{Table, Value};

use super::ImportArgs;
use super::entry::Draft;
use crate::cli::credentials;
use crate::cli::mcp::ask;
use crate::cli::mcp::config_file::ConfigFile;
use sandboxd_model::{SecretScope, SecretValue};

/// A value in a client's config that seems to be secret.
pub struct Credential {
    pub place: Place,
    /// The value, or `None` if only the client knows it.
    pub value: Option<String>,
    /// The text that the client's config has.
    pub original: String,
}

/// Where a credential is used. `host` is the host to which it is sent.
pub enum Place {
    Variable(String),
    /// The header's value is `prefix` followed by the credential.
    Header {
        name: String,
        prefix: String,
        host: String,
    },
    ClientSecret {
        host: String,
    },
}

/// How a server gets to use a secret.
enum Handling {
    /// Only the daemon has the value, which it puts in requests to these hosts.
    Broker(Vec<String>),
    /// The server gets the real value.
    Expose,
}

/// A secret to add to sandboxd's config.
pub struct Secret {
    /// The secret's name in the config.
    pub name: String,
    /// The file in which the value will be stored.
    pub file: PathBuf,
    pub credential: Credential,
    handling: Handling,
    /// The importing user, whose server on the loopback may be sent the secret.
    uid: u32,
}

/// Turns the draft's credentials into secrets, and makes its entry refer to them. A variable that the user
/// calls plain moves to the entry's `env`, or stays with the client.
pub fn make_secrets(
    args: &ImportArgs,
    uid: u32,
    server: &str,
    draft: &mut Draft,
    file: &ConfigFile,
) -> Result<Vec<Secret>, String> {
    let (config, folder, mut secrets) = (file.config()?, file.secrets_dir(), Vec::<Secret>::new());
    for credential in std::mem::take(&mut draft.credentials) {
        let stem = credential.place.secret_name(server);
        let handling = match &credential.place {
            Place::Header { host, .. } => Handling::Broker(vec![host.clone()]),
            Place::ClientSecret { host } => {
                Handling::Broker(args.hosts_for(&stem).map_or(vec![host.clone()], split_list))
            }
            Place::Variable(variable) => {
                let value = credential.value.as_ref().unwrap_or(&credential.original);
                let Some(handling) = choose_handling(args, server, variable, value)? else {
                    let env =
                        if credential.value.is_some() { &mut draft.entry.env } else { &mut draft.client_env };
                    env.insert(variable.clone(), value.clone());
                    continue;
                };
                handling
            }
        };
        if let Some(Err(problem)) = credential.value.as_deref().map(SecretValue::new) {
            return Err(format!("the value of {stem} is not usable: {problem}"));
        }
        // Two servers may use the same variable for different tokens, so fall back to a name that includes
        // the server, and then to numbers.
        let qualified = format!("{stem}_{}", identifier(server));
        let numbered = (2..).map(|number| format!("{qualified}_{number}"));
        let is_free = |name: &String| {
            !config.secrets.contains_key(name)
                && secrets.iter().all(|secret| secret.name != *name)
                && folder.join(name).symlink_metadata().is_err()
        };
        let name = [stem, qualified.clone()].into_iter().chain(numbered).find(is_free).unwrap_or_default();

        match (&credential.place, &handling) {
            (Place::Variable(_), Handling::Broker(hosts)) => {
                draft.entry.host_ports.extend(hosts.iter().filter_map(|host| loopback_port(host)));
                draft.entry.allow.extend(hosts.iter().filter(|host| loopback_port(host).is_none()).cloned());
            }
            (Place::Variable(_), Handling::Expose) => {}
            (Place::Header { name: header, prefix, .. }, _) => {
                draft.entry.headers.insert(header.clone(), format!("{prefix}${{{name}}}"));
            }
            (Place::ClientSecret { .. }, _) => {
                _ = draft.entry.oauth.insert("client_secret".into(), name[..].into())
            }
        }
        let secret = Secret { file: folder.join(&name), name, credential, handling, uid };
        draft.notes.push(secret.note());
        secrets.push(secret);
    }
    Ok(secrets)
}

/// Decides how to handle a variable that looks like a credential. Returns `None` if the user says that it is
/// not a secret.
fn choose_handling(
    args: &ImportArgs,
    server: &str,
    variable: &str,
    value: &str,
) -> Result<Option<Handling>, String> {
    let can_broker = credentials::can_be_brokered(value);
    let answer = if let Some(hosts) = args.hosts_for(variable) {
        hosts.into()
    } else if args.expose.iter().any(|name| name == variable) {
        "expose".into()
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
    let (words, other_flags) = (split_list(&answer), format!("--expose {variable} or --plain {variable}"));
    match &words[..] {
        [word] if word == "plain" => Ok(None),
        [word] if word == "expose" => Ok(Some(Handling::Expose)),
        _ if !can_broker => Err(format!(
            "{variable} is not a bare token, so no placeholder can stand in for it; give {other_flags}"
        )),
        [] => {
            Err(format!("the hosts for {variable} are unknown; give --hosts {variable}=HOST, {other_flags}"))
        }
        _ => Ok(Some(Handling::Broker(words))),
    }
}

pub fn split_list(text: &str) -> Vec<String> {
    text.split([',', ' ']).filter(|word| !word.is_empty()).map(Into::into).collect()
}

fn loopback_port(host: &str) -> Option<u16> {
    ["localhost:", "127.0.0.1:", "[::1]:"].iter().find_map(|start| host.strip_prefix(start))?.parse().ok()
}

fn identifier(text: &str) -> String {
    text.replace(|c: char| !c.is_ascii_alphanumeric(), "_")
}

impl Place {
    /// Returns the name that the secret gets if no other secret has it.
    fn secret_name(&self, server: &str) -> String {
        let purpose = match self {
            Self::Variable(variable) => return variable.clone(),
            Self::Header { name, .. } if name.eq_ignore_ascii_case("authorization") => "token",
            Self::Header { name, .. } => name,
            Self::ClientSecret { .. } => "client_secret",
        };
        // A secret's name cannot start with a digit.
        let start = if server.starts_with(|c: char| c.is_ascii_digit()) { "MCP_" } else { "" };
        identifier(&format!("{start}{server}_{purpose}")).to_ascii_uppercase()
    }
}

impl Secret {
    pub fn to_table(&self) -> Table {
        let file = ("file", Value::from(self.file.to_string_lossy().into_owned()));
        let handling = match &self.handling {
            Handling::Broker(hosts) => ("hosts", hosts.clone().into()),
            Handling::Expose => ("expose", true.into()),
        };
        let place = match &self.credential.place {
            Place::Variable(variable) if *variable != self.name => Some(("variable", variable[..].into())),
            Place::Header { name, .. } if !SecretScope::default().has_header(&name.to_ascii_lowercase()) => {
                Some(("headers", vec![&name[..]].into()))
            }
            _ => None,
        };
        let is_local = match &self.handling {
            Handling::Broker(hosts) => hosts.iter().any(|host| loopback_port(host).is_some()),
            Handling::Expose => false,
        };
        let server_user = is_local.then(|| ("server_user", self.uid.into()));
        [file, handling]
            .into_iter()
            .chain(place)
            .chain(server_user)
            .map(|(key, value)| (key.into(), value))
            .collect()
    }

    /// Returns a message that tells the user where the value is stored, and what is left to do.
    fn note(&self) -> String {
        let file = self.file.display();
        let what = match &self.credential.place {
            Place::Variable(variable) => variable.clone(),
            Place::Header { name, .. } => format!("the value of its header {name}"),
            Place::ClientSecret { .. } => "its client secret".into(),
        };
        let Some(value) = &self.credential.value else {
            return format!("only its client knows {what}, so {file} is empty");
        };
        match (&self.handling, SecretValue::new(value).and_then(SecretValue::check_for_broker)) {
            (Handling::Broker(hosts), Ok(_)) => format!("{what} is now in {file}, for {}", hosts.join(", ")),
            (Handling::Broker(_), Err(problem)) => {
                format!("{what} is now in {file}, but the server cannot start with it: {problem}")
            }
            (Handling::Expose, _) => {
                format!("{what} is now in {file}; add where it is used to `allow` or `host_ports`")
            }
        }
    }
}
