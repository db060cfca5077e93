//! Parses, matches and compares the entries of an egress allowlist, such as `*.example.com:443`. The same
//! rules name the hosts that a secret may be sent to.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::address::{is_internal, is_loopback, is_public, unwrap_ipv4};
use super::{Host, HostName, clip};

/// The ports that a rule allows if it names no port.
pub const WEB_PORTS: [u16; 2] = [80, 443];
const SYNTAX_HELP: &str = "write example.com, *.example.com, *, 192.0.2.1, 192.0.2.0/24 or [2001:db8::1], with :PORT or :* if need be";

/// One entry of an allowlist: a set of hosts and a set of ports.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    hosts: Hosts,
    ports: Ports,
}

#[derive(Clone, Debug, PartialEq)]
enum Hosts {
    /// Every name, and every public address.
    Any,
    Name(HostName),
    /// `*.NAME`: every subdomain of the name, but not the name itself.
    Below(HostName),
    /// An address range. Unless the whole range is internal, only its public addresses match, so 0.0.0.0/0
    /// means the internet.
    Range(IpNet),
    /// A server behind a host port, as `localhost` or as one address. Only a secret can be bound to it, and
    /// always with one port. It permits no connection.
    Loopback(Host),
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ports {
    /// The rule names no port, which means [`WEB_PORTS`].
    Web,
    One(u16),
    Any,
}

impl Rule {
    /// Returns the narrowest rule that a person would write to allow this destination, or `None` if no rule
    /// can allow it.
    pub fn for_destination(host: &Host, port: Option<u16>) -> Option<Self> {
        let hosts = match host {
            Host::Name(name) => Hosts::Name(name.clone()),
            Host::Address(address) => Hosts::Range(unwrap_ipv4(*address).into()),
        };
        let ports = port.filter(|port| !WEB_PORTS.contains(port)).map_or(Ports::Web, Ports::One);
        parse(&Self { hosts, ports }.to_string()).ok()
    }

    /// Parses the host of a secret. Unlike an entry of an allowlist, it may be `localhost:PORT`.
    pub fn for_secret(text: &str) -> Result<Self, String> {
        let authority =
            text.trim().split_once("://").map_or(text.trim(), |(_, rest)| rest.trim_end_matches('/'));
        let Some(host) = Host::from_authority(authority.trim_end_matches('*')).filter(Host::is_localhost)
        else {
            return text.parse();
        };
        match authority.rsplit_once(':').and_then(|(_, port)| port.parse().ok()) {
            Some(port @ 1..) => Ok(Self { hosts: Hosts::Loopback(host), ports: Ports::One(port) }),
            _ => Err(format!("{host} has many servers; name the port of one, as in localhost:8080")),
        }
    }

    pub fn permits(&self, host: &Host, port: u16) -> bool {
        self.has_port(port) && self.matches_host(host)
    }

    /// Matches a destination against a rule that names a secret's host. Unlike in [`Rule::permits`], a rule
    /// without a port matches every port.
    pub fn is_bound_to(&self, host: &Host, port: u16) -> bool {
        let matches_host = match (&self.hosts, host) {
            // The name `localhost` stands for both addresses. A destination with that name is not a host
            // port.
            (Hosts::Loopback(Host::Name(_)), Host::Address(_)) => host.is_localhost(),
            (Hosts::Loopback(own), Host::Address(_)) => own == host,
            _ => self.matches_host(host),
        };
        (self.ports == Ports::Web || self.has_port(port)) && matches_host
    }

    /// Returns whether the rule permits `host` on at least one port.
    pub fn matches_host(&self, host: &Host) -> bool {
        match (&self.hosts, host) {
            (Hosts::Any, Host::Name(_)) => true,
            (Hosts::Name(own), Host::Name(name)) => own == name,
            (Hosts::Below(parent), Host::Name(name)) => name.is_below(parent),
            (_, Host::Address(address)) if is_loopback(*address) => false,
            (Hosts::Any, Host::Address(address)) => is_public(*address),
            (Hosts::Range(range), Host::Address(address)) => {
                range.contains(&unwrap_ipv4(*address)) && (is_internal(*range) || is_public(*address))
            }
            _ => false,
        }
    }

    /// Returns whether the rules in `wider` together permit everything that this rule permits.
    pub fn is_within(&self, wider: &[Self]) -> bool {
        let with_hosts = || wider.iter().filter(|rule| rule.hosts.includes(&self.hosts));
        match self.ports {
            Ports::Web => WEB_PORTS.iter().all(|port| with_hosts().any(|rule| rule.has_port(*port))),
            Ports::One(port) => with_hosts().any(|rule| rule.has_port(port)),
            Ports::Any => with_hosts().any(|rule| rule.ports == Ports::Any),
        }
    }

    pub fn shares_a_host_with(&self, other: &Self) -> bool {
        match (&self.hosts, &other.hosts) {
            (Hosts::Loopback(_), Hosts::Loopback(_)) => self.ports == other.ports,
            (own, other) => own.includes(other) || other.includes(own),
        }
    }

    /// Returns whether the rule allows hosts on the internet that it does not name individually.
    pub fn is_broad(&self) -> bool {
        match &self.hosts {
            Hosts::Any | Hosts::Below(_) => true,
            Hosts::Name(_) | Hosts::Loopback(_) => false,
            Hosts::Range(range) => !is_internal(*range) && range.prefix_len() < range.max_prefix_len(),
        }
    }

    /// Returns whether the rule is narrow enough for a secret: a name, a wildcard below a name, or a single
    /// address.
    pub fn can_bind_a_secret(&self) -> bool {
        match &self.hosts {
            Hosts::Any => false,
            Hosts::Name(_) | Hosts::Below(_) | Hosts::Loopback(_) => true,
            Hosts::Range(range) => range.prefix_len() == range.max_prefix_len(),
        }
    }

    fn has_port(&self, port: u16) -> bool {
        match self.ports {
            Ports::Web => WEB_PORTS.contains(&port),
            Ports::One(own) => own == port,
            Ports::Any => true,
        }
    }
}

impl Host {
    /// Returns whether this is `localhost`, `127.0.0.1` or `::1`, which are the names of a host port.
    pub fn is_localhost(&self) -> bool {
        match self {
            Self::Name(name) => name.as_str() == "localhost",
            Self::Address(address) => *address == Ipv4Addr::LOCALHOST || *address == Ipv6Addr::LOCALHOST,
        }
    }
}

impl Hosts {
    /// Returns whether every host in `other` is also in `self`.
    fn includes(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Any, Self::Range(range)) => !is_internal(*range),
            (Self::Any, _) => true,
            (Self::Below(parent), Self::Name(name)) => name.is_below(parent),
            (Self::Below(parent), Self::Below(name)) => name == parent || name.is_below(parent),
            (Self::Range(own), Self::Range(range)) => {
                own.contains(range) && is_internal(*own) == is_internal(*range)
            }
            _ => self == other,
        }
    }
}

impl FromStr for Rule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        parse(text.trim())
            .map_err(|advice| format!("\"{}\" is not a rule; {advice}", clip(&without_password(text), 100)))
    }
}

/// Removes everything before an `@`, so that an error does not quote the password in a pasted URL.
fn without_password(text: &str) -> String {
    text.rsplit_once('@').map_or(text.into(), |(_, rest)| format!("…@{rest}"))
}

fn parse(text: &str) -> Result<Rule, String> {
    let (text, default_ports) = match text.split_once("://") {
        None => (text, Ports::Web),
        Some((scheme, rest)) => {
            let port = match &scheme.to_ascii_lowercase()[..] {
                "http" => 80,
                "https" => 443,
                _ => return Err("leave out the scheme, and give its port, as in example.com:22".into()),
            };
            (rest.strip_suffix('/').unwrap_or(rest), Ports::One(port))
        }
    };
    let is_bare_ipv6 = !text.starts_with('[') && text.matches(':').count() > 1;
    let (hosts, ports) = match text.rsplit_once(':').filter(|(_, port)| !is_bare_ipv6 && !port.ends_with(']'))
    {
        None => (text, default_ports),
        Some((hosts, "*")) => (hosts, Ports::Any),
        Some((hosts, port)) => {
            let number = port.parse().ok().filter(|number| *number > 0 && !port.starts_with('+'));
            (
                hosts,
                Ports::One(number.ok_or("write HOST:PORT with a port from 1 to 65535, or HOST:* for all")?),
            )
        }
    };
    Ok(Rule { hosts: parse_hosts(hosts)?, ports })
}

fn parse_hosts(text: &str) -> Result<Hosts, String> {
    let loopback = "a Run has a loopback of its own; reach the host's with host_ports, or --host-port";
    let unbracketed = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
    if let Some(range) = parse_range(unbracketed)? {
        let is_only_loopback = is_loopback(range.network()) && is_loopback(range.broadcast());
        return if is_only_loopback { Err(loopback.into()) } else { Ok(Hosts::Range(range)) };
    }
    let name = |text| HostName::from_user_input(text).ok_or(SYNTAX_HELP);
    match text.strip_prefix("*.") {
        _ if text == "*" => Ok(Hosts::Any),
        _ if text.contains('/') => Err(format!("a rule has no path; {SYNTAX_HELP}")),
        Some(parent) => Ok(Hosts::Below(name(parent)?)),
        None if name(text)?.as_str() == "localhost" => Err(loopback.into()),
        None => Ok(Hosts::Name(name(text)?)),
    }
}

/// Parses an IP address or a CIDR range. Returns `None` if `text` does not start with an address.
pub fn parse_range(text: &str) -> Result<Option<IpNet>, String> {
    let (address, length) =
        text.split_once('/').map_or((text, None), |(address, length)| (address, Some(length)));
    let Ok(address) = address.parse::<IpAddr>() else { return Ok(None) };
    let Some(length) = length else { return Ok(Some(unwrap_ipv4(address).into())) };
    let range = length.parse().ok().and_then(|length| IpNet::new(address, length).ok());
    match range.ok_or("write a range as 192.0.2.0/24 or 2001:db8::/32")? {
        _ if unwrap_ipv4(address) != address => {
            Err("write an IPv4 range in its own form, as 192.0.2.0/24".into())
        }
        range if range != range.trunc() => {
            Err(format!("write {} for the range, or {address} alone", range.trunc()))
        }
        range => Ok(Some(range)),
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let hosts = match &self.hosts {
            Hosts::Any => "*".into(),
            Hosts::Name(name) => name.to_string(),
            Hosts::Loopback(host) => host.to_string(),
            Hosts::Below(parent) => format!("*.{parent}"),
            Hosts::Range(range) if range.prefix_len() == range.max_prefix_len() => range.addr().to_string(),
            Hosts::Range(range) => range.to_string(),
        };
        let port = match self.ports {
            Ports::Web => return formatter.write_str(&hosts),
            Ports::One(port) => port.to_string(),
            Ports::Any => "*".into(),
        };
        if hosts.contains(':') {
            write!(formatter, "[{hosts}]:{port}")
        } else {
            write!(formatter, "{hosts}:{port}")
        }
    }
}

impl TryFrom<String> for Rule {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::for_secret(&text)
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

#[cfg(test)]
#[path = "rule_tests.rs"]
mod tests;
