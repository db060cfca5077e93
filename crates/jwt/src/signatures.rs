//! Makes the `jsonwebtoken` crate verify signatures with ring, which TLS already uses. `verify` installs this
//! provider. It supports only public-key algorithms, and none that uses a shared secret.

use jsonwebtoken::crypto::{CryptoProvider, JwtVerifier, KeyUtils};
use jsonwebtoken::errors::{ErrorKind, Result};
use jsonwebtoken::signature::{self, Verifier};
use jsonwebtoken::{Algorithm, DecodingKey, DecodingKeyKind};
use ring::signature::{
    self as schemes, RsaParameters, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm,
};

static PROVIDER: CryptoProvider = CryptoProvider {
    signer_factory: |_, _| Err(ErrorKind::UnsupportedAlgorithm.into()),
    verifier_factory: verifier,
    key_utils: KeyUtils::new_unimplemented(),
};

enum PublicKey {
    Rsa(RsaPublicKeyComponents<Vec<u8>>, &'static RsaParameters),
    Curve(UnparsedPublicKey<Vec<u8>>),
}

struct RingVerifier(Algorithm, PublicKey);

/// Makes this provider the default of the process. Doing so again has no effect.
pub fn install() {
    let _ = PROVIDER.install_default();
}

fn verifier(algorithm: &Algorithm, key: &DecodingKey) -> Result<Box<dyn JwtVerifier>> {
    let rsa = |parameters| match key.kind() {
        DecodingKeyKind::RsaModulusExponent { n, e } => {
            Some(PublicKey::Rsa(RsaPublicKeyComponents { n: n.clone(), e: e.clone() }, parameters))
        }
        DecodingKeyKind::SecretOrDer(_) => None,
    };
    let curve = |scheme: &'static dyn VerificationAlgorithm| {
        Some(PublicKey::Curve(UnparsedPublicKey::new(scheme, key.try_get_as_bytes().ok()?.into())))
    };
    let key = match algorithm {
        Algorithm::RS256 => rsa(&schemes::RSA_PKCS1_2048_8192_SHA256),
        Algorithm::RS384 => rsa(&schemes::RSA_PKCS1_2048_8192_SHA384),
        Algorithm::RS512 => rsa(&schemes::RSA_PKCS1_2048_8192_SHA512),
        Algorithm::PS256 => rsa(&schemes::RSA_PSS_2048_8192_SHA256),
        Algorithm::PS384 => rsa(&schemes::RSA_PSS_2048_8192_SHA384),
        Algorithm::PS512 => rsa(&schemes::RSA_PSS_2048_8192_SHA512),
        Algorithm::ES256 => curve(&schemes::ECDSA_P256_SHA256_FIXED),
        Algorithm::ES384 => curve(&schemes::ECDSA_P384_SHA384_FIXED),
        Algorithm::EdDSA => curve(&schemes::ED25519),
        _ => None,
    };
    Ok(Box::new(RingVerifier(*algorithm, key.ok_or(ErrorKind::InvalidAlgorithm)?)))
}

impl Verifier<Vec<u8>> for RingVerifier {
    fn verify(&self, message: &[u8], signature: &Vec<u8>) -> std::result::Result<(), signature::Error> {
        let verified = match &self.1 {
            PublicKey::Rsa(key, parameters) => key.verify(parameters, message, signature),
            PublicKey::Curve(key) => key.verify(message, signature),
        };
        verified.map_err(|_| signature::Error::new())
    }
}

impl JwtVerifier for RingVerifier {
    fn algorithm(&self) -> Algorithm {
        self.0
    }
}
