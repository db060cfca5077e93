//! Credentials for tests of remote callers. The daemon listens with TLS on the loopback of the test's own
//! network namespace, and [`Authority`] issues the certificates and tokens that it accepts.

use std::fs;
use std::path::PathBuf;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use ring::rand::SystemRandom;
use ring::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair as _};
use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use crate::{Client, isolate_network, scratch_dir};

pub const URL: &str = "https://127.0.0.1:7443";

/// A certificate authority and a token issuer. Its folder holds the files that the daemon's config names.
pub struct Authority {
    dir: TempDir,
    pub issuer: CertifiedIssuer<'static, KeyPair>,
    token_key: EcdsaKeyPair,
}

pub fn base64url(bytes: impl AsRef<[u8]>) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(bytes)
}

/// Returns the current Unix time in seconds.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// Returns the claims of a valid token for `acme/alice`, with `changes` applied. A null removes a claim.
pub fn claims(changes: Value) -> Value {
    let mut claims = json!({"iss": "https://issuer.example.com", "aud": "sandboxd", "sub": "alice", "tenant": "acme", "exp": now() + 3600});
    let all = claims.as_object_mut().unwrap();
    all.extend(changes.as_object().unwrap().clone());
    all.retain(|_, value| !value.is_null());
    claims
}

pub fn jwt(header: Value, claims: Value, sign: impl FnOnce(&[u8]) -> Vec<u8>) -> String {
    let message = format!("{}.{}", base64url(header.to_string()), base64url(claims.to_string()));
    format!("{message}.{}", base64url(sign(message.as_bytes())))
}

impl Authority {
    /// Creates an authority, and moves this thread into a new network namespace.
    pub fn start() -> Self {
        isolate_network();
        Self::unrelated()
    }

    /// Creates an authority without changing the namespace. Every authority has the same name but its own
    /// keys, so a daemon must reject the credentials of a second one.
    pub fn unrelated() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let (scheme, random) = (&ECDSA_P256_SHA256_FIXED_SIGNING, SystemRandom::new());
        let token_key = EcdsaKeyPair::from_pkcs8(
            scheme,
            EcdsaKeyPair::generate_pkcs8(scheme, &random).unwrap().as_ref(),
            &random,
        )
        .unwrap();
        let authority = Self { dir: scratch_dir(), issuer, token_key };
        fs::write(authority.path("ca.pem"), authority.issuer.pem()).unwrap();
        authority.issue("server", CertificateParams::new(["127.0.0.1".into()]).unwrap());
        let (x, y) = authority.token_key.public_key().as_ref()[1..].split_at(32);
        let keys = json!({"keys": [{"kty": "EC", "crv": "P-256", "kid": "one", "x": base64url(x), "y": base64url(y)}]});
        fs::write(authority.path("jwks.json"), keys.to_string()).unwrap();
        authority
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Returns a `[remote]` table that accepts this authority's certificates and tokens. A test may append
    /// more keys to it.
    pub fn config(&self) -> String {
        let [certificate, key, ca, jwks] =
            ["server.pem", "server.key", "ca.pem", "jwks.json"].map(|name| self.path(name));
        format!(
            "[remote]\nlisten = '127.0.0.1:7443'\ncertificate = {certificate:?}\nkey = {key:?}\nclient_ca = {ca:?}\n\
             tokens = {{ issuer = 'https://issuer.example.com', audience = 'sandboxd', jwks = {jwks:?} }}\n"
        )
    }

    /// Returns the parameters of a client certificate for this caller. Empty parts are left out.
    pub fn subject(tenant: &str, user: &str, scope: &str) -> CertificateParams {
        let mut params = CertificateParams::default();
        let names = [
            (DnType::OrganizationName, tenant),
            (DnType::CommonName, user),
            (DnType::OrganizationalUnitName, scope),
        ];
        names
            .into_iter()
            .filter(|(_, text)| !text.is_empty())
            .for_each(|(kind, text)| params.distinguished_name.push(kind, text));
        params
    }

    /// Signs a certificate, and also writes it and its key to `NAME.pem` and `NAME.key`.
    pub fn issue(&self, name: &str, params: CertificateParams) -> Identity {
        let key = KeyPair::generate().unwrap();
        let certificate = params.signed_by(&key, &self.issuer).unwrap().pem();
        fs::write(self.path(&format!("{name}.pem")), &certificate).unwrap();
        fs::write(self.path(&format!("{name}.key")), key.serialize_pem()).unwrap();
        Identity::from_pem(certificate, key.serialize_pem())
    }

    /// Signs `message` with the key for tokens.
    pub fn sign(&self, message: &[u8]) -> Vec<u8> {
        self.token_key.sign(&SystemRandom::new(), message).unwrap().as_ref().into()
    }

    /// Returns a signed token whose claims are those that [`claims`] returns for `changes`.
    pub fn token(&self, changes: Value) -> String {
        jwt(json!({"alg": "ES256", "kid": "one"}), claims(changes), |message| self.sign(message))
    }

    /// Returns a client for the remote port, which presents `identity` if there is one.
    pub fn client(&self, identity: Option<Identity>) -> Client {
        let tls = ClientTlsConfig::new().ca_certificate(Certificate::from_pem(self.issuer.pem()));
        let tls = identity.into_iter().fold(tls, ClientTlsConfig::identity);
        Client(Endpoint::from_static(URL).tls_config(tls).unwrap().connect_lazy())
    }

    /// Issues a certificate for this caller, and returns a client that presents it.
    pub fn client_for(&self, tenant: &str, user: &str, scope: &str) -> Client {
        self.client(Some(self.issue(user, Self::subject(tenant, user, scope))))
    }
}
