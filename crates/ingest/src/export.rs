//! Writes an image as a tar archive of an OCI layout, whose one layer has the image's merged files.
//!
//! A blob's name and size come before its content. So the files are packed twice, once to measure them and
//! once to send them, and nothing is written to the disk.

use std::io::{self, BufWriter, Write};
use std::os::fd::{AsFd, BorrowedFd};

use bytes::Bytes;
use serde_json::{Value, json};
use tar::EntryType;
use tokio::sync::mpsc;

use super::job::{Job, claim};
use sandboxd_backend::image::not_found;
use sandboxd_model::{Digest, Error, Hasher, Image, Reason, Reference, Result};
use sandboxd_parsers::image::compression::BUFFER_BYTES;
use sandboxd_parsers::image::oci::NAME_ANNOTATIONS;
use sandboxd_parsers::image::tar_writer::{END_OF_ARCHIVE, write_header, write_member, write_padding};
use sandboxd_parsers::image::tarball::Member;
use sandboxd_parsers::image::{config, read_error};
use sandboxd_worker::Limits;

const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";
const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";

#[derive(Clone, Copy, PartialEq)]
struct Blob {
    digest: Digest,
    size: u64,
}

/// A writer that hashes what passes through it, and counts it against an image's limits.
struct Measuring<W> {
    out: W,
    hasher: Hasher,
    limits: Limits,
}

/// A blocking writer to an async channel. It fails when the job is canceled.
struct ChannelWriter<'a>(&'a Job, mpsc::Sender<Bytes>);

/// Sends the archive of `image` to `chunks`.
pub fn export(job: &Job, image: &Image, chunks: mpsc::Sender<Bytes>) -> Result<()> {
    let work = job.wait(claim(&job.images, Digest(rand::random())))??;
    let name = &image.link.name;
    let tree = job.images.library.keep_tree(&work, image.link.tree)?.ok_or_else(|| not_found(name))?;
    let root = sandboxd_layers::merged_view(&job.images.library.mount_layers(&tree.layers)?)?;
    let layer = pack(job, root.as_fd(), io::sink())?;

    let mut out = BufWriter::with_capacity(BUFFER_BYTES, ChannelWriter(job, chunks));
    let mut config = config::to_oci(&tree.config, layer.digest);
    config["created"] = humantime::format_rfc3339_seconds(image.link.create_time).to_string().into();
    write_documents(&mut out, name, config, layer).map_err(read_error)?;
    write_header(&mut out, &file_member(&layer.path(), layer.size)).map_err(read_error)?;
    if pack(job, root.as_fd(), &mut out)? != layer {
        return Err(Error::new(Reason::Internal, "the image's files changed while they were exported"));
    }
    write_padding(&mut out, layer.size)
        .and_then(|()| out.write_all(&END_OF_ARCHIVE))
        .and_then(|()| out.flush())
        .map_err(read_error)
}

fn pack(job: &Job, root: BorrowedFd, out: impl Write) -> Result<Blob> {
    let mut out = Measuring { out, hasher: Hasher::default(), limits: job.worker_limits() };
    sandboxd_worker::pack(root, &mut out, &|| job.check_not_canceled())?;
    Ok(Blob { digest: out.hasher.finish(), size: out.limits.used_bytes })
}

/// Writes all of the layout except the layer, and also the `manifest.json` that `docker load` reads.
fn write_documents(out: &mut impl Write, name: &Reference, config: Value, layer: Blob) -> io::Result<()> {
    for folder in ["blobs/", "blobs/sha256/"] {
        let member = Member { mode: 0o755, ..Member::new(EntryType::Directory, folder.as_bytes()) };
        write_member(out, &member, io::empty())?;
    }
    let mut write = |path: Option<&str>, document: Value| {
        let text = document.to_string();
        let blob = Blob { digest: Digest::sha256(&text), size: text.len() as u64 };
        let member = file_member(path.unwrap_or(&blob.path()), blob.size);
        write_member(out, &member, text.as_bytes()).map(|()| blob)
    };
    let config = write(None, config)?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": MANIFEST_TYPE,
        "config": config.descriptor(CONFIG_TYPE),
        "layers": [layer.descriptor(LAYER_TYPE)],
    });
    let mut entry = write(None, manifest)?.descriptor(MANIFEST_TYPE);
    let tag = name.tag.as_deref().unwrap_or("latest");
    let full_name = format!("{}/{}:{tag}", name.registry, name.repository);
    let ([name_key, tag_key], tag) = (NAME_ANNOTATIONS, if is_layout_tag(tag) { tag } else { "latest" });
    entry["annotations"] = json!({ name_key: full_name, tag_key: tag });
    write(Some("index.json"), json!({ "schemaVersion": 2, "mediaType": INDEX_TYPE, "manifests": [entry] }))?;
    write(Some("oci-layout"), json!({ "imageLayoutVersion": "1.0.0" }))?;
    let for_docker = json!([{ "Config": config.path(), "RepoTags": [full_name], "Layers": [layer.path()] }]);
    write(Some("manifest.json"), for_docker).map(drop)
}

/// Whether a layout can have this tag. Unlike a registry, it needs a letter or a digit on both sides of each
/// separator.
fn is_layout_tag(tag: &str) -> bool {
    tag.replace("--", "-").split(['-', '.', '_']).all(|part| !part.is_empty())
}

fn file_member(path: &str, size: u64) -> Member {
    Member { size, ..Member::new(EntryType::Regular, path.as_bytes()) }
}

impl Blob {
    fn path(self) -> String {
        format!("blobs/sha256/{}", self.digest)
    }

    fn descriptor(self, media_type: &str) -> Value {
        json!({ "mediaType": media_type, "digest": self.digest.to_oci_string(), "size": self.size })
    }
}

impl<W: Write> Write for Measuring<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.limits = self.limits.spend(bytes.len() as u64, 0).map_err(io::Error::other)?;
        self.hasher.add(bytes);
        self.out.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

impl Write for ChannelWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(BUFFER_BYTES)];
        let sent = self.0.wait(self.1.send(Bytes::copy_from_slice(chunk))).map_err(io::Error::other)?;
        sent.map(|()| chunk.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
