//! Undoes sandboxd's own changes in a private copy of a Run's files, so that only the work of the Run's
//! programs is left. The agent has recorded those changes as [marks], and `survey` has found them.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rustix::fs::XattrFlags;
use rustix::io::Errno;
use sandboxd_proto::{DEFAULT_USER, marks, passwd};

use super::certificate;
use super::node::{MAX_FILE_BYTES, Node};
use super::survey::{Survey, too_many_copies};
use sandboxd_ingest::Job;
use sandboxd_model::units::MIB;
use sandboxd_model::{Error, Reason, clip};

/// The files in /etc that may name the default user. Those that end in a dash are the backups of `useradd`.
const USER_DATABASES: [&str; 6] = ["passwd", "passwd-", "group", "group-", "shadow", "gshadow"];
/// The folder for local certificates, which the agent creates, and a file of the package that creates it too.
const ANCHOR_FOLDER: (&str, &str) = ("usr/local/share/ca-certificates", "etc/ca-certificates.conf");
/// The most bytes that are read from the files to be changed. A Run can enlarge a marked file and give it
/// thousands of names, under each of which it would be read and held in memory.
const MAX_READ_BYTES: u64 = 256 * MIB;

/// The copy that is being cleaned.
pub struct Cleaner<'a> {
    pub job: &'a Job,
    pub root: BorrowedFd<'a>,
    /// A merged view of the Run's image.
    pub image: BorrowedFd<'a>,
    /// Whether `root` is a layer that will lie directly on the image. Otherwise it has all of the Run's
    /// files.
    pub is_layer: bool,
    /// The start of the names that the marks have in `root`.
    pub mark_prefix: &'static str,
}

impl Cleaner<'_> {
    pub fn undo(&self, survey: &Survey) -> Result<()> {
        let marked =
            |mark| survey.marked.iter().filter_map(move |(path, marks)| Some((path, marks.get(mark)?)));
        let databases = marked(marks::USER).flat_map(|(path, _)| {
            USER_DATABASES.map(|name| path.join(name)).into_iter().chain([path.clone()])
        });
        let databases = BTreeSet::from_iter(databases);
        let touched = survey.marked.keys().chain(&survey.trust_stores).chain(&survey.certificate_links);
        let touched = BTreeSet::from_iter(touched.chain(&databases).flat_map(|path| path.ancestors()));
        self.check_sizes(&touched)?;

        for (path, marks) in &survey.marked {
            let node = self.get(path)?;
            for name in marks.keys() {
                match rustix::fs::removexattr(node.path(), name.replacen(marks::PREFIX, self.mark_prefix, 1))
                {
                    // The file has another name, under which it has lost the mark already.
                    Err(Errno::NODATA) => {}
                    removed => removed?,
                }
            }
        }
        survey.trust_stores.iter().try_for_each(|path| self.remove_certificate(path))?;
        survey.certificate_links.iter().try_for_each(|path| self.revert(path))?;
        for (folder, names) in marked(marks::GENERATED) {
            let names = names.split(|byte| *byte == b'/').map(OsStr::from_bytes);
            for name in names.filter(|name| Path::new(name).file_name().is_some()) {
                self.revert(&folder.join(name))?;
            }
        }
        for (path, value) in marked(marks::CAPABILITIES) {
            self.restore_capabilities(path, value)?;
        }
        for (path, value) in marked(marks::OWNER).chain(marked(marks::MODE)) {
            self.restore_owner_or_mode(path, value)?;
        }

        let added_id = marked(marks::USER).find_map(|(_, value)| str::from_utf8(value).ok()?.parse().ok());
        let removed_id = match added_id {
            Some(id) if !survey.new_owners.contains(&id) && self.remove_user(id, &databases)? => Some(id),
            _ => None,
        };

        // In reverse order, each path comes before its folder.
        for (path, name) in marked(marks::CREATED).rev() {
            let Some(node) = self.find(path)? else { continue };
            let is_home = name == DEFAULT_USER.as_bytes() && added_id.is_some() && removed_id.is_none();
            let is_packaged =
                path == Path::new(ANCHOR_FOLDER.0) && self.find(ANCHOR_FOLDER.1.as_ref())?.is_some();
            let is_moved = path.file_name() != Some(OsStr::from_bytes(name));
            if node.is_empty()? && !(is_home || is_packaged || is_moved) {
                self.revert(path)?;
            } else if removed_id == Some(node.owner().0) {
                chown(node.path(), Some(0), Some(0))?;
            }
        }
        touched.into_iter().rev().try_for_each(|path| self.drop_if_unchanged(path))
    }

    /// Returns whether the layer changes nothing in the image.
    pub fn is_empty_layer(&self) -> Result<bool> {
        let (root, old) = (self.get("".as_ref())?, Node::find(self.image, "".as_ref())?);
        Ok(root.is_empty()?
            && old.is_some_and(|old| (old.owner(), old.mode()) == (root.owner(), root.mode())))
    }

    /// Fails if reading the files at `paths` would take more than [`MAX_READ_BYTES`].
    fn check_sizes(&self, paths: &BTreeSet<&Path>) -> Result<()> {
        let mut bytes = 0;
        for path in paths {
            bytes += self.find(path)?.map_or(0, |node| node.metadata.len().min(MAX_FILE_BYTES));
            ensure!(bytes <= MAX_READ_BYTES, too_many_copies());
        }
        Ok(())
    }

    fn remove_certificate(&self, path: &Path) -> Result<()> {
        let content = self.get(path)?.read()?.unwrap_or_default();
        let Some(rest) = certificate::remove_from(&content) else {
            let problem = format!(
                "/{} has the credential broker's certificate, in a format from which sandboxd cannot remove \
                 it; delete that file first",
                clip(&path.to_string_lossy(), 200)
            );
            return Err(Error::new(Reason::BadImage, problem).into());
        };
        self.shorten(path, rest)
    }

    /// Gives `ping` its capabilities back, unless a program has given it others.
    fn restore_capabilities(&self, path: &Path, value: &[u8]) -> Result<()> {
        const ATTRIBUTE: &str = "security.capability";
        if let Some(node) = self.find(path)?.filter(|node| node.metadata.is_file())
            && !node.attributes()?.contains_key(ATTRIBUTE)
        {
            rustix::fs::setxattr(node.path(), ATTRIBUTE, value, XattrFlags::empty())?;
        }
        Ok(())
    }

    /// Gives a folder the image's owner or mode, if it still has the one that the agent set, which is
    /// `value`.
    fn restore_owner_or_mode(&self, path: &Path, value: &[u8]) -> Result<()> {
        let folders = self.find(path)?.zip(Node::find(self.image, path)?);
        let Some((node, old)) = folders.filter(|(node, old)| node.metadata.is_dir() && old.metadata.is_dir())
        else {
            return Ok(());
        };
        let (uid, gid) = node.owner();
        if value == format!("{uid}:{gid}").as_bytes() {
            chown(node.path(), Some(old.owner().0), Some(old.owner().1))?;
        } else if value == node.mode().to_string().as_bytes() {
            fs::set_permissions(node.path(), Permissions::from_mode(old.mode()))?;
        }
        Ok(())
    }

    /// Removes the default user's lines from those of `databases` that exist. Returns false, and changes
    /// nothing, if a program has changed the user or added it to a group.
    fn remove_user(&self, id: u32, databases: &BTreeSet<PathBuf>) -> Result<bool> {
        let (added, mut edits) = (passwd::lines_for(DEFAULT_USER, id).map(|line| line + "\n"), Vec::new());
        for path in databases {
            let Some(content) = self.find(path)?.map(|node| node.read()).transpose()?.flatten() else {
                continue;
            };
            let lines = content.split_inclusive(|byte| *byte == b'\n');
            let kept = lines.filter(|line| !added.iter().any(|ours| ours.as_bytes() == *line));
            let rest = Vec::from_iter(kept.flatten().copied());
            if rest.split(|byte| b":,\n".contains(byte)).any(|field| field == DEFAULT_USER.as_bytes()) {
                return Ok(false);
            } else if rest != content {
                edits.push((path, rest));
            }
        }
        edits.into_iter().try_for_each(|(path, rest)| self.shorten(path, rest)).map(|()| true)
    }

    /// Gives a regular file shorter content. A file that had nothing else is reverted.
    fn shorten(&self, path: &Path, mut content: Vec<u8>) -> Result<()> {
        let original = Node::find(self.image, path)?;
        let old = original.as_ref().map(Node::read).transpose()?.flatten();
        // Before it appends, the agent ends the file's last line.
        if old.as_deref().is_some_and(|old| content.strip_suffix(b"\n") == Some(old)) {
            content.pop();
        }
        let (node, length) = (self.get(path)?, content.len() as u64);
        let original = original.filter(|_| old.as_ref() == Some(&content));
        // The rest is overwritten first, because it would otherwise stay in the layer's free blocks.
        content.resize(node.metadata.len() as usize, 0);
        let file = File::options().write(true).open(node.path())?;
        file.write_all_at(&content, 0)?;
        file.sync_data()?;
        file.set_len(length)?;
        node.set_time(&original.as_ref().unwrap_or(&node).metadata)?;
        if length == 0 && old.is_none() { self.revert(path) } else { Ok(()) }
    }

    /// Puts back what the image has at `path`, which may be nothing. A folder with files in it stays.
    fn revert(&self, path: &Path) -> Result<()> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(()) };
        let Some(folder) = self.find(parent)?.filter(|folder| folder.metadata.is_dir()) else {
            return Ok(());
        };
        match self.find(path)? {
            Some(node) if node.metadata.is_dir() && !node.is_empty()? => return Ok(()),
            Some(node) if node.metadata.is_dir() => fs::remove_dir(folder.path().join(name))?,
            Some(_) => fs::remove_file(folder.path().join(name))?,
            None => {}
        }
        // Through a layer that lacks the file, the image's shows.
        if !self.is_layer
            && let Some(old) = Node::find(self.image, path)?
        {
            old.copy_to(&folder, name)?;
        }
        Ok(folder.set_time(&folder.metadata)?)
    }

    /// Removes a file or an empty folder from a layer if the image has the same.
    fn drop_if_unchanged(&self, path: &Path) -> Result<()> {
        if self.is_layer
            && let Some((node, old)) = self.find(path)?.zip(Node::find(self.image, path)?)
            && node.equals(&old)?
            && self.shows_image_at(path)?
        {
            self.revert(path)?;
        }
        Ok(())
    }

    /// Returns false if the Run has replaced or moved one of the folders on `path`.
    fn shows_image_at(&self, path: &Path) -> Result<bool> {
        for folder in path.ancestors() {
            let attributes = self.get(folder)?.attributes()?;
            if ["trusted.overlay.opaque", "trusted.overlay.redirect"]
                .iter()
                .any(|name| attributes.contains_key(*name))
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Every step starts here, so this is also where a canceled commit stops.
    fn find(&self, path: &Path) -> Result<Option<Node>> {
        self.job.check_not_canceled()?;
        Node::find(self.root, path).with_context(|| format!("open /{}", clip(&path.to_string_lossy(), 200)))
    }

    fn get(&self, path: &Path) -> Result<Node> {
        self.find(path)?.context("a file has disappeared from the copy")
    }
}
