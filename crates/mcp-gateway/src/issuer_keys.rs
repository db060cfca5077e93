//! Reads an issuer's public keys, from a file or from the URL in the issuer's metadata.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use reqwest::Client;
use sandboxd_jwt::{SigningKey, signing_keys};
use sandboxd_model::{Escaped, clip};
use serde_json::Value;
use url::Url;

use crate::address::is_protected;

const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_DOCUMENT_BYTES: usize = 1 << 20;

pub enum KeySource {
    File(PathBuf),
    Metadata(Client),
}

impl KeySource {
    #[allow(
        deprecated,
        reason = "the provider has no post-quantum key exchange, but it is the one that sandboxd builds"
    )]
    pub fn metadata() -> Result<Self> {
        _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder()
            .user_agent(concat!("sandboxd/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .timeout(FETCH_TIMEOUT);
        Ok(Self::Metadata(client.build()?))
    }

    pub async fn read(&self, issuer: &str) -> Result<Vec<SigningKey>> {
        let (place, document) = match self {
            Self::File(path) => {
                (path.display().to_string(), tokio::fs::read(path).await.map_err(Error::from))
            }
            Self::Metadata(client) => {
                let url = find_keys_url(client, issuer).await?;
                (url.to_string(), fetch(client, url).await)
            }
        };
        let keys = document.and_then(|document| signing_keys(&document).map_err(Error::msg));
        keys.with_context(|| format!("read the issuer's keys from {place}"))
    }
}

/// Returns `jwks_uri` from the issuer's metadata, at the paths of RFC 8414 and of OpenID Connect.
async fn find_keys_url(client: &Client, issuer: &str) -> Result<Url> {
    let base = Url::parse(issuer)?;
    let path = base.path().trim_end_matches('/');
    let mut paths = vec![
        format!("/.well-known/oauth-authorization-server{path}"),
        format!("/.well-known/openid-configuration{path}"),
        format!("{path}/.well-known/openid-configuration"),
    ];
    paths.dedup();
    let mut problems = Vec::new();
    for path in paths {
        let mut url = base.clone();
        url.set_path(&path);
        match fetch(client, url.clone()).await.and_then(|metadata| read_keys_url(&metadata, issuer)) {
            Ok(keys_url) => return Ok(keys_url),
            Err(error) => problems.push(format!("{url}: {error:#}")),
        }
    }
    bail!("the issuer's metadata cannot be used, so check --issuer or pass --jwks: {}", problems.join("; "))
}

fn read_keys_url(metadata: &[u8], issuer: &str) -> Result<Url> {
    let metadata: Value = serde_json::from_slice(metadata).context("it is not JSON")?;
    let named = metadata["issuer"].as_str().unwrap_or_default();
    ensure!(named == issuer, "it is for the issuer \"{}\"", Escaped(&clip(named, 200)));
    let url = metadata["jwks_uri"].as_str().and_then(|url| Url::parse(url).ok());
    let is_allowed =
        |url: &Url| is_protected(url) && (url.scheme() == "https" || issuer.starts_with("http:"));
    url.filter(is_allowed).context("it has no https URL in jwks_uri")
}

async fn fetch(client: &Client, url: Url) -> Result<Vec<u8>> {
    let mut response = client.get(url).send().await.map_err(reqwest::Error::without_url)?;
    ensure!(response.status().is_success(), "the status is {}", response.status());
    let mut document = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        ensure!(document.len() + chunk.len() <= MAX_DOCUMENT_BYTES, "it is larger than 1 MiB");
        document.extend(chunk);
    }
    Ok(document)
}
