//! The `[images]` and `[registries."HOST"]` tables.

use std::collections::BTreeMap;
use std::time::Duration;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::Deserialize;
use toml::Spanned;

use super::SecretSource;
use super::values::{self, Problem, Raw, duration, number, optional, size, text};
use crate::model::limits::{self, Bounds};
use crate::model::units::{GIB, MIB, TIB, format_size};
use crate::model::{parse_registry, plain_absolute_path};

const SIZE: Bounds<u64> = Bounds { min: MIB, max: TIB, show: format_size };
const ENTRIES: Bounds<u64> = Bounds { min: 1, max: 100_000_000, show: |count| count.to_string() };

#[derive(Clone, Copy, Debug)]
pub struct ImageLimits {
    /// Of all the layers of one image, unpacked.
    pub max_size: u64,
    pub max_entries: u64,
    pub max_total: u64,
    pub timeout: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct RegistryConfig {
    /// A user's name, and where the password is.
    pub login: Option<(String, SecretSource)>,
    /// Beside the host's own.
    pub authorities: Vec<CertificateDer<'static>>,
    pub plain_http: Option<bool>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "an [images] table")]
pub struct ImagesTable {
    max_size: Option<Raw>,
    max_entries: Option<Raw>,
    max_total: Option<Raw>,
    timeout: Option<Raw>,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [registries.\"HOST\"] table")]
pub struct RegistryTable {
    username: Option<Raw>,
    password_file: Option<Raw>,
    ca_file: Option<Raw>,
    plain_http: Option<bool>,
}

impl ImagesTable {
    pub fn read(&self) -> Result<ImageLimits, Problem> {
        let bytes = |raw, key, bounds| optional(raw, key, |text| size(text, bounds));
        Ok(ImageLimits {
            max_size: bytes(&self.max_size, "max_size", &SIZE)?.unwrap_or(32 * GIB),
            max_entries: optional(&self.max_entries, "max_entries", |text| number(text, &ENTRIES))?
                .unwrap_or(1_000_000),
            max_total: bytes(&self.max_total, "max_total", &limits::TRANSFER)?.unwrap_or(256 * GIB),
            timeout: optional(&self.timeout, "timeout", |text| duration(text, &limits::TTL))?
                .unwrap_or(Duration::from_secs(3600)),
        })
    }
}

pub fn registries(
    tables: &BTreeMap<Spanned<String>, RegistryTable>,
) -> Result<BTreeMap<String, RegistryConfig>, Problem> {
    let mut registries = BTreeMap::new();
    for (name, table) in tables {
        let refuse = |problem: String| Problem::at(name, "registries", problem);
        let host = parse_registry(name.get_ref()).map_err(refuse)?;
        let login = match (
            optional(&table.username, "username", text)?,
            optional(&table.password_file, "password_file", plain_absolute_path)?,
        ) {
            (Some(username), Some(file)) => Some((username, SecretSource::File(file))),
            (None, None) => None,
            _ => return Err(refuse(format!("{host} needs both `username` and `password_file`, or neither"))),
        };
        let authorities =
            optional(&table.ca_file, "ca_file", |path| Ok(values::file(path, certificates)?.1))?;
        let config = RegistryConfig {
            login,
            authorities: authorities.unwrap_or_default(),
            plain_http: table.plain_http,
        };
        if registries.insert(host.clone(), config).is_some() {
            return Err(refuse(format!("{host} is listed twice; drop one")));
        }
    }
    Ok(registries)
}

fn certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let all = CertificateDer::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    all.filter(|all| !all.is_empty()).ok_or("it has no PEM certificate".into())
}
