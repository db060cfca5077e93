//! `sandboxd mcp rm`, which removes a server's entry from the config file, and then has the daemon delete
//! what it has stored for the server.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use clap::Args;
use sandboxd_proto::v1;

use super::config_daemon::ConfigDaemon;
use super::config_file::ConfigFile;
use crate::cli::client::Client;
use crate::cli::{print_line, print_notice};
use sandboxd_config::table_name;
use sandboxd_model::closest_name;

#[derive(Args)]
pub struct RemoveArgs {
    /// The server's name in the operator's config
    name: String,
    /// Also delete every caller's data folder, including those that an earlier `mcp rm` kept
    #[arg(long)]
    delete_data: bool,
    /// The sandboxd config file to edit [default: the running daemon's, or /etc/sandboxd/sandboxd.toml]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

pub async fn remove(RemoveArgs { name, delete_data, config }: RemoveArgs) -> Result<i32> {
    table_name(&name).map_err(|problem| anyhow!("NAME: {problem}"))?;
    let daemon = ConfigDaemon::find(config).await?;
    // Without a daemon, the callers' logins would stay behind.
    if let Some(why) = daemon.why_unavailable() {
        bail!("nothing was removed, because {why}");
    }
    let (mut file, _lock) = ConfigFile::open(&daemon.path)?;
    let config = file.config().map_err(anyhow::Error::msg)?;
    let state_dir = daemon.state_dir().unwrap_or(config.state_dir.clone());
    let hint = closest_name(&name, config.mcp.keys().map(String::as_str));
    ensure!(
        config.mcp.contains_key(&name) || state_dir.join("mcp").join(&name).exists(),
        "{} has no [mcp.{name}]{}",
        daemon.path.display(),
        hint.map_or(String::new(), |near| format!("; did you mean {near}?"))
    );
    let notes = file.remove_entry(&name).map_err(|problem| anyhow!("nothing was removed: {problem}"))?;
    file.save()?;
    notes.iter().for_each(|note| print_notice(note));

    let purge = async |client: &Client| {
        let request = v1::PurgeMcpServerRequest { server: name.clone(), delete_data };
        let purged = client.mcp().purge_mcp_server(request).await?.into_inner();
        for (_, what) in [(purged.was_pinned, "pin"), (purged.had_logins, "logins")].iter().filter(|it| it.0)
        {
            print_notice(&format!("deleted its {what}"));
        }
        if delete_data {
            print_notice("deleted any data folders that it had");
        } else if purged.kept_data_folders > 0 {
            print_notice(&format!(
                "kept its callers' data in {}; `sandboxd mcp rm --delete-data {name}` deletes it",
                purged.kept_data_path
            ));
        }
        print_line(format_args!("Removed {name}. Remove it from your client's config too."))?;
        Ok(0)
    };
    daemon.run(purge).await
}
