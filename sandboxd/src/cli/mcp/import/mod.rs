//! `sandboxd mcp import`: converts the servers in an MCP client's config file to `[mcp.NAME]` entries in
//! sandboxd's config, and prints replacement entries for the client that start them with `sandboxd mcp run`.
//!
//! `client_config` reads the client's file, `convert` converts each server, and `entry` renders the result as
//! TOML. The conversion uses:
//! - `expander` to expand `~`, `${...}` references and relative paths;
//! - `launcher` and `paths` to decide which host paths to mount;
//! - `container` to read `docker run` command lines;
//! - `secret` to move the credentials that `cli::credentials` finds into secret files.
//!
//! The `String` errors in these modules are clauses that complete the message "not converted, because ...".

mod client_config;
mod container;
mod convert;
mod entry;
mod expander;
mod launcher;
mod paths;
mod secret;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Args;

use self::client_config::ClientConfig;
use self::convert::{ConvertedServer, Converter};
use self::paths::ImportingUser;
use crate::cli::flags::parse_pair;
use crate::cli::{print_line, print_notice};
use sandboxd_config::{self as config, Config};
use sandboxd_host::state_dir::make_private_dir;

#[derive(Args)]
pub struct ImportArgs {
    /// The MCP config file of Claude, Cursor, VS Code or OpenCode. This file is not modified
    file: PathBuf,
    /// The hosts to which the token in VARIABLE may be sent. Without this flag, you are asked; repeatable
    #[arg(long, value_name = "VARIABLE=HOST,...", value_parser = parse_pair)]
    hosts: Vec<(String, String)>,
    /// Give the server the real value of this secret instead of a placeholder, as a database password
    /// requires; repeatable
    #[arg(long, value_name = "VARIABLE")]
    expose: Vec<String>,
    /// Treat this variable as an ordinary setting, even if it looks like a secret; repeatable
    #[arg(long, value_name = "VARIABLE")]
    plain: Vec<String>,
    /// The sandboxd config file to add the servers to. Secrets are written to the folder `secrets` next to it
    #[arg(long, value_name = "FILE", default_value = config::DEFAULT_FILE)]
    config: PathBuf,
}

/// Runs `sandboxd mcp import`. Returns the exit status, which is 1 if none of the servers could be converted.
pub fn import(args: ImportArgs) -> Result<i32> {
    let mut client_file =
        ClientConfig::read(&args.file).with_context(|| format!("read {}", args.file.display()))?;
    let (user, path) = (ImportingUser::detect()?, std::path::absolute(&args.config)?);
    let path = path.canonicalize().unwrap_or(path);
    let folder = path.parent().context("--config names no file")?;
    // Create the temporary file first, so that a missing permission is reported before any question is asked.
    let mut temp_file = fs::create_dir_all(folder)
        .and_then(|()| tempfile::NamedTempFile::new_in(folder))
        .with_context(|| format!("write in {}; use sudo", folder.display()))?;
    let (mut text, mut notes) = existing_config(&path, &user)?;

    let converter = Converter { args: &args, user, secrets_dir: folder.join("secrets") };
    let (mut added, mut has_failures) = (Vec::new(), false);
    for listed in client_file.servers() {
        let key = &listed.key;
        let current_config =
            Config::parse(text.as_bytes()).map_err(|problem| anyhow!("{}, {problem}", path.display()))?;
        let converted = listed
            .server
            .clone()
            .and_then(|server| converter.convert(key, server, &current_config))
            .and_then(|converted| {
                let extended_text = format!("{text}\n{}", converted.toml);
                Config::parse(extended_text.as_bytes())
                    .map_err(|problem| problem.split_once(": ").unwrap_or_default().1.to_owned())?;
                Ok((extended_text, converted))
            });
        match converted {
            Ok((extended_text, converted)) => {
                text = extended_text;
                client_file.redirect(&listed, &converted.name, &converted.client_env)?;
                added.push(converted);
            }
            Err(reason) => {
                has_failures = true;
                notes.push(format!("{key}: not converted, because {reason}"));
            }
        }
    }

    if !added.is_empty() {
        added
            .iter()
            .flat_map(|entry| &entry.secrets)
            .try_for_each(|secret| write_secret(&secret.file, secret.value.as_deref().unwrap_or_default()))?;
        temp_file.write_all(text.as_bytes()).and_then(|()| temp_file.as_file().sync_all())?;
        if let Ok(old) = path.metadata() {
            std::os::unix::fs::fchown(temp_file.as_file(), Some(old.uid()), Some(old.gid()))?;
            temp_file.as_file().set_permissions(old.permissions())?;
        }
        temp_file.persist(&path).with_context(|| format!("write {}", path.display()))?;
        print_line(client_file.servers_json())?;
    }
    report(&added, &notes, &path, &args.file);
    Ok(i32::from(added.is_empty() && has_failures))
}

/// Returns the text of sandboxd's config file, and notes for the user. If the file does not exist, this
/// returns the initial text for a new one.
fn existing_config(path: &Path, user: &ImportingUser) -> Result<(String, Vec<String>)> {
    match (fs::read_to_string(path), &user.sudo_group) {
        (Err(error), Some(group)) if error.kind() == io::ErrorKind::NotFound => Ok((
            format!("socket_group = {}\n", toml::Value::from(&group[..])),
            vec![format!(
                "a new config lets the group {group} use the daemon, so that your client needs no sudo"
            )],
        )),
        (Err(error), None) if error.kind() == io::ErrorKind::NotFound => Ok(Default::default()),
        (read, _) => Ok((read.with_context(|| format!("read {}", path.display()))?, Vec::new())),
    }
}

fn write_secret(path: &Path, value: &str) -> Result<()> {
    path.parent().map(make_private_dir).transpose()?;
    let file = File::options().write(true).create_new(true).mode(0o600).open(path);
    let written = file.and_then(|mut file| file.write_all(value.as_bytes()).and_then(|()| file.sync_all()));
    written.with_context(|| format!("write {}", path.display()))
}

/// Prints what was added, the notes about it, and the user's next steps.
fn report(added: &[ConvertedServer], notes: &[String], config: &Path, client_config: &Path) {
    for ConvertedServer { name, notes, .. } in added {
        print_notice(&format!("{name}: added to {}", config.display()));
        notes.iter().for_each(|note| print_notice(&format!("{name}: {note}")));
    }
    notes.iter().for_each(|note| print_notice(note));
    if added.is_empty() {
        return print_notice("nothing was changed");
    }
    let to_install: BTreeSet<_> =
        added.iter().filter(|entry| entry.needs_install).map(|entry| &entry.name).collect();
    print_notice("a server has no network but the hosts in its `allow`. Next:");
    print_notice("  start the daemon, or run `sandboxd config reload`");
    to_install.iter().for_each(|name| print_notice(&format!("  sudo sandboxd mcp install {name}")));
    print_notice(&format!(
        "  in {}, replace each server with the one printed above",
        client_config.display()
    ));
}
