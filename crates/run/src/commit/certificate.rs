//! Removes the credential broker's certificate from trust stores, for `undo`.
//!
//! The agent adds the certificate to PEM bundles, and tools such as `update-ca-certificates` copy it from
//! there into other formats. It is recognized by its subject, because a snapshot may have the certificate of
//! an earlier key.

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use memchr::memmem;
use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA1_OUTPUT_LEN};
use sandboxd_proto::{BROKER_CERTIFICATE, BROKER_SUBJECT, BROKER_SUBJECT_HASH};

/// The start of a Java keystore of version 2.
const KEYSTORE_MAGIC: [u8; 8] = [0xfe, 0xed, 0xfe, 0xed, 0, 0, 0, 2];
/// The password of every distribution's keystore of trusted certificates.
const KEYSTORE_PASSWORD: &str = "changeit";
/// The GUID with which a UEFI signature list of X.509 certificates starts.
const SIGNATURE_LIST_GUID: [u8; 16] =
    [0xa1, 0x59, 0xc0, 0xa5, 0xe4, 0x94, 0xa7, 0x4a, 0x87, 0xb5, 0xab, 0x15, 0x5c, 0x2b, 0xf0, 0x72];

/// Returns whether a file has the certificate, in PEM or in DER.
pub fn is_in(file: &[u8]) -> bool {
    is_in_der(file) || find_pem(file).is_some()
}

/// Returns a file without the certificate, or `None` if the file's format is unknown.
pub fn remove_from(file: &[u8]) -> Option<Vec<u8>> {
    if file.starts_with(&KEYSTORE_MAGIC) {
        remove_from_keystore(file)
    } else if file.starts_with(&SIGNATURE_LIST_GUID) {
        remove_from_signature_lists(file)
    } else if let [0x30, 0x82, high, low, 0x30, 0x82, ..] = *file {
        // The file is one certificate.
        (file.len() == 4 + usize::from(u16::from_be_bytes([high, low]))).then(Vec::new)
    } else {
        (!file.contains(&0)).then(|| remove_from_text(file))
    }
}

/// Returns whether a symlink with this target leads to the certificate, as those in `/etc/ssl/certs` do.
pub fn is_link_target(target: &Path) -> bool {
    let name = target.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.split('.').next().unwrap_or_default();
    target == Path::new(BROKER_CERTIFICATE)
        || stem.ends_with("sandboxd-broker")
        || [BROKER_SUBJECT_HASH, &BROKER_SUBJECT.replace(' ', "_")].contains(&stem)
}

/// The certificate has the broker's name twice, as its issuer and as its subject. Each time it is a
/// `UTF8String`, whose header tells it from mere text.
fn is_in_der(bytes: &[u8]) -> bool {
    let name = [&[0x0c, BROKER_SUBJECT.len() as u8], BROKER_SUBJECT.as_bytes()].concat();
    memmem::find_iter(bytes, &name).nth(1).is_some()
}

/// Returns where the first PEM block with the certificate starts and ends.
fn find_pem(file: &[u8]) -> Option<(usize, usize)> {
    /// This is far more than the certificate takes, and bounds the work that a hostile file causes.
    const MAX_BLOCK_BYTES: usize = 2048;
    memmem::find_iter(file, "-----BEGIN ").find_map(|start| {
        let block = &file[start..file.len().min(start + MAX_BLOCK_BYTES)];
        let mut dashes = memmem::find_iter(block, "-----").skip(1);
        let (body, end) = (dashes.next()? + 5..dashes.next()?, dashes.next()? + 5);
        let base64 = Vec::from_iter(block[body].iter().copied().filter(|byte| !byte.is_ascii_whitespace()));
        is_in_der(&BASE64_STANDARD.decode(base64).ok()?).then_some((start, start + end))
    })
}

/// Removes each block with what was added around it: the agent puts a newline before it, and p11-kit puts a
/// comment before it and an empty line after it.
fn remove_from_text(mut rest: &[u8]) -> Vec<u8> {
    let (comment, mut kept) = (format!("# {BROKER_SUBJECT}\n"), Vec::new());
    let skip_newline = |text: &[u8]| usize::from(text.starts_with(b"\n"));
    while let Some((start, mut end)) = find_pem(rest) {
        kept.extend(&rest[..start]);
        end += skip_newline(&rest[end..]);
        if kept.ends_with(comment.as_bytes()) {
            kept.truncate(kept.len() - comment.len());
            end += skip_newline(&rest[end..]);
        } else if kept.ends_with(b"\n\n") {
            kept.pop();
        }
        rest = &rest[end..];
    }
    [&kept, rest].concat()
}

fn remove_from_keystore(file: &[u8]) -> Option<Vec<u8>> {
    const TRUSTED_CERTIFICATE: usize = 2;
    let (content, checksum) = file.split_last_chunk::<SHA1_OUTPUT_LEN>()?;
    let mut rest =
        content.get(KEYSTORE_MAGIC.len() + 4..).filter(|_| keystore_checksum(content) == checksum)?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let start = rest;
        if take_number(&mut rest, 4)? != TRUSTED_CERTIFICATE {
            return None;
        }
        // The fields are an alias, a time, a type and the certificate. All but the time start with a length.
        for (length_bytes, fixed_bytes) in [(2, 0), (0, 8), (2, 0), (4, 0)] {
            let length = take_number(&mut rest, length_bytes)? + fixed_bytes;
            rest = rest.get(length..)?;
        }
        entries.push(&start[..start.len() - rest.len()]);
    }
    entries.retain(|entry| !is_in_der(entry));
    let content = [&KEYSTORE_MAGIC[..], &(entries.len() as u32).to_be_bytes(), &entries.concat()].concat();
    Some([&content[..], &keystore_checksum(&content)].concat())
}

/// Takes a big-endian number of `bytes` bytes.
fn take_number(from: &mut &[u8], bytes: usize) -> Option<usize> {
    Some(from.split_off(..bytes)?.iter().fold(0, |number, byte| number << 8 | usize::from(*byte)))
}

fn keystore_checksum(content: &[u8]) -> Vec<u8> {
    let mut sha1 = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
    KEYSTORE_PASSWORD.encode_utf16().for_each(|unit| sha1.update(&unit.to_be_bytes()));
    // The format prescribes this phrase.
    sha1.update(b"Mighty Aphrodite");
    sha1.update(content);
    sha1.finish().as_ref().to_vec()
}

/// Handles the store that `update-ca-trust` writes for UEFI firmware, which has one list for each
/// certificate.
fn remove_from_signature_lists(mut rest: &[u8]) -> Option<Vec<u8>> {
    let mut kept = Vec::new();
    while !rest.is_empty() {
        let length = u32::from_le_bytes(*rest.strip_prefix(&SIGNATURE_LIST_GUID)?.first_chunk()?);
        let list = rest.split_off(..length as usize).filter(|list| !list.is_empty())?;
        if !is_in_der(list) {
            kept.extend(list);
        }
    }
    Some(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the outline of a certificate.
    fn der(issuer: &str, subject: &str) -> Vec<u8> {
        let name = |name: &str| [&[0x0c, name.len() as u8], name.as_bytes()].concat();
        let content = [vec![0x30, 0x82, 0, 0], name(issuer), name(subject)].concat();
        [vec![0x30, 0x82, 0, content.len() as u8], content].concat()
    }

    fn pem(der: &[u8]) -> String {
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(der))
    }

    fn keystore(certificates: &[&[u8]]) -> Vec<u8> {
        let mut content = [&KEYSTORE_MAGIC[..], &[0, 0, 0, certificates.len() as u8]].concat();
        for der in certificates {
            content.extend(
                [&b"\0\0\0\x02\0\x01a12345678\0\x05X.509\0\0\0"[..], &[der.len() as u8], der].concat(),
            );
        }
        [content.clone(), keystore_checksum(&content)].concat()
    }

    fn signature_list(der: &[u8]) -> Vec<u8> {
        [&SIGNATURE_LIST_GUID[..], &(44 + der.len() as u32).to_le_bytes(), &[0; 24], der].concat()
    }

    #[test]
    fn each_kind_of_store_loses_only_the_certificate() {
        let (broker, other) = (der(BROKER_SUBJECT, BROKER_SUBJECT), der(BROKER_SUBJECT, "a server"));
        let (ours, theirs) = (pem(&broker), pem(&other));
        let trusted = ours.replace(" CERT", " TRUSTED CERT");
        let texts = [
            (format!("{theirs}\n{ours}"), theirs.clone()),
            (format!("{ours}{theirs}{ours}{theirs}"), theirs.repeat(2)),
            (format!("# {BROKER_SUBJECT}\n{trusted}\n# other\n{theirs}\n"), format!("# other\n{theirs}\n")),
        ];
        let others = [
            (broker.clone(), Vec::new()),
            (keystore(&[&other, &broker, &other]), keystore(&[&other, &other])),
            ([signature_list(&broker), signature_list(&other)].concat(), signature_list(&other)),
        ];
        for (store, wanted) in
            texts.map(|(store, wanted)| (store.into(), wanted.into())).into_iter().chain(others)
        {
            assert!(is_in(&store) && !is_in(&other), "{store:?}");
            assert_eq!(remove_from(&store), Some(wanted));
        }
    }

    #[test]
    fn a_file_that_cannot_be_edited_is_not_changed() {
        let broker = der(BROKER_SUBJECT, BROKER_SUBJECT);
        let mut with_other_password = keystore(&[&broker]);
        *with_other_password.last_mut().unwrap() ^= 1;
        for file in
            [with_other_password, format!("name\0\0{}", pem(&broker)).into(), [&[0], &broker[..]].concat()]
        {
            assert!(is_in(&file) && remove_from(&file).is_none());
        }
        assert!(!is_in(format!("{BROKER_SUBJECT} {BROKER_SUBJECT} -----BEGIN ------").as_bytes()));
    }
}
