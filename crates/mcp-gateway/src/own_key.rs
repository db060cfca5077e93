//! The key with which `sandboxd mcp token` signs tokens, for a gateway that has no authorization server.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::signature::{Ed25519KeyPair, KeyPair};
use sandboxd_http_server::secret_file::read_or_create;
use sandboxd_jwt::SigningKey;
use sandboxd_model::{Digest, unix_seconds};
use serde_json::json;
use url::Url;

use crate::resource::Resource;

/// The issuer of these tokens. It is not a URL, so it differs from that of any authorization server.
pub const OWN_ISSUER: &str = "local";
const MIN_SECRET_BYTES: usize = 32;

pub struct OwnKey(Ed25519KeyPair);

impl OwnKey {
    /// Derives the key from the random secret in the file at `path`, which is created if it does not exist.
    pub fn load(path: &Path) -> Result<Self> {
        let secret = read_or_create(path, &BASE64_URL_SAFE_NO_PAD.encode(rand::random::<[u8; 32]>()))?;
        ensure!(
            secret.len() >= MIN_SECRET_BYTES,
            "the key in {} is too short; delete the file",
            path.display()
        );
        let pair = Ed25519KeyPair::from_seed_unchecked(&Digest::sha256(secret).0);
        Ok(Self(pair.map_err(|error| anyhow!("{error}"))?))
    }

    pub(crate) fn public_keys(&self) -> Result<Vec<SigningKey>, String> {
        let point = BASE64_URL_SAFE_NO_PAD.encode(self.0.public_key());
        let set = json!({"keys": [{"kty": "OKP", "crv": "Ed25519", "alg": "EdDSA", "x": point}]});
        sandboxd_jwt::signing_keys(set.to_string().as_bytes())
    }

    /// Returns a token for the resource at `url`. With no `scopes`, it allows every request to that resource.
    pub fn issue(&self, url: &str, subject: &str, scopes: &[String], ttl: Duration) -> Result<String> {
        let parsed = Url::parse(url).ok().and_then(|url| Some((Resource::from_path(url.path())?, url)));
        let (resource, url) = parsed
            .context("give one of the URLs that the gateway prints, which end in /mcp/NAME or /sandbox")?;
        let full_scope = resource.full_scope();
        for scope in scopes {
            ensure!(
                crate::scopes::belongs_to(scope, &full_scope),
                "the scopes of this URL are {full_scope}, and those that start with {full_scope}:"
            );
        }
        let now = unix_seconds(SystemTime::now());
        let claims = json!({
            "iss": OWN_ISSUER,
            "sub": subject,
            "aud": url.origin().ascii_serialization() + url.path(),
            "scope": if scopes.is_empty() { full_scope } else { scopes.join(" ") },
            "iat": now,
            "exp": now.saturating_add_unsigned(ttl.as_secs()),
        });
        let parts = [json!({"alg": "EdDSA", "typ": "at+jwt"}), claims];
        let signed = parts.map(|part| BASE64_URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        Ok(format!("{signed}.{}", BASE64_URL_SAFE_NO_PAD.encode(self.0.sign(signed.as_bytes()))))
    }
}
