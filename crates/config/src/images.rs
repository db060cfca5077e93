//! The `[images]` and `[registries."HOST"]` tables: the limits on images, and how to reach each registry.

use std::collections::BTreeMap;
use std::time::Duration;

use rustls::pki_types::CertificateDer;

use super::pem::parse_certificates;
use super::secrets::{self, SecretSource};
use super::table::Table;
use super::values::{duration, number, size, text};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::units::{GIB, MIB, TIB, format_size};
use sandboxd_model::{Reference, clip, parse_registry};

const SIZE: Bounds<u64> = Bounds { min: MIB, max: TIB, show: format_size };
const ENTRIES: Bounds<u64> = Bounds { min: 1, max: 100_000_000, show: |count| count.to_string() };

/// The settings of the `[images]` table.
#[derive(Clone, Copy, Debug)]
pub struct ImageLimits {
    /// The most bytes that all the layers of one image may have when they are unpacked.
    pub max_size: u64,
    /// The most files, folders, links and whiteouts that all the layers of one image may have.
    pub max_entries: u64,
    /// The most bytes that all the stored images may take together.
    pub max_total: u64,
    pub timeout: Duration,
}

/// The settings of one `[registries."HOST"]` table.
#[derive(Clone, Debug, Default)]
pub struct RegistryConfig {
    /// The user name, and where to read the password.
    pub login: Option<(String, SecretSource)>,
    /// The CA certificates to trust in addition to the host's.
    pub ca_certificates: Vec<CertificateDer<'static>>,
    /// Whether to connect without TLS. By default, this is true only for a loopback registry with no
    /// `ca_file`.
    pub plain_http: Option<bool>,
    /// The servers to ask before the registry itself, in order.
    pub mirrors: Vec<Mirror>,
}

/// A server that has a registry's images. Its TLS settings and its login are in the table for its `host`.
#[derive(Clone, Debug)]
pub struct Mirror {
    pub host: String,
    /// What the mirror puts before the name of each repository. It is empty, or ends in a slash.
    pub prefix: String,
}

pub fn limits(root: &Table) -> ImageLimits {
    let table = root.table("images", &["max_size", "max_entries", "max_total", "timeout"]);
    ImageLimits {
        max_size: table.quantity_or("max_size", size, &SIZE, 32 * GIB),
        max_entries: table.quantity_or("max_entries", number, &ENTRIES, 1_000_000),
        max_total: table.quantity_or("max_total", size, &limits::TRANSFER, 256 * GIB),
        timeout: table.quantity_or("timeout", duration, &limits::TTL, Duration::from_secs(3600)),
    }
}

/// Reads the `[registries."HOST"]` tables, and returns them by host.
pub fn registries(root: &Table) -> BTreeMap<String, RegistryConfig> {
    let mut registries = BTreeMap::new();
    for table in
        root.map("registries").tables(&["username", "password_file", "ca_file", "plain_http", "mirrors"])
    {
        let has_only = |key, other| table.has(key) && table.is_certainly_absent(other);
        if has_only("username", "password_file") || has_only("password_file", "username") {
            table.error("it needs both `username` and `password_file`, or neither");
        }
        let config = RegistryConfig {
            login: table.get("username", &text).zip(secrets::file_source(&table, "password_file", false)),
            ca_certificates: table.file("ca_file", &parse_certificates).unwrap_or_default().1,
            plain_http: table.flag("plain_http"),
            mirrors: table.list("mirrors", &parse_mirror),
        };
        if let Some(host) = table.parse_name(&parse_registry)
            && registries.insert(host.clone(), config).is_some()
        {
            table.error(&format!("{host} is listed twice; drop one"));
        }
    }
    registries
}

/// Parses `HOST[:PORT][/PATH]`.
fn parse_mirror(text: &str) -> Result<Mirror, String> {
    let (host, path) = text.split_once('/').unwrap_or((text, ""));
    let prefix: String = path.split_terminator('/').flat_map(|part| [part, "/"]).collect();
    match (parse_registry(host), format!("{host}/{prefix}a").parse::<Reference>()) {
        (Ok(host), Ok(_)) => Ok(Mirror { host, prefix }),
        _ => Err(format!(
            "\"{}\" is not a mirror; write HOST, HOST:PORT or HOST/PATH, without https://",
            clip(text, 200)
        )),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mirror_is_a_host_with_an_optional_path() {
        let parse = |text| parse_mirror(text).map(|mirror| format!("{} {}", mirror.host, mirror.prefix));
        assert_eq!(parse("Mirror.test:5000/").unwrap(), "mirror.test:5000 ");
        assert_eq!(parse("mirror.test/cache/hub").unwrap(), "mirror.test cache/hub/");
        for text in ["", "mirror", "https://mirror.test", "mirror.test/../a", "mirror.test//a", "a.test/b?c"]
        {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
