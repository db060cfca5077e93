//! Adds an instruction's sources to the image: it decides where each goes, with which owner and mode, and
//! unpacks the archives of an ADD.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self, FileType, Gid, Mode, OFlags, Uid};
use rustix::io::Errno;
use tar::Header;

use super::chmod::Chmod;
use super::sources::{Found, Kind};
use super::spec::{CopySpec, invalid};
use super::walk::{Entry, is_excluded, walk};
use super::{owners, paths};
use crate::folder::{Folder, error_at};
use crate::limits::{Meter, add_high_ids};
use crate::normalize::normalize;
use crate::tree::Tree;
use sandboxd_model::{Error, Reason, Result, clip};
use sandboxd_parsers::dockerignore::IgnoreRules;
use sandboxd_parsers::image::compression::decompress;
use sandboxd_parsers::image::tarball::{Tarball, display_path};

const HEADER_BYTES: usize = 512;

pub struct Destination<'a> {
    root: BorrowedFd<'a>,
    meter: &'a Meter,
    tree: Tree<'a>,
    spec: &'a CopySpec,
    /// The destination's path, without symlinks.
    path: PathBuf,
    chown: Option<[u32; 2]>,
    chmod: Option<Chmod>,
    /// Whether a file has been copied to `path` itself.
    is_taken: bool,
}

impl<'a> Destination<'a> {
    pub fn new(root: BorrowedFd<'a>, meter: &'a Meter, spec: &'a CopySpec) -> Result<Self> {
        let chown = spec.chown.as_ref().filter(|owner| !owner.is_empty());
        let chown = chown.map(|owner| owners::look_up(root, owner)).transpose()?;
        let path = paths::resolve(root, &normalize(&spec.destination));
        let path = path.map_err(|error| error_at(spec.destination.as_bytes(), error))?;
        let (chmod, mut tree) = (spec.mode().map_err(invalid)?, Tree::new(root, meter, false));
        // Docker gives missing parents the owner, and the mode too if that is octal.
        tree.implied_owner = chown.unwrap_or_default();
        add_high_ids(&mut tree.high_ids, tree.implied_owner)?;
        if let Some(Chmod::Octal(mode)) = chmod {
            tree.implied_mode = mode;
        }
        Ok(Self { root, meter, tree, spec, path, chown, chmod, is_taken: false })
    }

    pub fn into_high_ids(self) -> BTreeSet<u32> {
        self.tree.high_ids
    }

    /// Adds one source, which was found in the root filesystem `source`.
    pub fn add(&mut self, source: BorrowedFd, found: &Found, exclude: &IgnoreRules) -> Result<()> {
        let spec = self.spec;
        let failed = |error| error_at(spec.destination.as_bytes(), error);
        let target = match &found.kind {
            Kind::Folder(path, _) => self.path_for_folder(source, path).map_err(failed)?,
            _ if is_excluded(found, exclude) => return Ok(()),
            kind => {
                if let Kind::File(path) = kind
                    && spec.unpack_archives
                    && let Some(archive) = open_archive(source, path)
                {
                    return self.unpack(archive).map_err(|error| bad_archive(path, error));
                }
                self.path_for_file(&found.name).map_err(failed)?
            }
        };
        walk(source, found, exclude, &mut |entry| self.add_entry(&target, entry))
    }

    /// Makes the folder that gets the contents of the folder at `path` in `source`.
    fn path_for_folder(&mut self, source: BorrowedFd, path: &Path) -> io::Result<PathBuf> {
        let folder = make_folder(&self.tree, &self.path)?;
        if self.spec.keep_top_folder {
            let stat = paths::open(source, path)?.stat;
            let [uid, gid] = if self.spec.keep_owners { [stat.st_uid, stat.st_gid] } else { [0, 0] };
            add_high_ids(&mut self.tree.high_ids, [uid, gid]).map_err(io::Error::other)?;
            fs::fchown(&folder.fd, Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid)))?;
            fs::fchmod(&folder.fd, Mode::from_raw_mode(stat.st_mode))?;
        }
        Ok(self.path.clone())
    }

    fn path_for_file(&mut self, name: &OsStr) -> io::Result<PathBuf> {
        let names_a_folder = self.spec.destination.ends_with('/') || self.spec.destination.ends_with("/.");
        if names_a_folder || paths::kind_at(self.root, &self.path)? == Some(FileType::Directory) {
            return make_folder(&self.tree, &self.path).map(|_| self.path.join(name));
        }
        // Docker would silently keep only the last file.
        if std::mem::replace(&mut self.is_taken, true) {
            return Err(conflict(
                &self.path,
                "cannot hold several files; end it with a slash to make it a folder",
            ));
        }
        make_folder(&self.tree, self.path.parent().unwrap_or(&self.path)).map(|_| self.path.clone())
    }

    fn add_entry(&mut self, target: &Path, entry: Entry) -> io::Result<()> {
        let Entry { mut member, mut content, is_implied } = entry;
        let below = |path: &[u8]| PathBuf::from_iter(target.iter().chain(Path::new(OsStr::from_bytes(path))));
        let path = below(&member.path);
        match (member.kind.is_dir(), paths::kind_at(self.root, &path)?) {
            (true, Some(FileType::Directory)) if is_implied => return Ok(()),
            // Replacing a symlink such as /lib with a folder would break the image, so it is followed.
            (true, Some(FileType::Symlink)) if self.tree.open(&path).is_ok() => return Ok(()),
            (true, Some(kind)) if kind != FileType::Directory => {
                return Err(conflict(&path, "is not a folder, so a folder cannot be copied to it"));
            }
            (false, Some(FileType::Directory)) => {
                return Err(conflict(&path, "is a folder, so a file cannot replace it"));
            }
            _ => {}
        }
        member.path = paths::bytes(&path).into();
        if member.kind.is_hard_link() {
            member.link = paths::bytes(&below(&member.link)).into();
        }
        if let Some(owner) = self.chown.or((!self.spec.keep_owners).then_some([0, 0])) {
            [member.uid, member.gid] = owner.map(u64::from);
        }
        if let Some(chmod) = &self.chmod {
            member.mode = chmod.apply(member.mode, member.kind.is_dir());
        }
        self.tree.add_member(&member, &mut content).map_err(io::Error::other)
    }

    /// Unpacks an archive with the destination as its root, which its links cannot leave. As in Docker,
    /// `--chmod` and `--exclude` do not apply to its members.
    fn unpack(&mut self, archive: impl Read) -> io::Result<()> {
        let mut parents = Tree::new(self.root, self.meter, false);
        parents.implied_owner = self.tree.implied_owner;
        let folder = make_folder(&parents, &self.path)?;
        let (mut tree, mut tarball) =
            (Tree::new(folder.fd.as_fd(), self.meter, false), Tarball::new(archive));
        while let Some(mut member) = tarball.next_member()? {
            let mut parts = Path::new(OsStr::from_bytes(&member.path)).components();
            // The destination keeps its own owner and mode.
            if member.kind.is_dir()
                && parts.all(|part| matches!(part, Component::CurDir | Component::RootDir))
            {
                self.meter.count(0, 1).map_err(io::Error::other)?;
                continue;
            }
            if let Some(owner) = self.chown {
                [member.uid, member.gid] = owner.map(u64::from);
            }
            tree.add_member(&member, &mut tarball).map_err(io::Error::other)?;
        }
        add_high_ids(&mut self.tree.high_ids, tree.high_ids).map_err(io::Error::other)
    }
}

/// Opens a folder, first creating what is missing of its path.
pub fn make_folder(tree: &Tree, path: &Path) -> io::Result<Folder> {
    tree.make_folder(path).map_err(|error| match Errno::from_io_error(&error) {
        Some(Errno::NOTDIR) => conflict(path, "cannot be a folder, because a file is in the way"),
        _ => error,
    })
}

/// Returns the decompressed content of the file at `path`, if it starts with the header of a tar archive.
fn open_archive(root: BorrowedFd, path: &Path) -> Option<impl Read + use<>> {
    paths::kind_at(root, path).ok()?.filter(|kind| *kind == FileType::RegularFile)?;
    let file = File::from(fs::openat(root, path, OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).ok()?);
    let (mut stream, mut start) = (decompress(file).ok()?, [0; HEADER_BYTES]);
    stream.read_exact(&mut start).ok()?;
    let mut header = Header::from_byte_slice(&start).clone();
    let checksum = header.cksum().ok()?;
    header.set_cksum();
    (header.cksum().ok()? == checksum).then(|| Cursor::new(start).chain(stream))
}

fn bad_archive(path: &Path, error: io::Error) -> Error {
    error.downcast().unwrap_or_else(|error| match error.raw_os_error() {
        Some(_) => error_at(paths::bytes(path), error),
        None => {
            let (path, problem) = (display_path(paths::bytes(path)), clip(&error.to_string(), 300));
            Error::new(Reason::BadArchive, format!("the archive \"{path}\" cannot be unpacked: {problem}"))
        }
    })
}

fn conflict(path: &Path, problem: &str) -> io::Error {
    let path = display_path(paths::bytes(path));
    io::Error::other(Error::new(Reason::BadPath, format!("the destination \"/{path}\" {problem}")))
}
