//! The public keys with which an issuer signs its tokens.

use jsonwebtoken::jwk::{AlgorithmParameters, Jwk, PublicKeyUse};
use jsonwebtoken::{Algorithm, DecodingKey};
use serde::Deserialize;

/// One public key from the issuer's JWK set.
#[derive(Debug)]
pub struct SigningKey {
    pub(crate) id: Option<String>,
    /// The only algorithm that the key may be used with, if the JWK names one.
    pub(crate) algorithm: Option<Algorithm>,
    pub(crate) key: DecodingKey,
}

/// Parses a JWK set. Keys that are not for signing, and keys of unknown types, are skipped.
pub fn signing_keys(json: &[u8]) -> Result<Vec<SigningKey>, String> {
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
