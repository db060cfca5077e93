//! Parses image names and OCI references, and the rules with which a profile allows images. The gate checks
//! requests against the rules, and the `backend` and `ingest` crates resolve the names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Digest, Host, clip};

pub const DOCKER_HUB: &str = "docker.io";
/// The namespace of Docker Hub's official images.
const OFFICIAL_PREFIX: &str = "library/";
const MAX_PATH_BYTES: usize = 255;

/// An OCI reference, with Docker's defaults filled in. It has a tag, a digest or both.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Reference {
    /// `HOST[:PORT]`
    pub registry: String,
    pub repository: String,
    pub tag: Option<String>,
    pub digest: Option<Digest>,
}

/// The name of an image in a request or a profile.
#[derive(Clone, Debug, PartialEq)]
pub enum ImageName {
    /// A single word that is safe to use in a file name. Such an image is never pulled, so a typo cannot
    /// cause a download.
    Local(String),
    Reference(Reference),
}

/// One entry in a profile's list of allowed images.
#[derive(Clone, Debug, PartialEq)]
pub enum ImageRule {
    /// Exactly this image.
    Only(ImageName),
    /// `REPOSITORY:*`
    AnyTag(Reference),
    /// `REGISTRY/*` or `REGISTRY/PATH/*`. The path is empty or ends in a slash.
    Below { registry: String, path: String },
}

impl Reference {
    pub fn has_same_repository(&self, other: &Self) -> bool {
        (&self.registry, &self.repository) == (&other.registry, &other.repository)
    }

    /// Returns the reference without its tag if it has a digest, because the digest alone then selects the
    /// image.
    pub fn canonical(&self) -> Self {
        Self { tag: self.tag.clone().filter(|_| self.digest.is_none()), ..self.clone() }
    }

    fn parse(text: &str) -> Option<Self> {
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => (name, Some(Digest::parse_oci(digest)?)),
            None => (text, None),
        };
        let (name, tag) = match name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
            Some((name, tag)) => (name, Some(is_safe_name(tag, 128).then_some(tag)?)),
            None => (name, digest.is_none().then_some("latest")),
        };
        let (registry, path) = match name.split_once('/').filter(|(first, _)| looks_like_a_host(first)) {
            Some((registry, path)) => (parse_registry(registry).ok()?, path),
            None => (DOCKER_HUB.into(), name),
        };
        let prefix = if registry == DOCKER_HUB && !path.contains('/') { OFFICIAL_PREFIX } else { "" };
        let repository = format!("{prefix}{path}");
        is_path(&repository).then(|| Self { registry, repository, tag: tag.map(Into::into), digest })
    }
}

/// Validates and normalizes a registry's `HOST[:PORT]`. The aliases of Docker Hub become `docker.io`.
pub fn parse_registry(text: &str) -> Result<String, String> {
    let text = text.to_ascii_lowercase();
    let port = text.rsplit_once(':').map(|(_, port)| port).filter(|_| !text.ends_with(']'));
    let is_valid = looks_like_a_host(&text)
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.:[]".contains(c))
        && port.is_none_or(|port| port.parse::<u16>().is_ok())
        && Host::from_authority(&text).is_some();
    match &text[..] {
        "index.docker.io" | "registry-1.docker.io" => Ok(DOCKER_HUB.into()),
        _ if is_valid => Ok(text),
        _ => Err(format!("\"{}\" is not a registry; write HOST or HOST:PORT", clip(&text, 200))),
    }
}

fn looks_like_a_host(text: &str) -> bool {
    text.contains(['.', ':']) || text == "localhost"
}

/// Returns whether `text` is safe as a file name: 1 to `max_bytes` letters, digits and `-_.`, with no leading
/// dot.
pub fn is_safe_name(text: &str, max_bytes: usize) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    (1..=max_bytes).contains(&text.len()) && !text.starts_with('.') && text.chars().all(allowed)
}

fn is_path(text: &str) -> bool {
    let is_alphanumeric = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_part = |part: &str| {
        part.starts_with(is_alphanumeric)
            && part.ends_with(is_alphanumeric)
            && part.chars().all(|c| is_alphanumeric(c) || "-_.".contains(c))
    };
    text.len() <= MAX_PATH_BYTES && text.split('/').all(is_part)
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text).ok_or_else(|| {
            format!(
                "\"{}\" is not a reference; write [REGISTRY/]NAME[:TAG][@sha256:HEX], with the name in lower case",
                clip(text, 200)
            )
        })
    }
}

/// Formats the reference in Docker's short form. The result is never a bare word, so it parses back to the
/// same reference and not to a local name.
impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (registry, path) = (&self.registry, &self.repository[..]);
        match path.strip_prefix(OFFICIAL_PREFIX).filter(|rest| !rest.contains('/')) {
            Some(name) if registry == DOCKER_HUB => formatter.write_str(name)?,
            _ if registry == DOCKER_HUB && !path.split('/').take(1).any(looks_like_a_host) => {
                formatter.write_str(path)?
            }
            _ => write!(formatter, "{registry}/{path}")?,
        }
        self.tag.iter().try_for_each(|tag| write!(formatter, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(formatter, "@{}", digest.to_oci_string()))
    }
}

impl From<Reference> for String {
    fn from(reference: Reference) -> Self {
        reference.to_string()
    }
}

impl TryFrom<String> for Reference {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl FromStr for ImageName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = match text.contains(['/', ':', '@']) {
            true => Reference::parse(text).map(Self::Reference),
            false => is_safe_name(text, 64).then(|| Self::Local(text.into())),
        };
        name.ok_or_else(|| {
            format!(
                "there is no image \"{}\"; write a reference in lower case, such as example.com/team/tools:1.2, \
                 or a name of 1 to 64 letters, digits and `-_.`, with no dot first",
                clip(text, 200)
            )
        })
    }
}

impl fmt::Display for ImageName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Local(name) => name.fmt(formatter),
            Self::Reference(reference) => reference.fmt(formatter),
        }
    }
}

impl ImageRule {
    /// Returns whether the rule allows the image `name`.
    pub fn covers(&self, name: &ImageName) -> bool {
        match (self, name) {
            (Self::Only(ImageName::Reference(allowed)), ImageName::Reference(requested)) => {
                allowed.canonical() == requested.canonical()
            }
            (Self::Only(allowed), _) => allowed == name,
            (_, ImageName::Local(_)) => false,
            (Self::AnyTag(allowed), ImageName::Reference(requested)) => {
                allowed.has_same_repository(requested)
            }
            (Self::Below { registry, path }, ImageName::Reference(requested)) => {
                requested.registry == *registry && requested.repository.starts_with(path)
            }
        }
    }

    /// If this rule has both a tag and a digest, and `name` is the same reference without the digest, returns
    /// the reference with the digest.
    pub fn pin(&self, name: &ImageName) -> Option<ImageName> {
        let Self::Only(pinned @ ImageName::Reference(allowed)) = self else { return None };
        let unpinned = ImageName::Reference(Reference { digest: None, ..allowed.clone() });
        (allowed.digest.is_some() && unpinned == *name).then(|| pinned.clone())
    }
}

impl FromStr for ImageRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let below = |start: &str| {
            let (registry, path) = start.split_once('/')?;
            let is_valid = path.is_empty() || is_path(path.strip_suffix('/')?);
            let registry = parse_registry(registry).ok().filter(|_| is_valid)?;
            Some(Self::Below { registry, path: path.into() })
        };
        let rule = match text.strip_suffix('*') {
            None => return text.parse().map(Self::Only),
            Some(start) if start.ends_with(':') => Reference::parse(&format!("{start}any")).map(Self::AnyTag),
            Some(start) => below(start),
        };
        rule.ok_or_else(|| {
            format!("\"{}\" is not a rule; write NAME:*, REGISTRY/* or REGISTRY/PATH/*", clip(text, 200))
        })
    }
}

impl fmt::Display for ImageRule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Only(name) => name.fmt(formatter),
            Self::AnyTag(allowed) => Reference { tag: Some("*".into()), ..allowed.clone() }.fmt(formatter),
            Self::Below { registry, path } => write!(formatter, "{registry}/{path}*"),
        }
    }
}

#[cfg(test)]
#[path = "reference_tests.rs"]
mod tests;
