//! `sandboxd mcp install`, `mcp pin` and `mcp unpin`. The daemon does the work; this module shows its
//! progress and asks for confirmation.

use std::io;

use anyhow::{Result, ensure};
use sandboxd_proto::v1;

use super::ask;
use crate::cli::client::Client;
use crate::cli::errors::error_reason;
use crate::cli::output_filter::OutputFilter;
use crate::cli::{print_line, stdio};
use sandboxd_model::Escaped;

pub async fn install(client: &Client, name: String) -> Result<()> {
    download(client, &name).await?;
    Ok(print_line(format_args!("Installed {name}."))?)
}

/// Installs a server, and shows the installer's output on stderr.
pub async fn download(client: &Client, name: &str) -> Result<()> {
    let request = v1::InstallMcpServerRequest { server: name.into() };
    let mut progress = client.mcp().install_mcp_server(request).await?.into_inner();
    let mut output_filter = OutputFilter::for_stream(&io::stderr());
    while let Some(response) = progress.message().await? {
        // Filter this output, because a package's untrusted scripts write it, and it goes to the terminal of
        // a user who has just run sudo.
        stdio::write_stderr(&output_filter.filter(&response.output.unwrap_or_default().data))?;
    }
    Ok(())
}

pub async fn unpin(client: &Client, name: String) -> Result<()> {
    let response = client.mcp().unpin_mcp_server(v1::UnpinMcpServerRequest { server: name.clone() }).await?;
    Ok(match response.into_inner().was_pinned {
        true => print_line(format_args!("Unpinned {name}.")),
        false => print_line(format_args!("{name} has no pin.")),
    }?)
}

/// Pins a server. If it differs from its previous pin, the user must accept the difference, unless `yes` is
/// set. A second request then pins the server only if it still has the digest that was accepted.
pub async fn pin(client: &Client, launch: v1::McpLaunch, yes: bool) -> Result<()> {
    let attempt = async |accept_digest| {
        let request = v1::PinMcpServerRequest { launch: Some(launch.clone()), accept_digest };
        client.mcp().pin_mcp_server(request).await.map(tonic::Response::into_inner)
    };
    let response = match attempt(String::new()).await {
        Err(status) if error_reason(&status).as_deref() == Some("LOGIN_REQUIRED") => {
            return Err(super::check::login_error(&launch.server));
        }
        response => response?,
    };
    stdio::write_stdout(response.difference.as_bytes())?;
    if !response.pinned {
        let is_accepted = yes
            || tokio::task::spawn_blocking(|| ask("Accept this difference? [y/N]"))
                .await??
                .starts_with(['y', 'Y']);
        ensure!(is_accepted, "the earlier pin stands; --yes accepts the difference");
        ensure!(
            attempt(response.digest).await?.pinned,
            "the server has changed again, so the earlier pin stands; if a prompt's text always varies, \
             list it in the entry's dynamic_prompts"
        );
    }
    for name in &response.withheld_prompts {
        print_line(format_args!(
            "The prompt \"{}\" is withheld, because it gave no text for the sample arguments. To allow it with \
             any text, list it in the entry's dynamic_prompts.",
            Escaped(name)
        ))?;
    }
    let tools = Escaped(&response.tools.join(", ")).to_string();
    Ok(print_line(format_args!(
        "Pinned {}: {}",
        launch.server,
        if tools.is_empty() { "no tools" } else { &tools }
    ))?)
}
