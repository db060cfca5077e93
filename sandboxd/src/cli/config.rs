//! The `sandboxd config` commands, which check the config file and make the daemon reload it.
//!
//! The doc comments on the clap variants and fields are the `--help` text.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use sandboxd_config::{Config, DEFAULT_FILE};
use sandboxd_proto::v1;

use super::client::Client;
use super::{print_line, print_notice};

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Check a config file without starting anything
    Check {
        /// The config file to check [default: /etc/sandboxd/sandboxd.toml]
        file: Option<PathBuf>,
        /// Another way to give FILE
        #[arg(long, value_name = "FILE", conflicts_with = "file")]
        config: Option<PathBuf>,
    },
    /// Make the daemon reload its config and policy, as SIGHUP does
    ///
    /// If either is invalid, the daemon keeps its current config and policy.
    Reload,
}

pub async fn dispatch(command: ConfigCommand) -> Result<i32> {
    match command {
        ConfigCommand::Check { file, config } => {
            let file = file.or(config).unwrap_or(DEFAULT_FILE.into());
            let config = Config::load(Some(&file))?;
            print_warnings(&config.warnings());
            let profiles: Vec<_> = config.profiles.into_keys().collect();
            print_line(format_args!("{} is valid. Profiles: {}", file.display(), profiles.join(", ")))?;
        }
        ConfigCommand::Reload => {
            let reloaded = Client::connect().await?.host().reload_config(v1::ReloadConfigRequest {}).await?;
            print_warnings(&reloaded.into_inner().warnings);
        }
    }
    Ok(0)
}

fn print_warnings(warnings: &[String]) {
    warnings.iter().for_each(|warning| print_notice(&format!("warning: {warning}")));
}
