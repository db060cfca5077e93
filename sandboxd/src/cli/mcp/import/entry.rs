//! The `[mcp.NAME]` config entry that `convert` builds for a server, and its rendering as TOML.

use std::collections::BTreeSet;
use std::fmt::Display;

use toml::{Table, Value};

use super::secret::Secret;
use sandboxd_model::Environment;

/// The settings of an `[mcp.NAME]` entry. Each field is the config key of the same name.
#[derive(Default)]
pub struct ServerEntry {
    pub command: Vec<String>,
    pub callers: Vec<String>,
    pub image: Option<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub env: Environment,
    pub launcher_mounts: Vec<String>,
    pub mounts: BTreeSet<String>,
}

impl ServerEntry {
    /// Renders the entry, followed by a `[secrets.NAME]` table for each of the server's secrets. `client_env`
    /// has the variables that the client passes to the server.
    pub fn render(self, server_name: &str, secrets: &[Secret], client_env: &Environment) -> String {
        let hosts: BTreeSet<_> = secrets.iter().flat_map(Secret::hosts).cloned().collect();
        let lists: [(_, Vec<String>); 7] = [
            ("command", self.command),
            ("callers", self.callers),
            ("launcher_mounts", self.launcher_mounts),
            ("mounts", self.mounts.into_iter().collect()),
            ("allow", hosts.into_iter().collect()),
            ("secrets", secrets.iter().map(|secret| secret.name.clone()).collect()),
            ("pass_env", client_env.keys().cloned().collect()),
        ];
        let env = Table::from_iter(self.env.into_iter().map(|(name, value)| (name, value.into())));
        let values = lists
            .into_iter()
            .filter(|(_, list)| !list.is_empty())
            .map(|(key, list)| (key, Value::from(list)));
        let texts = [("image", self.image), ("user", self.user), ("workdir", self.workdir)];
        let values = values
            .chain(texts.into_iter().filter_map(|(key, text)| Some((key, text?.into()))))
            .chain((!env.is_empty()).then(|| ("env", env.into())));
        let secrets = secrets.iter().map(|secret| render_table("secrets", &secret.name, secret.to_table()));
        secrets.fold(render_table("mcp", server_name, values), |text, secret| format!("{text}\n{secret}"))
    }
}

fn render_table(section: &str, name: &str, keys: impl IntoIterator<Item = (impl Display, Value)>) -> String {
    keys.into_iter().fold(format!("[{section}.{}]\n", quote_key(name)), |text, (key, value)| {
        format!("{text}{key} = {value}\n")
    })
}

fn quote_key(name: &str) -> String {
    let is_bare = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_bare { name.into() } else { Value::from(name).to_string() }
}
