//! Converts one server from a client's config into an `[mcp.NAME]` entry, its secrets, and the environment
//! variables that the client must still set. `import` calls this for each server.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use sandboxd_proto::BASE_PATH;

use super::ImportArgs;
use super::client_config::StdioServer;
use super::container::Container;
use super::entry::ServerEntry;
use super::expander::Expander;
use super::paths::{ImportingUser, mount_spec};
use super::secret::{Secret, choose_handling};
use crate::cli::credentials;
use crate::cli::images::pinned_name;
use sandboxd_config::{Config, DEFAULT_PROFILE};
use sandboxd_mcp::Package;
use sandboxd_model::{Environment, HOST_IMAGE};

/// Programs that can download a package each time they start, and that `mcp install` does not support.
const OTHER_PACKAGE_RUNNERS: [&str; 7] = ["bunx", "deno", "npm", "pipx", "pnpm", "uv", "yarn"];

/// The settings that apply to the conversion of every server in one import.
pub struct Converter<'a> {
    pub args: &'a ImportArgs,
    pub user: ImportingUser,
    pub secrets_dir: PathBuf,
}

/// The result of converting one server.
#[derive(Default)]
pub struct ConvertedServer {
    pub name: String,
    /// The text to append to sandboxd's config file.
    pub toml: String,
    pub secrets: Vec<Secret>,
    /// The variables whose values only the client knows. They stay in the client's config, and are listed in
    /// the entry's `pass_env`.
    pub client_env: Environment,
    /// Whether the user must run `mcp install` for this server.
    pub needs_install: bool,
    /// Messages for the user about the conversion.
    pub notes: Vec<String>,
}

impl Converter<'_> {
    /// Converts the server that the client calls `key`. `config` is sandboxd's config with the servers that
    /// have been converted so far. The error is a clause that completes "not converted, because ...".
    pub fn convert(
        &self,
        key: &str,
        server: StdioServer,
        config: &Config,
    ) -> Result<ConvertedServer, String> {
        let name = key.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.".contains(c), "-");
        let name = name.trim_start_matches(['.', '-']).to_owned();
        let expander = Expander::new(&self.user, &self.args.file, server.project.clone());
        let mut converted = ConvertedServer { name, ..ConvertedServer::default() };
        let mut entry = match program_name(&server.command) {
            "sandboxd" => return Err("it is in a sandbox already".into()),
            _ if config.mcp.contains_key(&converted.name) => {
                return Err(format!(
                    "there is an [mcp.{}] already; remove that, or rename this one",
                    converted.name
                ));
            }
            "docker" | "podman" => self.convert_container(server, &expander, config, &mut converted)?,
            _ => self.convert_program(server, &expander, config, &mut converted)?,
        };
        if !entry.mounts.is_empty() {
            let mounts = Vec::from_iter(entry.mounts.iter().cloned()).join(", ");
            converted.notes.push(format!("it can read {mounts}; `:rw` after a mount lets it write"));
        }
        match Package::parse(&entry.command) {
            _ if entry.image.is_some() => {}
            Ok(_) => converted.needs_install = true,
            Err(_) if OTHER_PACKAGE_RUNNERS.contains(&program_name(&entry.command)) => {
                converted
                    .notes
                    .push("if it fetches packages as it starts, add their hosts to `allow`".into());
            }
            Err(reason) if ["npx", "uvx"].contains(&program_name(&entry.command)) => return Err(reason),
            Err(_) => {}
        }
        // Limit the server to the importing user. The exception is root, whose imports are usually meant for
        // all users of the machine, unless the server has mounts or secrets.
        let caller = &self.user.caller;
        let is_private =
            !(entry.mounts.is_empty() && entry.launcher_mounts.is_empty() && converted.secrets.is_empty());
        if is_private || caller != "root" {
            entry.callers.push(caller.clone());
            converted.notes.push(format!("only {caller} and admins may use it; add others to its `callers`"));
        }
        converted.toml = entry.render(&converted.name, &converted.secrets, &converted.client_env);
        Ok(converted)
    }

    /// Converts a server whose command is a program on this host.
    fn convert_program(
        &self,
        mut server: StdioServer,
        expander: &Expander,
        config: &Config,
        converted: &mut ConvertedServer,
    ) -> Result<ServerEntry, String> {
        let cwd = server
            .cwd
            .map(|cwd| expander.expand(&cwd).ok_or("only its client can fill in its cwd"))
            .transpose()?;
        let mut command = expand_arguments(&server.command, expander)?;
        if program_name(&command).is_empty() {
            return Err("it has no command".into());
        }
        expander.make_paths_absolute(&mut command, cwd.as_deref())?;
        let launcher = self.user.find_launcher(&command[0])?;
        if let Some(program) = launcher.program {
            command[0] = program.to_string_lossy().into();
        }
        if !launcher.mounts.is_empty() {
            converted.notes.push(format!("it and its installation can read {}", launcher.mounts.join(", ")));
        }
        // PATH and HOME name folders of the host, which do not apply inside the Run.
        server.env.retain(|variable, _| variable != "PATH" && variable != "HOME");
        let (mut env, mut mounts) =
            (self.classify_variables(server.env, expander, config, converted)?, BTreeSet::new());

        let argument_values = command[1..]
            .iter()
            .map(|argument| argument.split_once('=').map_or(&argument[..], |(_, value)| value));
        for path in argument_values.chain(env.values().chain(&cwd).map(String::as_str)) {
            match self.user.path_to_mount(Path::new(path)) {
                Ok(None) => {}
                Ok(Some(shared)) => {
                    mounts.insert(mount_spec(&shared)?);
                    converted.notes.extend(self.warn_about_credentials_in(&shared));
                }
                Err(note) => converted.notes.push(note),
            }
        }
        env.extend(
            launcher.folder.map(|folder| ("PATH".into(), format!("{}:{BASE_PATH}", folder.display()))),
        );
        let profile = &config.profiles[DEFAULT_PROFILE];
        let image = profile.image_for(profile.backend).to_string();
        if image != HOST_IMAGE {
            converted
                .notes
                .push(format!("it gets the default profile's image, {image}, which must have its runtime"));
        }
        Ok(ServerEntry {
            command,
            env,
            launcher_mounts: launcher.mounts,
            mounts,
            workdir: cwd,
            ..ServerEntry::default()
        })
    }

    /// Converts a server that is started with `docker run` or `podman run`. The entry pins the image's
    /// current digest, because the entry's command is derived from that version of the image.
    fn convert_container(
        &self,
        server: StdioServer,
        expander: &Expander,
        config: &Config,
        converted: &mut ConvertedServer,
    ) -> Result<ServerEntry, String> {
        let mut container = Container::parse(&server.command[1..], &server.env)?;
        container.arguments = expand_arguments(&container.arguments, expander)?;
        let mut mounts = BTreeSet::new();
        for (source, target) in &container.mounts {
            let source = expander.expand(source).ok_or("only its client can fill in a mount's source")?;
            let is_shared = self.user.path_to_mount(Path::new(&source))?.is_some();
            let real = Path::new(&source).canonicalize().ok().filter(|_| is_shared);
            let real = real.ok_or(format!("it mounts {source}, which is no file or folder of yours"))?;
            mounts.insert(format!("{}:{target}", mount_spec(&real)?));
            converted.notes.extend(self.warn_about_credentials_in(&real));
        }
        let env = self.classify_variables(container.env.clone(), expander, config, converted)?;
        let image = container.get_or_pull_image(&self.args.config)?;
        let image_sets_user = image.defaults.as_ref().is_some_and(|defaults| !defaults.user.is_empty());
        Ok(ServerEntry {
            command: Some(container.command(&image))
                .filter(|words| !words.is_empty())
                .ok_or("its image runs nothing")?,
            image: Some(pinned_name(&image)),
            // As in Docker, the server runs as root unless the command line or the image sets a user.
            user: container.user.or((!image_sets_user).then(|| "0".into())),
            workdir: container.workdir,
            env,
            mounts,
            ..ServerEntry::default()
        })
    }

    /// Moves the secrets and the variables that only the client can expand into `converted`, and returns the
    /// remaining variables.
    fn classify_variables(
        &self,
        all: Environment,
        expander: &Expander,
        config: &Config,
        converted: &mut ConvertedServer,
    ) -> Result<Environment, String> {
        let mut plain = Environment::new();
        for (variable, value) in all {
            let literal = expander.expand(&value);
            let handling = match credentials::is_credential(&variable, &value) {
                true => choose_handling(
                    self.args,
                    &converted.name,
                    &variable,
                    literal.as_ref().unwrap_or(&value),
                )?,
                false => None,
            };
            match (handling, literal) {
                (Some(handling), literal) => {
                    let secret = Secret::new(
                        &converted.name,
                        variable,
                        literal,
                        handling,
                        (config, &self.secrets_dir),
                    )?;
                    converted.notes.push(secret.note());
                    converted.secrets.push(secret);
                }
                (None, Some(literal)) => _ = plain.insert(variable, literal),
                (None, None) => _ = converted.client_env.insert(variable, value),
            }
        }
        Ok(plain)
    }

    /// Returns a warning if a mounted folder contains a `.env` file or the client's config file.
    fn warn_about_credentials_in(&self, folder: &Path) -> Option<String> {
        let folder = folder.canonicalize().ok()?;
        let mut files = [folder.join(".env"), self.args.file.canonicalize().ok()?].into_iter();
        let file = files.find(|file| file.starts_with(&folder) && file.exists())?;
        Some(format!("it can read {}; keep no token there", file.display()))
    }
}

/// Expands the references in a command's arguments. Fails if only the client can expand one, or if an
/// argument seems to contain a credential.
fn expand_arguments(arguments: &[String], expander: &Expander) -> Result<Vec<String>, String> {
    let expand_word = |word: &String| {
        expander.expand(word).ok_or("only its client can fill in one of its arguments; write that out")
    };
    let words = arguments.iter().map(expand_word).collect::<Result<Vec<_>, _>>()?;
    match credentials::find_in_arguments(&words) {
        Some(index) => Err(format!(
            "its argument {index} seems to hold a credential, which every caller could see; pass it in env"
        )),
        None => Ok(words),
    }
}

fn program_name(command: &[String]) -> &str {
    command.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default()
}
