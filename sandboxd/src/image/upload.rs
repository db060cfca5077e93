//! An archive that is being imported: an OCI layout, what `docker save` wrote, or else a root filesystem.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use tar::EntryType;

use super::blob::{Hashed, Watched};
use super::compression::{BUFFER_BYTES, decompress};
use super::job::{Job, Metered};
use super::oci::{self, Descriptor, Layer, Manifest, Place, Recipe, Source, read_document};
use super::tarball::Tarball;
use super::{bad_image, unreadable};
use crate::model::{Digest, Error, ImageConfig, Reference, Result, clip};

/// No part of an image's archive has a longer name, or lies deeper.
const MAX_NAME_BYTES: usize = 160;
const MAX_DEPTH: usize = 3;
const MAX_PARTS: usize = 65536;
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
/// The place of the whole archive. No member can have this name.
const WHOLE: &str = "";

/// It is kept whole first, because the documents that say what it is often come last.
pub struct Upload {
    path: PathBuf,
    digest: Digest,
    parts: HashMap<PathBuf, Part>,
}

enum Part {
    File {
        offset: u64,
        size: u64,
    },
    /// Docker links a layer that it has written before.
    Link(PathBuf),
}

/// An entry of Docker's `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

struct Tee<R>(R, File);

impl<R: Read> Read for Tee<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let written = self.1.write_all(&buffer[..count]);
        written.map(|()| count).map_err(|error| io::Error::other(Error::from(anyhow::Error::from(error))))
    }
}

impl Upload {
    pub fn receive(job: &Job, source: impl Read, path: PathBuf) -> Result<Self> {
        let (mut fault, mut packed_bytes) = (None, 0);
        let watch = |outcome: io::Result<usize>| {
            packed_bytes += outcome.as_ref().map_or(0, |count| *count as u64);
            let outcome = job.check_size(packed_bytes).and(outcome.map_err(unreadable));
            outcome.map_err(|error| io::Error::other(fault.insert(error).clone()))
        };
        let received = Self::keep(job, Watched(source, watch), path);
        fault.map_or(received, Err)
    }

    fn keep(job: &Job, source: impl Read, path: PathBuf) -> Result<Self> {
        let (meter, file) = (job.meter(), File::create_new(&path).map_err(anyhow::Error::from)?);
        let mut stream = Hashed::new(Tee(Metered(decompress(source).map_err(unreadable)?, &meter), file));
        let (mut tarball, mut parts) =
            (Tarball::new(BufReader::with_capacity(BUFFER_BYTES, &mut stream)), HashMap::new());
        let mut is_empty = true;
        while let Some(member) = tarball.next().map_err(unreadable)? {
            meter.count_entry()?;
            job.check_size(member.offset + member.size)?;
            is_empty = false;
            let [name, link] =
                [&member.path, &member.link].map(|text| String::from_utf8_lossy(text).into_owned());
            let (is_short, name) = (name.len().max(link.len()) <= MAX_NAME_BYTES, normal(&name));
            let part = match member.kind {
                EntryType::Regular => Part::File { offset: member.offset, size: member.size },
                EntryType::Symlink => Part::Link(normal(name.with_file_name(link))),
                EntryType::Link => Part::Link(normal(link)),
                _ => continue,
            };
            if is_short && name.iter().count() <= MAX_DEPTH && parts.len() < MAX_PARTS {
                parts.insert(name, part);
            }
        }
        let digest = stream.finish("the archive", None)?;
        if is_empty {
            return Err(bad_image("the archive is empty"));
        }
        parts.insert(
            WHOLE.into(),
            Part::File { offset: 0, size: path.metadata().map_err(anyhow::Error::from)?.len() },
        );
        Ok(Self { path, digest, parts })
    }

    /// Of several images, it takes the one that is called `name`. Returns the digest that stands for it too.
    pub fn recipe(&self, name: &Reference) -> Result<(Recipe, Digest)> {
        let file = |name: &str| Place::File(name.into());
        if self.locate(&file("oci-layout")).is_ok() {
            let (index, _) = read_document::<Manifest>("its index", self.open(&file("index.json"))?, None)?;
            let found = choose_in_layout(index.manifests.unwrap_or_default(), name)?.read(self)?;
            let digest = found.1;
            return Ok((oci::choose(self, found)?.0.recipe(self)?, digest));
        }
        // A root filesystem may have a file of that name too.
        let looks_like_a_root =
            self.parts.keys().any(|name| ["bin", "etc", "usr"].iter().any(|top| name.starts_with(top)));
        let list = self.open(&file("manifest.json")).ok();
        match list.map(|list| read_document::<Vec<Saved>>("its manifest.json", list, None)) {
            Some(Err(error)) if !looks_like_a_root => Err(error),
            Some(Ok((list, _))) if !list.is_empty() => {
                let saved =
                    choose_named(list, name, |saved| saved.repo_tags.clone().unwrap_or_default())?.remove(0);
                let layers = saved.layers.iter().map(|layer| Ok((file(layer), self.locate(&file(layer))?.1)));
                Recipe::read(self, &file(&saved.config), layers.collect::<Result<_>>()?)
            }
            _ => {
                let layer = Layer { place: file(WHOLE), size: self.locate(&file(WHOLE))?.1, diff_id: None };
                Ok((Recipe { config: ImageConfig::default(), layers: vec![layer] }, self.digest))
            }
        }
    }

    /// Returns its offset and its size.
    fn locate(&self, place: &Place) -> Result<(u64, u64)> {
        let name = match place {
            Place::Manifest(digest) | Place::Blob(digest) => format!("blobs/sha256/{digest}"),
            Place::File(name) => name.clone(),
        };
        let part = match self.parts.get(&normal(&name)) {
            Some(Part::Link(target)) => self.parts.get(target),
            part => part,
        };
        match part {
            Some(Part::File { offset, size }) => Ok((*offset, *size)),
            _ => Err(bad_image(format!("the archive lacks \"{}\"", clip(&name, 120)))),
        }
    }
}

impl Source for Upload {
    fn open(&self, place: &Place) -> Result<Box<dyn Read + '_>> {
        let (offset, size) = self.locate(place)?;
        let mut file = File::open(&self.path).map_err(anyhow::Error::from)?;
        file.seek(SeekFrom::Start(offset)).map_err(anyhow::Error::from)?;
        Ok(Box::new(file.take(size)))
    }
}

fn choose_in_layout(all: Vec<Descriptor>, name: &Reference) -> Result<Descriptor> {
    let names = |entry: &Descriptor| {
        NAME_ANNOTATIONS.iter().filter_map(|key| entry.annotations.as_ref()?.get(*key).cloned()).collect()
    };
    oci::for_this_host(&choose_named(all, name, names)?).cloned()
}

/// Those that have the name, or else its tag, or else all. They must not differ in their names.
fn choose_named<T>(
    mut all: Vec<T>,
    name: &Reference,
    names_of: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>> {
    let has_name = |one: &T| names_of(one).iter().any(|own| own.parse().as_ref() == Ok(name));
    let has_tag = |one: &T| names_of(one).iter().any(|own| name.tag.as_ref() == Some(own));
    if all.iter().any(has_name) {
        all.retain(has_name);
        return Ok(all);
    } else if all.iter().any(has_tag) {
        all.retain(has_tag);
    }
    let mut names: Vec<_> =
        all.iter().map(|one| names_of(one).into_iter().next().unwrap_or_default()).collect();
    names.dedup();
    let several = || {
        format!(
            "the archive has several; give the name or the tag of one of: {}",
            clip(&names.join(", "), 300)
        )
    };
    if names.len() > 1 { Err(bad_image(several())) } else { Ok(all) }
}

/// By its text alone. It is only ever a key of the table.
fn normal(name: impl AsRef<Path>) -> PathBuf {
    name.as_ref().components().fold(PathBuf::new(), |mut path, part| {
        match part {
            Component::Normal(part) => path.push(part),
            Component::ParentDir => _ = path.pop(),
            _ => {}
        }
        path
    })
}
