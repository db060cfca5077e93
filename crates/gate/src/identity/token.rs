//! Identifies a remote caller by a JSON Web Token from the issuer that the config names.

use std::time::{Duration, SystemTime};

use jsonwebtoken::errors::ErrorKind;
use jsonwebtoken::{Algorithm, Validation};
use serde_json::Value;

use super::{Claims, signatures};
use sandboxd_config::TokenConfig;
use sandboxd_model::clip;

/// How many seconds before its `nbf` time a token is accepted, in case the issuer's clock is ahead. An
/// expired token gets no such allowance.
const NOT_BEFORE_LEEWAY_SECS: u64 = 60;

/// Verifies the token and returns its claims. The error is a phrase for a longer message, and quotes no part
/// of the token.
pub fn verify(token: &str, issuer: &TokenConfig) -> Result<Claims, String> {
    signatures::install();
    let header = jsonwebtoken::decode_header(token).map_err(|_| "it is not a signed JWT")?;
    if header.crit.is_some() {
        return Err("it has a critical extension".into());
    }
    let validation = validation(header.alg, issuer);
    let keys = issuer.keys.iter().filter(|key| {
        key.algorithm.is_none_or(|algorithm| algorithm == header.alg)
            && key.id.as_ref().zip(header.kid.as_ref()).is_none_or(|(key_id, header_id)| key_id == header_id)
    });
    // The library checks claims only after the signature has matched. An error about a claim is therefore
    // final, and any other error means that the next key should be tried.
    for key in keys {
        return Err(
            match jsonwebtoken::decode::<Value>(token, &key.key, &validation)
                .map_err(|error| error.into_kind())
            {
                Ok(decoded) => return read_claims(&decoded.claims, &issuer.tenant_claim),
                Err(ErrorKind::ExpiredSignature) => "it has expired".into(),
                Err(ErrorKind::ImmatureSignature) => "it is not valid yet".into(),
                Err(ErrorKind::InvalidAudience) => "it is for another audience".into(),
                Err(ErrorKind::InvalidIssuer) => "it is from another issuer".into(),
                Err(ErrorKind::MissingRequiredClaim(name) | ErrorKind::InvalidClaimFormat(name)) => {
                    missing_claim(&name)
                }
                Err(_) => continue,
            },
        );
    }
    Err("it has no signature by any of the issuer's keys".into())
}

/// Returns the token's expiry without checking its signature. Use it only to decide when to call [`verify`]
/// again.
pub fn expiry(token: &str) -> Option<SystemTime> {
    let claims = jsonwebtoken::dangerous::insecure_decode::<Value>(token).ok()?.claims;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(claims["exp"].as_f64()? as u64))
}

fn validation(algorithm: Algorithm, issuer: &TokenConfig) -> Validation {
    let mut validation = Validation::new(algorithm);
    validation.set_required_spec_claims(&["exp", "iss", "aud", "sub"]);
    validation.set_issuer(&[&issuer.issuer]);
    validation.set_audience(&[&issuer.audience]);
    // The library applies one leeway to both `nbf` and `exp`. The `reject_tokens_...` setting cancels it for
    // `exp`.
    Validation {
        validate_nbf: true,
        leeway: NOT_BEFORE_LEEWAY_SECS,
        reject_tokens_expiring_in_less_than: NOT_BEFORE_LEEWAY_SECS + 1,
        ..validation
    }
}

fn read_claims(claims: &Value, tenant_claim: &str) -> Result<Claims, String> {
    let text = |name: &str| claims[name].as_str().map(String::from).ok_or_else(|| missing_claim(name));
    let scopes = match claims.get("scope").unwrap_or(&claims["scp"]) {
        Value::Array(scopes) => scopes.iter().filter_map(Value::as_str).map(Into::into).collect(),
        scopes => scopes.as_str().unwrap_or_default().split_whitespace().map(Into::into).collect(),
    };
    Ok(Claims { tenant: text(tenant_claim)?, user: text("sub")?, scopes })
}

fn missing_claim(claim: &str) -> String {
    format!("its claim \"{}\" is missing or malformed", clip(claim, 80))
}
