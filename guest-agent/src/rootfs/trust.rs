//! Installs the CA certificate of the daemon's credential broker in a Run that has secrets, so that the Run's
//! programs trust the broker's TLS connections. `jail::customize_root` calls it.

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;

use rustix::fs::OFlags;
use sandboxd_proto::{BROKER_CERTIFICATE, TRUSTED_CERTIFICATES};

use super::{make_folder, open_in_run, replace_file};

/// The paths at which Debian and Alpine, Red Hat, SUSE, and other distributions keep their CA bundle.
const IMAGE_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];
const MAX_BUNDLE_BYTES: u64 = 2 << 20;

/// Writes the certificate to [`BROKER_CERTIFICATE`], and the image's CA bundle followed by the certificate to
/// [`TRUSTED_CERTIFICATES`].
pub fn install_broker_certificate(pem: &str) -> io::Result<()> {
    let open = |path: &str, flags| open_in_run(Path::new(path), flags | OFlags::NONBLOCK).map(File::from);
    let mut bundle = Vec::new();
    let addition = format!("\n{pem}");
    if let Some((path, file)) =
        IMAGE_BUNDLES.into_iter().find_map(|path| Some((path, open(path, OFlags::RDONLY).ok()?)))
    {
        file.take(MAX_BUNDLE_BYTES).read_to_end(&mut bundle)?;
        // Also append to the image's own bundle, for programs that start without the environment variables
        // that point to the new files. This is skipped if the bundle is in a read-only place.
        if let Ok(mut file) = open(path, OFlags::WRONLY | OFlags::APPEND) {
            file.write_all(addition.as_bytes())?;
        }
    }
    bundle.extend(addition.as_bytes());
    for (path, content) in [(BROKER_CERTIFICATE, pem.as_bytes()), (TRUSTED_CERTIFICATES, &bundle)] {
        let (folder, name) = path.rsplit_once('/').unwrap_or_default();
        replace_file(&make_folder(folder, None)?, name)?.write_all(content)?;
    }
    Ok(())
}
