//! Turns one server of a client's into an entry, its secrets, and what the client must still set.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use sandboxd_proto::BASE_PATH;
use toml::{Table, Value};

use super::client_config::StdioServer;
use super::paths::{Person, mount};
use super::references::References;
use super::secret::{Secret, choose_handling};
use super::{ImportArgs, tokens};
use crate::config::{Config, DEFAULT_PROFILE};
use crate::mcp::Package;
use crate::model::{Environment, HOST_IMAGE};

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
    pub secrets: Vec<Secret>,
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
}

impl Converter<'_> {
    /// The error is a clause that follows "because".
    pub fn convert(&self, key: &str, server: StdioServer, known: &Config) -> Result<Converted, String> {
        let name = key.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "-");
        let name = name.trim_start_matches(['.', '-']).to_owned();
        let references = References::new(&self.person, &self.args.file, server.project);
        let cwd = server
            .cwd
            .map(|cwd| references.expand(&cwd).ok_or("only its client can fill in its cwd"))
            .transpose()?;
        let mut command = command(&server.command, &references, cwd.as_deref())?;
        if known.mcp.contains_key(&name) {
            return Err(format!("there is an [mcp.{name}] already; remove that, or rename this one"));
        }
        let (mut converted, mut draft) = (Converted { name, ..Converted::default() }, Draft::default());
        let launcher = self.person.launcher(&command[0])?;
        if let Some(program) = launcher.program {
            command[0] = program.to_string_lossy().into();
        }
        if !launcher.mounts.is_empty() {
            converted.notes.push(format!("it and its installation can read {}", launcher.mounts.join(", ")));
        }
        draft.launcher_mounts = launcher.mounts;
        for (variable, value) in server.env {
            let literal = references.expand(&value);
            let handling = match tokens::is_token(&variable, &value) {
                true => choose_handling(
                    self.args,
                    &converted.name,
                    &variable,
                    literal.as_ref().unwrap_or(&value),
                )?,
                false => None,
            };
            match (handling, literal) {
                // This host's folders are not the Run's.
                _ if variable == "PATH" || variable == "HOME" => {}
                (Some(handling), literal) => {
                    let secret = Secret::new(
                        &converted.name,
                        variable,
                        literal,
                        handling,
                        (known, &self.secrets_dir),
                    )?;
                    converted.notes.push(secret.note());
                    converted.secrets.push(secret);
                }
                (None, Some(literal)) => _ = draft.env.insert(variable, literal),
                (None, None) => _ = converted.client_env.insert(variable, value),
            }
        }

        let named = command[1..]
            .iter()
            .map(|argument| argument.split_once('=').map_or(&argument[..], |(_, value)| value));
        for path in named.chain(draft.env.values().chain(&cwd).map(String::as_str)) {
            match self.person.share_for(Path::new(path)) {
                Ok(None) => {}
                Ok(Some(shared)) => {
                    draft.mounts.insert(mount(&shared)?);
                    converted.notes.extend(self.warn_of_tokens_in(&shared));
                }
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
        let profile = &known.profiles[DEFAULT_PROFILE];
        let image = profile.image.as_deref().unwrap_or(profile.backend.default_image());
        if image != HOST_IMAGE {
            converted
                .notes
                .push(format!("it gets the default profile's image, {image}, which must have its runtime"));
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
        converted.toml = draft.render(&converted, command, cwd);
        Ok(converted)
    }

    fn warn_of_tokens_in(&self, folder: &Path) -> Option<String> {
        let folder = folder.canonicalize().ok()?;
        let mut files = [folder.join(".env"), self.args.file.canonicalize().ok()?].into_iter();
        let file = files.find(|file| file.starts_with(&folder) && file.exists())?;
        Some(format!("it can read {}; keep no token there", file.display()))
    }
}

fn command(written: &[String], references: &References, cwd: Option<&str>) -> Result<Vec<String>, String> {
    let fixed = |word: &String| {
        references.expand(word).ok_or("only its client can fill in one of its arguments; write that out")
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
    references.make_paths_absolute(&mut command, cwd)?;
    Ok(command)
}

impl Draft {
    fn render(self, converted: &Converted, command: Vec<String>, cwd: Option<String>) -> String {
        let hosts: BTreeSet<_> = converted.secrets.iter().flat_map(Secret::hosts).cloned().collect();
        let lists: [(_, Vec<String>); 6] = [
            ("command", command),
            ("launcher_mounts", self.launcher_mounts),
            ("mounts", self.mounts.into_iter().collect()),
            ("allow", hosts.into_iter().collect()),
            ("secrets", converted.secrets.iter().map(|secret| secret.name.clone()).collect()),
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
        let secrets = converted.secrets.iter().map(|secret| table("secrets", &secret.name, secret.keys()));
        secrets.fold(table("mcp", &converted.name, values), |text, secret| format!("{text}\n{secret}"))
    }
}

fn table(section: &str, name: &str, keys: impl IntoIterator<Item = (impl Display, Value)>) -> String {
    keys.into_iter()
        .fold(format!("[{section}.{}]\n", key(name)), |text, (key, value)| format!("{text}{key} = {value}\n"))
}

fn program_name(command: &[String]) -> &str {
    command.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default()
}

fn key(name: &str) -> String {
    let is_bare = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    if is_bare { name.into() } else { Value::from(name).to_string() }
}
