//! Reads the documents of an image, in OCI's format or Docker's, down to a config and a list of layers.

use std::collections::BTreeMap;
use std::io::Read;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::blob::Hashed;
use super::{bad_image, unreadable};
use crate::model::{CallDefaults, Digest, ImageConfig, Result, clip, plain_absolute_path};

const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
const MAX_NESTED_INDEXES: usize = 4;
/// Of what a Run's record gets from its image, and of its entrypoint and command.
const MAX_CONFIG_BYTES: usize = 128 << 10;
const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

pub trait Source {
    fn open(&self, place: &Place) -> Result<Box<dyn Read + '_>>;
}

#[derive(Clone)]
pub enum Place {
    Manifest(Digest),
    Blob(Digest),
    /// In an archive of Docker's.
    File(String),
}

pub struct Layer {
    pub place: Place,
    pub size: u64,
    /// Of its tar stream.
    pub diff_id: Option<Digest>,
}

pub struct Recipe {
    pub config: ImageConfig,
    pub layers: Vec<Layer>,
}

/// A manifest, or an index of them.
#[derive(Deserialize)]
pub struct Manifest {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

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
    config: Option<Process>,
    rootfs: RootFs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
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

impl Place {
    pub fn digest(&self) -> Option<Digest> {
        match self {
            Self::Manifest(digest) | Self::Blob(digest) => Some(*digest),
            Self::File(_) => None,
        }
    }
}

/// Returns its digest too.
pub fn read_document<T: DeserializeOwned>(
    what: &str,
    source: impl Read,
    expected: Option<Digest>,
) -> Result<(T, Digest)> {
    let (mut source, mut bytes) = (Hashed::new(source.take(MAX_DOCUMENT_BYTES + 1)), Vec::new());
    if source.read_to_end(&mut bytes).map_err(unreadable)? as u64 > MAX_DOCUMENT_BYTES {
        return Err(bad_image(format!("{what} is over 4MiB")));
    }
    let digest = source.finish(what, expected)?;
    let document = serde_json::from_slice(&bytes)
        .map_err(|error| bad_image(format!("{what} is malformed: {}", clip(&error.to_string(), 200))))?;
    Ok((document, digest))
}

/// Follows indexes to this host's platform. Returns the digest of the manifest that it comes to.
pub fn choose(source: &impl Source, mut found: (Manifest, Digest)) -> Result<(Manifest, Digest)> {
    for _ in 0..=MAX_NESTED_INDEXES {
        let Some(choices) = &found.0.manifests else { return Ok(found) };
        found = for_this_host(choices)?.read(source)?;
    }
    Err(bad_image(format!("its indexes are nested over {MAX_NESTED_INDEXES} deep")))
}

pub fn for_this_host(choices: &[Descriptor]) -> Result<&Descriptor> {
    // The plainest variant runs on every CPU, and one that names no platform may be for any.
    let fitting = choices.iter().filter(|choice| choice.platform.as_ref().is_none_or(Platform::fits));
    let chosen = fitting.min_by_key(|choice| {
        (choice.platform.is_none(), choice.platform.as_ref().and_then(|platform| platform.variant.clone()))
    });
    chosen.ok_or_else(|| foreign(choices.iter().filter_map(|choice| choice.platform.as_ref())))
}

impl Manifest {
    pub fn recipe(self, source: &impl Source) -> Result<Recipe> {
        let config = self.config.ok_or_else(|| {
            bad_image("its manifest names no config; if it is in Docker's schema 1, push it again")
        })?;
        let layers = self.layers.unwrap_or_default().into_iter();
        let layers = layers.map(|layer| Ok((Place::Blob(parse_digest(&layer.digest)?), layer.size)));
        let config = Place::Blob(parse_digest(&config.digest)?);
        Ok(Recipe::read(source, &config, layers.collect::<Result<_>>()?)?.0)
    }
}

impl Descriptor {
    pub fn read(&self, source: &impl Source) -> Result<(Manifest, Digest)> {
        let digest = parse_digest(&self.digest)?;
        read_document("its manifest", source.open(&Place::Manifest(digest))?, Some(digest))
    }
}

impl Recipe {
    /// `layers` has the place and the size of each. Returns the config's digest too.
    pub fn read(source: &impl Source, config: &Place, layers: Vec<(Place, u64)>) -> Result<(Self, Digest)> {
        if layers.len() > MAX_LAYERS {
            return Err(bad_image(format!("it has over {MAX_LAYERS} layers")));
        }
        let (file, digest) =
            read_document::<ConfigFile>("its config", source.open(config)?, config.digest())?;
        let diff_ids = file.rootfs.diff_ids.unwrap_or_default();
        if !file.platform.fits() {
            return Err(foreign([&file.platform].into_iter()));
        } else if diff_ids.len() != layers.len() {
            return Err(bad_image("its config and its manifest differ in the number of layers"));
        }
        let layer = |((place, size), id): ((Place, u64), String)| {
            Ok(Layer { place, size, diff_id: Some(parse_digest(&id)?) })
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

impl Process {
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
            given => plain_absolute_path(&format!("/{given}"))
                .map_err(|problem| bad_image(format!("its working directory {problem}")))?
                .to_string_lossy()
                .into(),
        };
        let pairs = env.iter().filter_map(|pair| pair.split_once('=')).filter(|(name, _)| !name.is_empty());
        let env = pairs.map(|(name, value)| (name.into(), value.into())).collect();
        Ok(ImageConfig { defaults: CallDefaults { env, user, workdir }, entrypoint, cmd })
    }
}

fn foreign<'a>(platforms: impl Iterator<Item = &'a Platform>) -> crate::model::Error {
    // Attestations are listed as for this platform.
    let names = platforms.filter(|platform| platform.os != "unknown");
    let names: Vec<_> = names.map(|platform| format!("{}/{}", platform.os, platform.architecture)).collect();
    let names = if names.is_empty() { "no platform".into() } else { clip(&names.join(", "), 300) };
    bad_image(format!("it is for {names}, and this host is linux/{ARCHITECTURE}"))
}

fn parse_digest(text: &str) -> Result<Digest> {
    Digest::parse_oci(text)
        .ok_or_else(|| bad_image(format!("\"{}\" is not a SHA-256 digest", clip(text, 100))))
}
