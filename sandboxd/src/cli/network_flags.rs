//! The flags for a new Run's private networks and host names.
//!
//! `flags` includes them. The doc comments on the clap fields are the `--help` text.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use clap::Args;
use clap::builder::NonEmptyStringValueParser;
use sandboxd_proto::v1;

/// Docker's name for having no network.
const NONE: &str = "none";

#[derive(Args, Default)]
pub struct NetworkFlags {
    /// Join a private network, on which your Runs reach each other by name; repeatable. Joining gives no
    /// egress. With `none`, the Run has no network at all, whatever its profile allows
    #[arg(long, alias = "net", value_name = "NAME", value_parser = parse_network)]
    network: Vec<String>,
    /// Another host name for the Run on each of its networks; repeatable
    #[arg(long, alias = "network-alias", value_name = "HOST", requires = "network")]
    alias: Vec<String>,
    /// The Run's hostname [default: its id]
    #[arg(long, value_name = "HOST", value_parser = NonEmptyStringValueParser::new())]
    hostname: Option<String>,
    /// Add a line to the Run's /etc/hosts; repeatable. It grants no egress
    #[arg(long, value_name = "NAME:IP", value_parser = parse_host)]
    add_host: Vec<(String, IpAddr)>,
}

impl NetworkFlags {
    /// Adds the flags to a request that already has its egress.
    pub fn add_to(mut self, request: &mut v1::CreateRunRequest) -> Result<()> {
        if self.network.iter().any(|name| name == NONE) {
            ensure!(
                self.network.iter().all(|name| name == NONE) && self.alias.is_empty(),
                "--network none cannot be combined with another network or with --alias"
            );
            ensure!(
                request.egress.iter().all(|egress| egress.allow.is_empty() && egress.host_ports.is_empty()),
                "--network none cannot be combined with --allow or --host-port"
            );
            request.omit_profile_egress = true;
            self.network.clear();
        }
        for (name, address) in self.add_host {
            let address = address.to_string();
            let earlier = request.extra_hosts.insert(name.clone(), address.clone());
            ensure!(
                earlier.is_none_or(|earlier| earlier == address),
                "--add-host: {name:?} is given two addresses, and can have only one"
            );
        }
        let membership =
            |name| v1::NetworkMembership { name, aliases: self.alias.clone(), ..Default::default() };
        request.networks = self.network.into_iter().map(membership).collect();
        request.hostname = self.hostname.unwrap_or_default();
        Ok(())
    }
}

/// Refuses the names that have a special meaning in Docker, so that they do not silently mean something else.
fn parse_network(name: &str) -> Result<String, &'static str> {
    match name.to_ascii_lowercase().as_str() {
        NONE => Ok(NONE.into()),
        "host" => {
            Err("a Run never shares the host's network; --host-port PORT reaches a server on the host, \
                       -p PORT publishes a port of the Run, and --allow HOST reaches other machines")
        }
        "bridge" | "default" => {
            Err("sandboxd has no default network; --allow HOST, or --allow '*', reaches \
                                     other machines, and a network of any other name connects your Runs")
        }
        mode if mode.starts_with("container:") => {
            Err("Runs cannot share a network stack; give both the same --network NAME instead")
        }
        _ => Ok(name.into()),
    }
}

/// Parses `NAME:IP` or `NAME=IP`. An IPv6 address may be in brackets.
fn parse_host(text: &str) -> Result<(String, IpAddr), String> {
    let (name, address) = text.split_once([':', '=']).ok_or("write NAME:IP")?;
    if address == "host-gateway" {
        return Err("the host has no address in a Run; pass --host-port PORT, which appears on the Run's \
                    127.0.0.1, and write that address here"
            .into());
    }
    let bare = address.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(address);
    Ok((name.into(), bare.parse().map_err(|_| format!("{address:?} is not an IP address"))?))
}
