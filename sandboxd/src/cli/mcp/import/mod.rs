//! `mcp import`: from a client's config file to entries of sandboxd's, and back.

mod client_config;
mod container;
mod convert;
mod draft;
mod launcher;
mod paths;
mod references;
mod secret;
mod tokens;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::Args;

use self::client_config::ClientConfig;
use self::convert::{Converted, Converter};
use self::paths::Person;
use crate::cli::args::parse_pair;
use crate::cli::{complain, say};
use crate::config::{self, Config};
use crate::host::state_dir::make_private_dir;

#[derive(Args)]
pub struct ImportArgs {
    /// The config file of Claude, Cursor, VS Code or OpenCode. It is not changed
    file: PathBuf,
    /// The hosts that may be sent a token, which is otherwise asked; repeatable
    #[arg(long, value_name = "VARIABLE=HOST,...", value_parser = parse_pair)]
    hosts: Vec<(String, String)>,
    /// Give a server this secret as it is, such as a database's password; repeatable
    #[arg(long, value_name = "VARIABLE")]
    expose: Vec<String>,
    /// This variable is no secret, whatever it looks like; repeatable
    #[arg(long, value_name = "VARIABLE")]
    plain: Vec<String>,
    /// The config file to add to. Tokens go in `secrets` beside it
    #[arg(long, value_name = "FILE", default_value = config::DEFAULT_FILE)]
    config: PathBuf,
}

/// Exits with 1 if there were servers, and none could be converted.
pub fn import(args: ImportArgs) -> Result<i32> {
    let mut client =
        ClientConfig::read(&args.file).with_context(|| format!("read {}", args.file.display()))?;
    let (person, path) = (Person::find()?, std::path::absolute(&args.config)?);
    let path = path.canonicalize().unwrap_or(path);
    let folder = path.parent().context("--config names no file")?;
    // Before any question is asked.
    let mut staged = fs::create_dir_all(folder)
        .and_then(|()| tempfile::NamedTempFile::new_in(folder))
        .with_context(|| format!("write in {}; use sudo", folder.display()))?;
    let (mut text, mut notes) = existing_config(&path, &person)?;

    let converter = Converter { args: &args, person, secrets_dir: folder.join("secrets") };
    let (mut added, mut has_failures) = (Vec::new(), false);
    for listed in client.servers() {
        let key = &listed.key;
        let known =
            Config::parse(text.as_bytes()).map_err(|problem| anyhow!("{}, {problem}", path.display()))?;
        let converted =
            listed.server.clone().and_then(|server| converter.convert(key, server, &known)).and_then(
                |converted| {
                    let longer = format!("{text}\n{}", converted.toml);
                    Config::parse(longer.as_bytes())
                        .map_err(|problem| problem.split_once(": ").unwrap_or_default().1.to_owned())?;
                    Ok((longer, converted))
                },
            );
        match converted {
            Ok((longer, converted)) => {
                text = longer;
                client.redirect(&listed, &converted.name, &converted.client_env)?;
                added.push(converted);
            }
            Err(why) => {
                has_failures = true;
                notes.push(format!("{key}: not converted, because {why}"));
            }
        }
    }

    if !added.is_empty() {
        added
            .iter()
            .flat_map(|entry| &entry.secrets)
            .try_for_each(|secret| write_secret(&secret.file, secret.value.as_deref().unwrap_or_default()))?;
        staged.write_all(text.as_bytes()).and_then(|()| staged.as_file().sync_all())?;
        if let Ok(old) = path.metadata() {
            std::os::unix::fs::fchown(staged.as_file(), Some(old.uid()), Some(old.gid()))?;
            staged.as_file().set_permissions(old.permissions())?;
        }
        staged.persist(&path).with_context(|| format!("write {}", path.display()))?;
        say(client.to_paste())?;
    }
    report(&added, &notes, &path, &args.file);
    Ok(i32::from(added.is_empty() && has_failures))
}

/// With what there is to say about it.
fn existing_config(path: &Path, person: &Person) -> Result<(String, Vec<String>)> {
    match (fs::read_to_string(path), &person.own_group) {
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

fn report(added: &[Converted], notes: &[String], config: &Path, client_config: &Path) {
    for Converted { name, notes, .. } in added {
        complain(&format!("{name}: added to {}", config.display()));
        notes.iter().for_each(|note| complain(&format!("{name}: {note}")));
    }
    notes.iter().for_each(|note| complain(note));
    if added.is_empty() {
        return complain("nothing was changed");
    }
    let to_install: BTreeSet<_> =
        added.iter().filter(|entry| entry.needs_install).map(|entry| &entry.name).collect();
    complain("a server has no network but the hosts in its `allow`. Next:");
    complain("  start the daemon, or run `sandboxd config reload`");
    to_install.iter().for_each(|name| complain(&format!("  sudo sandboxd mcp install {name}")));
    complain(&format!("  in {}, replace each server with the one printed above", client_config.display()));
}
