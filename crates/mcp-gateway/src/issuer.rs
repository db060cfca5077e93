//! Verifies access tokens, and keeps the issuer's keys current as the issuer rotates them.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use anyhow::{Error, ensure};
use sandboxd_jwt::{Refusal, SigningKey};
use sandboxd_model::{Digest, limits, lock};
use tokio::time::Instant;
use url::Url;

use crate::address::is_protected;
use crate::issuer_keys::KeySource;
use crate::own_key::{OWN_ISSUER, OwnKey};

const FILE_INTERVAL: Duration = Duration::from_secs(1);
const FETCH_INTERVAL: Duration = Duration::from_secs(5 * 60);
/// Anyone can send a token with an unknown key, so such tokens cause at most one fetch in this time.
const EARLY_FETCH_INTERVAL: Duration = Duration::from_secs(5);
/// How long the keys stay in use while the issuer cannot be reached.
const MAX_KEY_AGE: Duration = Duration::from_secs(60 * 60);
/// A stream ends after this long even if its token lasts longer.
const MAX_STREAM_AGE: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The one issuer whose tokens the gateway accepts.
pub struct Issuer {
    name: String,
    /// This is `None` for the gateway's own key, which does not change.
    source: Option<KeySource>,
    keys: Mutex<Keys>,
    last_early_fetch: tokio::sync::Mutex<Option<Instant>>,
}

struct Keys {
    /// This is empty while the keys cannot be read.
    current: Arc<[SigningKey]>,
    read_at: Instant,
}

/// What a valid token says.
pub struct Grant {
    /// The user, as `ISSUER#SUB`. Different issuers can give the same `sub` to different people.
    pub subject: String,
    pub scopes: Vec<String>,
    pub expires: Instant,
}

pub enum TokenError {
    Refused(Refusal),
    NoKeys,
}

impl Issuer {
    /// Accepts the tokens of `sandboxd mcp token`.
    pub fn own(key: &OwnKey) -> anyhow::Result<Self> {
        Ok(Self::new(OWN_ISSUER.into(), None, key.public_keys().map_err(Error::msg)?))
    }

    /// Accepts the tokens of an authorization server. Its metadata names its keys, unless `jwks` has them.
    pub async fn external(name: String, jwks: Option<PathBuf>) -> anyhow::Result<Self> {
        let is_valid = |url: Url| is_protected(&url) && url.query().is_none() && url.fragment().is_none();
        ensure!(Url::parse(&name).is_ok_and(is_valid), "--issuer must be an https URL with no query");
        let source = jwks.map_or_else(KeySource::metadata, |path| Ok(KeySource::File(path)))?;
        let keys = source.read(&name).await?;
        Ok(Self::new(name, Some(source), keys))
    }

    fn new(name: String, source: Option<KeySource>, keys: Vec<SigningKey>) -> Self {
        let keys = Keys { current: keys.into(), read_at: Instant::now() }.into();
        Self { name, source, keys, last_early_fetch: None.into() }
    }

    /// Returns the URL at which clients can log in, if there is one.
    pub(crate) fn authorization_server(&self) -> Option<&str> {
        self.source.is_some().then_some(&self.name)
    }

    pub(crate) async fn verify(&self, token: &str, audience: &str) -> Result<Grant, TokenError> {
        match self.verify_with_current_keys(token, audience) {
            Err(TokenError::NoKeys | TokenError::Refused(Refusal::NoMatchingKey))
                if matches!(self.source, Some(KeySource::Metadata(_))) =>
            {
                // The issuer may have a new key. Requests that arrive during the fetch wait for its result.
                let mut last = self.last_early_fetch.lock().await;
                if last.is_none_or(|last| last.elapsed() >= EARLY_FETCH_INTERVAL) {
                    // The time is also set first, because a client that disconnects cancels the fetch.
                    *last = Some(Instant::now());
                    self.refresh().await;
                    *last = Some(Instant::now());
                }
                self.verify_with_current_keys(token, audience)
            }
            outcome => outcome,
        }
    }

    fn verify_with_current_keys(&self, token: &str, audience: &str) -> Result<Grant, TokenError> {
        let keys = Some(lock(&self.keys).current.clone()).filter(|keys| !keys.is_empty());
        let claims = sandboxd_jwt::verify(token, &self.name, audience, &keys.ok_or(TokenError::NoKeys)?);
        let claims = claims.map_err(TokenError::Refused)?;
        let bad_claim = |name: &str| TokenError::Refused(Refusal::BadClaim(name.into()));
        let user = claims["sub"].as_str().filter(|user| !user.is_empty()).ok_or_else(|| bad_claim("sub"))?;
        let expiry = sandboxd_jwt::expiry_in(&claims).ok_or_else(|| bad_claim("exp"))?;
        let remaining = expiry.duration_since(SystemTime::now()).unwrap_or_default();

        let mut subject = format!("{}#{user}", self.name);
        if subject.len() > limits::MCP_SUBJECT_BYTES || subject.contains(char::is_control) {
            subject = Digest::sha256(subject).to_oci_string();
        }
        let expires = Instant::now() + remaining.min(MAX_STREAM_AGE);
        Ok(Grant { subject, scopes: sandboxd_jwt::scopes(&claims), expires })
    }

    /// Reads the keys again at intervals, so that a key that the issuer has withdrawn stops working.
    pub(crate) async fn keep_keys_current(&self) {
        let interval = match self.source {
            Some(KeySource::File(_)) => FILE_INTERVAL,
            Some(KeySource::Metadata(_)) => FETCH_INTERVAL,
            None => return std::future::pending().await,
        };
        loop {
            tokio::time::sleep(interval).await;
            self.refresh().await;
        }
    }

    async fn refresh(&self) {
        let Some(source) = &self.source else { return };
        let outcome = source.read(&self.name).await;
        let mut keys = lock(&self.keys);
        match outcome {
            Ok(current) => *keys = Keys { current: current.into(), read_at: Instant::now() },
            Err(_) if keys.current.is_empty() => {}
            // An operator who empties or deletes the file means to withdraw its keys.
            Err(error) if matches!(source, KeySource::File(_)) || keys.read_at.elapsed() > MAX_KEY_AGE => {
                tracing::error!("no token is accepted until the keys can be read: {error:#}");
                keys.current = Arc::default();
            }
            Err(error) => tracing::warn!("the earlier keys stay in use: {error:#}"),
        }
    }
}
