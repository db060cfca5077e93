//! Receives what COPY and ADD read from outside the library: the build context, and downloads.
//!
//! Both are first saved as plain files and hashed. They are unpacked onto a scratch disk only if a step needs
//! them, so a build that is fully cached mounts nothing and starts no worker.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::TryStreamExt;
use futures_util::stream::BoxStream;
use tokio::sync::OnceCell;
use tokio::task::block_in_place;

use crate::job::{Job, as_step_failure};
use crate::plan::Plan;
use crate::steps::{Action, Change, Input, PlannedStep};
use sandboxd_layers::Scratch;
use sandboxd_model::units::MIB;
use sandboxd_model::{Digest, Error, Hasher, Reason, Result, lock};
use sandboxd_parsers::image::tar_writer::{END_OF_ARCHIVE, write_header, write_padding};
use sandboxd_parsers::image::tarball::Member;
use sandboxd_worker::{Check, CopySpec, Unpack};

const SPACE_CHECK_INTERVAL_BYTES: u64 = 16 * MIB;
const MAX_REMEMBERED_HASHES: usize = 16_384;

/// A stream that has been saved in a file without a name.
pub struct Saved {
    file: File,
    size: u64,
    pub digest: Digest,
}

/// The hashes of what recent builds have copied from their contexts, by the owner, the archive and the copy.
#[derive(Default)]
pub struct ContextHashes(Mutex<HashMap<Digest, Digest>>);

/// The context of one build.
pub struct Context {
    archive: Arc<Saved>,
    unpacked: OnceCell<Arc<Scratch>>,
    /// The hash of the files that each copy reads, by the hash of its spec.
    hashes: HashMap<Digest, Digest>,
}

impl Saved {
    /// Reads a stream to its end, within `images.max_size` and `images.timeout`.
    pub async fn receive(job: &Job, mut stream: BoxStream<'static, Result<Bytes>>) -> Result<Self> {
        let path = job.work.new_path();
        let create = || File::create_new(&path).and_then(|file| fs::remove_file(&path).map(|()| file));
        let mut file = block_in_place(create).map_err(anyhow::Error::from)?;
        let (mut hasher, mut size, mut next_check) = (Hasher::default(), 0, SPACE_CHECK_INTERVAL_BYTES);
        let read = async {
            while let Some(chunk) = stream.try_next().await? {
                size += chunk.len() as u64;
                job.ingest.worker_limits().spend(size, 0)?;
                if size >= next_check {
                    next_check = size + SPACE_CHECK_INTERVAL_BYTES;
                    block_in_place(|| job.ingest.check())?;
                }
                let write = || file.write_all(&chunk).map(|()| hasher.add(&chunk));
                block_in_place(write).map_err(anyhow::Error::from)?;
            }
            Ok::<_, Error>(())
        };
        tokio::time::timeout(job.ingest.limits.timeout, read).await.map_err(|_| job.timed_out())??;
        file.rewind().map_err(anyhow::Error::from)?;
        Ok(Self { file, size, digest: hasher.finish() })
    }

    /// Returns a tree that has this content as its only file. As in Docker, only the owner can read it.
    pub fn to_tree(&self, job: &Job, name: &str, check: Check) -> Result<Scratch> {
        let member =
            Member { mode: 0o600, size: self.size, ..Member::new(tar::EntryType::Regular, name.as_bytes()) };
        let (mut header, mut padding) = (Vec::new(), Vec::new());
        let written =
            write_header(&mut header, &member).and_then(|()| write_padding(&mut padding, self.size));
        written.map_err(anyhow::Error::from)?;
        unpack(job, header.as_slice().chain(&self.file).chain(&padding[..]).chain(&END_OF_ARCHIVE[..]), check)
    }
}

impl Context {
    /// Receives the context, and hashes what each step of `plan` copies from it. So a missing file is found
    /// before the first step.
    pub async fn receive(
        job: &Arc<Job>,
        stream: BoxStream<'static, Result<Bytes>>,
        plan: &Plan,
        remembered: &ContextHashes,
    ) -> Result<Self> {
        let archive = Arc::new(Saved::receive(job, stream).await.map_err(about_context)?);
        let mut context = Self { archive, unpacked: OnceCell::new(), hashes: HashMap::new() };
        let copies: Vec<_> = plan.steps().filter_map(|step| Some((step, context_copy(step)?))).collect();
        for (step, spec) in copies {
            let id = spec_id(spec);
            let key = Digest::sha256_parts(&[&job.owner.id().0, &context.archive.digest.0, &id.0]);
            let known = lock(&remembered.0).get(&key).copied();
            let hash = match known {
                Some(hash) => hash,
                None => {
                    let (files, spec) = (context.files(job).await?, spec.clone());
                    let hash = job
                        .blocking(move |_, check| sandboxd_worker::hash_sources(files.root(), &spec, check));
                    hash.await.map_err(|error| step.locate(as_step_failure(explain_missing(error))))?
                }
            };
            remembered.insert(key, hash);
            context.hashes.insert(id, hash);
        }
        Ok(context)
    }

    /// Returns the hash of the files that `spec`, which must be in the plan, copies.
    pub fn hash(&self, spec: &CopySpec) -> Digest {
        self.hashes[&spec_id(spec)]
    }

    pub async fn files(&self, job: &Arc<Job>) -> Result<Arc<Scratch>> {
        let archive = self.archive.clone();
        let work = move |job: &Job, check: Check| {
            let files =
                if archive.size == 0 { job.scratch(&[])? } else { unpack(job, &archive.file, check)? };
            // The archive's space is no longer needed.
            archive.file.set_len(0).map_err(anyhow::Error::from)?;
            Ok(Arc::new(files))
        };
        self.unpacked.get_or_try_init(|| job.blocking(work)).await.cloned().map_err(about_context)
    }
}

impl ContextHashes {
    fn insert(&self, key: Digest, hash: Digest) {
        let mut hashes = lock(&self.0);
        if hashes.len() == MAX_REMEMBERED_HASHES {
            hashes.clear();
        }
        hashes.insert(key, hash);
    }
}

fn unpack(job: &Job, archive: impl Read + Send, check: Check) -> Result<Scratch> {
    let (scratch, how) = (job.scratch(&[])?, Unpack { is_layer: false, limits: job.ingest.worker_limits() });
    sandboxd_worker::unpack(scratch.root(), archive, how, check)?;
    Ok(scratch)
}

fn context_copy(step: &PlannedStep) -> Option<&CopySpec> {
    match &step.action {
        Action::Change(Change::Copy(Input::Context, spec)) => Some(spec),
        _ => None,
    }
}

fn spec_id(spec: &CopySpec) -> Digest {
    Digest::sha256(serde_json::json!(spec).to_string())
}

fn explain_missing(mut error: Error) -> Error {
    if error.reason == Reason::FileNotFound {
        error.message += "; the context lacks what .dockerignore lists, and `..` cannot leave the context";
    }
    error
}

fn about_context(error: Error) -> Error {
    Error { message: format!("the build context: {}", error.message), ..error }
}
