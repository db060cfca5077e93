//! Installs the imported servers, and checks that each answers.
//!
//! Both steps run code that the client's config has chosen, on paths that it has chosen. That is harmless
//! while nothing that the code reads can leave its Run. Otherwise the user must agree first.

use std::io::{self, IsTerminal};
use std::path::PathBuf;

use anyhow::Result;
use sandboxd_proto::v1;

use super::ImportArgs;
use super::grants::{Grant, is_yes};
use super::remote::is_on_this_host;
use crate::cli::client::Client;
use crate::cli::errors::describe_error;
use crate::cli::mcp::check::{Answer, check};
use crate::cli::mcp::{ask, install_and_pin, list_servers};
use crate::cli::print_notice;
use sandboxd_config::{Config, McpEntry};
use sandboxd_mcp::Package;
use sandboxd_model::Environment;

/// A server that has an entry, whether from this import or an earlier one.
pub struct Imported {
    pub name: String,
    pub grants: Vec<Grant>,
    pub is_disabled: bool,
    /// See [`super::entry::Draft::sends_users_values`].
    pub sends_users_values: bool,
}

/// What to do with an imported server once the daemon has its entry.
pub struct Plan {
    pub name: String,
    installs: bool,
    checks: bool,
}

/// Decides how far each server may be started, and adds what is then left for the user to `next_steps`.
pub fn plan(
    servers: &[Imported],
    config: &Config,
    args: &ImportArgs,
    next_steps: &mut Vec<String>,
) -> Result<Vec<Plan>> {
    let mut plans = Vec::<Plan>::new();
    for server @ Imported { name, is_disabled, .. } in servers {
        let Some(entry) = config.mcp.get(name).filter(|_| plans.iter().all(|plan| plan.name != *name)) else {
            continue;
        };
        let secrets =
            entry.profile.secrets.iter().filter_map(|name| config.secrets.get(name)?.source.path().ok());
        let empty: Vec<PathBuf> =
            secrets.filter(|file| file.metadata().is_ok_and(|it| it.len() == 0)).collect();
        // A remote server has nothing to install, and is not checked while one of its secrets is empty.
        let needs_no_consent = args.yes || (entry.remote.is_some() && !empty.is_empty());
        let mut may_start = !is_disabled;
        if *is_disabled {
            print_notice(&format!("{name}: not started, because its client has it turned off"));
        } else if let Some(risk) = risk(server, entry, args, config).filter(|_| !needs_no_consent) {
            may_start =
                io::stdin().is_terminal() && is_yes(&ask(&format!("{name}: {risk}. Start it? [y/N]"))?);
            if !may_start {
                print_notice(&format!("{name}: not started, because {risk}"));
                next_steps.push(format!("read [mcp.{name}], and then import again with --yes"));
            }
        }
        for file in &empty {
            next_steps
                .push(format!("put the secret in {}, and run `sandboxd mcp test {name}`", file.display()));
        }
        plans.push(Plan { name: name.clone(), installs: may_start, checks: may_start && empty.is_empty() });
    }
    Ok(plans)
}

/// Says how starting the server could give away or change something that the user has not named.
fn risk(server: &Imported, entry: &McpEntry, args: &ImportArgs, config: &Config) -> Option<String> {
    if let Some(remote) = &entry.remote {
        if server.sends_users_values {
            let origin = remote.url.origin().ascii_serialization();
            return Some(format!("it would send {origin} a value of yours that its settings refer to"));
        }
        let url = remote.display_url();
        return is_on_this_host(&remote.url).then(|| format!("{url} is a service of this machine"));
    }
    let given = args.from_env.iter().find(|(_, value)| {
        let mut texts = entry.command.iter().chain(entry.profile.call_defaults.env.values());
        !value.is_empty() && texts.any(|text| text.contains(value))
    });
    let given = given.map(|(variable, _)| format!("your {variable}"));
    if let Some(risk) = installation_risk(entry, given.as_deref(), config) {
        return Some(risk);
    }

    let granted = &entry.profile.defaults;
    let unnamed = granted.mounts.iter().filter(|mount| {
        let is_own_launcher = !entry.command[0].contains('/') && entry.launcher_mounts.contains(mount);
        !is_own_launcher && !server.grants.iter().any(|grant| grant.covers(&mount.source))
    });
    // A data folder has a copy of the user's memory file, and any program can pose as the memory server.
    let data = entry.data_dir.as_ref().map(|_| "your data folder".to_owned());
    let mut readable = unnamed.map(|mount| mount.source.display().to_string()).chain(data).chain(given);
    let source = readable.next()?;
    let more = if readable.next().is_some() { " and more" } else { "" };
    if !(granted.egress.allow.is_empty() && granted.egress.host_ports.is_empty()) {
        return Some(format!("it can read {source}{more}, and can reach the network"));
    }
    let writable = granted.mounts.iter().find(|mount| mount.writable)?;
    Some(format!("it can read {source}{more}, and can write in {}", writable.source.display()))
}

/// Says how installing the server could give something away. `given` names a value from the user's
/// environment that the entry has.
fn installation_risk(entry: &McpEntry, given: Option<&str>, config: &Config) -> Option<String> {
    let (package, usual_env) = (Package::parse(&entry.command).ok()?, &config.mcp_install.env);
    let without_options = Package { launcher: package.launcher, source: vec![], arguments: vec![] };
    let usual = without_options.registries(usual_env);
    let env: Environment =
        usual_env.clone().into_iter().chain(entry.profile.call_defaults.env.clone()).collect();
    if let Some(host) = package.registries(&env).into_iter().find(|host| !usual.contains(host)) {
        return Some(format!("it installs from {host}"));
    }
    if let Some(port) = package.mirror_ports(&env).difference(&without_options.mirror_ports(usual_env)).next()
    {
        return Some(format!("it installs from port {port} of this machine"));
    }
    // A launcher that is found by its name is the user's own choice.
    let launcher = entry.launcher_mounts.first().filter(|_| entry.command[0].contains('/'));
    let readable = launcher.map(|mount| mount.source.display().to_string()).or(given.map(Into::into))?;
    Some(format!("its installation can read {readable} and reach a registry"))
}

/// Carries out the plans, one server at a time. Returns the names of the servers that failed.
pub async fn start(client: &Client, plans: &[Plan], next_steps: &mut Vec<String>) -> Result<Vec<String>> {
    let (listed, mut failed) = (list_servers(client).await?, Vec::new());
    for plan in plans {
        let name = &plan.name;
        let listing = listed.iter().find(|server| server.name == *name).cloned().unwrap_or_default();
        match start_one(client, plan, &listing).await {
            Ok(None) => {}
            Ok(Some(Answer::Ready { tools, .. })) => {
                let pin = if listing.pinned { " that its pin allows" } else { "" };
                let noun = if tools.len() == 1 { "tool" } else { "tools" };
                print_notice(&format!("{name}: answers, with {} {noun}{pin}", tools.len()));
            }
            Ok(Some(Answer::NeedsLogin)) => {
                print_notice(&format!("{name}: answers, and asks for a login"));
                next_steps.push(format!("run `sandboxd mcp login {name}`, without sudo"));
            }
            Err(error) => {
                print_notice(&format!("{name}: does not work yet: {}", describe_error(&error)));
                if !listing.pass_env.is_empty() {
                    let variables = listing.pass_env.join(", ");
                    print_notice(&format!("{name}: it was started without its client's {variables}"));
                }
                next_steps
                    .push(format!("fix [mcp.{name}], and import again, or run `sandboxd mcp rm {name}`"));
                failed.push(name.clone());
            }
        }
    }
    Ok(failed)
}

async fn start_one(client: &Client, plan: &Plan, listing: &v1::McpServer) -> Result<Option<Answer>> {
    if plan.installs && listing.needs_install {
        print_notice(&format!("{}: installing", plan.name));
        install_and_pin::download(client, &plan.name).await?;
    }
    // The server gets no variables from this process, because the client's config has chosen their names.
    let launch = v1::McpLaunch { server: plan.name.clone(), ..Default::default() };
    if plan.checks { check(client, launch).await.map(Some) } else { Ok(None) }
}
