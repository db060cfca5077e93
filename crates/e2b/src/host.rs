//! Decides from a host name whether a request is for the endpoint itself or for a port of a sandbox.

use std::net::IpAddr;

use anyhow::ensure;
use http::uri::Authority;

/// The domain beneath which each port of a sandbox has the name `PORT-ID`.
pub struct Domain(String);

#[derive(Debug, PartialEq)]
pub enum Host {
    Endpoint,
    Sandbox { id: String, port: u16 },
}

impl Domain {
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        let name = text.trim_end_matches('.').to_ascii_lowercase();
        ensure!(
            name.split('.').all(is_label) && name.parse::<IpAddr>().is_err(),
            "--domain takes a name such as sandboxes.example.com, with no scheme, port or wildcard"
        );
        Ok(Self(name))
    }

    pub fn with_port(&self, port: Option<u16>) -> String {
        port.map_or_else(|| self.0.clone(), |port| format!("{}:{port}", self.0))
    }

    /// Returns `None` for a name that is not ours. A web page could make such a name resolve to this server.
    pub fn classify(&self, authority: &Authority) -> Option<Host> {
        let name = authority.host().trim_end_matches('.').to_ascii_lowercase();
        if name == self.0 || name == "localhost" || name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok() {
            return Some(Host::Endpoint);
        }
        match name.strip_suffix(&self.0)?.strip_suffix('.')? {
            "api" | "sandbox" => Some(Host::Endpoint),
            label => label.split_once('-').and_then(|(port, id)| Host::sandbox(id, port)),
        }
    }
}

impl Host {
    pub fn sandbox(id: &str, port: &str) -> Option<Self> {
        let port = port.parse().ok().filter(|port| *port != 0)?;
        is_label(id).then(|| Self::Sandbox { id: id.into(), port })
    }
}

fn is_label(text: &str) -> bool {
    (1..=63).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_addresses_and_names_of_the_domain_are_ours() {
        let domain = Domain::parse("Example.com.").unwrap();
        let classify = |text: &str| domain.classify(&text.parse().unwrap());
        for text in ["API.example.com:443", "example.com", "localhost:1", "127.0.0.1", "[::1]:80"] {
            assert_eq!(classify(text), Some(Host::Endpoint), "{text}");
        }
        assert_eq!(classify("80-a-b.example.com."), Some(Host::Sandbox { id: "a-b".into(), port: 80 }));
        for text in ["apiexample.com", "80-a.b.example.com", "0-a.example.com", "example.com.example.net"] {
            assert_eq!(classify(text), None, "{text}");
        }
    }
}
