//! The destination of a connection: a DNS name or an IP address. Names are normalized when they are parsed,
//! so that egress rules can compare them directly.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::address::unwrap_ipv4;
use super::clip;

/// A DNS name in lower-case ASCII, with no final dot. Names that a resolver could read as an IP address are
/// rejected.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct HostName(String);

impl HostName {
    /// Parses a name that is already ASCII, such as one from a packet.
    pub fn from_ascii(text: &str) -> Option<Self> {
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let is_label = |label: &str| {
            let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            (1..=63).contains(&label.len()) && label.bytes().all(allowed)
        };
        // The C library reads `127.1` and `0x7f000001` as addresses.
        let is_number = |label: &str| match label.strip_prefix("0x") {
            Some(digits) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
            None => label.bytes().all(|byte| byte.is_ascii_digit()),
        };
        let is_valid = name.len() <= 253 && !name.starts_with('-') && name.split('.').all(is_label);
        (is_valid && !name.rsplit('.').next().is_some_and(is_number)).then_some(Self(name))
    }

    /// Does the same as [`Self::from_ascii`], with a message for the caller if `text` is not a host name.
    pub fn parse(text: &str) -> Result<Self, String> {
        let problem = || format!("\"{}\" is not a host name; use letters, digits and `-_.`", clip(text, 80));
        Self::from_ascii(text).ok_or_else(problem)
    }

    /// Parses a name that a person typed. A name in a non-Latin script is converted to Punycode.
    pub fn from_user_input(text: &str) -> Option<Self> {
        Self::from_ascii(&idna::domain_to_ascii(text).ok()?)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns whether this name is a subdomain of `parent`, at any depth.
    pub fn is_below(&self, parent: &Self) -> bool {
        self.0.strip_suffix(&parent.0).is_some_and(|rest| rest.ends_with('.'))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Host {
    Name(HostName),
    Address(IpAddr),
}

impl Host {
    /// Parses an HTTP authority, `HOST[:PORT]`, and drops the port.
    pub fn from_authority(text: &str) -> Option<Self> {
        let has_port = |(_, port): &(&str, &str)| port.bytes().all(|byte| byte.is_ascii_digit());
        let host = text.rsplit_once(':').filter(has_port).map_or(text, |(host, _)| host);
        match host.strip_prefix('[') {
            Some(rest) => Some(Self::Address(rest.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?.into())),
            None => match host.parse() {
                Ok(address) => Some(Self::Address(IpAddr::V4(address))),
                Err(_) => HostName::from_ascii(host).map(Self::Name),
            },
        }
    }

    /// Compares two hosts. An IPv4-mapped or NAT64 address equals the IPv4 address inside it.
    pub fn is_same_as(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Address(one), Self::Address(other)) => unwrap_ipv4(*one) == unwrap_ipv4(*other),
            _ => self == other,
        }
    }

    pub fn with_port(&self, port: u16) -> String {
        match self {
            Self::Address(IpAddr::V6(address)) => format!("[{address}]:{port}"),
            _ => format!("{self}:{port}"),
        }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(formatter),
            Self::Address(address) => address.fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_authority_gives_one_host_or_none() {
        let host = |text| Host::from_authority(text).map(|host| host.to_string());
        assert_eq!(host("API.example.com.:8443").unwrap(), "api.example.com");
        assert_eq!(host("[2001:DB8::1]:80").unwrap(), "2001:db8::1");
        assert_eq!(host("192.0.2.1").unwrap(), "192.0.2.1");
        for text in [
            "",
            "a.test@b.test",
            "a.test:80:80",
            "a.test/x",
            "a.test,b.test",
            "2001:db8::1",
            "127.1",
            "0x7f",
            "a..test",
        ] {
            assert_eq!(host(text), None, "{text}");
        }
    }
}
