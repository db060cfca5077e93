//! Stores each tag of a template as the image `e2b.invalid/KEY/TEMPLATE/BUILD:TAG`.
//!
//! No registry can have that name, so nothing is ever pulled in its place. The build's id is random, so
//! another key of the same caller cannot name the image.

use std::cmp::Reverse;
use std::fmt;

use prost_types::Timestamp;
use sandboxd_model::{clip, is_safe_name};
use sandboxd_proto::v1::{
    CallDefaults, CreateRunRequest, DeleteImageRequest, GetImageRequest, Image, ListImagesRequest,
};

use super::{defaults, start};
use crate::control::create::{self, Launch};
use crate::control::request::time_order;
use crate::error::{Error, Result};
use crate::key::Key;
use crate::pages::{self, PAGE_SIZE};

pub const REGISTRY: &str = "e2b.invalid";
pub const DEFAULT_TAG: &str = "default";
/// The tag of a build that is not yet known to start. A template's own tags cannot have this form.
pub const UNVERIFIED_TAG: &str = "_unverified";
pub const CPU_LABEL: &str = "e2b.cpus";
pub const MEMORY_LABEL: &str = "e2b.memory";
/// With the key's name and a random part, a name must fit into a snapshot's 128 bytes.
const MAX_NAME_BYTES: usize = 72;

/// A template's name and tag, as a request gives them.
pub struct TemplateName {
    pub name: String,
    pub tag: Option<String>,
}

impl TemplateName {
    pub fn parse(text: &str) -> Result<Self> {
        let (name, tag) = text.split_once(':').map_or((text, None), |(name, tag)| (name, Some(tag)));
        Ok(Self { name: parse_word("a template's name", name)?, tag: tag.map(parse_tag).transpose()? })
    }

    pub fn has_default_tag(&self) -> bool {
        self.tag.as_ref().is_none_or(|tag| tag == DEFAULT_TAG)
    }

    pub fn is_built_in(&self) -> bool {
        self.has_default_tag() && defaults::NAMES.contains(&self.name.as_str())
    }
}

impl fmt::Display for TemplateName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.name)?;
        self.tag.iter().try_for_each(|tag| write!(formatter, ":{tag}"))
    }
}

pub fn parse_tag(text: &str) -> Result<String> {
    parse_word("a tag", text)
}

fn parse_word(what: &str, text: &str) -> Result<String> {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    if is_safe_name(text, MAX_NAME_BYTES) && text.starts_with(is_plain) && text.ends_with(is_plain) {
        return Ok(text.to_ascii_lowercase());
    }
    Err(Error::invalid(format!(
        "\"{}\" cannot be {what}; use up to {MAX_NAME_BYTES} letters, digits and `-_.`, with a letter or a \
         digit at each end",
        clip(text, 100)
    )))
}

/// One build of a template, under one of its tags.
#[derive(Clone)]
pub struct Version {
    pub name: String,
    pub build: String,
    pub tag: String,
    pub create_time: Option<Timestamp>,
}

impl Version {
    pub fn image_name(&self, key: &Key) -> String {
        format!("{REGISTRY}/{}/{}/{}:{}", key.name, self.name, self.build, self.tag)
    }

    pub async fn image(&self, key: &Key) -> Result<Image> {
        let request = GetImageRequest { name: self.image_name(key), ..Default::default() };
        Ok(key.client.images().get_image(request).await?.into_inner().image.unwrap_or_default())
    }

    pub async fn delete(&self, key: &Key) -> Result<()> {
        let request = DeleteImageRequest { name: self.image_name(key), ..Default::default() };
        key.client.images().delete_image(request).await?;
        Ok(())
    }
}

/// Returns the key's images, newest first. A tag appears twice while a sandbox uses the build that it had
/// before, because that image cannot be deleted until then.
pub async fn read(key: &Key) -> Result<Vec<Version>> {
    let prefix = format!("{REGISTRY}/{}/", key.name);
    let to_version = |image: Image| {
        let (name, rest) = image.name.strip_prefix(&prefix)?.split_once('/')?;
        let (build, tag) = rest.split_once(':')?;
        Some(Version {
            name: name.into(),
            build: build.into(),
            tag: tag.into(),
            create_time: image.create_time,
        })
    };
    let images = pages::read_all(|page_token| async move {
        let request = ListImagesRequest { page_size: PAGE_SIZE, page_token };
        let page = key.client.images().list_images(request).await?.into_inner();
        Ok((page.images, page.next_page_token))
    });
    // An admin builds under the shared names, but also sees the names of every tenant.
    let own = images.await?.into_iter().filter(|image| image.tenant.is_empty() == key.is_admin);
    let mut versions = Vec::from_iter(own.filter_map(to_version));
    versions.sort_by_key(|version| Reverse(time_order(version.create_time)));
    Ok(versions)
}

/// Returns the finished builds of all of the key's templates, newest first.
pub async fn versions(key: &Key) -> Result<Vec<Version>> {
    let mut versions = if defaults::may_build(key).await? { read(key).await? } else { Vec::new() };
    versions.retain(|version| version.tag != UNVERIFIED_TAG);
    Ok(versions)
}

pub async fn versions_of(key: &Key, name: &str) -> Result<Vec<Version>> {
    Ok(versions(key).await?.into_iter().filter(|version| version.name == name).collect())
}

/// Returns the build that a name refers to. A build's id can stand in place of a tag.
pub async fn find(key: &Key, name: &TemplateName) -> Result<Option<Version>> {
    let tag = name.tag.as_deref().unwrap_or(DEFAULT_TAG);
    Ok(versions_of(key, &name.name).await?.into_iter().find(|it| it.tag == tag || it.build == tag))
}

pub fn launch(image: &Image) -> Launch {
    let number = |label| image.labels.get(label).and_then(|text| text.parse().ok());
    // The user and the folder are repeated here, because the profile's would override the image's.
    let defaults =
        image.defaults.clone().map(|defaults| CallDefaults { env: Default::default(), ..defaults });
    let caps = Some(create::caps(number(CPU_LABEL), number(MEMORY_LABEL)));
    let request = CreateRunRequest { image: image.name.clone(), caps, defaults, ..Default::default() };
    Launch { request, commands: start::Commands::of_image(image) }
}
