//! Parses the PEM files of certificates and revocation lists that `remote`, `images` and `monitoring` name.

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

/// Returns all the items of type `T` in a PEM file. Fails if there is none, or if the file is malformed.
pub fn parse_items<T: PemObject>(pem: &[u8]) -> Result<Vec<T>, String> {
    let found = T::pem_slice_iter(pem).collect::<Result<Vec<_>, _>>().ok();
    found.filter(|found| !found.is_empty()).ok_or("it has nothing of that kind in PEM".into())
}

/// Like [`parse_items`], with an error that says that a certificate is wanted.
pub fn parse_certificates(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    parse_items(pem).map_err(|_| "it has no PEM certificate".into())
}
