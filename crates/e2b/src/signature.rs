//! Checks the signed URLs with which a file is downloaded or uploaded without a token.

use std::time::SystemTime;

use axum::extract::{Query, Request};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use http::Method;
use ring::digest::{Context, SHA256};
use sandboxd_model::unix_seconds;
use serde::Deserialize;

use crate::error::{Error, Result};
use crate::key::{Key, TokenKind, is_same};

/// The query of a signed URL. The SDK computes the signature from the sandbox's access token.
#[derive(Deserialize)]
pub struct SignedUrl {
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    signature: Option<String>,
    signature_expiration: Option<i64>,
    #[serde(skip)]
    operation: &'static str,
}

impl SignedUrl {
    /// Returns `None` if the request is not for a signed URL.
    pub fn of(request: &Request) -> Result<Option<Self>> {
        let operation = match (request.uri().path(), request.method()) {
            ("/files", &Method::GET | &Method::HEAD) => "read",
            ("/files", &Method::POST) => "write",
            _ => return Ok(None),
        };
        let Query(url) =
            Query::<Self>::try_from_uri(request.uri()).map_err(|it| Error::invalid(it.body_text()))?;
        if url.signature.is_none() {
            return Ok(None);
        }
        // The signed fields are joined with colons, so such a name could take over a part of the path.
        if url.username.contains(':') {
            return Err(Error::invalid("the user of a signed URL cannot contain a colon"));
        }
        if url.signature_expiration.is_some_and(|time| time < unix_seconds(SystemTime::now())) {
            return Err(Error::unauthenticated("signature is already expired"));
        }
        Ok(Some(Self { operation, ..url }))
    }

    /// Returns a function that tells whether the URL was signed for a key's sandbox. The path, which may be
    /// long, is hashed only once however many sandboxes are tried.
    pub fn matcher(&self) -> impl Fn(&Key, &str) -> bool {
        let Self { path, username, operation, .. } = self;
        let expiration = self.signature_expiration.map(|time| format!(":{time}")).unwrap_or_default();
        let mut start = Context::new(&SHA256);
        start.update(format!("{path}:{operation}:{username}:").as_bytes());
        move |key, id| {
            let mut hash = start.clone();
            hash.update((key.token(TokenKind::Access, id) + &expiration).as_bytes());
            let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(hash.finish()));
            self.signature.as_ref().is_some_and(|signature| is_same(&expected, signature))
        }
    }
}
