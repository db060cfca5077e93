//! Imports an uploaded archive, which may be an OCI layout, the output of `docker save`, or a plain root
//! filesystem. Workers decompress the archive and list its members.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Take, Write};
use std::path::PathBuf;
use std::thread;
use std::time::SystemTime;

use serde::Deserialize;

use super::job::{Job, claim};
use super::stack::Stack;
use sandboxd_model::{Digest, Error, Image, ImageConfig, ImageLink, Reference, Result, clip};
use sandboxd_parsers::image::blob::{InspectingReader, VerifyingReader};
use sandboxd_parsers::image::oci::{
    self, Descriptor, ImagePlan, Layer, Location, Manifest, Source, read_document,
};
use sandboxd_parsers::image::{bad_image, read_error};
use sandboxd_worker::{Decompressed, Part, normalize};

/// The name under which the whole archive is indexed. No member can have this name.
const WHOLE_ARCHIVE: &str = "";

/// An uploaded archive, decompressed into a file. It is stored in full before it is interpreted, because the
/// documents that describe it often come last.
struct Upload {
    path: PathBuf,
    digest: Digest,
    /// The members that could be a manifest, a config or a layer, keyed by their normalized names.
    parts: HashMap<PathBuf, Part>,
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

/// Stores the image in `archive` under `name`.
pub fn import(job: &Job, name: Reference, archive: impl Read + Send) -> Result<Image> {
    let tree = Digest(rand::random());
    let work = job.wait(claim(&job.images, tree))??;
    job.images.library.make_room(0, job.limits.max_total)?;
    let upload = Upload::receive(job, archive, work.new_path())?;
    let (ImagePlan { config, layers }, digest) = upload.plan(&name)?;
    thread::scope(|scope| {
        let mut stack = Stack::new(scope, job, &work, &layers)?;
        for (position, Layer { location, .. }) in layers.iter().enumerate() {
            let blob = VerifyingReader::new(upload.open_part(location)?, "a layer", location.digest());
            stack.add(position, blob, |_| Ok(()))?;
        }
        let create_time = SystemTime::now();
        stack.finish(config, &ImageLink { name, tenant: None, digest, tree, was_pulled: false, create_time })
    })
}

impl Upload {
    /// Decompresses `source` into a new file at `path`, and indexes its members.
    fn receive(job: &Job, source: impl Read + Send, path: PathBuf) -> Result<Self> {
        let (limits, check, mut packed_bytes) = (job.worker_limits(), || job.check(), 0);
        let source = InspectingReader(source, |outcome: io::Result<usize>| {
            let count = outcome?;
            packed_bytes += count as u64;
            limits.spend(packed_bytes, 0).map(|_| count).map_err(io::Error::other)
        });
        let file = File::create_new(&path).map_err(anyhow::Error::from)?;
        let Decompressed { digest, bytes, value: mut parts } =
            sandboxd_worker::decompress(source, limits, &check, |stream| {
                let mut stream = Tee(stream, file);
                let parts = sandboxd_worker::index(&mut stream, limits, &check)?;
                io::copy(&mut stream, &mut io::sink()).map(|_| parts).map_err(read_error)
            })?;
        parts.insert(WHOLE_ARCHIVE.into(), Part::File { offset: 0, size: bytes });
        Ok(Self { path, digest, parts })
    }

    /// Detects the archive's format, and returns the plan of its image and the digest that identifies the
    /// image. If the archive has several images, this takes the one that is called `name`.
    fn plan(&self, name: &Reference) -> Result<(ImagePlan, Digest)> {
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
                    diff_id: self.digest,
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

    fn open_part(&self, location: &Location) -> Result<Take<File>> {
        let (offset, size) = self.locate(location)?;
        let mut file = File::open(&self.path).map_err(anyhow::Error::from)?;
        file.seek(SeekFrom::Start(offset)).map_err(anyhow::Error::from)?;
        Ok(file.take(size))
    }
}

impl Source for Upload {
    fn open(&self, location: &Location) -> Result<Box<dyn Read + '_>> {
        Ok(Box::new(self.open_part(location)?))
    }
}

fn choose_in_layout(mut all: Vec<Descriptor>, name: &Reference) -> Result<Descriptor> {
    all.retain(|entry| !entry.is_referrer());
    oci::select_for_host(&choose_named(all, name, Descriptor::names)?).cloned()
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
