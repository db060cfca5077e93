//! The `sandboxd config` commands, which check the config file, print its effective values, and make the
//! daemon reload it.
//!
//! The doc comments on the clap variants and fields are the `--help` text.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use sandboxd_config::{ConfigErrors, DEFAULT_FILE, Inspection};
use sandboxd_proto::v1;

use super::client::Client;
use super::errors::error_reason;
use super::{print_line, print_notice};

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Check a config file without starting anything
    ///
    /// This lists every error, with its line and its key. It also fails on mistakes that the daemon only
    /// warns about, such as a missing secret file, an unknown scope or a tenant that nobody is in.
    Check {
        #[command(flatten)]
        file: FileArgs,
        /// Fail only on errors that stop the daemon from starting
        #[arg(long)]
        startup_only: bool,
    },
    /// Print the effective values of a config file, including the defaults
    ///
    /// The output is itself a config file. It never has the value of a secret or the proxy's password. If the
    /// default file does not exist, this prints the built-in defaults.
    Show {
        #[command(flatten)]
        file: FileArgs,
        /// Print JSON instead of TOML
        #[arg(long)]
        json: bool,
        /// Print the values in `env` tables and the arguments of MCP servers, which are hidden by default
        #[arg(long)]
        reveal: bool,
    },
    /// Make the daemon reload its config and policy, as SIGHUP does
    ///
    /// If either is invalid, the daemon keeps its current config and policy.
    Reload,
}

#[derive(Args)]
pub struct FileArgs {
    /// The config file [default: /etc/sandboxd/sandboxd.toml]
    file: Option<PathBuf>,
    /// Another way to give FILE
    #[arg(long, value_name = "FILE", conflicts_with = "file")]
    config: Option<PathBuf>,
}

impl FileArgs {
    fn path(self) -> Option<PathBuf> {
        self.file.or(self.config)
    }
}

pub async fn dispatch(command: ConfigCommand) -> Result<()> {
    match command {
        ConfigCommand::Check { file, startup_only } => check(file, startup_only),
        ConfigCommand::Show { file, json, reveal } => show(file, json, reveal),
        ConfigCommand::Reload => reload().await,
    }
}

fn check(file: FileArgs, startup_only: bool) -> Result<()> {
    let file = file.path();
    if file.is_none() && matches!(Path::new(DEFAULT_FILE).try_exists(), Ok(false)) {
        bail!("there is no file {DEFAULT_FILE}, so the defaults apply; `sandboxd config show` prints them");
    }
    let file = file.unwrap_or(DEFAULT_FILE.into());
    let Inspection { profiles, warnings, .. } = Inspection::load(Some(&file), !startup_only)?;
    print_warnings(&warnings);
    Ok(print_line(format_args!("{} is valid. Profiles: {}", file.display(), profiles.join(", ")))?)
}

fn show(file: FileArgs, json: bool, reveal: bool) -> Result<()> {
    let inspection = Inspection::load(file.path().as_deref(), false)?;
    print_warnings(&inspection.warnings);
    let settings = inspection.into_settings(reveal);
    let text = if json { format!("{settings:#}") } else { toml::to_string(&settings)? };
    Ok(print_line(text.trim_end())?)
}

async fn reload() -> Result<()> {
    match Client::connect().await?.host().reload_config(v1::ReloadConfigRequest {}).await {
        Ok(reloaded) => print_warnings(&reloaded.into_inner().warnings),
        Err(status) if error_reason(&status).as_deref() == Some("BAD_CONFIG") => {
            return Err(ConfigErrors(status.message().lines().map(Into::into).collect()).into());
        }
        Err(status) => return Err(status.into()),
    }
    Ok(())
}

fn print_warnings(warnings: &[String]) {
    warnings.iter().for_each(|warning| print_notice(&format!("warning: {warning}")));
}
