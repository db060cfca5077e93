//! Reads the certificate revocation lists in `client_crl`, for the verifier that the parent module builds.

use std::cmp::Reverse;
use std::time::SystemTime;

use rustls::pki_types::{CertificateDer, CertificateRevocationListDer};
use x509_cert::Certificate;
use x509_cert::crl::CertificateList;
use x509_cert::der::Decode;

use crate::pem;

/// The revocation lists, newest first, because the verifier consults only the first list of each issuer.
#[derive(Default)]
pub struct Revocations(Vec<(CertificateList, CertificateRevocationListDer<'static>)>);

impl Revocations {
    /// Parses the lists. A list that is past its `nextUpdate` is an error, because it may lack revocations.
    pub fn parse(pem: &[u8]) -> Result<Self, String> {
        let mut lists = Vec::new();
        for der in pem::parse_items::<CertificateRevocationListDer>(pem)? {
            let list: CertificateList =
                CertificateList::from_der(&der).map_err(|error| format!("a list cannot be read: {error}"))?;
            let issuer = &list.tbs_cert_list.issuer;
            match list.tbs_cert_list.next_update.map(|time| time.to_system_time()) {
                None => return Err(format!("the list from {issuer} has no nextUpdate; issue one that has")),
                Some(time) if time <= SystemTime::now() => {
                    let time = humantime::format_rfc3339_seconds(time);
                    return Err(format!(
                        "the revocation list from {issuer} is out of date: it expired at {time}; replace it with a current one"
                    ));
                }
                Some(_) => lists.push((list, der)),
            }
        }
        lists.sort_by_key(|(list, _)| Reverse(list.tbs_cert_list.this_update.to_system_time()));
        Ok(Self(lists))
    }

    pub fn lists(&self) -> impl Iterator<Item = CertificateRevocationListDer<'static>> {
        self.0.iter().map(|(_, der)| der.clone())
    }

    /// Returns the expiry time of each list.
    pub fn expiries(&self) -> Vec<SystemTime> {
        self.0.iter().filter_map(|(list, _)| Some(list.tbs_cert_list.next_update?.to_system_time())).collect()
    }

    /// Removes each CA that is revoked, and each CA that a revoked one has issued. `client_ca` often holds
    /// intermediate CAs as well as their root, and a verifier never checks its trust anchors for revocation.
    pub fn without_revoked(&self, authorities: Vec<CertificateDer<'static>>) -> Vec<CertificateDer<'static>> {
        let parse = |der: CertificateDer<'static>| (Certificate::from_der(&der).ok(), der);
        let mut trusted = Vec::from_iter(authorities.into_iter().map(parse));
        let mut revoked: Vec<Certificate> = Vec::new();
        loop {
            let is_revoked = |certificate: &Certificate| {
                let issuer = certificate.tbs_certificate().issuer();
                self.is_listed(certificate)
                    || revoked.iter().any(|other| other.tbs_certificate().subject() == issuer)
            };
            match trusted.iter().position(|(certificate, _)| certificate.as_ref().is_some_and(is_revoked)) {
                Some(index) => revoked.extend(trusted.remove(index).0),
                None => return trusted.into_iter().map(|(_, der)| der).collect(),
            }
        }
    }

    /// Whether a list from the certificate's issuer has the certificate's serial number.
    fn is_listed(&self, certificate: &Certificate) -> bool {
        let certificate = certificate.tbs_certificate();
        let lists = self.0.iter().map(|(list, _)| &list.tbs_cert_list);
        lists
            .filter(|list| list.issuer == *certificate.issuer())
            .flat_map(|list| list.revoked_certificates.iter().flatten())
            .any(|entry| entry.serial_number == *certificate.serial_number())
    }
}
