//! Parses the ports of `forward` and `-p`, and listens on them. Only the loopback address can be used.

use std::net::{Ipv4Addr, TcpListener};

use anyhow::{Context, Result, ensure};

/// A port of this machine, and the port in the Run to which it leads. A local port of 0 picks a free one.
#[derive(Clone, Copy)]
pub struct PortPair {
    local: u16,
    in_run: u16,
}

/// A listening socket of this machine, and the port in the Run to which it leads.
pub struct BoundPort {
    pub listener: TcpListener,
    pub in_run: u16,
}

/// Parses a port of `forward`, where a single number is used on both sides.
pub fn parse_forwarded(text: &str) -> Result<PortPair, String> {
    parse(text).map(|(local, in_run)| PortPair { local: local.unwrap_or(in_run), in_run })
}

/// Parses a port of `-p`, where a single number gets a free local port, as in Docker.
pub fn parse_published(text: &str) -> Result<PortPair, String> {
    parse(text).map(|(local, in_run)| PortPair { local: local.unwrap_or(0), in_run })
}

/// Parses `[[127.0.0.1:]LOCAL:]PORT[/tcp]` into the local port, if there is one, and the port in the Run.
fn parse(text: &str) -> Result<(Option<u16>, u16), String> {
    let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let mut parts = ports.rsplitn(3, ':');
    let (in_run, local, address) = (parts.next().unwrap_or_default(), parts.next(), parts.next());
    if protocol != "tcp" {
        return Err(format!("only tcp can be forwarded, and not {protocol:?}"));
    } else if let Some(address) = address.filter(|address| !["127.0.0.1", "localhost"].contains(address)) {
        return Err(format!(
            "sandboxd listens only on 127.0.0.1, and not on {address:?}; leave the address out"
        ));
    }
    let number = |part: &str| {
        part.parse().map_err(|_| format!("{part:?} is not one port up to 65535; write PORT or LOCAL:PORT"))
    };
    let local = match local {
        Some("") if address.is_some() => Some(0),
        local => local.map(number).transpose()?,
    };
    match number(in_run)? {
        0 => Err("the port in the Run cannot be 0".into()),
        in_run => Ok((local, in_run)),
    }
}

/// Listens on all of the local ports, or on none of them.
pub fn bind(pairs: &[PortPair]) -> Result<Vec<BoundPort>> {
    for (index, &PortPair { local, .. }) in pairs.iter().enumerate() {
        let is_new = local == 0 || pairs[..index].iter().all(|earlier| earlier.local != local);
        ensure!(is_new, "the local port {local} is given twice");
    }
    let bind_one = |&PortPair { local, in_run }: &PortPair| {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, local));
        Ok(BoundPort { listener: listener.with_context(|| format!("listen on port {local}"))?, in_run })
    };
    pairs.iter().map(bind_one).collect()
}

impl BoundPort {
    /// Returns the line that tells the user where the port leads.
    pub fn describe(&self, run_id: &str) -> Result<String> {
        Ok(format!("{} leads to port {} of {run_id}", self.listener.local_addr()?, self.in_run))
    }
}
