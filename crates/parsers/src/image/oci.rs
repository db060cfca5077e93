//! Parses an image's JSON documents, in OCI's or Docker's format, to get its config and its list of layers.
//!
//! The documents come from a [`Source`], which is a registry or an uploaded archive. The `ingest` crate then
//! unpacks the layers.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::blob::HashingReader;
use super::config::{ARCHITECTURE, Settings};
use super::{bad_image, read_error};
use sandboxd_model::{Digest, ImageConfig, MAX_LAYERS, Result, clip};

const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const MAX_NESTED_INDEXES: usize = 4;
/// The annotations with which an index names an image. The first has a full name, and the second often only a
/// tag.
pub const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
/// The annotations that mark an entry of an index as a document about an image, such as an attestation.
const REFERRER_ANNOTATIONS: [&str; 2] = ["io.containerd.manifest.subject", "vnd.docker.reference.digest"];

/// Something from which an image's documents and layers can be read.
pub trait Source {
    fn open(&self, location: &Location) -> Result<Box<dyn Read + '_>>;
}

/// Where a document or a layer is within a [`Source`].
#[derive(Clone)]
pub enum Location {
    Manifest(Digest),
    Blob(Digest),
    /// A file in an uploaded archive, such as one from `docker save`.
    File(String),
}

pub struct Layer {
    pub location: Location,
    /// The size of the layer as it is stored, which may be compressed.
    pub size: u64,
    /// The digest of the layer's uncompressed tar stream.
    pub diff_id: Digest,
}

/// What is needed to build an image: its config, and its layers from lowest to highest.
pub struct ImagePlan {
    pub config: ImageConfig,
    pub layers: Vec<Layer>,
}

/// A manifest, or an index of manifests. Only an index has `manifests`.
#[derive(Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

/// A reference to a manifest, a config or a layer.
#[derive(Clone, Deserialize)]
pub struct Descriptor {
    digest: String,
    size: u64,
    pub platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
    #[serde(rename = "artifactType")]
    artifact_type: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

#[derive(Deserialize)]
struct ConfigFile {
    #[serde(flatten)]
    platform: Platform,
    author: Option<String>,
    config: Option<Settings>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<String>>,
}

impl Location {
    pub fn digest(&self) -> Option<Digest> {
        match self {
            Self::Manifest(digest) | Self::Blob(digest) => Some(*digest),
            Self::File(_) => None,
        }
    }
}

/// Reads a JSON document, checks it against the `expected` digest, and returns it with its digest. `what`
/// names the document in errors.
pub fn read_document<T: DeserializeOwned>(
    what: &str,
    source: impl Read,
    expected: Option<Digest>,
) -> Result<(T, Digest)> {
    let (mut source, mut bytes) = (HashingReader::new(source.take(MAX_DOCUMENT_BYTES + 1)), Vec::new());
    if source.read_to_end(&mut bytes).map_err(read_error)? as u64 > MAX_DOCUMENT_BYTES {
        return Err(bad_image(format!("{what} is over 4MiB")));
    }
    let digest = source.finish(what, expected)?;
    let document = serde_json::from_slice(&bytes)
        .map_err(|error| bad_image(format!("{what} is malformed: {}", clip(&error.to_string(), 200))))?;
    Ok((document, digest))
}

/// Follows indexes from `found` until it reaches the manifest for this host's platform. Returns that manifest
/// and its digest.
pub fn resolve_manifest(source: &impl Source, mut found: (Manifest, Digest)) -> Result<(Manifest, Digest)> {
    for _ in 0..=MAX_NESTED_INDEXES {
        let Some(choices) = &found.0.manifests else { return Ok(found) };
        found = select_for_host(choices)?.read(source)?;
    }
    Err(bad_image(format!("its indexes are nested over {MAX_NESTED_INDEXES} deep")))
}

/// Picks the entry of an index that best fits this host's platform.
pub fn select_for_host(choices: &[Descriptor]) -> Result<&Descriptor> {
    // Prefer the lowest variant, which runs on every CPU. An entry with no platform may fit too, and comes
    // last.
    let fitting = choices.iter().filter(|choice| choice.platform.as_ref().is_none_or(Platform::fits));
    let chosen = fitting.min_by_key(|choice| {
        (choice.platform.is_none(), choice.platform.as_ref().and_then(|platform| platform.variant.clone()))
    });
    chosen.ok_or_else(|| wrong_platform(choices.iter().filter_map(|choice| choice.platform.as_ref())))
}

impl Manifest {
    pub fn plan(self, source: &impl Source) -> Result<ImagePlan> {
        let config = self.config.ok_or_else(|| {
            bad_image("its manifest names no config; if it is in Docker's schema 1, push it again")
        })?;
        let layers = self.layers.unwrap_or_default().into_iter();
        let layers = layers.map(|layer| Ok((Location::Blob(parse_digest(&layer.digest)?), layer.size)));
        let config = Location::Blob(parse_digest(&config.digest)?);
        Ok(ImagePlan::read(source, &config, layers.collect::<Result<_>>()?)?.0)
    }
}

impl Descriptor {
    /// Returns the names that an index gives to this entry.
    pub fn names(&self) -> Vec<String> {
        NAME_ANNOTATIONS.iter().filter_map(|key| self.annotations.as_ref()?.get(*key).cloned()).collect()
    }

    /// Whether this entry of an index is no image, but refers to one. `docker save` lists attestations so.
    pub fn is_referrer(&self) -> bool {
        let has = |key: &&str| self.annotations.as_ref().is_some_and(|all| all.contains_key(*key));
        let is_artifact = self.artifact_type.as_ref().is_some_and(|kind| !kind.contains(".image."));
        let has_no_platform = self.platform.as_ref().is_some_and(|platform| platform.os == "unknown");
        self.names().is_empty() && (REFERRER_ANNOTATIONS.iter().any(has) || is_artifact || has_no_platform)
    }

    pub fn read(&self, source: &impl Source) -> Result<(Manifest, Digest)> {
        let digest = parse_digest(&self.digest)?;
        read_document("its manifest", source.open(&Location::Manifest(digest))?, Some(digest))
    }
}

impl ImagePlan {
    /// Reads the image's config, and returns the plan and the config's digest. `layers` has the location and
    /// the size of each layer.
    pub fn read(
        source: &impl Source,
        config: &Location,
        layers: Vec<(Location, u64)>,
    ) -> Result<(Self, Digest)> {
        if layers.len() > MAX_LAYERS {
            return Err(bad_image(format!("it has over {MAX_LAYERS} layers")));
        }
        let (file, digest) =
            read_document::<ConfigFile>("its config", source.open(config)?, config.digest())?;
        let diff_ids = file.rootfs.diff_ids.unwrap_or_default();
        if !file.platform.fits() {
            return Err(wrong_platform([&file.platform].into_iter()));
        } else if diff_ids.len() != layers.len() {
            return Err(bad_image("its config and its manifest differ in the number of layers"));
        }
        let layer = |((location, size), id): ((Location, u64), String)| {
            Ok(Layer { location, size, diff_id: parse_digest(&id)? })
        };
        let layers = layers.into_iter().zip(diff_ids).map(layer).collect::<Result<_>>()?;
        let config = file.config.unwrap_or_default().check(file.author.unwrap_or_default())?;
        Ok((Self { config, layers }, digest))
    }
}

impl Platform {
    fn fits(&self) -> bool {
        self.os == "linux" && self.architecture == ARCHITECTURE
    }
}

/// Returns the error for an image that exists only for other platforms.
fn wrong_platform<'a>(platforms: impl Iterator<Item = &'a Platform>) -> sandboxd_model::Error {
    // An index lists attestations under the platform "unknown", which is not worth showing.
    let names = platforms.filter(|platform| platform.os != "unknown");
    let names: Vec<_> = names.map(|platform| format!("{}/{}", platform.os, platform.architecture)).collect();
    let names = if names.is_empty() { "no platform".into() } else { clip(&names.join(", "), 300) };
    bad_image(format!("it is for {names}, and this host is linux/{ARCHITECTURE}"))
}

fn parse_digest(text: &str) -> Result<Digest> {
    Digest::parse_oci(text)
        .ok_or_else(|| bad_image(format!("\"{}\" is not a SHA-256 digest", clip(text, 100))))
}
