//! Verifies JSON Web Tokens. The daemon uses this for remote callers, and the MCP gateway for its clients.

mod keys;
mod signatures;

use std::fmt;
use std::time::{Duration, SystemTime};

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation};
use serde_json::Value;

pub use self::keys::{SigningKey, signing_keys};

/// How many seconds before its `nbf` time a token is accepted, in case the issuer's clock is ahead. An
/// expired token gets no such allowance.
const NOT_BEFORE_LEEWAY_SECS: u64 = 60;

/// Why a token is not accepted. Its text is a phrase for a longer message, and quotes no part of the token.
#[derive(Debug, PartialEq)]
pub enum Refusal {
    NotJwt,
    CriticalExtension,
    NoMatchingKey,
    Expired,
    NotYetValid,
    OtherAudience,
    OtherIssuer,
    BadClaim(String),
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::NotJwt => "it is not a signed JWT",
            Self::CriticalExtension => "it has a critical extension",
            Self::NoMatchingKey => "it has no signature by any of the issuer's keys",
            Self::Expired => "it has expired",
            Self::NotYetValid => "it is not valid yet",
            Self::OtherAudience => "it is for another audience",
            Self::OtherIssuer => "it is from another issuer",
            Self::BadClaim(name) => return write!(formatter, "its claim \"{name}\" is missing or malformed"),
        })
    }
}

/// Checks the token's signature, issuer, audience and times, and returns its claims.
pub fn verify(token: &str, issuer: &str, audience: &str, keys: &[SigningKey]) -> Result<Value, Refusal> {
    signatures::install();
    let header = jsonwebtoken::decode_header(token).map_err(|_| Refusal::NotJwt)?;
    if header.crit.is_some() {
        return Err(Refusal::CriticalExtension);
    }
    let validation = validation(header.alg, issuer, audience);
    let keys = keys.iter().filter(|key| {
        key.algorithm.is_none_or(|algorithm| algorithm == header.alg)
            && key.id.as_ref().zip(header.kid.as_ref()).is_none_or(|(key_id, header_id)| key_id == header_id)
    });
    // The library checks claims only after the signature has matched. An error about a claim is therefore
    // final, and any other error means that the next key should be tried.
    for key in keys {
        let decoded = jsonwebtoken::decode::<Value>(token, &key.key, &validation);
        return Err(match decoded.map_err(|error| error.into_kind()) {
            Ok(decoded) => return Ok(decoded.claims),
            Err(ErrorKind::ExpiredSignature) => Refusal::Expired,
            Err(ErrorKind::ImmatureSignature) => Refusal::NotYetValid,
            Err(ErrorKind::InvalidAudience) => Refusal::OtherAudience,
            Err(ErrorKind::InvalidIssuer) => Refusal::OtherIssuer,
            Err(ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name)) => {
                Refusal::BadClaim(name)
            }
            Err(_) => continue,
        });
    }
    Err(Refusal::NoMatchingKey)
}

/// Returns the token's expiry without checking its signature. Use it only to decide when to call [`verify`]
/// again.
pub fn expiry(token: &str) -> Option<SystemTime> {
    expiry_in(&jsonwebtoken::dangerous::insecure_decode::<Value>(token).ok()?.claims)
}

/// Returns the time in the claim `exp`.
pub fn expiry_in(claims: &Value) -> Option<SystemTime> {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(claims["exp"].as_f64()? as u64))
}

/// Returns the scopes in the claim `scope` or `scp`, which is a list or a string of words.
pub fn scopes(claims: &Value) -> Vec<String> {
    match claims.get("scope").unwrap_or(&claims["scp"]) {
        Value::Array(scopes) => scopes.iter().filter_map(Value::as_str).map(Into::into).collect(),
        scopes => scopes.as_str().unwrap_or_default().split_whitespace().map(Into::into).collect(),
    }
}

fn validation(algorithm: Algorithm, issuer: &str, audience: &str) -> Validation {
    let mut validation = Validation::new(algorithm);
    validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
    validation.set_issuer(&[issuer]);
    validation.set_audience(&[audience]);
    // The library applies one leeway to both `nbf` and `exp`. The `reject_tokens_...` setting cancels it for
    // `exp`.
    Validation {
        validate_nbf: true,
        leeway: NOT_BEFORE_LEEWAY_SECS,
        reject_tokens_expiring_in_less_than: NOT_BEFORE_LEEWAY_SECS + 1,
        ..validation
    }
}
