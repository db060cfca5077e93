//! `sandboxd mcp data`: finds, fills and backs up the data folders of MCP servers.
//!
//! These commands work on the state directory, so they need root but no daemon.

use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};

use super::config_daemon::ConfigDaemon;
use crate::cli::{print_notice, table};
use sandboxd_config::{Config, ConfigSource, DataDirConfig, LiveConfig, caller_name};
use sandboxd_mcp::{DataFolder, DataOwner, Skipped};
use sandboxd_model::Escaped;
use sandboxd_model::units::format_size;

#[derive(Args)]
pub struct DataArgs {
    #[command(subcommand)]
    command: DataCommand,
    /// The daemon's config file [default: the running daemon's, or /etc/sandboxd/sandboxd.toml]
    #[arg(long, value_name = "FILE", global = true)]
    config: Option<PathBuf>,
    /// The state directory [default: the running daemon's, or that of the config]
    #[arg(long, value_name = "DIR", global = true)]
    state_dir: Option<PathBuf>,
}

#[derive(Subcommand)]
enum DataCommand {
    /// List a server's data folders
    Ls {
        /// The server's name in the operator's config
        name: String,
    },
    /// Copy the files of a data folder to a new folder on the host
    Get {
        #[command(flatten)]
        folder: FolderArgs,
        /// The folder to create
        destination: PathBuf,
    },
    /// Copy a file, or the contents of a folder, into a data folder
    Put {
        #[command(flatten)]
        folder: FolderArgs,
        /// The file or folder on the host
        source: PathBuf,
        /// Replace the files that the data folder has already
        #[arg(long)]
        replace: bool,
    },
}

#[derive(Args)]
struct FolderArgs {
    /// The server's name in the operator's config
    name: String,
    /// The caller who owns the folder [default: the user who ran sudo]
    #[arg(long, value_parser = caller_name)]
    caller: Option<String>,
    /// The user for whom that caller acts, as `mcp data ls` shows it
    #[arg(long, default_value = "", hide_default_value = true)]
    subject: String,
}

pub async fn run(DataArgs { command, config, state_dir }: DataArgs) -> Result<i32> {
    ensure!(rustix::process::geteuid().is_root(), "only root can reach the data folders; use sudo");
    let daemon = ConfigDaemon::find(config.clone()).await?;
    let file = config.or_else(|| Some(daemon.path.clone()).filter(|path| path.exists()));
    let state_dir = state_dir.or(daemon.state_dir());
    let config = LiveConfig::load(ConfigSource { file, state_dir, ..ConfigSource::default() })?.get();
    let state_dir = &config.state_dir;
    let open = |FolderArgs { name, caller, subject }| {
        let invoking_user = || format!("uid:{}", std::env::var("SUDO_UID").unwrap_or("0".into()));
        let owner = DataOwner { caller: caller.unwrap_or_else(invoking_user), subject };
        anyhow::Ok((settings(&config, &name)?, DataFolder::new(state_dir, &name, owner)?))
    };
    match command {
        DataCommand::Ls { name } => {
            settings(&config, &name)?;
            let row = |folder: DataFolder| {
                let disk = folder.disk_path();
                let size = disk.metadata().map(|file| format_size(file.len())).unwrap_or_default();
                [folder.owner.caller, folder.owner.subject, size, disk.display().to_string()]
            };
            let mut rows = Vec::from_iter(DataFolder::list(state_dir, &name)?.into_iter().map(row));
            rows.sort();
            table::print(["CALLER", "SUBJECT", "SIZE", "DISK"], rows)?;
            Ok(0)
        }
        DataCommand::Get { folder, destination } => Ok(report(&open(folder)?.1.get(&destination)?)),
        DataCommand::Put { folder, source, replace } => {
            let (settings, folder) = open(folder)?;
            source.metadata().with_context(|| format!("open {}", source.display()))?;
            folder.create_if_missing(settings, || Ok(()))?;
            let exists = |error: &anyhow::Error| {
                error
                    .downcast_ref::<io::Error>()
                    .is_some_and(|error| error.kind() == io::ErrorKind::AlreadyExists)
            };
            match folder.put(&source, replace) {
                Err(error) if exists(&error) => bail!("{error:#}; --replace overwrites it"),
                skipped => Ok(report(&skipped?)),
            }
        }
    }
}

fn settings<'a>(config: &'a Config, name: &str) -> Result<&'a DataDirConfig> {
    let entry = config.mcp.get(name).with_context(|| format!("the config has no [mcp.{}]", Escaped(name)))?;
    entry.data_dir.as_ref().with_context(|| format!("[mcp.{name}] has no `data_dir`"))
}

/// Names what a copy has left out, and returns the exit status.
fn report(skipped: &Skipped) -> i32 {
    for (path, why) in &skipped.examples {
        print_notice(&format!("left out {path:?}, because {why}"));
    }
    if skipped.count > skipped.examples.len() as u64 {
        print_notice(&format!("left out {} entries in all", skipped.count));
    }
    i32::from(skipped.count > 0)
}
