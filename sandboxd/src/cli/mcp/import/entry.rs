//! The `[mcp.NAME]` config entry that `convert` builds for a server, and its rendering as TOML.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::PathBuf;

use toml::{Table, Value};

use super::memory::OldMemory;
use super::secret::{Credential, Secret};
use crate::cli::mcp::config_file::IMPORTED_MARK;
use sandboxd_mcp::StockServer;
use sandboxd_model::Environment;

/// A converted server that has no name yet, and about which the user has not been asked anything.
#[derive(Default)]
pub struct Draft {
    pub entry: ServerEntry,
    /// The values that seem to be secret. They are not in `entry`.
    pub credentials: Vec<Credential>,
    /// The variables whose values only the client knows. They stay in the client's config, and are listed in
    /// the entry's `pass_env`.
    pub client_env: Environment,
    pub stock: Option<StockServer>,
    /// The sources of the mounts that hold the server's data and not its code. It may need to write there.
    pub data_paths: BTreeSet<PathBuf>,
    /// Whether a remote server's URL or headers have a value that the client's config only refers to.
    pub sends_users_values: bool,
    pub old_memory: Option<OldMemory>,
    /// Messages for the user about the conversion.
    pub notes: Vec<String>,
}

/// The settings of an `[mcp.NAME]` entry. Each field is the config key of the same name.
#[derive(Default)]
pub struct ServerEntry {
    pub command: Vec<String>,
    pub url: Option<String>,
    pub callers: Vec<String>,
    pub image: Option<String>,
    pub user: Option<String>,
    pub workdir: Option<String>,
    pub data_dir: Option<String>,
    pub env: Environment,
    pub headers: Environment,
    pub oauth: Table,
    pub launcher_mounts: Vec<String>,
    pub mounts: BTreeSet<String>,
    pub allow: BTreeSet<String>,
    pub host_ports: BTreeSet<u16>,
}

impl ServerEntry {
    /// Returns the keys that have a value, in the order in which they are written.
    pub fn keys(&self) -> Vec<(&'static str, Value)> {
        let list = |items: Vec<&String>| {
            Some(Vec::from_iter(items.into_iter().cloned())).filter(|it| !it.is_empty()).map(Value::from)
        };
        let text = |text: &Option<String>| text.as_deref().map(Value::from);
        let map = |map: &Environment| (!map.is_empty()).then(|| Value::from(map.clone()));
        let keys = [
            ("command", list(self.command.iter().collect())),
            ("url", text(&self.url)),
            ("callers", list(self.callers.iter().collect())),
            ("launcher_mounts", list(self.launcher_mounts.iter().collect())),
            ("mounts", list(self.mounts.iter().collect())),
            ("allow", list(self.allow.iter().collect())),
            (
                "host_ports",
                (!self.host_ports.is_empty())
                    .then(|| Vec::from_iter(self.host_ports.iter().map(|port| u32::from(*port))).into()),
            ),
            ("image", text(&self.image)),
            ("user", text(&self.user)),
            ("workdir", text(&self.workdir)),
            ("data_dir", text(&self.data_dir)),
            ("env", map(&self.env)),
            ("headers", map(&self.headers)),
            ("oauth", (!self.oauth.is_empty()).then(|| self.oauth.clone().into())),
        ];
        keys.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }

    /// Renders the entry, followed by a `[secrets.NAME]` table for each of the server's secrets. `client_env`
    /// has the variables that the client passes to the server.
    pub fn render(&self, server_name: &str, secrets: &[Secret], client_env: &Environment) -> String {
        let lists: [(_, Vec<String>); 2] = [
            ("secrets", secrets.iter().map(|secret| secret.name.clone()).collect()),
            ("pass_env", client_env.keys().cloned().collect()),
        ];
        let lists = lists.into_iter().filter(|(_, list)| !list.is_empty());
        let keys = self.keys().into_iter().chain(lists.map(|(key, list)| (key, list.into())));
        let secrets = secrets.iter().map(|secret| {
            let table = render_table("secrets", &secret.name, secret.to_table());
            table.replacen('\n', &format!("  {IMPORTED_MARK}\n"), 1)
        });
        secrets.fold(render_table("mcp", server_name, keys), |text, secret| format!("{text}\n{secret}"))
    }
}

pub fn program_name(command: &[String]) -> &str {
    command.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default()
}

fn render_table(section: &str, name: &str, keys: impl IntoIterator<Item = (impl Display, Value)>) -> String {
    keys.into_iter().fold(format!("[{section}.{}]\n", toml_edit::Key::new(name)), |text, (key, value)| {
        format!("{text}{key} = {value}\n")
    })
}
