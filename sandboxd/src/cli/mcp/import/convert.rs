//! Turns one server of a client's into an entry, its secrets, and what the client must still set.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use sandboxd_proto::BASE_PATH;
use toml::{Table, Value};

use super::client_config::StdioServer;
use super::paths::Person;
use super::{ImportArgs, tokens};
use crate::cli::mcp::ask;
use crate::config::Config;
use crate::mcp::Package;
use crate::model::{Environment, SecretValue};

/// They fetch a package at each start, and `mcp install` does not know them.
const OTHER_FETCHERS: [&str; 7] = ["bunx", "deno", "npm", "pipx", "pnpm", "uv", "yarn"];

pub struct Converter<'a> {
    pub args: &'a ImportArgs,
    pub person: Person,
    pub secrets_dir: PathBuf,
}

#[derive(Default)]
pub struct Converted {
    pub name: String,
    pub toml: String,
    pub secret_files: Vec<(PathBuf, String)>,
    /// What the client fills in, and `pass_env` lets through.
    pub client_env: Environment,
    pub needs_install: bool,
    pub notes: Vec<String>,
}

/// The lists and tables of an entry, as they grow.
#[derive(Default)]
struct Draft {
    env: Environment,
    launcher_mounts: Vec<String>,
    mounts: BTreeSet<String>,
    allow: BTreeSet<String>,
    secrets: Vec<String>,
}

impl Converter<'_> {
    /// The error is a clause that follows "because".
    pub fn convert(&self, key: &str, server: StdioServer, known: &Config) -> Result<Converted, String> {
        let name = key.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "-");
        let name = name.trim_start_matches(['.', '-']).to_owned();
        let cwd = server
            .cwd
            .map(|cwd| self.expand(&cwd).ok_or("only its client can fill in its cwd"))
            .transpose()?;
        let command = self.command(&server.command, cwd.as_deref())?;
        if known.mcp.contains_key(&name) {
            return Err(format!("there is an [mcp.{name}] already; remove that, or rename this one"));
        }
        let (mut converted, mut draft) = (Converted { name, ..Converted::default() }, Draft::default());
        let launcher = self.person.launcher(&command[0])?;
        draft.launcher_mounts = launcher.mounts;
        for (variable, value) in server.env {
            match self.expand(&value) {
                // This host's folders are not the Run's.
                _ if variable == "PATH" || variable == "HOME" => {}
                literal if !value.is_empty() && tokens::is_token(&variable, &value) => {
                    self.add_secret(&variable, literal, known, &mut draft, &mut converted)?;
                }
                Some(literal) => _ = draft.env.insert(variable, literal),
                None => _ = converted.client_env.insert(variable, value),
            }
        }

        let named = command[1..]
            .iter()
            .map(|argument| argument.split_once('=').map_or(&argument[..], |(_, value)| value));
        for path in named.chain(draft.env.values().chain(&cwd).map(String::as_str)) {
            match self.person.mount_for(Path::new(path)) {
                Ok(mount) => draft.mounts.extend(mount),
                Err(note) => converted.notes.push(note),
            }
        }
        draft.env.extend(
            launcher.folder.map(|folder| ("PATH".into(), format!("{}:{BASE_PATH}", folder.display()))),
        );
        if !draft.mounts.is_empty() {
            let mounts = Vec::from_iter(draft.mounts.iter().cloned()).join(", ");
            converted.notes.push(format!("it can read {mounts}; `:rw` after a mount lets it write"));
        }
        match Package::of(&command) {
            Ok(_) => converted.needs_install = true,
            Err(_) if OTHER_FETCHERS.contains(&program_name(&command)) => {
                converted
                    .notes
                    .push("if it fetches packages as it starts, add their hosts to `allow`".into());
            }
            Err(why) if ["npx", "uvx"].contains(&program_name(&command)) => return Err(why),
            Err(_) => {}
        }
        converted.toml = draft.render(&converted, command, cwd) + &converted.toml;
        Ok(converted)
    }

    fn command(&self, written: &[String], cwd: Option<&str>) -> Result<Vec<String>, String> {
        let fixed = |word: &String| {
            self.expand(word).ok_or("only its client can fill in one of its arguments; write that out")
        };
        let mut command = written.iter().map(fixed).collect::<Result<Vec<_>, _>>()?;
        match program_name(&command) {
            "" => return Err("it has no command".into()),
            "sandboxd" => return Err("it is in a sandbox already".into()),
            "docker" | "podman" => return Err("it runs a container, which a Run cannot".into()),
            _ => {}
        }
        if let Some(index) = tokens::find_in_arguments(&command) {
            return Err(format!(
                "its argument {index} seems to hold a credential, which every caller could see; pass it in env"
            ));
        }
        // A client starts a server in its cwd, or else in the project.
        let base = cwd.map_or(self.workspace(), Into::into);
        for (index, word) in command.iter_mut().enumerate() {
            let is_path = word.contains('/') || (index > 0 && word.contains('.'));
            if let Some(path) =
                base.join(&*word).canonicalize().ok().filter(|_| is_path && !word.starts_with('/'))
            {
                // A program may be a link into a virtual environment, and must be run as that.
                *word = if index == 0 { base.join(&*word).components().collect() } else { path }
                    .to_string_lossy()
                    .into();
            }
        }
        Ok(command)
    }

    /// Gives nothing if it has a reference that only the client can fill in.
    fn expand(&self, text: &str) -> Option<String> {
        let (home, workspace) = (self.person.home.to_string_lossy(), self.workspace());
        let text = text.strip_prefix("~/").map_or(text.into(), |rest| format!("{home}/{rest}"));
        let text = ["${userHome}", "${HOME}", "${env:HOME}", "{env:HOME}"]
            .iter()
            .fold(text, |text, name| text.replace(name, &home));
        let text = text.replace("${workspaceFolder}", &workspace.to_string_lossy());
        Some(text).filter(|text| !["${", "{env:", "{file:"].iter().any(|start| text.contains(start)))
    }

    fn workspace(&self) -> PathBuf {
        let file = self.args.file.canonicalize().unwrap_or_default();
        let is_clients = |folder: &&Path| folder.ends_with(".vscode") || folder.ends_with(".cursor");
        file.ancestors().skip(1).find(|folder| !is_clients(folder)).map(Path::to_owned).unwrap_or_default()
    }

    fn add_secret(
        &self,
        variable: &str,
        value: Option<String>,
        known: &Config,
        draft: &mut Draft,
        converted: &mut Converted,
    ) -> Result<(), String> {
        let answer = match self.args.hosts.iter().rfind(|(named, _)| named == variable) {
            Some((_, hosts)) => hosts.clone(),
            None if self.args.expose.iter().any(|named| named == variable) => "expose".into(),
            None => ask(&format!("{}: which hosts may be sent {variable}? Name them, or say `expose` to hand it over as it is:", converted.name))
                .map_err(|error| error.to_string())?,
        };
        let hosts: Vec<_> =
            answer.split([',', ' ']).filter(|host| !host.is_empty()).map(String::from).collect();
        if hosts.is_empty() {
            return Err(format!(
                "the hosts for {variable} are unknown; give --hosts {variable}=HOST, or --expose {variable}"
            ));
        }
        value
            .as_deref()
            .map(SecretValue::new)
            .transpose()
            .map_err(|problem| format!("of {variable}: {problem}"))?;

        // Two servers may call different tokens the same.
        let own = format!("{variable}_{}", converted.name.replace(['-', '.'], "_"));
        let is_free = |name: &String| {
            !known.secrets.contains_key(name) && self.secrets_dir.join(name).symlink_metadata().is_err()
        };
        let name = [variable.to_owned(), own]
            .into_iter()
            .find(is_free)
            .ok_or(format!("there are secrets for {variable} already"))?;
        let file = self.secrets_dir.join(&name);
        let _ = write!(
            converted.toml,
            "\n[secrets.{}]\nfile = {}\n",
            key(&name),
            Value::from(file.to_string_lossy().into_owned())
        );
        if name != variable {
            let _ = writeln!(converted.toml, "variable = {}", Value::from(variable));
        }
        if hosts == ["expose"] {
            converted.toml += "expose = true\n";
        } else {
            let _ = writeln!(converted.toml, "hosts = {}", Value::from(hosts.clone()));
            draft.allow.extend(hosts);
        }
        converted.notes.push(match value {
            Some(_) => format!("{variable} is now in {}", file.display()),
            None => format!(
                "only its client knows {variable}; put the value in {} before you start it",
                file.display()
            ),
        });
        converted.secret_files.push((file, value.unwrap_or_default()));
        draft.secrets.push(name);
        Ok(())
    }
}

impl Draft {
    fn render(self, converted: &Converted, command: Vec<String>, cwd: Option<String>) -> String {
        let lists: [(_, Vec<String>); 6] = [
            ("command", command),
            ("launcher_mounts", self.launcher_mounts),
            ("mounts", self.mounts.into_iter().collect()),
            ("allow", self.allow.into_iter().collect()),
            ("secrets", self.secrets),
            ("pass_env", converted.client_env.keys().cloned().collect()),
        ];
        let env = Table::from_iter(self.env.into_iter().map(|(name, value)| (name, value.into())));
        let values = lists
            .into_iter()
            .filter(|(_, list)| !list.is_empty())
            .map(|(key, list)| (key, Value::from(list)));
        let values = values
            .chain(cwd.map(|cwd| ("workdir", cwd.into())))
            .chain((!env.is_empty()).then(|| ("env", env.into())));
        values.fold(format!("[mcp.{}]\n", key(&converted.name)), |text, (key, value)| {
            format!("{text}{key} = {value}\n")
        })
    }
}

fn program_name(command: &[String]) -> &str {
    command.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default()
}

fn key(name: &str) -> String {
    let is_bare = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_bare { name.into() } else { Value::from(name).to_string() }
}
