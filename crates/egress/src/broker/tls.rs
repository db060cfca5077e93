//! The broker's TLS client for real servers, its TLS server for Runs, and the certificate authority (CA) that
//! signs that server's certificates. Only Runs trust this CA.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName};
use rustls::{ClientConfig, RootCertStore, ServerConfig};
use tokio::io::BufReader;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector, client, server};

use super::client_stream::ClientStream;
use sandboxd_config::CRYPTO_PROVIDER;
use sandboxd_model::{Host, lock};

const KEY_FILE: &str = "broker-ca.key";
/// A leaf certificate is valid for this long both before and after it is issued, because a guest's clock may
/// be wrong.
const LEAF_VALIDITY: Duration = Duration::from_secs(7 * 24 * 3600);

/// The TLS state that all Runs share. The CA and the host's root certificates are not loaded until a Run with
/// a secret needs them.
pub struct Tls {
    key_file: PathBuf,
    authority: Mutex<Option<Arc<Authority>>>,
    client: LazyLock<Client, Box<dyn FnOnce() -> Client + Send>>,
}

/// What is needed to connect to real servers.
struct Client {
    config: ClientConfig,
    roots: Arc<RootCertStore>,
}

/// The broker's certificate authority.
pub struct Authority {
    pub certificate_pem: String,
    issuer: Issuer<'static, KeyPair>,
    leaf_key: KeyPair,
}

impl Tls {
    /// Servers are verified against the host's root certificates and those in `ca_file`.
    pub fn new(state_dir: &Path, ca_file: Option<&Path>) -> Result<Self> {
        let mut roots = RootCertStore::empty();
        if let Some(path) = ca_file {
            add_roots(&mut roots, path).with_context(|| format!("read egress.ca_file {}", path.display()))?;
        }
        let builder = ClientConfig::builder_with_provider(CRYPTO_PROVIDER.clone())
            .with_safe_default_protocol_versions()?;
        let client = move || {
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            let roots = Arc::new(roots);
            let mut config = builder.with_root_certificates(roots.clone()).with_no_client_auth();
            // A resumed TLS session would link one Run's connection to another Run's.
            config.resumption = rustls::client::Resumption::disabled();
            Client { config, roots }
        };
        Ok(Self {
            key_file: state_dir.join(KEY_FILE),
            authority: Mutex::default(),
            client: LazyLock::new(Box::new(client)),
        })
    }

    pub fn roots(&self) -> Arc<RootCertStore> {
        self.client.roots.clone()
    }

    pub fn authority(&self) -> Result<Arc<Authority>> {
        let mut authority = lock(&self.authority);
        match &*authority {
            Some(authority) => Ok(authority.clone()),
            None => {
                let opened = Authority::open(&self.key_file)
                    .with_context(|| format!("open {}", self.key_file.display()))?;
                Ok(authority.insert(Arc::new(opened)).clone())
            }
        }
    }

    pub(crate) async fn connect(
        &self,
        host: &Host,
        protocols: Vec<Vec<u8>>,
        server: BufReader<TcpStream>,
    ) -> io::Result<client::TlsStream<BufReader<TcpStream>>> {
        let mut config = self.client.config.clone();
        config.alpn_protocols = protocols;
        let name = ServerName::try_from(host.to_string()).map_err(io::Error::other)?;
        TlsConnector::from(Arc::new(config)).connect(name, server).await
    }

    pub(super) async fn accept(
        &self,
        host: &Host,
        protocol: Option<Vec<u8>>,
        client: ClientStream,
    ) -> io::Result<server::TlsStream<ClientStream>> {
        let config = self.authority().and_then(|authority| authority.server_config_for(host));
        let mut config = config
            .inspect_err(|error| tracing::error!("cannot issue a certificate: {error:#}"))
            .map_err(io::Error::other)?;
        config.alpn_protocols.extend(protocol);
        config.send_tls13_tickets = 0;
        TlsAcceptor::from(Arc::new(config)).accept(client).await
    }
}

fn add_roots(roots: &mut RootCertStore, path: &Path) -> Result<()> {
    for certificate in CertificateDer::pem_file_iter(path)? {
        roots.add(certificate?)?;
    }
    ensure!(!roots.is_empty(), "it has no PEM certificate");
    Ok(())
}

impl Authority {
    /// Loads the CA's key, and creates it if it is missing. Only the key is stored. The certificate is
    /// rebuilt with the same name and key each time, so Runs that have an earlier certificate still trust the
    /// CA.
    fn open(key_file: &Path) -> Result<Self> {
        if !key_file.try_exists()? {
            // A temporary file is created with access for its owner only.
            let mut file = tempfile::NamedTempFile::new_in(key_file.parent().unwrap_or(key_file))?;
            file.write_all(KeyPair::generate()?.serialize_pem().as_bytes())?;
            file.as_file().sync_all()?;
            file.persist(key_file)?;
        }
        let key = KeyPair::from_pem(&std::fs::read_to_string(key_file)?)?;
        let mut params = CertificateParams::default();
        // The agent's `rootfs/trust.rs` has the hash of this subject.
        params.distinguished_name.push(DnType::CommonName, "sandboxd credential broker");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let certificate_pem = params.self_signed(&key)?.pem();
        Ok(Self { certificate_pem, issuer: Issuer::new(params, key), leaf_key: KeyPair::generate()? })
    }

    /// Issues a certificate for `host`, and returns a server config that presents it.
    fn server_config_for(&self, host: &Host) -> Result<ServerConfig> {
        let mut params = CertificateParams::new([host.to_string()])?;
        params.distinguished_name.push(DnType::CommonName, "brokered by sandboxd");
        params.serial_number = Some(rand::random::<u64>().into());
        (params.not_before, params.not_after) =
            ((SystemTime::now() - LEAF_VALIDITY).into(), (SystemTime::now() + LEAF_VALIDITY).into());
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python 3.13 and later require this extension.
        params.use_authority_key_identifier_extension = true;
        let chain = vec![params.signed_by(&self.leaf_key, &self.issuer)?.into()];
        let key = PrivatePkcs8KeyDer::from(self.leaf_key.serialize_der());
        let builder = ServerConfig::builder_with_provider(CRYPTO_PROVIDER.clone())
            .with_safe_default_protocol_versions()?;
        Ok(builder.with_no_client_auth().with_single_cert(chain, key.into())?)
    }
}
