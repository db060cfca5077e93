//! Walks the files of a commit once, and finds what `undo` has to change and what the image's limits count.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rustix::fs::{FileType, Statx};
use sandboxd_proto::marks;

use super::certificate;
use super::node::{Attributes, MAX_FILE_BYTES, Node, read_attributes};
use sandboxd_host::proc_fd_path;
use sandboxd_ingest::Job;
use sandboxd_layers::{FileId, Step, file_id, walk};
use sandboxd_model::{Error, Reason};

/// The deepest path that an image may have.
const MAX_DEPTH: usize = 256;
/// The most bytes that the paths and the marks in a [`Survey`] may take. The agent's own take a few thousand,
/// but a Run can copy the certificate, and a guest can forge marks.
const MAX_NOTED_BYTES: usize = 1 << 20;

/// What a walk has found. Paths are relative to the root.
#[derive(Default)]
pub struct Survey {
    /// The files that have [marks], with those marks under their `trusted.*` names.
    pub marked: BTreeMap<PathBuf, Attributes>,
    /// The changed files that have the broker's certificate.
    pub trust_stores: Vec<PathBuf>,
    /// The changed symlinks that lead to that certificate.
    pub certificate_links: Vec<PathBuf>,
    /// The uids and gids of all files.
    pub owners: BTreeSet<u32>,
    /// The uids and gids to which the Run's programs have given files.
    pub new_owners: BTreeSet<u32>,
    pub bytes: u64,
    pub entries: u64,
    /// How much has been searched for the certificate. Unlike `bytes`, this counts holes.
    searched_bytes: u64,
    /// Whether the certificate is in each searched file that has several names.
    searched: HashMap<FileId, bool>,
}

impl Survey {
    /// Returns whether the regular file at `location` has the certificate. No file is read twice.
    fn search(&mut self, location: &Path, stat: &Statx) -> Result<bool> {
        if let Some(is_found) = self.searched.get(&file_id(stat)) {
            return Ok(*is_found);
        }
        self.searched_bytes += stat.stx_size;
        let is_found = certificate::is_in(&fs::read(location)?);
        if stat.stx_nlink > 1 {
            self.searched.insert(file_id(stat), is_found);
        }
        Ok(is_found)
    }
}

pub fn too_many_copies() -> Error {
    let problem = "it has too many copies of what sandboxd put in the Run, such as its certificate";
    Error::new(Reason::BadImage, problem)
}

/// How the files beneath a root are to be surveyed.
pub struct Surveyor<'a> {
    /// A merged view of the Run's image.
    pub image: BorrowedFd<'a>,
    /// The start of the names that the marks have in these files.
    pub mark_prefix: &'static str,
    pub may_have_certificate: bool,
}

impl Surveyor<'_> {
    pub fn survey(&self, root: BorrowedFd, job: &Job) -> Result<Survey> {
        let (mut survey, mut path, mut noted_bytes) = (Survey::default(), PathBuf::new(), 0);
        walk(root, |step| {
            job.check_not_canceled()?;
            noted_bytes += match step {
                Step::Enter(name) => {
                    path.push(OsStr::from_bytes(name.to_bytes()));
                    let problem = format!("its folders are nested more than {MAX_DEPTH} deep");
                    ensure!(path.iter().count() <= MAX_DEPTH, Error::new(Reason::BadImage, problem));
                    0
                }
                Step::File(entry) => {
                    let name = OsStr::from_bytes(entry.name.to_bytes());
                    self.visit(&mut survey, &path.join(name), &entry.path(), &entry.stat)?
                }
                Step::Leave { folder, stat, .. } => {
                    let noted = self.visit(&mut survey, &path, &proc_fd_path(&folder), stat)?;
                    path.pop();
                    noted
                }
            };
            ensure!(noted_bytes <= MAX_NOTED_BYTES, too_many_copies());
            job.worker_limits().spend(survey.searched_bytes, survey.entries)?;
            Ok(())
        })?;
        Ok(survey)
    }

    /// Adds the file at `path` to `survey`, and returns how many bytes that takes. This process reaches the
    /// file at `location`.
    fn visit(&self, survey: &mut Survey, path: &Path, location: &Path, stat: &Statx) -> Result<usize> {
        let (kind, owner) = (FileType::from_raw_mode(stat.stx_mode.into()), [stat.stx_uid, stat.stx_gid]);
        let mut noted_bytes = 0;
        let mut note = |extra_bytes| {
            noted_bytes += size_of::<PathBuf>() + path.as_os_str().len() + extra_bytes;
            path.to_owned()
        };
        survey.entries += 1;
        if kind.is_file() {
            survey.bytes += stat.stx_size.min(stat.stx_blocks * 512) / u64::from(stat.stx_nlink.max(1));
        }
        survey.owners.extend(owner);
        // A path that is too long to open counts as new.
        let in_image = || Node::find(self.image, path).ok().flatten().map(|node| node.metadata);

        let marks =
            if kind.is_file() || kind.is_dir() { self.read_marks(location)? } else { Attributes::new() };
        let is_owner_ours = marks.contains_key(marks::CREATED) || marks.contains_key(marks::OWNER);
        if !is_owner_ours
            && !owner.iter().all(|id| survey.new_owners.contains(id))
            && in_image().is_none_or(|old| [old.uid(), old.gid()] != owner)
        {
            survey.new_owners.extend(owner);
        }
        if !marks.is_empty() {
            survey
                .marked
                .insert(note(marks.iter().map(|(name, value)| name.len() + value.len()).sum()), marks);
        }

        let is_changed = || {
            in_image().is_none_or(|old| (old.len(), old.mtime()) != (stat.stx_size, stat.stx_mtime.tv_sec))
        };
        if !self.may_have_certificate || kind.is_dir() || !is_changed() {
            return Ok(noted_bytes);
        }
        if kind.is_symlink() && certificate::is_link_target(&fs::read_link(location)?) {
            survey.certificate_links.push(note(0));
        } else if kind.is_file() && stat.stx_size <= MAX_FILE_BYTES && survey.search(location, stat)? {
            survey.trust_stores.push(note(0));
        }
        Ok(noted_bytes)
    }

    fn read_marks(&self, location: &Path) -> Result<Attributes> {
        let as_mark = |(name, value): (String, _)| {
            Some((format!("{}{}", marks::PREFIX, name.strip_prefix(self.mark_prefix)?), value))
        };
        Ok(read_attributes(location)?.into_iter().filter_map(as_mark).collect())
    }
}
