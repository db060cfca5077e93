//! `sandboxd mcp import`: converts the servers in an MCP client's config file to `[mcp.NAME]` entries in
//! sandboxd's config, installs and checks them, and prints replacement entries for the client that start them
//! with `sandboxd mcp run`.
//!
//! | Step | Modules |
//! |---|---|
//! | Read the client's file | `client_config`, `settings`, `mcp_remote` |
//! | Draft an `entry` | `convert`, `remote`, `container`, `uv`, `uv_lock`, `memory`, `expander` |
//! | Decide which host paths to mount | `paths`, `launcher`, `node_modules` |
//! | Add the entry, and ask the user what is needed | `add`, `naming`, `secret`, `grants` |
//! | Install and check the servers | `first_start` |
//!
//! The `String` errors in these modules are clauses that complete the message "not converted, because ...".

mod add;
mod client_config;
mod container;
mod convert;
mod entry;
mod expander;
mod first_start;
mod grants;
mod launcher;
mod mcp_remote;
mod memory;
mod naming;
mod node_modules;
mod paths;
mod remote;
mod secret;
mod settings;
mod uv;
mod uv_lock;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;

use self::add::Added;
use self::client_config::ClientConfig;
use self::convert::Converter;
use self::first_start::Imported;
use self::grants::Grants;
use self::naming::base_name;
use self::paths::ImportingUser;
use super::config_daemon::ConfigDaemon;
use super::config_file::ConfigFile;
use crate::cli::client::Client;
use crate::cli::flags::{parse_pair, parse_variable};
use crate::cli::{print_line, print_notice};
use sandboxd_config::{Config, DEFAULT_PROFILE};

#[derive(Args)]
pub struct ImportArgs {
    /// The MCP config file of Claude, Codex, Cursor, Gemini CLI, OpenCode, VS Code or Zed. This file is not
    /// modified
    file: PathBuf,
    /// Let a server change the files in a folder. The stock git server may also commit there; repeatable
    #[arg(long, value_name = "SERVER=FOLDER", value_parser = parse_pair)]
    write: Vec<(String, String)>,
    /// Let a server read a folder; repeatable
    #[arg(long, value_name = "SERVER=FOLDER", value_parser = parse_pair)]
    read: Vec<(String, String)>,
    /// Let a server connect to these hosts; repeatable
    #[arg(long, value_name = "SERVER=HOST,...", value_parser = parse_pair)]
    allow: Vec<(String, String)>,
    /// The hosts to which the token in VARIABLE may be sent. Without this flag, you are asked; repeatable
    #[arg(long, value_name = "VARIABLE=HOST,...", value_parser = parse_pair)]
    hosts: Vec<(String, String)>,
    /// Give the server the real value of this secret instead of a placeholder, as a database password
    /// requires; repeatable
    #[arg(long, value_name = "VARIABLE")]
    expose: Vec<String>,
    /// Treat this variable or header as an ordinary setting, even if it looks like a secret; repeatable
    #[arg(long, value_name = "VARIABLE")]
    plain: Vec<String>,
    /// Fill in the file's references to this variable, such as `${VARIABLE}`, from your environment;
    /// repeatable
    #[arg(long, value_name = "VARIABLE", value_parser = parse_variable)]
    from_env: Vec<(String, String)>,
    /// Replace the entry that has this server's name. The new entry gets its pin, logins and data; repeatable
    #[arg(long, value_name = "SERVER")]
    replace: Vec<String>,
    /// Start the servers without asking, even those that could send out or change what the file has named.
    /// This grants nothing
    #[arg(short, long)]
    yes: bool,
    /// Only write the config. Do not reload the daemon, and do not install or check any server
    #[arg(long, conflicts_with = "yes")]
    no_start: bool,
    /// The sandboxd config file to add the servers to. Secrets are written to the folder `secrets` next to it
    /// [default: the running daemon's, or /etc/sandboxd/sandboxd.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl ImportArgs {
    fn hosts_for(&self, variable: &str) -> Option<&str> {
        self.hosts.iter().rfind(|(name, _)| name == variable).map(|(_, hosts)| &hosts[..])
    }

    /// Returns whether `--replace` names the server with this base name.
    fn replaces(&self, base: &str) -> bool {
        self.replace.iter().any(|name| base_name(name) == base)
    }

    /// Returns whether `--plain` names the variable, and no flag that treats it as a secret does.
    fn is_plain(&self, variable: &String) -> bool {
        self.plain.contains(variable) && !self.expose.contains(variable) && self.hosts_for(variable).is_none()
    }
}

/// What an import has done so far.
#[derive(Default)]
struct Progress {
    servers: Vec<Imported>,
    /// The client's names of the servers that were not converted.
    unsandboxed: Vec<String>,
    /// The entries that could not be installed, or did not answer.
    failed: Vec<String>,
    next_steps: Vec<String>,
}

/// Runs `sandboxd mcp import`. Returns the exit status, which is 1 if a server is left unsandboxed or fails.
pub async fn import(args: ImportArgs) -> Result<i32> {
    let client_file =
        ClientConfig::read(&args.file).with_context(|| format!("read {}", args.file.display()))?;
    let daemon = ConfigDaemon::find(args.config.clone()).await?;
    let (config, mut progress) = edit_config(&args, client_file, &daemon)?;
    let Progress { servers, next_steps, failed, .. } = &mut progress;
    let why_not_started = daemon.why_unavailable().or(args.no_start.then_some("of --no-start"));
    if servers.is_empty() {
        print_notice("nothing was changed");
    } else if let Some(why) = why_not_started {
        print_notice(&format!("no server was installed or checked, because {why}"));
        next_steps
            .insert(0, "to install and check them, import again where a daemon can use the config".into());
    } else {
        let plans = first_start::plan(servers, &config, &args, next_steps)?;
        let start = async |client: &Client| {
            failed.extend(first_start::start(client, &plans, next_steps).await?);
            Ok(0)
        };
        match daemon.run(start).await? {
            0 if daemon.is_running() => {}
            0 => next_steps.insert(0, "start the daemon, with `sudo -b sandboxd serve`".into()),
            interrupted => return Ok(interrupted),
        }
    }
    Ok(progress.report())
}

/// Adds the client's servers to sandboxd's config, saves it, and prints the client's new entries.
fn edit_config(
    args: &ImportArgs,
    mut client_file: ClientConfig,
    daemon: &ConfigDaemon,
) -> Result<(Config, Progress)> {
    let (user, servers, mut progress) =
        (ImportingUser::detect()?, client_file.servers(), Progress::default());
    let grants = Grants::from_flags(args, &user)?;
    for name in grants.servers().chain(&args.replace) {
        let is_listed = servers.iter().any(|listed| base_name(&listed.key) == base_name(name));
        ensure!(is_listed, "a flag names the server {name}, which {} does not list", args.file.display());
    }
    let (mut file, _lock) = ConfigFile::open(&daemon.path)?;
    let group_note = allow_users_group(&mut file, &user, daemon)?;
    let config = file.config().map_err(anyhow::Error::msg)?;
    let (profile, state_dir) =
        (&config.profiles[DEFAULT_PROFILE], daemon.state_dir().unwrap_or(config.state_dir.clone()));
    let converter = Converter {
        args,
        user: &user,
        grants: &grants,
        config: &config,
        config_path: &daemon.path,
        state_dir: &state_dir,
        is_config_world_readable: file.is_world_readable(),
        default_image: profile.image_for(profile.backend).to_string(),
        default_backend: profile.backend,
    };

    let mut added = Vec::<Added>::new();
    for listed in &servers {
        let mut edited = file.clone();
        match converter.add(listed, &mut edited, &added) {
            Ok(None) => print_notice(&format!("{}: it is in a sandbox already", listed.key)),
            Ok(Some(server)) => {
                if let Some(env) = &server.client_env {
                    client_file.redirect(listed, &server.imported.name, env)?;
                }
                file = edited;
                added.push(server);
            }
            Err(reason) => {
                print_notice(&format!("{}: not converted, because {reason}", listed.key));
                progress.unsandboxed.push(listed.key.clone());
            }
        }
    }
    let config = file.config().map_err(anyhow::Error::msg)?;
    if added.is_empty() {
        return Ok((config, progress));
    }
    file.save()?;
    group_note.iter().for_each(|note| print_notice(note));
    if added.iter().any(|server| server.client_env.is_some()) {
        print_line(client_file.servers_text()?)?;
        let file = args.file.display();
        progress.next_steps.push(format!("in {file}, replace each server with the one printed above"));
    }
    for Added { imported, old_memory, mut notes, .. } in added {
        match old_memory.map(|memory| memory.copy_to_data_folder(&imported.name, &user, &config, &state_dir))
        {
            Some(Ok(note)) => notes.push(note),
            Some(Err(error)) => {
                notes.push(format!("{error:#}"));
                progress.failed.push(imported.name.clone());
            }
            None => {}
        }
        notes.iter().for_each(|note| print_notice(&format!("{}: {note}", imported.name)));
        progress.servers.push(imported);
    }
    Ok((config, progress))
}

/// Opens the daemon of a new config to the group of the user who ran sudo. Returns a note for that user.
fn allow_users_group(
    file: &mut ConfigFile,
    user: &ImportingUser,
    daemon: &ConfigDaemon,
) -> Result<Option<String>> {
    let Some(group) = user.sudo_group.as_ref().filter(|_| file.is_new()) else { return Ok(None) };
    let line = format!("socket_group = {}", toml::Value::from(&group[..]));
    // A running daemon would refuse to reload a config with another group.
    if daemon.is_running() {
        return Ok(Some(format!(
            "if your client may not use the daemon, set `{line}`, and restart the daemon"
        )));
    }
    file.append(&format!("{line}\n"), Vec::new()).map_err(anyhow::Error::msg)?;
    Ok(Some(format!("a new config lets the group {group} use the daemon, so that your client needs no sudo")))
}

impl Progress {
    /// Prints the user's next steps and what has gone wrong, and returns the exit status.
    fn report(self) -> i32 {
        if !self.next_steps.is_empty() {
            print_notice("next:");
            self.next_steps.iter().for_each(|step| print_notice(&format!("  {step}")));
        }
        if !self.failed.is_empty() {
            print_notice(&format!("imported, but not working: {}", self.failed.join(", ")));
        }
        if !self.unsandboxed.is_empty() {
            print_notice(&format!("NOT SANDBOXED: {}", self.unsandboxed.join(", ")));
        }
        i32::from(!(self.failed.is_empty() && self.unsandboxed.is_empty()))
    }
}
