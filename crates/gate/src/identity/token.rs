//! Identifies a remote caller by a JSON Web Token from the issuer that the config names.

use super::Claims;
use sandboxd_config::TokenConfig;
use sandboxd_jwt::Refusal;
use sandboxd_model::clip;

/// Verifies the token and returns its claims.
pub fn verify(token: &str, config: &TokenConfig) -> Result<Claims, Refusal> {
    let claims = sandboxd_jwt::verify(token, &config.issuer, &config.audience, &config.keys)?;
    let text = |name: &str| {
        claims[name].as_str().map(String::from).ok_or_else(|| Refusal::BadClaim(clip(name, 80).to_string()))
    };
    Ok(Claims {
        tenant: text(&config.tenant_claim)?,
        user: text("sub")?,
        scopes: sandboxd_jwt::scopes(&claims),
    })
}
