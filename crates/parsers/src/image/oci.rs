//! Parses an image's JSON documents, in OCI's or Docker's format, to get its config and its list of layers.
//!
//! The documents come from a [`Source`], which is a registry or an uploaded archive. The `ingest` crate then
//! unpacks the layers.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::blob::HashingReader;
use super::{bad_image, read_error};
use sandboxd_model::{CallDefaults, Digest, ImageConfig, Result, clip, parse_absolute_path};

const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
const MAX_NESTED_INDEXES: usize = 4;
/// The limit on the total size of an image's environment, user, working directory, entrypoint and command.
/// The first three are copied into each Run's record.
const MAX_CONFIG_BYTES: usize = 128 << 10;
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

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
    pub diff_id: Option<Digest>,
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
    pub annotations: Option<BTreeMap<String, String>>,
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
    config: Option<ProcessConfig>,
    rootfs: RootFs,
}

/// The part of an image's config that says how to run its processes.
#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ProcessConfig {
    env: Option<Vec<String>>,
    user: Option<String>,
    working_dir: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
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
            Ok(Layer { location, size, diff_id: Some(parse_digest(&id)?) })
        };
        let layers = layers.into_iter().zip(diff_ids).map(layer).collect::<Result<_>>()?;
        Ok((Self { config: file.config.unwrap_or_default().check()?, layers }, digest))
    }
}

impl Platform {
    fn fits(&self) -> bool {
        self.os == "linux" && self.architecture == ARCHITECTURE
    }
}

impl ProcessConfig {
    fn check(self) -> Result<ImageConfig> {
        let [env, entrypoint, cmd] = [self.env, self.entrypoint, self.cmd].map(Option::unwrap_or_default);
        let [user, workdir] = [self.user, self.working_dir].map(Option::unwrap_or_default);
        let texts = || env.iter().chain(&entrypoint).chain(&cmd).chain([&user, &workdir]);
        if texts().map(|text| text.len() + 9).sum::<usize>() > MAX_CONFIG_BYTES {
            return Err(bad_image("its environment and command are over 128KiB"));
        } else if texts().any(|text| text.contains('\0')) {
            return Err(bad_image("its config has a NUL in it"));
        }
        let workdir = match &workdir[..] {
            "" => String::new(),
            given => parse_absolute_path(&format!("/{given}"))
                .map_err(|problem| bad_image(format!("its working directory {problem}")))?
                .to_string_lossy()
                .into(),
        };
        let pairs = env.iter().filter_map(|pair| pair.split_once('=')).filter(|(name, _)| !name.is_empty());
        let env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Ok(ImageConfig {
            defaults: CallDefaults { env, user, workdir },
            entrypoint,
            cmd,
            ..Default::default()
        })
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
