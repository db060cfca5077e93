//! The `[images]` and `[registries."HOST"]` tables: the limits on images, and how to reach each registry.

use std::collections::BTreeMap;
use std::time::Duration;

use rustls::pki_types::CertificateDer;

use super::pem::parse_certificates;
use super::secrets::{self, SecretSource};
use super::table::Table;
use super::values::{duration, number, size, text};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::parse_registry;
use sandboxd_model::units::{GIB, MIB, TIB, format_size};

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
    for table in root.map("registries").tables(&["username", "password_file", "ca_file", "plain_http"]) {
        let has_only = |key, other| table.has(key) && table.is_certainly_absent(other);
        if has_only("username", "password_file") || has_only("password_file", "username") {
            table.error("it needs both `username` and `password_file`, or neither");
        }
        let config = RegistryConfig {
            login: table.get("username", &text).zip(secrets::file_source(&table, "password_file", false)),
            ca_certificates: table.file("ca_file", &parse_certificates).unwrap_or_default().1,
            plain_http: table.flag("plain_http"),
        };
        if let Some(host) = table.parse_name(&parse_registry)
            && registries.insert(host.clone(), config).is_some()
        {
            table.error(&format!("{host} is listed twice; drop one"));
        }
    }
    registries
}
