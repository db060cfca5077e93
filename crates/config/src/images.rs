//! The `[images]` and `[registries."HOST"]` tables: the limits on images, and how to reach each registry.

use std::collections::BTreeMap;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use serde::Deserialize;
use toml::Spanned;

use super::SecretSource;
use super::pem::parse_certificates;
use super::values::{self, ConfigError, RawValue, duration, number, read_optional, size, text};
use sandboxd_model::limits::{self, Bounds};
use sandboxd_model::units::{GIB, MIB, TIB, format_size};
use sandboxd_model::{parse_absolute_path, parse_registry};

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

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "an [images] table")]
pub struct ImagesTable {
    max_size: Option<RawValue>,
    max_entries: Option<RawValue>,
    max_total: Option<RawValue>,
    timeout: Option<RawValue>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [registries.\"HOST\"] table")]
pub struct RegistryTable {
    username: Option<RawValue>,
    password_file: Option<RawValue>,
    ca_file: Option<RawValue>,
    plain_http: Option<bool>,
}

impl ImagesTable {
    pub fn read(&self) -> Result<ImageLimits, ConfigError> {
        let bytes = |raw, key, bounds| read_optional(raw, key, |text| size(text, bounds));
        Ok(ImageLimits {
            max_size: bytes(&self.max_size, "max_size", &SIZE)?.unwrap_or(32 * GIB),
            max_entries: read_optional(&self.max_entries, "max_entries", |text| number(text, &ENTRIES))?
                .unwrap_or(1_000_000),
            max_total: bytes(&self.max_total, "max_total", &limits::TRANSFER)?.unwrap_or(256 * GIB),
            timeout: read_optional(&self.timeout, "timeout", |text| duration(text, &limits::TTL))?
                .unwrap_or(Duration::from_secs(3600)),
        })
    }
}

/// Validates the `[registries."HOST"]` tables, and returns them by host.
pub fn registries(
    tables: &BTreeMap<Spanned<String>, RegistryTable>,
) -> Result<BTreeMap<String, RegistryConfig>, ConfigError> {
    let mut registries = BTreeMap::new();
    for (name, table) in tables {
        let refuse = |problem: String| ConfigError::at(name, "registries", problem);
        let host = parse_registry(name.get_ref()).map_err(refuse)?;
        let login = match (
            read_optional(&table.username, "username", text)?,
            read_optional(&table.password_file, "password_file", parse_absolute_path)?,
        ) {
            (Some(username), Some(file)) => Some((username, SecretSource::File(file))),
            (None, None) => None,
            _ => return Err(refuse(format!("{host} needs both `username` and `password_file`, or neither"))),
        };
        let ca_certificates =
            read_optional(&table.ca_file, "ca_file", |path| Ok(values::file(path, parse_certificates)?.1))?;
        let config = RegistryConfig {
            login,
            ca_certificates: ca_certificates.unwrap_or_default(),
            plain_http: table.plain_http,
        };
        if registries.insert(host.clone(), config).is_some() {
            return Err(refuse(format!("{host} is listed twice; drop one")));
        }
    }
    Ok(registries)
}
