//! Chooses the name of a server's entry. A server that was imported before, from this client or another, gets
//! the entry that it has. A different server with the same name gets a new entry, such as `notes-2`.

use std::collections::BTreeMap;
use std::path::Path;

use toml::{Table, Value};

use super::entry::Draft;
use super::paths::ImportingUser;
use super::secret::Place;
use crate::cli::mcp::config_file::ConfigFile;
use sandboxd_config::{Config, caller_name};
use sandboxd_mcp::has_logins_or_data;

/// Leaves room for a number within the 64 characters of an entry's name.
const MAX_BASE_LENGTH: usize = 60;

pub enum Naming {
    Existing(String),
    /// The note says why the entry does not have the server's own name.
    New {
        name: String,
        note: Option<String>,
    },
}

/// The value of a variable, a header or a client secret.
#[derive(PartialEq)]
enum Setting {
    Known(String),
    /// The value is in a secret file.
    Secret(Option<String>),
    FromClient,
}

/// Returns the name of the entry for the server that a client calls `key`, unless that name is taken.
pub fn base_name(key: &str) -> String {
    let name = key.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "-");
    let name: String = name.trim_start_matches(['.', '-']).chars().take(MAX_BASE_LENGTH).collect();
    if name.is_empty() { "server".into() } else { name }
}

/// Returns whether `name` is `base`, or `base` with a number.
pub fn is_in_family(name: &str, base: &str) -> bool {
    let number = name.strip_prefix(base).and_then(|rest| rest.strip_prefix('-'));
    name == base || number.is_some_and(|number| number.parse::<u32>().is_ok())
}

pub fn choose(
    base: &str,
    draft: &Draft,
    user: &ImportingUser,
    file: &ConfigFile,
    state_dir: &Path,
) -> Result<Naming, String> {
    let config = file.config()?;
    let is_same = |name: &&String| {
        file.entry(name)
            .is_some_and(|entry| is_for(user, &entry) && is_same_server(draft, &entry, file, &config))
    };
    if let Some(name) = config.mcp.keys().filter(|name| is_in_family(name, base)).find(is_same) {
        return Ok(Naming::Existing(name.clone()));
    }
    let is_free = |name: &String| !config.mcp.contains_key(name) && !has_logins_or_data(state_dir, name);
    let mut names = [base.into()].into_iter().chain((2..).map(|number| format!("{base}-{number}")));
    let name = names.find(is_free).unwrap_or_default();
    let note = (name != base).then(|| match config.mcp.contains_key(base) {
        true => format!("[mcp.{base}] is a different server, or not yours; --replace {base} replaces it"),
        false => format!(
            "an earlier entry named {base} has left logins or data; --replace {base} gives them to this \
             server, and `sandboxd mcp rm {base}` clears the name"
        ),
    });
    Ok(Naming::New { name, note })
}

/// Returns whether the entry is open to the user, and is not another user's.
pub fn is_for(user: &ImportingUser, entry: &Table) -> bool {
    let Some(callers) = entry.get("callers").and_then(Value::as_array) else {
        return user.uid == 0
            || ["secrets", "mounts", "launcher_mounts"].iter().all(|key| !entry.contains_key(*key));
    };
    let mut callers = callers.iter().map(|caller| caller.as_str().map_or(caller.to_string(), Into::into));
    callers.any(|caller| caller == "*" || caller_name(&caller) == Ok(format!("uid:{}", user.uid)))
}

/// Compares everything that the client's config says. Grants and limits that the entry has gained do not
/// make it a different server.
fn is_same_server(draft: &Draft, old: &Table, file: &ConfigFile, config: &Config) -> bool {
    let new: Table = draft.entry.keys().into_iter().map(|(key, value)| (key.into(), value)).collect();
    // Whether npx may ask before it downloads makes no difference to an installed server.
    let command = |entry| strings(entry, "command").filter(|word| !["-y", "--yes"].contains(word));
    // Only a container's mounts are not implied by its command and its variables.
    let has_mount = |mount: &str| strings(old, "mounts").any(|own| own.split(":rw").next() == Some(mount));
    let has_same_mounts = draft.entry.image.is_none() || strings(&new, "mounts").all(has_mount);

    let (mut wanted, existing) = (settings(&new, file, config), settings(old, file, config));
    wanted.extend(draft.client_env.keys().map(|name| (format!("env.{name}"), Setting::FromClient)));
    for credential in &draft.credentials {
        let (key, prefix) = match &credential.place {
            Place::Variable(name) => (format!("env.{name}"), ""),
            Place::Header { name, prefix, .. } => (format!("headers.{}", name.to_lowercase()), &prefix[..]),
            Place::ClientSecret { .. } => ("oauth.client_secret".into(), ""),
        };
        let value =
            credential.value.as_ref().map(|value| Setting::Known(format!("{prefix}{}", value.trim())));
        wanted.insert(key, value.unwrap_or(Setting::FromClient));
    }
    let agree = |pair: (&Setting, &Setting)| match pair {
        (Setting::Known(value), Setting::Secret(stored)) => Some(value) == stored.as_ref(),
        (Setting::FromClient, Setting::Secret(_)) => true,
        (wanted, existing) => wanted == existing,
    };
    command(&new).eq(command(old))
        && ["url", "image", "user", "workdir"].iter().all(|key| new.get(*key) == old.get(*key))
        && has_same_mounts
        && wanted.keys().eq(existing.keys())
        && wanted.values().zip(existing.values()).all(agree)
}

/// Returns an entry's variables, headers and OAuth settings, under keys such as `env.NAME`.
fn settings(entry: &Table, file: &ConfigFile, config: &Config) -> BTreeMap<String, Setting> {
    let mut all = BTreeMap::new();
    let pairs = |key| entry.get(key).and_then(Value::as_table).into_iter().flatten();
    let text = |value: &Value| value.as_str().map_or(value.to_string(), Into::into);
    // These variables come from the user's machine, and not from the client's config.
    let is_added = |name: &str| ["GIT_AUTHOR_", "GIT_COMMITTER_"].iter().any(|start| name.starts_with(start));
    for (name, value) in pairs("env").filter(|(name, _)| *name != "PATH" && !is_added(name)) {
        all.insert(format!("env.{name}"), Setting::Known(text(value)));
    }
    all.extend(strings(entry, "pass_env").map(|name| (format!("env.{name}"), Setting::FromClient)));
    for name in strings(entry, "secrets").filter(|_| !entry.contains_key("url")) {
        let variable = config.secrets.get(name).map_or(name, |secret| &secret.variable);
        all.insert(format!("env.{variable}"), Setting::Secret(file.secret_value(config, name)));
    }
    for (name, value) in pairs("headers") {
        let value = text(value);
        let setting = match value.strip_suffix('}').and_then(|rest| rest.split_once("${")) {
            Some((prefix, secret)) => {
                Setting::Secret(file.secret_value(config, secret).map(|value| format!("{prefix}{value}")))
            }
            None => Setting::Known(value.clone()),
        };
        all.insert(format!("headers.{}", name.to_lowercase()), setting);
    }
    for (name, value) in pairs("oauth") {
        let setting = match &name[..] {
            "client_secret" => Setting::Secret(file.secret_value(config, &text(value))),
            _ => Setting::Known(text(value)),
        };
        all.insert(format!("oauth.{name}"), setting);
    }
    all
}

/// Returns the strings in one of an entry's lists.
pub fn strings<'a>(entry: &'a Table, key: &str) -> impl Iterator<Item = &'a str> + use<'a> {
    entry.get(key).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str)
}
