//! The checks for the parsers of what a registry or an uploaded archive holds.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io::{Read, Write};
use std::path::{Component, Path};

use flate2::Compression;
use flate2::write::GzEncoder;
use tar::Header;

use sandboxd_model::{Digest, ImageConfig, Reason, Result};
use sandboxd_parsers::image::challenge::Challenge;
use sandboxd_parsers::image::compression::decompress;
use sandboxd_parsers::image::oci::{Location, Source, read_document, resolve_manifest};
use sandboxd_parsers::image::tarball::Tarball;

const BLOCK_BYTES: usize = 512;
/// How much of a decompressed input is read. A few compressed bytes can stand for gigabytes.
const MAX_UNPACKED_BYTES: u64 = 1 << 20;
/// The size of the pieces that are compressed one by one, to make a stream of several frames.
const FRAME_BYTES: usize = 2000;

/// Checks the members of a layer, which may be compressed. Also checks that compressing the input and
/// decompressing it gives the input again.
pub fn check_tar(input: &[u8]) {
    for compress in [gzip_frame, zstd_frame] {
        let packed: Vec<_> = input.chunks(FRAME_BYTES).flat_map(compress).collect();
        let mut unpacked = Vec::new();
        decompress(&packed[..]).unwrap().read_to_end(&mut unpacked).unwrap();
        assert_eq!(unpacked, input);
    }

    let Ok(reader) = decompress(input) else { return };
    let mut archive = Vec::new();
    // If the stream is damaged, the bytes before the damage are still checked.
    let _ = reader.take(MAX_UNPACKED_BYTES).read_to_end(&mut archive);
    check_members(&archive);
    repair_checksums(&mut archive);
    check_members(&archive);
}

/// Checks that the members do not overlap, and that each one's content is exactly the bytes at its offset.
fn check_members(archive: &[u8]) {
    let (mut tarball, mut previous_end) = (Tarball::new(archive), 0);
    while let Ok(Some(member)) = tarball.next_member() {
        let (start, end) = (member.offset as usize, (member.offset + member.size) as usize);
        assert!(start.is_multiple_of(BLOCK_BYTES) && start >= previous_end + BLOCK_BYTES);
        assert!(member.kind.is_file() || member.size == 0);
        assert!(member.mode <= 0o7777 && (0..1_000_000_000).contains(&member.modified.tv_nsec));
        let mut content = Vec::new();
        let was_read = tarball.read_to_end(&mut content).is_ok();
        assert_eq!(was_read.then_some(&content[..]), archive.get(start..end));
        previous_end = end;
    }
}

/// Corrects the checksum of each block that looks like a header. Otherwise nearly every header that the
/// fuzzer has changed would be refused before its fields are read.
fn repair_checksums(archive: &mut [u8]) {
    for block in archive.as_chunks_mut::<BLOCK_BYTES>().0 {
        let mut header = Header::from_byte_slice(block).clone();
        if header.as_ustar().is_some() || header.as_gnu().is_some() {
            header.set_cksum();
            block.copy_from_slice(header.as_bytes());
        }
    }
}

fn gzip_frame(data: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(data).unwrap();
    encoder.finish().unwrap()
}

/// Returns a skippable zstd frame, followed by a frame that holds `data` in one uncompressed block.
fn zstd_frame(data: &[u8]) -> Vec<u8> {
    const SKIPPABLE_FRAME: &[u8] = b"\x50\x2a\x4d\x18\x01\0\0\0x";
    // The header consists of the magic number, no flags, and a window of 4KiB.
    const FRAME_HEADER: &[u8] = b"\x28\xb5\x2f\xfd\0\x10";
    // The lowest bit marks the frame's last block.
    let block_header = (((data.len() as u32) << 3) | 1).to_le_bytes();
    [SKIPPABLE_FRAME, FRAME_HEADER, &block_header[..3], data].concat()
}

/// A registry that answers a request for an unknown digest with the wrong document.
#[derive(Default)]
struct Registry {
    documents: HashMap<Digest, Vec<u8>>,
    /// The document that was added last, which is also the wrong answer.
    root: Vec<u8>,
    requested: RefCell<Vec<Digest>>,
}

impl Registry {
    /// Stores each line of `input` as a document. The fuzzer cannot guess a digest, so each `@` is replaced
    /// by the digest of the next line. The first line becomes the root.
    fn new(input: &[u8]) -> Self {
        let mut registry = Self::default();
        for line in input.rsplit(|byte| *byte == b'\n') {
            let next_digest = Digest::sha256(&registry.root).to_oci_string();
            registry.root = Vec::from_iter(line.split(|byte| *byte == b'@')).join(next_digest.as_bytes());
            registry.documents.insert(Digest::sha256(&registry.root), registry.root.clone());
        }
        registry
    }
}

impl Source for Registry {
    fn open(&self, location: &Location) -> Result<Box<dyn Read + '_>> {
        let digest = location.digest().unwrap();
        self.requested.borrow_mut().push(digest);
        Ok(Box::new(self.documents.get(&digest).unwrap_or(&self.root).as_slice()))
    }
}

/// Checks that a pull reads only a few documents, accepts none with the wrong digest, and gives a config that
/// a process can be started with. An error must blame the image, and be safe to print.
pub fn check_oci(input: &[u8]) {
    let registry = Registry::new(input);
    let plan = read_document("its manifest", &registry.root[..], None)
        .and_then(|root| resolve_manifest(&registry, root))
        .and_then(|(manifest, _)| manifest.plan(&registry));
    let requested = registry.requested.take();
    assert!(requested.len() <= 6);
    match plan {
        Ok(plan) => {
            assert!(requested.iter().all(|digest| registry.documents.contains_key(digest)));
            assert!(plan.layers.iter().all(|layer| layer.location.digest().is_some()));
            check_config(&plan.config);
        }
        Err(error) => assert!(error.reason == Reason::BadImage && !error.message.contains(['\0', '\x1b'])),
    }
}

fn check_config(ImageConfig { defaults, entrypoint, cmd, .. }: &ImageConfig) {
    let (env, workdir) = (&defaults.env, Path::new(&defaults.workdir));
    let texts = env.keys().chain(env.values()).chain(entrypoint).chain(cmd);
    assert!(texts.chain([&defaults.user, &defaults.workdir]).all(|text| !text.contains('\0')));
    assert!(env.keys().all(|name| !name.is_empty() && !name.contains('=')));
    assert!(defaults.workdir.is_empty() || workdir.is_absolute());
    assert!(workdir.components().all(|part| part != Component::ParentDir));
}

/// Checks that a parsed challenge has no line break or other control character except a tab, and survives
/// being written and parsed again. Also checks that no text in a quoted value can pose as the realm.
pub fn check_challenge(input: &[u8]) {
    let Ok(text) = str::from_utf8(input) else { return };
    let is_quotable = |text: &str| text.bytes().all(|byte| matches!(byte, b'\t' | b' '..=b'~'));
    let quote = |text: &str| format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""));

    if let Some(Challenge::Bearer { realm, service }) = Challenge::parse(text) {
        assert!(is_quotable(&realm) && service.as_deref().is_none_or(is_quotable));
        let rest = service.as_deref().map(|service| format!(",service={}", quote(service)));
        let header = format!("Bearer realm={}{}", quote(&realm), rest.unwrap_or_default());
        assert_eq!(Challenge::parse(&header), Some(Challenge::Bearer { realm, service }));
    }
    let expected = is_quotable(text).then(|| Challenge::Bearer { realm: "real".into(), service: None });
    assert_eq!(Challenge::parse(&format!("Bearer scope={},realm=real", quote(text))), expected);
}
