//! The `[remote]` table: the TCP listener, which always uses TLS, and the certificates and tokens that remote
//! callers authenticate with. The files that the table names are read here, and the gate checks callers.

mod revocation;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Once};
use std::time::SystemTime;

use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{RootCertStore, ServerConfig};
use serde::Deserialize;
use toml::Spanned;

use self::revocation::Revocations;
use super::pem;
use super::values::{self, ConfigError, RawValue, read_optional, text};

/// The rustls crypto provider for all of the daemon's TLS.
#[expect(
    deprecated,
    reason = "it has no post-quantum key exchange, but builds in seconds with only a C compiler"
)]
pub static CRYPTO_PROVIDER: LazyLock<Arc<CryptoProvider>> =
    LazyLock::new(|| Arc::new(ring::default_provider()));

/// The settings of the `[remote]` table, with the contents of the files that it names.
#[derive(Debug)]
pub struct RemoteConfig {
    pub listen: SocketAddr,
    pub tls: Arc<ServerConfig>,
    /// Verifies client certificates. It is `None` if the daemon accepts none.
    pub client_verifier: Option<Arc<dyn ClientCertVerifier>>,
    pub tokens: Option<TokenConfig>,
    /// The file with the daemon's private TLS key.
    pub key_file: PathBuf,
    /// The files that decide which callers are trusted: `client_ca`, `client_crl` and `jwks`.
    pub trust_files: Vec<PathBuf>,
    /// The expiry time of each revocation list in `client_crl`.
    pub revocation_expiries: Vec<SystemTime>,
    expiry_report: Once,
}

impl RemoteConfig {
    /// Logs an error, only once, if a revocation list has expired. The remote callers who are refused because
    /// of it see only a failed handshake.
    pub fn report_expired_revocations(&self) {
        if self.revocation_expiries.iter().any(|time| *time <= SystemTime::now()) {
            self.expiry_report.call_once(|| {
                tracing::error!(
                    "a list in client_crl is out of date, so its issuer's certificates are refused; replace it and reload"
                );
            });
        }
    }
}

/// The settings of the `[remote.tokens]` table, for verifying JSON Web Tokens.
#[derive(Debug)]
pub struct TokenConfig {
    pub issuer: String,
    pub audience: String,
    /// The name of the claim that holds the caller's tenant.
    pub tenant_claim: String,
    pub keys: Vec<SigningKey>,
}

/// One public key from the issuer's JWK set.
#[derive(Debug)]
pub struct SigningKey {
    pub id: Option<String>,
    /// The only algorithm that the key may be used with, if the JWK names one.
    pub algorithm: Option<Algorithm>,
    pub key: DecodingKey,
}

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields, default, expecting = "a [remote] table")]
pub struct RemoteTable {
    listen: Option<RawValue>,
    certificate: Option<RawValue>,
    key: Option<RawValue>,
    client_ca: Option<RawValue>,
    client_crl: Option<RawValue>,
    tokens: Option<TokensTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a [remote.tokens] table")]
struct TokensTable {
    issuer: RawValue,
    audience: RawValue,
    jwks: RawValue,
    tenant_claim: Option<RawValue>,
}

impl RemoteTable {
    pub fn read(table: &Spanned<Self>) -> Result<RemoteConfig, ConfigError> {
        let (settings, refuse) =
            (table.get_ref(), |problem: &dyn ToString| ConfigError::at(table, "remote", problem.to_string()));
        if settings.client_ca.is_none() && settings.tokens.is_none() {
            return Err(refuse(&"it needs `client_ca` or [remote.tokens], to tell who a caller is"));
        }
        let (Some(listen), Some(chain), Some(key)) = (&settings.listen, &settings.certificate, &settings.key)
        else {
            return Err(refuse(&"it needs `listen`, `certificate` and `key`; there is no TCP without TLS"));
        };
        let listen = values::read(listen, "listen", values::address)?;
        let (_, chain) = values::read(chain, "certificate", |path| values::file(path, pem::parse_items))?;
        // The parser's error is discarded, because it could quote a line of the private key.
        let private_key = |pem: &[u8]| {
            PrivateKeyDer::from_pem_slice(pem)
                .map_err(|_| "it has no private key in PEM that can be read without a password".into())
        };
        let (key_file, key) = values::read(key, "key", |path| values::file(path, private_key))?;

        let (crl_file, revocations) =
            read_optional(&settings.client_crl, "client_crl", |path| match settings.client_ca {
                Some(_) => values::file(path, Revocations::parse),
                None => Err("it needs `client_ca`".into()),
            })?
            .unzip();
        let (mut trust_files, revocations) = (Vec::from_iter(crl_file), revocations.unwrap_or_default());
        let client_verifier = settings.build_client_verifier(&revocations, &mut trust_files)?;
        let tokens = settings.tokens.as_ref().map(|tokens| tokens.read(&mut trust_files)).transpose()?;
        let verifier = client_verifier.clone().unwrap_or_else(WebPkiClientVerifier::no_client_auth);
        let builder = ServerConfig::builder_with_provider(CRYPTO_PROVIDER.clone())
            .with_safe_default_protocol_versions();
        let tls = builder
            .and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain, key));
        let mut tls =
            tls.map_err(|error| refuse(&format!("`certificate` and `key` cannot be used: {error}")))?;
        tls.alpn_protocols = vec![b"h2".into()];
        Ok(RemoteConfig {
            listen,
            tls: tls.into(),
            client_verifier,
            tokens,
            key_file,
            trust_files,
            revocation_expiries: revocations.expiries(),
            expiry_report: Once::new(),
        })
    }

    /// Builds the verifier of client certificates if `client_ca` is set, and adds that file to `files`.
    fn build_client_verifier(
        &self,
        revocations: &Revocations,
        files: &mut Vec<PathBuf>,
    ) -> Result<Option<Arc<dyn ClientCertVerifier>>, ConfigError> {
        let build = |pem: &[u8]| {
            let (mut roots, authorities) =
                (RootCertStore::empty(), revocations.without_revoked(pem::parse_items(pem)?));
            if authorities.is_empty() {
                return Err(
                    "`client_crl` revokes every authority in it; name another, or leave `client_ca` out"
                        .into(),
                );
            }
            authorities
                .into_iter()
                .try_for_each(|root| roots.add(root))
                .map_err(|error| error.to_string())?;
            // Every certificate below the CA is checked for revocation. A certificate is refused if its
            // issuer has no current revocation list.
            let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), CRYPTO_PROVIDER.clone())
                .with_crls(revocations.lists())
                .enforce_revocation_expiration();
            let builder = if self.tokens.is_some() { builder.allow_unauthenticated() } else { builder };
            builder.build().map_err(|error| error.to_string())
        };
        let (ca_file, verifier) =
            read_optional(&self.client_ca, "client_ca", |path| values::file(path, build))?.unzip();
        files.extend(ca_file);
        Ok(verifier)
    }
}

impl TokensTable {
    fn read(&self, files: &mut Vec<PathBuf>) -> Result<TokenConfig, ConfigError> {
        let (file, keys) = values::read(&self.jwks, "jwks", |path| values::file(path, signing_keys))?;
        files.push(file);
        let non_empty = |value: &str| if value.is_empty() { Err("it is empty".into()) } else { text(value) };
        Ok(TokenConfig {
            issuer: values::read(&self.issuer, "issuer", non_empty)?,
            audience: values::read(&self.audience, "audience", non_empty)?,
            tenant_claim: read_optional(&self.tenant_claim, "tenant_claim", non_empty)?
                .unwrap_or("tenant".into()),
            keys,
        })
    }
}

/// Parses a JWK set. Keys that are not for signing, and keys of unknown types, are skipped.
fn signing_keys(json: &[u8]) -> Result<Vec<SigningKey>, String> {
    let set: serde_json::Value = serde_json::from_slice(json.strip_prefix(b"\xef\xbb\xbf").unwrap_or(json))
        .map_err(|error| format!("it is not JSON: {error}"))?;
    let usable = |value: &serde_json::Value| {
        let jwk = Jwk::deserialize(value).ok()?;
        let is_shared_secret = matches!(jwk.algorithm, AlgorithmParameters::OctetKey(_));
        let is_for_signing =
            jwk.common.public_key_use.as_ref().is_none_or(|usage| *usage == PublicKeyUse::Signature);
        let algorithm = value["alg"].as_str().map(str::parse).transpose().ok()?;
        let key = DecodingKey::from_jwk(&jwk).ok().filter(|_| is_for_signing && !is_shared_secret)?;
        Some(SigningKey { id: jwk.common.key_id, algorithm, key })
    };
    let keys: Vec<_> = set["keys"].as_array().into_iter().flatten().filter_map(usable).collect();
    if keys.is_empty() { Err("it is not a JWK set with a public key for signing".into()) } else { Ok(keys) }
}
