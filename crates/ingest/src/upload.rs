//! Reads an archive that is being imported, which may be an OCI layout, the output of `docker save`, or a
//! plain root filesystem. `ingest` receives the archive through this file, and `builder` reads the layers
//! from it.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom, Write};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;
use tar::EntryType;

use super::job::{Job, MeteredReader};
use sandboxd_model::{Digest, Error, ImageConfig, Reference, Result, clip};
use sandboxd_parsers::image::blob::{HashingReader, InspectingReader};
use sandboxd_parsers::image::compression::{BUFFER_BYTES, decompress};
use sandboxd_parsers::image::oci::{
    self, Descriptor, ImagePlan, Layer, Location, Manifest, Source, read_document,
};
use sandboxd_parsers::image::tarball::Tarball;
use sandboxd_parsers::image::{bad_image, read_error};

/// Members with a longer name, or deeper than [`MAX_DEPTH`], are not indexed. No manifest, config or layer
/// has one.
const MAX_NAME_BYTES: usize = 160;
const MAX_DEPTH: usize = 3;
const MAX_PARTS: usize = 65536;
const NAME_ANNOTATIONS: [&str; 2] = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
/// The name under which the whole archive is indexed. No member can have this name.
const WHOLE_ARCHIVE: &str = "";

/// An uploaded archive, decompressed into a file. It is stored in full before it is interpreted, because the
/// documents that describe it often come last.
pub struct Upload {
    path: PathBuf,
    digest: Digest,
    /// The members that could be a manifest, a config or a layer, keyed by their normalized names.
    parts: HashMap<PathBuf, Part>,
}

enum Part {
    File {
        offset: u64,
        size: u64,
    },
    /// A link to another member. Docker writes one for a layer that it has already written.
    Link(PathBuf),
}

/// An entry of Docker's `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerManifestEntry {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

/// A reader that also writes everything that it reads to a file.
struct Tee<R>(R, File);

impl<R: Read> Read for Tee<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        let written = self.1.write_all(&buffer[..count]);
        written.map(|()| count).map_err(|error| io::Error::other(Error::from(anyhow::Error::from(error))))
    }
}

impl Upload {
    /// Decompresses `source` into a new file at `path`, and indexes its members.
    pub fn receive(job: &Job, source: impl Read, path: PathBuf) -> Result<Self> {
        let (mut source_error, mut packed_bytes) = (None, 0);
        let on_read = |outcome: io::Result<usize>| {
            packed_bytes += outcome.as_ref().map_or(0, |count| *count as u64);
            let outcome = job.check_size(packed_bytes).and(outcome.map_err(read_error));
            outcome.map_err(|error| io::Error::other(source_error.insert(error).clone()))
        };
        let received = Self::store_and_index(job, InspectingReader(source, on_read), path);
        source_error.map_or(received, Err)
    }

    fn store_and_index(job: &Job, source: impl Read, path: PathBuf) -> Result<Self> {
        let (meter, file) = (job.meter(), File::create_new(&path).map_err(anyhow::Error::from)?);
        let mut stream =
            HashingReader::new(Tee(MeteredReader(decompress(source).map_err(read_error)?, &meter), file));
        let (mut tarball, mut parts) =
            (Tarball::new(BufReader::with_capacity(BUFFER_BYTES, &mut stream)), HashMap::new());
        let mut is_empty = true;
        while let Some(member) = tarball.next_member().map_err(read_error)? {
            meter.count_entry()?;
            job.check_size(member.offset + member.size)?;
            is_empty = false;
            let [name, link] =
                [&member.path, &member.link].map(|text| String::from_utf8_lossy(text).into_owned());
            let (is_short, name) = (name.len().max(link.len()) <= MAX_NAME_BYTES, normalize(&name));
            let part = match member.kind {
                EntryType::Regular => Part::File { offset: member.offset, size: member.size },
                EntryType::Symlink => Part::Link(normalize(name.with_file_name(link))),
                EntryType::Link => Part::Link(normalize(link)),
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
            WHOLE_ARCHIVE.into(),
            Part::File { offset: 0, size: path.metadata().map_err(anyhow::Error::from)?.len() },
        );
        Ok(Self { path, digest, parts })
    }

    /// Detects the archive's format, and returns the plan of its image and the digest that identifies the
    /// image. If the archive has several images, this takes the one that is called `name`.
    pub fn plan(&self, name: &Reference) -> Result<(ImagePlan, Digest)> {
        let file = |name: &str| Location::File(name.into());
        if self.locate(&file("oci-layout")).is_ok() {
            let (index, _) = read_document::<Manifest>("its index", self.open(&file("index.json"))?, None)?;
            let found = choose_in_layout(index.manifests.unwrap_or_default(), name)?.read(self)?;
            let digest = found.1;
            return Ok((oci::resolve_manifest(self, found)?.0.plan(self)?, digest));
        }
        // A root filesystem may also have a file named manifest.json, which need not be in Docker's format.
        let looks_like_a_root =
            self.parts.keys().any(|name| ["bin", "etc", "usr"].iter().any(|top| name.starts_with(top)));
        let list = self.open(&file("manifest.json")).ok();
        match list.map(|list| read_document::<Vec<DockerManifestEntry>>("its manifest.json", list, None)) {
            Some(Err(error)) if !looks_like_a_root => Err(error),
            Some(Ok((list, _))) if !list.is_empty() => {
                let entry =
                    choose_named(list, name, |entry| entry.repo_tags.clone().unwrap_or_default())?.remove(0);
                let layers = entry.layers.iter().map(|layer| Ok((file(layer), self.locate(&file(layer))?.1)));
                ImagePlan::read(self, &file(&entry.config), layers.collect::<Result<_>>()?)
            }
            _ => {
                let layer = Layer {
                    location: file(WHOLE_ARCHIVE),
                    size: self.locate(&file(WHOLE_ARCHIVE))?.1,
                    diff_id: None,
                };
                Ok((ImagePlan { config: ImageConfig::default(), layers: vec![layer] }, self.digest))
            }
        }
    }

    /// Returns the offset and the size of a member's content in the stored archive.
    fn locate(&self, location: &Location) -> Result<(u64, u64)> {
        let name = match location {
            Location::Manifest(digest) | Location::Blob(digest) => format!("blobs/sha256/{digest}"),
            Location::File(name) => name.clone(),
        };
        let part = match self.parts.get(&normalize(&name)) {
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
    fn open(&self, location: &Location) -> Result<Box<dyn Read + '_>> {
        let (offset, size) = self.locate(location)?;
        let mut file = File::open(&self.path).map_err(anyhow::Error::from)?;
        file.seek(SeekFrom::Start(offset)).map_err(anyhow::Error::from)?;
        Ok(Box::new(file.take(size)))
    }
}

fn choose_in_layout(all: Vec<Descriptor>, name: &Reference) -> Result<Descriptor> {
    let names = |entry: &Descriptor| {
        NAME_ANNOTATIONS.iter().filter_map(|key| entry.annotations.as_ref()?.get(*key).cloned()).collect()
    };
    oci::select_for_host(&choose_named(all, name, names)?).cloned()
}

/// Returns the entries that are called `name`, or else those that have its tag, or else all of them. In the
/// last two cases it fails if the entries have different names.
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

/// Normalizes a path without looking at any filesystem. The result is only used as a key of the index of
/// members.
fn normalize(name: impl AsRef<Path>) -> PathBuf {
    name.as_ref().components().fold(PathBuf::new(), |mut path, part| {
        match part {
            Component::Normal(part) => path.push(part),
            Component::ParentDir => _ = path.pop(),
            _ => {}
        }
        path
    })
}
