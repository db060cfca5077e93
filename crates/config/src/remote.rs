//! The `[remote]` table: the TCP listener, which always uses TLS, and the certificates and tokens that remote
//! callers authenticate with. The files that the table names are read here, and the gate checks callers.

mod revocation;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Once};
use std::time::SystemTime;

use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::{RootCertStore, ServerConfig};
use sandboxd_jwt::{SigningKey, signing_keys};

use self::revocation::Revocations;
use super::pem;
use super::table::Table;
use super::values::{address, text};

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

/// Reads the table. Returns `None` if it is absent, or if a part of it is missing because of an error.
pub fn read(root: &Table) -> Option<RemoteConfig> {
    root.item("remote")?;
    let table = root.table("remote", &["listen", "certificate", "key", "client_ca", "client_crl", "tokens"]);
    if table.is_certainly_absent("client_ca") && table.is_certainly_absent("tokens") {
        table.error("it needs `client_ca` or [remote.tokens], to tell who a caller is");
    }
    if ["listen", "certificate", "key"].iter().any(|key| table.is_certainly_absent(key)) {
        table.error("it needs `listen`, `certificate` and `key`; there is no TCP without TLS");
    }
    let listen = table.get("listen", &address);
    let chain = table.file("certificate", &pem::parse_items);
    // The parser's error is discarded, because it could quote a line of the private key.
    let key = table.file("key", &|pem| {
        PrivateKeyDer::from_pem_slice(pem)
            .map_err(|_| "it has no private key in PEM that can be read without a password".into())
    });

    if let Some(item) = table
        .item("client_crl")
        .filter(|_| table.is_certainly_absent("client_ca") && !table.is_certainly_absent("tokens"))
    {
        item.error("it needs `client_ca`");
    }
    let (crl_file, revocations) = table.file("client_crl", &Revocations::parse).unzip();
    let revocations = revocations.unwrap_or_default();
    let (ca_file, client_verifier) =
        table.file("client_ca", &|pem| client_verifier(pem, &revocations, table.has("tokens"))).unzip();
    let (jwks_file, tokens) = tokens(&table).unzip();

    let ((_, chain), (key_file, key)) = (chain?, key?);
    let verifier = client_verifier.clone().unwrap_or_else(WebPkiClientVerifier::no_client_auth);
    let builder =
        ServerConfig::builder_with_provider(CRYPTO_PROVIDER.clone()).with_safe_default_protocol_versions();
    let tls =
        builder.and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain, key));
    let mut tls =
        tls.map_err(|error| table.error(&format!("`certificate` and `key` cannot be used: {error}"))).ok()?;
    tls.alpn_protocols = vec![b"h2".into()];
    Some(RemoteConfig {
        listen: listen?,
        tls: tls.into(),
        client_verifier,
        tokens,
        key_file,
        trust_files: [crl_file, ca_file, jwks_file].into_iter().flatten().collect(),
        revocation_expiries: revocations.expiries(),
        expiry_report: Once::new(),
    })
}

/// Builds the verifier of client certificates from the contents of `client_ca`.
fn client_verifier(
    pem: &[u8],
    revocations: &Revocations,
    accepts_tokens: bool,
) -> Result<Arc<dyn ClientCertVerifier>, String> {
    let (mut roots, authorities) =
        (RootCertStore::empty(), revocations.without_revoked(pem::parse_items(pem)?));
    if authorities.is_empty() {
        return Err(
            "`client_crl` revokes every authority in it; name another, or leave `client_ca` out".into()
        );
    }
    authorities.into_iter().try_for_each(|root| roots.add(root)).map_err(|error| error.to_string())?;
    // Every certificate below the CA is checked for revocation. A certificate is refused if its issuer has no
    // current revocation list.
    let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), CRYPTO_PROVIDER.clone())
        .with_crls(revocations.lists())
        .enforce_revocation_expiration();
    let builder = if accepts_tokens { builder.allow_unauthenticated() } else { builder };
    builder.build().map_err(|error| error.to_string())
}

/// Reads `[remote.tokens]`, and also returns the path of its `jwks`.
fn tokens(remote: &Table) -> Option<(PathBuf, TokenConfig)> {
    remote.item("tokens")?;
    let table = remote.table("tokens", &["issuer", "audience", "jwks", "tenant_claim"]);
    for key in ["issuer", "audience", "jwks"].into_iter().filter(|key| table.is_certainly_absent(key)) {
        table.error(&format!("it needs `{key}`"));
    }
    let non_empty = |value: &str| if value.is_empty() { Err("it is empty".into()) } else { text(value) };
    let (issuer, audience) = (table.get("issuer", &non_empty), table.get("audience", &non_empty));
    let tenant_claim = table.get_or("tenant_claim", &non_empty, "tenant");
    let (file, keys) = table.file("jwks", &signing_keys)?;
    Some((file, TokenConfig { issuer: issuer?, audience: audience?, tenant_claim, keys }))
}
