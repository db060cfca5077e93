//! Identifies a remote caller by a client certificate. In the certificate's subject, O is the tenant, CN is
//! the user, and each OU is a scope.

use std::time::SystemTime;

use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::ClientCertVerifier;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::oid::db::rfc4519::{CN, O, OU};
use x509_cert::ext::pkix::name::DirectoryString;

use super::Claims;

pub fn expiry(certificate: &CertificateDer) -> Option<SystemTime> {
    Some(Certificate::from_der(certificate).ok()?.tbs_certificate().validity().not_after.to_system_time())
}

/// Verifies the certificate and returns its claims. This is done for each request and not only in the TLS
/// handshake, because a connection can outlast its certificate, and a reload can revoke the certificate.
pub fn verify(
    leaf: &CertificateDer,
    intermediates: &[CertificateDer],
    verifier: &dyn ClientCertVerifier,
) -> Result<Claims, String> {
    verifier.verify_client_cert(leaf, intermediates, UnixTime::now()).map_err(|error| error.to_string())?;
    let certificate = Certificate::from_der(leaf).map_err(|error| error.to_string())?;
    let subject_values = |kind: ObjectIdentifier| {
        let attributes =
            certificate.tbs_certificate().subject().iter().filter(|attribute| attribute.oid == kind);
        let texts = attributes
            .map(|attribute| Some(DirectoryString::try_from(&attribute.value).ok()?.value().into_owned()));
        texts.collect::<Option<Vec<_>>>().ok_or("its subject cannot be read as text")
    };
    match (&subject_values(O)?[..], &subject_values(CN)?[..]) {
        ([tenant], [user]) => {
            Ok(Claims { tenant: tenant.clone(), user: user.clone(), scopes: subject_values(OU)? })
        }
        _ => Err("its subject needs one O, the tenant, and one CN, the user".into()),
    }
}
