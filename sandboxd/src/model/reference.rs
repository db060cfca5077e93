//! The names of images, and the rules by which a profile grants them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Digest, Host, clip};

pub const DOCKER_HUB: &str = "docker.io";
const OFFICIAL: &str = "library/";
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

/// What a request or a profile calls an image.
#[derive(Clone, Debug, PartialEq)]
pub enum ImageName {
    /// One word, which is safe as a part of a file's name. It is never pulled, so a typo fetches nothing.
    Local(String),
    Reference(Reference),
}

#[derive(Clone, Debug, PartialEq)]
pub enum ImageRule {
    Only(ImageName),
    /// `REPOSITORY:*`
    AnyTag(Reference),
    /// `REGISTRY/*` or `REGISTRY/PATH/*`. The path is empty or ends in a slash.
    Below {
        registry: String,
        path: String,
    },
}

impl Reference {
    pub fn has_repository_of(&self, other: &Self) -> bool {
        (&self.registry, &self.repository) == (&other.registry, &other.repository)
    }

    /// Beside a digest, a tag is only a comment.
    pub fn essence(&self) -> Self {
        Self { tag: self.tag.clone().filter(|_| self.digest.is_none()), ..self.clone() }
    }

    fn parse(text: &str) -> Option<Self> {
        let (name, digest) = match text.split_once('@') {
            Some((name, digest)) => (name, Some(Digest::parse_oci(digest)?)),
            None => (text, None),
        };
        let (name, tag) = match name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
            Some((name, tag)) => (name, Some(is_word(tag, 128).then_some(tag)?)),
            None => (name, digest.is_none().then_some("latest")),
        };
        let (registry, path) = match name.split_once('/').filter(|(first, _)| looks_like_a_host(first)) {
            Some((registry, path)) => (parse_registry(registry).ok()?, path),
            None => (DOCKER_HUB.into(), name),
        };
        let prefix = if registry == DOCKER_HUB && !path.contains('/') { OFFICIAL } else { "" };
        let repository = format!("{prefix}{path}");
        is_path(&repository).then(|| Self { registry, repository, tag: tag.map(Into::into), digest })
    }
}

pub fn parse_registry(text: &str) -> Result<String, String> {
    let text = text.to_ascii_lowercase();
    let port = text.rsplit_once(':').map(|(_, port)| port).filter(|_| !text.ends_with(']'));
    let is_sound = looks_like_a_host(&text)
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "-.:[]".contains(c))
        && port.is_none_or(|port| port.parse::<u16>().is_ok())
        && Host::from_authority(&text).is_some();
    match &text[..] {
        "index.docker.io" | "registry-1.docker.io" => Ok(DOCKER_HUB.into()),
        _ if is_sound => Ok(text),
        _ => Err(format!("\"{}\" is not a registry; write HOST or HOST:PORT", clip(&text, 200))),
    }
}

fn looks_like_a_host(text: &str) -> bool {
    text.contains(['.', ':']) || text == "localhost"
}

/// Such a word is safe as a file's name.
pub fn is_word(text: &str, max_bytes: usize) -> bool {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    (1..=max_bytes).contains(&text.len()) && !text.starts_with('.') && text.chars().all(allowed)
}

fn is_path(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_part = |part: &str| {
        part.starts_with(is_plain)
            && part.ends_with(is_plain)
            && part.chars().all(|c| is_plain(c) || "-_.".contains(c))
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

/// As Docker shows it. That is never one word, so it reads back as the same reference.
impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let (registry, path) = (&self.registry, &self.repository[..]);
        match path.strip_prefix(OFFICIAL).filter(|rest| !rest.contains('/')) {
            Some(name) if registry == DOCKER_HUB => formatter.write_str(name)?,
            _ if registry == DOCKER_HUB && !path.split('/').take(1).any(looks_like_a_host) => {
                formatter.write_str(path)?
            }
            _ => write!(formatter, "{registry}/{path}")?,
        }
        self.tag.iter().try_for_each(|tag| write!(formatter, ":{tag}"))?;
        self.digest.iter().try_for_each(|digest| write!(formatter, "@{}", digest.oci()))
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
            false => is_word(text, 64).then(|| Self::Local(text.into())),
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
    pub fn covers(&self, name: &ImageName) -> bool {
        match (self, name) {
            (Self::Only(ImageName::Reference(own)), ImageName::Reference(asked)) => {
                own.essence() == asked.essence()
            }
            (Self::Only(own), _) => own == name,
            (_, ImageName::Local(_)) => false,
            (Self::AnyTag(own), ImageName::Reference(asked)) => own.has_repository_of(asked),
            (Self::Below { registry, path }, ImageName::Reference(asked)) => {
                asked.registry == *registry && asked.repository.starts_with(path)
            }
        }
    }

    /// What a tag stands for, if this rule has that tag and a digest.
    pub fn pin(&self, name: &ImageName) -> Option<ImageName> {
        let Self::Only(pinned @ ImageName::Reference(own)) = self else { return None };
        let unpinned = ImageName::Reference(Reference { digest: None, ..own.clone() });
        (own.digest.is_some() && unpinned == *name).then(|| pinned.clone())
    }
}

impl FromStr for ImageRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let below = |start: &str| {
            let (registry, path) = start.split_once('/')?;
            let is_sound = path.is_empty() || is_path(path.strip_suffix('/')?);
            let registry = parse_registry(registry).ok().filter(|_| is_sound)?;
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
            Self::AnyTag(own) => Reference { tag: Some("*".into()), ..own.clone() }.fmt(formatter),
            Self::Below { registry, path } => write!(formatter, "{registry}/{path}*"),
        }
    }
}

#[cfg(test)]
#[path = "reference_tests.rs"]
mod tests;
