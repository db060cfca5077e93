//! Installs the CA certificate of the daemon's credential broker in a Run that has secrets, so that the Run's
//! programs trust the broker's TLS connections. `jail::customize_root` calls it.
//!
//! Most programs are directed to [`TRUSTED_CERTIFICATES`] by environment variables, and then trust nothing
//! else. So that file has the certificates of every trust store that is found in the image. The broker's
//! certificate is also added to those stores, for programs that ignore the variables or start without them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::fs::{AtFlags, Dir, OFlags, symlinkat, unlinkat};
use sandboxd_proto::{BROKER_CERTIFICATE, BROKER_SUBJECT_HASH, TRUSTED_CERTIFICATES, marks};

use super::paths::{make_folder, mark_folder, open_in_run, open_regular_in_run, replace_file};

/// The CA bundles of distributions. In one image, several of these are often links to the same file.
const SYSTEM_BUNDLES: [&str; 12] = [
    // Debian, Alpine and Gentoo
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/ssl/cert.pem",
    // Fedora and Red Hat
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/ca-trust/extracted/openssl/ca-bundle.trust.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/pki/tls/cert.pem",
    "/etc/pki/tls/cacert.pem",
    // SUSE
    "/etc/ssl/ca-bundle.pem",
    "/var/lib/ca-certificates/ca-bundle.pem",
    // Arch
    "/etc/ca-certificates/extracted/tls-ca-bundle.pem",
    // Nix
    "/etc/ssl/certs/ca-bundle.crt",
    "/nix/var/nix/profiles/default/etc/ssl/certs/ca-bundle.crt",
];

/// The folders in which OpenSSL looks for a certificate under the hash of its subject.
const HASHED_FOLDERS: [&str; 4] = [
    "/etc/ssl/certs",
    "/etc/pki/tls/certs",
    "/etc/pki/ca-trust/extracted/pem/directory-hash",
    "/var/lib/ca-certificates/openssl",
];

/// The folders from which `update-ca-trust` and SUSE's `update-ca-certificates` take local certificates when
/// they rebuild the stores.
const ANCHOR_FOLDERS: [&str; 3] = [
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
    "/etc/ca-certificates/trust-source/anchors",
];
/// The same for Debian and Alpine. It is created, because their CA package is often installed only later.
const DEBIAN_ANCHOR_FOLDER: &str = "/usr/local/share/ca-certificates";
const ANCHOR_NAME: &str = "sandboxd-broker.crt";

/// The prefixes that are searched for the bundles of conda and Python, besides those of the image's `PATH`.
const PREFIXES: [&str; 3] = ["/usr", "/usr/local", "/opt/conda"];
const PYTHON_BUNDLES: [&str; 3] = [
    "site-packages/certifi/cacert.pem",
    "site-packages/pip/_vendor/certifi/cacert.pem",
    "dist-packages/certifi/cacert.pem",
];

// These bound the work that an image can cause.
const MAX_BUNDLE_BYTES: u64 = 2 << 20;
const MAX_TOTAL_BYTES: u64 = 16 << 20;
const MAX_FOLDER_ENTRIES: usize = 4096;
const MAX_PATHS_IN_VARIABLE: usize = 16;

/// Writes the certificate to [`BROKER_CERTIFICATE`], adds it to the image's trust stores, and writes
/// [`TRUSTED_CERTIFICATES`]. `image_variables` has the image's `PATH`, and its variables that name stores.
pub fn install_broker_certificate(pem: &str, image_variables: &BTreeMap<String, String>) -> io::Result<()> {
    write_file(BROKER_CERTIFICATE, pem)?;
    let ((folder, certificate), (_, bundle)) = (split(BROKER_CERTIFICATE), split(TRUSTED_CERTIFICATES));
    mark_folder(folder, marks::GENERATED, format!("{certificate}/{bundle}"))?;
    let mut stores = Stores::new(pem);
    for path in SYSTEM_BUNDLES {
        stores.add_bundle(path)?;
    }
    // The folders repeat the bundles in hundreds of files, so they are read only if there is no bundle.
    if stores.certificates.is_empty() {
        HASHED_FOLDERS.into_iter().for_each(|folder| stores.read_folder(folder));
    }
    // An image without a system store relies on the public roots that are built into its programs, or that it
    // installs later. The variables override both.
    if stores.certificates.is_empty() {
        stores.certificates.extend(webpki_root_certs::TLS_SERVER_ROOT_CERTS.iter().map(|der| to_pem(der)));
    }
    HASHED_FOLDERS.into_iter().for_each(link_broker_by_hash);

    let mut prefixes = BTreeSet::from(PREFIXES);
    for (name, value) in image_variables {
        for path in value.split(':').filter(|path| path.starts_with('/')).take(MAX_PATHS_IN_VARIABLE) {
            if name == "PATH" {
                prefixes.extend(path.trim_end_matches('/').strip_suffix("/bin"));
            } else {
                // The path is either a bundle or a folder, and the steps for the other kind do nothing.
                stores.add_bundle(path)?;
                stores.read_folder(path);
                link_broker_by_hash(path);
            }
        }
    }
    for path in prefixes.into_iter().flat_map(bundles_in_prefix) {
        stores.add_bundle(&path)?;
    }

    // A folder may be read-only, as /usr is in the image `host`.
    let _ = write_file(&format!("{DEBIAN_ANCHOR_FOLDER}/{ANCHOR_NAME}"), pem);
    for folder in ANCHOR_FOLDERS.into_iter().filter(|folder| open_folder(folder).is_ok()) {
        let _ = write_file(&format!("{folder}/{ANCHOR_NAME}"), pem);
    }
    write_file(TRUSTED_CERTIFICATES, &(String::from_iter(stores.certificates) + pem))
}

/// Collects the certificates of the image's trust stores.
struct Stores<'a> {
    broker: &'a str,
    /// The certificates in PEM format, other than the broker's.
    certificates: BTreeSet<String>,
    /// The device and inode of each file that has been read.
    seen: HashSet<(u64, u64)>,
    bytes_left: u64,
}

impl<'a> Stores<'a> {
    fn new(broker: &'a str) -> Self {
        Self { broker, certificates: BTreeSet::new(), seen: HashSet::new(), bytes_left: MAX_TOTAL_BYTES }
    }

    /// Collects the certificates of a bundle, and appends the broker's to it unless it is read-only.
    fn add_bundle(&mut self, path: &str) -> io::Result<()> {
        if self
            .read(path)
            .is_some_and(|text| text.contains("CERTIFICATE-----") && !text.contains(self.broker))
            && let Ok(file) = open_in_run(path.as_ref(), OFlags::WRONLY | OFlags::APPEND)
        {
            File::from(file).write_all(format!("\n{}", self.broker).as_bytes())?;
        }
        Ok(())
    }

    fn read_folder(&mut self, folder: &str) {
        for name in list(folder) {
            self.read(&format!("{folder}/{name}"));
        }
    }

    /// Collects the certificates of a regular file, and returns its text. Returns `None` if the file cannot
    /// be read, or has been read before.
    fn read(&mut self, path: &str) -> Option<String> {
        let file = open_regular_in_run(path.as_ref()).ok()?;
        let metadata = file.metadata().ok()?;
        if !self.seen.insert((metadata.dev(), metadata.ino())) {
            return None;
        }
        let mut bytes = Vec::new();
        self.bytes_left -=
            file.take(MAX_BUNDLE_BYTES.min(self.bytes_left)).read_to_end(&mut bytes).ok()? as u64;
        let text = String::from_utf8_lossy(&bytes).into_owned();
        self.certificates.extend(certificates_in(&text).filter(|pem| pem != self.broker));
        Some(text)
    }
}

/// Returns the certificates in a PEM file. Everything else is left out, because this process can read files
/// that the Run cannot, and the result is copied into the Run.
fn certificates_in(text: &str) -> impl Iterator<Item = String> {
    text.split("-----BEGIN ").skip(1).filter_map(|block| {
        let (label, rest) = block.split_once("-----")?;
        let (body, _) = rest.split_once("-----END ")?;
        ["CERTIFICATE", "TRUSTED CERTIFICATE"]
            .contains(&label)
            .then(|| format!("-----BEGIN {label}-----{body}-----END {label}-----\n"))
    })
}

fn to_pem(der: &[u8]) -> String {
    // 48 bytes make one line of 64 characters.
    let lines = String::from_iter(der.chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk) + "\n"));
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}

/// Returns the paths at which conda and Python packages would keep their bundles below `prefix`.
fn bundles_in_prefix(prefix: &str) -> Vec<String> {
    let pythons = list(&format!("{prefix}/lib")).into_iter().filter(|name| name.starts_with("python"));
    pythons
        .flat_map(|python| PYTHON_BUNDLES.map(|bundle| format!("{prefix}/lib/{python}/{bundle}")))
        .chain([format!("{prefix}/ssl/cacert.pem")])
        .collect()
}

/// Adds the broker's certificate to a hashed folder, if that exists and is writable.
fn link_broker_by_hash(folder: &str) {
    if let Ok(folder) = open_folder(folder) {
        let name = format!("{BROKER_SUBJECT_HASH}.0");
        let _ = unlinkat(&folder, &name, AtFlags::empty());
        let _ = symlinkat(BROKER_CERTIFICATE, &folder, &name);
    }
}

/// Returns the names in a folder, or none if it cannot be read.
fn list(folder: &str) -> Vec<String> {
    let entries = open_folder(folder).and_then(Dir::new).into_iter().flatten();
    let entries = entries.take(MAX_FOLDER_ENTRIES).map_while(Result::ok);
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned()).collect()
}

fn open_folder(path: &str) -> rustix::io::Result<OwnedFd> {
    open_in_run(path.as_ref(), OFlags::DIRECTORY)
}

fn write_file(path: &str, text: &str) -> io::Result<()> {
    let (folder, name) = split(path);
    replace_file(&make_folder(folder, None)?, name)?.write_all(text.as_bytes())
}

/// Splits a path into its folder and its name.
fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_certificates_are_taken_from_a_file() {
        let (plain, trusted) = (to_pem(&[1; 100]), to_pem(&[2]).replace(" CERT", " TRUSTED CERT"));
        let key = to_pem(&[3]).replace("CERTIFICATE", "PRIVATE KEY");
        let text = format!("# A comment\n{plain}{key}password\n{}{trusted}{}", &plain[..40], &plain[..40]);
        assert_eq!(Vec::from_iter(certificates_in(&text)), [plain, trusted]);
    }
}
